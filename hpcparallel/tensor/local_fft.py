"""The Fourier transform of one block, by SciPy or CuPy."""

import importlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..device import blocks
from ..device.blocks import Block
from ..dtypes import DType
from ..layout import Shape
from .operands import widened

# SciPy passes over the whole array once for each axis. A batch of this size stays in cache throughout.
BATCH_BYTES = 512 << 10
_SHORTEST_RUN = 1 << 10


def floating(dtype: DType) -> DType:
    """The dtype in which values are transformed: single precision stays single."""
    return widened(dtype).newbyteorder("=") if widened(dtype).kind in "fc" else np.dtype(np.float64)


class LocalTransform(NamedTuple):
    kind: str
    lengths: list[int]
    dims: list[int]
    norm: str | None

    def apply(self, block: Block, shape: Shape, may_overwrite: bool) -> Block:
        """The transformed block, which has `shape`."""
        device, precision = blocks.device_of(block), floating(block.dtype)
        xp = blocks.namespace(device)
        dtype = (
            np.finfo(precision).dtype if self.kind == "irfftn" else np.result_type(precision, np.complex64)
        )
        is_in_place = may_overwrite and (block.shape, block.dtype) == (shape, dtype)
        if not block.size:
            result = xp.zeros(shape, dtype)
        elif device != "cpu" or len(self.dims) == block.ndim or (is_in_place and len(self.dims) == 1):
            result = self._whole(block, may_overwrite)
        else:
            result = block if is_in_place else np.empty(shape, dtype)
            for batch in self._batches(block):
                result[batch] = self._whole(block[batch], may_overwrite)
        blocks.synchronize(device)
        return result

    def _whole(self, block: Block, may_overwrite: bool) -> Block:
        library = importlib.import_module("scipy.fft" if isinstance(block, np.ndarray) else "cupyx.scipy.fft")
        lengths, dims = self.lengths, self.dims
        block = block.astype(floating(block.dtype), copy=False)
        if self.kind == "irfftn" and may_overwrite and len(dims) > 1:  # irfftn would make a copy to work in
            block = library.ifftn(block, lengths[:-1], dims[:-1], self.norm, overwrite_x=True)
            lengths, dims = lengths[-1:], dims[-1:]
        return getattr(library, self.kind)(block, lengths, dims, self.norm, overwrite_x=may_overwrite)

    def _batches(self, block: Block) -> Iterator[tuple[slice, ...]]:
        dim = max((dim for dim in range(block.ndim) if dim not in self.dims), key=block.shape.__getitem__)
        extent, run = block.shape[dim], math.prod(block.shape[dim + 1 :]) * block.itemsize
        count = max(BATCH_BYTES * extent // block.nbytes, -(-_SHORTEST_RUN // run))
        return ((*[slice(None)] * dim, slice(start, start + count)) for start in range(0, extent, count))
