"""Reductions that skip NaN."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...dtypes import accumulation_dtype
from ...errors import ArgumentError
from ..primitives.operands import Axis, TensorOrScalar, scalar_if_0d
from ..primitives.reduction import Reducer, degrees_lost, identity_of, squared_magnitude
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
    return without_nan(a, 0).sum(axis, dtype, keepdims=keepdims)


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
    missing = np.isnan(t)
    found = getattr(np.where(missing, np.array(identity_of(op, t.dtype), t.dtype), t), op)(
        axis, keepdims=keepdims
    )
    _warn_if(is_empty := missing.all(axis, keepdims=keepdims), "All-NaN slice encountered")
    return scalar_if_0d(
        np.where(is_empty, np.array("NaT" if t.dtype.kind in "mM" else np.nan, t.dtype), found)
    )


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
    mean, count = _mean_and_count(job, np.isnan(job.block), accumulation_dtype(job.dtype))
    _warn_if(job.result(count == 0, np.dtype(bool)), "Mean of empty slice")
    return job.result(mean)


def _mean_and_count(job: Reducer, missing: Any, dtype: Any) -> tuple[Any, Any]:
    count = job.reduce("sum", np.dtype(np.intp), lambda: ~missing)
    total = job.reduce("sum", dtype, lambda: np.where(missing, job.block.dtype.type(0), job.block))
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
    missing, precise = np.isnan(job.block), np.result_type(accumulation_dtype(a.dtype), np.float64)
    mean, count = _mean_and_count(job, missing, precise)

    def squares() -> Any:
        deviations = job.xp.asarray(job.block - mean)
        deviations[missing] = 0
        return squared_magnitude(deviations)

    total, freedom = (
        job.reduce("sum", np.finfo(precise).dtype, squares),
        count - degrees_lost(ddof, correction),
    )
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
