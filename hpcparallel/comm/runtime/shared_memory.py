"""Memory that the ranks of a node share, and counters in it by which they wait for each other."""

from __future__ import annotations

import array
import contextlib
import importlib
import itertools
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...device.addresses import map_shared
from ...dtypes import Array
from . import control
from .context import CommContext
from .mpi import MPI

COUNTER_BYTES = 128  # a pair of cache lines, which processors fetch together
_ALIKE = -1

meet: Callable[[Array, int, bytes, int, int], int] | None = None
with contextlib.suppress(ImportError):  # installed without a C compiler
    meet = importlib.import_module("._counters", __package__).meet


class Segment(NamedTuple):
    """One part for each rank of a node. `starts` gives their offsets in `whole`, by the group's ranks.

    `own` is a mapping of its own, so it can outlive `whole`.
    """

    whole: Array
    own: Array
    starts: Mapping[int, int]


def share(
    context: CommContext, comm: MPI.Intracomm, ranks: Sequence[int], nbytes: int | None
) -> Segment | None:
    """Zeroed memory, or None on the whole node if any rank declines or fails. Collective, once agreed.

    It is a file with no name, so a killed job leaves nothing behind. Peers open it through /proc, which the
    kernel allows only to the same user. Its pages are reserved, so a shortage is no SIGBUS later.
    """
    with contextlib.ExitStack() as files:
        address = _create(files) if comm.rank == 0 and nbytes is not None else (0, 0, 0, 0)
        pages = 0 if nbytes is None else max(1, -(-nbytes // mmap.PAGESIZE))
        rows = control.allgather_ints(context, pages * mmap.PAGESIZE, *address, comm=comm)
        sizes, address, segment = rows[:, 0].tolist(), rows[0, 1:].tolist(), None
        if not all(sizes) or not address[0]:
            return None
        *starts, total = itertools.accumulate(sizes, initial=0)
        with contextlib.suppress(OSError):
            fd, start, size = _open(files, *address), starts[comm.rank], sizes[comm.rank]
            whole, own = map_shared(fd, 0, total), map_shared(fd, start, size)
            os.posix_fallocate(fd, start, size)  # each rank its own, so that they lie near its core
            segment = Segment(whole, own, dict(zip(ranks, starts, strict=True)))
        return segment if control.allgather_ints(context, segment is not None, comm=comm).all() else None


def _create(files: contextlib.ExitStack) -> Sequence[int]:
    """Where another process finds a new file, and how it recognises it. Zeros if none can be made."""
    with contextlib.suppress(OSError, AttributeError):  # not every build of Python has memfd_create
        files.callback(os.close, fd := os.memfd_create("hpcparallel"))
        os.fchmod(fd, 0o600)
        return os.getpid(), fd, *_identity(os.fstat(fd))
    return 0, 0, 0, 0


def _open(files: contextlib.ExitStack, pid: int, number: int, *identity: int) -> int:
    """In another container the same numbers may name another file, so look before opening it."""
    files.callback(os.close, handle := os.open(f"/proc/{pid}/fd/{number}", os.O_PATH))
    if _identity(os.fstat(handle)) != identity:
        raise OSError("the ranks see different processes")
    files.callback(os.close, fd := os.open(f"/proc/self/fd/{handle}", os.O_RDWR))
    return fd


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev % 2**63, status.st_ino % 2**63


class Meeting:
    """A point that this rank and `peers` pass again and again. Each has a counter at `offset` in its part.

    What a rank wrote before it arrived is visible to each peer that has seen it arrive. Iterating gives a
    peer that is late.
    """

    __slots__ = ("_meet", "_memory", "_offsets", "_outcome", "_own", "_peers", "_word", "count")

    def __init__(self, segment: Segment, offset: int, rank: int, peers: Sequence[int]) -> None:
        assert meet
        self._meet, self._memory, self._peers = meet, segment.whole, peers
        self._own = segment.starts[rank] + offset
        self._offsets = array.array("q", [segment.starts[peer] + offset for peer in peers]).tobytes()
        self.count, self._word, self._outcome = 0, 0, _ALIKE

    def arrive(self, word: int = 0) -> bool:
        """Arrive for the next time, and say whether the peers have too."""
        self.count, self._word = self.count + 1, word
        self._outcome = outcome = self._meet(self._memory, self._own, self._offsets, self.count, word)
        return outcome < 0

    def test(self) -> bool:
        if self._outcome >= 0:
            self._outcome = self._meet(self._memory, self._own, self._offsets, self.count, self._word)
        return self._outcome < 0

    @property
    def is_unanimous(self) -> bool:
        """Whether all arrived with one word. That can be told only where every rank waits for every other."""
        return self._outcome == _ALIKE

    def __iter__(self) -> Iterator[int]:
        if self._outcome >= 0:
            yield self._peers[self._outcome]
