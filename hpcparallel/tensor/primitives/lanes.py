"""Runs a function on lanes, which are the lines or slabs of a tensor along some whole dimensions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import dtypes
from ...comm import broadcast_json, check_collective, propagate_errors
from ...comm.messaging.wire import as_plain_block
from ...device import blocks
from ...device.blocks import Block
from ...errors import ArgumentError, MismatchError
from ...layout import Layout, Shape
from ...layout.propagation import Origins, also_cut_by, axes_of, cut_dims, even_blocks, propagate_layout
from ..sharded import ShardedTensor, in_layout
from .callbacks import holder_of_first_element, without_collectives
from .operands import NumpyErrors, is_small, namespace_for, signatures_of
from .replicated import on_device

# Lanes are made whole only if the largest shard then stays within this many fair shares.
_MOST_IMBALANCE = 1.5


@functools.lru_cache(maxsize=256)
def whole_along(layout: Layout, shape: Shape, dims: tuple[int, ...]) -> Layout:
    """Return the layout in which the mesh axes that cut `dims` cut the other dimensions instead."""
    others = [dim for dim in range(len(shape)) if dim not in dims]
    if layout.boxes is not None:
        return even_blocks(layout.mesh, shape, others) if cut_dims(layout, shape) & set(dims) else layout
    cuts = [layout.cut(dim) if dim in others else None for dim in range(len(shape))]

    def length_of_pieces(dim: int) -> float:
        return shape[dim] / layout.mesh.size_along(axes_of(cuts[dim]))

    for axis in axes_of(*map(layout.cut, dims)) if others else ():
        host = max(others, key=length_of_pieces)
        cuts[host] = also_cut_by(cuts[host], [axis])
    return Layout(layout.mesh, *cuts)


def has_room(t: ShardedTensor, dims: tuple[int, ...]) -> bool:
    """Return whether `dims` can be made whole without a few ranks getting most of the tensor."""
    if is_small(t) or not cut_dims(t.layout, t.shape) & set(dims):
        return True
    largest = whole_along(t.layout, t.shape, dims).place(t.shape).largest()
    return largest <= _MOST_IMBALANCE * t.size / t.layout.place(t.shape).cell_count


def apply_whole(
    call: str, fn: Callable[..., Any], dims: tuple[int, ...], t: ShardedTensor, *others: ShardedTensor
) -> Any:
    """Make `dims` whole, and return the tensor, or tuple of tensors, that `fn` makes of the shards.

    Collective. The `others` match `t` in the dimensions that are not in `dims`, and are cut alike.
    """
    context, kept = t.group.context, [dim for dim in range(t.ndim) if dim not in dims]
    with check_collective(context, call) as agreement:
        blocks.namespace(t.device)
        agreement.update(operands=signatures_of([t, *others]), axes=dims)
    t = in_layout(t, whole_along(t.layout, t.shape, dims))
    inputs = [t.local, *(in_layout(each, _cut_like(t, kept, each.shape)).local for each in others)]
    has_lanes = all(t.shape[dim] for dim in kept)
    is_working = t.is_member and (not has_lanes or all(t.local.shape[dim] for dim in kept))
    results, own = [], None
    with propagate_errors(context, call), without_collectives(context, call):
        if is_working:
            returned = fn(*inputs)
            is_tuple = isinstance(returned, tuple)
            results = [_unshared(each, inputs, t.device) for each in (returned if is_tuple else [returned])]
            own = [is_tuple, [[dtypes.to_json(b.dtype), _whole_shape(call, b, t, dims)] for b in results]]
            blocks.synchronize(t.device)
    lanes = tuple(t.shape[dim] for dim in kept)
    frame = propagate_layout(t.layout, t.shape, tuple(kept), lanes)
    teller = holder_of_first_element(frame, lanes) if has_lanes else t.layout.mesh.ranks[0]
    is_tuple, described = told = broadcast_json(context, own, teller)
    with check_collective(context, call):
        if is_working and own != told:
            raise MismatchError(
                f"The function of {call} gave the dtypes and shapes {own and own[1]} on rank {context.rank}, "
                f"but {described} on rank {teller}.\nReturn the same ones for every part of the tensor."
            )
        tensors = []
        for at, (dtype, extents) in enumerate(described):
            shape = tuple(extents)
            layout = propagate_layout(t.layout, t.shape, _origins(t.ndim, dims, len(shape)) or (), shape)
            held = layout.local_shape(shape, context.rank)
            block = results[at] if is_working else blocks.empty(held, dtypes.from_json(dtype), t.device)
            tensors.append(ShardedTensor(block, shape, layout, t.group))
    return tuple(tensors) if is_tuple else tensors[0]


def along_lanes(
    call: str,
    t: Any,
    dim: int,
    local: Callable[[Block, int], Block],
    distributed: Callable[[ShardedTensor], ShardedTensor],
) -> Any:
    """Replace each lane along `dim` with a new one. Collective.

    If the ranks can share the lanes, `local` gets a shard and the axis. A few long lanes stay cut, and
    `distributed` gets them one by one.
    """
    result: Any
    namespace_for(call, t.device, t)
    if has_room(t, (dim,)):
        result = apply_whole(call, NumpyErrors(call).wrap(lambda block: local(block, dim)), (dim,), t)
    elif t.ndim == 1:
        result = distributed(t)
    elif t.ndim == 2 and dim == 1:
        columns = in_layout(t, even_blocks(t.layout.mesh, t.shape, [1]))
        result = np.stack([distributed(columns[lane]) for lane in range(len(t))])
    else:
        moved: Any = np.moveaxis(t, dim, -1)
        shape = (t.size // t.shape[dim], t.shape[dim])
        matrix = moved.reshape(shape, layout=even_blocks(t.layout.mesh, shape, [0, 1]))
        lanes = along_lanes(call, matrix, 1, local, distributed)
        result = np.moveaxis(lanes.reshape(*moved.shape[:-1], lanes.shape[1]), -1, dim)
    return result


def _cut_like(t: ShardedTensor, kept: Sequence[int], shape: Shape) -> Layout:
    origins = tuple(dim if dim in kept else None for dim in range(len(shape)))
    return propagate_layout(t.layout, t.shape, origins, shape)


def _unshared(returned: Any, inputs: list[Block], device: str) -> Block:
    block = on_device(as_plain_block(returned), device)
    is_shared = not blocks.is_writable(block) or any(blocks.may_overlap(block, each) for each in inputs)
    return blocks.copy_to(block, device) if is_shared else block


def _origins(ndim: int, dims: tuple[int, ...], new_ndim: int) -> Origins | None:
    """Return where the dimensions of a function's result come from, or None if that is ambiguous."""
    kept = tuple(dim for dim in range(ndim) if dim not in dims)
    if new_ndim == ndim:
        return tuple(dim if dim in kept else None for dim in range(ndim))
    first = min(dims, default=ndim)
    if new_ndim == len(kept) or (new_ndim > len(kept) and max(dims, default=0) < first + len(dims)):
        return (*kept[:first], *[None] * (new_ndim - len(kept)), *kept[first:])
    return None


def _whole_shape(call: str, block: Block, t: ShardedTensor, dims: tuple[int, ...]) -> list[int]:
    origins = _origins(t.ndim, dims, block.ndim)
    pairs = list(zip(origins or (), block.shape, strict=False))
    if origins is None or any(dim is not None and extent != t.local.shape[dim] for dim, extent in pairs):
        raise ArgumentError(
            f"The function of {call} got a block of shape {t.local.shape}, and returned {block.shape}.\n"
            f"It may resize the dimensions {dims}, or drop them all, but must leave the others as they are."
        )
    return [extent if dim is None else t.shape[dim] for dim, extent in pairs]
