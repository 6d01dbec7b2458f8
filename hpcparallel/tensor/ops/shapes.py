"""Reshaping and broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...comm import check_collective
from ...device import blocks
from ...dtypes import movable
from ...errors import ArgumentError, UnsupportedError
from ...layout import Shape
from ...layout.propagation import broadcast_layout, cut_dims, even_blocks
from ...layout.shapes import as_shape
from ..lost_writes import unwatched, watch_copy
from ..primitives.operands import Axis, align_operand, as_tensors, signatures_of, whole_value
from ..primitives.slices import lined_up, with_extents
from ..registry import When, call_numpy_function, operation
from ..sharded import USE_APPLY_OR_GATHER, ShardedTensor, resolved


@operation(np.reshape)
def reshape(a: ShardedTensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> ShardedTensor:
    """Call `t.reshape(shape)`."""
    if copy is False:
        raise ArgumentError("A reshape of a ShardedTensor is always a copy, so it can't take copy=False.")
    return a.reshape(whole_value(shape), order=order)


@operation(np.ravel, method="ravel")
def ravel(a: ShardedTensor, order: str = "C") -> ShardedTensor:
    """Return the elements as a vector."""
    return a.reshape(-1, order="C" if order == "K" else order)


@operation(method="flatten")
def flatten(t: ShardedTensor, order: str = "C") -> Any:
    """Return the elements as a vector.

    Parameters
    ----------
    order : str
        "C" for row-major order, or "F" for column-major.
    """
    return unwatched(call_numpy_function(np.ravel, (t, order), {}))


def _like_numpy(function: Callable[..., Any], t: Any, *arguments: Any) -> Any:
    """Apply a function that only adds or drops dimensions of extent 1."""
    if not isinstance(t, ShardedTensor):
        return function(t, *arguments)
    shape = function(np.broadcast_to(False, t.shape), *arguments).shape
    return watch_copy(with_extents(resolved(t), shape).copy(), t, "a reshape of")


@operation(np.squeeze, method="squeeze")
def squeeze(a: ShardedTensor, axis: Axis = None) -> Any:
    """Drop dimensions of extent 1."""
    return _like_numpy(np.squeeze, a, axis)


@operation(np.expand_dims, collective=When.IF_MOVING)
def expand_dims(a: ShardedTensor, axis: Axis) -> Any:
    """Add dimensions of extent 1."""
    return _like_numpy(np.expand_dims, a, axis)


def _at_least(ndim: int, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    # As in NumPy, a tensor that has enough dimensions is returned itself.
    results = tuple(
        t if isinstance(t, ShardedTensor) and t.ndim >= ndim else _like_numpy(function, t) for t in values
    )
    return results[0] if len(results) == 1 else results


@operation(np.atleast_1d, collective=When.IF_MOVING)
def atleast_1d(*arys: Any) -> Any:
    """Give each operand at least one dimension."""
    return _at_least(1, np.atleast_1d, arys)


@operation(np.atleast_2d, collective=When.IF_MOVING)
def atleast_2d(*arys: Any) -> Any:
    """Give each operand at least two dimensions."""
    return _at_least(2, np.atleast_2d, arys)


@operation(np.atleast_3d, collective=When.IF_MOVING)
def atleast_3d(*arys: Any) -> Any:
    """Give each operand at least three dimensions."""
    return _at_least(3, np.atleast_3d, arys)


@operation(np.broadcast_to)
def broadcast_to(array: ShardedTensor, shape: Any) -> ShardedTensor:
    """Return a read-only tensor that repeats the values, and takes no memory for the repeats."""
    return broadcast_together([array], as_shape(whole_value(shape)))[0]


@operation(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[ShardedTensor, ...]:
    """Return read-only tensors of one shape and layout."""
    tensors = as_tensors("broadcast_arrays", *args)
    return tuple(broadcast_together(tensors, np.broadcast_shapes(*(t.shape for t in tensors))))


def broadcast_together(tensors: list[ShardedTensor], shape: Shape) -> list[ShardedTensor]:
    """Return read-only tensors of `shape` in one layout. It is cut if any of them grows."""
    group, device = tensors[0].group, tensors[0].device
    with check_collective(group.context, "broadcasting") as agreement:
        blocks.namespace(device)
        for t in tensors:
            np.broadcast_to(np.broadcast_to(False, t.shape), shape)  # This raises unless the shapes fit.
        agreement.update(operands=signatures_of(tensors), shape=shape)
    cut = [t for t in tensors if t.layout.cuts or t.layout.boxes] or tensors
    # The cut of the leading dimension wins, so that the result matches new tensors.
    cut = sorted(cut, key=lambda t: (t.ndim, t.shape[:1]) != (len(shape), shape[:1]))
    layout = broadcast_layout(tuple((t.layout, t.shape) for t in cut), shape)
    if not (layout.cuts or cut_dims(layout, shape)) and any(t.shape != shape for t in tensors):
        layout = even_blocks(layout.mesh, shape, range(len(shape)))
    parts = [blocks.copy_to(align_operand(t, layout, shape, group, device), device) for t in tensors]
    held = layout.local_shape(shape, group.rank)
    return [ShardedTensor(np.broadcast_to(part, held), shape, layout, group) for part in parts]


@operation(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    """Return coordinate grids in one layout."""
    vectors = [ravel(each) for each in as_tensors("meshgrid", *xi)]
    shapes = [
        each.shape
        for each in np.meshgrid(
            *(np.broadcast_to(False, t.shape) for t in vectors), sparse=True, copy=False, indexing=indexing
        )
    ]
    grids = list(map(with_extents, vectors, shapes))
    if not sparse:
        grids = broadcast_together(grids, np.broadcast_shapes(*shapes))
    return tuple(grid.copy() if copy else unwatched(grid) for grid in grids)


@operation(method="view", collective=When.IF_PENDING)
def view(t: ShardedTensor, dtype: Any = None) -> ShardedTensor:
    """Return a copy of the bytes, as values of another dtype.

    Parameters
    ----------
    dtype : dtype, optional
        A dtype of the same size.
    """
    dtype = t.dtype if dtype is None else movable(dtype)
    if dtype.itemsize != t.itemsize:
        raise UnsupportedError(
            f"A view of {t.dtype} as {dtype} would change the shape.\n{USE_APPLY_OR_GATHER}"
        )
    copy = resolved(t).copy()
    return watch_copy(ShardedTensor(copy.local.view(dtype), t.shape, copy.layout, t.group), t, "a view of")


@operation(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    """Return index vectors that broadcast against each other."""
    vectors = [each if isinstance(each, ShardedTensor) else np.ix_(each)[0] for each in args]
    if any(each.ndim != 1 for each in vectors):
        raise ArgumentError(f"ix_ takes vectors, not shapes {[each.shape for each in vectors]}.")
    vectors = [np.flatnonzero(each) if each.dtype == bool else each.copy() for each in vectors]
    return tuple(lined_up(each, dim, len(args)) for dim, each in enumerate(vectors))
