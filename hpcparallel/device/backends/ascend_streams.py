"""The streams of an Ascend device.

A stream takes work only in the context that made it, and ends with that context, without notice. So all
copies run on streams in the device's default context, which is held open. A stream in a user's context
carries only the user's kernels, and copies wait for it.
"""

import contextlib
import dataclasses
from typing import NamedTuple

from ...errors import DeviceError, also_a
from .ascend_calls import (
    ALIGNMENT,
    HUGE_PAGES_FIRST,
    ON_DEVICE,
    OTHER_CONTEXT,
    GoneError,
    attempt,
    call,
    callers_context,
    checked,
    runtime,
)

_NOT_SUPPORTED = (200006, 207000)


class Lane(NamedTuple):
    """A stream's handle and its context. That is None for a borrowed stream whose context was never seen."""

    handle: int
    context: int | None


@dataclasses.dataclass(eq=False)
class StreamPair:
    """The streams behind one `Stream`. It has none for `kernels` until its handle is first asked for."""

    copies: int
    kernels: Lane | None = None
    is_borrowed: bool = False


class Streams:
    """Makes, borrows and waits for the streams of one device, and copies on them."""

    def __init__(self, index: int, context: int) -> None:
        self._index, self._context = index, context
        self._owned: set[StreamPair] = set()
        self._busy: set[int] = set()  # the streams with copies that nothing has waited for
        self._seen = {context: None}  # the contexts that were found current, in order
        self._scratch = 0
        self.copies_rows = hasattr(runtime(), "memcpy2d_async")
        self._shared: int = call(context, "create_stream")  # it copies for all borrowed streams

    def is_lost(self) -> bool:
        """Return whether the device was reset.

        Only a stream can tell: the default context has its old handle again once the device is set anew.
        """
        return not self._wait(Lane(self._shared, self._context))

    def require_device(self) -> None:
        call(self._context, "synchronize_stream", self._shared)

    def create(self) -> StreamPair:
        self.require_device()
        self._owned.add(pair := StreamPair(call(self._context, "create_stream")))
        return pair

    def borrow(self, handle: int) -> StreamPair:
        self.require_device()
        lane = Lane(handle, self._find_context(handle))
        if lane.context is None and not self._wait(lane):
            raise also_a(
                DeviceError,
                ValueError,
                f"pyACL has no stream {handle:#x}. Pass one from acl.rt.create_stream that still exists.",
            )
        return StreamPair(self._shared, lane, is_borrowed=True)

    def destroy(self, pair: StreamPair) -> None:
        for lane in (self._other_lane(pair), Lane(pair.copies, self._context)):
            if lane is not None and self._wait(lane):
                call(lane.context or self._context, "destroy_stream", lane.handle)
            pair.kernels = None
        self._owned.discard(pair)

    def lane_for_kernels(self, pair: StreamPair) -> Lane:
        """Return the stream that the user launches on.

        One of our own is placed in the context of the first caller who asks, and stays while that lasts.
        """
        lane = pair.kernels
        if lane is not None and (pair.is_borrowed or lane.context == self._context or self._takes_work(lane)):
            return lane
        context = self._callers_context() or self._context
        handle = pair.copies if context == self._context else call(context, "create_stream")
        pair.kernels = lane = Lane(handle, context)
        return lane

    def context_of(self, pair: StreamPair) -> int:
        handle, context = self.lane_for_kernels(pair)
        if (context := context or self._find_context(handle)) is None:
            raise DeviceError(
                f"The context of the stream {handle:#x} isn't known, and pyACL can't tell it.\n"
                f"Pass the stream while its context on ascend:{self._index} is current."
            )
        pair.kernels = Lane(handle, context)
        return context

    def wait_for_kernels(self, pair: StreamPair) -> None:
        if (lane := self._other_lane(pair)) is not None:
            self._wait(lane)

    def wait_for_copies(self, stream: int | None) -> None:
        for each in list(self._busy) if stream is None else [stream]:
            self._wait(Lane(each, self._context))
            self._busy.discard(each)

    def copy(self, target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        """Queue a copy, whose host end must be pinned. One with an unaligned end blocks instead."""
        if target % ALIGNMENT or source % ALIGNMENT:
            call(self._context, "synchronize_stream", stream)
            call(self._context, "memcpy", target, nbytes, source, nbytes, kind)
        else:
            call(self._context, "memcpy_async", target, nbytes, source, nbytes, kind, stream)
            self._busy.add(stream)

    def copy_rows(self, *arguments: int, stream: int, is_pinned: bool) -> bool:
        """Copy with the arguments of `memcpy2d`, and return False if this product can't.

        The copy is queued if its host end is pinned, and blocks otherwise.
        """
        if is_pinned:
            name, arguments = "memcpy2d_async", (*arguments, stream)
            self._busy.add(stream)
        else:
            name = "memcpy2d"
            call(self._context, "synchronize_stream", stream)
        if (status := attempt(self._context, name, *arguments)) in _NOT_SUPPORTED:
            self.copies_rows = False
            return False
        checked(f"rt.{name}", status)
        return True

    def close(self) -> None:
        for pair in list(self._owned):
            self.destroy(pair)
        if not self.is_lost():
            if self._scratch:
                call(self._context, "free", self._scratch)
            call(self._context, "destroy_stream", self._shared)

    def _other_lane(self, pair: StreamPair) -> Lane | None:
        lane = pair.kernels
        return None if lane is None or lane.handle == pair.copies else lane

    def _wait(self, lane: Lane) -> bool:
        """Wait for a stream, and return False if it no longer exists. Any context can wait for any stream."""
        try:
            call(lane.context or self._context, "synchronize_stream", lane.handle)
        except GoneError:
            return False
        return True

    def _callers_context(self) -> int | None:
        if (context := callers_context(self._index)) is not None:
            self._seen.pop(context, None)
            self._seen[context] = None
        return context

    def _find_context(self, handle: int) -> int | None:
        """Return a stream's context. pyACL can't tell it, so the known ones are tried, the caller's first."""
        self._callers_context()
        lanes = [Lane(handle, context) for context in reversed(list(self._seen))]
        return next((lane.context for lane in lanes if self._takes_work(lane)), None)

    def _takes_work(self, lane: Lane) -> bool:
        """Return whether a stream exists and belongs to the lane's context, by giving it a byte to copy."""
        self._scratch = self._scratch or call(self._context, "malloc", 2 * ALIGNMENT, HUGE_PAGES_FIRST)
        arguments = self._scratch + ALIGNMENT, 1, self._scratch, 1, ON_DEVICE, lane.handle
        with contextlib.suppress(GoneError):
            if (
                status := attempt(lane.context or self._context, "memcpy_async", *arguments)
            ) != OTHER_CONTEXT:
                checked("rt.memcpy_async", status)
                return True
        return False
