"""Sends a signal at a chosen step of a function."""

import itertools
import signal
import sys


def interrupted(work, step, handler, within, *, by_lines=False):
    """What both give, or `None` if `work` has fewer steps. Only steps in the file or directory `within` count."""
    steps, handled = itertools.count(), []

    def trace(frame, *_):
        if not frame.f_code.co_filename.startswith(within):
            return None
        frame.f_trace_opcodes = not by_lines
        if next(steps) == step:
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)
        return trace

    before = signal.signal(signal.SIGUSR1, lambda *_: handled.append(handler()))
    sys.settrace(trace)
    try:
        result = work()
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, before)
    is_sent = next(steps) > step
    assert len(handled) == is_sent
    return (result, *handled) if is_sent else None
