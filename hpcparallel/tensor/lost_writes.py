"""Warns of a write to a copy, such as `t[1:]`, where NumPy would have made a view.

A write removes the cached `_block` from such a copy. The next use of the values restores it, and so counts
as a read. If the copy is freed with a write still unread, the write was lost. Other tensors pay nothing.
"""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from types import FrameType
from typing import Any, Protocol, TypeVar

from ..errors import LostWriteWarning


class WriteWatch:
    """The state of one watched copy. It outlives the copy, so that it can warn when the copy is freed."""

    __slots__ = ("is_armed", "originals", "process", "unread", "what")

    def __init__(self, what: str, originals: list[weakref.ref[Any]]) -> None:
        self.what, self.originals, self.is_armed = what, originals, False
        self.process = 0
        self.unread: tuple[str, int, dict[str, Any]] | None = None
        """The file, line and globals of the last write, until something reads it."""

    def report(self) -> None:
        # A forked child stays silent, because its parent may still read the copy.
        if self.unread and self.process == os.getpid():
            path, line, names = self.unread
            warnings.warn_explicit(
                f"This write is lost: it went to {self.what} a ShardedTensor, which is a copy where NumPy "
                "makes a view, and the copy was dropped unread.\n"
                "Assign to the tensor itself, as in t[0, 1:] = value, t[1:] += 1 or t[...] = changed.",
                LostWriteWarning,
                path,
                line or 0,
                names.get("__name__") or "<unknown>",
                names.setdefault("__warningregistry__", {}),
            )


class Watchable(Protocol):
    """What this module uses of a ShardedTensor."""

    _shard: Any
    _watch: WriteWatch | None

    @property
    def is_member(self) -> bool: ...

    @property
    def size(self) -> int: ...


AnyWatchable = TypeVar("AnyWatchable", bound=Watchable)


def watch_copy(copy: AnyWatchable, original: Watchable, what: str) -> AnyWatchable:
    """Start watching `copy`, and return it. `what` describes it, as in "a slice of"."""
    if copy is not original:
        earlier = (
            [each for each in original._watch.originals if each() is not None] if original._watch else []
        )
        copy.__dict__["_watch"] = WriteWatch(what, [weakref.ref(original._shard), *earlier])
    return copy


def note_write(t: Watchable) -> None:
    """Record a write. Call this last, because the writing itself also uses `_block`."""
    if (watch := t._watch) is None:
        return
    # If the originals are gone, as after `t = t[1:]`, nobody could see the write through a view either.
    is_alone = watch.originals[0]() is None and all(each() is None for each in watch.originals)
    if is_alone or not (watch.is_armed or (t.is_member and t.size)):
        stop_watching(t)
        return
    if not watch.is_armed:
        watch.is_armed, watch.process = True, os.getpid()
        weakref.finalize(t, watch.report)
    frame = user_frame()
    watch.unread = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    t.__dict__.pop("_block", None)


def note_read(t: Watchable) -> None:
    if t._watch:
        t._watch.unread = None


def stop_watching(t: Watchable) -> None:
    """Stop watching a tensor whose memory may now be read without going through it."""
    note_read(t)
    t.__dict__["_watch"] = None


def unwatched(t: Any) -> Any:
    """Return a tensor that NumPy too makes as a copy, so that no write to it counts as lost."""
    stop_watching(t)
    return t


def user_frame() -> FrameType:
    """Return the innermost frame of the user's own code."""
    frame = sys._getframe(1)
    while frame.f_back and not is_user_code(frame):
        frame = frame.f_back
    return frame


def warn_user(message: str) -> None:
    """Warn at the line of the user's code that made the call."""
    frame = user_frame()
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    module = frame.f_globals.get("__name__")
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, module, shown)


def is_user_code(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("hpcparallel", "numpy")
