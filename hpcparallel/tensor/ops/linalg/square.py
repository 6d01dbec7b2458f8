"""Factorisations of square matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....device import blocks
from ....errors import ArgumentError
from ....layout.propagation import propagate_layout
from ...lost_writes import unwatched
from ...primitives.lanes import apply_whole
from ...primitives.operands import (
    NumpyErrors,
    TensorOrScalar,
    align_operand,
    as_dimensions,
    as_tensors,
    scalar_if_0d,
)
from ...primitives.slices import with_dims, with_extents
from ...primitives.stacks import check_limit, matrix_shape, on_stack, shared_out, stretched, without_replicas
from ...registry import operation
from ...sharded import ShardedTensor, resolved


def named_like(function: Callable[..., Any], results: Any) -> Any:
    """Return `results` in the named tuple that a NumPy function returns. NumPy doesn't export those types."""
    return type(function(np.empty((0, 0))))(*results)


@operation(np.linalg.cholesky)
def cholesky(a: ShardedTensor, *, upper: bool = False) -> Any:
    """Return the Cholesky factors."""
    return on_stack("cholesky", a, upper=upper)


@operation(np.linalg.inv)
def inv(a: ShardedTensor) -> Any:
    """Return the inverses."""
    return on_stack("inv", a)


@operation(np.linalg.det)
def det(a: ShardedTensor) -> TensorOrScalar:
    """Return the determinants."""
    return scalar_if_0d(on_stack("det", a))


@operation(np.linalg.slogdet)
def slogdet(a: ShardedTensor) -> Any:
    """Return the signs and the logarithms of the determinants."""
    return named_like(np.linalg.slogdet, map(scalar_if_0d, on_stack("slogdet", a)))


@operation(np.linalg.eigh)
def eigh(a: ShardedTensor, UPLO: str = "L") -> Any:
    """Return the eigenvalues and eigenvectors of Hermitian matrices."""
    return named_like(np.linalg.eigh, on_stack("eigh", a, UPLO=UPLO))


@operation(np.linalg.eigvalsh)
def eigvalsh(a: ShardedTensor, UPLO: str = "L") -> Any:
    """Return the eigenvalues of Hermitian matrices."""
    return on_stack("eigvalsh", a, UPLO=UPLO)


def _eigen(call: str, a: ShardedTensor) -> Any:
    """Call `eig` or `eigvals`, whose results are real only if all eigenvalues of the whole stack are."""

    def compute(part: Any) -> Any:
        found = getattr(blocks.namespace(a.device).linalg, call)(part)
        return tuple(x.astype(np.result_type(x, np.complex64)) for x in (found if call == "eig" else [found]))

    results = on_stack(call, a, compute)
    may_be_real = np.linalg.eigvals(np.ones((1, 1), a.dtype)).dtype.kind != "c"
    return [unwatched(t.real) for t in results] if may_be_real and not results[0].imag.any() else results


@operation(np.linalg.eig)
def eig(a: ShardedTensor) -> Any:
    """Return the eigenvalues and eigenvectors."""
    return named_like(np.linalg.eig, _eigen("eig", a))


@operation(np.linalg.eigvals)
def eigvals(a: ShardedTensor) -> Any:
    """Return the eigenvalues."""
    return _eigen("eigvals", a)[0]


@operation(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    """Solve square systems. Many right-hand sides stay cut."""
    a, b = (resolved(t) for t in as_tensors("solve", a, b))
    n, is_vector = matrix_shape(a)[0], b.ndim == 1
    if a.shape[-1] != n:
        raise np.linalg.LinAlgError(f"This needs square matrices, not shape {a.shape}.")
    if b.shape[-2:][:1] != (n,):
        raise ArgumentError(f"solve needs right-hand sides of {n} rows, not shape {b.shape}.")
    check_limit("solve", a, (n, n))
    b = with_dims(b, (0, None)) if is_vector else b
    stack, lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a if a.size > b.size else b
    shape, rows = stack + b.shape[-2:], len(stack)
    free = [dim for dim, extent in enumerate(a.shape[:-2], rows + 2 - a.ndim) if extent != 1]
    if not free or a.size * lead.layout.mesh.size <= math.prod(shape):  # Every rank can hold all of `a`.
        free = [*range(rows), rows + 1]
    layout = without_replicas(b if b.layout.mesh == lead.layout.mesh else lead, shape, free)
    square = propagate_layout(layout, shape, (*range(rows), None, None), (*stack, n, n))
    matrices = align_operand(a, square, (*stack, n, n), a.group, a.device)
    compute = NumpyErrors("solve").wrap(lambda part: blocks.namespace(a.device).linalg.solve(matrices, part))
    x = shared_out(apply_whole("solve", compute, (rows,), stretched(b, shape, layout)), lead.layout.mesh)
    return unwatched(with_extents(x, shape[:-1])) if is_vector else x


@operation(np.linalg.tensorinv)
def tensorinv(a: ShardedTensor, ind: int = 2) -> Any:
    """Return the inverse with respect to `tensordot` over `ind` dimensions."""
    if ind <= 0:
        raise ArgumentError(f"tensorinv needs ind above 0, not {ind}.")
    return unwatched(inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind]))


@operation(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    """Solve `tensordot(a, x, x.ndim) == b`."""
    a, b = as_tensors("tensorsolve", a, b)
    if axes is not None:
        last = as_dimensions(axes, a.ndim)
        a = a.transpose([*(dim for dim in range(a.ndim) if dim not in last), *last])
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != (n := math.prod(shape)) ** 2:
        raise np.linalg.LinAlgError(f"Shape {a.shape} is not square when split after {b.ndim} dimensions.")
    return unwatched(solve(a.reshape(n, n), b.ravel()).reshape(shape))
