"""Memory for Ascend, which has no strided copy: ranges go through a pinned window, packed on the host."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import Array
from .addresses import address_of, bounds, host_bytes, is_one_run, owner_of, packed
from .backend import Region
from .host import HostMemory
from .memory import Memory, Strided
from .pools import Buffer

if TYPE_CHECKING:
    from .ascend import AscendBackend

ALIGNMENT = 64  # of allocations, and of both ends of a queued copy
WINDOW = 4 << 20
WIDEST_GAP = 64 << 10  # a wider gap between runs takes longer to copy than another call does

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3


class AscendMemory(Memory):
    __slots__ = ("_address", "_backend", "_owner", "_stream")

    def __init__(self, backend: "AscendBackend", region: Region, stream: int) -> None:
        self._backend, self._stream = backend, stream
        self._address, self.strides, self._owner = region.address, region.strides, region.owner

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
        if high - low != part.nbytes:  # the bytes between the runs must go back as they are
            self._copy(address_of(window), start, window.size, _TO_HOST)
            self.synchronize()
        HostMemory(window).copy_from(host, [(place, inside)])
        # The bytes before `low` may be another tensor's, so they are never written.
        self._copy(start + low, address_of(window) + low, high - low, _TO_DEVICE)

    def _window(self, part: Strided) -> tuple[Array, int, Strided]:
        """Pinned bytes for the aligned range around a part, that range's address, and the part within it."""
        low, high = bounds(part)
        low -= (self._address + low) % ALIGNMENT
        # Windows of one size, so that a single buffer serves. Its pool waits for the copy that last used it.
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
    """Cut a part, and its twin of the same shape, until each piece fits a window and is worth one copy."""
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
    """Cut along a dimension, or else through the one run."""
    offset, shape, strides, width = part
    if dim is None:
        return Strided(offset, (), (), width // 2), Strided(offset + width // 2, (), (), width - width // 2)
    first = shape[dim] // 2
    before, after = shape[:dim], shape[dim + 1 :]
    return (
        Strided(offset, (*before, first, *after), strides, width),
        Strided(offset + first * strides[dim], (*before, shape[dim] - first, *after), strides, width),
    )
