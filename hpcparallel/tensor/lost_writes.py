"""Noticing a write to a copy, such as `t[1:]`, that NumPy would have made a view.

A write takes `_block` off such a copy, so that whatever next reaches for the values has to put it back, and
counts as a read. Other tensors pay nothing for this.
"""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..errors import LostWriteWarning

if TYPE_CHECKING:
    from .sharded import ShardedTensor


class Watch:
    """What is known of one copy. It outlives the copy, to report on it."""

    __slots__ = ("is_armed", "originals", "process", "unread", "what")

    def __init__(self, what: str, originals: list[weakref.ref[Any]]) -> None:
        self.what, self.originals, self.is_armed = what, originals, False
        self.process = 0
        self.unread: tuple[str, int, dict[str, Any]] | None = None
        """The file, line and globals of the last write, until something reads it."""

    def report(self) -> None:
        if self.unread and self.process == os.getpid():  # not a forked child, whose parent may yet read it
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


def instead_of_view(copy: ShardedTensor, original: ShardedTensor, what: str) -> ShardedTensor:
    """Watch `copy`, and return it. `what` is as in "a slice of"."""
    if copy is not original:
        earlier = (
            [each for each in original._watch.originals if each() is not None] if original._watch else []
        )
        copy.__dict__["_watch"] = Watch(what, [weakref.ref(original._shard), *earlier])
    return copy


def note_write(t: ShardedTensor) -> None:
    """Call this last, since the work of writing also reaches for the values."""
    if (watch := t._watch) is None:
        return
    # With the originals gone, as after `t = t[1:]`, a view would do no more than the copy does.
    is_alone = watch.originals[0]() is None and all(each() is None for each in watch.originals)
    if is_alone or not (watch.is_armed or (t.is_member and t.size)):
        stop_watching(t)
        return
    if not watch.is_armed:
        watch.is_armed, watch.process = True, os.getpid()
        weakref.finalize(t, watch.report)
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    watch.unread = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    t.__dict__.pop("_block", None)


def note_read(t: ShardedTensor) -> None:
    if t._watch:
        t._watch.unread = None


def stop_watching(t: ShardedTensor) -> None:
    """For a tensor whose memory may be read without it from now on."""
    note_read(t)
    t.__dict__["_watch"] = None


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("hpcparallel", "numpy")
