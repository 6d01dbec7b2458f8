"""Products of vectors, matrices and stacks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....comm import check_collective
from ....device import blocks
from ....device.blocks import Block
from ....dtypes import DType, accumulation_dtype
from ....errors import ArgumentError, UnsupportedError
from ....layout import Shape
from ....layout.propagation import propagate_layout
from ....layout.shapes import as_dimension
from ...lost_writes import unwatched
from ...primitives.contraction import contract, reshaped_evenly
from ...primitives.lanes import apply_whole
from ...primitives.matmul import multiply_in_panels
from ...primitives.operands import (
    NumpyErrors,
    Operand,
    TensorOrScalar,
    align_operand,
    as_array_operand,
    as_dimensions,
    as_tensors,
    common_group_and_device,
    first_tensor,
    scalar_if_0d,
    signatures_of,
)
from ...primitives.reduction import Reducer
from ...primitives.slices import with_dims, with_extents
from ...primitives.stacks import shared_out, stretched, without_replicas
from ...registry import call_numpy_function, operation
from ...sharded import ShardedTensor, check_out, resolved


@operation(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, out: Any = None) -> TensorOrScalar:
    """Multiply vectors, matrices or stacks of matrices, as the operator `@` does."""
    a, b = as_array_operand(x1), as_array_operand(x2)
    lead = next((each for each in (a, b) if isinstance(each, ShardedTensor)), None)
    if lead is None:
        raise UnsupportedError(
            "A product of two arrays can't be written into a ShardedTensor.\nUse t[...] = a @ b."
        )
    with check_collective(lead.group.context, "matmul") as agreement, NumpyErrors("matmul"):
        blocks.namespace(common_group_and_device("matmul", [a, b])[1])
        shape = _product_shape(a.shape, b.shape)
        dtype = _product_dtype(a, b)
        if out is not None:
            _check_target(out, lead, shape, dtype)
        agreement.update(operands=signatures_of([a, b, out]))
    if max(a.ndim, b.ndim) > 2:
        left, right = "ik"[-a.ndim :], "kj"[: b.ndim]
        result = _over_stacks("matmul", a, left, b, right, (left + right).replace("k", ""))
    else:
        product = multiply_in_panels(
            _as_matrix(a, (None, 0)), _as_matrix(b, (0, None)), lead, accumulation_dtype(dtype)
        )
        result = with_dims(product, (0,) * (a.ndim - 1) + (1,) * (b.ndim - 1)).astype(dtype, copy=False)
    if out is not None:
        out[...] = result
        return out
    return result if shape else result.gather()[()]


@operation(np.dot)
def dot(a: Any, b: Any) -> TensorOrScalar:
    """Sum products over the last dimension of `a` and the last but one of `b`, or multiply by a scalar."""
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(as_array_operand(a), as_array_operand(b))
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


@operation(method="dot")
def _dot_method(t: ShardedTensor, other: Any) -> TensorOrScalar:
    """Return `np.dot(t, other)`.

    Parameters
    ----------
    other : ShardedTensor, array or scalar
        The right operand.
    """
    return call_numpy_function(np.dot, (t, other), {})


def _product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or a[-1] != b[-2:][0]:
        raise ArgumentError(
            f"@ needs as many columns on its left as rows on its right, unlike shapes {a} and {b}."
        )
    return np.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[-2:][1:]


def _check_target(out: Any, lead: ShardedTensor, shape: Shape, dtype: DType) -> None:
    like = ShardedTensor(lead.local, shape, lead.layout, lead.group)
    fits = isinstance(out, ShardedTensor) and np.can_cast(dtype, out.dtype, "same_kind")
    check_out(out, like, getattr(out, "layout", lead.layout), out.dtype if fits else dtype)


def _as_matrix(value: Operand, origins: tuple[int | None, ...]) -> Operand:
    if isinstance(value, ShardedTensor):
        return resolved(value) if value.ndim == 2 else with_dims(resolved(value), origins)
    return value if value.ndim == 2 else value[tuple(None if dim is None else slice(None) for dim in origins)]


@operation(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    """Return the inner product of the flattened operands, with the first conjugated."""
    operands = [as_array_operand(each) for each in (a, b)]
    lead = first_tensor(operands)
    with check_collective(lead.group.context, "vdot") as agreement, NumpyErrors("vdot"):
        group, device = common_group_and_device("vdot", operands)
        if operands[0].size != operands[1].size:
            raise ArgumentError(
                f"vdot needs equal sizes, but got shapes {operands[0].shape} and {operands[1].shape}."
            )
        dtype = np.result_type(*(each.dtype for each in operands))
        agreement.update(operands=signatures_of(operands))
    job = Reducer("sum", lead, None)
    frame, working = job.tensor, accumulation_dtype(dtype)
    left, right = (
        job.block
        if each is lead
        else align_operand(_shaped_like(each, frame), frame.layout, frame.shape, group, device)
        for each in operands
    )

    def compute() -> Block:
        return job.xp.vdot(left.astype(working, copy=False), right.astype(working, copy=False))

    return job.result(job.over_ranks("sum", working, compute), dtype)


def _shaped_like(value: Operand, frame: ShardedTensor) -> Operand:
    if value.shape == frame.shape:
        return value
    if isinstance(value, ShardedTensor):
        return value.reshape(frame.shape, layout=frame.layout)
    return value.reshape(frame.shape)


def _product_dtype(a: Operand, b: Operand) -> DType:
    dtype: DType = np.matmul(np.empty(0, a.dtype), np.empty(0, b.dtype)).dtype
    return dtype


def _conjugated(x: Any) -> Operand:
    x = as_array_operand(x)
    return x.conj() if x.dtype.kind == "c" else x


def _over_stacks(call: str, x1: Any, left: str, x2: Any, right: str, core: str) -> Any:
    """Contract the label "k" of the last dimensions, and broadcast the others, as a gufunc does."""
    a, b = as_tensors(call, x1, x2)
    stacks = a.ndim - len(left), b.ndim - len(right)
    if min(stacks) < 0 or a.shape[stacks[0] + left.index("k")] != b.shape[stacks[1] + right.index("k")]:
        raise ArgumentError(
            f"{call} needs shapes that end in ({left}) and ({right}), not {a.shape} and {b.shape}."
        )
    labels = [*range(-stacks[0], 0), *left], [*range(-stacks[1], 0), *right]
    return contract(call, [a, b], labels, [*range(-max(stacks), 0), *core], _product_dtype(a, b))


@operation(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1, keepdims: bool = False) -> TensorOrScalar:
    """Return the inner products along a dimension, with the first operand conjugated."""
    a, b = as_tensors("vecdot", _conjugated(x1), x2)
    dims = [as_dimension(axis, t.ndim) for t in (a, b)]
    if a.shape[dims[0]] != b.shape[dims[1]]:
        raise ArgumentError(
            f"vecdot needs equal extents along axis {axis}, unlike shapes {a.shape} and {b.shape}."
        )
    labels = [
        [*range(1 - t.ndim, dim + 1 - t.ndim), "k", *range(dim + 1 - t.ndim, 0)]
        for t, dim in zip((a, b), dims, strict=True)
    ]
    result = contract("vecdot", [a, b], labels, range(1 - max(a.ndim, b.ndim), 0), _product_dtype(a, b))
    return unwatched(np.expand_dims(result, axis)) if keepdims else scalar_if_0d(result)


@operation(np.matvec)
def matvec(x1: Any, x2: Any) -> Any:
    """Multiply stacks of matrices and of vectors."""
    return _over_stacks("matvec", x1, "ik", x2, "k", "i")


@operation(np.vecmat)
def vecmat(x1: Any, x2: Any) -> Any:
    """Multiply stacks of conjugated vectors and of matrices."""
    return _over_stacks("vecmat", _conjugated(x1), "k", x2, "kj", "j")


@operation(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """Sum products over pairs of dimensions."""
    a, b = as_tensors("tensordot", a, b)
    pairs = axes if np.iterable(axes) else (list(range(-axes, 0)), list(range(axes)))
    left, right = (as_dimensions(dims, t.ndim) for dims, t in zip(pairs, (a, b), strict=True))
    if [a.shape[dim] for dim in left] != [b.shape[dim] for dim in right]:
        raise ArgumentError(f"Axes {left} of shape {a.shape} must match axes {right} of shape {b.shape}.")
    labels = [left[right.index(dim)] if dim in right else a.ndim + dim for dim in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *labels) if label not in left]
    return contract("tensordot", [a, b], [range(a.ndim), labels], kept, _product_dtype(a, b))


@operation(np.inner)
def inner(a: Any, b: Any) -> TensorOrScalar:
    """Sum products over the last dimensions."""
    return scalar_if_0d(tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0))


@operation(np.outer)
def outer(a: Any, b: Any) -> Any:
    """Return the products of all pairs of elements, as a matrix."""
    return np.multiply.outer(np.ravel(a), np.ravel(b))


@operation(np.linalg.outer)
def outer_of_vectors(x1: Any, x2: Any) -> Any:
    """Return the outer product of two vectors."""
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ArgumentError(f"linalg.outer takes two vectors, not shapes {np.shape(x1)} and {np.shape(x2)}.")
    return np.multiply.outer(x1, x2)


@operation(np.kron)
def kron(a: Any, b: Any) -> TensorOrScalar:
    """Return the Kronecker product."""
    a, b = as_tensors("kron", a, b)
    ndim = max(a.ndim, b.ndim)
    a, b = (with_extents(resolved(t), (1,) * (ndim - t.ndim) + t.shape) for t in (a, b))
    labels = range(2 * ndim)
    product = contract("kron", [a, b], [labels[::2], labels[1::2]], labels, _product_dtype(a, b))
    return scalar_if_0d(reshaped_evenly(product, tuple(map(operator.mul, a.shape, b.shape))))


@operation(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    """Return the cross products of vectors."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = (np.moveaxis(t, dim, -1) for t, dim in zip(as_tensors("cross", a, b), (axisa, axisb), strict=True))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ArgumentError(f"cross takes vectors of 2 or 3 elements, not {a.shape[-1]} and {b.shape[-1]}.")
    stack, lead = np.broadcast_shapes(a.shape[:-1], b.shape[:-1]), b if b.size > a.size else a
    shape, origins = (*stack, lead.shape[-1]), (*range(len(stack)), None)
    layout = without_replicas(lead, shape, range(len(stack)))
    a, b = (
        stretched(t, own := (*stack, t.shape[-1]), propagate_layout(layout, shape, origins, own))
        for t in (a, b)
    )
    result: Any = shared_out(apply_whole("cross", np.cross, (len(stack),), a, b), lead.layout.mesh)
    return unwatched(np.moveaxis(result, -1, axisc)) if result.ndim > len(stack) else result


@operation(np.linalg.cross)
def cross_in_3d(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    """Return the cross products of vectors of 3 elements."""
    if any(shape[as_dimension(axis, len(shape))] != 3 for shape in (np.shape(x1), np.shape(x2))):
        raise ArgumentError(
            f"linalg.cross needs extent 3 along axis {axis}, unlike {np.shape(x1)} and {np.shape(x2)}."
        )
    return cross(x1, x2, axis=axis)


@operation(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any]) -> TensorOrScalar:
    """Multiply a chain of matrices in the order that takes the fewest operations."""
    chain = [as_array_operand(each) for each in arrays]
    if len(chain) < 2:
        raise ArgumentError("multi_dot needs at least two operands.")
    if len(chain) == 2:
        return dot(*chain)
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("Only the first and the last operand may be vectors, and none a stack.")
    extents = [(1, *chain[0].shape)[-2], *map(len, chain[1:]), (*chain[-1].shape, 1)[1]]

    @functools.cache
    def best(i: int, j: int) -> tuple[int, int]:
        """Return the cost of the product of `chain[i:j]`, and where to split it."""
        splits = (
            (best(i, k)[0] + best(k, j)[0] + extents[i] * extents[k] * extents[j], k) for k in range(i + 1, j)
        )
        return min(splits, default=(0, i))

    return _chain_product(chain, 0, len(chain), best)


def _chain_product(chain: list[Operand], i: int, j: int, best: Callable[[int, int], tuple[int, int]]) -> Any:
    k = best(i, j)[1]
    return chain[i] if j == i + 1 else _chain_product(chain, i, k, best) @ _chain_product(chain, k, j, best)


@operation(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    """Raise square matrices to a whole power, by repeated squaring."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"This needs square matrices, not shape {a.shape}.")
    if not (n := operator.index(n)):
        return np.tril(np.triu(np.ones_like(resolved(a))))
    result = base = a if n > 0 else np.linalg.inv(a)
    for bit in bin(abs(n))[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return a.copy() if result is a else result
