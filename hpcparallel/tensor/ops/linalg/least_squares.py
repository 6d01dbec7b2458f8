"""Least squares, ranks and condition numbers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ....errors import ArgumentError, UnsupportedError
from ....layout import Layout
from ...lost_writes import unwatched
from ...primitives.operands import (
    TensorOrScalar,
    as_array_operand,
    as_tensor,
    as_tensors,
    is_small,
    scalar_if_0d,
    whole_value,
)
from ...primitives.rows import as_rows
from ...primitives.stacks import float_dtype, matrix_shape, on_stack
from ...registry import NO_VALUE, operation
from ...sharded import ShardedTensor, in_layout
from ...unpacking import unpackable
from .tall import svd, svdvals


def _adjoint(t: Any) -> Any:
    return t.mT.conj() if t.dtype.kind == "c" else t.mT


def _reciprocals(s: Any, is_kept: Any) -> Any:
    return is_kept / np.where(is_kept, s, 1)


def _whole_if_small(t: ShardedTensor) -> Any:
    return unwatched(in_layout(t, Layout(t.layout.mesh)) if is_small(t) else t)


@operation(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    """Return the least-squares solution of least norm, the residuals, the rank and the singular values."""
    a, b = as_tensors("lstsq", a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(
            f"This needs a matrix and right sides of as many rows, not {a.shape} and {b.shape}."
        )
    (m, n), dtype, eps = a.shape, float_dtype(a, b), np.finfo(np.float64).eps
    rcond = eps * max(m, n) if rcond is None else rcond if 0 < rcond < 1 else eps / 2  # as in LAPACK
    # NumPy finds the rank in double precision.
    u, s, vh = svd(a.astype(np.result_type(float_dtype(a), np.float64), copy=False), full_matrices=False)
    values, sides = whole_value(s), b if b.ndim == 2 else b[:, None]
    is_kept = values > rcond * values[:1]
    rank, projected = np.int32(is_kept.sum()), _adjoint(u) @ sides
    x = _adjoint(vh) @ (projected * _reciprocals(values, is_kept)[:, None])
    residuals = (abs(u @ projected - sides) ** 2).sum(0) if rank == n < m else as_tensor(np.empty(0), s)
    x, real = (x if b.ndim == 2 else x[:, 0]).astype(dtype), np.finfo(dtype).dtype
    return _whole_if_small(x), _whole_if_small(residuals.astype(real)), rank, s.astype(real)


@operation(np.linalg.pinv)
def pinv(a: ShardedTensor, rcond: Any = None, hermitian: bool = False, *, rtol: Any = NO_VALUE) -> Any:
    """Return the pseudo-inverses."""
    if rcond is not None and rtol is not NO_VALUE:
        raise ArgumentError("rcond and rtol mean the same. Give only one.")
    shape = matrix_shape(a)
    if 0 in shape:
        return unwatched(a.mT)
    if rcond is None:
        rcond = 1e-15 if rtol is NO_VALUE else max(shape) * np.finfo(a.dtype).eps if rtol is None else rtol
    u, s, vh = svd(a, full_matrices=False, hermitian=hermitian)
    scales = _reciprocals(s, s > as_array_operand(rcond)[..., None] * s[..., :1])
    return (_adjoint(vh) * scales[..., None, :]) @ _adjoint(u)


@operation(np.linalg.matrix_rank)
def matrix_rank(
    A: ShardedTensor, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> TensorOrScalar:
    """Return how many singular values exceed a tolerance."""
    if tol is not None and rtol is not None:
        raise ArgumentError("Give tol or rtol, not both.")
    if A.ndim < 2:
        return int(A.any())
    s = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.count_nonzero(s > as_array_operand(tol)[..., None], axis=-1)
    rtol = max(A.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
    return np.count_nonzero(s > s[..., :1] * as_array_operand(rtol)[..., None], axis=-1)


@operation(np.linalg.cond)
def cond(x: ShardedTensor, p: Any = None) -> TensorOrScalar:
    """Return the condition numbers."""
    if p not in (None, 2, -2) or 0 in matrix_shape(x):
        return scalar_if_0d(on_stack("cond", x, p=p))

    def ratio(s: Any) -> Any:
        with np.errstate(all="ignore"):
            found = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return np.where(np.isnan(found), np.inf, found)

    return scalar_if_0d(on_stack("cond", svdvals(x), ratio, core=1))


@operation(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: int, rcond: float | None = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """Fit a polynomial by least squares."""
    x, y, *weights = (t + 0.0 for t in as_tensors("polyfit", x, y, *([] if w is None else [w])))
    if deg < 0:
        raise ArgumentError(f"The degree of polyfit must be at least 0, not {deg}.")
    if (
        x.ndim != 1
        or not x.size
        or y.ndim > 2
        or y.shape[:1] != x.shape
        or any(t.shape != x.shape for t in weights)
    ):
        raise UnsupportedError(
            f"polyfit needs a y, and any w, for each x, unlike shapes {x.shape} and {y.shape}."
        )
    order, column = int(deg) + 1, (..., *[None] * (y.ndim - 1))
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers: Any = np.vander(as_rows(x), order)
    for weight in weights:
        powers *= weight[:, None]
        y *= weight[column]
    scale = whole_value(np.sqrt((powers * powers).sum(0)))
    powers /= scale
    scaled, residuals, rank, s = lstsq(powers, y, rcond)
    coefficients = unpackable(scaled / scale[column])
    if full:
        return coefficients, residuals, rank, s, rcond
    if rank != order:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=6)
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= order:
        raise ArgumentError(f"A scaled covariance needs more than {order} points, not {len(x)}.")
    covariance = np.linalg.inv(powers.T @ powers) / np.outer(scale, scale)
    return coefficients, covariance[column] * (1 if cov == "unscaled" else residuals / (len(x) - order))
