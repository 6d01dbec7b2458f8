"""Opens a group's context: finds which of its ranks share a node, and gives them shared memory."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os

from ...device.addresses import map_shared
from . import control, shared_memory
from .agreement import check_collective
from .communicators import split_by_node
from .context import CommContext
from .liveness import translate
from .mpi import MPI
from .settings import cuda_aware_mpi, longest_wait, switch
from .shared_memory import (
    BOARD_SLOT_BYTES,
    COUNTER_BYTES,
    Board,
    Segment,
    create_file,
    open_file,
)

_serials = itertools.count(1)


def open_context(comm: MPI.Intracomm, parent: CommContext | None) -> CommContext:
    """Return a context on a duplicate of `comm`, once its ranks have agreed on their settings. Collective."""
    join_ranks(context := CommContext(comm, parent))
    return context


def join_ranks(context: CommContext) -> None:
    """Have the ranks of a newly connected context agree on their settings, and share memory. Collective."""
    with check_collective(context, "Group") as settings:
        longest_wait()
        checks, shares = switch("HPCPARALLEL_CHECK"), switch("HPCPARALLEL_SHARED_MEMORY")
        is_aware = cuda_aware_mpi()
        settings.update(HPCPARALLEL_CHECK=checks, HPCPARALLEL_SHARED_MEMORY=shares)
        settings.update(HPCPARALLEL_CUDA_AWARE_MPI=is_aware)
        settings.then(lambda: _join_node(context, shares, is_aware))
    context.checks, context.parent = checks, None


def _join_node(context: CommContext, shares_memory: bool, is_cuda_aware: bool) -> None:
    """Find the group's other ranks on this node. Collective, once agreed."""
    own = next(_serials) * MPI.COMM_WORLD.size + MPI.COMM_WORLD.rank
    context.identity, node = control.broadcast_json(context, context.identity or own, 0), context.node
    node.comm = split_by_node(context)
    node.rank, node.ranks = node.comm.rank, translate(range(node.comm.size), node.comm, context.comm)
    node.shares_memory = shares_memory and len(node.ranks) > 1
    node.stages_in_shared_memory = node.shares_memory and not is_cuda_aware
    if len(node.ranks) == context.size:
        node.comm.free()  # MPI limits the number of communicators
        node.board = new_board(context)


def new_board(context: CommContext) -> Board | None:
    """Make a board for a group that is on one node. Collective, once agreed."""
    segment = share_memory(context, 2 * (COUNTER_BYTES + BOARD_SLOT_BYTES) if shared_memory.meet else None)
    return segment and Board(segment, context.rank)


def share_memory(context: CommContext, nbytes: int | None) -> Segment | None:
    """Allocate zeroed memory that the node's ranks share, with `nbytes` for this rank.

    Collective, once agreed. If any rank passes None or fails, all ranks on the node get None.

    The memory is a file with no name, so a killed job leaves nothing behind. Peers open it through /proc,
    which the kernel allows only to the same user. Its pages are reserved, so a shortage can't cause a SIGBUS
    later.
    """
    if not context.node.shares_memory:
        return None
    comm, ranks = context.node.comm or context.comm, context.node.ranks
    with contextlib.ExitStack() as files:
        address = create_file(files) if comm.rank == 0 and nbytes is not None else (0, 0, 0, 0)
        pages = 0 if nbytes is None else max(1, -(-nbytes // mmap.PAGESIZE))
        rows = control.allgather_ints(context, pages * mmap.PAGESIZE, *address, comm=comm)
        sizes, address, segment = rows[:, 0].tolist(), rows[0, 1:].tolist(), None
        if not all(sizes) or not address[0]:
            return None
        *starts, total = itertools.accumulate(sizes, initial=0)
        with contextlib.suppress(OSError):
            fd, start, size = open_file(files, *address), starts[comm.rank], sizes[comm.rank]
            whole, own = map_shared(fd, 0, total), map_shared(fd, start, size)
            # Each rank reserves its own pages, to have them near its core.
            os.posix_fallocate(fd, start, size)
            segment = Segment(whole, own, dict(zip(ranks, starts, strict=True)))
        return segment if control.allgather_ints(context, segment is not None, comm=comm).all() else None
