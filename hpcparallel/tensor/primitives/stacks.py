"""Runs NumPy's linear algebra on whole matrices, which the ranks share.

Only one rank computes each result, so its replicas are identical whatever the ranks' BLAS and threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...comm import check_collective
from ...device import blocks
from ...errors import UnsupportedError
from ...layout import Layout, Mesh, Shape
from ...layout.mesh import line_of
from ...layout.propagation import even_blocks
from ..sharded import ShardedTensor, in_layout
from .lanes import apply_whole, whole_along
from .operands import NumpyErrors, align_operand

GATHER_BYTES = 128 << 20
"""A factorisation may make a matrix of up to this size whole on a rank."""


def float_dtype(*tensors: Any) -> Any:
    """Return the dtype of a factorisation's results. This raises for those that NumPy refuses."""
    return np.result_type(*(np.linalg.inv(np.empty((0, 0), t.dtype)) for t in tensors))


def matrix_shape(t: ShardedTensor) -> Shape:
    if t.ndim < 2:
        raise np.linalg.LinAlgError(f"This needs a matrix or a stack of them, not shape {t.shape}.")
    return t.shape[-2:]


def is_within_limit(t: ShardedTensor, shape: Shape) -> bool:
    return bool(math.prod(shape) * float_dtype(t).itemsize <= GATHER_BYTES)


def check_limit(call: str, t: ShardedTensor, shape: Shape, remedy: str = "") -> None:
    """Raise unless a rank may hold a matrix of `shape` that is computed from `t`."""
    if not is_within_limit(t, shape):
        raise UnsupportedError(
            f"{call} of shape {t.shape} needs a whole {shape[0]} x {shape[1]} matrix on one rank, "
            f"which is over the limit of {GATHER_BYTES >> 20} MiB.\n"
            + (remedy or "If it fits in memory, call NumPy on t.gather(). Otherwise use ScaLAPACK or SLATE.")
        )


def on_one_rank(mesh: Mesh) -> Layout:
    return Layout(line_of([min(mesh.ranks)]))


def without_replicas(like: ShardedTensor, shape: Shape, free: Sequence[int]) -> Layout:
    """Return a layout that cuts only the `free` dimensions, and is close to that of `like` if it can be."""
    mesh = like.layout.mesh
    if math.prod(shape[dim] for dim in free) == 1:
        return on_one_rank(mesh)
    even = even_blocks(mesh, shape, free)
    if like.shape != shape or like.layout.boxes is not None:
        return even
    near = whole_along(like.layout.resolved(), shape, tuple(set(range(len(shape))) - set(free)))
    placed = near.place(shape)
    return (
        near if placed.cell_count == mesh.size and placed.largest() <= even.place(shape).largest() else even
    )


def shared_out(t: ShardedTensor, mesh: Mesh) -> ShardedTensor:
    """Give all of `mesh` a result that one rank has. Collective."""
    return in_layout(t, Layout(mesh)) if t.layout == on_one_rank(mesh) else t


def stretched(t: ShardedTensor, shape: Shape, layout: Layout) -> ShardedTensor:
    """Return `t`, broadcast to `shape` in `layout`. Collective. It is a read-only view."""
    part = align_operand(t, layout, shape, t.group, t.device)
    return ShardedTensor(
        np.broadcast_to(part, layout.local_shape(shape, t.group.rank)), shape, layout, t.group
    )


def on_stack(
    call: str, t: ShardedTensor, fn: Callable[..., Any] | None = None, core: int = 2, **options: Any
) -> Any:
    """Apply `fn` to the last `core` dimensions, as NumPy's gufuncs do. Collective.

    By default it is the function of `linalg` named `call`. Return a tensor or a tuple of them. Without a
    stack, they are replicated.
    """
    with check_collective(t.group.context, call) as agreement:
        compute = functools.partial(fn or getattr(blocks.namespace(t.device).linalg, call), **options)
        if core == 2:
            check_limit(call, t, matrix_shape(t))
        agreement.update(options=repr(options))
    mesh, dims = t.layout.mesh, tuple(range(t.ndim - core, t.ndim))
    t = in_layout(t, without_replicas(t, t.shape, range(t.ndim - core)))
    found = apply_whole(call, NumpyErrors(call).wrap(compute), dims, t)
    return (
        tuple(shared_out(each, mesh) for each in found)
        if isinstance(found, tuple)
        else shared_out(found, mesh)
    )
