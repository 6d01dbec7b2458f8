"""Reads boxes of an array that lies in a file with any strides, as a transposed or sliced one does."""

import math
from typing import NamedTuple

import numpy as np

from ...dtypes import Array
from ...layout.placement import Box
from .extents import bytes_of, read_at

_WINDOW_BYTES = 256 << 10
_LONGEST_GAP = 8 << 10  # Reading through a shorter gap costs less than another system call.
_BYTES_PER_RUN = 64  # what a run's offset takes in a list


class StridedExtent(NamedTuple):
    """Where an array starts in a file, and its strides in bytes. None is negative."""

    offset: int
    strides: tuple[int, ...]

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        """Read `box` into `out`, which may be a view with strides of its own."""
        start = self.offset + sum(low * stride for (low, _), stride in zip(box, self.strides, strict=True))
        if out.size:
            # Bytes are copied faster than the values of ml_dtypes.
            self._fill(fd, start, out.view(f"V{out.itemsize}"), path)

    def _fill(self, fd: int, start: int, out: Array, path: str) -> None:
        strides, dims = self.strides, [dim for dim, extent in enumerate(out.shape) if extent > 1]
        if out.flags.c_contiguous and all(strides[dim] == out.strides[dim] for dim in dims):
            read_at(fd, start, bytes_of(out).data, path)
            return
        dims.sort(key=strides.__getitem__)
        # A run is read in one call. It spans the innermost dimensions, with their gaps.
        run, outer = out.itemsize, dims.copy()
        while outer and strides[outer[0]] <= run + _LONGEST_GAP:
            run += (out.shape[outer[0]] - 1) * strides[outer.pop(0)]
        if math.prod(out.shape[dim] for dim in outer) * max(run, _BYTES_PER_RUN) > _WINDOW_BYTES:
            first, second = np.array_split(out, 2, dim := dims[-1])
            self._fill(fd, start, first, path)
            self._fill(fd, start + first.shape[dim] * strides[dim], second, path)
            return
        offsets, steps = [start], list(strides)
        for dim in outer:
            steps[dim] = len(offsets) * run
            offsets = [offset + at * strides[dim] for at in range(out.shape[dim]) for offset in offsets]
        window = np.empty(len(offsets) * run, np.uint8).data
        for at, offset in enumerate(offsets):
            read_at(fd, offset, window[at * run : (at + 1) * run], path)
        out[...] = np.ndarray(out.shape, out.dtype, window, 0, steps)
