"""A rank's part of an array that every rank has, taken by strides. Only that is converted or uploaded."""

import math
from collections.abc import Callable, Iterable, Iterator

from ..device import blocks
from ..device.blocks import Block
from ..device.memory import coalesce_views
from ..layout.planner.index_maps import IdentityMap
from ..layout.planner.transfer import Transfer, View, transfer_of
from ..layout.runs import Region, interval, size_of, slice_of
from ..layout.shapes import c_strides


def picked(whole: Block, region: Region) -> Block:
    """The elements in `region`, as a view if slices can select them."""
    slices = tuple(part for runs in region if (part := slice_of(runs)))
    if len(slices) == len(region):
        return blocks.view(whole, slices)
    part = blocks.empty(tuple(map(size_of, region)), whole.dtype, blocks.device_of(whole))
    everything = tuple(interval(0, extent) for extent in whole.shape)
    copier(part, whole, transfer_of(0, IdentityMap().match(everything, region)))()
    return part


def copier(target: Block, whole: Block, transfer: Transfer) -> Callable[[], None]:
    """Do all of a local transfer that can fail, and return the rest, which writes `target`."""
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
