"""Queues from producers to consumers."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

from ...errors import AbandonedError, ArgumentError
from ...layout import Layout
from ..exchange.prepared import PreparedMove
from ..runtime.context import CommContext, open_contexts
from ..runtime.liveness import translate
from ..runtime.progress import Task, show_ranks, wait_until
from ..runtime.tags import Lease
from . import wire
from .mailbox import Mailbox, Receiving, seconds
from .tags import ack_tag, channel_tag

_VALUE, _TENSOR, _END = range(3)


class Carrier(Protocol):
    """A way for a channel to carry a value that is spread over its ranks.

    The methods take the `Channel`, and add their stages to `move`.
    """

    def carries(self, value: Any) -> bool: ...

    def announce(self, channel: Any, move: PreparedMove, value: Any) -> str:
        """Prepare to send this producer's share, and return what the consumers must know of it."""

    def expect(self, channel: Any, move: PreparedMove, notices: Mapping[int, str]) -> Any:
        """Prepare to receive what the producers announced, and return the value that the move fills."""


carriers: list[Carrier] = []
"""The tensor package adds the carrier of ShardedTensor to this list."""


class ChannelBase:
    """All of `Channel` except its `group`, which this layer can't name because groups are built on it."""

    def __init__(
        self,
        mailbox: Mailbox,
        lease: Lease,
        producers: Sequence[int],
        consumers: Sequence[int],
        depth: int,
        layout: Layout | None,
    ) -> None:
        self.producers, self.consumers, self.depth = producers, consumers, depth
        self.layout, self._mailbox, self._context, self._lease = layout, mailbox, mailbox.context, lease
        self._tag, self._ack_tag = channel_tag(lease.number), ack_tag(lease.number)
        self._sending: list[Task] = []
        self._closed, self._recoveries = False, self._context.recoveries
        # For each value that was put, the consumers' acknowledgements.
        self._untaken: list[list[Receiving]] = []
        self._turns = deque(consumers)
        if self._context.rank in producers:
            self._turns.rotate(-producers.index(self._context.rank))
        self._open = set(producers)
        self._notices: dict[int, tuple[int, str]] = {}  # the announcements of the next tensor, by producer

    def put(self, value: Any, *, timeout: float | None = None) -> None:
        """Add a copy of a value to the queue.

        Not collective, except that all producers put a ShardedTensor together. This first waits while
        `depth` of this producer's values are untaken.

        Parameters
        ----------
        value : object
            A ShardedTensor that the producers hold, or any value that `Group.send` takes.
        timeout : float, optional
            The seconds to wait for room before raising `WaitTimeoutError`. The default is
            HPCPARALLEL_TIMEOUT.
        """
        self._require(self.producers, "put into")
        if self._closed:
            raise ArgumentError("This producer has closed the channel, and can put nothing more into it.")
        self._raise_failed_sends()
        if not self._has_room():
            awaited = {rank for acks in self._untaken for ack in acks for rank in ack.sources}
            what = "room in a channel"
            wait_until(self._context, self._has_room, what, awaited, idle=True, timeout=seconds(timeout))
        if carrier := next((carrier for carrier in carriers if carrier.carries(value)), None):
            takers = self._put_tensor(carrier, value)
        else:
            packet, takers = wire.pack(value), [self._least_busy()]
            self._mailbox.send(packet, takers[0], self._tag, _VALUE, snapshot=True)
        self._untaken.append([self._mailbox.receive((rank,), self._ack_tag, "") for rank in takers])
        if not carrier or self._context.rank == self.producers[0]:  # a tensor counts once for each consumer
            self._context.undelivered += len(takers)
        self._mailbox.push()

    def close(self) -> None:
        """Tell the consumers that this producer has no more values.

        Not collective. On a rank that is not a producer, this does nothing.
        """
        is_current = self._recoveries == self._context.recoveries
        if self._context.rank in self.producers and not self._closed and is_current:
            self._raise_failed_sends()
            self._closed = True
            for rank in self.consumers:
                self._mailbox.send(wire.pack(None), rank, self._tag, _END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # after a failure, consumers must not think that they got everything
            self.close()

    def __iter__(self) -> Iterator[Any]:
        self._require(self.consumers, "read from")
        return self

    def __next__(self) -> Any:
        """Return the next value for this consumer, or stop once every producer has closed."""
        self._require(self.consumers, "read from")
        while awaited := self._open - self._notices.keys():
            receiving = self._mailbox.receive(awaited, self._tag, "a value from a channel")
            value, producer = receiving.wait_or_withdraw(None), receiving.source
            assert producer is not None
            if receiving.ticket == _VALUE:
                self._acknowledge([producer])
                return value
            if receiving.ticket == _END:
                self._open.remove(producer)
            else:
                self._notices[producer] = value
        if self._notices:
            return self._take_tensor()
        raise StopIteration

    def _require(self, ranks: Sequence[int], action: str) -> None:
        if self._recoveries != self._context.recoveries:
            raise AbandonedError("This channel ended when its group recovered.\nMake a new one.")
        if self._context.rank not in ranks:
            raise ArgumentError(
                f"rank {self._context.rank} can't {action} this channel: only {show_ranks(ranks)} can."
            )

    def _has_room(self) -> bool:
        self._untaken = [acks for acks in self._untaken if not all(ack.test() for ack in acks)]
        return len(self._untaken) < self.depth

    def _least_busy(self) -> int:
        load = Counter(rank for acks in self._untaken for ack in acks for rank in ack.sources)
        rank = min(self._turns, key=load.__getitem__)
        self._turns.remove(rank)
        self._turns.append(rank)
        return rank

    def _acknowledge(self, producers: Sequence[int]) -> None:
        for producer in producers:
            self._mailbox.send(wire.pack(None), producer, self._ack_tag)
        self._context.undelivered -= 1

    def _put_tensor(self, carrier: Carrier, value: Any) -> Sequence[int]:
        move = PreparedMove(self._context, "a tensor to be taken", self._lease)
        move.may_snapshot = move.snapshot = move.is_synchronous = True
        move.is_collective = False  # the consumers may never take it
        packet = wire.pack((carriers.index(carrier), carrier.announce(self, move, value)))
        try:
            for rank in self.consumers:
                self._mailbox.send(packet, rank, self._tag, _TENSOR)
            self._sending.append(move.start())
        except BaseException as error:  # some consumers have been promised data
            self._context.abandon(error, move.what, move)
            raise
        self._raise_failed_sends()
        return self.consumers

    def _raise_failed_sends(self) -> None:
        self._sending = [task for task in self._sending if not task.done or task.error]
        for task in self._sending:
            if task.error:
                raise task.error

    def _take_tensor(self) -> Any:
        """Receive the tensor that the producers announced.

        If there is no memory for it, it stays in the channel.
        """
        move = PreparedMove(self._context, "a tensor from a channel", self._lease)
        kind, _ = next(iter(self._notices.values()))
        tensor = carriers[kind].expect(
            self, move, {rank: notice for rank, (_, notice) in self._notices.items()}
        )
        self._notices = {}
        move.run()
        self._acknowledge(self.producers)
        return tensor


def undelivered_within(context: CommContext) -> int:
    """Return this rank's count of undelivered values, in channels among a group's ranks.

    The counts of all ranks add up to the total.
    """
    return sum(other.undelivered for other in _holding_values_within(context))


def write_off_undelivered(context: CommContext) -> None:
    """Forget the undelivered values, so that the job doesn't fail because of them.

    This is for an error or a stop that all of a group's ranks raise.
    """
    for other in _holding_values_within(context):
        other.undelivered = 0


def _holding_values_within(context: CommContext) -> list[CommContext]:
    return [
        other
        for other in open_contexts
        if other.undelivered and min(translate(range(other.size), other.comm, context.comm)) >= 0
    ]
