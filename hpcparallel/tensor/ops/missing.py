"""Reductions that skip NaN."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...device.blocks import Block
from ...dtypes import accumulation_dtype
from ...errors import ArgumentError
from ..primitives.operands import Axis, TensorOrScalar
from ..primitives.reduction import Reducer, count_true, degrees_lost, identity_of, squared_magnitude
from ..registry import operation
from ..sharded import ShardedTensor


def can_be_nan(t: ShardedTensor) -> bool:
    return accumulation_dtype(t.dtype).kind in "fc"


def without_nan(t: Any, value: Any) -> Any:
    return np.where(np.isnan(t), np.array(value, t.dtype), t) if can_be_nan(t) else t


def _warn_if(condition: Any, message: str) -> None:
    # All ranks warn together, since a filter may turn the warning into an error.
    if condition.any():
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@operation(np.nansum)
def nansum(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the sum, with NaN as 0."""
    if not can_be_nan(a):
        return a.sum(axis, dtype, keepdims=keepdims)
    job = Reducer("sum", a, axis, keepdims, dtype)
    working = accumulation_dtype(job.dtype)
    return job.result(
        job.reduce_in_tiles("sum", working, lambda tile: _sum(job, tile, tile == tile, working))
    )


def _zeroed(values: Block, present: Block) -> Block:
    """Return a copy of `values`, with 0 where they are not `present`."""
    if values.ndim and values.dtype in (np.float32, np.float64):  # Clearing the bits needs no branch.
        return (values.view(f"i{values.itemsize}") * present).view(values.dtype)
    return np.where(present, values, values.dtype.type(0))


def _sum(job: Reducer, tile: Block, present: Block, dtype: Any) -> Block:
    return _zeroed(tile, present).sum(job.dims, dtype, keepdims=True)


def _reduce_and_count(job: Reducer, op: str, dtype: Any, reduce: Callable[[Block, Block], Block]) -> Any:
    """Return a reduction, and the count of values that are not NaN, from one pass through memory.

    `reduce` gets a tile, and where it has such values.
    """
    counts = job.xp.zeros(job.outline.own_shape, np.intp)

    def of_tile(tile: Block, count: Block) -> Block:
        count += count_true(present := tile == tile, job.dims)
        return reduce(tile, present)

    return job.reduce_in_tiles(op, dtype, of_tile, counts), job.over_ranks(
        "sum", counts.dtype, lambda: counts
    )


@operation(np.nanprod)
def nanprod(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the product, with NaN as 1."""
    return without_nan(a, 1).prod(axis, dtype, keepdims=keepdims)


@operation(np.nanmin)
def nanmin(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the minimum of the values that are not NaN."""
    return _extreme("min", a, axis, keepdims)


@operation(np.nanmax)
def nanmax(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the maximum of the values that are not NaN."""
    return _extreme("max", a, axis, keepdims)


def _extreme(op: str, t: Any, axis: Axis, keepdims: bool) -> Any:
    if not (can_be_nan(t) or t.dtype.kind in "mM"):
        return getattr(t, op)(axis, keepdims=keepdims)
    job = Reducer(op, t, axis, keepdims)
    dtype = accumulation_dtype(job.dtype)
    end, missing = (
        np.array(each, dtype)[()]
        for each in (identity_of(op, dtype), "NaT" if dtype.kind in "mM" else np.nan)
    )
    found, count = _reduce_and_count(
        job,
        op,
        dtype,
        lambda tile, present: getattr(np.where(present, tile, end), op)(job.dims, keepdims=True),
    )
    is_empty = count == 0
    _warn_if(job.result(is_empty, np.dtype(bool)), "All-NaN slice encountered")
    return job.result(np.where(is_empty, missing, found))


@operation(np.nanargmin)
def nanargmin(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the index of the first minimum that is not NaN."""
    return _with_some_numbers(a, axis, np.inf).argmin(axis, keepdims=keepdims)


@operation(np.nanargmax)
def nanargmax(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the index of the first maximum that is not NaN."""
    return _with_some_numbers(a, axis, -np.inf).argmax(axis, keepdims=keepdims)


def _with_some_numbers(t: Any, axis: int | None, filler: float) -> Any:
    if can_be_nan(t) and t.size and np.isnan(t).all(axis).any():
        raise ArgumentError("All-NaN slice encountered: it has no extreme to give the index of.")
    return without_nan(t, filler)


@operation(np.nanmean)
def nanmean(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the mean of the values that are not NaN."""
    if not can_be_nan(a):
        return a.mean(axis, dtype, keepdims=keepdims)
    job = Reducer("mean", a, axis, keepdims, dtype)
    mean, count = _mean_and_count(job, accumulation_dtype(job.dtype))
    _warn_if(job.result(count == 0, np.dtype(bool)), "Mean of empty slice")
    return job.result(mean)


def _mean_and_count(job: Reducer, dtype: Any) -> tuple[Any, Any]:
    total, count = _reduce_and_count(job, "sum", dtype, lambda tile, present: _sum(job, tile, present, dtype))
    with np.errstate(invalid="ignore"):
        return total / count, count


@operation(np.nanvar)
def nanvar(
    a: ShardedTensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> TensorOrScalar:
    """Return the variance of the values that are not NaN."""
    if not can_be_nan(a):
        return a.var(axis, dtype, ddof=ddof, keepdims=keepdims, correction=correction)
    job = Reducer("var", a, axis, keepdims, dtype)
    precise = np.result_type(accumulation_dtype(a.dtype), np.float64)
    mean, count = _mean_and_count(job, precise)

    def squares(tile: Block, centre: Block) -> Block:
        return squared_magnitude(_zeroed(tile - centre, tile == tile)).sum(job.dims, keepdims=True)

    total = job.reduce_in_tiles("sum", np.finfo(precise).dtype, squares, job.xp.asarray(mean))
    freedom = count - degrees_lost(ddof, correction)
    _warn_if(job.result(freedom <= 0, np.dtype(bool)), "Degrees of freedom <= 0 for slice.")
    return job.result(total / np.where(freedom > 0, freedom, np.nan))


@operation(np.nanstd)
def nanstd(
    a: ShardedTensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> TensorOrScalar:
    """Return the standard deviation of the values that are not NaN."""
    return np.sqrt(nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims, correction=correction))
