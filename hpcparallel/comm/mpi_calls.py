"""Moves that are exactly an MPI collective, run as that call, in rounds within the buffer limit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..device import blocks
from ..device.memory import Memory, Strided
from ..dtypes import Array
from ..layout.moves import Call, Move
from ..layout.transfer import Transfer
from .link import Link
from .mpi import MPI
from .parcels import Copies, Parcel, Strides, copies_of, parcels_of
from .reductions import Reduction
from .schedules import Schedule
from .waiting import assemble_ranks, complete

# MPI 3.1 counts in 32 bits.
LARGEST_COUNT = 2**31 - 1
LARGEST_ROUND = 64 << 20


class _Bundle:
    """One parcel, or none, for each rank of a line."""

    def __init__(self, parcels: Sequence[Parcel | None]) -> None:
        present = [parcel for parcel in parcels if parcel]
        self.counts = [parcel.nbytes if parcel else 0 for parcel in parcels]
        self.offsets = list(itertools.accumulate(self.counts, initial=0))
        self.nbytes = self.offsets.pop()
        self.parts = [part for parcel in present for part in parcel.parts]
        self.span: Strided | None = None  # the bytes of the shard that MPI could use in place
        runs = [parcel.run for parcel in present if parcel.run]
        if runs and len(runs) == len(present):
            low, high = min(run.offset for run in runs), max(run.offset + run.width for run in runs)
            self.places = [parcel.run.offset - low if parcel and parcel.run else 0 for parcel in parcels]
            self.span = Strided(low, (), (), high - low) if high - low <= LARGEST_COUNT else None
        starts = [run.offset for run in runs]
        self.is_one_run = bool(self.span and self.span.width == self.nbytes and starts == sorted(starts))


class _Round(NamedTuple):
    out: _Bundle
    into: _Bundle
    copies: Copies


class CollectiveRun:
    def __init__(self, link: Link, move: Move, source: Memory, target: Memory, device: str) -> None:
        assert move.collective
        self.link, self.move, self.source, self.target, self.device = link, move, source, target, device
        self.comm, self.length = link.along(move.collective.lines), move.collective.lines.length

    def run(self, call: Call, itemsize: int, max_buffer: int, reduction: Reduction | None) -> None:
        if not self.comm:
            return
        if reduction:
            converted = reduction.working.itemsize * (reduction.working != reduction.dtype)
            element = (itemsize + converted) * (2 if call is Call.Allreduce else self.length + 1)
        else:
            element = itemsize * (self.length if call is Call.Allgather else 1)
        limit = max(1, min(max_buffer, LARGEST_ROUND) // element)
        rounds = _rounds(
            self.move, call, self.link.rank, self.source.strides, self.target.strides, itemsize, limit
        )
        self.source.synchronize()
        self.target.synchronize()
        if reduction:
            with reduction.in_mpi() as (datatype, op):
                for round_ in rounds:
                    self._reduce(call, round_, reduction, datatype, op)
        else:
            handle = (
                self._alltoall
                if call is Call.Alltoall
                else self._bcast
                if call is Call.Bcast
                else self._allgather
            )
            for round_ in rounds:
                handle(round_)

    def _bcast(self, round_: _Round) -> None:
        out, into, copies = round_
        root = self.move.collective.lines.position(self.move.source.mesh.ranks[0])  # type: ignore[union-attr]
        buffer, staged = (self._packed(out), None) if out.nbytes else self._landing(into)
        request = self.comm.Ibcast(buffer, root)
        self._finish(request, "a Bcast", staged, into, copies)
        self.link.bytes_received += into.nbytes

    def _allgather(self, round_: _Round) -> None:
        out, into, copies = round_
        staged, places = None, into.offsets
        if into.span and (buffer := self.target.exposed(into.span)) is not None:
            self.target.copy_from(self.source, copies)
            places = into.places
        else:
            buffer = staged = blocks.staging(into.nbytes, self.device)
            self.source.pack(out.parts, staged[into.offsets[self.comm.rank] :])
        self.source.synchronize()
        self.target.synchronize()
        assemble_ranks("an Allgather", self.comm)
        self.comm.Allgatherv(MPI.IN_PLACE, [buffer, (into.counts, places), MPI.BYTE])
        self._unpack(staged, into)
        self.link.bytes_received += into.nbytes - out.nbytes

    def _alltoall(self, round_: _Round) -> None:
        out, into, copies = round_
        sent = self._packed(out)
        buffer, staged = self._landing(into)
        request = self.comm.Ialltoallv(
            [sent, (out.counts, out.offsets)], [buffer, (into.counts, into.offsets)]
        )
        self._finish(request, "an Alltoall", staged, into, copies)
        self.link.bytes_received += into.nbytes

    def _reduce(self, call: Call, round_: _Round, how: Reduction, datatype: MPI.Datatype, op: MPI.Op) -> None:
        out, into, _ = round_
        on_host = self.device == "cpu"  # MPI libraries differ in what they can add up on a GPU
        sent = self._packed(out, on_host)
        result, staged = self._landing(into, on_host)
        total = result
        if how.working != how.dtype:
            sent = sent.view(how.dtype).astype(how.working).view(np.uint8)
            total = np.empty(into.nbytes // how.dtype.itemsize * how.working.itemsize, np.uint8)
        assemble_ranks(f"a {how.op} over ranks", self.comm)
        if call is Call.Allreduce:
            self.comm.Allreduce([sent, datatype], [total, datatype], op)
        else:
            counts = [count // how.dtype.itemsize for count in out.counts]
            self.comm.Reduce_scatter([sent, datatype], [total, datatype], counts, op)
        if how.op == "mean":
            total.view(how.working)[...] /= self.length
        if total is not result:
            result.view(how.dtype)[...] = total.view(how.working)
        self._unpack(staged, into)
        others = into.nbytes * (self.length - 1)
        self.link.bytes_received += 2 * others // self.length if call is Call.Allreduce else others

    def _packed(self, out: _Bundle, in_place: bool = True) -> Any:
        if (
            in_place
            and out.is_one_run
            and out.span
            and (exposed := self.source.exposed(out.span)) is not None
        ):
            return exposed
        staged = blocks.staging(out.nbytes, self.device)
        self.source.pack(out.parts, staged)
        self.source.synchronize()
        return staged

    def _landing(self, into: _Bundle, in_place: bool = True) -> tuple[Any, Array | None]:
        """Where MPI is to put a bundle, and the same again if it must then be unpacked."""
        if (
            in_place
            and into.is_one_run
            and into.span
            and (exposed := self.target.exposed(into.span)) is not None
        ):
            return exposed, None
        staged = blocks.staging(into.nbytes, self.device)
        return staged, staged

    def _finish(
        self, request: MPI.Request, what: str, staged: Array | None, into: _Bundle, copies: Copies
    ) -> None:
        if copies:
            self.target.copy_from(self.source, copies)
        complete(request, what, self.comm)
        self._unpack(staged, into)

    def _unpack(self, staged: Array | None, into: _Bundle) -> None:
        if staged is not None:
            self.target.unpack(staged, into.parts)
        self.target.synchronize()


@functools.lru_cache(maxsize=64)
def _rounds(
    move: Move, call: Call, rank: int, source: Strides, target: Strides, itemsize: int, limit: int
) -> Iterable[_Round]:
    """Every rank of a line comes to the same number of rounds."""

    def make() -> Iterator[_Round]:
        sends, receives, kept = _transfers(move, call, rank)
        outs = [parcels_of(sent.peer, sent.source_views(source), itemsize, limit) for sent in sends]
        intos = [parcels_of(got.peer, got.target_views(target), itemsize, limit) for got in receives]
        copies = copies_of(kept, source, target, itemsize, limit)
        rows: Iterator[Any] = itertools.zip_longest(*outs, *intos, copies)
        if call is Call.Alltoall:  # one round, which a rank with nothing to pass must join too
            rows = iter([next(rows, [None] * (len(outs) + len(intos) + 1))])
        for row in rows:
            yield _Round(_Bundle(row[: len(outs)]), _Bundle(row[len(outs) : -1]), row[-1] or [])

    return Schedule(
        make, lambda round_: len(round_.out.parts) + len(round_.into.parts) + len(round_.into.counts)
    )


def _transfers(move: Move, call: Call, rank: int) -> tuple[list[Transfer], list[Transfer], Transfer]:
    """What goes into the call, what comes out of it, and what is copied beside it."""
    assert move.collective
    line, kept, nothing = move.collective.lines.through(rank), move.keeps(rank), Transfer(rank, 0)
    if call is Call.Bcast:
        root = move.source.mesh.ranks[0]
        whole = move.between(root, move.target.mesh.ranks[0], root)
        return ([whole], [], kept) if rank == root else ([], [whole], nothing)
    if call is Call.Allgather:
        return [kept], [move.between(peer, rank, peer) for peer in line], kept
    if call is Call.Allreduce:
        return [kept], [kept], nothing
    if call is Call.Reduce_scatter:
        return [move.between(rank, peer, peer) for peer in line], [kept], nothing
    sends = [move.between(rank, peer, peer) if peer != rank else nothing for peer in line]
    return sends, [move.between(peer, rank, peer) if peer != rank else nothing for peer in line], kept
