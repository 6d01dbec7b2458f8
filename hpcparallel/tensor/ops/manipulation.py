"""Transposing, flipping and rolling."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...comm import check_collective
from ...device import blocks
from ...errors import ArgumentError
from ...layout import Shape
from ...layout.planner.index_maps import AffineRange
from ...layout.propagation import propagate_layout
from ...layout.shapes import as_dimension, is_list, whole_number
from ..lost_writes import watch_copy
from ..primitives.operands import (
    Axis,
    NumpyErrors,
    TensorOrScalar,
    as_dimensions,
    signatures_of,
    whole_value,
)
from ..primitives.slices import allocate, copy_pattern
from ..registry import When, call_numpy_function, operation
from ..sharded import ShardedTensor, resolved


@operation(np.transpose, collective=When.IF_PENDING)
def transpose(a: ShardedTensor, axes: Any = None) -> ShardedTensor:
    """Return a copy with its dimensions reordered. Each cut follows its dimension."""
    blocks.namespace(a.device)
    order = tuple(reversed(range(a.ndim))) if axes is None else as_dimensions(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentError(
            f"A transpose of shape {a.shape} must name all {a.ndim} dimensions, unlike {axes}."
        )
    t, shape = resolved(a), tuple(a.shape[dim] for dim in order)
    block = blocks.copy_to(t.local.transpose(order) if order else t.local, t.device)
    result = ShardedTensor(block, shape, propagate_layout(t.layout, t.shape, order, shape), t.group)
    return watch_copy(result, a, "a transpose of")


@operation(method="transpose", collective=When.IF_PENDING)
def _transpose_method(t: ShardedTensor, *axes: Any) -> ShardedTensor:
    """Return a copy with its dimensions reordered. Each cut follows its dimension.

    Parameters
    ----------
    *axes : int or tuple of int
        The new order of the dimensions. By default they are reversed.
    """
    order = axes[0] if len(axes) == 1 else axes or None
    result: ShardedTensor = call_numpy_function(np.transpose, (t, order), {})
    return result


@operation(method="T", is_property=True, collective=When.IF_PENDING)
def _reverse_dimensions(t: ShardedTensor) -> ShardedTensor:
    """Return a copy with the dimensions reversed."""
    return t.transpose()


@operation(np.swapaxes, method="swapaxes", collective=When.IF_PENDING)
def swapaxes(a: ShardedTensor, axis1: int, axis2: int) -> ShardedTensor:
    """Return a copy with two dimensions exchanged."""
    first, second = as_dimension(axis1, a.ndim), as_dimension(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(dim, dim) for dim in range(a.ndim)])


@operation(np.moveaxis, collective=When.IF_PENDING)
def moveaxis(a: ShardedTensor, source: Any, destination: Any) -> ShardedTensor:
    """Return a copy with some dimensions moved."""
    with NumpyErrors("moveaxis"):
        return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@operation(np.rollaxis, collective=When.IF_PENDING)
def rollaxis(a: ShardedTensor, axis: int, start: int = 0) -> ShardedTensor:
    """Return a copy with one dimension moved to before `start`."""
    return transpose(a, np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@operation(
    np.matrix_transpose, np.linalg.matrix_transpose, method="mT", is_property=True, collective=When.IF_PENDING
)
def matrix_transpose(x: ShardedTensor) -> ShardedTensor:
    """Return a copy with the last two dimensions exchanged."""
    return swapaxes(x, -2, -1)


@operation(np.flip)
def flip(m: ShardedTensor, axis: Axis = None) -> TensorOrScalar:
    """Reverse the order along some dimensions."""
    dims = as_dimensions(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if dim in dims else 1) for dim in range(m.ndim))]


@operation(np.flipud)
def flipud(m: ShardedTensor) -> TensorOrScalar:
    """Reverse the first dimension."""
    return flip(m, 0)


@operation(np.fliplr)
def fliplr(m: ShardedTensor) -> TensorOrScalar:
    """Reverse the second dimension."""
    return flip(m, 1)


@operation(np.rot90)
def rot90(m: ShardedTensor, k: int = 1, axes: Any = (0, 1)) -> TensorOrScalar:
    """Turn by quarters in the plane of two dimensions."""
    first, second = as_dimensions(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@operation(np.roll)
def roll(a: ShardedTensor, shift: Any, axis: Any = None) -> ShardedTensor:
    """Shift the elements cyclically, in the same layout."""
    if axis is None and a.ndim != 1:
        return roll(a.reshape(-1), shift).reshape(a.shape, layout=a.layout.resolved())
    with check_collective(a.group.context, "roll") as agreement:
        shifts = net_shifts(a.shape, paired_shifts(whole_value(shift), 0 if axis is None else axis))
        agreement.update(tensor=signatures_of([a]), shifts=shifts)
    a = resolved(a)
    result = allocate(a, a.shape, a.layout, a.dtype)
    pattern = tuple(
        (AffineRange(extent - by, 0, by), AffineRange(by, extent - by, 0))
        for extent, by in zip(a.shape, shifts, strict=True)
    )
    copy_pattern(result, a, pattern)
    return result


def net_shifts(shape: Shape, pairs: Iterable[tuple[Any, ...]]) -> tuple[int, ...]:
    """Return how far each dimension is rolled, from 0 up to its extent, given (shift, axis) pairs."""
    shifts = [0] * len(shape)
    for shift, axis in pairs:
        dim = as_dimension(axis, len(shape))
        shifts[dim] = (shifts[dim] + whole_number(shift, "A shift", None)) % max(1, shape[dim])
    return tuple(shifts)


def paired_shifts(shift: Any, axis: Any) -> list[tuple[Any, Any]]:
    shifts, axes = (list(each) if is_list(each) else [each] for each in (shift, axis))
    if len(shifts) == 1 or len(axes) == 1:
        return [(each_shift, each_axis) for each_shift in shifts for each_axis in axes]
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll needs one shift, or one for each axis, but got {shift} for axes {axis}.")
    return list(zip(shifts, axes, strict=True))
