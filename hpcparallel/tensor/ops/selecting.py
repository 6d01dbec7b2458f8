"""Taking, putting and choosing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...comm import propagate_errors
from ...errors import ArgumentError, IndexingError, UnsupportedError
from ...layout.shapes import as_dimension
from ..lost_writes import note_write, unwatched
from ..primitives.elementwise import elementwise
from ..primitives.operands import (
    TensorOrScalar,
    as_array_operand,
    as_tensor,
    as_tensors,
    first_tensor,
    scalar_if_0d,
    whole_value,
)
from ..primitives.rows import writing_rows
from ..primitives.slices import flat_or_along, index_along, lined_up
from ..primitives.tiles import where_in_tiles
from ..ranges import positions
from ..registry import When, call_numpy_function, operation
from ..sharded import MAKE_IT_A_TENSOR, ShardedTensor


@operation(np.where, collective=When.IF_MOVING)
def where(condition: Any, *choices: Any) -> Any:
    """Choose between two operands by a condition. Without them it is `np.nonzero`, which is collective."""
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ArgumentError("np.where takes a condition and two values, or the condition alone.")

    def choose(xp: Any, parts: list[Any], _: tuple[Any, ...]) -> Any:
        return where_in_tiles(*parts) if xp is np else xp.where(*parts)

    return elementwise("where", choose, [as_array_operand(condition), *choices])


def _by_mode(indices: Any, length: int, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f'mode is "raise", "wrap" or "clip", not {mode!r}.')
    is_typed = hasattr(indices, "dtype")
    indices = (indices if is_typed else np.array(indices, np.intp)).astype(
        np.intp, casting="same_kind", copy=False
    )
    return (
        indices
        if mode == "raise" or not length
        else indices % length
        if mode == "wrap"
        else indices.clip(0, length - 1)
    )


@operation(np.take, method="take")
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> TensorOrScalar:
    """Return the values at some indices of a dimension."""
    t, dim = flat_or_along(as_tensors("take", a, indices)[0], axis)
    found = t[index_along(dim, _by_mode(indices, t.shape[dim], mode))]
    return unwatched(found) if isinstance(found, ShardedTensor) else found


def _along_axis(t: ShardedTensor, indices: Any, dim: int) -> tuple[Any, ...]:
    if indices.dtype.kind not in "iu" or indices.ndim != t.ndim:
        raise IndexingError(
            f"The indices must be integers with {t.ndim} dimensions, "
            f"not {indices.dtype} of shape {indices.shape}."
        )
    return tuple(
        indices if each == dim else lined_up(positions(n, t), each, t.ndim) for each, n in enumerate(t.shape)
    )


@operation(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    """Return values of each lane, at indices of its own."""
    t, dim = flat_or_along(as_tensors("take_along_axis", arr, indices)[0], axis)
    return t[_along_axis(t, indices, dim)]


@operation(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    """Assign values in each lane, at indices of its own."""
    if axis is None:
        _put_flat(arr, indices, values)
    else:
        _target(arr)[_along_axis(arr, indices, as_dimension(axis, arr.ndim))] = values


def _target(t: Any) -> Any:
    if not isinstance(t, ShardedTensor):
        raise UnsupportedError(f"A tensor can't be written into a {type(t).__name__}.\n{MAKE_IT_A_TENSOR}")
    return t


def _put_flat(t: Any, index: Any, values: Any) -> None:
    with writing_rows(_target(t), t.ndim) as rows:
        rows[index] = values
    note_write(t)


def _cycled(values: Any, count: int, like: Any) -> Any:
    """Return `count` values, by repeating or shortening the flattened `values`."""
    values = values if hasattr(values, "dtype") else np.array(values, like.dtype)
    flat = np.ravel(as_tensor(values, _target(like)))
    if count and not flat.size:
        raise ArgumentError("There are places to fill, but no values.")
    return flat if flat.size in (1, count) else np.resize(flat, count)


@operation(np.put, method="put")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Assign values at row-major positions."""
    if np.size(v):
        _put_flat(a, np.ravel(_by_mode(ind, a.size, mode)), _cycled(v, np.size(ind), a))


@operation(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    """Assign values, one after another, where a mask is true."""
    mask = as_tensor(mask, _target(arr)).astype(bool).reshape(arr.shape)
    arr[mask] = _cycled(vals, int(mask.sum()), arr)


@operation(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    """Assign the values of the same positions where a mask is true."""
    if np.size(values) and a.size:
        values, mask = _cycled(values, a.size, a), as_tensor(mask, a).astype(bool).reshape(a.shape)
        copyto(a, values.reshape(a.shape if values.size > 1 else ()), "same_kind", mask)


@operation(np.copyto, collective=When.IF_MOVING)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """Copy values into a tensor, where a mask is true."""
    elementwise(
        "copyto", lambda xp, parts, into: xp.copyto(into[0], parts[0], casting, parts[1]), [src, where], dst
    )


@operation(method="fill", collective=When.IF_MOVING)
def fill(t: ShardedTensor, value: Any) -> None:
    """Set every element.

    Parameters
    ----------
    value : scalar
        The new value.
    """
    copyto(t, np.array(whole_value(value), t.dtype).reshape(()))


@operation(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    """Return the indices of a dimension for which a vector is true."""
    mask, t = as_tensors("compress", condition, a)
    t, dim = flat_or_along(t, axis)
    if mask.ndim != 1:
        raise ArgumentError(f"The condition of compress is a vector, not of shape {mask.shape}.")
    return t[
        index_along(dim, mask.astype(bool, copy=False) if len(mask) == t.shape[dim] else np.flatnonzero(mask))
    ]


@operation(method="compress")
def _compress_method(t: ShardedTensor, condition: Any, axis: int | None = None) -> Any:
    """Return `np.compress(condition, t, axis)`.

    Parameters
    ----------
    condition : ShardedTensor or array
        A vector that is true for the indices to keep.
    axis : int, optional
        The dimension. By default the tensor is flattened.
    """
    return call_numpy_function(np.compress, (condition, t, axis), {})


@operation(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    """Return the flattened values for which a condition is true."""
    return compress(np.ravel(condition), np.ravel(arr))


@operation(np.choose, method="choose")
def choose(a: Any, choices: Any, *, mode: str = "raise") -> TensorOrScalar:
    """Return the value of the operand that each index names."""
    with propagate_errors(first_tensor([a, choices]).group.context, "choose"):
        result = elementwise(
            "choose", lambda xp, parts, _: xp.choose(parts[0], parts[1:], mode=mode), [a, *choices]
        )
    return scalar_if_0d(result)


@operation(np.select, collective=When.IF_MOVING)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> ShardedTensor:
    """Return the choice of the first condition that is true."""
    count = len(condlist)
    return elementwise(
        "select",
        lambda xp, parts, _: xp.select(parts[:count], parts[count:-1], parts[-1]),
        [*condlist, *choicelist, default],
    )


@operation(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Apply a function where each condition is true. It gets a tensor of all those values."""
    t = as_tensor(x, first_tensor([x, condlist]))
    if not isinstance(condlist, list | tuple):
        condlist = np.unstack(condlist) if np.ndim(condlist) > t.ndim else [condlist]
    masks = [as_tensor(each, t).astype(bool) for each in condlist]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(np.logical_or, masks))
    result = np.zeros_like(t)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (values := t[mask]).size:
            result[mask] = piece(values, *args, **kwargs)
    return result
