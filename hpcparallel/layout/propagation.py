"""Works out the layout of a result from the layouts of its operands."""

import functools
from collections.abc import Collection, Sequence
from typing import TypeAlias

from . import Blocks, Layout, Mesh, Shape
from .cuts import Cut
from .mesh import line_of
from .placement import Boxes, Grid

Origins: TypeAlias = tuple[int | None, ...]
"""For each dimension of a result, the operand's dimension that it comes from, or None for a whole one."""


@functools.lru_cache(maxsize=256)
def cut_dims(layout: Layout, shape: Shape) -> frozenset[int]:
    """Return the dimensions of which some rank of the mesh holds only a part."""
    placement = layout.place(shape)
    if isinstance(placement, Grid):
        return frozenset(dim for dim, axes in enumerate(placement.dim_axes) if axes)
    assert isinstance(placement, Boxes)
    cut = {dim for box in placement.boxes for dim, ends in enumerate(box) if ends != (0, shape[dim])}
    # An empty dimension counts as cut: the boxes might overlap if it grew or were dropped.
    return frozenset(cut and cut | {dim for dim, extent in enumerate(shape) if not extent})


def have_equal_shards(a: Layout, b: Layout, shape: Shape) -> bool:
    """Return whether two layouts differ at most in where they put mesh axes of size 1."""
    dims = cut_dims(a, shape)
    if (a.mesh, a.boxes, a.partial, dims) != (b.mesh, b.boxes, b.partial, cut_dims(b, shape)):
        return False
    return all(a.cut(dim) == b.cut(dim) for dim in dims)


@functools.lru_cache(maxsize=256)
def propagate_layout(layout: Layout, shape: Shape, origins: Origins, new_shape: Shape) -> Layout:
    """Return the layout in which each cut follows its dimension into `new_shape`.

    The axes that cut a dropped dimension now replicate. Boxes that can't follow become even blocks.
    """
    if shape == new_shape and origins == tuple(range(len(shape))):
        return layout
    intact = [
        None if old is None or shape[old] != n else old for old, n in zip(origins, new_shape, strict=True)
    ]
    if layout.boxes is None:
        cuts = [None if old is None else layout.cut(old) for old in origins]
        entries = [
            cut if old is not None else _for_any_extent(cut) for cut, old in zip(cuts, intact, strict=True)
        ]
        return Layout(layout.mesh, *entries, partial=layout.partial)
    if not cut_dims(layout, shape) <= set(intact):
        return even_blocks(
            layout.mesh, new_shape, [dim for dim, old in enumerate(origins) if old is not None]
        )
    return Layout.from_boxes(
        {
            rank: [slice(None) if old is None or old >= len(box) else slice(*box[old]) for old in intact]
            for rank, box in zip(layout.mesh.ranks, layout.boxes, strict=True)
        }
    )


def resized(layout: Layout, shape: Shape, new_shape: Shape) -> Layout:
    """Return the same cuts for other extents."""
    return propagate_layout(layout, shape, tuple(range(len(shape))), new_shape)


def even_blocks(mesh: Mesh, shape: Shape, dims: Collection[int]) -> Layout:
    """Cut the longest of `dims` evenly over the ranks of `mesh`. With no `dims`, replicate."""
    line = line_of(mesh.ranks)
    return Layout(line, *[None] * max(dims, key=shape.__getitem__), "x") if dims else Layout(line)


def axes_of(*cuts: Cut | None) -> tuple[str, ...]:
    return tuple(axis for cut in cuts if cut for axis in cut.axes)


def also_cut_by(cut: Cut | None, axes: Sequence[str]) -> Cut | None:
    """Return even blocks over the axes of `cut`, and then over `axes`."""
    return Blocks((*axes_of(cut), *axes)) if axes else cut


@functools.lru_cache(maxsize=256)
def broadcast_layout(operands: tuple[tuple[Layout, Shape], ...], shape: Shape) -> Layout:
    """Return the layout of the first operand that has the result's shape.

    If none has, merge the operands' compatible cuts.
    """
    for layout, own in operands:
        if own == shape:
            return layout.resolved()
    first, *others = sorted(
        (_stretched(layout.resolved(), own, shape) for layout, own in operands),
        key=lambda layout: not cut_dims(layout, shape),
    )
    if first.boxes is not None:
        return first
    cuts = [first.cut(dim) for dim in range(len(shape))]
    for other in others:
        for dim, cut in enumerate(other.cuts):
            if other.mesh == first.mesh and not cuts[dim] and not set(axes_of(cut)) & set(axes_of(*cuts)):
                cuts[dim] = cut
    return Layout(first.mesh, *cuts)


def broadcast_origins(own: Shape, shape: Shape) -> Origins:
    """Return the dimension of `shape` that each dimension of `own` lines up with, or None if stretched."""
    return tuple(dim if shape[dim] == n else None for dim, n in enumerate(own, len(shape) - len(own)))


def _stretched(layout: Layout, own: Shape, shape: Shape) -> Layout:
    lined_up = broadcast_origins(own, shape)
    origins = tuple(lined_up.index(dim) if dim in lined_up else None for dim in range(len(shape)))
    return propagate_layout(layout, own, origins, shape)


def _for_any_extent(cut: Cut | None) -> Cut | None:
    return Blocks(cut.axes) if cut and "sizes" in cut.options() else cut
