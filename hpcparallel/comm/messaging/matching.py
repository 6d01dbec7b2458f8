"""Matches receives with messages, oldest first. A match takes no longer when many are waiting."""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class _Wanted(Protocol):
    tag: int
    sources: Collection[int]


class _Sent(Protocol):
    tag: int
    source: int


T = TypeVar("T")
W = TypeVar("W", bound=_Wanted)
S = TypeVar("S", bound=_Sent)


class _Queues(Generic[T]):
    """A queue of numbered items for each key, oldest first. Any item can be removed in constant time."""

    def __init__(self) -> None:
        self.queues: dict[Hashable, OrderedDict[T, int]] = {}
        self._numbers = itertools.count()

    def _append(self, key: Hashable, item: T) -> None:
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = OrderedDict()
        queue[item] = next(self._numbers)

    def _remove(self, key: Hashable, item: T) -> bool:
        if (queue := self.queues.get(key)) is None or queue.pop(item, None) is None:
            return False
        if not queue:
            del self.queues[key]
        return True

    def _items(self, key: Hashable) -> Iterable[tuple[T, int]]:
        return queue.items() if (queue := self.queues.get(key)) else ()

    def clear(self) -> None:
        self.queues.clear()


class Posted(_Queues[W]):
    """Receives that wait for a message."""

    def add(self, receive: W) -> None:
        self._append(_key(receive.tag, receive.sources), receive)

    def remove(self, receive: W) -> bool:
        return self._remove(_key(receive.tag, receive.sources), receive)

    def __iter__(self) -> Iterator[W]:
        return itertools.chain.from_iterable(self.queues.values())

    def take_first(self, tag: int, source: int) -> W | None:
        """Remove and return the earliest receive that a message fits."""
        key, queues = (tag, source), self.queues
        if tag not in queues:  # the usual case: each receive names one source
            if (queue := queues.get(key)) is None:
                return None
            if len(queue) == 1:
                del queues[key]
            return queue.popitem(False)[0]
        found = next(iter(self._items(key)), None)
        for receive, number in self._items(tag):
            if found and found[1] < number:
                break
            if source in receive.sources:
                self._remove(tag, receive)
                return receive
        if found:
            self._remove(key, found[0])
        return found and found[0]


class Arrived(_Queues[S]):
    """Messages that wait for a receive. Each is listed under its tag, and under its tag and source."""

    def add(self, message: S, first: bool = False) -> None:
        for key in ((message.tag, message.source), message.tag):
            self._append(key, message)
            if first:
                self.queues[key].move_to_end(message, last=False)

    def remove(self, message: S) -> None:
        self._remove((message.tag, message.source), message)
        self._remove(message.tag, message)

    def first_for(self, tag: int, sources: Collection[int]) -> S | None:
        for message, _ in self._items(_key(tag, sources)):
            if message.source in sources:
                return message
        return None


def _key(tag: int, sources: Collection[int]) -> Hashable:
    return (tag, *sources) if type(sources) is tuple and len(sources) == 1 else tag
