"""`ShardedTensor.map`, which runs a user's function on each shard."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..comm import check_collective, guard_collective
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError, UnsupportedError
from ..layout.planner.halo import Mode, Widths, sides_of
from ..layout.propagation import cut_dims
from .boundaries import Boundary, Halo, absent_cells, boundary_modes, halo_widths, without_cells
from .halo import add_ghost_cells, contiguous_where_padded, interior
from .lost_writes import note_write
from .primitives.callbacks import compute_shards
from .primitives.operands import common_group_and_device
from .primitives.replicated import shard_of
from .registry import operation
from .sharded import ShardedTensor, check_out, in_layout


@operation(method="map")
def map_blocks(
    tensor: ShardedTensor,
    fn: Callable[..., Any],
    *others: Any,
    halo: Halo = 0,
    boundary: Boundary = "reflect",
    cval: Any = 0,
    out: ShardedTensor | None = None,
) -> ShardedTensor:
    """Apply a function to each shard, padded with ghost cells, and trim the result.

    If `fn` raises on one rank, all ranks raise. A rank holds a padded copy of each input.

    Parameters
    ----------
    fn : callable
        It gets read-only blocks of this tensor and of the `others`, and returns one array, of the padded
        shape or the interior's. It may change the dtype. It is not called for an empty shard.
    *others : ShardedTensor, array or scalar
        More arguments for `fn`. Tensors and arrays are first aligned to this tensor.
    halo : int or sequence
        How many ghost cells each side gets: an int, or for each dimension an int or `(before, after)`.
    boundary : str or sequence
        The rule at the tensor's edges, named as in `scipy.ndimage`: one name, or for each dimension a name
        or `(before, after)`. "none" adds no ghost cells there, so the edge rule of `fn` applies.
    cval : scalar or sequence
        The value beyond a "constant" edge: one, or for each dimension one or `(before, after)`.
    out : ShardedTensor, optional
        A tensor to write the result into.

    Examples
    --------
    >>> t = hp.distribute(np.arange(4), hp.Layout(world.mesh("x"), "x"))
    >>> t.map(lambda block: block[:-2] + block[2:], halo=1, boundary="wrap").gather()
    array([4, 2, 4, 2])
    """
    context = tensor.group.context
    with check_collective(context, "map") as agreement:
        blocks.namespace(tensor.device)
        widths, modes = halo_widths(halo, tensor.ndim), boundary_modes(boundary, tensor.ndim)
        for other in others:
            _check_other(other, tensor)
        if out is not None:
            check_out(out, tensor, getattr(out, "layout", tensor.layout), getattr(out, "dtype", tensor.dtype))
        layouts = tuple(getattr(each, "layout", None) for each in (tensor, *others, out))
        agreement.update(shape=tensor.shape, dtype=tensor.dtype, layouts=layouts, halo=widths, boundary=modes)
    widths = _needed(widths, modes, tensor)
    layout = contiguous_where_padded(tensor.layout.resolved(), widths)
    with guard_collective(context, "map"):
        frame = in_layout(tensor, layout)
        region = layout.place(frame.shape).region_of(context.rank)
        absent = absent_cells(region, frame.shape, widths, modes)
        inputs = [_input(each, frame, widths, modes, cval, absent) for each in (frame, *others)]
    into = out.local if out is not None and out.layout == layout else None

    def compute() -> Block:
        returned, unshared = fn(*inputs), object()
        # An array that something else refers to, such as a buffer that `fn` reuses, must be copied.
        is_fresh = sys.getrefcount(returned) <= sys.getrefcount(unshared)
        block = _trimmed(returned, inputs[0].shape, frame, np.subtract(widths, absent).tolist())
        if into is not None:
            blocks.namespace(frame.device).copyto(into, block, casting="same_kind")
            return into
        is_fresh = is_fresh and block.base is None and blocks.is_writable(block)
        return block if is_fresh else blocks.copy_to(block, frame.device)

    result = compute_shards("map", frame, compute, tensor.dtype)
    if out is None:
        return in_layout(result, tensor.layout.resolved())
    if into is None:
        with guard_collective(context, "map"):
            result.astype(out.dtype, casting="same_kind", copy=False).redistribute(out.layout, out=out)
    note_write(out)
    return out


def _check_other(other: Any, tensor: ShardedTensor) -> None:
    if isinstance(other, ShardedTensor):
        common_group_and_device("a map", [tensor, other])
    elif getattr(other, "ndim", 0):
        as_plain_block(other)
    else:
        return
    if other.shape != tensor.shape:
        raise ArgumentError(
            f"map aligns tensors of one shape, but it got {tensor.shape} and {other.shape}.\n"
            "To give the function a small array whole, such as a kernel, close over it."
        )


def _needed(widths: Widths, modes: tuple[Mode, ...], t: ShardedTensor) -> Widths:
    """Return the widths without the ghost cells that lie beyond a "none" edge on every rank."""
    cut = cut_dims(t.layout, t.shape)
    reaches = (extent if dim in cut else 0 for dim, extent in enumerate(t.shape))
    return tuple(
        (min(before, reach) if first == "none" else before, min(after, reach) if last == "none" else after)
        for (before, after), (first, last), reach in zip(widths, map(sides_of, modes), reaches, strict=True)
    )


def _input(
    value: Any, frame: ShardedTensor, widths: Widths, boundary: Boundary, cval: Any, absent: Widths
) -> Any:
    """Return what the user's function gets for one argument: a read-only padded block, or a scalar."""
    if not isinstance(value, ShardedTensor):
        if not getattr(value, "ndim", 0):
            return value
        shard = blocks.copy_to(shard_of(blocks.as_block(value), frame), frame.device)
        value = ShardedTensor(shard, frame.shape, frame.layout, frame.group)
    aligned = in_layout(value, frame.layout)
    block = (
        add_ghost_cells(aligned, widths, boundary, cval, is_kept=False).padded
        if any(map(any, widths))
        else aligned.local
    )
    block = blocks.view(block, without_cells(absent))
    if isinstance(block, np.ndarray):  # CuPy has no read-only arrays
        block.flags.writeable = False
    return block


def _trimmed(returned: Any, padded_shape: tuple[int, ...], frame: ShardedTensor, widths: Widths) -> Block:
    if not (blocks.is_block(returned) or np.isscalar(returned)):
        raise UnsupportedError(
            f"The function of a map must return one array, not a {type(returned).__name__}."
        )
    block = as_plain_block(returned)
    if blocks.device_of(block) != frame.device:
        block = blocks.copy_to(block, frame.device)
    if block.shape == frame.local.shape:
        return block
    if block.shape != padded_shape:
        raise ArgumentError(
            f"The function of a map got a block of shape {padded_shape}, and returned {block.shape}.\n"
            f"Return that shape, or the interior's, {frame.local.shape}."
        )
    return blocks.view(block, interior(widths, frame.local.shape))
