"""Reads, writes and searches the rows of a tensor, at places that another tensor gives."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...comm import propagate_errors
from ...device import blocks
from ...device.blocks import Block
from ...layout import Layout
from ...layout.mesh import line_of
from ...layout.propagation import propagate_layout
from ..sharded import ShardedTensor, in_layout, resolved
from .operands import is_small
from .replicated import is_replicated
from .rows import Routing, as_rows, own_rows, row_borders, writing_rows
from .slices import allocate

Write = Callable[[Block, Any, Any], Any]
"""Changes a block at an index with some values, as assignment or `np.add.at` does."""


def set_values(block: Block, index: Any, values: Any) -> None:
    """The `Write` that assigns."""
    xp = blocks.namespace(blocks.device_of(block))
    (operator.setitem if xp is np else xp.setitem)(block, index, values)


def combine_values(ufunc: np.ufunc, block: Block, index: Any, values: Any) -> None:
    """The `Write` of `ufunc.at`."""
    xp = blocks.namespace(blocks.device_of(block))
    (np.ufunc.at if xp is np else xp.at)(ufunc, block, index, *[values][: ufunc.nin - 1])


def take_rows(t: ShardedTensor, merged: int, places: ShardedTensor) -> ShardedTensor:
    """Return the rows at `places`, which are valid flat indices into the first `merged` dimensions.

    Collective. The result is cut as `places` is.
    """
    rest = t.shape[merged:]
    shape, origins = places.shape + rest, (*range(places.ndim), *[None] * len(rest))
    result = allocate(places, shape, propagate_layout(places.layout, places.shape, origins, shape), t.dtype)
    asked = places.local.reshape(-1)
    found = result.local.reshape(len(asked), *rest)
    if (table := _whole_if_cheap(t, result)) is not None:
        if found.size:
            found[...] = table.reshape(-1, *rest).take(asked, 0)
    else:
        rows = as_rows(t, merged)
        routing, start = _to_holders(rows, asked)
        routing.deliver(lambda wanted: own_rows(rows)[wanted - start], asked, replies=found)
    blocks.synchronize(t.device)
    return result


def put_rows(t: ShardedTensor, merged: int, places: ShardedTensor, values: Any, write: Write) -> None:
    """Write rows of `values` at `places`, in global order. Collective.

    `places` is a vector in rows. `values` is a tensor in the same layout, or one value for all places.
    """
    with writing_rows(t, merged) as rows:
        routing, start = _to_holders(rows, places.local)

        def receive(wanted: Block, new: Any = values) -> None:
            with propagate_errors(t.group.context, "an assignment"):
                write(own_rows(rows), wanted - start, new)

        routing.deliver(
            receive, places.local, *[own_rows(values)] if isinstance(values, ShardedTensor) else []
        )
        blocks.synchronize(t.device)


def search_sorted(t: ShardedTensor, values: ShardedTensor, side: Any) -> ShardedTensor:
    """Return `np.searchsorted(t, values, side)`, cut as `values` is. Collective."""
    values, xp = resolved(values), blocks.namespace(t.device)
    result = allocate(values, values.shape, values.layout, np.dtype(np.intp))
    asked, found = values.local.reshape(-1), result.local.reshape(-1)
    if (table := _whole_if_cheap(t, values)) is not None:
        if found.size:
            found[...] = xp.searchsorted(table, asked, side)
    else:
        rows = as_rows(t)
        borders = row_borders(rows.layout, len(rows), t.group.size)
        holders, ends = xp.asarray(np.flatnonzero(np.diff(borders))), t.group.allgather(rows.local[-1:])
        start = int(borders[t.group.rank])
        Routing(t.group, holders[xp.searchsorted(ends[:-1], asked, side)]).deliver(
            lambda wanted: xp.searchsorted(rows.local, wanted, side) + start, asked, replies=found
        )
    blocks.synchronize(t.device)
    return result


def _whole_if_cheap(table: ShardedTensor, beside: ShardedTensor) -> Block | None:
    """Return all of `table`, if it is small, no larger than a shard of `beside`, or whole already."""
    if is_replicated(table, beside.layout.mesh):
        return table.local
    if is_small(table) or table.size <= beside.layout.place(beside.shape).largest():
        return in_layout(table, Layout(line_of(beside.layout.mesh.ranks))).local
    return None


def _to_holders(rows: ShardedTensor, places: Block) -> tuple[Routing, int]:
    """Return the way to the ranks that hold `places`, and this rank's first row."""
    borders = row_borders(rows.layout, len(rows), rows.group.size)
    holders = np.searchsorted(blocks.namespace(rows.device).asarray(borders[1:]), places, "right")
    return Routing(rows.group, holders), int(borders[rows.group.rank])
