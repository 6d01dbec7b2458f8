"""Finds the rank that holds each of many global indices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import Array
from ..errors import IndexingError, UnsupportedError, also_a
from .placement import Boxes, Grid, Placement
from .shapes import Shape, ShapeLike, c_strides

finders: dict[type, Callable[[Any, ShapeLike, Sequence[Any]], Any]] = {}
"""For each kind of tensor, the function that `Layout.owner` calls. This package can't import tensors."""


def owners_of(placement: Placement, indices: Sequence[Any]) -> Array:
    """Return the first holder of each index, given an integer or an array of them for each dimension.

    If an index is a CuPy array, the work is done on the GPU.
    """
    like = next(filter(_is_on_gpu, indices), None)
    shape = placement.shape
    if len(indices) != len(shape):
        raise IndexingError(
            f"owner takes an index for each of the {len(shape)} dimensions of shape {shape}, but got "
            f"{len(indices)}.\nPass them apart, as in layout.owner(shape, i, j)."
        )
    arrays = [np.asarray(_checked(index, dim, shape), like=like) for dim, index in enumerate(indices)]
    try:
        result = np.zeros(np.broadcast_shapes(*(each.shape for each in arrays)), np.int64, like=like)
    except ValueError:
        shapes = ", ".join(str(each.shape) for each in arrays)
        raise IndexingError(f"The indices of owner have shapes {shapes}, which don't broadcast.") from None
    if result.size and isinstance(placement, Grid):
        _find_in_grid(placement, arrays, result)
    elif result.size:
        assert isinstance(placement, Boxes)
        _find_in_boxes(placement, arrays, result)
    return result


def _is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__") and hasattr(value, "__array_function__")


def _checked(index: Any, dim: int, shape: Shape) -> Array:
    """Return the indices as int64, counted from the front."""
    array, extent = index if _is_on_gpu(index) else np.asarray(index), shape[dim]
    # NumPy makes floats of an empty list, and an object of a huge integer.
    if not (array.dtype.kind in "iu" or type(index) is int or (isinstance(index, list) and not array.size)):
        raise also_a(
            UnsupportedError,
            IndexError,
            f"The indices of owner are integers, but those for dimension {dim} have dtype {array.dtype}.\n"
            "Convert positions to cells first, as in np.floor(x / spacing).astype(int).",
        )
    if not array.size:
        return array.astype(np.int64)
    least, most = int(np.min(array)), int(np.max(array))
    if least < -extent or most >= extent:
        wrong = least if least < -extent else most
        raise IndexingError(f"Index {wrong} is out of range for dimension {dim} of shape {shape}.")
    array = array.astype(np.int64, copy=False)
    return array % extent if least < 0 else array


def _find_in_grid(grid: Grid, arrays: list[Array], result: Array) -> None:
    strides, ranks = c_strides(grid.mesh.shape), grid.mesh.ranks
    for axes, cut, indices in zip(grid.dim_axes, grid.pieces, arrays, strict=True):
        if axes:
            pieces = cut.owners(indices)
            for axis in reversed(axes[1:]):
                pieces, digits = np.divmod(pieces, grid.mesh.shape[axis])
                result += digits * strides[axis]
            result += pieces * strides[axes[0]]
    if not isinstance(ranks, range):
        result[...] = np.asarray(ranks, like=result).take(result)
    elif ranks != range(len(ranks)):
        result[...] = ranks.start + ranks.step * result


def _find_in_boxes(boxes: Boxes, arrays: list[Array], result: Array) -> None:
    """Halve the boxes again and again, so that the time grows only with the logarithm of their number."""
    starts, stops = boxes.bounds[..., 0], boxes.bounds[..., 1]
    points, found = [np.broadcast_to(each, result.shape).ravel() for each in arrays], result.reshape(-1)
    cells = np.flatnonzero((starts < stops).all(axis=1))
    pending = [(cells, starts[cells], np.arange(result.size, like=result))]
    while pending:
        cells, corners, chosen = pending.pop()
        if len(cells) == 1:
            found[chosen] = boxes.holders[cells[0]][0]
        elif chosen.size:
            dim, borders = max(enumerate(map(np.unique, corners.T)), key=lambda each: len(each[1]))
            border = borders[len(borders) // 2]
            before, after = corners[:, dim] < border, stops[cells, dim] > border
            is_before, clipped = points[dim][chosen] < border, corners[after]
            clipped[:, dim] = np.maximum(clipped[:, dim], border)
            pending.append((cells[before], corners[before], chosen[is_before]))
            pending.append((cells[after], clipped, chosen[~is_before]))
