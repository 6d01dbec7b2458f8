"""Works out a tensor's shape and layout from the shapes of its shards."""

from collections.abc import Sequence

import numpy as np

from ..dtypes import Array
from ..errors import LayoutError
from .cuts import Blocks
from .layout import Entry, Layout
from .shapes import Shape, flat_index


def shape_contribution(layout: Layout, shard: Shape, ndim: int, rank: int) -> Array:
    """Return what `rank` adds to each extent of the whole shape.

    Of the ranks that hold the same indices, only the first counts.
    """
    share, coords = np.zeros(ndim, np.int64), layout.mesh.coords(rank)
    if coords is not None and len(shard) == ndim:
        moved = {name for name, at in zip(layout.mesh.names, coords, strict=True) if at}
        for dim in range(ndim):
            share[dim] = shard[dim] * moved.issubset(cut.axes if (cut := layout.cut(dim)) else ())
    return share


def shard_matches(layout: Layout, shape: Shape, shard: Shape, rank: int) -> bool:
    """Return whether `shard` is the shape that `layout` gives `rank`, or the rank is outside the mesh."""
    try:
        return layout.local_shape(shape, rank) == shard or layout.mesh.position(rank) is None
    except LayoutError:
        return False


def fit_to_shards(layout: Layout, shards: Sequence[Shape]) -> tuple[Layout, Shape]:
    """Return the layout and the whole shape that fit `shards`, which has a shape for each rank.

    If the shards don't match a plain cut, that cut is replaced by one with their sizes.
    """
    mesh = layout.mesh
    first = mesh.ranks[0]
    ndim = len(shards[first])
    if odd := [rank for rank in mesh.ranks if len(shards[rank]) != ndim]:
        raise LayoutError(
            f"rank {first} has a block of shape {shards[first]}, but rank {odd[0]} has {shards[odd[0]]}."
        )
    if layout.boxes is not None:
        return layout, tuple(_extent_of_boxes(layout, shards, dim) for dim in range(ndim))
    sizes = [_piece_sizes(layout, shards, dim) for dim in range(ndim)]
    shape = tuple(map(sum, sizes))
    placement = layout.place(shape)
    entries: list[Entry] = [layout.cut(dim) for dim in range(ndim)]
    for dim in range(ndim):
        uneven = any(placement.local_shape(rank)[dim] != shards[rank][dim] for rank in mesh.ranks)
        if uneven and (cut := layout.cut(dim)) and cut.is_plain:
            entries[dim] = Blocks(cut.axes, sizes=sizes[dim])
    return Layout(mesh, *entries, partial=layout.partial), shape


def _piece_sizes(layout: Layout, shards: Sequence[Shape], dim: int) -> list[int]:
    mesh, cut = layout.mesh, layout.cut(dim)
    axes = [mesh.names.index(name) for name in cut.axes] if cut else []
    holders: dict[int, int] = {}
    for rank in mesh.ranks:
        coords = mesh.coords(rank) or ()
        other = holders.setdefault(flat_index((coords[a] for a in axes), (mesh.shape[a] for a in axes)), rank)
        if shards[other][dim] != shards[rank][dim]:
            raise LayoutError(
                f"In {layout!r}, ranks {other} and {rank} hold the same indices of dimension {dim}, but "
                f"their blocks have shapes {shards[other]} and {shards[rank]}.\n"
                "Make them equal in that dimension."
            )
    return [shards[holders[piece]][dim] for piece in sorted(holders)]


def _extent_of_boxes(layout: Layout, shards: Sequence[Shape], dim: int) -> int:
    reaches = [0]
    for rank, box in zip(layout.mesh.ranks, layout.boxes or (), strict=True):
        start, stop = box[dim] if dim < len(box) else (None, None)
        if (start or 0) >= 0:
            reaches.append((start or 0) + shards[rank][dim] - min(stop or 0, 0))
        elif start is not None and stop is not None and stop >= 0:
            reaches.append(stop - shards[rank][dim] - start)
    return max(reaches)
