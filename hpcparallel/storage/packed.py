"""Arrays of 4-bit and 6-bit values: a byte each in memory, but end to end in a file, lowest bit first."""

import math
from typing import NamedTuple

import numpy as np

from ..dtypes import Array
from ..layout import Shape
from ..layout.placement import Box
from .raw import Extent, write_at


class PackedExtent(NamedTuple):
    """Like `Extent`. Neighbouring boxes may share a byte, so only one process may write such an array."""

    offset: int
    shape: Shape
    bits: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.bits // 8

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        for start, run in Extent(0, self.shape, 1).runs(box, out):
            _, values, skipped = self._around(fd, start, len(run), path)
            run[...] = values[skipped : skipped + len(run)]

    def write(self, fd: int, box: Box, data: Array) -> None:
        per_group, group_bytes = _group(self.bits)
        for start, run in Extent(0, self.shape, 1).runs(box, data):
            offset, values = self.offset + start // per_group * group_bytes, run
            if start % per_group or len(run) % per_group:
                offset, values, skipped = self._around(fd, start, len(run), "The new file")
                values[skipped : skipped + len(run)] = run
            write_at(fd, offset, _regrouped(values, self.bits, 8).data)

    def _around(self, fd: int, start: int, count: int, path: str) -> tuple[int, Array, int]:
        """The whole groups that hold a run: their offset, their values, and how many precede the run."""
        per_group, group_bytes = _group(self.bits)
        first, skipped = divmod(start, per_group)
        data = np.empty(-(-(skipped + count) // per_group) * group_bytes, np.uint8)
        offset = self.offset + first * group_bytes
        Extent(offset, data.shape, 1).read(fd, ((0, len(data)),), data, path)
        return offset, _regrouped(data, 8, self.bits), skipped


def _group(bits: int) -> tuple[int, int]:
    """The fewest values that fill whole bytes, and how many bytes those are."""
    return math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8


def _regrouped(fields: Array, old_bits: int, new_bits: int) -> Array:
    """The same stream of bits, in fields of another width."""
    group_bits = math.lcm(old_bits, new_bits)
    old = fields.reshape(-1, group_bits // old_bits)
    words = np.zeros(len(old), np.min_scalar_type((1 << group_bits) - 1))
    for at, column in enumerate(old.T):
        words |= (column & ((1 << old_bits) - 1)).astype(words.dtype) << (at * old_bits)
    new = np.empty((len(old), group_bits // new_bits), np.uint8)
    for at, column in enumerate(new.T):
        column[...] = (words >> (at * new_bits)) & ((1 << new_bits) - 1)
    return new.reshape(-1)
