"""Diagonals and triangles."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import ArgumentError
from ...layout.shapes import whole_number
from ..lost_writes import watch_copy
from ..primitives.lanes import apply_whole
from ..primitives.operands import TensorOrScalar, as_dimensions, namespace_for, spread_if_growing
from ..primitives.replicated import on_device
from ..ranges import positions
from ..registry import When, operation
from ..sharded import ShardedTensor, resolved


def _diagonal_index(like: ShardedTensor, rows: int, columns: int, offset: int) -> tuple[Any, Any]:
    row, column = max(0, -offset), max(0, whole_number(offset, "The offset", None))
    steps = positions(max(0, min(rows - row, columns - column)), like)
    return steps + row, steps + column


@operation(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> ShardedTensor:
    """Return a diagonal of two dimensions, as the last dimension."""
    dims = as_dimensions((axis1, axis2), a.ndim)
    t: Any = a if dims == (a.ndim - 2, a.ndim - 1) else np.moveaxis(a, dims, (-2, -1))
    result: ShardedTensor = t[(..., *_diagonal_index(t, t.shape[-2], t.shape[-1], offset))]
    return watch_copy(result, a, "a diagonal of")


@operation(np.linalg.diagonal)
def diagonal_of_stack(x: ShardedTensor, *, offset: int = 0) -> ShardedTensor:
    """Return a diagonal of the last two dimensions."""
    return diagonal(x, offset, -2, -1)


@operation(np.trace, method="trace")
def trace(
    a: ShardedTensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> TensorOrScalar:
    """Return the sum of a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@operation(np.linalg.trace)
def trace_of_stack(x: ShardedTensor, *, offset: int = 0, dtype: DTypeLike | None = None) -> TensorOrScalar:
    """Return the sum of a diagonal of the last two dimensions."""
    return trace(x, offset, -2, -1, dtype)


@operation(np.diag)
def diag(v: ShardedTensor, k: int = 0) -> ShardedTensor:
    """Return a diagonal of a matrix, or the matrix that has a vector as its diagonal."""
    if v.ndim not in (1, 2):
        raise ArgumentError(f"diag takes a vector or a matrix, not shape {v.shape}.")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@operation(np.diagflat)
def diagflat(v: ShardedTensor, k: int = 0) -> ShardedTensor:
    """Return the matrix that has the flattened values as a diagonal."""
    size = v.size + abs(k)
    result: Any = np.zeros_like(np.ravel(v), shape=(size, size))
    result[_diagonal_index(v, size, size, k)] = np.ravel(v)
    return result  # type: ignore[no-any-return]


@operation(np.fill_diagonal)
def fill_diagonal(a: ShardedTensor, val: Any) -> None:
    """Assign to the main diagonal."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ArgumentError(f"fill_diagonal takes a matrix, or equal extents, not shape {a.shape}.")
    a[(positions(min(a.shape), a),) * a.ndim] = np.resize(val, min(a.shape)) if np.ndim(val) else val


def _triangle(t: Any, k: int, keeps: np.ufunc) -> ShardedTensor:
    """Keep the elements for which `keeps(row + k, column)` holds, and zero the others."""
    t = t if t.ndim > 1 else np.broadcast_to(t, (len(t), len(t)))
    t, xp = resolved(t), namespace_for("tril or triu", t.device, t)
    rows, columns = (on_device(t.coords(dim), t.device) for dim in (-2, -1))
    kept = keeps(rows[:, None] + np.clip(whole_number(k, "k", None), -t.size - 1, t.size + 1), columns)
    return ShardedTensor(xp.where(kept, t.local, np.zeros((), t.dtype)[()]), t.shape, t.layout, t.group)


@operation(np.tril, collective=When.IF_MOVING)
def tril(m: ShardedTensor, k: int = 0) -> ShardedTensor:
    """Zero the elements above a diagonal."""
    return _triangle(m, k, np.greater_equal)


@operation(np.triu, collective=When.IF_MOVING)
def triu(m: ShardedTensor, k: int = 0) -> ShardedTensor:
    """Zero the elements below a diagonal."""
    return _triangle(m, k, np.less_equal)


def _all_true(matrix: ShardedTensor) -> Any:
    if matrix.ndim != 2:
        raise ArgumentError(f"Only a matrix has the indices of a triangle, not shape {matrix.shape}.")
    return np.ones_like(matrix, bool)


@operation(np.tril_indices_from)
def tril_indices_from(arr: ShardedTensor, k: int = 0) -> Any:
    """Return the indices of the lower triangle."""
    return np.nonzero(tril(_all_true(arr), k))


@operation(np.triu_indices_from)
def triu_indices_from(arr: ShardedTensor, k: int = 0) -> Any:
    """Return the indices of the upper triangle."""
    return np.nonzero(triu(_all_true(arr), k))


@operation(np.diag_indices_from)
def diag_indices_from(arr: ShardedTensor) -> Any:
    """Return the indices of the main diagonal."""
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise ArgumentError(f"The main diagonal needs two or more equal extents, not shape {arr.shape}.")
    return (positions(len(arr), arr),) * arr.ndim


@operation(np.vander)
def vander(x: ShardedTensor, N: int | None = None, increasing: bool = False) -> Any:
    """Return the powers of a vector as columns."""
    count = len(x) if N is None else N
    np.vander(np.zeros((0,) * x.ndim), count)  # This checks the arguments.
    return apply_whole(
        "vander", lambda block: np.vander(block, count, increasing), (), spread_if_growing(x, len(x) * count)
    )
