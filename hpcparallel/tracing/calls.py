"""Tells the user's calls from the runtime's own, and passes them to the traces that are running."""

import contextlib
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from .. import probes
from ..comm.runtime.observers import observers
from .moves import DESCRIBERS, is_worth_telling
from .recorder import Recorder, Site

# A call that these make for the user belongs to the user's line.
_LIBRARIES = sys.stdlib_module_names.union(
    ("hpcparallel", "numpy", "scipy", "xarray", "pandas", "flox", "sklearn", "torch", "array_api_compat")
)

_recorders: tuple[Recorder, ...] = ()
_operands: ContextVar[tuple[Any, ...] | None] = ContextVar("operands", default=None)
"""The arguments of the user's innermost call, or None within a move that is being counted."""


def add(recorder: Recorder) -> None:
    global _recorders
    if not _recorders:
        probes.arm(_handle)
    _recorders += (recorder,)
    observers.append(recorder)


def remove(*leaving: Recorder) -> None:
    global _recorders
    _recorders = tuple(each for each in _recorders if each not in leaving)
    observers[:] = [each for each in observers if each not in leaving]
    if not _recorders:
        probes.disarm()


os.register_at_fork(after_in_child=lambda: remove(*_recorders))  # a child would write to the rank's files


def _handle(
    probe: probes.Probe, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if (caller := _users_frame(sys._getframe(1), probe.is_phase)) is None:
        if (operands := _operands.get()) is None or probe.function not in DESCRIBERS:
            return function(*arguments, **options)
        return _move(probe, function, arguments, options, operands)
    name = probe.name if isinstance(probe.name, str) else probe.name(*arguments)
    site, has_failed = Site(name, caller.f_code.co_filename, caller.f_lineno or 0), True
    token = _operands.set(None if probe.function in DESCRIBERS else (*arguments, *options.values()))
    spans = [(recorder, recorder.begin(site)) for recorder in _recorders]
    try:
        result = function(*arguments, **options)
        has_failed = False
        return result
    finally:
        for recorder, span in spans:
            recorder.end(span, has_failed)
        _operands.reset(token)


def _move(
    probe: probes.Probe,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    operands: tuple[Any, ...],
) -> Any:
    tensor, describe = DESCRIBERS[probe.function](*arguments, **options)
    if not is_worth_telling(tensor, operands):
        return function(*arguments, **options)
    with contextlib.ExitStack() as stack:
        stack.callback(_operands.reset, _operands.set(None))
        for recorder in _recorders:
            stack.enter_context(recorder.moving(describe))
        return function(*arguments, **options)


def _users_frame(frame: FrameType, may_be_nested: bool) -> FrameType | None:
    """Return the innermost frame of the user's code, or None if a call or a destructor comes before it."""
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        if frame.f_code.co_name == "__del__" or (frame.f_code is _handle.__code__ and not may_be_nested):
            return None
        frame = frame.f_back
    return frame
