"""Queues from producers to consumers."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from .. import dtypes
from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError, LayoutError, MismatchError
from ..layout import Layout, Shape, plan
from ..layout import layout as layouts
from ..layout.moves import Move
from . import wire
from .link import Link, open_links
from .messages import Mailbox, Receiving, seconds
from .movement import stream_steps
from .roll_call import translate
from .tags import channel_tag, taken_tag
from .waiting import Task, drive, show_ranks, wait_until

if TYPE_CHECKING:
    from .groups import Group

_VALUE, _TENSOR, _END = range(3)


class Sharded:
    """What a channel needs of a ShardedTensor, which subclasses this and so makes itself known."""

    implementation: ClassVar[type[Sharded]]

    shape: Shape
    layout: Layout
    group: Group

    def __init_subclass__(cls) -> None:
        Sharded.implementation = getattr(Sharded, "implementation", cls)

    def __init__(self, block: Block, shape: Shape, layout: Layout, group: Group) -> None:
        self._block, self.shape, self.layout, self.group = block, shape, layout, group


class Channel:
    """A queue from producers to consumers, made by `Group.channel`.

    Each value goes to one consumer, the least busy. A ShardedTensor is put by all producers together and
    reaches all consumers. `group` is the subgroup of this rank's own end, or None if it is on neither.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        producers: Sequence[int],
        consumers: Sequence[int],
        depth: int,
        layout: Layout | None,
        group: Group | None,
    ) -> None:
        self.producers, self.consumers, self.depth, self.group = producers, consumers, depth, group
        self._mailbox, self._link, self._layout = mailbox, mailbox.link, layout
        self._stream = self._link.new_stream()
        self._closed = False
        self._untaken: list[list[Receiving]] = []  # for each value put, the consumers' word on it
        self._turns = deque(consumers)
        if self._link.rank in producers:
            self._turns.rotate(-producers.index(self._link.rank))
        self._open = set(producers)
        self._notices: dict[int, str] = {}  # of the next tensor, by producer

    def put(self, value: Any, *, timeout: float | None = None) -> None:
        """Queue a copy of `value`, after waiting while `depth` of this producer's values are untaken.

        Not collective, except that every producer puts a ShardedTensor.
        """
        self._require(self.producers, "put into")
        if self._closed:
            raise ArgumentError("This producer has closed the channel, and can put nothing more into it.")
        is_tensor = isinstance(value, Sharded)
        notice, move = self._announce(value) if is_tensor else (value, None)
        packet = wire.pack(notice)
        if not self._has_room():
            awaited = {rank for words in self._untaken for word in words for rank in word.sources}
            what = "room in a channel"
            wait_until(self._has_room, what, self._link.post, awaited, idle=True, timeout=seconds(timeout))
        takers = self.consumers if is_tensor else [self._least_busy()]
        for rank in takers:
            self._mailbox.send(
                packet, rank, channel_tag(self._stream), _TENSOR if is_tensor else _VALUE, snapshot=True
            )
        if move:
            steps = stream_steps(self._link, self._stream, move, value._block, value._block, snapshot=True)
            Task(steps, "a tensor to be taken", self._link.post)
        self._untaken.append([self._mailbox.receive((rank,), taken_tag(self._stream), "") for rank in takers])
        self._link.undelivered += len(takers)

    def close(self) -> None:
        """Say that this producer has no more to put. Not collective; on other ranks it does nothing."""
        if self._link.rank in self.producers and not self._closed:
            self._closed = True
            for rank in self.consumers:
                self._mailbox.send(wire.pack(None), rank, channel_tag(self._stream), _END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # after a failure, consumers must not take what came so far for the whole
            self.close()

    def __iter__(self) -> Iterator[Any]:
        self._require(self.consumers, "read from")
        return self

    def __next__(self) -> Any:
        """The next value for this consumer. It stops once every producer has closed."""
        self._require(self.consumers, "read from")
        while awaited := self._open - self._notices.keys():
            receiving = self._mailbox.receive(awaited, channel_tag(self._stream), "a value from a channel")
            value, producer = receiving.wait_or_withdraw(None), receiving.source
            assert producer is not None
            if receiving.ticket == _VALUE:
                self._acknowledge(producer)
                return value
            if receiving.ticket == _END:
                self._open.remove(producer)
            else:
                self._notices[producer] = value
        if self._notices:
            return self._take_tensor()
        raise StopIteration

    def _require(self, ranks: Sequence[int], action: str) -> None:
        if self._link.rank not in ranks:
            raise ArgumentError(
                f"rank {self._link.rank} can't {action} this channel: only {show_ranks(ranks)} can."
            )

    def _has_room(self) -> bool:
        self._untaken = [words for words in self._untaken if not all(word.test() for word in words)]
        return len(self._untaken) < self.depth

    def _least_busy(self) -> int:
        load = Counter(rank for words in self._untaken for word in words for rank in word.sources)
        rank = min(self._turns, key=load.__getitem__)
        self._turns.remove(rank)
        self._turns.append(rank)
        return rank

    def _acknowledge(self, producer: int) -> None:
        self._mailbox.send(wire.pack(None), producer, taken_tag(self._stream))
        self._link.undelivered -= 1

    def _announce(self, tensor: Sharded) -> tuple[str, Move]:
        ranks = translate(tensor.layout.mesh.ranks, tensor.group.link.comm, self._link.comm)
        if not set(ranks) <= set(self.producers) or tensor.layout.partial:
            raise LayoutError(
                f"A channel carries a tensor that its producers, {show_ranks(self.producers)}, hold with "
                f"no sum pending, but this one has {tensor.layout!r}.\nRedistribute it first."
            )
        layout, block = tensor.layout.on_ranks(ranks), tensor._block
        device = blocks.device_of(block).partition(":")[0]
        notice = json.dumps([tensor.shape, dtypes.to_json(block.dtype), layouts.to_json(layout), device])
        return notice, plan(tensor.shape, layout, self._landing(tensor.shape)).steps[0]

    def _landing(self, shape: Shape) -> Layout:
        return self._layout or layouts.slabs(self.consumers, len(shape))

    def _take_tensor(self) -> Sharded:
        notices, self._notices = self._notices, {}
        described = {
            rank: json.loads(notices[rank])[:3] if rank in notices else "closed it" for rank in self.producers
        }
        if len(set(map(str, described.values()))) > 1:
            raise MismatchError(
                f"The producers disagree about a tensor in a channel: {described}.\n"
                "Every producer must put each ShardedTensor, in the same order."
            )
        extents, dtype, source, device = json.loads(notices[self.producers[0]])
        shape = tuple(extents)
        layout = self._landing(shape)
        block = blocks.empty(
            layout.local_shape(shape, self._link.rank), dtypes.from_json(dtype), blocks.resolve(device)
        )
        move = plan(shape, layouts.from_json(source), layout).steps[0]
        steps = stream_steps(self._link, self._stream, move, block, block, snapshot=False)
        drive(steps, "a tensor from a channel", self._link.post)
        for producer in self.producers:
            self._acknowledge(producer)
        assert self.group
        return Sharded.implementation(
            block, shape, layout.on_ranks(map(self.consumers.index, layout.mesh.ranks)), self.group
        )


def undelivered_within(link: Link) -> int:
    """This rank's share of the values that lie in channels among `link`'s ranks. The shares add up."""
    return sum(
        other.undelivered
        for other in open_links
        if other.undelivered and min(translate(range(other.size), other.comm, link.comm)) >= 0
    )
