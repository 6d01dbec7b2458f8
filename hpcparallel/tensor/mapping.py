"""Running a user's function on each shard."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..comm import broadcast_json, check_collective, guard_collective, propagate_errors
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError, MismatchError, UnsupportedError
from ..layout.planner.halo import Widths
from ..layout.runs import interval
from .halos import Boundary, Halo, boundary_modes, contiguous_where_padded, halo_widths, interior, with_halo
from .lost_writes import note_write
from .operands import home_of, shard_of
from .sharded import ShardedTensor, check_out, in_layout


def map_blocks(
    tensor: ShardedTensor,
    fn: Callable[..., Any],
    others: Sequence[Any],
    halo: Halo,
    boundary: Boundary,
    cval: Any,
    out: ShardedTensor | None,
) -> ShardedTensor:
    context = tensor.group.context
    with check_collective(context, "map") as agreement:
        blocks.namespace(tensor.device)
        widths = halo_widths(halo, tensor.ndim)
        boundary_modes(boundary, tensor.ndim)
        for other in others:
            _check_other(other, tensor)
        if out is not None:
            check_out(out, tensor, getattr(out, "layout", tensor.layout), getattr(out, "dtype", tensor.dtype))
        layouts = tuple(getattr(each, "layout", None) for each in (tensor, *others, out))
        agreement.update(shape=tensor.shape, dtype=tensor.dtype, layouts=layouts, halo=widths)
    layout = contiguous_where_padded(tensor.layout.resolved(), widths)
    with guard_collective(context, "map"):
        frame = in_layout(tensor, layout)
        inputs = [_input(each, frame, widths, boundary, cval) for each in (frame, *others)]
    into = out.local if out is not None and out.layout == layout else None

    def compute() -> Block:
        returned, unshared = fn(*inputs), object()
        # An array that something else refers to, such as a buffer that `fn` reuses, must be copied.
        is_fresh = sys.getrefcount(returned) <= sys.getrefcount(unshared)
        block = _trimmed(returned, inputs[0].shape, frame, widths)
        if into is not None:
            blocks.namespace(frame.device).copyto(into, block, casting="same_kind")
            return into
        is_fresh = is_fresh and block.base is None and blocks.is_writable(block)
        return block if is_fresh else blocks.copy_to(block, frame.device)

    result = from_callback("map", frame, compute, tensor.dtype)
    if out is None:
        return in_layout(result, tensor.layout.resolved())
    if into is None:
        with guard_collective(context, "map"):
            result.astype(out.dtype, casting="same_kind", copy=False).redistribute(out.layout, out=out)
    note_write(out)
    return out


def from_callback(
    call: str, frame: ShardedTensor, compute: Callable[[], Block], otherwise: dtypes.DType
) -> ShardedTensor:
    """Collective. A tensor laid out as `frame`, with shards from `compute`, which empty ones skip.

    If the whole tensor is empty, nothing tells its dtype, which is then `otherwise`.
    """
    context = frame.group.context
    with propagate_errors(context, call):
        block = as_plain_block(compute()) if frame.local.size else None
        if block is not None:
            blocks.memory_of(block).synchronize()
    dtype = otherwise
    if frame.size:
        teller = _holder_of_first_element(frame)
        dtype = dtypes.from_json(
            broadcast_json(context, block is not None and dtypes.to_json(block.dtype), teller)
        )
    with check_collective(context, call):
        if block is None:
            block = blocks.empty(frame.local.shape, dtype, frame.device)
        elif block.dtype != dtype:
            raise MismatchError(
                f"The function returned {block.dtype} on rank {context.rank}, but {dtype} on rank {teller}.\n"
                "Return one dtype on all ranks."
            )
    return ShardedTensor(block, frame.shape, frame.layout, frame.group)


def _holder_of_first_element(tensor: ShardedTensor) -> int:
    placement = tensor.layout.place(tensor.shape)
    cells = placement.cells_touching((interval(0, 1),) * tensor.ndim)
    return placement.holder(next(cell for cell in cells if all(placement.region(cell))), 0)


def _check_other(other: Any, tensor: ShardedTensor) -> None:
    if isinstance(other, ShardedTensor):
        home_of("a map", [tensor, other])
    elif getattr(other, "ndim", 0):
        as_plain_block(other)
    else:
        return
    if other.shape != tensor.shape:
        raise ArgumentError(
            f"map aligns tensors of one shape, but it got {tensor.shape} and {other.shape}.\n"
            "To give the function a small array whole, such as a kernel, close over it."
        )


def _input(value: Any, frame: ShardedTensor, widths: Widths, boundary: Boundary, cval: Any) -> Any:
    if not isinstance(value, ShardedTensor):
        if not getattr(value, "ndim", 0):
            return value
        shard = blocks.copy_to(shard_of(blocks.as_block(value), frame), frame.device)
        value = ShardedTensor(shard, frame.shape, frame.layout, frame.group)
    aligned = in_layout(value, frame.layout)
    block = (
        with_halo(aligned, widths, boundary, cval, is_kept=False).padded
        if any(map(any, widths))
        else aligned.local
    ).view()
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
