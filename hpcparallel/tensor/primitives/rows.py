"""The exchange whose destinations depend on the data. It counts first, and then moves rows.

A tensor is "in rows" if only its first dimension is cut, into blocks that follow the order of the ranks. Rank
order is then global order.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ...comm import Group, allgather_ints
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import Array
from ...layout import Blocks, Layout, Mesh
from ...layout.mesh import line_of
from ..sharded import ShardedTensor, in_layout, resolved
from . import operands


@functools.lru_cache(maxsize=64)
def ascending(mesh: Mesh) -> Mesh:
    """Return a mesh of the same ranks, in ascending order."""
    return mesh if all(a < b for a, b in itertools.pairwise(mesh.ranks)) else line_of(sorted(mesh.ranks))


def row_layout(mesh: Mesh, sizes: Array | None = None) -> Layout:
    """Return the layout in rows over the ranks of `mesh`, with even blocks unless `sizes` are given."""
    mesh = ascending(mesh)
    return Layout(mesh, Blocks(mesh.names, sizes=sizes))


@functools.lru_cache(maxsize=64)
def row_borders(layout: Layout, length: int, ranks: int) -> Array:
    """Return the first row of each of the group's `ranks`, and then `length`."""
    return np.cumsum([0, *(layout.local_shape(length, rank)[0] for rank in range(ranks))])


def _is_in_rows(layout: Layout) -> bool:
    cut, mesh = layout.cut(0), layout.mesh
    is_in_blocks = len(layout.cuts) == 1 and isinstance(cut, Blocks) and cut.axes == mesh.names
    return is_in_blocks and ascending(mesh) == mesh


def as_rows(t: ShardedTensor, merged: int = 1) -> ShardedTensor:
    """Return `t` in rows, with its first `merged` dimensions as one. Collective. It may be a view."""
    t, shape = resolved(t), (math.prod(t.shape[:merged]), *t.shape[merged:])
    if not (merged and _is_in_rows(t.layout)):
        return t.reshape(shape, layout=row_layout(t.layout.mesh))
    layout = t.layout
    if shape[0] != t.shape[0]:
        counts = np.diff(row_borders(layout, len(t), t.group.size))[list(layout.mesh.ranks)]
        layout = row_layout(layout.mesh, counts * math.prod(t.shape[1:merged]))
    return ShardedTensor(t.local.reshape(layout.local_shape(shape, t.group.rank)), shape, layout, t.group)


@contextlib.contextmanager
def writing_rows(t: ShardedTensor, merged: int) -> Iterator[ShardedTensor]:
    """Give `as_rows(t, merged)` to a `with` block, and then bring its changes to `t`. Collective."""
    yield (rows := as_rows(t, merged))
    if t.layout.partial or not (merged and _is_in_rows(t.layout)):
        t[...] = rows.reshape(t.shape, layout=t.layout.resolved())
    elif not blocks.may_overlap(rows.local, t.local):
        t.local[...] = rows.local.reshape(t.local.shape)


def own_rows(rows: ShardedTensor) -> Block:
    """Return this rank's rows, which have their full width even outside the mesh."""
    return rows.local if rows.is_member else rows.local.reshape(0, *rows.shape[1:])


def counted_layout(group: Group, mesh: Mesh, count: int) -> tuple[Layout, int]:
    """Return the layout in which this rank has `count` rows, and the number of all rows. Collective."""
    counts = allgather_ints(group.context, count)[:, 0]
    return row_layout(mesh, counts[list(ascending(mesh).ranks)]), int(counts.sum())


def from_rows(block: Block, group: Group, mesh: Mesh) -> ShardedTensor:
    """Return the tensor that has each rank's `block` as its rows. Collective."""
    layout, length = counted_layout(group, mesh, len(block))
    shape = (length, *block.shape[1:])
    blocks.synchronize(blocks.device_of(block))
    return ShardedTensor(block.reshape(layout.local_shape(shape, group.rank)), shape, layout, group)


def balanced(rows: ShardedTensor) -> ShardedTensor:
    """Return a tensor in even blocks of rows. Collective."""
    return in_layout(rows, row_layout(rows.layout.mesh))


def sums_before(group: Group, counts: Array) -> Array:
    """Return the sum of `counts` over the lower ranks. Collective. Each rank adds up some of the entries."""
    table = group.alltoall(counts).reshape(group.size, -1)
    result: Array = group.alltoall((table.cumsum(0) - table).reshape(-1))
    return result


class Routing:
    """The way of this rank's rows to the `ranks` that each is for. Rows arrive in global order."""

    def __init__(self, group: Group, ranks: Block) -> None:
        self.group = group
        # NumPy sorts integers of up to 16 bits in linear time.
        self._order = np.argsort(ranks.astype(np.min_scalar_type(group.size), copy=False), kind="stable")
        self._xp = xp = blocks.namespace(blocks.device_of(ranks))
        self._counts = blocks.on_host(xp.bincount(ranks, minlength=group.size))

    def send(self, rows: Block) -> Block:
        """Send all rows at once, and return those that arrive. Collective."""
        return self.group.alltoall(self._xp.take(rows, self._order, 0), sizes=self._counts.tolist())

    def deliver(self, receive: Callable[..., Block], *columns: Block, replies: Block = None) -> None:
        """Call `receive` with the rows of each of `columns` that arrive. Collective.

        What it returns goes back to the senders' `replies`. The rows travel in rounds, so that a rank that
        is much in demand gets less at once than the busiest sends in all.
        """
        group, sent = self.group, self._counts
        received = group.alltoall(sent)
        most_received, most_sent = group.allreduce(np.array([received.sum(), sent.sum()]), op="max").tolist()
        width = sum(x.itemsize * math.prod(x.shape[1:]) for x in (*columns, replies) if x is not None)
        limit = 1 + max(most_sent * 2 // 3, operands.SMALL_BYTES // width)  # Even traffic takes two rounds.
        ahead = sums_before(group, sent) if most_received > limit else np.zeros_like(sent)
        for start in range(0, most_received, limit):
            first, last = (np.clip(end - ahead, 0, sent) for end in (start, start + limit))
            picks = self._order
            if most_received > limit:
                starts = sent.cumsum() - sent
                picks = np.concatenate(
                    [picks[a:b] for a, b in zip(starts + first, starts + last, strict=True)]
                )
            sizes = (last - first).tolist()
            answers = receive(*[group.alltoall(column.take(picks, 0), sizes=sizes) for column in columns])
            if replies is not None:
                borders = np.clip([0, *received.cumsum()], start, start + limit)
                replies[picks] = group.alltoall(answers, sizes=np.diff(borders).tolist())
