"""Ascend NPUs, through pyACL. Each of its calls returns a status as its last value."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...dtypes import Array
from ...errors import DeviceError, UnsupportedError, also_a
from ..addresses import address_of, host_bytes, owner_of
from ..host import HostMemory
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, bounds, is_one_run, packed
from ..pools import Buffer, Pool

ALIGNMENT = 64  # allocations and both ends of a queued copy need this alignment
WINDOW = 4 << 20
WIDEST_GAP = 64 << 10  # copying a wider gap between runs takes longer than another call

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3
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
    """Return the values of a pyACL call without its status, and raise if the call failed."""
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
        self._busy: set[int] = set()  # the streams with copies that nothing has waited for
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
        """Queue a copy, whose host end must be pinned.

        A copy with an unaligned end can't be queued, so it blocks.
        """
        if target % ALIGNMENT or source % ALIGNMENT:
            self.synchronize(stream)
            self._call("memcpy", target, nbytes, source, nbytes, kind)
        else:
            self._call("memcpy_async", target, nbytes, source, nbytes, kind, stream)
            self._busy.add(stream)

    def memory(self, raw: RawArray, stream: int) -> Memory:
        return AscendMemory(self, raw, stream)

    def array(self, raw: RawArray) -> Any:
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


class AscendMemory(Memory):
    """Memory on Ascend, which has no strided copy.

    Ranges of it go through a pinned window, and are packed on the host.
    """

    __slots__ = ("_address", "_backend", "_owner", "_stream")

    def __init__(self, backend: AscendBackend, raw: RawArray, stream: int) -> None:
        self._backend, self._stream = backend, stream
        self._address, self.strides, self._owner = raw.address, raw.strides, raw.owner

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        host = HostMemory(into)
        for ours, theirs in _laid_out(parts):
            if _is_pinned(into) and is_one_run(ours):
                self._copy(
                    address_of(into) + theirs.offset, self._address + ours.offset, ours.nbytes, _TO_HOST
                )
            else:
                for piece, place in _windows(ours, theirs):
                    self._read(piece, host, place)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        host = HostMemory(data)
        for ours, theirs in _laid_out(parts):
            if _is_pinned(data) and is_one_run(ours):
                source = address_of(data) + theirs.offset
                self._copy(self._address + ours.offset, source, ours.nbytes, _TO_DEVICE)
            else:
                for piece, place in _windows(ours, theirs):
                    self._write(piece, host, place)

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, AscendMemory)
        if source._stream != self._stream:
            source.synchronize()
        for theirs, ours in pairs:
            if not ours.nbytes:
                continue
            start, origin = self._address + ours.offset, source._address + theirs.offset
            if is_one_run(ours) and is_one_run(theirs) and not (start % ALIGNMENT or origin % ALIGNMENT):
                self._copy(start, origin, ours.nbytes, _ON_DEVICE)
                continue
            for piece, place in _windows(ours, theirs):
                carried = np.empty(piece.nbytes, np.uint8)
                source.pack([place], carried)
                self.unpack(carried, [piece])

    def synchronize(self) -> None:
        self._backend.synchronize(self._stream)

    def _read(self, part: Strided, host: HostMemory, place: Strided) -> None:
        window, start, inside = self._window(part)
        self._copy(address_of(window), start, window.size, _TO_HOST)
        self.synchronize()
        host.copy_from(HostMemory(window), [(inside, place)])

    def _write(self, part: Strided, host: HostMemory, place: Strided) -> None:
        window, start, inside = self._window(part)
        low, high = bounds(inside)
        if high - low != part.nbytes:  # the bytes between the runs must be written back unchanged
            self._copy(address_of(window), start, window.size, _TO_HOST)
            self.synchronize()
        HostMemory(window).copy_from(host, [(place, inside)])
        # The bytes before `low` may be another tensor's, so they are never written.
        self._copy(start + low, address_of(window) + low, high - low, _TO_DEVICE)

    def _window(self, part: Strided) -> tuple[Array, int, Strided]:
        """Return a pinned window for the aligned range around `part`.

        Also return the address of that range on the device, and where `part` lies within it.
        """
        low, high = bounds(part)
        low -= (self._address + low) % ALIGNMENT
        # All windows have one size, so that one buffer serves. Its pool waits for the last copy that used it.
        buffer = self._backend.windows.allocate(WINDOW + ALIGNMENT, self._backend)
        window = host_bytes(buffer.address, high - low, buffer)
        return window, self._address + low, part._replace(offset=part.offset - low)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self._backend.copy(target, source, nbytes, kind, self._stream)


def _is_pinned(array: Array) -> bool:
    owner = owner_of(array)
    return isinstance(owner, Buffer) and owner.is_pinned


def _laid_out(parts: Sequence[Strided]) -> Iterator[tuple[Strided, Strided]]:
    at = 0
    for part in parts:
        if part.nbytes:
            yield part, packed(part, at)
            at += part.nbytes


def _windows(part: Strided, twin: Strided) -> Iterator[tuple[Strided, Strided]]:
    """Cut `part` and `twin`, which have one shape, until each piece fits a window and has no wide gaps."""
    low, high = bounds(part)
    runs = part.nbytes // part.width
    if max(high - low, part.nbytes) <= WINDOW and high - low - part.nbytes <= (runs - 1) * WIDEST_GAP:
        yield part, twin
        return
    long_dims = [dim for dim, extent in enumerate(part.shape) if extent > 1]
    dim = max(long_dims, key=lambda dim: abs(part.strides[dim]), default=None)
    for half, twin_half in zip(_halves(part, dim), _halves(twin, dim), strict=True):
        yield from _windows(half, twin_half)


def _halves(part: Strided, dim: int | None) -> tuple[Strided, Strided]:
    """Cut a part in half along `dim`. If that is None, the part is a single run, and the run is cut."""
    offset, shape, strides, width = part
    if dim is None:
        return Strided(offset, (), (), width // 2), Strided(offset + width // 2, (), (), width - width // 2)
    first = shape[dim] // 2
    before, after = shape[:dim], shape[dim + 1 :]
    return (
        Strided(offset, (*before, first, *after), strides, width),
        Strided(offset + first * strides[dim], (*before, shape[dim] - first, *after), strides, width),
    )
