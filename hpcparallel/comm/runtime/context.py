"""A group's private communicators, and whether its ranks are still in step."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from ...errors import AbandonedError, ArgumentError, LayoutError
from ...layout import Layout
from ...layout.layout import as_layout
from ...layout.planner.move import SubMeshes
from ...layout.shapes import whole_number
from . import failures, threads
from .cache import WeightedCache
from .liveness import translate
from .mpi import MPI
from .progress import complete, poll_for
from .requests import Requests, buffers_within, post
from .shared_memory import NodeState
from .tags import NOTICE_TAG, Lease, Tags

_SECONDS_TO_SEND_NOTICES = 0.2

open_contexts: dict[CommContext, None] = {}

abandoned: set[CommContext] = set()
"""The contexts in which this rank gave up a call, and which have not recovered."""

retired: list[object] = []
"""What recovered contexts have left behind. It is never freed, because MPI may still refer to it."""

_unfinished_duplicates: dict[int, list[Any]] = {}
"""By a communicator's id: that communicator, and then the result of its Idup."""


class Polled(Protocol):
    def poll(self) -> None: ...


class CommContext:
    """The state behind a group.

    `comm` carries the calls that all ranks make in the same order, and wait for.

    `p2p_comm` carries what each rank starts in its own time. It also carries the votes, so that the vote of a
    rank that has dropped out of a call is never matched with that call's data. `parent` is the context, if
    any, whose call makes this one.
    """

    def __init__(self, comm: MPI.Intracomm, parent: Polled | None = None) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.identity = 0  # once the ranks have joined, a number that they share and no other context has
        self.is_wanted = False  # whether the user has its group; if any rank hasn't, a recovery closes it
        self.recoveries = 0
        self.limits_threads = not threads.are_free()
        self.bytes_received = 0
        self.tags = Tags()
        self.at_close: list[Callable[[], object]] = []
        self.at_recovery: list[Callable[[Exception], object]] = []
        self.connect(comm, parent)
        open_contexts[self] = None

    def connect(self, comm: MPI.Intracomm, parent: Polled | None) -> None:
        """Start on duplicates of `comm`, with nothing prepared. Collective over it."""
        self.comm = self.p2p_comm = comm
        self.parent = parent
        self.checks = True
        self.node = NodeState(self.rank)
        self.undelivered = 0  # the values that this rank put into channels, less those it took
        self.refusal: Callable[[], Exception] | None = None
        self.in_use: list[object] = []  # the buffers and requests of abandoned calls
        self.receives, self.collectives = Requests(), Requests()
        self.prepared = WeightedCache((1 << 17) + 64 * self.size)
        self.fused = WeightedCache((1 << 18) + 64 * self.size, 1024)
        self.kept_moves: dict[Hashable, Any] = {}  # unlike `prepared`, this has the same keys on all ranks
        self.differentiable_calls = 0  # how many `hp.torch` has made, which numbers them on all ranks alike
        self.subcomms: dict[SubMeshes, MPI.Intracomm] = {}
        self.leased_comms: list[tuple[weakref.ref[Lease], MPI.Intracomm]] = []
        self._hears_notices = False
        self.comm = self._duplicate(comm)
        self.p2p_comm = self._duplicate(self.comm)
        self._hears_notices = True

    def _duplicate(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        # After an interrupt, the ranks that had not yet come will join the old request, and not a new one.
        if len(started := _unfinished_duplicates.setdefault(id(comm), [comm])) == 1:
            post(started, comm.Idup)
        copy: MPI.Intracomm = started[1][0]
        try:
            complete(self, started[1][1], "the other ranks to make a communicator", copy, idle=True)
        except MPI.Exception:
            del _unfinished_duplicates[id(comm)]
            raise
        del _unfinished_duplicates[id(comm)]
        return copy

    @functools.cached_property
    def world_ranks(self) -> list[int]:
        """The number that each rank has in the job."""
        return translate(range(self.size), self.comm, MPI.COMM_WORLD)

    def check_rank(self, rank: Any, role: str) -> int:
        """Return `rank` as an int, or raise if the group doesn't have it."""
        number = rank if type(rank) is int else whole_number(rank, role, least=None)
        if not 0 <= number < self.size:
            raise ArgumentError(f"{role} is {number}, but the group has ranks 0 to {self.size - 1}.")
        return number

    def check_layout(self, layout: Any) -> Layout:
        """Return `layout`, or raise unless the group has all its ranks."""
        if as_layout(layout).mesh.highest_rank >= self.size:
            raise LayoutError(
                f"{layout!r} uses rank {layout.mesh.highest_rank}, but the group has {self.size} ranks.\n"
                'Start more ranks, or make a mesh that fits with group.mesh("x").'
            )
        return layout  # type: ignore[no-any-return]

    def require_usable(self) -> None:
        if self.refusal:
            raise self.refusal()
        if self.limits_threads:
            threads.check_this_one()

    def abandon(self, error: BaseException, what: object, *in_use: object) -> None:
        """Give up in the middle of a call: refuse all further ones, and tell the ranks that may be waiting.

        An error that all ranks raise together leaves them in step, and so changes nothing.
        """
        if self.size == 1 or failures.is_shared(error, self):
            return
        self.in_use.append((in_use, buffers_within(error)))
        abandoned.add(self)
        if not self.refusal:
            cause = failures.describe(error) | {"traceback": ""}
            cause["text"] = f"rank {self.rank} gave up waiting for {what}, after {cause['text']}"[:1000]
            self._revoke(cause)

    def revoke_for_recovery(self) -> None:
        """Release the ranks that wait for this one, which has left its calls to recover."""
        if self.size > 1 and not self.refusal:
            text = f"rank {self.rank} has called recover()."
            self._revoke(failures.describe(AbandonedError(text)))

    def poll(self) -> None:
        """Raise if any rank has abandoned the group. This also lets MPI advance the user's own requests."""
        if self.parent:
            self.parent.poll()
        if not self._hears_notices:
            return
        if self.refusal:
            raise self.refusal()
        status = MPI.Status()
        if message := self.p2p_comm.Improbe(MPI.ANY_SOURCE, NOTICE_TAG, status):
            message.Recv(data := bytearray(status.Get_count()))
            self._revoke(cause := json.loads(data))
            # A timeout stays a timeout, and a lack of memory a MemoryError.
            error = failures.rebuild(cause, _refusal(cause), None if cause["ours"] else AbandonedError)
            raise failures.as_echo(error)

    def _revoke(self, cause: dict[str, Any]) -> None:
        """Refuse further calls, and pass the notice on to a few ranks, so that none has to tell them all."""
        self.refusal = lambda: AbandonedError(_refusal(cause))
        abandoned.add(self)
        if self._hears_notices:
            distances = [sign << power for power in range(self.size.bit_length()) for sign in (1, -1)]
            peers = {(self.rank + distance) % self.size for distance in distances} - {self.rank}
            notice = json.dumps(cause).encode()
            self.in_use.append(sends := [self.p2p_comm.Isend(notice, peer, NOTICE_TAG) for peer in peers])
            poll_for(lambda: MPI.Request.Testall(sends), _SECONDS_TO_SEND_NOTICES)

    def close(self) -> None:
        """Free the communicators. All ranks must be in step."""
        for tidy in self.at_close:
            tidy()
        self.forget()
        self.node.close()
        leased = [comm for _, comm in self.leased_comms]
        for comm in (*self.subcomms.values(), *leased, self.p2p_comm, self.comm):
            comm.free()
        for held in (self.subcomms, self.leased_comms, self.kept_moves, self.at_close):
            held.clear()
        self.prepared.clear()
        self.fused.clear()

    def forget(self) -> None:
        del open_contexts[self]
        self.refusal, self._hears_notices = lambda: ArgumentError("The group has been closed."), False

    def retire(self) -> None:
        """Set aside all that MPI may still refer to, before `connect` replaces it."""
        self.recoveries += 1
        if self.in_use:  # a transfer may have been reading the ring
            retired.append((self.in_use, self.node.rings))


def describe_loss(count: int) -> str:
    return (
        f"{count:,} value{'s' * (count > 1)} put into channels {'were' if count > 1 else 'was'} never taken, "
        "and so lost.\nEach value is sent to one consumer, so have every consumer read to the end."
    )


def _refusal(cause: dict[str, Any]) -> str:
    return (
        f"The group's ranks are out of step, so it takes no more calls: {cause['text'].rstrip()}\n"
        "Call hp.world().recover() on every rank, or start the job again from its last checkpoint."
    )
