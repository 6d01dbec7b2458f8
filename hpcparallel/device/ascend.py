"""Ascend NPUs through pyACL, which is imported on first use. Its calls return their status last."""

import contextlib
import importlib
from typing import Any

from ..errors import DeviceError, UnsupportedError, also_a
from .ascend_memory import ALIGNMENT, AscendMemory
from .backend import Backend, Region
from .memory import Memory
from .pools import Pool

_HUGE_PAGES_FIRST = 0
_HBM = 1
_ALREADY_INITIALISED = 100002
_OUT_OF_MEMORY = (200000, 207001)
_MEANINGS = {
    100000: "invalid parameter",
    100001: "not initialised",
    107000: "invalid parameter",
    107001: "no such device",
    107002: "no context",
    107003: "the stream belongs to another context",
    200000: "allocation failed",
    207001: "out of device memory",
    207004: "no device",
}

_acl: Any = None
_ours_to_finalize = False


def device_count() -> int:
    count, status = _initialised().rt.get_device_count()
    if status or not count:
        raise DeviceError(
            f"pyACL finds no Ascend device (status {status}).\n"
            "Install the NPU driver, and check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
        )
    return int(count)


def open_backend(index: int) -> Backend:
    return AscendBackend(index)


def finalize() -> None:
    """End pyACL, unless another library started it."""
    global _acl
    acl, _acl = _acl, None
    if acl is not None and _ours_to_finalize:
        _checked("finalize", acl.finalize())


def cannot_compute(device: str) -> Exception:
    return also_a(
        DeviceError,
        TypeError,
        f"Data on {device} can be moved, saved and loaded, but hpcparallel can't compute on Ascend.\n"
        "Move it first, with t.to('cpu') or to_host(), or pass its address to a kernel of your own.",
    )


def _initialised() -> Any:
    global _acl, _ours_to_finalize
    if _acl is None:
        try:
            acl = importlib.import_module("acl")
        except ImportError as error:
            raise DeviceError(
                f"Device 'ascend' needs pyACL, the module acl, which can't be imported ({error}).\n"
                "Install Huawei's CANN toolkit and source its set_env.sh. pip has no working package of it."
            ) from error
        if (status := acl.init()) != _ALREADY_INITIALISED:
            _checked("init", status)
        _acl, _ours_to_finalize = acl, status == 0
    return _acl


def _checked(call: str, result: Any) -> Any:
    """The values that a call returned before its status."""
    *values, status = result if isinstance(result, tuple) else (result,)
    if status != 0:
        meaning = f" ({_MEANINGS[status]})" if status in _MEANINGS else ""
        raise DeviceError(f"acl.{call} failed with status {status}{meaning}. CANN's log has the details.")
    return values[0] if len(values) == 1 else values


class AscendBackend(Backend):
    alignment = ALIGNMENT

    def __init__(self, index: int) -> None:
        self._rt, self._index = _initialised().rt, index
        self._streams: set[int] = set()
        self._busy: set[int] = set()  # streams with copies that nothing has waited for
        _checked("rt.set_device", self._rt.set_device(index))
        with contextlib.ExitStack() as undo:
            undo.callback(self._rt.reset_device, index)
            self.context = _checked("rt.create_context", self._rt.create_context(index))
            undo.pop_all()
        self.windows = Pool(self, f"ascend:{index}", pinned=True)

    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        self._enter()
        address, status = (
            self._rt.malloc_host(nbytes) if pinned else self._rt.malloc(nbytes, _HUGE_PAGES_FIRST)
        )
        if status in _OUT_OF_MEMORY:
            raise MemoryError("the host can pin no more" if pinned else self._room())
        return int(_checked("rt.malloc_host" if pinned else "rt.malloc", (address, status)))

    def free(self, address: int, *, pinned: bool) -> None:
        self._call("free_host" if pinned else "free", address)

    def create_stream(self) -> int:
        stream: int = self._call("create_stream")
        self._streams.add(stream)
        return stream

    def destroy_stream(self, stream: int) -> None:
        self._call("destroy_stream", stream)
        self._streams.discard(stream)

    def handle_of(self, stream: Any) -> int | None:
        return stream if type(stream) is int else None

    def synchronize(self, stream: int | None = None) -> None:
        for each in list(self._busy) if stream is None else [stream]:
            self._call("synchronize_stream", each)
            self._busy.discard(each)

    def copy(self, target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        """Queue a copy. The host end must be pinned. Unaligned ends can't be queued, so they block."""
        if target % ALIGNMENT or source % ALIGNMENT:
            self.synchronize(stream)
            self._call("memcpy", target, nbytes, source, nbytes, kind)
        else:
            self._call("memcpy_async", target, nbytes, source, nbytes, kind, stream)
            self._busy.add(stream)

    def memory(self, region: Region, stream: int) -> Memory:
        return AscendMemory(self, region, stream)

    def array(self, region: Region) -> Any:
        raise also_a(
            UnsupportedError,
            BufferError,
            f"NumPy, CuPy and DLPack can't view the memory of ascend:{self._index}. Copy it with to_host().",
        )

    def close(self) -> None:
        self.windows.empty_cache()
        for stream in list(self._streams):
            self.synchronize(stream)
            self.destroy_stream(stream)
        _checked("rt.destroy_context", self._rt.destroy_context(self.context))
        _checked("rt.reset_device", self._rt.reset_device(self._index))

    def _room(self) -> str:
        free, total = self._call("get_mem_info", _HBM)
        return f"the device has {free} of {total} free"

    def _enter(self) -> None:
        # The current context belongs to the thread, and any other library may have changed it.
        _checked("rt.set_context", self._rt.set_context(self.context))

    def _call(self, name: str, *arguments: int) -> Any:
        self._enter()
        return _checked(f"rt.{name}", getattr(self._rt, name)(*arguments))
