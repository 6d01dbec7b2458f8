"""Reads and writes boxes of a row-major array that lies at an offset in a file."""

import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...dtypes import Array, DType
from ...errors import CorruptionError
from ...layout import Shape
from ...layout.boxes import shape_of
from ...layout.placement import Box
from ...layout.shapes import c_strides, flat_index
from ..batching.batches import BATCH_BYTES

_SHORTEST_WRITEBACK = 512 << 10
_PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


class Extent(NamedTuple):
    """Where an array lies in a file."""

    offset: int
    shape: Shape
    itemsize: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.itemsize

    def runs(self, box: Box, data: Array) -> Iterator[tuple[int, Array]]:
        """Yield the file offset and the bytes of each contiguous run of `box`. `data` holds the box."""
        if not data.size:
            return
        sizes, strides = shape_of(box), c_strides(self.shape, self.itemsize)
        outer = max((dim for dim, size in enumerate(sizes) if size != self.shape[dim]), default=0)
        start = self.offset + sum(low * stride for (low, _), stride in zip(box, strides, strict=True))
        steps = [
            range(0, size * stride, stride) for size, stride in zip(sizes[:outer], strides, strict=False)
        ]
        rows = bytes_of(data).reshape(math.prod(sizes[:outer]), -1)
        for shifts, row in zip(itertools.product(*steps), rows, strict=True):
            yield start + sum(shifts), row

    def span(self, box: Box) -> range:
        """Return the offsets from the first byte of `box` to its last."""
        first, last = (flat_index((ends[side] - side for ends in box), self.shape) for side in (0, 1))
        return range(self.offset + first * self.itemsize, self.offset + (last + 1) * self.itemsize)

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        for offset, run in self.runs(box, out):
            read_at(fd, offset, run.data, path)


class PackedExtent(NamedTuple):
    """An extent of 4-bit or 6-bit values.

    Each has a byte in memory, but the file packs them end to end, lowest bit first.
    Neighbouring boxes may share a byte, so one process must write such an array, in order.
    """

    offset: int
    shape: Shape
    bits: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.bits // 8

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        per_group, group_bytes = _group(self.bits)
        for start, run in Extent(0, self.shape, 1).runs(box, out):
            first, skipped = divmod(start, per_group)
            data = np.empty(-(-(skipped + len(run)) // per_group) * group_bytes, np.uint8)
            Extent(self.offset + first * group_bytes, data.shape, 1).read(fd, ((0, len(data)),), data, path)
            run[...] = _regrouped(data, 8, self.bits)[skipped : skipped + len(run)]

    def pack(self, box: Box, data: Array, left: bytes) -> tuple[int, Array, bytes]:
        """Pack the next run of the array. Return its offset, its bytes, and the values left over.

        The values left over fill no whole byte. Pass them as `left` with the next run.
        """
        per_group, group_bytes = _group(self.bits)
        ((start, run),) = Extent(0, self.shape, 1).runs(box, data)
        values = np.concatenate([np.frombuffer(left, np.uint8), run]) if left else run
        whole = len(values) - len(values) % per_group
        offset = self.offset + start // per_group * group_bytes
        return offset, _regrouped(values[:whole], self.bits, 8), values[whole:].tobytes()


def is_packed(dtype: DType) -> bool:
    return dtype.type.__name__ in _PACKED_BITS


def bits_in(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * _PACKED_BITS.get(dtype.type.__name__, 8 * dtype.itemsize)


def extent_at(offset: int, shape: Shape, dtype: DType) -> Extent | PackedExtent:
    """Return the extent of an array in a file that packs values of fewer than 8 bits."""
    if is_packed(dtype):
        return PackedExtent(offset, shape, bits_in((), dtype))
    return Extent(offset, shape, dtype.itemsize)


def _group(bits: int) -> tuple[int, int]:
    """Return the fewest values that fill whole bytes, and how many bytes they fill."""
    return math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8


def _regrouped(fields: Array, old_bits: int, new_bits: int) -> Array:
    """Return the same stream of bits in fields of another width."""
    group_bits = math.lcm(old_bits, new_bits)
    old = fields.reshape(-1, group_bits // old_bits)
    words = np.zeros(len(old), np.min_scalar_type((1 << group_bits) - 1))
    for at, column in enumerate(old.T):
        words |= (column & ((1 << old_bits) - 1)).astype(words.dtype) << (at * old_bits)
    new = np.empty((len(old), group_bits // new_bits), np.uint8)
    for at, column in enumerate(new.T):
        column[...] = (words >> (at * new_bits)) & ((1 << new_bits) - 1)
    return new.reshape(-1)


def write_run(fd: int, offset: int, run: Array) -> None:
    for start in range(0, len(run), BATCH_BYTES):
        piece = run[start : start + BATCH_BYTES]
        write_at(fd, offset + start, piece.data)
        if len(piece) >= _SHORTEST_WRITEBACK:
            # Include the page before, which was held back. Otherwise the disk gets a gap to fill later.
            before = min(offset + start, mmap.PAGESIZE)
            _start_writeback(fd, offset + start - before, before + len(piece))


def read_at(fd: int, offset: int, data: memoryview, path: str) -> None:
    while data:
        if not (count := os.preadv(fd, [data], offset)):
            raise CorruptionError(f"{path} is truncated: it has no byte {offset}.")
        offset, data = offset + count, data[count:]


def write_at(fd: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        offset, data = offset + count, data[count:]


def _start_writeback(fd: int, offset: int, nbytes: int) -> None:
    """Start writing to the disk now, while the next batch is made, instead of at the final fsync."""
    # Linux starts writing the dirty pages in the range, and drops only those that are already clean.
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


def bytes_of(array: Array) -> Array:
    """Return a row-major array's memory as bytes."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def array_in(scratch: Array, shape: Shape, dtype: DType) -> Array:
    """Return a row-major array at the start of a buffer of bytes."""
    return scratch[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
