"""A tensor's replicas, which the rest of hpcparallel trusts to be equal and a test must not."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from ..comm import allgather_ints, propagate_errors
from ..dtypes import Array
from ..layout import Layout, Mesh
from ..layout.propagation import axes_of
from ..tensor import ShardedTensor, from_local

_CHUNK = 1 << 13


def chunks(*arrays: Array) -> Iterator[Any]:
    """Yield a few thousand elements of each array at a time, broadcast together and in row-major order."""
    return np.nditer(arrays, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK)


def versions(tensor: ShardedTensor) -> list[ShardedTensor]:
    """Return a tensor on the CPU for each different copy of a shard, or `tensor` if its replicas agree.

    Collective. The results share the memory of `tensor`, and together they show the values of every replica.
    """
    copies = _holders(tensor, tensor.layout.partial)
    if len(copies) == tensor.layout.mesh.size:
        return [tensor]
    with propagate_errors(tensor.group.context, "assert_allclose"):
        digest = xxhash.xxh3_64()
        for chunk in chunks(np.asarray(tensor.local)):
            digest.update(chunk.tobytes())
    digests = allgather_ints(tensor.group.context, digest.intdigest() >> 1)[:, 0]
    distinct = [list({digests[rank]: rank for rank in reversed(ranks)}.values()) for ranks in copies]
    count = max(map(len, distinct))
    if count == 1:
        return [tensor]
    return [
        _held_by(tensor, [sorted(ranks)[min(number, len(ranks) - 1)] for ranks in distinct])
        for number in range(count)
    ]


def without_replicas(tensor: ShardedTensor) -> Layout:
    """Return a layout with the same shards, in which one rank holds each and no sum is pending."""
    return _on_holders(tensor.layout, (), [ranks[0] for ranks in _holders(tensor, ())])


def _held_by(tensor: ShardedTensor, ranks: Sequence[int]) -> ShardedTensor:
    layout = _on_holders(tensor.layout, tensor.layout.partial, ranks)
    block = tensor.local if tensor.group.rank in ranks else None
    return from_local(block, layout, shape=tensor.shape, group=tensor.group)


def _axes_in_use(layout: Layout, partial: tuple[str, ...]) -> dict[str, int]:
    used = {*partial, *axes_of(*layout.cuts)}
    return {name: size for name, size in layout.mesh.axes.items() if name in used}


def _holders(tensor: ShardedTensor, partial: tuple[str, ...]) -> list[list[int]]:
    """Return the ranks that hold each shard, or each addend over the axes `partial`, in the mesh's order."""
    layout, mesh = tensor.layout, tensor.layout.mesh
    placement = layout.place(tensor.shape)
    used = [mesh.names.index(name) for name in _axes_in_use(layout, partial)]
    holders: dict[Any, list[int]] = {}
    for rank in mesh.ranks:
        coords = mesh.coords(rank) or ()
        shard = placement.region_of(rank) if layout.boxes else tuple(coords[axis] for axis in used)
        holders.setdefault(shard, []).append(rank)
    return list(holders.values())


def _on_holders(layout: Layout, partial: tuple[str, ...], ranks: Sequence[int]) -> Layout:
    """Return `layout` on one rank of each of its `_holders`."""
    if layout.boxes:
        boxes = dict(zip(layout.mesh.ranks, layout.boxes, strict=True))
        return Layout.from_boxes({rank: [slice(*ends) for ends in boxes[rank]] for rank in ranks})
    mesh = Mesh(_axes_in_use(layout, partial) or {"x": 1}, ranks=ranks)
    return Layout(mesh, *layout.cuts, partial=partial)
