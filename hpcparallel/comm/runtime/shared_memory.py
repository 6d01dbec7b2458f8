"""Memory that the ranks of a node share, and counters in it by which they wait for each other."""

from __future__ import annotations

import array
import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...device.host import HostMemory
from ...dtypes import Array
from .mpi import MPI

COUNTER_BYTES = 128  # a pair of cache lines, which processors fetch together
BOARD_SLOT_BYTES = 64 << 10
_ALIKE = -1

meet: Callable[[Array, int, bytes, int, int], int] | None = None
with contextlib.suppress(ImportError):  # it is missing if there was no C compiler
    meet = importlib.import_module("._counters", __package__).meet


class Segment(NamedTuple):
    """Shared memory with one part for each rank of a node.

    `starts` gives the offset of each rank's part in `whole`.

    `own` is this rank's part. It is mapped separately, so it can outlive `whole`.
    """

    whole: Array
    own: Array
    starts: Mapping[int, int]


def create_file(files: contextlib.ExitStack) -> Sequence[int]:
    """Create a file with no name, and return the numbers by which another process opens and recognises it.

    They are all 0 if no such file can be made.
    """
    with contextlib.suppress(OSError, AttributeError):  # not every build of Python has memfd_create
        files.callback(os.close, fd := os.memfd_create("hpcparallel"))
        os.fchmod(fd, 0o600)
        return os.getpid(), fd, *_identity(os.fstat(fd))
    return 0, 0, 0, 0


def open_file(files: contextlib.ExitStack, pid: int, number: int, *identity: int) -> int:
    """Open another process's file.

    In another container the same numbers may name another file, so its identity is checked first.
    """
    files.callback(os.close, handle := os.open(f"/proc/{pid}/fd/{number}", os.O_PATH))
    if _identity(os.fstat(handle)) != identity:
        raise OSError("the ranks see different processes")
    files.callback(os.close, fd := os.open(f"/proc/self/fd/{handle}", os.O_RDWR))
    return fd


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev % 2**63, status.st_ino % 2**63


class SharedBarrier:
    """A barrier that this rank and `peers` pass many times.

    Each has a counter at `offset` in its part of the segment.

    What a rank wrote before it arrived is visible to each peer that has seen it arrive. Iterating gives a
    peer that is late.
    """

    __slots__ = ("_late", "_meet", "_memory", "_offsets", "_outcome", "_own", "_peers", "_word", "count")

    def __init__(self, segment: Segment, offset: int, rank: int, peers: Sequence[int]) -> None:
        assert meet
        self._meet, self._memory, self._peers = meet, segment.whole, peers
        self._own = segment.starts[rank] + offset
        self._offsets = array.array("q", [segment.starts[peer] + offset for peer in peers]).tobytes()
        self.count, self._word, self._outcome = 0, 0, _ALIKE
        self._late = 0, 0  # the last count at which this rank had to wait, and the peer's position

    def arrive(self, word: int = 0) -> bool:
        """Arrive at the barrier once more, and return whether the peers have arrived too."""
        self.count, self._word = self.count + 1, word
        self._outcome = outcome = self._meet(self._memory, self._own, self._offsets, self.count, word)
        return outcome < 0

    def test(self) -> bool:
        if self._outcome >= 0:
            self._late = self.count, self._outcome
            self._outcome = self._meet(self._memory, self._own, self._offsets, self.count, self._word)
        return self._outcome < 0

    def latecomer(self) -> int | None:
        """Return the last peer that this rank waited for at this pass, if it had to wait."""
        count, position = self._late
        return self._peers[position] if count == self.count else None

    @property
    def is_unanimous(self) -> bool:
        """Whether all arrived with the same word. This is valid only if every rank waits for every other."""
        return self._outcome == _ALIKE

    def __iter__(self) -> Iterator[int]:
        if self._outcome >= 0:
            yield self._peers[self._outcome]


class Board:
    """Shared memory through which a group on one node votes and passes small blocks.

    Each rank has two slots, which it uses in turn.

    Every rank passes every barrier. So when a rank fills a slot again, all have finished reading it.
    """

    def __init__(self, segment: Segment, rank: int) -> None:
        others = [peer for peer in segment.starts if peer != rank]
        self.vote, self.data = (SharedBarrier(segment, at, rank, others) for at in (0, COUNTER_BYTES))
        self.starts = segment.starts
        # For each of the two slots, this is the memory from rank 0's slot on. `starts` gives the other ranks'
        # offsets in it.
        self.slots = [segment.whole[2 * COUNTER_BYTES + turn * BOARD_SLOT_BYTES :] for turn in range(2)]
        self.own = [slots[self.starts[rank] :][:BOARD_SLOT_BYTES] for slots in self.slots]
        self.memories = [HostMemory(slots) for slots in self.slots]


class NodeState:
    """The ranks of a group that are on this rank's node, and the memory that they share.

    `ranks` are in the group's numbering, and `rank` is this one's position among them. `comm` connects them,
    and is null if the whole group is on one node.
    """

    def __init__(self, rank: int) -> None:
        self.comm = MPI.Intracomm()
        self.rank = 0
        self.ranks: Sequence[int] = (rank,)
        self.shares_memory = self.stages_in_shared_memory = False
        self.board: Board | None = None
        self.rings: list[Segment | None] = []  # the ring of blocking moves, once a move has asked for it

    def close(self) -> None:
        self.comm.free()
        self.board, self.rings = None, []
