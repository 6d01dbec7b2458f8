"""Running totals, differences and integrals."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import ArgumentError, UnsupportedError
from ...layout.shapes import as_dimension, whole_number
from ..lost_writes import unwatched, watch_copy
from ..primitives.operands import (
    Axis,
    TensorOrScalar,
    as_dimensions,
    as_tensor,
    as_tensors,
    first_tensor,
    whole_value,
)
from ..primitives.scan import scan
from ..primitives.slices import flat_or_along, index_along, lined_up
from ..registry import operation
from ..sharded import ShardedTensor
from .missing import without_nan


@operation(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: ShardedTensor, axis: int = 0, dtype: DTypeLike | None = None
) -> ShardedTensor:
    """Apply a ufunc cumulatively. On a cut vector, the ranks take turns unless it is associative."""
    return scan(ufunc, array, as_dimension(axis, array.ndim), dtype)


@operation(np.cumsum, method="cumsum")
def cumsum(a: ShardedTensor, axis: int | None = None, dtype: DTypeLike | None = None) -> ShardedTensor:
    """Return the running sum."""
    return scan(np.add, *flat_or_along(a, axis), dtype)


@operation(np.cumprod, method="cumprod")
def cumprod(a: ShardedTensor, axis: int | None = None, dtype: DTypeLike | None = None) -> ShardedTensor:
    """Return the running product."""
    return scan(np.multiply, *flat_or_along(a, axis), dtype)


@operation(np.nancumsum)
def nancumsum(a: ShardedTensor, axis: int | None = None, dtype: DTypeLike | None = None) -> ShardedTensor:
    """Return the running sum, with NaN as 0."""
    return cumsum(without_nan(a, 0), axis, dtype)


@operation(np.nancumprod)
def nancumprod(a: ShardedTensor, axis: int | None = None, dtype: DTypeLike | None = None) -> ShardedTensor:
    """Return the running product, with NaN as 1."""
    return cumprod(without_nan(a, 1), axis, dtype)


@operation(np.cumulative_sum)
def cumulative_sum(
    x: ShardedTensor,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Any:
    """Return the running sum, which may start with 0."""
    return _cumulative(np.add, x, axis, dtype, include_initial)


@operation(np.cumulative_prod)
def cumulative_prod(
    x: ShardedTensor,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Any:
    """Return the running product, which may start with 1."""
    return _cumulative(np.multiply, x, axis, dtype, include_initial)


def _cumulative(ufunc: np.ufunc, t: ShardedTensor, axis: int | None, dtype: Any, initial: bool) -> Any:
    if axis is None and t.ndim > 1:
        raise ArgumentError(f"A running total of shape {t.shape} needs axis=.")
    t, dim = flat_or_along(t, axis)
    result: Any = scan(ufunc, t, dim, dtype)
    if not initial:
        return result
    return np.concatenate([_slab(np.array(ufunc.identity, result.dtype), result, dim), result], dim)


def _slab(value: Any, like: ShardedTensor, dim: int) -> Any:
    """Return an operand as it is, or a scalar as one index of dimension `dim` of `like`."""
    return value if np.ndim(value) else np.broadcast_to(value, (*like.shape[:dim], 1, *like.shape[dim + 1 :]))


def _part(t: Any, dim: int, start: int | None, stop: int | None) -> Any:
    return t[index_along(dim, slice(start, stop))]


@operation(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """Return the n-th differences."""
    dim = as_dimension(axis, np.ndim(a))
    if not whole_number(n, "The order of diff"):
        return watch_copy(a.copy(), a, "the differences of order 0 of")
    if prepend is not None or append is not None:
        a = np.concatenate([_slab(each, a, dim) for each in (prepend, a, append) if each is not None], dim)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(
            _part(a, dim, 1, None), _part(a, dim, None, -1)
        )
    return a


@operation(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    """Return the differences of the flattened values."""
    flat = np.ravel(ary)
    parts = [np.ravel(each) for each in (to_begin, flat[1:] - flat[:-1], to_end) if each is not None]
    return np.concatenate(parts, dtype=flat.dtype) if len(parts) > 1 else unwatched(parts[0])


@operation(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> TensorOrScalar:
    """Integrate by the trapezoidal rule."""
    y = as_tensor(y, first_tensor([y, x]))
    dim = as_dimension(axis, y.ndim)
    if x is not None:
        dx = lined_up(np.diff(x), dim, y.ndim) if np.ndim(x) == 1 else np.diff(x, axis=axis)
    return (dx * (_part(y, dim, 1, None) + _part(y, dim, None, -1)) / 2.0).sum(axis)


@operation(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Axis = None, edge_order: int = 1) -> Any:
    """Return central differences, and one-sided ones at the edges, along each dimension."""
    f = as_tensors("gradient", f, *varargs)[0]
    dims = as_dimensions(axis, f.ndim)
    if len(varargs) != len(dims) and (len(varargs) > 1 or any(map(np.ndim, varargs))):
        raise UnsupportedError(
            f"gradient takes one spacing, or one for each of {len(dims)} axes, not {len(varargs)}."
        )
    spacings = varargs if len(varargs) == len(dims) else (varargs or (1.0,)) * len(dims)
    results = tuple(_gradient(f, dim, step, edge_order) for dim, step in zip(dims, spacings, strict=True))
    return results[0] if len(results) == 1 else results


def _gradient(f: ShardedTensor, dim: int, spacing: Any, edge_order: Any) -> ShardedTensor:
    length, is_even = f.shape[dim], not np.ndim(spacing)
    if not is_even and np.shape(spacing) != (length,):
        raise ArgumentError(
            f"Dimension {dim} has {length} indices, but its coordinates have shape {np.shape(spacing)}."
        )
    if not is_even:
        x = as_tensor(spacing, f)
        steps = np.diff(spacing := x.astype(np.float64) if x.dtype.kind in "iu" else x)
        if is_even := length > 1 and (steps == steps[0]).all():  # NumPy then leaves out the centre.
            spacing = steps[0]

    def at_edge(ends: slice, place: int) -> Any:
        own = whole_value(spacing if is_even else spacing[ends])
        return f[index_along(dim, ends)].apply(
            lambda block: np.take(np.gradient(block, own, axis=dim, edge_order=edge_order), [place], dim), dim
        )

    first, last = at_edge(slice(3), 0), at_edge(slice(-3, None), -1)
    f = f.astype(np.float64) if f.dtype.kind in "iu" else f
    if is_even:
        inner = (_part(f, dim, 2, None) - _part(f, dim, None, -2)) / (2.0 * spacing)
    else:
        left, right = lined_up(steps[:-1], dim, f.ndim), lined_up(steps[1:], dim, f.ndim)
        inner = _part(f, dim, None, -2) * (-right / (left * (left + right)))
        inner += _part(f, dim, 1, -1) * ((right - left) / (left * right))
        inner += _part(f, dim, 2, None) * (left / (right * (left + right)))
    result: Any = np.empty_like(f, first.dtype)
    for ends, values in ((slice(1), first), (slice(1, -1), inner), (slice(-1, None), last)):
        result[index_along(dim, ends)] = values
    return result  # type: ignore[no-any-return]


@operation(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    """Remove the jumps that are larger than half a period."""
    dim, steps = as_dimension(axis, p.ndim), np.diff(p, axis=axis)
    dtype = np.result_type(steps, period)
    half, odd = divmod(period, 2) if dtype.kind in "iu" else (period / 2, 0)
    wrapped = np.mod(steps + half, period) - half
    if not odd:
        wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    result = p.astype(dtype)
    result[index_along(dim, slice(1, None))] = _part(p, dim, 1, None) + jumps.cumsum(dim)
    return result
