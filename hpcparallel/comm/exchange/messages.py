"""The transport over MPI messages. Within a node, large chunks are staged in a ring of shared slots."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from ...device.host import HostMemory
from ...device.memory import Memory
from ...dtypes import Array, DType
from ...layout import Shape
from ...layout.planner.move import Move
from ...layout.planner.transfer import whole_transfer
from ..runtime.context import CommContext
from ..runtime.node import share_memory
from ..runtime.observers import record
from ..runtime.progress import Step, Steps
from ..runtime.shared_memory import Segment
from .schedule import (
    ALL_AT_ONCE,
    Chunk,
    Copies,
    Lists,
    Round,
    RoundSchedule,
    Strides,
    chunks_of,
    copies_of,
    rounds_of,
)
from .transport import Route, Transport

SLOTS = 2
SLOT_BYTES = 1 << 20
# Below this, MPI's own shared-memory path is as fast as the ring.
MIN_RING_CHUNK = 32 << 10
# The largest chunk of a halo or a message. These don't go through the ring, so they needn't fit a slot.
MAX_CHUNK = 8 << 20
# From this size, a face of a halo is worth a message of its own.
MIN_LONE_VIEW_BYTES = 32 << 10


class Messages(Transport):
    """A transport whose rounds overlap: while one is in flight, the next is packed and the last unpacked.

    With `adds`, which is the blocks' dtype, what arrives is added to the target.
    """

    def __init__(
        self, rounds: RoundSchedule[Round], wants_ring: bool = False, adds: DType | None = None
    ) -> None:
        self.rounds, self.wants_ring, self.adds, self.weight = rounds, wants_ring, adds, rounds.weight
        self.slots = min(SLOTS, rounds.count)

    def areas(self, route: Route, source: Memory, target: Memory) -> tuple[int, int, int]:
        """Return the bytes of a send slot, of a receive slot, and of the rank's own addends."""
        sent, sent_with_gaps, received, received_with_gaps, own = self.rounds.staging
        if source.is_exposed and not route.may_snapshot:
            sent = sent_with_gaps
        if self.adds is not None:
            return sent, received, own
        return sent, received_with_gaps if target.is_exposed else received, 0

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        sent, received, own = self.areas(route, source, target)
        return self.slots * (sent + received) + own

    def connect(self, route: Route) -> None:
        if self.wants_ring:
            route.ring = _new_ring(route.context)

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        ring = None
        if self.wants_ring:
            ring = route.ring if route.lease else _ring_of(route.context)
        if ring:
            source.pin(ring.whole)
        return _MessagesRun(self, route, ring, source, target).steps()


def in_rounds(
    context: CommContext,
    move: Move,
    strides: tuple[Strides, Strides],
    dtype: DType,
    max_buffer: int,
    elsewhere: Container[int] = (),
) -> Messages:
    """Return a transport that stays within `max_buffer`.

    It leaves out the ranks in `elsewhere`, which are on this node and are served by another transport.
    """
    # Two slots for sending, two for receiving, two in the ring, and one for the rank's own addends.
    capacity, itemsize = min(SLOT_BYTES, max_buffer // (3 * SLOTS + move.adds)), dtype.itemsize
    is_large = itemsize <= capacity and min(capacity, move.largest * itemsize) >= MIN_RING_CHUNK
    make = _rounds(context, move, strides, itemsize, max(1, capacity // itemsize), capacity, None, elsewhere)
    return Messages(
        RoundSchedule(make, context.size), is_large and not elsewhere, dtype if move.adds else None
    )


def at_once(context: CommContext, move: Move, strides: tuple[Strides, Strides], dtype: DType) -> Messages:
    """Return a transport that posts everything in its first step. Only ranks with transfers take part."""
    limit = max(1, MAX_CHUNK // dtype.itemsize)
    make = _rounds(context, move, strides, dtype.itemsize, limit, ALL_AT_ONCE, MIN_LONE_VIEW_BYTES, ())
    return Messages(RoundSchedule(make, context.size), adds=dtype if move.adds else None)


def whole_block(
    peer: int, shape: Shape, strides: Strides, itemsize: int, in_place: bool, sends: bool
) -> Messages:
    """Return a transport that sends or receives a whole block.

    If MPI can use the block `in_place`, the first step posts all of it.
    """
    limit, capacity = max(1, MAX_CHUNK // itemsize), ALL_AT_ONCE if in_place else MAX_CHUNK

    def make(lists: Lists) -> Iterator[Round]:
        chunks = [
            (0, chunks_of(peer, whole_transfer(peer, shape).source_views(strides), itemsize, limit, lists))
        ]
        return rounds_of(chunks if sends else [], [] if sends else chunks, iter(()), capacity)

    return Messages(RoundSchedule(make, 1))


def _rounds(
    context: CommContext,
    move: Move,
    strides: tuple[Strides, Strides],
    itemsize: int,
    limit: int,
    capacity: float,
    alone: int | None,
    elsewhere: Container[int],
) -> Callable[[Lists], Iterator[Round]]:
    """Return a function that makes the rounds.

    A chunk has at most `limit` elements, and that limit must be the same on all ranks.
    """
    (source, target), rank, size = strides, context.rank, context.size

    def make(lists: Lists) -> Iterator[Round]:
        sends = [
            ((peer - rank) % size, chunks_of(peer, sent.source_views(source), itemsize, limit, lists, alone))
            for sent in move.sends(rank)
            if (peer := sent.peer) not in elsewhere
        ]
        receives = [
            ((rank - peer) % size, chunks_of(peer, got.target_views(target), itemsize, limit, lists, alone))
            for got in move.receives(rank)
            if (peer := got.peer) not in elsewhere
        ]
        copies = copies_of(move.keeps(rank), source, target, itemsize, limit, lists)
        return rounds_of(sends, receives, iter(()) if rank in elsewhere else copies, capacity)

    return make


def _new_ring(context: CommContext) -> Segment | None:
    return share_memory(context, SLOTS * SLOT_BYTES) if context.node.stages_in_shared_memory else None


def _ring_of(context: CommContext) -> Segment | None:
    """Return the group's ring, and make it on first use, which is collective."""
    if not (rings := context.node.rings):
        rings.append(_new_ring(context))
    return rings[0]


class _PendingChunk(NamedTuple):
    step: Step
    chunk: Chunk
    staged: Array | None
    place_in_ring: bytearray | None


class _MessagesRun:
    """The state of one run.

    For a chunk in the ring, a message gives its offset, and an empty reply frees its slot.
    """

    def __init__(
        self, plan: Messages, route: Route, ring: Segment | None, source: Memory, target: Memory
    ) -> None:
        self.plan, self.route, self.ring, self.source, self.target = plan, route, ring, source, target
        self.comm, self.tag = (
            (route.context.p2p_comm, route.lease.tag) if route.lease else (route.context.comm, 0)
        )
        self.slot_out, self.slot_in, _ = plan.areas(route, source, target)

    def steps(self) -> Steps:
        route, source, target = self.route, self.source, self.target
        in_use: list[list[Step]] = [[] for _ in range(SLOTS)]
        arriving: list[_PendingChunk] = []
        last = None
        source.synchronize()
        for number, round_ in enumerate(self.plan.rounds):
            slot = number % SLOTS
            yield from in_use[slot]
            packed = [self._pack(chunk, at, slot) for chunk, at in round_.sends]
            if arriving:
                yield arriving[0].step
            source.synchronize()
            target.synchronize()
            posted = [self._receive(chunk, at, slot) for chunk, at in round_.receives]
            in_use[slot] = [step for item in packed for step in self._send(*item)]
            if round_.copies:
                self._copy(round_.copies)
            if last:
                yield from self._unpack(arriving)
                record(route.context, route.what, last.traffic)
            arriving, last = posted, round_
        yield from self._unpack(arriving)
        for steps in in_use:
            yield from steps
        target.synchronize()
        assert last
        record(route.context, route.what, last.traffic)

    def _is_for_ring(self, chunk: Chunk) -> bool:
        return self.ring is not None and chunk.nbytes >= MIN_RING_CHUNK and chunk.peer in self.ring.starts

    def _pack(self, chunk: Chunk, at: int, slot: int) -> tuple[int, Any, bool]:
        """Return the peer, the buffer to send, and whether that is only the chunk's offset in the ring."""
        source = self.source
        if self.ring and self._is_for_ring(chunk):
            at += self.ring.starts[self.route.context.rank] + slot * SLOT_BYTES
            pack = source.pack_for_peer if isinstance(source, HostMemory) else source.pack
            pack(chunk.parts, self.ring.whole[at : at + chunk.nbytes])
            return chunk.peer, at.to_bytes(8), True
        if chunk.run and not self.route.snapshot and source.is_exposed:
            return chunk.peer, source.exposed(chunk.run), False
        at += slot * self.slot_out
        source.pack(chunk.parts, staged := self.route.staging[at : at + chunk.nbytes])
        return chunk.peer, staged, False

    def _send(self, peer: int, buffer: Any, is_in_ring: bool) -> list[Step]:
        comm = self.comm
        send = comm.Issend if self.route.is_synchronous else comm.Isend
        steps: list[Step] = (
            [(comm.Irecv(bytearray(), peer, self.tag + 1).Test, (peer,))] if is_in_ring else []
        )
        return [(send(buffer, peer, self.tag).Test, (peer,)), *steps]

    def _receive(self, chunk: Chunk, at: int, slot: int) -> _PendingChunk:
        staged = place = None
        if self._is_for_ring(chunk):
            buffer: Any = (place := bytearray(8))
        elif chunk.run and self.plan.adds is None and self.target.is_exposed:
            buffer = self.target.exposed(chunk.run)
        else:
            at += self.plan.slots * self.slot_out + slot * self.slot_in
            buffer = staged = self.route.staging[at : at + chunk.nbytes]
        request = self.route.context.receives.post(self.comm.Irecv, buffer, chunk.peer, self.tag)
        return _PendingChunk((request.Test, (chunk.peer,)), chunk, staged, place)

    def _copy(self, copies: Copies) -> None:
        if self.plan.adds is None:
            self.target.copy_from(self.source, copies)
            return
        addends = self.route.staging[self.plan.slots * (self.slot_out + self.slot_in) :]
        self.source.pack([part for part, _ in copies], addends)
        self.source.synchronize()
        self.target.add(addends, [part for _, part in copies], self.plan.adds)

    def _unpack(self, arriving: list[_PendingChunk]) -> Steps:
        """Unpack the chunks one at a time, in order.

        A sender may need its slot back before it can send a later chunk.
        """
        for step, chunk, staged, place in arriving:
            yield step
            if place and self.ring:
                at = int.from_bytes(place)
                staged = self.ring.whole[at : at + chunk.nbytes]
            if staged is not None and self.plan.adds is not None:
                self.target.add(staged, chunk.parts, self.plan.adds)
            elif staged is not None:
                self.target.unpack(staged, chunk.parts)
            if place:
                self.target.synchronize()
                yield self.comm.Isend(b"", chunk.peer, self.tag + 1).Test, (chunk.peer,)
