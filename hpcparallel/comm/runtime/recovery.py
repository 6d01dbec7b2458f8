"""Brings groups back into step, on new communicators.

MPI can't take back a collective that only some ranks have started. So the old communicators are left as they
are, never used again and never freed, and nothing that is still on them can reach a later call.
"""

from __future__ import annotations

import time
from collections import Counter

import numpy as np

from ...errors import AbandonedError, LaunchError
from . import control
from .communicators import among
from .context import CommContext, abandoned, open_contexts
from .mpi import MPI
from .node import join_ranks
from .progress import complete, drop_tasks, poll_for, wait_until

# A rank that is only a little behind finishes its call. After this, it is taken to be stuck.
_SECONDS_BEFORE_RELEASING = 1.0
# A collective that all ranks have started ends well within this, as a round has at most 64 MiB.
_SECONDS_FOR_A_ROUND = 2.0


class _Releaser:
    """What a rank polls while it waits for the others, who may themselves be waiting for it."""

    def __init__(self, contexts: list[CommContext]) -> None:
        self._contexts, self._start = contexts, time.monotonic()

    def poll(self) -> None:
        if time.monotonic() - self._start > _SECONDS_BEFORE_RELEASING:
            while self._contexts:
                self._contexts.pop().revoke_for_recovery()


def recover(context: CommContext, comm: MPI.Intracomm) -> None:
    """Renew a context, and every other whose ranks are all among its own. Collective over `comm`."""
    try:
        _recover(context, comm)
    except MPI.Exception as error:
        raise LaunchError(
            f"MPI failed to make new communicators, after {context.recoveries:,} recoveries and with "
            f"{len(open_contexts):,} groups open.\n"
            "Each recovery uses up two or more for each group. Start the job again."
        ) from error


def _recover(context: CommContext, comm: MPI.Intracomm) -> None:
    members = set(context.world_ranks)
    contexts = [each for each in open_contexts if members.issuperset(each.world_ranks)]
    meeting = CommContext(comm, _Releaser(list(contexts)))
    meeting.parent = None
    try:
        _renew(meeting, contexts)
    except BaseException as error:
        for each in (meeting, *contexts):
            each.abandon(error, "the other ranks in recover()")
        raise
    meeting.close()
    abandoned.difference_update([each for each in abandoned if members.issuperset(each.world_ranks)])


def _renew(meeting: CommContext, contexts: list[CommContext]) -> None:
    dropped = AbandonedError("This was in flight when the group recovered, and was dropped.\nStart it again.")
    for each in contexts:
        each.in_use += drop_tasks(each, dropped)
        for forget in each.at_recovery:
            forget(dropped)
    # This is also a barrier, after which no rank posts anything more on the old communicators.
    listed = control.allgather_json(meeting, [each.identity for each in contexts if each.is_wanted])
    holders = Counter(identity for identities in listed for identity in identities)
    _settle(meeting, contexts)
    places = {rank: place for place, rank in enumerate(meeting.world_ranks)}
    for each in sorted(contexts, key=lambda each: each.identity):
        each.retire()
        if holders[each.identity] == each.size:
            comm = among(meeting, [places[rank] for rank in each.world_ranks])
            each.connect(comm, meeting)
            comm.Free()
            join_ranks(each)
            # After an interrupted recovery, the ranks' counts may differ.
            each.recoveries = int(control.allreduce_ints(each, np.array([each.recoveries]), MPI.MAX)[0])
            each.tags.start_again(control.allreduce_ints(each, each.tags.held(), MPI.BOR))
        else:  # some ranks never finished making it, or are done with it
            each.forget()


def _settle(meeting: CommContext, contexts: list[CommContext]) -> None:
    """End the transfers that are under way, which would otherwise write into tensors later."""
    receives = [request for each in contexts for request in each.receives.unfinished()]
    for request in receives:
        request.Cancel()  # one that has begun to arrive completes instead
    wait_until(meeting, lambda: MPI.Request.Testall(receives), "the last messages before recover()")
    collectives = [request for each in contexts for request in each.collectives.unfinished()]
    poll_for(lambda: MPI.Request.Testall(collectives), _SECONDS_FOR_A_ROUND)
    complete(meeting, meeting.comm.Ibarrier(), "the other ranks in recover()")
