"""Copies to and from the strided parts of a block on Ascend."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...dtypes import Array
from ..addresses import address_of, host_bytes, owner_of
from ..host import HostMemory
from ..interface import RawArray
from ..memory import Memory, Strided, bounds, is_one_run, packed
from ..pools import Buffer
from .ascend_calls import ALIGNMENT, ON_DEVICE, TO_DEVICE, TO_HOST
from .ascend_streams import StreamPair, Streams

WINDOW = 4 << 20
WIDEST_GAP = 64 << 10  # copying a wider gap between runs takes longer than another call
WIDEST_ROW, MOST_ROWS = 5_000_000, 5 << 20  # the limits of memcpy2d_async
_ROW_COST = 64  # in bytes, as rows are transferred one by one


class AscendMemory(Memory):
    """Memory on Ascend, whose only strided copy is of evenly spaced rows, between the host and the device.

    What that doesn't suit goes through a pinned window, gaps included, and is packed on the host.
    """

    __slots__ = ("_address", "_new_window", "_owner", "_pair", "_streams")

    def __init__(
        self, raw: RawArray, streams: Streams, pair: StreamPair, new_window: Callable[[int], Buffer]
    ) -> None:
        self._streams, self._pair, self._new_window = streams, pair, new_window
        self._address, self.strides, self._owner = raw.address, raw.strides, raw.owner

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        self._streams.wait_for_kernels(self._pair)
        for ours, theirs in _laid_out(parts):
            if not self._copy_directly(ours, into, theirs, TO_HOST):
                for piece, place in _pieces(ours, theirs, _fits_window):
                    self._read(piece, HostMemory(into), place)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        self._streams.wait_for_kernels(self._pair)
        for ours, theirs in _laid_out(parts):
            if not self._copy_directly(ours, data, theirs, TO_DEVICE):
                for piece, place in _pieces(ours, theirs, _fits_window):
                    self._write(piece, HostMemory(data), place)

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, AscendMemory)
        self._streams.wait_for_kernels(self._pair)
        if source._pair is not self._pair:
            source.synchronize()
        for theirs, ours in pairs:
            if not ours.nbytes:
                continue
            start, origin = self._address + ours.offset, source._address + theirs.offset
            if is_one_run(ours) and is_one_run(theirs) and not (start % ALIGNMENT or origin % ALIGNMENT):
                self._copy(start, origin, ours.nbytes, ON_DEVICE)
                continue
            # Only some products copy rows within the device.
            for piece, place in _pieces(ours, theirs, lambda part: part.nbytes <= WINDOW):
                carried = np.empty(piece.nbytes, np.uint8)
                source.pack([place], carried)
                self.unpack(carried, [piece])

    def synchronize(self) -> None:
        self._streams.wait_for_kernels(self._pair)
        self._streams.wait_for_copies(self._pair.copies)

    def _copy_directly(self, ours: Strided, host: Array, theirs: Strided, kind: int) -> bool:
        """Copy between `ours` and its packed place in `host`, or return False if windows are to do it."""
        is_pinned = _is_pinned(host)
        here, there = self._address + ours.offset, address_of(host) + theirs.offset
        if is_one_run(ours):
            if is_pinned:
                self._copy(*((there, here) if kind == TO_HOST else (here, there)), ours.nbytes, kind)
            return is_pinned
        if not self._streams.copies_rows or (dim := _row_dim(ours, kind)) is None:
            return False
        steps = [range(0, extent, MOST_ROWS if at == dim else 1) for at, extent in enumerate(ours.shape)]
        for index in itertools.product(*steps):
            on_device = here + sum(map(operator.mul, index, ours.strides)), ours.strides[dim]
            on_host = there + sum(map(operator.mul, index, theirs.strides)), theirs.strides[dim]
            ends = on_host + on_device if kind == TO_HOST else on_device + on_host
            height = min(ours.shape[dim] - index[dim], MOST_ROWS)
            if not self._streams.copy_rows(
                *ends, ours.width, height, kind, stream=self._pair.copies, is_pinned=is_pinned
            ):
                return False
        return True

    def _read(self, part: Strided, host: HostMemory, place: Strided) -> None:
        window, start, inside = self._window(part)
        self._copy(address_of(window), start, window.size, TO_HOST)
        self._streams.wait_for_copies(self._pair.copies)
        host.copy_from(HostMemory(window), [(inside, place)])

    def _write(self, part: Strided, host: HostMemory, place: Strided) -> None:
        window, start, inside = self._window(part)
        low, high = bounds(inside)
        if high - low != part.nbytes:  # the bytes between the runs must be written back unchanged
            self._copy(address_of(window), start, window.size, TO_HOST)
            self._streams.wait_for_copies(self._pair.copies)
        HostMemory(window).copy_from(host, [(place, inside)])
        # The bytes before `low` may be another tensor's, so they are never written.
        self._copy(start + low, address_of(window) + low, high - low, TO_DEVICE)

    def _window(self, part: Strided) -> tuple[Array, int, Strided]:
        """Return a pinned window for the aligned range around `part`.

        Also return the address of that range on the device, and where `part` lies within it.
        """
        low, high = bounds(part)
        low -= (self._address + low) % ALIGNMENT
        # All windows have one size, so that one buffer serves. Its pool waits for the last copy that used it.
        buffer = self._new_window(WINDOW + ALIGNMENT)
        window = host_bytes(buffer.address, high - low, buffer)
        return window, self._address + low, part._replace(offset=part.offset - low)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self._streams.copy(target, source, nbytes, kind, self._pair.copies)


def _is_pinned(array: Array) -> bool:
    owner = owner_of(array)
    return isinstance(owner, Buffer) and owner.is_pinned


def _laid_out(parts: Sequence[Strided]) -> Iterator[tuple[Strided, Strided]]:
    at = 0
    for part in parts:
        if part.nbytes:
            yield part, packed(part, at)
            at += part.nbytes


def _row_dim(part: Strided, kind: int) -> int | None:
    """Return the dimension whose runs go as rows in one call, or None if there is none or windows cost less.

    Costs are in bytes. They are estimates, so windows must win by a factor of 2.
    """
    dims = [dim for dim, stride in enumerate(part.strides) if stride >= part.width and part.shape[dim] > 1]
    if not dims or part.width > WIDEST_ROW:
        return None
    dim = max(dims, key=lambda dim: part.shape[dim])
    (low, high), runs = bounds(part), part.nbytes // part.width
    by_rows = part.nbytes + runs * _ROW_COST + runs // part.shape[dim] * WIDEST_GAP
    by_windows = WIDEST_GAP + min(high - low, part.nbytes + (runs - 1) * WIDEST_GAP)
    trips = 2 if kind == TO_DEVICE else 1  # the gaps are read, and then written back
    return None if 2 * trips * by_windows < by_rows else dim


def _fits_window(part: Strided) -> bool:
    (low, high), runs = bounds(part), part.nbytes // part.width
    return max(high - low, part.nbytes) <= WINDOW and high - low - part.nbytes <= (runs - 1) * WIDEST_GAP


def _pieces(
    part: Strided, twin: Strided, fits: Callable[[Strided], bool]
) -> Iterator[tuple[Strided, Strided]]:
    """Cut `part` and `twin`, which have one shape, until each piece of `part` fits."""
    if fits(part):
        yield part, twin
        return
    long_dims = [dim for dim, extent in enumerate(part.shape) if extent > 1]
    dim = max(long_dims, key=lambda dim: abs(part.strides[dim]), default=None)
    for half, twin_half in zip(_halves(part, dim), _halves(twin, dim), strict=True):
        yield from _pieces(half, twin_half, fits)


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
