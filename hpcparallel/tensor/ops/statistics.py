"""Sums, extremes and moments."""

from __future__ import annotations

import builtins
import functools
import warnings

import numpy as np
from numpy.typing import DTypeLike

from ...device.blocks import Block
from ...dtypes import accumulation_dtype
from ..primitives.operands import Axis, NumpyErrors, TensorOrScalar
from ..primitives.reduction import Reducer, reduce_all, reduce_simply, squared_magnitude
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
) -> TensorOrScalar:
    """Return the variance.

    A rank holds the deviations of its shard.
    """
    job = Reducer("var", a, axis, keepdims, dtype)
    return job.result(_variance(job, ddof))


@operation(np.std, method="std")
def std(
    a: ShardedTensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> TensorOrScalar:
    """Return the standard deviation.

    A rank holds the deviations of its shard.
    """
    job = Reducer("std", a, axis, keepdims, dtype)
    return job.result(job.xp.sqrt(_variance(job, ddof)))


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
