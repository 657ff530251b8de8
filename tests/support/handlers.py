"""Runs a function at a chosen step of another, as Python runs a signal's handler."""

import itertools
import sys


def interrupted(work, step, handler, within, *, by_lines=False):
    """What both give, or `None` if `work` has fewer steps. Only steps in the file or directory `within` count."""
    steps, handled = itertools.count(), []

    def trace(frame, *_):
        if not frame.f_code.co_filename.startswith(within):
            return None
        frame.f_trace_opcodes = not by_lines
        if next(steps) == step:
            handled.append(handler())
        return trace

    sys.settrace(trace)
    try:
        result = work()
    finally:
        sys.settrace(None)
    return (result, *handled) if handled else None
