"""Sums, extremes and moments."""

from __future__ import annotations

import builtins
import functools
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...device.blocks import Block
from ...dtypes import accumulation_dtype
from ...errors import ArgumentError, UnsupportedError, also_a
from ..lost_writes import unwatched
from ..primitives.operands import (
    Axis,
    NumpyErrors,
    TensorOrScalar,
    as_dimensions,
    as_tensor,
    as_tensors,
    first_tensor,
    scalar_if_0d,
)
from ..primitives.reduction import Reducer, degrees_lost, reduce_all, reduce_simply, squared_magnitude
from ..registry import operation
from ..sharded import ShardedTensor


@operation(np.sum, np.add.reduce, method="sum", shortcut=functools.partial(reduce_all, "sum"))
def sum(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the sum.

    Floats of 16 bits or fewer are added in float32.

    Examples
    --------
    >>> t = hp.distribute(np.arange(6).reshape(2, 3), hp.Layout(world.mesh("x"), "x"))
    >>> print(t.sum(), t.sum(axis=0).gather())
    15 [3 5 7]
    """
    return reduce_simply(Reducer("sum", a, axis, keepdims, dtype))


@operation(np.prod, np.multiply.reduce, method="prod")
def prod(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the product."""
    return reduce_simply(Reducer("prod", a, axis, keepdims, dtype))


@operation(np.min, np.amin, np.minimum.reduce, method="min", shortcut=functools.partial(reduce_all, "min"))
def min(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the minimum, or NaN if any value is NaN."""
    return reduce_simply(Reducer("min", a, axis, keepdims))


@operation(np.max, np.amax, np.maximum.reduce, method="max", shortcut=functools.partial(reduce_all, "max"))
def max(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the maximum, or NaN if any value is NaN."""
    return reduce_simply(Reducer("max", a, axis, keepdims))


@operation(np.mean, method="mean")
def mean(
    a: ShardedTensor, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> TensorOrScalar:
    """Return the mean."""
    job = Reducer("mean", a, axis, keepdims, dtype)
    return job.result(_divided(job.reduce("sum", accumulation_dtype(job.dtype)), job.count))


@operation(np.var, method="var")
def var(
    a: ShardedTensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> TensorOrScalar:
    """Return the variance.

    A rank holds the deviations of its shard.
    """
    job = Reducer("var", a, axis, keepdims, dtype)
    return job.result(_variance(job, degrees_lost(ddof, correction)))


@operation(np.std, method="std")
def std(
    a: ShardedTensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> TensorOrScalar:
    """Return the standard deviation.

    A rank holds the deviations of its shard.
    """
    job = Reducer("std", a, axis, keepdims, dtype)
    return job.result(job.xp.sqrt(_variance(job, degrees_lost(ddof, correction))))


@operation(np.ptp)
def ptp(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the range of the values."""
    return np.subtract(a.max(axis, keepdims=keepdims), a.min(axis, keepdims=keepdims))


@operation(np.average)
def average(
    a: Any, axis: Axis = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """Return the weighted mean, and the sum of the weights if `returned`."""
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = result.dtype.type(a.size / builtins.max(1, result.size))
    else:
        a, weights = as_tensors("average", a, weights)
        dims = as_dimensions(axis, a.ndim)
        if weights.shape != a.shape:
            if axis is None or weights.shape != tuple(a.shape[dim] for dim in dims):
                raise ArgumentError(
                    f"Weights of shape {weights.shape} fit neither shape {a.shape} nor its axis={axis}."
                )
            weights = np.expand_dims(
                weights.transpose(np.argsort(dims)), tuple(set(range(a.ndim)) - set(dims))
            )
        dtype = np.result_type(a, weights, *["f8"] * (a.dtype.kind in "biu"))
        total = weights.sum(axis, dtype, keepdims=keepdims)
        if np.any(total == 0):
            raise also_a(
                ArgumentError, ZeroDivisionError, "The weights add up to 0, so they give no average."
            )
        result = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (result, np.zeros_like(result) + total) if returned else result


@operation(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """Return the covariance matrix."""
    lead = first_tensor([m, y, fweights, aweights])
    given = [as_tensor(each, lead) for each in (m, y) if each is not None]
    if builtins.max(each.ndim for each in given) > 2:
        raise ArgumentError(f"cov takes vectors and matrices, not shapes {[each.shape for each in given]}.")
    dtype = np.result_type(*given, np.float64) if dtype is None else dtype
    # Observations are rows here, since they are what is usually cut.
    tables = [
        each.reshape(-1, 1) if each.ndim < 2 else each.T if rowvar or (at and len(each) == 1) else each
        for at, each in enumerate(given)
    ]
    table = np.concatenate(tables, 1, dtype=dtype, casting="unsafe")
    weights = _observation_weights(table, fweights, aweights)
    table -= np.average(table, 0, weights)
    lost, total = int(not bias) if ddof is None else ddof, len(table) if weights is None else weights.sum()
    freedom = total - (lost if aweights is None else lost * (weights * aweights).sum() / total)
    products = table.T @ (table if weights is None else table * weights[:, None]).conj()
    return unwatched(np.squeeze(_divided(products, builtins.max(float(freedom), 0.0))))


def _observation_weights(table: Any, fweights: Any, aweights: Any) -> Any:
    given = [as_tensor(each, table).astype(float) for each in (fweights, aweights) if each is not None]
    if any(each.shape != table.shape[:1] or (each < 0).any() for each in given):
        raise ArgumentError(
            f"cov takes a weight for each of the {len(table)} observations, and none below 0."
        )
    if fweights is not None and (given[0] != given[0].round()).any():
        raise UnsupportedError("fweights count observations, so they must be whole numbers.")
    return functools.reduce(np.multiply, given) if given else None


@operation(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Any:
    """Return the correlation coefficients."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return scalar_if_0d(covariance / covariance)
    deviations = np.sqrt(np.diagonal(covariance).real)
    result = covariance / deviations[:, None] / deviations
    return (
        result.real.clip(-1, 1) + 1j * result.imag.clip(-1, 1)
        if result.dtype.kind == "c"
        else result.clip(-1, 1)
    )


def _variance(job: Reducer, ddof: float) -> Block:
    """Take two passes, summing in double precision. Then correct for the rounding of the mean."""
    dtype = job.block.dtype
    working = np.result_type(
        accumulation_dtype(dtype) if accumulation_dtype(dtype).kind in "fc" else np.float64,
        accumulation_dtype(job.dtype),
    )
    precise = np.result_type(working, np.float64)
    exact_mean = job.xp.asarray(_divided(job.reduce("sum", precise), job.count))
    centre = exact_mean.astype(working)
    squares = job.reduce("sum", np.finfo(precise).dtype, lambda: squared_magnitude(job.block - centre))
    squares = job.xp.maximum(squares - job.count * squared_magnitude(exact_mean - centre), 0)
    with NumpyErrors(job.call):
        return _divided(squares, builtins.max(job.count - ddof, 0))


def _divided(values: Block, count: float) -> Block:
    if count:
        return values / count
    warnings.warn("Too few elements to divide by: the result is not finite.", RuntimeWarning, stacklevel=2)
    with np.errstate(all="ignore"):
        return values / count
