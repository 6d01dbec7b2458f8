"""Copies strided slices between tensors. Each copy is one move of the planner."""

import functools
from typing import Any, TypeAlias

import numpy as np

from ...comm import check_collective, prepare, propagate_errors, run_move
from ...device import blocks
from ...device.blocks import Block
from ...errors import ArgumentError
from ...layout import Layout, Shape
from ...layout.placement import Boxes
from ...layout.planner.index_maps import AffineRange, PiecewiseAffineMap
from ...layout.planner.move import Move
from ...layout.planner.transfer import Transfer
from ...layout.propagation import Origins, cut_dims, propagate_layout
from ...layout.shapes import as_dimension
from ..sharded import ShardedTensor, resolved
from .operands import NumpyErrors, Operand, signatures_of
from .replicated import prepare_copy
from .rows import as_rows

Picks: TypeAlias = tuple[range, ...]
"""The indices that are selected, for each dimension."""


Pattern: TypeAlias = tuple[tuple[AffineRange, ...], ...]


def read_slices(t: ShardedTensor, picks: Picks, layout: Layout) -> ShardedTensor:
    """Return a copy of part of `t`, which has no sum pending. Collective, once the ranks have agreed."""
    result = allocate(t, tuple(map(len, picks)), layout, t.dtype)
    copy_pattern(result, t, tuple((AffineRange(len(pick), pick.start, 0, pick.step),) for pick in picks))
    return result


def write_slices(t: ShardedTensor, picks: Picks, value: Operand) -> None:
    """Write `value` into part of `t`. Collective, once the ranks have agreed.

    `value` has as many dimensions as `t`, and broadcasts. If it is a tensor, it has the dtype of `t`.
    """
    pattern = tuple(
        (AffineRange(len(pick), 0, pick.start, int(extent == len(pick)), pick.step),)
        for pick, extent in zip(picks, value.shape, strict=True)
    )
    if isinstance(value, ShardedTensor):
        copy_pattern(t, value, pattern)
        return
    # Each rank converts only its own part, so the conversion can fail on one rank alone.
    together = check_collective if value.dtype == t.dtype else propagate_errors
    with together(t.group.context, "assignment") as agreement, NumpyErrors("an assignment"):
        own = _from_array(value.shape, t.layout, t.shape, pattern, t.group.rank)
        agreement.then(prepare_copy(t.local, value, own))


def copy_pattern(target: ShardedTensor, source: ShardedTensor, pattern: Pattern) -> None:
    """Copy between tensors of one dtype with no sum pending. Collective, once the ranks have agreed."""
    block = source.local
    if blocks.may_overlap(block, target.local):
        block = blocks.copy_to(block, target.device)
    move = _move(source.layout, source.shape, target.layout, target.shape, pattern)
    run_move(target.group.context, move, block, target.local)


def allocate(like: ShardedTensor, shape: Shape, layout: Layout, dtype: Any) -> ShardedTensor:
    """Return an empty tensor with the group and device of `like`. Not collective."""
    block = blocks.empty_shard(layout.local_shape(shape, like.group.rank), dtype, like.device)
    return ShardedTensor(block, shape, layout, like.group)


def with_dims(t: ShardedTensor, origins: Origins) -> ShardedTensor:
    """Return a view with dimensions of extent 1 added or dropped. A dropped dimension must not be cut."""
    shape = tuple(1 if dim is None else t.shape[dim] for dim in origins)
    layout = propagate_layout(t.layout, t.shape, origins, shape)
    return ShardedTensor(t.local.reshape(layout.local_shape(shape, t.group.rank)), shape, layout, t.group)


def with_extents(t: ShardedTensor, shape: Shape) -> ShardedTensor:
    """Return `t` under a `shape` that differs from its own only in extents of 1. It may be a view."""
    if shape == t.shape:
        return t
    if any(t.shape[dim] == 1 for dim in cut_dims(t.layout, t.shape)):
        return t.reshape(shape)
    longer = (dim for dim, extent in enumerate(t.shape) if extent != 1)
    return with_dims(t, tuple(None if extent == 1 else next(longer) for extent in shape))


def fitted_shape(own: Shape, shape: Shape) -> Shape:
    """Return `own` with as many dimensions as `shape`. Raise unless it broadcasts to `shape`."""
    padded = (1,) * len(shape) + own
    extra, fitted = padded[: len(own)], padded[len(own) :]
    if any(n != 1 for n in extra) or any(n not in (1, full) for n, full in zip(fitted, shape, strict=True)):
        raise ArgumentError(
            f"A value of shape {own} doesn't broadcast to the selection, of shape {shape}.\n"
            "An array stands for the whole selection. To write this rank's shard, assign to t.local."
        )
    return fitted


def index_along(dim: int, entry: Any) -> tuple[Any, ...]:
    """Return the index that applies `entry` to one dimension."""
    return (*[slice(None)] * dim, entry)


def flat_or_along(t: Any, axis: Any) -> tuple[Any, int]:
    """Return `t` and the dimension that `axis` names. None flattens it, as in NumPy, perhaps to a view."""
    if axis is None or not t.ndim:
        return t if t.ndim == 1 else as_rows(t, t.ndim), as_dimension(axis or 0, 1)
    return t, as_dimension(axis, t.ndim)


def lined_up(vector: Any, dim: int, ndim: int) -> Any:
    """Return a vector that broadcasts along dimension `dim` of `ndim`. It may be a view."""
    shape = tuple(len(vector) if each == dim else 1 for each in range(ndim))
    return with_extents(vector, shape) if isinstance(vector, ShardedTensor) else np.reshape(vector, shape)


def read_overlapping(t: ShardedTensor, shape: Shape, layout: Layout) -> Block:
    """Return what a window of `t` covers as it slides over this rank's part of the positions. Collective.

    `shape` counts the positions in each dimension, and `layout` cuts them into contiguous blocks.
    """
    t = resolved(t)
    with check_collective(t.group.context, "a sliding window") as agreement:
        move = _to_overlapping_boxes(t.layout, t.shape, layout, shape)
        block = blocks.empty_shard(move.target.local_shape(t.group.rank), t.dtype, t.device)
        agreement.update(tensor=signatures_of([t]), shape=shape)
        agreement.then(prepare(t.group.context, move, t.local, block).run)
    return block


@functools.lru_cache(maxsize=64)
def _to_overlapping_boxes(source: Layout, own: Shape, layout: Layout, shape: Shape) -> Move:
    boxes = {}
    for rank in layout.mesh.ranks:
        ends = zip(layout.index(shape, rank), own, shape, strict=True)
        boxes[rank] = tuple((s.start, s.stop + (n - count) * (s.stop > s.start)) for s, n, count in ends)
    return Move(source.place(own), Boxes(own, boxes))


@functools.lru_cache(maxsize=256)
def _move(source: Layout, shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern) -> Move:
    return Move(source.place(shape), target.place(new_shape), PiecewiseAffineMap(pattern))


@functools.lru_cache(maxsize=256)
def _from_array(shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern, rank: int) -> Transfer:
    return _move(Layout(target.mesh), shape, target, new_shape, pattern).keeps(rank)
