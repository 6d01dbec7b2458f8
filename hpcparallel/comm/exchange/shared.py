"""The transports over shared memory: straight into the targets, or through the `Board` for small blocks."""

from __future__ import annotations

import heapq
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...device.host import HostMemory, table_of
from ...device.memory import Memory, Reused, Strided, coalesce_views, shifted
from ...layout.planner.move import Move
from ...layout.planner.transfer import Transfer, View
from ...layout.shapes import c_strides
from ..runtime.context import CommContext
from ..runtime.observers import Traffic, data_traffic, observers, record
from ..runtime.progress import Steps
from ..runtime.shared_memory import COUNTER_BYTES, Board, Segment, SharedBarrier
from .reductions import Reduction
from .schedule import Lists, RoundSchedule, Strides, copies_of
from .transport import Route, Transport

TARGET_OFFSET = 2 * COUNTER_BYTES
"""The offset, in a rank's part of a segment, of what follows the counters of a `Push`."""

# This much of the source stays in a core's cache while its elements go to several targets.
_BYTES_READ_TOGETHER = 512 << 10
# This is lower than for a private block, because the cache lines of a shared target move between cores.
_MIN_BYTES_PAST_CACHE = 3 << 20
_MIN_PIECE = 16 << 10
_ROWS_IN_TABLE = 4096
# The cache's unit of weight is one part of a shard, which takes about the memory of this many table rows.
_ROWS_IN_A_WEIGHT = 64


class _Table(NamedTuple):
    table: bytes
    weight: int
    staging: tuple[int, ...] = ()


class Push(Transport):
    """A transport in which each rank writes straight into the targets on its node, with one copy.

    A rank writes only to peers that have started this run, and ends only when its senders have finished.
    So between runs, a target is its owner's alone. Unlike other transports, this belongs to one move.
    """

    def __init__(self, context: CommContext, move: Move, segment: Segment, itemsize: int) -> None:
        rank, starts = context.rank, segment.starts
        sends = [sent for sent in move.sends(rank) if sent.peer in starts]
        receives = [got for got in move.receives(rank) if got.peer in starts]
        self._started = SharedBarrier(segment, 0, rank, [sent.peer for sent in sends])
        self._finished = SharedBarrier(segment, COUNTER_BYTES, rank, [got.peer for got in receives])
        self._traffic = _traffic(sends, receives, itemsize)
        self._transfers = sorted([move.keeps(rank), *sends], key=lambda one: (one.peer - rank) % context.size)

    @abstractmethod
    def _write(self, source: Memory) -> None:
        """Make the copies of `_transfers`, and return when they are finished."""

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        started, finished = self._started, self._finished
        target.synchronize()  # the user's kernels may still be reading it
        if not started.arrive() or observers:
            yield started.test, started
        self._write(source)
        if not finished.arrive() or observers:
            yield finished.test, finished
        record(route.context, route.what, self._traffic)


class Direct(Push):
    """A push into host targets, which lie in `segment`."""

    def __init__(
        self, context: CommContext, move: Move, segment: Segment, source: Strides, itemsize: int
    ) -> None:
        super().__init__(context, move, segment, itemsize)
        self._targets, starts, transfers = segment.whole, segment.starts, self._transfers
        self._past_cache = move.largest * itemsize >= _MIN_BYTES_PAST_CACHE
        limit = max(1, max(_BYTES_READ_TOGETHER // len(transfers), _MIN_PIECE) // itemsize)

        def copies(sent: Transfer) -> Iterator[tuple[Strided, Strided]]:
            target = c_strides(move.index_map.target_shape(move.target.local_shape(sent.peer)), itemsize)
            for pairs in copies_of(sent, source, target, itemsize, limit, list):
                yield from (
                    (theirs, shifted(ours, starts[sent.peer] + TARGET_OFFSET)) for theirs, ours in pairs
                )

        def make(_: Lists) -> Iterator[_Table]:
            pairs = heapq.merge(
                *map(copies, transfers), key=lambda pair: pair[0].offset // _BYTES_READ_TOGETHER
            )
            while rows := list(itertools.islice(pairs, _ROWS_IN_TABLE)):
                yield _Table(table_of(rows), len(rows) // _ROWS_IN_A_WEIGHT)

        self._tables = RoundSchedule(make, context.size)

    def _write(self, source: Memory) -> None:
        assert isinstance(source, HostMemory)
        for table, _, _ in self._tables:
            source.copy_out(table, self._targets, self._past_cache)


class AcrossBoard(Transport):
    """A transport in which each rank copies its whole shard to the board, and reads what it needs there.

    The ranks pass one barrier.
    """

    def __init__(
        self, context: CommContext, move: Move, board: Board, strides: tuple[Strides, Strides], itemsize: int
    ) -> None:
        rank, (source, target) = context.rank, strides
        kept, sends, receives = move.keeps(rank), list(move.sends(rank)), list(move.receives(rank))
        self._traffic = _traffic(sends, receives, itemsize)
        self._shard: Reused[Strided] = Reused()
        if sends or kept.size:
            shape = move.index_map.source_shape(move.source.local_shape(rank))
            self._shard += coalesce_views(itemsize, View(0, shape, source))
        self._copies: Reused[tuple[Strided, Strided]] = Reused()
        for got in (kept, *receives) if kept.size else receives:
            packed = c_strides(move.index_map.source_shape(move.source.local_shape(got.peer)), itemsize)
            for pairs in copies_of(got, packed, target, itemsize, got.size, list):
                self._copies += ((shifted(theirs, board.starts[got.peer]), ours) for theirs, ours in pairs)
        self._nbytes = sum(ours.nbytes for _, ours in self._copies)
        self.weight = 1 + len(self._copies) + len(sends)

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        return 0 if type(target) is HostMemory else self._nbytes

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        board = route.board
        assert board
        barrier = board.data
        slot = barrier.count % 2
        if type(source) is HostMemory:
            source.pack(self._shard, board.own[slot])
        else:
            source.synchronize()
            source.pack(self._shard, board.own[slot])
            source.synchronize()
        if not barrier.arrive() or observers:
            yield barrier.test, barrier
        if type(target) is HostMemory:
            target.copy_from(board.memories[slot], self._copies)
        elif self._copies:
            board.memories[slot].pack([theirs for theirs, _ in self._copies], route.staging)
            target.synchronize()
            target.unpack(route.staging, [ours for _, ours in self._copies])
            target.synchronize()
        record(route.context, route.what, self._traffic)


class BoardAllreduce(Transport):
    """An Allreduce through the board.

    Every rank combines the addends in the same order, so all get the same bits.
    """

    def __init__(
        self, context: CommContext, move: Move, strides: tuple[Strides, Strides], how: Reduction
    ) -> None:
        whole, itemsize = move.keeps(context.rank), how.dtype.itemsize
        self._addend = Reused(coalesce_views(itemsize, view)[0] for view in whole.source_views(strides[0]))
        self._total = Reused(coalesce_views(itemsize, view)[0] for view in whole.target_views(strides[1]))
        self._how, self._shape = how, (context.size, whole.size)
        others = {peer: whole.size * itemsize for peer in range(context.size) if peer != context.rank}
        self._traffic = data_traffic(others, others)

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        return self._shape[1] * self._how.dtype.itemsize

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        board, how = route.board, self._how
        assert board
        barrier = board.data
        slot = barrier.count % 2
        source.synchronize()
        source.pack(self._addend, board.own[slot])
        source.synchronize()
        if not barrier.arrive() or observers:
            yield barrier.test, barrier
        addends = np.ndarray(
            self._shape, how.dtype, board.slots[slot], 0, (board.starts[1], how.dtype.itemsize)
        )
        how.combine_rows(addends, np.ndarray(self._shape[1], how.dtype, route.staging))
        target.synchronize()
        target.unpack(route.staging, self._total)
        target.synchronize()
        record(route.context, route.what, self._traffic)


def _traffic(sends: Iterable[Transfer], receives: Iterable[Transfer], itemsize: int) -> Traffic:
    sent, received = ({each.peer: each.size * itemsize for each in way} for way in (sends, receives))
    return data_traffic(sent, received)
