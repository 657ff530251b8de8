"""Finds the program's objects, also those that the garbage collector does not list, such as arrays."""

from __future__ import annotations

import array
import contextlib
import gc
import inspect
import itertools
import mmap
import operator
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._optimizer.references import is_shared
from .._tensors import bytes_spanned

_BUFFERS = (memoryview, bytearray, array.array, mmap.mmap, pickle.PickleBuffer)
#: What a memoryview keeps its bytes alive with.
_MANAGED_BUFFER = type(gc.get_referents(memoryview(b""))[0])
#: A storage that the search held would count as one that the program holds. The others refer to nothing.
_LEFT_OUT = {torch.UntypedStorage, str, int, float, bytes, type(None), types.CodeType}
_VIEW_OF: Callable[[Any], memoryview] = memoryview
_LAYOUT = operator.attrgetter("__array_interface__", "itemsize", "shape", "strides")


def _by_id(objects: list[Any], is_wanted: Callable[[type], bool]) -> dict[int, Any]:
    """There are millions, so no Python code runs for each."""
    kinds = set(filter(is_wanted, set(map(type, objects))))
    wanted = list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))
    return dict(zip(map(id, wanted), wanted, strict=True))


class Objects:
    def __init__(self) -> None:
        self._numpy: Any = sys.modules.get("numpy")
        arrays = (self._numpy.ndarray,) if self._numpy else ()
        reached = [sys.modules, *_local_values()]
        found = _by_id(gc.get_objects(), lambda kind: kind not in _LEFT_OUT)
        # In a cycle with itself, the result would keep every object alive.
        for own in (self, vars(self), reached):
            found.pop(id(own), None)
        # These may be there only because a weight lies in them, so they count only if something else refers to them.
        owners = _by_id(list(found.values()), lambda kind: issubclass(kind, (*arrays, *_BUFFERS, _MANAGED_BUFFER)))
        passed_over = {id(it) for owner in owners.values() for it in (owner, getattr(owner, "__dict__", owner))}
        reached += gc.get_referents(*map(found.get, found.keys() - passed_over))
        self._buffers: dict[int, Any] = {}
        # Not listed are objects that are frozen, and dictionaries and tuples that hold nothing which is listed.
        while reached:
            unlisted = reached if gc.get_freeze_count() else list(itertools.filterfalse(gc.is_tracked, reached))
            fresh = _by_id(unlisted, lambda kind: kind not in _LEFT_OUT)
            fresh = {key: fresh[key] for key in fresh.keys() - found.keys()}
            self._buffers |= _by_id(reached, lambda kind: issubclass(kind, (*arrays, *_BUFFERS)))
            found |= fresh
            reached = gc.get_referents(*fresh.values())
            for each in _by_id(list(fresh.values()), lambda kind: issubclass(kind, arrays)).values():
                reached += list(each.flat) if each.dtype == object else []
        self.all = list(found.values())

    def spans_of_buffers(self) -> Iterator[range]:
        """The addresses of arrays, and of whatever else has bytes that a tensor can be made over."""
        for each in self._buffers.values() if self._numpy else ():
            views: Any = [each] if isinstance(each, self._numpy.ndarray) else map(_VIEW_OF, [each])
            # One that is closed has no bytes.
            with contextlib.suppress(ValueError, TypeError, BufferError):
                # One call into C, since another thread could not resize the buffer while a view of it exists.
                interface, itemsize, shape, strides = next(map(_LAYOUT, map(self._numpy.asarray, views)))
                if all(shape):
                    yield bytes_spanned(interface["data"][0], itemsize, shape, strides)


def _local_values() -> Iterator[object]:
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
