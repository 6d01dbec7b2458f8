"""Running moves and plans on blocks. The callers validate and agree first."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..device import blocks
from ..device.blocks import Block
from ..device.memory import Memory
from ..dtypes import DType
from ..layout import Plan, Shape
from ..layout.moves import DEFAULT_MAX_BUFFER, Move, Summation
from ..layout.shapes import c_strides
from ..layout.transfer import whole_transfer
from .exchange import SMALLEST_RING_PARCEL, Exchange, Route
from .link import STREAM_TAGS, Link
from .mpi_calls import CollectiveCall
from .parcels import Round, Strides, parcels_of, rounds_of
from .reductions import reduction
from .ring import SLOT_BYTES, SLOTS, ring_of
from .schedules import ALL_AT_ONCE, Schedule, message_rounds
from .waiting import Steps, drive

# The parcels of halos and messages, which have no ring to fit.
LARGEST_PARCEL = 8 << 20
# From this size, a face of a halo is worth a message of its own.
LONE_VIEW = 32 << 10


def run_plan(
    link: Link,
    plan: Plan,
    source: Block,
    target: Block,
    max_buffer: int = DEFAULT_MAX_BUFFER,
    op: str = "sum",
) -> None:
    """Collective. `op` combines the addends of a pending sum. The blocks must not overlap."""
    if plan.dst.partial and plan.steps[-1].target.cell(link.rank) is None:
        blocks.fill(target, 0)
    for move in plan.steps[:-1]:
        summed = blocks.empty(move.target.local_shape(link.rank), source.dtype, blocks.device_of(source))
        run_move(link, move, source, summed, max_buffer, op)
        source = summed
    run_move(link, plan.steps[-1], source, target, max_buffer, op)


def run_move(
    link: Link,
    move: Move,
    source: Block,
    target: Block,
    max_buffer: int = DEFAULT_MAX_BUFFER,
    op: str = "sum",
) -> None:
    """Collective. Fills what `move` says of `target`, and leaves the rest of it alone.

    Both blocks have one dtype and device, and any strides, except that a reshape needs them row-major.
    """
    held, wanted = blocks.memory_of(source), blocks.memory_of(target)
    forms = source.shape, held.strides, target.shape, wanted.strides
    prepared = _prepare(move, link.rank, link.size, forms, source.dtype, max_buffer, op)
    prepared.run(link, held, wanted, blocks.device_of(target))


@functools.lru_cache(maxsize=128)
def _prepare(
    move: Move, rank: int, size: int, forms: tuple[Shape, ...], dtype: DType, max_buffer: int, op: str
) -> CollectiveCall | _Messages:
    source_shape, source_strides, target_shape, target_strides = forms
    itemsize, mapping = dtype.itemsize, move.mapping
    # A reshape addresses its blocks under shapes of its own.
    if (shape := mapping.source_shape(source_shape)) != source_shape:
        source_strides = c_strides(shape, itemsize)
    if (shape := mapping.target_shape(target_shape)) != target_shape:
        target_strides = c_strides(shape, itemsize)
    strides = source_strides, target_strides
    if call := move.call(itemsize, max_buffer):
        how = reduction(op, dtype) if isinstance(move, Summation) else None
        return CollectiveCall(move, call, rank, strides, itemsize, max_buffer, how)
    # Two slots each way, and the ring's beside them.
    capacity = min(SLOT_BYTES, max_buffer // (3 * SLOTS))
    worth_a_ring = min(capacity, move.source.largest() * itemsize) >= SMALLEST_RING_PARCEL
    rounds = message_rounds(move, rank, size, *strides, itemsize, max(1, capacity // itemsize), capacity)
    return _Messages(rounds, worth_a_ring and itemsize <= capacity)


class _Messages(NamedTuple):
    rounds: Iterable[Round]
    wants_ring: bool

    def run(self, link: Link, source: Memory, target: Memory, device: str) -> None:
        ring = ring_of(link) if self.wants_ring and link.shares_memory else None
        exchange = Exchange(Route(link, link.comm, 0, ring), source, target, device)
        drive(exchange.steps(self.rounds), "a shard's data", link.comm)


class Stream:
    """A move that involves only the ranks with transfers, set up once to be run many times, one at a time.

    It stages all that it can't use in place, and keeps those buffers. `stream` comes from `Link.new_stream`.
    """

    def __init__(self, link: Link, stream: int, move: Move, source: Block, target: Block) -> None:
        itemsize = source.dtype.itemsize
        held, wanted = blocks.memory_of(source), blocks.memory_of(target)
        limit = max(1, LARGEST_PARCEL // itemsize)
        self._rounds = message_rounds(
            move, link.rank, link.size, held.strides, wanted.strides, itemsize, limit, ALL_AT_ONCE, LONE_VIEW
        )
        tag = STREAM_TAGS[stream % len(STREAM_TAGS)]
        self._routes = [Route(link, link.post, tag, None, snapshot) for snapshot in (False, True)]
        self._exchange = Exchange(self._routes[0], held, wanted, blocks.device_of(target))

    def steps(self, snapshot: bool) -> Steps:
        """The first step posts the whole move."""
        self._exchange.route = self._routes[snapshot]
        return self._exchange.steps(self._rounds)


def stream_steps(link: Link, stream: int, move: Move, source: Block, target: Block, snapshot: bool) -> Steps:
    """A `Stream` that is run once."""
    return Stream(link, stream, move, source, target).steps(snapshot)


def block_steps(link: Link, tag: int, peer: int, block: Block, sending: bool) -> Steps:
    """Send or receive a whole block."""
    memory, device, itemsize = blocks.memory_of(block), blocks.device_of(block), block.dtype.itemsize
    capacity = ALL_AT_ONCE if device == "cpu" and blocks.is_contiguous(block) else LARGEST_PARCEL
    limit = max(1, LARGEST_PARCEL // itemsize)
    rounds = _block_rounds(peer, block.shape, memory.strides, itemsize, limit, capacity, sending)
    return Exchange(Route(link, link.post, tag), memory, memory, device).steps(rounds)


@functools.lru_cache(maxsize=64)
def _block_rounds(
    peer: int, shape: Shape, strides: Strides, itemsize: int, limit: int, capacity: float, sending: bool
) -> Iterable[Round]:
    def make() -> Iterator[Round]:
        parcels = [(0, parcels_of(peer, whole_transfer(peer, shape).source_views(strides), itemsize, limit))]
        return rounds_of(parcels if sending else [], [] if sending else parcels, iter(()), capacity)

    return Schedule(make, lambda round_: len(round_.sends) + len(round_.receives))
