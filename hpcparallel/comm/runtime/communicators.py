"""Making communicators. MPI can split one only in a blocking call, so this is the one place that has any."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

from ...layout.moves import Lines
from . import failures, watchdog
from .context import CommContext
from .mpi import MPI
from .progress import poll_for, timed_out, wait_until
from .settings import longest_wait

_MOST_SUBCOMMS = 16
_SECONDS_TO_FINISH = 1.0


def subcomm(context: CommContext, lines: Lines) -> MPI.Intracomm:
    """The communicator of this rank's line, or COMM_NULL outside the mesh. Collective, once agreed."""
    if lines.ranks == range(context.size):
        return context.comm
    known = context.subcomms
    if (comm := known.pop(lines, None)) is None:
        comm = split(context, lines.through(context.rank))
        if len(known) == _MOST_SUBCOMMS:
            known.pop(next(iter(known))).free()
    known[lines] = comm
    return comm


def background_comm(context: CommContext, lines: Lines) -> MPI.Intracomm:
    """Like `subcomm`, for calls that go on beside others. It lasts as long as the group."""
    if lines not in context.background_comms:
        context.background_comms[lines] = split(context, lines.through(context.rank))
    return context.background_comms[lines]


def split(context: CommContext, ranks: Sequence[int]) -> MPI.Intracomm:
    """A communicator of `ranks` in that order, or COMM_NULL on other ranks. Collective, once agreed."""
    rank = context.rank
    colour, key = (ranks[0], ranks.index(rank)) if rank in ranks else (MPI.UNDEFINED, 0)
    return _blocking(context, functools.partial(context.comm.Split, colour, key))


def split_by_node(context: CommContext) -> MPI.Intracomm:
    """A communicator of the ranks that share this one's memory. Collective, once agreed."""
    return _blocking(context, functools.partial(context.comm.Split_type, MPI.COMM_TYPE_SHARED))


def _blocking(context: CommContext, call: Callable[[], MPI.Comm]) -> MPI.Intracomm:
    """Make a blocking call once all ranks are here. If one freezes in it, the watchdog ends the job."""
    what, limit = "the other ranks to make a communicator", longest_wait()
    arrival, has_called = context.comm.Ibarrier(), False
    try:
        wait_until(context, arrival.Test, what)
        with watchdog.ending_job_after(limit, f"hpcparallel: {timed_out(context, limit, what)}"):
            has_called = True
            return cast("MPI.Intracomm", call())
    except MPI.Exception as error:  # there is no room for another, which all ranks find together
        raise failures.mark_shared(error, context) from None
    except BaseException as error:
        # The others may be in the call already, where no notice can reach them.
        if not has_called and not context.refusal and poll_for(arrival.Test, _SECONDS_TO_FINISH):
            call()
        context.abandon(error, what, arrival)
        raise
