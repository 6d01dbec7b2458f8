"""Transposing, reshaping, joining and rolling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...comm import check_collective
from ...device import blocks
from ...errors import ArgumentError
from ...layout.planner.index_maps import AffineRange
from ...layout.propagation import cut_dims, propagate_layout, resized
from ...layout.shapes import as_dimension, is_list, whole_number
from ..lost_writes import watch_copy
from ..primitives.operands import (
    NumpyErrors,
    Operand,
    as_array_operand,
    as_dimensions,
    common_group_and_device,
    first_tensor,
    signatures_of,
)
from ..primitives.slices import allocate, copy_pattern, with_dims, write_slices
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


@operation(np.swapaxes, collective=When.IF_PENDING)
def swapaxes(a: ShardedTensor, axis1: int, axis2: int) -> ShardedTensor:
    """Return a copy with two dimensions exchanged."""
    first, second = as_dimension(axis1, a.ndim), as_dimension(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(dim, dim) for dim in range(a.ndim)])


@operation(np.moveaxis, collective=When.IF_PENDING)
def moveaxis(a: ShardedTensor, source: Any, destination: Any) -> ShardedTensor:
    """Return a copy with some dimensions moved."""
    with NumpyErrors("moveaxis"):
        return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@operation(np.reshape)
def reshape(a: ShardedTensor, shape: Any) -> ShardedTensor:
    """Call `t.reshape(shape)`."""
    return a.reshape(shape)


@operation(np.concatenate)
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """Join tensors and arrays along a dimension. The result is cut like the largest tensor that is cut."""
    context = first_tensor(arrays).group.context
    with check_collective(context, "concatenate") as agreement, NumpyErrors("concatenate"):
        parts = [as_array_operand(each) for each in arrays]
        blocks.namespace(common_group_and_device("concatenate", parts)[1])
        dim = 0 if axis is None else _joining_dimension(parts, axis)
        dtype = np.concatenate(
            [np.empty(0, part.dtype) for part in parts], dtype=dtype, casting=casting
        ).dtype
        agreement.update(parts=signatures_of(parts), axis=None if axis is None else dim, dtype=dtype)
    if axis is None:
        parts = [part if part.ndim == 1 else part.reshape(-1) for part in parts]
    # If a small replicated tensor set the layout, every rank would get the whole result.
    lead = max(
        (part for part in parts if isinstance(part, ShardedTensor)),
        key=lambda part: (bool(cut_dims(part.layout, part.shape)), part.size),
    )
    shape = (*lead.shape[:dim], sum(part.shape[dim] for part in parts), *lead.shape[dim + 1 :])
    result = allocate(lead, shape, resized(lead.layout.resolved(), lead.shape, shape), dtype)
    start = 0
    for part in parts:
        picks = [range(extent) for extent in shape]
        picks[dim] = range(start, start := start + part.shape[dim])
        write_slices(
            result, tuple(picks), part.astype(dtype, copy=False) if isinstance(part, ShardedTensor) else part
        )
    return result


@operation(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> ShardedTensor:
    """Join tensors and arrays along a new dimension."""

    def with_new_dim(part: Operand) -> Operand:
        blocks.namespace(common_group_and_device("stack", arrays)[1])
        dim = as_dimension(axis, part.ndim + 1)
        if isinstance(part, ShardedTensor):
            return with_dims(part, (*range(dim), None, *range(dim, part.ndim)))
        return part.reshape(*part.shape[:dim], 1, *part.shape[dim:])

    return concatenate([with_new_dim(as_array_operand(each)) for each in arrays], axis, dtype=dtype)


def _joining_dimension(parts: list[Operand], axis: int) -> int:
    dim = as_dimension(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise ArgumentError(
            f"Tensors that are joined along dimension {dim} must match in all the others, but these have "
            f"shapes {', '.join(str(part.shape) for part in parts)}."
        )
    return dim


@operation(np.roll)
def roll(a: ShardedTensor, shift: Any, axis: Any = None) -> ShardedTensor:
    """Shift the elements cyclically, in the same layout."""
    if axis is None and a.ndim != 1:
        return roll(a.reshape(-1), shift).reshape(a.shape, layout=a.layout.resolved())
    with check_collective(a.group.context, "roll") as agreement:
        shifts = [0] * a.ndim
        for each_shift, each_axis in _paired(shift, 0 if axis is None else axis):
            dim = as_dimension(each_axis, a.ndim)
            shifts[dim] = (shifts[dim] + whole_number(each_shift, "A shift", None)) % max(1, a.shape[dim])
        agreement.update(tensor=signatures_of([a]), shifts=tuple(shifts))
    a = resolved(a)
    result = allocate(a, a.shape, a.layout, a.dtype)
    pattern = tuple(
        (AffineRange(extent - by, 0, by), AffineRange(by, extent - by, 0))
        for extent, by in zip(a.shape, shifts, strict=True)
    )
    copy_pattern(result, a, pattern)
    return result


def _paired(shift: Any, axis: Any) -> list[tuple[Any, Any]]:
    shifts, axes = (list(each) if is_list(each) else [each] for each in (shift, axis))
    if len(shifts) == 1 or len(axes) == 1:
        return [(each_shift, each_axis) for each_shift in shifts for each_axis in axes]
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll needs one shift, or one for each axis, but got {shift} for axes {axis}.")
    return list(zip(shifts, axes, strict=True))
