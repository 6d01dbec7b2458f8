"""What a rank has of a tensor beside its values: ghost cells, an addend, and its shard's order in memory.

A checkpoint holds these in datasets of their own. They mean something only in the layout that they came from.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ..comm import Group, allgather_ints, propagate_errors
from ..device import blocks
from ..dtypes import Array
from ..layout import Layout
from ..layout.mesh import line_of
from ..storage.filesystem.extents import array_in, bytes_of
from ..tensor import HaloTensor, ShardedTensor
from .memory import in_order, order_of

Load = Callable[[str, Layout], ShardedTensor]
"""A function that loads one kind of part of the tensor onto the host."""


def parts_of(tensors: Mapping[str, ShardedTensor], group: Group) -> dict[str, dict[str, ShardedTensor]]:
    """Return the parts that each tensor has, by their kind. Collective."""
    with propagate_errors(group.context, "checkpoint"):
        rows = {
            (name, kind): row
            for name, tensor in sorted(tensors.items())
            for kind, row in (("ghosts", _ghosts(tensor)), ("order", _order(tensor)))
        }
    widths = allgather_ints(group.context, 0, *map(len, rows.values())).max(axis=0)[1:].tolist()
    with propagate_errors(group.context, "checkpoint"):
        parts = {name: {"addends": _addends(t)} if t.layout.partial else {} for name, t in tensors.items()}
        for ((name, kind), row), width in zip(rows.items(), widths, strict=True):
            if width:
                layout = _by_rank(tensors[name].layout)
                block = np.zeros(layout.local_shape(shape := (layout.mesh.size, width), group.rank), np.uint8)
                block[:, : len(row)] = row
                parts[name][kind] = ShardedTensor(block, shape, layout, group)
    return parts


def _by_rank(layout: Layout) -> Layout:
    """Return a layout with one row for each rank of a layout's mesh."""
    return Layout(line_of(layout.mesh.ranks), "x")


def _ghosts(tensor: ShardedTensor) -> Array:
    views = tensor._ghost_cells() if isinstance(tensor, HaloTensor) else []
    faces = [bytes_of(np.ascontiguousarray(blocks.on_host(view))) for view in views]
    return np.concatenate([np.empty(0, np.uint8), *faces])


def _order(tensor: ShardedTensor) -> Array:
    order = None if isinstance(tensor, HaloTensor) else order_of(tensor.local)
    return bytes_of(np.array(order or [], np.int8))


def _stacked(layout: Layout) -> Layout:
    """Return the layout in which the addends of a pending sum are stacked along a new first dimension."""
    return Layout(layout.mesh, layout.partial, *layout.cuts)


def _addends(tensor: ShardedTensor) -> ShardedTensor:
    layout = _stacked(tensor.layout)
    shape = (layout.mesh.size_along(tensor.layout.partial), *tensor.shape)
    block = blocks.on_host(tensor.local).reshape(layout.local_shape(shape, tensor.group.rank))
    return ShardedTensor(block, shape, layout, tensor.group)


def from_addends(load: Load, layout: Layout, device: str) -> ShardedTensor:
    """Load a tensor with a pending sum from its saved addends. Collective."""
    stacked = load("addends", _stacked(layout))
    shape, group = stacked.shape[1:], stacked.group
    with propagate_errors(group.context, "Pipeline.run"):
        block = stacked.local.reshape(layout.local_shape(shape, group.rank))
        block = block if device == "cpu" else blocks.copy_to(block, blocks.resolve(device))
    return ShardedTensor(block, shape, layout, group)


def reordered(load: Load, tensor: ShardedTensor) -> ShardedTensor:
    """Return the tensor with each shard in its saved order in memory. Collective."""
    row = load("order", _by_rank(tensor.layout)).local.view(np.int8)
    with propagate_errors(tensor.group.context, "Pipeline.run"):
        block = in_order(tensor.local, row.reshape(-1, 3).tolist() if row.any() else None)
    return ShardedTensor(block, tensor.shape, tensor.layout, tensor.group)


def restore_ghosts(load: Load, tensor: HaloTensor) -> None:
    """Fill a tensor's ghost cells with their saved values. Collective."""
    row = load("ghosts", _by_rank(tensor.layout)).local.reshape(-1)
    with propagate_errors(tensor.group.context, "Pipeline.run"):
        for view in tensor._ghost_cells():
            blocks.assign(view, face := array_in(row, view.shape, view.dtype))
            row = row[face.nbytes :]
