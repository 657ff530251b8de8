"""Finds the program's numpy arrays and bytearrays, which the garbage collector does not list."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Iterator

from .._optimizer.references import is_shared
from .._tensors import bytes_spanned


def spans_of_arrays(objects: list[object]) -> list[range]:
    """The addresses of those that `objects` refer to."""
    if (numpy := sys.modules.get("numpy")) is None:
        return []
    arrays, reached = [], gc.get_referents(*objects)
    while reached:
        arrays += [it for it in reached if issubclass(type(it), numpy.ndarray)]
        arrays += [numpy.frombuffer(it, "u1") for it in reached if type(it) is bytearray]
        # It does not list a dictionary or a tuple that holds only such things either.
        reached = gc.get_referents(*(it for it in reached if type(it) in (dict, tuple) and not gc.is_tracked(it)))
    plain = (numpy.ndarray.view(each, numpy.ndarray) for each in arrays)
    return [bytes_spanned(it.ctypes.data, it.itemsize, it.shape, it.strides) for it in plain if it.size]


def local_values() -> Iterator[object]:
    """Of the running functions, whose variables the collector does not list."""
    for thread, innermost in sys._current_frames().items():
        is_untraced = thread == threading.get_ident() and not (sys.gettrace() or sys.getprofile())
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_globals.get("__package__") != __package__:
                holder = {None: frame.f_locals}
                yield from list(holder[None].values())
                # Before Python 3.13 the frame keeps this copy, and with it whatever the function goes on to delete.
                # A debugger would write the emptied copy back to the variables.
                if is_untraced and type(holder[None]) is dict and not is_shared(holder, None, known=1):
                    holder[None].clear()
