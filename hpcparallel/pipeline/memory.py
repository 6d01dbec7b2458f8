"""The order of arrays in memory. NumPy adds in that order, so the last bits of a sum depend on it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..dtypes import Array

# Limit the search, because all columns of a matrix have overlapping address ranges, and a state may have
# thousands.
_MAX_PAIRS, _MAX_WORK = 100_000, 1000


def order_of(block: Any) -> list[list[int]] | None:
    """Describe a block's order in memory, or return None if it is row-major.

    For each axis from the innermost out, this gives its number, its direction, and 1 if it leaves gaps.
    """
    if not isinstance(block, np.ndarray) or block.flags.c_contiguous:
        return None
    order, packed = [], block.itemsize
    for axis in sorted(range(block.ndim), key=lambda axis: (abs(block.strides[axis]), -axis)):
        stride, extent = block.strides[axis], block.shape[axis]
        order.append([axis, -1 if stride < 0 else 1, int(extent > 1 and abs(stride) > packed)])
        packed = abs(stride) * extent if extent > 1 and stride else packed
    return order


def in_order(array: Array, order: list[list[int]] | None) -> Array:
    """Return a copy of a row-major array in the `order` from `order_of`, with the smallest possible gaps.

    Without an order, return the array itself.
    """
    if not order:
        return array
    if sorted(axis for axis, _, _ in order) != list(range(array.ndim)):
        raise ValueError(f"{order} is no order of {array.ndim} axes")
    strides, size, start = [0] * array.ndim, array.itemsize, 0
    for axis, direction, has_gaps in order:
        size += array.itemsize * bool(has_gaps)
        strides[axis] = size if direction > 0 else -size
        start += size * (array.shape[axis] - 1) * (direction < 0)
        size *= array.shape[axis]
    copy = np.ndarray(array.shape, array.dtype, np.empty(size, np.uint8), start, strides)
    copy[...] = array
    return copy


def sharing_memory(blocks: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the names of two host arrays where a write to one would change the other, if any are found."""
    arrays = {name: block for name, block in blocks.items() if isinstance(block, np.ndarray) and block.size}
    pairs = itertools.islice(_overlapping(arrays), _MAX_PAIRS)
    return next(((a, b) for a, b in pairs if _share(arrays[a], arrays[b])), None)


def _overlapping(arrays: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of names whose arrays have overlapping address ranges."""
    reaching: list[tuple[int, str]] = []
    for (start, stop), name in sorted((byte_bounds(array), name) for name, array in arrays.items()):
        reaching = [(end, other) for end, other in reaching if end > start]
        yield from ((other, name) for _, other in reaching)
        reaching.append((stop, name))


def _share(a: Array, b: Array) -> bool:
    return (a.flags.writeable or b.flags.writeable) and np.may_share_memory(a, b, _MAX_WORK)  # type: ignore[arg-type]
