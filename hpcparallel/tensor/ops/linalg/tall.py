"""QR and singular value decompositions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....layout import Layout
from ....layout.propagation import even_blocks
from ...lost_writes import unwatched
from ...primitives.contraction import each_matrix, reshaped_evenly
from ...primitives.lanes import has_room
from ...primitives.operands import is_small
from ...primitives.stacks import check_limit, float_dtype, is_within_limit, matrix_shape, on_stack
from ...primitives.tsqr import TallQR
from ...registry import operation
from ...sharded import ShardedTensor, in_layout
from .square import named_like


def _stays_cut(call: str, a: ShardedTensor) -> bool:
    """Return whether the matrices are factored by TSQR, and not made whole."""
    short, long = sorted(matrix_shape(a))
    check_limit(call, a, (short, short))
    if not is_within_limit(a, (short, long)):
        return bool(a.size)
    is_shared = math.prod(a.shape[:-2]) > 1 and has_room(a, (a.ndim - 2, a.ndim - 1))
    return long >= 2 * short and not is_small(a) and not is_shared


def _for_each(fn: Callable[[Any], list[Any]], a: ShardedTensor) -> list[Any]:
    """Factor the matrices one after another, and stack their factors."""
    if a.ndim == 2:
        return fn(a)
    stacks: list[Any] = [np.stack(factors) for factors in zip(*map(fn, each_matrix(a)), strict=True)]
    return [reshaped_evenly(t, a.shape[:-2] + t.shape[1:]) for t in stacks]


def _replicated(t: ShardedTensor, like: ShardedTensor, dtype: Any) -> ShardedTensor:
    return in_layout(t.astype(dtype, copy=False), Layout(like.layout.mesh))


def _cut_if_long(t: ShardedTensor) -> ShardedTensor:
    """Cut a factor of a gathered matrix as TSQR would have, so that its size doesn't change its kind."""
    is_long = t.ndim == 2 and max(t.shape) >= 2 * min(t.shape)
    return in_layout(t, even_blocks(t.layout.mesh, t.shape, (0, 1))) if is_long else t


def _reduced_qr(a: ShardedTensor, keeps_q: bool) -> list[Any]:
    (m, n), dtype = a.shape, float_dtype(a)
    if m >= n:
        factors = TallQR("qr", a, keeps_q)
        r = _replicated(factors.r, a, dtype)
        return [factors.q_times(None, dtype), r] if keeps_q else [r]
    # The first m columns of a wide matrix decide Q.
    a = in_layout(a, even_blocks(a.layout.mesh, a.shape, [1]))
    q, square = on_stack("qr", a[:, :m].astype(np.result_type(dtype, np.float64)))
    wide = (q.T.conj() @ a).astype(dtype, copy=False)
    wide[:, :m] = square
    return [q.astype(dtype), wide] if keeps_q else [wide]


@operation(np.linalg.qr)
def qr(a: ShardedTensor, mode: str = "reduced") -> Any:
    """Return the QR factorisation. A tall or wide matrix stays cut."""
    m, n = matrix_shape(a)
    if mode == "complete" and m > n:
        check_limit(
            'qr with mode="complete"', a, (m, m), 'Use mode="reduced", if its columns of Q are enough.'
        )
    if (mode in ("reduced", "r") or (mode == "complete" and m <= n)) and _stays_cut("qr", a):
        factors = _for_each(lambda matrix: _reduced_qr(matrix, mode != "r"), a)
        return factors[0] if mode == "r" else named_like(np.linalg.qr, factors)
    found = on_stack("qr", a, mode=mode)
    if not isinstance(found, tuple):
        return _cut_if_long(found)
    return found if mode == "raw" else named_like(np.linalg.qr, map(_cut_if_long, found))


def _reduced_svd(a: ShardedTensor, compute_uv: bool) -> list[Any]:
    dtype, is_wide = float_dtype(a), a.shape[0] < a.shape[1]
    factors, real = TallQR("svd", a.T if is_wide else a, compute_uv), np.finfo(dtype).dtype
    # LAPACK too takes the SVD of R, or of its transpose for a wide matrix, so the signs agree.
    found = on_stack("svd", factors.r.T if is_wide else factors.r, compute_uv=compute_uv)
    if not compute_uv:
        return [_replicated(found, a, real)]
    u, s, vh = found
    if is_wide:
        return [_replicated(u, a, dtype), _replicated(s, a, real), unwatched(factors.q_times(vh.T, dtype).T)]
    return [factors.q_times(u, dtype), _replicated(s, a, real), _replicated(vh, a, dtype)]


@operation(np.linalg.svd)
def svd(
    a: ShardedTensor, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return the singular value decomposition. A tall or wide matrix stays cut, unless `full_matrices`."""
    short, long = sorted(matrix_shape(a))
    is_cut, is_full = _stays_cut("svd", a), compute_uv and full_matrices and short < long
    if is_full:
        remedy = "Give full_matrices=False, which leaves out only the vectors that have no singular value."
        check_limit("svd with full_matrices=True", a, (long, long), remedy)
    if is_cut and not (is_full or hermitian):
        factors = _for_each(lambda matrix: _reduced_svd(matrix, compute_uv), a)
        return named_like(np.linalg.svd, factors) if compute_uv else factors[0]
    found = on_stack("svd", a, full_matrices=full_matrices, compute_uv=compute_uv, hermitian=hermitian)
    if compute_uv and a.ndim == 2:
        found = map(_cut_if_long, found)
    return named_like(np.linalg.svd, found) if compute_uv else found


@operation(np.linalg.svdvals)
def svdvals(x: ShardedTensor) -> Any:
    """Return the singular values."""
    return svd(x, compute_uv=False)
