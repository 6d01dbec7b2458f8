"""Keeps hold of MPI's requests and their buffers, wherever an interrupt falls.

Python raises KeyboardInterrupt as a call returns, before its result is stored. MPI would then go on writing
into memory that has been freed, in a job that may yet recover.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, MutableSequence
from itertools import starmap
from typing import Any

from .mpi import MPI

_FEWEST_KEPT = 8


def post(into: MutableSequence[Any], call: Callable[..., Any], *arguments: Any) -> None:
    """Append the result of an MPI call. No Python runs between the two, so no interrupt can part them."""
    into.extend(starmap(call, (arguments,)))


class Requests:
    """Requests that write into a rank's memory, so that a recovery can see them to their end."""

    def __init__(self) -> None:
        self._posted: list[list[MPI.Request]] = []
        self._limit = _FEWEST_KEPT

    def post(self, call: Callable[..., MPI.Request], *arguments: Any) -> MPI.Request:
        if len(self._posted) > self._limit:
            self._posted = [slot for slot in self._posted if not slot or slot[0]]
            self._limit = _FEWEST_KEPT + 2 * len(self._posted)
        slot: list[MPI.Request] = []  # another thread may post meanwhile
        self._posted.append(slot)
        post(slot, call, *arguments)
        return slot[0]

    def unfinished(self) -> list[MPI.Request]:
        return [request for slot in self._posted for request in slot if request]


def buffers_within(error: BaseException) -> list[object]:
    """Return the variables of this package's functions that an error has passed through."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [
        value
        for frame in frames
        if str(frame.f_globals.get("__name__")).startswith(__name__.rsplit(".", 2)[0])
        for value in frame.f_locals.values()
        if not isinstance(value, BaseException)  # which would keep all the callers' tensors
    ]
