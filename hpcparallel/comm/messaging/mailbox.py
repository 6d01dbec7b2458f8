"""Sends and receives values.

All envelopes share one MPI tag and are matched here, and large tensors follow.
"""

from __future__ import annotations

import contextlib
import enum
import math
import numbers
import sys
from collections import deque
from collections.abc import Collection
from typing import Any, TypeAlias

from ...device import blocks
from ...device.blocks import Block
from ...errors import ArgumentError, MismatchError
from ..runtime.context import CommContext
from ..runtime.mpi import MPI
from ..runtime.observers import record_message
from ..runtime.progress import Task, background, lock, poll_for, wait_until
from ..runtime.requests import post
from ..runtime.tags import ENVELOPE_TAG, Lease
from . import destinations, wire
from .matching import Arrived, Posted
from .payloads import Payload
from .wire import Envelope, Packet

_MAX_UNFINISHED_SENDS = 1024
_MAX_EAGER_BYTES = 512  # every MPI sends this many bytes in one piece
_SECONDS_TO_PUSH = 0.002
# Data that is arriving gets at least this long for each chunk, however short the timeout.
_SECONDS_OF_A_STALL = 0.5


class AnySource(enum.Enum):
    ANY = "any"

    def __repr__(self) -> str:
        return "hp.ANY"


ANY = AnySource.ANY
Sources: TypeAlias = Collection[int]


class Sending:
    """A send that `Group.isend` has started.

    Not collective. Leave the value's arrays unchanged until `wait` returns.
    """

    def __init__(self, task: Task | None, mailbox: Mailbox | None = None) -> None:
        self._task, self._mailbox = task, mailbox

    def test(self) -> bool:
        """Return whether `wait` would return at once.

        Not collective.

        Returns
        -------
        bool
        """
        return self._task is None or self._task.advance()

    def wait(self) -> None:
        """Wait until the value's arrays may be changed again.

        Not collective.
        """
        if self._task:
            self._task.wait()
        elif self._mailbox and self._mailbox.unfinished:
            self._mailbox.push()


class _Arrival:
    __slots__ = ("envelope", "source", "tag", "task", "tensors")

    def __init__(self, source: int, envelope: Envelope) -> None:
        self.source, self.tag, self.envelope, self.tensors = source, envelope.tag, envelope, envelope.tensors
        self.task: Task | None = None


class Receiving:
    """A receive that `Group.irecv` has started.

    Not collective.

    Attributes
    ----------
    source : int or None
        The rank that sent the message, or None until a message has been matched.
    """

    __slots__ = (
        "_arrival",
        "_device",
        "_error",
        "_is_met",
        "_mailbox",
        "_out",
        "_result",
        "_targets",
        "source",
        "sources",
        "tag",
        "what",
    )

    def __init__(
        self, mailbox: Mailbox, sources: Sources, tag: int, what: str, out: Any, device: str | None
    ) -> None:
        self._mailbox, self.sources, self.tag, self.what = mailbox, sources, tag, what
        self._out, self._device = out, device
        self.source: int | None = None
        self._arrival: _Arrival | None = None
        self._is_met = False  # set last, as another thread may be in the middle of `meet`
        self._targets: list[Block | None] | None = None
        self._error: Exception | None = None
        self._result: tuple[Any] | None = None

    def test(self) -> bool:
        """Return whether `wait` would return at once.

        Not collective.

        Returns
        -------
        bool
        """
        with lock:
            task = self._is_matched() and self._arrival and self._arrival.task
            return task.advance() if task else self._is_met

    def wait(self, *, timeout: float | None = None) -> Any:
        """Wait for the value, and return it.

        Not collective.

        Parameters
        ----------
        timeout : float, optional
            If nothing arrives for this many seconds, `WaitTimeoutError` is raised and the receive stays
            posted. The default is HPCPARALLEL_TIMEOUT.

        Returns
        -------
        object
        """
        return self._wait(timeout, True)

    def wait_or_withdraw(self, timeout: float | None) -> Any:
        """Internal: wait as `wait` does, but consume nothing if the wait is given up."""
        try:
            # Data that has begun to arrive in `out` can't be taken back, so it is waited for.
            return self._wait(timeout, self._out is None)
        except BaseException:
            if not self.cancel() and self._arrival and not self._error:
                self._give_back(self._arrival)
            raise

    def cancel(self) -> bool:
        """Withdraw the receive, unless it has already matched a message.

        Not collective.

        Returns
        -------
        bool
            Whether it was withdrawn.
        """
        return self._mailbox.withdraw(self)

    @property
    def ticket(self) -> int:
        """Internal: the number that the sender put beside the tag, or 0 before a match."""
        return self._arrival.envelope.ticket if self._arrival else 0

    def meet(self, arrival: _Arrival) -> bool:
        """Internal: start to receive a message, and return whether it fits.

        One that doesn't fit stays in the mailbox.
        """
        self._arrival, self.source = arrival, arrival.source
        header = arrival.envelope.header
        try:
            if self._out is not None:
                self._targets = destinations.targets_in(self._out, header, arrival.source)
            if arrival.tensors is None:
                self._fetch(arrival, self._targets or [None] * len(header.tensors), self._device)
        except Exception as error:
            self._error = error
            if arrival.tensors is None and isinstance(error, MismatchError):
                # Receive it anyway if possible, so that the sender isn't left waiting.
                with contextlib.suppress(MemoryError):
                    self._fetch(arrival, [None] * len(header.tensors), "cpu")
        self._is_met = True
        return self._error is None

    def _fail(self, error: Exception) -> None:
        self._error, self._is_met = error, True

    def _is_matched(self) -> bool:
        if not self._is_met:
            self._mailbox.advance()
        return self._is_met

    def _wait(self, timeout: float | None, may_stall: bool) -> Any:
        if self._result is None:
            context, timeout = self._mailbox.context, timeout if timeout is None else seconds(timeout)
            wait_until(
                context,
                self._is_matched,
                self.what,
                self.sources,
                idle=True,
                timeout=timeout,
                latecomer=lambda: self.source,
            )
            if self._arrival is None:
                raise self._error or AssertionError
            if task := self._arrival.task:
                task.wait(max(timeout, _SECONDS_OF_A_STALL) if may_stall and timeout is not None else None)
            self._result = (self._value(self._arrival),)
        return self._result[0]

    def _give_back(self, arrival: _Arrival) -> None:
        """Return a message to the mailbox for a later receive.

        If its data has begun to arrive in `out`, that is impossible, and the group is abandoned.
        """
        if self._out is None or not arrival.task:
            self._mailbox.put_back(arrival)
        else:
            self._mailbox.context.abandon(sys.exception() or Exception(), self.what, arrival)

    def _fetch(self, arrival: _Arrival, targets: list[Block | None], device: str | None) -> None:
        specs, context = arrival.envelope.header.tensors, self._mailbox.context
        tensors = [
            destinations.allocate(spec, device) if target is None else target
            for spec, target in zip(specs, targets, strict=True)
        ]
        payload = Payload(context, Lease(arrival.envelope.payload_tag), arrival.source, tensors, sends=False)
        arrival.tensors, arrival.task = tensors, payload.start()

    def _value(self, arrival: _Arrival) -> Any:
        if self._error:
            raise self._error
        header, tensors = arrival.envelope.header, arrival.tensors or []
        if self._targets or self._device or header.has_device_data or arrival.task:
            targets = self._targets or [None] * len(tensors)
            tensors = [self._placed(*each) for each in zip(tensors, header.tensors, targets, strict=True)]
        return wire.assemble(header.tree, iter(tensors))

    def _placed(self, tensor: Block, spec: wire.TensorSpec, target: Block | None) -> Block:
        if target is None:
            return destinations.placed(tensor, spec, self._device)
        if target is not tensor:
            blocks.assign(target, tensor)
        return target


class Mailbox:
    """One rank's sends, receives and unread messages in a group.

    Users' tags are 0 and up, and the runtime's own are negative.
    """

    is_moving_data = False

    def __init__(self, context: CommContext) -> None:
        self.context = context
        self._status = MPI.Status()
        self._copied = Sending(None, self)
        self._empty()
        context.at_close.append(self._discard_arrivals)
        context.at_recovery.append(self._drop_all)

    def _empty(self) -> None:
        self._posted, self._arrived = Posted[Receiving](), Arrived[_Arrival]()
        # The envelopes that are still arriving.
        self._incoming: dict[int, deque[tuple[MPI.Request, bytearray]]] = {}
        self.unfinished: deque[MPI.Request] = deque()
        self._unheeded: MPI.Request | None = None  # a send that `push` has waited for in vain

    def _drop_all(self, error: Exception) -> None:
        with lock:
            background.pop(self, None)
            for receiving in self._posted:
                receiving._fail(error)
            self.context.in_use += [*self._incoming.values(), *self.unfinished]
            self._empty()

    def send(self, packet: Packet, dst: int, tag: int, ticket: int = 0, *, snapshot: bool = False) -> Sending:
        """Start sending. A small value is copied at once, as is a large one with `snapshot`."""
        context = self.context
        if context.refusal or context.limits_threads:
            context.require_usable()
        if dst == context.rank:
            arrival = _Arrival(dst, wire.unseal(bytearray(wire.seal(packet, tag, ticket))))
            with lock:
                self._deliver(arrival)
            return self._copied
        if len(self.unfinished) >= _MAX_UNFINISHED_SENDS:
            wait_until(context, self._has_room, "earlier messages to be read")
        if packet.nbytes <= wire.MAX_INLINE:
            self._post(wire.seal(packet, tag, ticket), dst)
            return self._copied
        tensors = [blocks.copy_to(tensor, "cpu") for tensor in packet.tensors] if snapshot else packet.tensors
        lease = self._lease(dst)
        payload, envelope = (
            Payload(context, lease, dst, tensors, sends=True),
            wire.seal(packet, tag, ticket, lease.tag),
        )
        try:
            self._post(envelope, dst)
            return Sending(payload.start())
        except BaseException as error:  # the receiver may have been promised data
            context.abandon(error, payload.what, payload)
            raise

    def push(self) -> None:
        """Give small messages a moment to leave, since some MPIs send them only within an MPI call.

        If the receiver is busy, this waits only once, and not again for each message.
        """
        unfinished = self.unfinished
        if (
            unfinished
            and unfinished[0] is not self._unheeded
            and not poll_for(self._has_sent_all, _SECONDS_TO_PUSH)
        ):
            self._unheeded = unfinished[0]

    def receive(
        self, sources: Sources, tag: int, what: str, out: Any = None, device: str | None = None
    ) -> Receiving:
        self.context.require_usable()
        receiving = Receiving(self, sources, tag, what, out, device)
        with lock:
            if not self._arrived.queues or not (arrival := self._arrived.first_for(tag, sources)):
                self._posted.add(receiving)
                background[self] = None
            elif receiving.meet(arrival):
                self._arrived.remove(arrival)
        return receiving

    def withdraw(self, receiving: Receiving) -> bool:
        with lock:
            was_posted = self._posted.remove(receiving)
            if not self._posted.queues:
                background.pop(self, None)
        return was_posted

    def put_back(self, arrival: _Arrival) -> None:
        with lock:
            self._deliver(arrival, first=True)

    def advance(self) -> bool:
        """Receive the next envelope, and return whether there was one.

        This never waits for the rest of an envelope that has begun to arrive.
        """
        comm, status = self.context.p2p_comm, self._status
        with lock:
            if self._incoming and self._take_in():
                return True
            if (message := comm.Improbe(MPI.ANY_SOURCE, ENVELOPE_TAG, status)) is None:
                return False
            try:
                source, data = status.Get_source(), bytearray(status.Get_count())
                if len(data) <= _MAX_EAGER_BYTES and not self._incoming:
                    message.Recv(data)
                    self._open(source, data)
                else:
                    self._incoming.setdefault(source, deque()).append((message.Irecv(data), data))
                    self._take_in()
            except BaseException as error:  # the message would be lost
                self.context.abandon(error, "a message")
                raise
        return True

    def _take_in(self) -> bool:
        """Deliver one envelope that has fully arrived and is the oldest from its sender, if there is one."""
        for source, queue in self._incoming.items():
            if queue[0][0].Test():
                self._open(source, queue.popleft()[1])
                if not queue:
                    del self._incoming[source]
                return True
        return False

    def _open(self, source: int, data: bytearray) -> None:
        record_message(self.context, source, 0, len(data))
        self._deliver(_Arrival(source, wire.unseal(data)))

    def _deliver(self, arrival: _Arrival, first: bool = False) -> None:
        while receiving := self._posted.take_first(arrival.tag, arrival.source):
            if not self._posted.queues:
                background.pop(self, None)
            if receiving.meet(arrival):
                return
        self._arrived.add(arrival, first)

    def _lease(self, dst: int) -> Lease:
        tags = self.context.tags
        if lease := tags.lease_single(dst):
            return lease
        leases: list[Lease] = []

        def has_one() -> bool:
            leases.extend(filter(None, [tags.lease_single(dst)]))
            return bool(leases)

        wait_until(
            self.context, has_one, f"one of {len(tags.single):,} earlier messages to be received", (dst,)
        )
        return leases[0]

    def _post(self, envelope: bytes, dst: int) -> None:
        unfinished = self.unfinished
        post(unfinished, self.context.p2p_comm.Isend, envelope, dst, ENVELOPE_TAG)
        while unfinished and unfinished[0].Test():
            unfinished.popleft()
        record_message(self.context, dst, len(envelope), 0)

    def _has_sent_all(self) -> bool:
        self.advance()  # the receiver may be sending too
        while self.unfinished and self.unfinished[0].Test():
            self.unfinished.popleft()
        return not self.unfinished

    def _has_room(self) -> bool:
        return self._has_sent_all() or len(self.unfinished) < _MAX_UNFINISHED_SENDS

    def _discard_arrivals(self) -> None:
        """Receive and drop all unread messages.

        MPI might otherwise give them to a later communicator, or complain of them at the end.
        """
        with lock:
            self._posted.clear()
            background.pop(self, None)

        def is_drained() -> bool:
            while self.advance():
                self._arrived.clear()
            return self._has_sent_all() and not self._incoming

        poll_for(is_drained, _SECONDS_OF_A_STALL)


def seconds(timeout: Any) -> float | None:
    """Check a `timeout` argument, and return it as a float or None."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 <= float(timeout) <= math.inf):
        raise ArgumentError(f"timeout must be a number of seconds, at least 0, not {timeout!r}.")
    return None if timeout is None else float(timeout)
