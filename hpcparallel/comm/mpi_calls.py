"""Moves that are exactly an MPI collective, run as that call, in rounds within the buffer limit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        self.is_even = len(set(self.counts)) == 1
        self.span: Strided | None = None  # the bytes of the shard that MPI could use in place
        runs = [parcel.run for parcel in present if parcel.run]
        if runs and len(runs) == len(present):
            low, high = min(run.offset for run in runs), max(run.offset + run.width for run in runs)
            self.places = [parcel.run.offset - low if parcel and parcel.run else 0 for parcel in parcels]
            steps = {after - before for before, after in itertools.pairwise(self.places)}
            fits_an_allgather = not self.is_even or (len(steps) == 1 and min(steps) > 0)
            if high - low <= LARGEST_COUNT and (fits_an_allgather or len(runs) == 1):
                self.span = Strided(low, (), (), high - low)
        starts = [run.offset for run in runs]
        is_one_run = self.span and self.span.width == self.nbytes and starts == sorted(starts)
        self.run = self.span if is_one_run else None


class _Round(NamedTuple):
    out: _Bundle
    into: _Bundle
    copies: Copies


class _Ends:
    """The two blocks of one run, and the way to and from MPI's buffers."""

    __slots__ = ("comm", "device", "source", "target")

    def __init__(self, comm: MPI.Intracomm, source: Memory, target: Memory, device: str) -> None:
        self.comm, self.source, self.target, self.device = comm, source, target, device

    def packed(self, out: _Bundle, in_place: bool = True) -> Any:
        if in_place and out.run and (exposed := self.source.exposed(out.run)) is not None:
            return exposed
        staged = blocks.staging(out.nbytes, self.device)
        self.source.pack(out.parts, staged)
        self.source.synchronize()
        return staged

    def landing(self, into: _Bundle, in_place: bool = True) -> tuple[Any, Array | None]:
        """Where MPI is to put a bundle, and the same again if it must then be unpacked."""
        if in_place and into.run and (exposed := self.target.exposed(into.run)) is not None:
            return exposed, None
        staged = blocks.staging(into.nbytes, self.device)
        return staged, staged

    def finish(
        self, request: MPI.Request, what: str, copies: Copies, staged: Array | None, into: _Bundle
    ) -> None:
        """Copy this rank's own elements while the call is under way, then take in what it brought."""
        self.target.copy_from(self.source, copies)
        complete(request, what, self.comm)
        self.unpack(staged, into)

    def unpack(self, staged: Array | None, into: _Bundle) -> None:
        if staged is not None:
            self.target.unpack(staged, into.parts)
        self.target.synchronize()


class CollectiveCall:
    """One rank's part of a move, for blocks of particular strides. It is made once and run many times."""

    def __init__(
        self,
        move: Move,
        call: Call,
        rank: int,
        strides: tuple[Strides, Strides],
        itemsize: int,
        max_buffer: int,
        reduction: Reduction | None,
    ) -> None:
        assert move.collective
        self._lines, self._call = move.collective.lines, call
        self._length = length = self._lines.length
        self._round: Callable[[_Ends, _Round], int]
        if reduction:
            converted = reduction.working.itemsize * (reduction.working != reduction.dtype)
            element = (itemsize + converted) * (2 if call is Call.Allreduce else length + 1)
            self._round = functools.partial(self._reduce, reduction)
        elif call is Call.Bcast:
            root = self._lines.position(move.source.mesh.ranks[0])
            element, self._round = itemsize, functools.partial(_bcast, root)
        elif call is Call.Allgather:
            element, self._round = itemsize * length, _allgather
        else:
            element, self._round = itemsize, _alltoall
        limit = max(1, min(max_buffer, LARGEST_ROUND) // element)
        self._rounds = _rounds(move, call, rank, *strides, itemsize, limit)

    def run(self, link: Link, source: Memory, target: Memory, device: str) -> None:
        """Collective."""
        if comm := link.along(self._lines):
            source.synchronize()
            target.synchronize()
            ends = _Ends(comm, source, target, device)
            for round_ in self._rounds:
                link.bytes_received += self._round(ends, round_)

    def _reduce(self, how: Reduction, ends: _Ends, round_: _Round) -> int:
        out, into, _ = round_
        on_host = ends.device == "cpu"  # MPI libraries differ in what they can add up on a GPU
        sent = ends.packed(out, on_host)
        result, staged = ends.landing(into, on_host)
        total, to_all = result, self._call is Call.Allreduce
        if how.working != how.dtype:
            sent = sent.view(how.dtype).astype(how.working).view(np.uint8)
            total = np.empty(into.nbytes // how.dtype.itemsize * how.working.itemsize, np.uint8)
        assemble_ranks(f"a {how.op} over ranks", ends.comm)
        with how.in_mpi() as (datatype, op):
            if to_all:
                ends.comm.Allreduce([sent, datatype], [total, datatype], op)
            else:
                counts = [count // how.dtype.itemsize for count in out.counts]
                ends.comm.Reduce_scatter([sent, datatype], [total, datatype], counts, op)
        if how.op == "mean":
            total.view(how.working)[...] /= self._length
        if total is not result:
            result.view(how.dtype)[...] = total.view(how.working)
        ends.unpack(staged, into)
        others = into.nbytes * (self._length - 1)
        return 2 * others // self._length if to_all else others


# Each of these makes one round, and returns the bytes that it received.


def _bcast(root: int, ends: _Ends, round_: _Round) -> int:
    out, into, copies = round_
    buffer, staged = (ends.packed(out), None) if out.nbytes else ends.landing(into)
    request = ends.comm.Ibcast(buffer, root)
    ends.finish(request, "a Bcast", copies, staged, into)
    return into.nbytes


def _alltoall(ends: _Ends, round_: _Round) -> int:
    out, into, copies = round_
    sent = ends.packed(out)
    buffer, staged = ends.landing(into)
    request = ends.comm.Ialltoallv(
        (sent, out.counts, out.offsets, MPI.BYTE), (buffer, into.counts, into.offsets, MPI.BYTE)
    )
    ends.finish(request, "an Alltoall", copies, staged, into)
    return into.nbytes


def _allgather(ends: _Ends, round_: _Round) -> int:
    out, into, copies = round_
    comm, staged, places = ends.comm, None, into.offsets
    if into.span and (buffer := ends.target.exposed(into.span)) is not None:
        ends.target.copy_from(ends.source, copies)
        places = into.places
    else:
        buffer = staged = blocks.staging(into.nbytes, ends.device)
        ends.source.pack(out.parts, staged[into.offsets[comm.rank] :])
    ends.source.synchronize()
    ends.target.synchronize()
    assemble_ranks("an Allgather", comm)
    if into.is_even and len(places) > 1:  # MPICH's Allgatherv takes twice as long
        piece = MPI.BYTE.Create_contiguous(into.counts[0])
        spaced = piece.Create_resized(0, places[1]).Commit()
        comm.Allgather(MPI.IN_PLACE, (buffer, 1, spaced))
        spaced.Free()
        piece.Free()
    else:
        comm.Allgatherv(MPI.IN_PLACE, (buffer, into.counts, places, MPI.BYTE))
    ends.unpack(staged, into)
    return into.nbytes - out.nbytes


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
