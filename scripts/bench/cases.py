"""The tensors that the exchange is timed on, and values that show a misplaced element."""

import math
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    """A tensor goes from blocks of dimension `src` to blocks of `dst`, or with None to every rank."""

    shape: tuple
    dtype: str = "float32"
    src: int = 0
    dst: int | None = -1

    def __str__(self):
        way = (
            ""
            if self[2:] == (0, -1)
            else ", replicated"
            if self.dst is None
            else f", {self.src} to {self.dst}"
        )
        return f"{' x '.join(map(str, self.shape))} {self.dtype}{way}"

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def calls(self):
        """Return how many calls one timing needs to outlast the clock's noise."""
        return min(200, max(1, (64 << 20) // self.nbytes))

    def values(self, ranges):
        """Return the block with these ranges of indices. float32 holds its integers exactly."""
        flat = np.zeros((), np.int64)
        for extent, indices in zip(self.shape, ranges, strict=True):
            flat = np.add.outer(flat * extent, np.asarray(indices))
        return (flat % 16_777_213).astype(self.dtype)

    def block(self, dim, rank, size):
        """Return a rank's block when `dim` is cut as by `numpy.array_split`."""
        ranges = [np.arange(extent) for extent in self.shape]
        if dim is not None:
            ranges[dim] = np.array_split(ranges[dim], size)[rank]
        return self.values(ranges)


SMALL = Case((64, 64))
LARGE = [Case(shape) for shape in [(1024, 1024), (8192, 8192), (256, 256, 256), (4096, 1024, 8)]]
ODD = [
    Case((61, 67)),
    Case((4099, 4093)),
    Case((251, 257, 263)),
    Case((1021, 1031), "float64", src=1, dst=0),
    Case((2053, 1021, 7), src=2, dst=0),
]
OTHERS = [
    Case((4096, 4096), "float64"),
    Case((256, 256, 256), "complex64"),
    Case((4099, 4093)),
    Case((256, 256, 256), "complex128", src=2, dst=1),
    Case((8192, 8192), dst=None),
]


def check(what, got, expected):
    if not np.array_equal(got, expected):
        raise AssertionError(f"{what} gave wrong values")
