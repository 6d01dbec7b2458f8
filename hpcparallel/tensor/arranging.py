"""Transposing, joining and rolling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..comm import check_collective
from ..device import blocks
from ..errors import ArgumentError
from ..layout.planner.index_maps import AffineRange
from ..layout.shapes import as_dimension, is_list, whole_number
from .indexing import allocate, copy_pattern, put, with_dims
from .lost_writes import instead_of_view
from .operands import NumpyErrors, Operand, as_array_operand, as_dimensions, described, first_tensor, home_of
from .result_layouts import carried, cut_dims, resized
from .sharded import ShardedTensor, resolved


def transpose(a: ShardedTensor, axes: Any = None) -> ShardedTensor:
    """The cuts go with their dimensions, so nothing passes between ranks."""
    blocks.namespace(a.device)
    order = tuple(reversed(range(a.ndim))) if axes is None else as_dimensions(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentError(
            f"A transpose of shape {a.shape} must name all {a.ndim} dimensions, unlike {axes}."
        )
    t, shape = resolved(a), tuple(a.shape[dim] for dim in order)
    block = blocks.copy_to(t.local.transpose(order) if order else t.local, t.device)
    result = ShardedTensor(block, shape, carried(t.layout, t.shape, order, shape), t.group)
    return instead_of_view(result, a, "a transpose of")


def swapaxes(a: ShardedTensor, axis1: int, axis2: int) -> ShardedTensor:
    first, second = as_dimension(axis1, a.ndim), as_dimension(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(dim, dim) for dim in range(a.ndim)])


def moveaxis(a: ShardedTensor, source: Any, destination: Any) -> ShardedTensor:
    with NumpyErrors("moveaxis"):
        return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


def reshape(a: ShardedTensor, shape: Any) -> ShardedTensor:
    return a.reshape(shape)


def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """The result is cut as the largest tensor that is cut, so that a small replica never gathers the rest."""
    context = first_tensor(arrays).group.context
    with check_collective(context, "concatenate") as agreement, NumpyErrors("concatenate"):
        parts = [as_array_operand(each) for each in arrays]
        blocks.namespace(home_of("concatenate", parts)[1])
        dim = 0 if axis is None else _joining_dimension(parts, axis)
        dtype = np.concatenate(
            [np.empty(0, part.dtype) for part in parts], dtype=dtype, casting=casting
        ).dtype
        agreement.update(parts=described(parts), axis=None if axis is None else dim, dtype=dtype)
    if axis is None:
        parts = [part if part.ndim == 1 else part.reshape(-1) for part in parts]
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
        put(result, tuple(picks), part.astype(dtype, copy=False) if isinstance(part, ShardedTensor) else part)
    return result


def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> ShardedTensor:
    def with_new_dim(part: Operand) -> Operand:
        blocks.namespace(home_of("stack", arrays)[1])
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


def roll(a: ShardedTensor, shift: Any, axis: Any = None) -> ShardedTensor:
    if axis is None and a.ndim != 1:
        return roll(a.reshape(-1), shift).reshape(a.shape, layout=a.layout.resolved())
    with check_collective(a.group.context, "roll") as agreement:
        shifts = [0] * a.ndim
        for each_shift, each_axis in _paired(shift, 0 if axis is None else axis):
            dim = as_dimension(each_axis, a.ndim)
            shifts[dim] = (shifts[dim] + whole_number(each_shift, "A shift", None)) % max(1, a.shape[dim])
        agreement.update(tensor=described([a]), shifts=tuple(shifts))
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
