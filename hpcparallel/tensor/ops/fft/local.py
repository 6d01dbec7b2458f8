"""The transform of one block, by SciPy or CuPy."""

import importlib
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from ....device import blocks
from ....device.blocks import Block
from ....dtypes import DType, accumulation_dtype
from ....layout import Shape

# SciPy passes over the whole array once for each axis. A batch of this size stays in cache throughout.
BATCH_BYTES = 256 << 10
_SHORTEST_RUN = 1 << 10

_Batch: TypeAlias = tuple[slice, ...]


def working_dtype(dtype: DType) -> DType:
    """Return the dtype that values are transformed in. Single precision stays single."""
    return (
        accumulation_dtype(dtype).newbyteorder("=")
        if accumulation_dtype(dtype).kind in "fc"
        else np.dtype(np.float64)
    )


class LocalFft(NamedTuple):
    kind: str
    lengths: list[int]
    dims: list[int]
    norm: str | None
    type: int | None

    def apply(self, block: Block, shape: Shape, may_overwrite: bool) -> Block:
        """Return the transformed block, which has `shape`."""
        device, precision = blocks.device_of(block), working_dtype(block.dtype)
        xp = blocks.namespace(device)
        dtype = precision if self.type else np.result_type(precision, np.complex64)
        if self.kind == "irfftn":
            dtype = np.finfo(precision).dtype
        keeps_form = (block.shape, block.dtype) == (shape, dtype)
        if not block.size:
            result = xp.zeros(shape, dtype)
        elif device == "cpu" and len(self.dims) == 1 and keeps_form:
            # SciPy is so much faster in place that a plain copy first pays for itself.
            result = block if may_overwrite else blocks.empty_shard(shape, dtype, device)
            if result is not block:
                result[...] = block
            result = self._whole(result, may_overwrite=True)
        elif device != "cpu" or len(self.dims) == block.ndim:
            result = self._whole(block, may_overwrite)
        else:
            batches = self._batches(block)
            if may_overwrite and keeps_form:
                result = block
            elif may_overwrite and _can_shrink_in_place(block, shape, dtype, len(batches[0]) - 1):
                result = np.ndarray(shape, dtype, block)
            else:
                result = blocks.empty_shard(shape, dtype, device)
            for batch in batches:
                result[batch] = self._whole(block[batch], may_overwrite)
        blocks.synchronize(device)
        return result

    def _whole(self, block: Block, may_overwrite: bool) -> Block:
        library = importlib.import_module("scipy.fft" if isinstance(block, np.ndarray) else "cupyx.scipy.fft")
        lengths, dims = self.lengths, self.dims
        block = block.astype(working_dtype(block.dtype), copy=False)
        if self.type:
            transform = getattr(library, self.kind)
            return transform(block, self.type, lengths, dims, self.norm, overwrite_x=may_overwrite)
        if self.kind == "irfftn" and may_overwrite and len(dims) > 1:  # irfftn would make a copy to work in
            block = library.ifftn(block, lengths[:-1], dims[:-1], self.norm, overwrite_x=True)
            lengths, dims = lengths[-1:], dims[-1:]
        return getattr(library, self.kind)(block, lengths, dims, self.norm, overwrite_x=may_overwrite)

    def _batches(self, block: Block) -> list[_Batch]:
        """Split the block along an untransformed dimension, into small batches with long contiguous runs."""
        counts = {
            dim: max(
                BATCH_BYTES * extent // block.nbytes,
                -(-_SHORTEST_RUN // (math.prod(block.shape[dim + 1 :]) * block.itemsize)),
            )
            for dim, extent in enumerate(block.shape)
            if dim not in self.dims
        }
        dim = min(counts, key=lambda dim: max(2 * BATCH_BYTES, block.nbytes * counts[dim] / block.shape[dim]))
        starts = range(0, block.shape[dim], counts[dim])
        return [(*[slice(None)] * dim, slice(start, start + starts.step)) for start in starts]


def _can_shrink_in_place(block: Block, shape: Shape, dtype: DType, batched_dim: int) -> bool:
    """Return whether a slightly smaller result, such as real values, can overwrite batches already read."""
    is_in_memory_order = block.flags.c_contiguous and batched_dim == 0
    return bool(
        is_in_memory_order and 0.9 * block.nbytes <= math.prod(shape) * dtype.itemsize <= block.nbytes
    )
