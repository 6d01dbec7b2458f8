"""Ascend NPUs, through pyACL."""

import contextlib
from typing import Any

from ...errors import DeviceError, UnsupportedError, also_a
from ..interface import Backend, RawArray
from ..memory import Memory
from ..pools import Pool
from .ascend_calls import ALIGNMENT, HUGE_PAGES_FIRST, attempt, call, checked, keeping_context, runtime
from .ascend_calls import finalize as finalize
from .ascend_memory import AscendMemory
from .ascend_streams import StreamPair, Streams

_HBM = 1
_OUT_OF_MEMORY = (200000, 207001)


def device_count() -> int:
    count, status = runtime().get_device_count()
    if status or not count:
        raise DeviceError(
            f"pyACL finds no Ascend device (status {status}).\n"
            "Install the NPU driver, and check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
        )
    return int(count)


def open_backend(index: int) -> Backend:
    return AscendBackend(index)


def cannot_compute(device: str) -> Exception:
    return also_a(
        DeviceError,
        TypeError,
        f"Data on {device} can be moved, saved and loaded, but hpcparallel can't compute on Ascend.\n"
        "Move it first, with t.to('cpu') or to_host(), or pass its address to a kernel of your own.",
    )


class AscendBackend(Backend):
    """A device, in its default context. That is counted by reference, so users can't end it by accident."""

    alignment = ALIGNMENT
    context: int

    def __init__(self, index: int) -> None:
        self._index = index
        with keeping_context(), contextlib.ExitStack() as undo:
            checked("rt.set_device", runtime().set_device(index))
            undo.callback(runtime().reset_device, index)
            self.context = checked("rt.get_context", runtime().get_context())
            self._streams = Streams(index, self.context)
            undo.pop_all()
        self._windows = Pool(self, f"ascend:{index}", pinned=True)

    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        self._streams.require_device()
        name, policy = ("malloc_host", ()) if pinned else ("malloc", (HUGE_PAGES_FIRST,))
        address, status = attempt(self.context, name, nbytes, *policy)
        if status in _OUT_OF_MEMORY:
            raise MemoryError("the host can pin no more" if pinned else self._room())
        return int(checked(f"rt.{name}", (address, status)))

    def free(self, address: int, *, pinned: bool) -> None:
        if not self._streams.is_lost():  # after a reset, the address may be someone else's
            call(self.context, "free_host" if pinned else "free", address)

    def create_stream(self) -> StreamPair:
        return self._streams.create()

    def borrow_stream(self, native: int) -> StreamPair:
        return self._streams.borrow(native)

    def destroy_stream(self, stream: StreamPair) -> None:
        self._streams.destroy(stream)

    def handle_of(self, stream: Any) -> int | None:
        return stream if type(stream) is int else None

    def native_of(self, stream: StreamPair) -> int:
        return self._streams.lane_for_kernels(stream).handle

    def context_of(self, stream: StreamPair | None) -> int:
        return self.context if stream is None else self._streams.context_of(stream)

    def synchronize(self, stream: StreamPair | None = None) -> None:
        if stream is not None:
            self._streams.wait_for_kernels(stream)
        self._streams.wait_for_copies(None if stream is None else stream.copies)

    def memory(self, raw: RawArray, stream: StreamPair) -> Memory:
        return AscendMemory(raw, self._streams, stream, lambda nbytes: self._windows.allocate(nbytes, self))

    def array(self, raw: RawArray) -> Any:
        raise also_a(
            UnsupportedError,
            BufferError,
            f"NumPy, CuPy and DLPack can't view the memory of ascend:{self._index}. Copy it with to_host().",
        )

    def close(self) -> None:
        self._windows.empty_cache()
        is_lost = self._streams.is_lost()
        self._streams.close()
        if not is_lost:  # otherwise the only references left are the user's
            with keeping_context():
                checked("rt.reset_device", runtime().reset_device(self._index))

    def _room(self) -> str:
        free, total = call(self.context, "get_mem_info", _HBM)
        return f"the device has {free} of {total} free"
