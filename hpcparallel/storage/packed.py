"""Arrays of 4-bit and 6-bit values: a byte each in memory, but end to end in a file, lowest bit first."""

import math
from typing import NamedTuple

import numpy as np

from ..dtypes import Array
from ..layout import Shape
from ..layout.placement import Box
from .raw import Extent


class PackedExtent(NamedTuple):
    """Like `Extent`. Neighbouring boxes may share a byte, so one process writes such an array, in order."""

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
        """For the next run of the array: an offset, the bytes for it, and the values that fill no whole byte.

        Those are `left` for the run after it.
        """
        per_group, group_bytes = _group(self.bits)
        ((start, run),) = Extent(0, self.shape, 1).runs(box, data)
        values = np.concatenate([np.frombuffer(left, np.uint8), run]) if left else run
        whole = len(values) - len(values) % per_group
        offset = self.offset + start // per_group * group_bytes
        return offset, _regrouped(values[:whole], self.bits, 8), values[whole:].tobytes()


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
