"""Makes communicators. MPI can split one only in a blocking call, and this module has all such calls."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...errors import ArgumentError, Error, also_a
from ...layout.planner.move import SubMeshes
from . import control, failures, watchdog
from .context import CommContext, open_contexts
from .mpi import MPI, exception_with_message
from .progress import lock, poll_for, timed_out, wait_until
from .requests import post
from .settings import longest_wait
from .tags import Lease

_WHAT = "the other ranks to make a communicator"
_MAX_SUBCOMMS = 16
_SECONDS_TO_FINISH = 1.0
_NEEDED_TO_OPEN_A_GROUP = 6  # a group keeps four at most, and MPI briefly makes more


@contextlib.contextmanager
def translate_no_room_errors() -> Iterator[None]:
    """Turn an MPI error within the block into one that says that there are too many communicators."""
    try:
        yield
    except MPI.Exception as error:
        raise error if isinstance(error, Error) else _no_room(error) from None


def require_room_for_group() -> None:
    """Raise unless MPI has room for another group.

    Not collective. MPI can't always undo a group that is half made, so this tries on this rank alone first.
    """
    with lock, translate_no_room_errors(), contextlib.ExitStack() as trial:
        for _ in range(_NEEDED_TO_OPEN_A_GROUP):
            trial.callback(MPI.COMM_SELF.Dup().Free)


def _no_room(cause: Exception) -> Error:
    return also_a(
        ArgumentError,
        exception_with_message(),
        f"MPI has room for no more communicators, with {len(open_contexts):,} groups open "
        f"({str(cause).splitlines()[-1]}).\nClose the groups and prepared moves that are no longer needed.",
    )


def subcomm(context: CommContext, submeshes: SubMeshes) -> MPI.Intracomm:
    """Return the communicator of this rank's submesh, or COMM_NULL outside the mesh.

    Collective, once agreed.
    """
    if submeshes.ranks == range(context.size):
        return context.comm
    known = context.subcomms
    if (comm := known.pop(submeshes, None)) is None:
        comm = split(context, submeshes.members(context.rank))
        if len(known) == _MAX_SUBCOMMS:
            known.pop(next(iter(known))).free()
    known[submeshes] = comm
    return comm


def leased_comm(context: CommContext, submeshes: SubMeshes, lease: Lease) -> MPI.Intracomm:
    """Make a communicator as `subcomm` does, but only for the holder of `lease`.

    MPI tells collectives apart only by their order, so moves that may overlap can't share one.

    Freeing one is collective, so this first frees those whose leases have ended on all ranks.
    """
    if leased := context.leased_comms:
        is_held = np.array([holder() is not None for holder, _ in leased], np.int32)
        is_held = control.allreduce_ints(context, is_held, MPI.MAX)
        for _, unused in itertools.compress(leased, is_held == 0):
            unused.free()
        leased[:] = itertools.compress(leased, is_held)
    try:
        comm = split(context, submeshes.members(context.rank))
    except MPI.Exception as error:
        refusal = ArgumentError(
            f"MPI has room for no more communicators, and the group's prepared moves hold {len(leased):,}.\n"
            "Close the moves and groups that are no longer needed."
        )
        raise failures.mark_shared(refusal, context) from error
    leased.append((weakref.ref(lease), comm))
    return comm


def split(context: CommContext, ranks: Sequence[int]) -> MPI.Intracomm:
    """Return a communicator of `ranks` in that order, or COMM_NULL on other ranks.

    Collective, once agreed.
    """
    rank = context.rank
    colour, key = (ranks[0], ranks.index(rank)) if rank in ranks else (MPI.UNDEFINED, 0)
    return _blocking(context, functools.partial(context.comm.Split, colour, key))


def among(context: CommContext, ranks: Sequence[int]) -> MPI.Intracomm:
    """Return a communicator of `ranks` in that order. Only they make this call, having just met."""
    with contextlib.ExitStack() as stack:
        stack.callback((everyone := context.comm.Get_group()).Free)
        stack.callback((members := everyone.Incl(ranks)).Free)
        stack.enter_context(_within_the_time_limit(context))
        return context.comm.Create_group(members)


def split_by_node(context: CommContext) -> MPI.Intracomm:
    """Return a communicator of the ranks that share this one's memory. Collective, once agreed."""
    return _blocking(context, functools.partial(context.comm.Split_type, MPI.COMM_TYPE_SHARED))


def _blocking(context: CommContext, call: Callable[[], MPI.Comm]) -> MPI.Intracomm:
    """Make a blocking call once all ranks are here. If one freezes in it, the watchdog ends the job."""
    arrival, made = list[MPI.Request](), list[MPI.Intracomm]()
    try:
        post(arrival, context.comm.Ibarrier)
        wait_until(context, arrival[0].Test, _WHAT)
        with _within_the_time_limit(context):
            post(made, call)
        return made[0]
    except MPI.Exception as error:  # there is no room for another, which all ranks find together
        raise failures.mark_shared(_no_room(error), context) from None
    except BaseException as error:
        # The others may be in the call already, where no notice can reach them.
        if arrival and not made and not context.refusal and poll_for(arrival[0].Test, _SECONDS_TO_FINISH):
            call()
        context.abandon(error, _WHAT, arrival)
        raise


def _within_the_time_limit(context: CommContext) -> contextlib.AbstractContextManager[None]:
    limit = longest_wait()
    return watchdog.ending_job_after(limit, f"hpcparallel: {timed_out(context, limit, _WHAT)}")
