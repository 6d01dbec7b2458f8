"""Takes a rank's part of an array that every rank has whole. Only that part is converted or uploaded."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...device import blocks
from ...device.blocks import Block
from ...device.memory import coalesce_views
from ...layout import Layout, Mesh, Shape
from ...layout.mesh import same_members
from ...layout.planner.index_maps import IdentityMap
from ...layout.planner.transfer import Transfer, View, transfer_of
from ...layout.propagation import Origins, broadcast_origins, cut_dims
from ...layout.runs import Region, interval, size_of, slice_of
from ...layout.shapes import c_strides
from ..sharded import ShardedTensor


def take_region(whole: Block, region: Region) -> Block:
    """Return the elements in `region`, as a view if slices can select them."""
    slices = tuple(part for runs in region if (part := slice_of(runs)))
    if len(slices) == len(region):
        return blocks.view(whole, slices)
    part = blocks.empty(tuple(map(size_of, region)), whole.dtype, blocks.device_of(whole))
    everything = tuple(interval(0, extent) for extent in whole.shape)
    prepare_copy(part, whole, transfer_of(0, IdentityMap().match(everything, region)))()
    return part


def prepare_copy(target: Block, whole: Block, transfer: Transfer) -> Callable[[], None]:
    """Do the steps of a local transfer that can fail. Return a function that then writes `target`."""
    if not transfer.size:
        return lambda: None
    source, device = whole, blocks.device_of(target)
    is_ready = (whole.dtype, blocks.device_of(whole)) == (target.dtype, device)
    is_ready = is_ready and not blocks.may_overlap(whole, target)
    if is_packed := not is_ready and transfer.size < whole.size:
        source = blocks.empty((transfer.size,), whole.dtype, blocks.device_of(whole))
        _copy(source, _end_to_end(transfer, source), whole, transfer.source_views(whole.strides))
    if source.dtype != target.dtype:
        source = source.astype(target.dtype)
    if blocks.device_of(source) != device or (source is whole and not is_ready):
        source = blocks.copy_to(source, device)
    views = _end_to_end(transfer, source) if is_packed else transfer.source_views(source.strides)
    return lambda: _copy(target, transfer.target_views(target.strides), source, views)


def _end_to_end(transfer: Transfer, packed: Block) -> Iterator[View]:
    offset, itemsize = 0, packed.dtype.itemsize
    for view in transfer.source_views([0] * len(transfer.products[0])):
        yield View(offset, view.shape, c_strides(view.shape, itemsize))
        offset += math.prod(view.shape) * itemsize


def _copy(target: Block, parts: Iterable[View], source: Block, views: Iterable[View]) -> None:
    into, origin = blocks.memory_of(target), blocks.memory_of(source)
    origin.synchronize()
    into.synchronize()
    for pair in zip(views, parts, strict=True):
        into.copy_from(origin, [coalesce_views(target.dtype.itemsize, *pair)])
    into.synchronize()


def is_replicated(value: Any, mesh: Mesh) -> bool:
    """Return whether every rank of `mesh` has all of `value`."""
    if not isinstance(value, ShardedTensor):
        return True
    layout = value.layout
    covers = layout.mesh.size == value.group.size or same_members(layout.mesh, mesh)
    return covers and not layout.partial and not cut_dims(layout, value.shape)


def own_part(whole: Any, layout: Layout, shape: Shape, origins: Origins, rank: int, device: str) -> Block:
    """Return the part of a replicated operand that matches the shard of `rank`.

    `origins` says which dimension of `shape` each dimension of the operand lines up with.
    """
    region = layout.place(shape).region_of(rank)
    if region is None:
        return blocks.empty((0,) * max(1, whole.ndim), whole.dtype, device)
    block = whole.local if isinstance(whole, ShardedTensor) else whole
    if not blocks.device_of(block).startswith("cuda"):  # The operand's GPU must not become the current one.
        blocks.namespace(blocks.device_of(block))
    held = (
        interval(0, n) if dim is None else region[dim] for dim, n in zip(origins, block.shape, strict=True)
    )
    return on_device(take_region(block, tuple(held)), device)


def shard_of(whole: Block, like: ShardedTensor) -> Block:
    """Return this rank's part of an array that broadcasts to the shape of `like`, on the array's device."""
    origins = broadcast_origins(whole.shape, like.shape)
    return own_part(whole, like.layout, like.shape, origins, like.group.rank, blocks.device_of(whole))


def on_device(block: Block, device: str) -> Block:
    return block if blocks.device_of(block) == device else blocks.copy_to(block, device)
