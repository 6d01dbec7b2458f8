"""The transport over MPI's own collectives, for a move that is exactly one such call.

It goes in rounds within the buffer limit. Every call is non-blocking, so that its wait can end. mpi4py frees
the counts of an Iallgatherv and an Ireduce_scatter while MPI may still read them, so uneven pieces are padded
to the largest instead. Very uneven ones go by a Gather and a Bcast, or by an Allreduce.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...device.host import HostMemory
from ...device.memory import Memory, Reused, Strided
from ...dtypes import Array
from ...layout.planner.move import Call, Move
from ...layout.planner.transfer import Transfer
from ..runtime.communicators import leased_comm, subcomm
from ..runtime.context import CommContext
from ..runtime.mpi import MPI
from ..runtime.observers import EVERYONE, Traffic, data_traffic, record
from ..runtime.progress import Steps
from .reductions import Reduction
from .schedule import ALIGNMENT, Chunk, Copies, Lists, RoundSchedule, Strides, aligned, chunks_of, copies_of
from .transport import Route, Transport

# MPI 3.1 counts in 32 bits.
MAX_COUNT = 2**31 - 1
MAX_ROUND = 64 << 20
# Padding may double the size of a round. It may add this much more, because latency dominates at small sizes.
MAX_FREE_PADDING = 64 << 10


class _Bundle:
    """One chunk, or none, for each rank of a submesh."""

    def __init__(self, chunks: Sequence[Chunk | None], lists: Lists) -> None:
        present = [chunk for chunk in chunks if chunk]
        self.counts = [chunk.nbytes if chunk else 0 for chunk in chunks]
        self.offsets = list(itertools.accumulate(self.counts, initial=0))
        self.nbytes, self.widest = self.offsets.pop(), max(self.counts, default=0)
        self.padded = self.widest * len(chunks)
        self.by_peer = {chunk.peer: chunk.nbytes for chunk in present}
        self.parts = lists(part for chunk in present for part in chunk.parts)
        self.span: Strided | None = None  # the bytes of the shard, if the chunks are evenly spaced in it
        self.run: Strided | None = None  # the bytes of the shard, if the chunks lie end to end in it
        runs = [chunk.run for chunk in present if chunk.run]
        if runs and len(runs) == len(present):
            low, high = runs[0].offset, runs[-1].offset + runs[-1].width
            if all(a.offset + a.width == b.offset for a, b in itertools.pairwise(runs)):
                self.run = Strided(low, (), (), self.nbytes)
            steps = {b.offset - a.offset for a, b in itertools.pairwise(runs)}
            if (
                self.padded == self.nbytes
                and len(steps) == 1
                and low < runs[1].offset
                and high - low <= MAX_COUNT
            ):
                self.span, self.spacing = Strided(low, (), (), high - low), steps.pop()

    @property
    def is_skewed(self) -> bool:
        return self.padded > 2 * self.nbytes + MAX_FREE_PADDING

    def padding(self) -> Copies:
        """Return the copies from chunks that lie end to end to chunks that are `widest` apart."""
        copies, place = Reused[list[Strided]](), 0
        for count, equal in itertools.groupby(self.counts):
            shape = (len(list(equal)),)
            packed = Strided(self.offsets[place], shape, (count,), count)
            copies.append([packed, Strided(place * self.widest, shape, (self.widest,), count)])
            place += shape[0]
        return copies


class _NativeRound(NamedTuple):
    out: _Bundle
    into: _Bundle
    copies: Copies
    padding: Copies | None
    """The copies that pad uneven pieces to one size, or that remove the padding."""
    traffic: Traffic
    weight: int
    staging: tuple[int, ...]
    """The staging bytes of five areas.

    They are all of `out`, its part with gaps, the same two for `into`, and the room to pad and convert in.
    """


class Native(Transport):
    def __init__(
        self,
        context: CommContext,
        move: Move,
        call: Call,
        strides: tuple[Strides, Strides],
        itemsize: int,
        max_buffer: int,
        reduction: Reduction | None,
    ) -> None:
        assert move.collective
        self.submeshes, self.call, self.reduction = move.collective.submeshes, call, reduction
        self.widening = reduction.working.itemsize // itemsize if reduction and reduction.converts else 0
        self.root, length = 0, self.submeshes.size
        if call in (Call.Bcast, Call.Scatter, Call.Gather):
            self.root = self.submeshes.position(
                (move.target if call is Call.Gather else move.source).mesh.ranks[0]
            )
        # This is how many copies of a chunk's element the staging buffer may hold at once.
        times = {Call.Allgather: 2 * length, Call.Allreduce: 2, Call.Reduce_scatter: 2 * length + 1}.get(
            call, 1
        )
        limit = max(1, min(max_buffer, MAX_ROUND) // (itemsize * times * (1 + self.widening)))
        limit, rank = max(1, move.largest) if call.is_pairwise else limit, context.rank

        def make(lists: Lists) -> Iterator[_NativeRound]:
            sends, receives, kept = _transfers(move, call, rank)
            outs = [chunks_of(one.peer, one.source_views(strides[0]), itemsize, limit, list) for one in sends]
            intos = [
                chunks_of(one.peer, one.target_views(strides[1]), itemsize, limit, list) for one in receives
            ]
            # Every rank of a submesh gets the same number of rounds.
            rows: Iterator[Any] = itertools.zip_longest(
                *outs, *intos, copies_of(kept, *strides, itemsize, limit, lists)
            )
            if call.is_pairwise:  # there is one round, which a rank without data must join too
                rows = iter([next(rows, [None] * (len(outs) + len(intos) + 1))])
            for row in rows:
                yield self._round(
                    _Bundle(row[: len(outs)], lists), _Bundle(row[len(outs) : -1], lists), row[-1] or []
                )

        line = self.submeshes.members(rank)
        self._senders = tuple(line[self.root : self.root + 1] if call is Call.Bcast else line)
        self._next_in_line = [line[(line.index(rank) + 1) % length]] if line else []
        self.rounds = RoundSchedule(make if line else lambda _: iter(()), context.size)
        self.weight = self.rounds.weight

    def _round(self, out: _Bundle, into: _Bundle, copies: Copies) -> _NativeRound:
        call, others = self.call, self.submeshes.size - 1
        padding: Copies | None
        padding, extra, gaps_out, gaps_in = None, 0, out.nbytes * (not out.run), into.nbytes * (not into.run)
        sent, received = {EVERYONE: out.nbytes}, {EVERYONE: into.nbytes}
        if call.is_pairwise:
            sent, received = out.by_peer, into.by_peer
        elif call is Call.Allgather:
            gaps_out, gaps_in, received = (
                0,
                0 if into.span else into.nbytes,
                {EVERYONE: into.nbytes - out.nbytes},
            )
            if into.padded > into.nbytes and not into.is_skewed:
                padding, extra = Reused(pair[::-1] for pair in into.padding()), into.padded
        elif call is Call.Allreduce:
            sent = received = {EVERYONE: 2 * into.nbytes * others // (others + 1)}
            extra = 2 * self.widening * out.nbytes
        elif call is Call.Reduce_scatter:
            sent, received = {EVERYONE: out.nbytes - into.nbytes}, {EVERYONE: into.nbytes * others}
            padding = out.padding() if out.padded > out.nbytes and not out.is_skewed else None
            operand, result = (out.nbytes, out.nbytes) if out.is_skewed else (out.padded, out.widest)
            extra = (
                (1 + self.widening) * (operand + result) if out.padded > out.nbytes or self.widening else 0
            )
        weight = len(out.parts) + len(into.parts) + len(copies) + (len(out.counts) + len(into.counts)) // 2
        staging = out.nbytes, gaps_out, into.nbytes, gaps_in, extra and extra + 4 * ALIGNMENT
        traffic = data_traffic(sent, received, self._senders)
        return _NativeRound(out, into, copies, padding, traffic, weight, staging)

    def uses_in_place(self, memory: Memory) -> bool:
        # MPI libraries differ in what they can add up on a GPU.
        return isinstance(memory, HostMemory) if self.reduction else memory.is_exposed

    def areas(self, source: Memory, target: Memory) -> tuple[int, int, int]:
        """Return the staging bytes for what is sent, for what arrives, and for padding and converting."""
        out, gaps_out, into, gaps_in, extra = self.rounds.staging or (0,) * 5
        return (
            gaps_out if self.uses_in_place(source) else out,
            gaps_in if self.uses_in_place(target) else into,
            extra,
        )

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        return sum(self.areas(source, target))

    def connect(self, route: Route) -> None:
        assert route.lease
        if self.submeshes not in route.comms:
            route.comms = {
                **route.comms,
                self.submeshes: leased_comm(route.context, self.submeshes, route.lease),
            }

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        if comm := route.comms[self.submeshes] if route.lease else subcomm(route.context, self.submeshes):
            steps = self._steps(route, _NativeRun(self, comm, route, source, target))
            yield from self._with_exit_check(comm, steps) if route.lease else steps

    def _steps(self, route: Route, run: _NativeRun) -> Steps:
        run.source.synchronize()
        run.target.synchronize()
        for round_ in self.rounds:
            yield from _CALLS[self.call](run, round_)
            run.target.synchronize()
            record(route.context, route.what, round_.traffic)

    def _with_exit_check(self, comm: MPI.Intracomm, steps: Steps) -> Steps:
        """Run `steps`, and also exchange an empty message with the neighbours in the submesh.

        A run without a vote would otherwise not notice that a rank has left the job.
        """
        told = comm.Isend(b"", (comm.rank - 1) % comm.size)
        heard = comm.Irecv(bytearray(), (comm.rank + 1) % comm.size)
        first = list(itertools.islice(steps, 1))  # the call is under way meanwhile
        yield heard.Test, self._next_in_line
        yield from itertools.chain(first, steps)
        yield told.Test, ()


class _NativeRun:
    """The buffers of one run. Each method that `_CALLS` lists runs one round."""

    def __init__(
        self, plan: Native, comm: MPI.Intracomm, route: Route, source: Memory, target: Memory
    ) -> None:
        self.plan, self.comm, self.source, self.target = plan, comm, source, target
        staging, self.post = route.staging, route.context.collectives.post
        out, into, _ = plan.areas(source, target)
        self.outgoing, self.incoming, self.extra = (
            staging[:out],
            staging[out : out + into],
            staging[out + into :],
        )

    def packed(self, out: _Bundle) -> Any:
        if out.run and self.plan.uses_in_place(self.source):
            return self.source.exposed(out.run)
        self.source.pack(out.parts, self.outgoing)
        self.source.synchronize()
        return self.outgoing[: out.nbytes]

    def lands_in_place(self, into: _Bundle) -> bool:
        return into.run is not None and self.plan.uses_in_place(self.target)

    def landing(self, into: _Bundle) -> Any:
        """Return the buffer into which MPI receives a bundle."""
        return (
            self.target.exposed(into.run)
            if into.run and self.lands_in_place(into)
            else self.incoming[: into.nbytes]
        )

    def finish(self, request: MPI.Request, round_: _NativeRound) -> Steps:
        """Copy this rank's own elements while the call is under way, and then unpack what it received."""
        self.target.copy_from(self.source, round_.copies)
        yield request.Test, ()
        if not self.lands_in_place(round_.into):
            self.target.unpack(self.incoming, round_.into.parts)

    def bcast(self, round_: _NativeRound) -> Steps:
        buffer = self.packed(round_.out) if round_.out.nbytes else self.landing(round_.into)
        return self.finish(self.post(self.comm.Ibcast, buffer, self.plan.root), round_)

    def pairwise(self, round_: _NativeRound) -> Steps:
        out, into, call = round_.out, round_.into, self.plan.call
        # An empty slice has its array's address, and Open MPI takes two equal addresses for MPI_IN_PLACE.
        sent = self.packed(out) if out.nbytes else np.empty(0, np.uint8)
        received = self.landing(into) if into.nbytes else np.empty(0, np.uint8)
        all_sent, all_received = (
            (sent, out.counts, out.offsets, MPI.BYTE),
            (received, into.counts, into.offsets, MPI.BYTE),
        )
        if call is Call.Alltoall:
            return self.finish(self.post(self.comm.Ialltoallv, all_sent, all_received), round_)
        if call is Call.Gather:
            return self.finish(
                self.post(self.comm.Igatherv, sent, all_received if into.counts else None, self.plan.root),
                round_,
            )
        return self.finish(
            self.post(self.comm.Iscatterv, all_sent if out.counts else None, received, self.plan.root), round_
        )

    def allgather(self, round_: _NativeRound) -> Steps:
        out, into, comm = round_.out, round_.into, self.comm
        if into.span and self.target.is_exposed:
            self.target.copy_from(self.source, round_.copies)
            self.target.synchronize()
            piece = MPI.BYTE.Create_contiguous(into.widest)
            spaced = piece.Create_resized(0, into.spacing).Commit()
            request = self.post(comm.Iallgather, MPI.IN_PLACE, (self.target.exposed(into.span), 1, spaced))
            yield request.Test, ()
            spaced.Free()
            piece.Free()
            return
        joined = self.incoming[: into.nbytes]
        gathered = self.extra[: into.padded] if round_.padding else joined
        own = gathered[comm.rank * into.widest if round_.padding else into.offsets[comm.rank] :][: out.nbytes]
        self.source.pack(out.parts, own)
        self.source.synchronize()
        if into.is_skewed:
            ends = (own, None) if comm.rank else (MPI.IN_PLACE, (joined, into.counts, into.offsets, MPI.BYTE))
            yield self.post(comm.Igatherv, *ends).Test, ()
            yield comm.Ibcast(joined).Test, ()
        else:
            yield comm.Iallgather(MPI.IN_PLACE, gathered).Test, ()
        if round_.padding:
            HostMemory(joined).copy_from(HostMemory(gathered), round_.padding)
        self.target.unpack(joined, into.parts)

    def reduce(self, round_: _NativeRound) -> Steps:
        out, into, how = round_.out, round_.into, self.plan.reduction
        assert how
        scatters = self.plan.call is Call.Reduce_scatter and not out.is_skewed
        extra, operand, landing = self.extra, self.packed(out), self.landing(into)

        def take(nbytes: int) -> Array:
            nonlocal extra
            taken, extra = extra[:nbytes], extra[aligned(nbytes) :]
            return taken

        if round_.padding:
            (padded := take(out.padded)).fill(0)
            HostMemory(padded).copy_from(HostMemory(operand), round_.padding)
            operand = padded
        nbytes, widening = out.widest if scatters else len(operand), self.plan.widening
        if widening:
            (wide := take(len(operand) * widening)).view(how.working)[...] = operand.view(how.dtype)
            operand = wide
        result = take(nbytes * (widening or 1)) if widening or out.padded > out.nbytes else landing
        # All ranks must pass MPI_IN_PLACE or none, so one that stages its block passes it too.
        if (is_in_place := self.source is self.target) and not np.may_share_memory(operand, result):
            result[...] = operand
        with how.in_mpi() as (datatype, op):
            call = self.comm.Ireduce_scatter_block if scatters else self.comm.Iallreduce
            sent = MPI.IN_PLACE if is_in_place else [operand, datatype]
            yield self.post(call, sent, [result, datatype], op).Test, ()
        start = 0 if scatters or self.plan.call is Call.Allreduce else out.offsets[self.comm.rank]
        own = result.view(how.working)[start // how.dtype.itemsize :][: into.nbytes // how.dtype.itemsize]
        with np.errstate(all="ignore"):
            if how.op == "mean":
                own /= self.plan.submeshes.size
            if result is not landing:
                landing.view(how.dtype)[...] = own
        if not self.lands_in_place(into):
            self.target.unpack(landing, into.parts)


_CALLS: dict[Call, Callable[[_NativeRun, _NativeRound], Steps]] = {
    Call.Bcast: _NativeRun.bcast,
    Call.Allgather: _NativeRun.allgather,
    **dict.fromkeys((Call.Alltoall, Call.Gather, Call.Scatter), _NativeRun.pairwise),
    **dict.fromkeys((Call.Allreduce, Call.Reduce_scatter), _NativeRun.reduce),
}


def _transfers(move: Move, call: Call, rank: int) -> tuple[list[Transfer], list[Transfer], Transfer]:
    """Return the transfers that go into the call, those that come out, and the one that is copied locally."""
    assert move.collective
    submeshes, kept, nothing = move.collective.submeshes, move.keeps(rank), Transfer(rank, 0)

    def with_line(is_outgoing: bool, own: Transfer) -> list[Transfer]:
        ends = ((rank, peer, peer) if is_outgoing else (peer, rank, peer) for peer in submeshes.members(rank))
        return [own if each[2] == rank else move.between(*each) for each in ends]

    if call is Call.Allgather:
        return [kept], with_line(False, kept), kept
    if call is Call.Allreduce:
        return [kept], [kept], nothing
    if call is Call.Reduce_scatter:
        return with_line(True, kept), [kept], nothing
    if call is Call.Alltoall:
        return with_line(True, nothing), with_line(False, nothing), kept
    if call is Call.Gather:
        root = move.target.mesh.ranks[0]
        return (
            ([], with_line(False, nothing), kept)
            if rank == root
            else ([move.between(rank, root, root)], [], kept)
        )
    root = move.source.mesh.ranks[0]
    if call is Call.Scatter:
        return (
            (with_line(True, nothing), [], kept)
            if rank == root
            else ([], [move.between(root, rank, root)], kept)
        )
    line = submeshes.members(rank)
    root = line[submeshes.position(root)]  # each submesh has its own root
    whole = move.between(root, line[-1] if root == line[0] else line[0], root)
    return ([whole], [], kept) if rank == root else ([], [whole], nothing)
