"""Goes through a large host block a tile at a time, so that temporaries are small and stay in the cache."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...device import blocks
from ...device.blocks import Block
from ...dtypes import Array, DType

TILE_ELEMENTS = 1 << 16
# NumPy's inner loops are fast at this length, and a tile then has room for several rows to reduce.
_LONG_ROW = 1 << 12


def reduce_tiles(
    ufunc: np.ufunc,
    dims: tuple[int, ...],
    dtype: DType,
    reduce: Callable[..., Any],
    block: Block,
    *kept: Block,
) -> Block:
    """Return `reduce(block, *kept)`, which reduces `dims` to extent 1, as `ufunc` does.

    The `kept` operands have the shape of the result.
    """
    if not isinstance(block, np.ndarray) or block.size <= TILE_ELEMENTS:
        return reduce(block, *kept)
    steps = _tile_shape(block, dims)
    if dtype.kind in "fc" and any(steps[dim] < block.shape[dim] for dim in dims):
        # The tiles add up in turn, which rounds more than adding in pairs does.
        dtype = np.result_type(dtype, np.float64)
    result = np.empty([1 if dim in dims else n for dim, n in enumerate(block.shape)], dtype)
    for tile in _tiles(block, steps):
        place = tuple(slice(None) if dim in dims else part for dim, part in enumerate(tile))
        found = reduce(block[tile], *(each[place] for each in kept))
        is_first = not any(tile[dim].start for dim in dims)
        result[place] = found if is_first else ufunc(result[place], found)
    return result


def where_in_tiles(condition: Any, chosen: Any, otherwise: Any) -> Block:
    """Return what `np.where` does, in the memory of a freed shard.

    A large array of NumPy's would lie beside that memory, which stays with the process.
    """
    parts = condition, chosen, otherwise
    shape = np.broadcast_shapes(*map(np.shape, parts))
    if math.prod(shape) <= 16 * TILE_ELEMENTS:
        return np.where(*parts)
    whole = [np.broadcast_to(part, shape) if np.ndim(part) else part for part in parts]

    def parts_of(tile: tuple[slice, ...]) -> list[Any]:
        return [part[tile] if np.ndim(part) else part for part in whole]

    result = blocks.empty_shard(shape, np.where(*parts_of((slice(0),))).dtype, "cpu")
    for tile in _tiles(result, _tile_shape(result, ())):
        _choose_into(result[tile], *parts_of(tile))
    return result


def _choose_into(out: Array, condition: Any, *choices: Any) -> None:
    """Choose by arithmetic on the bits. NumPy branches, which is several times slower on a scattered mask."""
    if out.dtype.kind not in "iuf" or out.itemsize > 8:
        out[...] = np.where(condition, *choices)
        return
    bits, like = out.view(f"u{out.itemsize}"), np.zeros((), out.dtype)
    chosen, otherwise = (
        (each.astype(out.dtype, copy=False) if np.ndim(each) else np.where(True, each, like)).view(bits.dtype)
        for each in choices
    )
    is_chosen = np.asarray(condition, bool)
    if otherwise.ndim or otherwise:
        np.bitwise_xor(chosen, otherwise, out=bits)
        bits *= is_chosen
        bits ^= otherwise
    else:
        np.multiply(chosen, is_chosen, out=bits)


def _tile_shape(block: Array, dims: tuple[int, ...]) -> list[int]:
    """Take a long row of adjacent elements, then as much of `dims` as fits, and then of the rest."""
    steps = [1] * block.ndim
    nearest = sorted(range(block.ndim), key=lambda dim: abs(block.strides[dim]))
    for order, size in [
        (nearest, min(_LONG_ROW, TILE_ELEMENTS)),
        (sorted(nearest, key=lambda dim: dim not in dims), TILE_ELEMENTS),
    ]:
        for dim in order:
            steps[dim] = min(block.shape[dim], size * steps[dim] // math.prod(steps))
    return steps


def _tiles(block: Array, steps: list[int]) -> Iterator[tuple[slice, ...]]:
    return itertools.product(
        *(
            [slice(at, at + step) for at in range(0, n, step)]
            for n, step in zip(block.shape, steps, strict=True)
        )
    )
