"""The ranks of a group that lie on this rank's node, and the memory that they keep in common."""

from __future__ import annotations

from collections.abc import Sequence

from ...device.host import HostMemory
from . import shared_memory
from .agreement import check_collective
from .communicators import split_by_node
from .context import CommContext
from .liveness import translate
from .mpi import MPI
from .settings import cuda_aware_mpi, longest_wait, switch
from .shared_memory import COUNTER_BYTES, Meeting, Segment

BOARD_SLOT_BYTES = 64 << 10


class Board:
    """Where a group that lies on one node votes, and passes small blocks. Each rank has two slots.

    Every rank comes to every meeting. So when one fills a slot again, all have finished reading it.
    """

    def __init__(self, segment: Segment, rank: int) -> None:
        others = [peer for peer in segment.starts if peer != rank]
        self.vote, self.data = (Meeting(segment, at, rank, others) for at in (0, COUNTER_BYTES))
        self.starts = segment.starts
        # For each of the two slots: the bytes from rank 0's on, so that `starts` lead to the others'.
        self.slots = [segment.whole[2 * COUNTER_BYTES + turn * BOARD_SLOT_BYTES :] for turn in range(2)]
        self.own = [slots[self.starts[rank] :][:BOARD_SLOT_BYTES] for slots in self.slots]
        self.memories = [HostMemory(slots) for slots in self.slots]


class Node:
    """`ranks` are in the group's numbering, and `rank` is this one's place among them."""

    def __init__(self, context: CommContext) -> None:
        self._context, self._comm = context, MPI.Intracomm()
        self.rank = 0
        self.ranks: Sequence[int] = (context.rank,)
        self.shares_memory = self.stages_in_shared_memory = False
        self.board: Board | None = None
        self.rings: list[Segment | None] = []  # the one that blocking moves use, once one has asked for it

    def share(self, nbytes: int | None) -> Segment | None:
        """Memory with `nbytes` for this rank, if all on the node can have theirs. Collective, once agreed."""
        if not self.shares_memory:
            return None
        return shared_memory.share(self._context, self._comm or self._context.comm, self.ranks, nbytes)

    def join(self, shares_memory: bool, is_cuda_aware: bool) -> None:
        """Find the other ranks. Collective, once agreed."""
        context, self._comm = self._context, split_by_node(self._context)
        self.rank, self.ranks = self._comm.rank, translate(range(self._comm.size), self._comm, context.comm)
        self.shares_memory = shares_memory and len(self.ranks) > 1
        self.stages_in_shared_memory = self.shares_memory and not is_cuda_aware
        if len(self.ranks) == context.size:
            self._comm.free()  # MPI has room for only so many
            self.board = self.new_board()

    def new_board(self) -> Board | None:
        """For a group that lies on one node. Collective, once agreed."""
        segment = self.share(2 * (COUNTER_BYTES + BOARD_SLOT_BYTES) if shared_memory.meet else None)
        return segment and Board(segment, self._context.rank)

    def close(self) -> None:
        self._comm.free()
        self.board, self.rings = None, []


def open_context(comm: MPI.Intracomm, parent: CommContext | None) -> CommContext:
    """A context on a duplicate of `comm`, whose ranks have agreed on their settings. Collective."""
    context = CommContext(comm, parent)
    context.node = node = Node(context)
    with check_collective(context, "Group") as settings:
        longest_wait()
        checks, shares = switch("HPCPARALLEL_CHECK"), switch("HPCPARALLEL_SHARED_MEMORY")
        is_aware = cuda_aware_mpi()
        settings.update(HPCPARALLEL_CHECK=checks, HPCPARALLEL_SHARED_MEMORY=shares)
        settings.update(HPCPARALLEL_CUDA_AWARE_MPI=is_aware)
        settings.then(lambda: node.join(shares, is_aware))
    context.checks, context.parent = checks, None
    return context
