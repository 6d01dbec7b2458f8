"""Copies strided slices between tensors. Each copy is one move of the planner."""

import functools
from typing import Any, TypeAlias

from ...comm import check_collective, propagate_errors, run_move
from ...device import blocks
from ...layout import Layout, Shape
from ...layout.planner.index_maps import AffineRange, PiecewiseAffineMap
from ...layout.planner.move import Move
from ...layout.planner.transfer import Transfer
from ...layout.propagation import Origins, propagate_layout
from ..sharded import ShardedTensor
from .operands import NumpyErrors, Operand
from .replicated import prepare_copy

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


@functools.lru_cache(maxsize=256)
def _move(source: Layout, shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern) -> Move:
    return Move(source.place(shape), target.place(new_shape), PiecewiseAffineMap(pattern))


@functools.lru_cache(maxsize=256)
def _from_array(shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern, rank: int) -> Transfer:
    return _move(Layout(target.mesh), shape, target, new_shape, pattern).keeps(rank)
