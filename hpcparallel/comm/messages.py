"""Values between two ranks. Envelopes share one MPI tag and are matched here; large tensors follow them."""

from __future__ import annotations

import enum
import itertools
import math
import numbers
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, TypeAlias

from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError, MismatchError
from . import wire
from .link import ENVELOPE_TAG, PAYLOAD_TAGS, Link
from .movement import block_steps
from .mpi import MPI
from .waiting import Steps, Task, background, wait_until
from .wire import Envelope, Packet, Tensor

_MOST_UNFINISHED_SENDS = 1024


class AnySource(enum.Enum):
    ANY = "any"

    def __repr__(self) -> str:
        return "hp.ANY"


ANY = AnySource.ANY
Sources: TypeAlias = Collection[int]

_mailboxes: weakref.WeakSet[Mailbox] = weakref.WeakSet()


class Sending:
    """A message on its way. Leave its arrays unchanged until `wait` returns."""

    def __init__(self, task: Task | None) -> None:
        self._task = task

    def test(self) -> bool:
        """Whether `wait` would return at once. Not collective."""
        if self._task:
            self._task.advance()
        return self._task is None or self._task.done

    def wait(self) -> None:
        """Wait until the arrays may be reused. Not collective."""
        if self._task:
            self._task.wait()


_SENT = Sending(None)


class _Arrival:
    __slots__ = ("envelope", "source", "task", "tensors")

    def __init__(self, source: int, envelope: Envelope) -> None:
        self.source, self.envelope, self.tensors = source, envelope, envelope.tensors
        self.task: Task | None = None


class Receiving:
    """A receive that has been posted. Once it has met a message, `source` is the rank that sent it."""

    __slots__ = (
        "_arrival",
        "_device",
        "_error",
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
        self._targets: list[Block | None] | None = None
        self._error: Exception | None = None
        self._result: tuple[Any] | None = None

    def test(self) -> bool:
        """Whether `wait` would return at once. Not collective."""
        if not self._is_matched() or not self._arrival:
            return False
        if task := self._arrival.task:
            task.advance()
        return task is None or task.done

    def wait(self, *, timeout: float | None = None) -> Any:
        """The value. Not collective. If none has begun to arrive by `timeout`, the receive stays posted."""
        if self._result is None:
            if self._arrival is None:
                comm = self._mailbox.link.post
                wait_until(
                    self._is_matched, self.what, comm, self.sources, idle=True, timeout=seconds(timeout)
                )
            self._result = (self._finish(),)
        return self._result[0]

    def wait_or_withdraw(self, timeout: float | None) -> Any:
        """Like `wait`, but a receive that is given up consumes nothing."""
        try:
            return self.wait(timeout=timeout)
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> bool:
        """Withdraw the receive, and say whether that was in time. Not collective."""
        return self._mailbox.withdraw(self)

    @property
    def ticket(self) -> int:
        return self._arrival.envelope.ticket if self._arrival else 0

    def _is_matched(self) -> bool:
        if self._arrival is None:
            self._mailbox.advance()
        return self._arrival is not None

    def meet(self, arrival: _Arrival) -> bool:
        """Start on a message, and say whether it was taken. One that doesn't fit is kept."""
        self._arrival, self.source = arrival, arrival.source
        header = arrival.envelope.header
        try:
            if self._out is not None:
                self._targets = _targets_in(self._out, header, arrival.source)
            if arrival.tensors is None:
                self._fetch(arrival, self._targets or [None] * len(header.tensors), self._device)
        except Exception as error:
            self._error = error
            if arrival.tensors is None and isinstance(error, MismatchError):
                self._fetch(arrival, [None] * len(header.tensors), "cpu")  # so the sender isn't left waiting
        return self._error is None

    def _fetch(self, arrival: _Arrival, targets: list[Block | None], device: str | None) -> None:
        tensors = [
            blocks.empty(spec.shape, spec.dtype, blocks.resolve(_home(spec, device)))
            if target is None
            else target
            for spec, target in zip(arrival.envelope.header.tensors, targets, strict=True)
        ]
        link = self._mailbox.link
        steps = _payload_steps(link, arrival.envelope.payload_tag, arrival.source, tensors, sending=False)
        arrival.tensors, arrival.task = tensors, Task(steps, "the data of a message", link.post)

    def _finish(self) -> Any:
        arrival = self._arrival
        assert arrival
        if arrival.task:
            arrival.task.wait()
        if self._error:
            raise self._error
        header, tensors = arrival.envelope.header, arrival.tensors or []
        if self._targets or self._device or header.has_device_data:
            targets = self._targets or [None] * len(tensors)
            tensors = [self._placed(*each) for each in zip(tensors, header.tensors, targets, strict=True)]
        return wire.assemble(header.tree, iter(tensors))

    def _placed(self, tensor: Block, spec: Tensor, target: Block | None) -> Block:
        if target is None:
            device = blocks.resolve(_home(spec, self._device))
            return tensor if blocks.device_of(tensor) == device else blocks.copy_to(tensor, device)
        if target is not tensor:
            blocks.assign(target, tensor)
        return target


class Mailbox:
    """Users' tags are 0 and up. The runtime's own are negative."""

    is_moving_data = False

    def __init__(self, link: Link) -> None:
        self.link = link
        self._posted: dict[int, list[Receiving]] = {}
        self._arrived: dict[int, deque[_Arrival]] = {}
        self._unfinished: deque[MPI.Request] = deque()
        self._payloads = 0
        self._status = MPI.Status()
        _mailboxes.add(self)

    def send(self, packet: Packet, dst: int, tag: int, ticket: int = 0, *, snapshot: bool = False) -> Sending:
        """Start sending. A small value is copied at once, as is a large one with `snapshot`."""
        link = self.link
        link.require_usable()
        if dst == link.rank:
            self._deliver(_Arrival(dst, wire.unseal(bytearray(wire.seal(packet, tag, ticket)))))
            return _SENT
        if packet.nbytes <= wire.LARGEST_INLINE:
            self._post(wire.seal(packet, tag, ticket), dst)
            return _SENT
        tensors = [blocks.copy_to(tensor, "cpu") for tensor in packet.tensors] if snapshot else packet.tensors
        self._payloads += 1
        payload_tag = PAYLOAD_TAGS[self._payloads % len(PAYLOAD_TAGS)]
        self._post(wire.seal(packet, tag, ticket, payload_tag), dst)
        steps = _payload_steps(link, payload_tag, dst, tensors, sending=True)
        return Sending(Task(steps, "a message to be received", link.post))

    def receive(
        self, sources: Sources, tag: int, what: str, out: Any = None, device: str | None = None
    ) -> Receiving:
        self.link.require_usable()
        receiving = Receiving(self, sources, tag, what, out, device)
        for arrival in self._arrived.get(tag, ()):
            if arrival.source in sources:
                if receiving.meet(arrival):
                    _remove(self._arrived, tag, arrival)
                return receiving
        self._posted.setdefault(tag, []).append(receiving)
        background[self] = None
        return receiving

    def withdraw(self, receiving: Receiving) -> bool:
        if receiving not in self._posted.get(receiving.tag, ()):
            return False
        _remove(self._posted, receiving.tag, receiving)
        if not self._posted:
            del background[self]
        return True

    def advance(self) -> bool:
        """Take in the next envelope, if there is one."""
        status = self._status
        message = self.link.post.Improbe(MPI.ANY_SOURCE, ENVELOPE_TAG, status)
        if message is None:
            return False
        data = bytearray(status.Get_count())
        message.Recv(data)
        self.link.bytes_received += len(data)
        self._deliver(_Arrival(status.Get_source(), wire.unseal(data)))
        return True

    def discard_arrivals(self) -> None:
        """MPI may give an unread message to a later communicator, or complain of it at the end."""
        for receivings in list(self._posted.values()):
            for receiving in list(receivings):
                self.withdraw(receiving)
        while self.advance():
            self._arrived.clear()
        MPI.Request.Testall(list(self._unfinished))

    def _deliver(self, arrival: _Arrival) -> None:
        tag = arrival.envelope.tag
        for receiving in tuple(self._posted.get(tag, ())):
            if arrival.source in receiving.sources:
                self.withdraw(receiving)
                if receiving.meet(arrival):
                    return
        self._arrived.setdefault(tag, deque()).append(arrival)

    def _post(self, envelope: bytes, dst: int) -> None:
        unfinished = self._unfinished
        unfinished.append(self.link.post.Isend(envelope, dst, ENVELOPE_TAG))
        while unfinished and unfinished[0].Test():
            unfinished.popleft()
        if len(unfinished) > _MOST_UNFINISHED_SENDS:
            oldest = unfinished[0]
            wait_until(
                lambda: not self.advance() and oldest.Test(), "earlier messages to be read", self.link.post
            )


def discard_arrivals() -> None:
    for mailbox in _mailboxes:
        if not mailbox.link.unusable:
            mailbox.discard_arrivals()


def seconds(timeout: Any) -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 <= float(timeout) <= math.inf):
        raise ArgumentError(f"timeout must be a number of seconds, at least 0, not {timeout!r}.")
    return None if timeout is None else float(timeout)


def _remove(queues: dict[int, Any], tag: int, item: object) -> None:
    queues[tag].remove(item)
    if not queues[tag]:
        del queues[tag]


def _home(spec: Tensor, device: str | None) -> str:
    return device if device and spec.kind == "array" else spec.device


def _payload_steps(link: Link, tag: int, peer: int, tensors: list[Block], sending: bool) -> Steps:
    """Tensors that need no staging are posted together, so that they wait for no further call of ours."""
    started: list[Steps] = []
    for tensor in tensors:
        steps = block_steps(link, tag, peer, tensor, sending)
        if blocks.device_of(tensor) == "cpu" and blocks.is_contiguous(tensor):
            started.append(itertools.chain(list(itertools.islice(steps, 1)), steps))
        else:
            yield from steps
    for steps in started:
        yield from steps


def _targets_in(out: Any, header: wire.Header, source: int) -> list[Block | None]:
    """The buffer in `out` for each array of a message."""
    targets: dict[int, Block] = {}

    def fit(sent: Any, given: Any, where: str) -> None:
        if isinstance(sent, Tensor) and (sent.kind == "array" or blocks.is_block(given)):
            block = blocks.as_block(given) if blocks.is_block(given) else None
            if block is None or (block.shape, block.dtype) != (sent.shape, sent.dtype):
                raise _misfit(sent, given, where, source)
            if not blocks.is_writable(block):
                raise ArgumentError(f"{where} is read-only, so nothing can be received into it.")
            targets[id(sent)] = block
        elif isinstance(sent, dict):
            if not isinstance(given, dict) or given.keys() != sent.keys():
                raise _misfit(sent, given, where, source)
            for key, item in sent.items():
                fit(item, given[key], f"{where}[{key!r}]")
        elif isinstance(sent, tuple | list) and not isinstance(sent, Tensor):
            if not isinstance(given, tuple | list) or len(given) != len(sent):
                raise _misfit(sent, given, where, source)
            for index, item in enumerate(sent):
                fit(item, given[index], f"{where}[{index}]")
        elif blocks.is_block(given) or isinstance(given, tuple | list | dict):
            raise _misfit(sent, given, where, source)

    fit(wire.assemble(header.tree, iter(header.tensors), convert=False), out, "out")
    return [targets.get(id(spec)) for spec in header.tensors]


def _misfit(sent: Any, given: Any, where: str, source: int) -> MismatchError:
    def show(value: Any) -> str:
        if isinstance(value, Tensor) or blocks.is_block(value):
            return f"a {value.dtype} array of shape {value.shape}"
        if isinstance(value, dict):
            return f"a dict with keys {list(value)}"
        return f"a sequence of {len(value)}" if isinstance(value, tuple | list) else repr(value)[:100]

    return MismatchError(
        f"rank {source} sent {show(sent)}, but {where} is {show(given)}.\n"
        "The message is kept: receive it into buffers that match, or without out=."
    )
