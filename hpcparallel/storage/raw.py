"""Boxes of a row-major array that lies in a file as plain bytes."""

import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..dtypes import Array, DType
from ..errors import CorruptionError
from ..layout import Shape
from ..layout.placement import Box
from ..layout.shapes import c_strides, flat_index
from .batches import BATCH_BYTES, shape_of

_SHORTEST_WRITEBACK = 512 << 10


class Extent(NamedTuple):
    """Where an array lies in a file."""

    offset: int
    shape: Shape
    itemsize: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.itemsize

    def runs(self, box: Box, data: Array) -> Iterator[tuple[int, Array]]:
        """The file offset and the bytes of each contiguous run of `box`, whose values `data` holds."""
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
        """The offsets from the first byte of `box` to its last."""
        first, last = (flat_index((ends[side] - side for ends in box), self.shape) for side in (0, 1))
        return range(self.offset + first * self.itemsize, self.offset + (last + 1) * self.itemsize)

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        for offset, run in self.runs(box, out):
            done = 0
            while done < len(run):
                if not (count := os.preadv(fd, [run[done:].data], offset + done)):
                    raise CorruptionError(f"{path} is truncated: it has no byte {offset + done}.")
                done += count


def write_run(fd: int, offset: int, run: Array) -> None:
    for start in range(0, len(run), BATCH_BYTES):
        piece = run[start : start + BATCH_BYTES]
        write_at(fd, offset + start, piece.data)
        if len(piece) >= _SHORTEST_WRITEBACK:
            # With the page before, which was held back, or the disk would get a gap to fill later.
            before = min(offset + start, mmap.PAGESIZE)
            _start_writeback(fd, offset + start - before, before + len(piece))


def write_at(fd: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        offset, data = offset + count, data[count:]


def _start_writeback(fd: int, offset: int, nbytes: int) -> None:
    """Let the disk work while the next batch is made, instead of all at the fsync."""
    # Linux starts writing the dirty pages in the range, and drops only those that are already clean.
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


def bytes_of(array: Array) -> Array:
    """A row-major array's memory."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def array_in(scratch: Array, shape: Shape, dtype: DType) -> Array:
    """A row-major array at the start of a buffer of bytes."""
    return scratch[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
