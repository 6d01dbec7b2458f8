"""Cuts a rank's transfers into chunks of bounded size, and groups those into rounds that fit a buffer."""

import heapq
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from ...device.memory import Reused, Strided, coalesce_views
from ...layout.planner.transfer import Transfer, View, chunked
from ..runtime.observers import Traffic, data_traffic

Strides: TypeAlias = tuple[int, ...]
Copies: TypeAlias = list[list[Strided]]
"""Parts of the source, each with the part of the target that it is copied to."""

Lists: TypeAlias = type[list[Any]]
"""The type of list to build: `Reused` for rounds that are kept, and otherwise `list`."""

ALL_AT_ONCE = math.inf
"""The capacity for a single round, after whose start the transfer needs nothing more from this rank."""

ALIGNMENT = 128  # each chunk in a staging slot starts at a multiple of this
_MAX_CHUNKS_IN_ROUND = 256
_MAX_WEIGHT_KEPT = 8192
_MAX_WEIGHT_FOR_A_PEER = 12


class Chunk(NamedTuple):
    """The part of a shard that goes in one message. `run` is set if it is a single run of bytes."""

    peer: int
    nbytes: int
    parts: list[Strided]
    run: Strided | None


Placed: TypeAlias = list[tuple[Chunk, int]]
"""Chunks, each with its offset in a staging slot."""


class Round:
    """Chunks that are in flight together, and the elements that the rank copies for itself meanwhile."""

    __slots__ = ("copies", "receives", "sends", "staging", "traffic", "weight")

    def __init__(self, sends: Placed, receives: Placed, copies: Copies) -> None:
        self.sends, self.receives, self.copies = sends, receives, copies
        self.traffic: Traffic = data_traffic(_by_peer(sends), _by_peer(receives))
        self.weight = len(copies) + sum(1 + len(chunk.parts) for chunk, _ in sends + receives)
        own = sum(part.nbytes for part, _ in copies)
        self.staging: tuple[int, ...] = (*_extents(sends), *_extents(receives), own)


class _AnyRound(Protocol):
    @property
    def weight(self) -> int: ...

    @property
    def staging(self) -> tuple[int, ...]: ...


R = TypeVar("R", bound=_AnyRound)


class RoundSchedule(Generic[R]):
    """The rounds of a move. They are kept if they are few, and otherwise made one by one in each run.

    `staging` is the most that any round needs of each area, so that all can be allocated before a run.
    """

    def __init__(self, make: Callable[[Lists], Iterator[R]], ranks: int) -> None:
        self._make, kept = make, list[R]()
        self.count = self.weight = 0
        self.staging: tuple[int, ...] = ()
        most = _MAX_WEIGHT_KEPT + _MAX_WEIGHT_FOR_A_PEER * ranks
        for round_ in make(Reused):
            self.count, self.weight = self.count + 1, self.weight + 1 + round_.weight
            self.staging = tuple(map(max, itertools.zip_longest(self.staging, round_.staging, fillvalue=0)))
            if self.weight <= most or self.count == 1:
                kept.append(round_)
        self._kept = kept if len(kept) == self.count else None
        self.staging = tuple(map(aligned, self.staging))
        self.weight = 1 if self._kept is None else self.weight

    def __iter__(self) -> Iterator[R]:
        return self._make(list) if self._kept is None else iter(self._kept)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def chunks_of(
    peer: int, views: Iterable[View], itemsize: int, limit: int, lists: Lists, alone: int | None = None
) -> Iterator[Chunk]:
    """Yield chunks of at most `limit` elements. Both ends of a transfer make the same chunks.

    A view of at least `alone` bytes shares no chunk, so that it can travel in place if it has no gaps.
    """
    batches = [views] if alone is None else _apart(views, alone // itemsize)
    for chunk in itertools.chain.from_iterable(chunked(batch, limit) for batch in batches):
        parts = lists(coalesce_views(itemsize, view)[0] for view in chunk)
        run = parts[0] if len(parts) == 1 and not parts[0].shape else None
        yield Chunk(peer, sum(part.nbytes for part in parts), parts, run)


def copies_of(
    transfer: Transfer, source: Strides, target: Strides, itemsize: int, limit: int, lists: Lists
) -> Iterator[Copies]:
    chunks = chunked(transfer.source_views(source), limit), chunked(transfer.target_views(target), limit)
    for theirs, ours in zip(*chunks, strict=True):
        yield lists(coalesce_views(itemsize, *pair) for pair in zip(theirs, ours, strict=True))


def rounds_of(
    sends: Sequence[tuple[int, Iterator[Chunk]]],
    receives: Sequence[tuple[int, Iterator[Chunk]]],
    copies: Iterator[Copies],
    capacity: float,
) -> Iterator[Round]:
    """Batch chunks into rounds of at most `capacity` bytes each way.

    Each peer's chunks come with the distance from sender to receiver. All ranks go by distance, then by
    chunk, and keep equal turns in one round, so the earliest unfinished chunk is always posted at both
    ends: the exchange can't deadlock, and no rank is everyone's first destination.
    """
    turns = heapq.merge(_in_turn(sends, 0), _in_turn(receives, 1), key=operator.itemgetter(0))
    ways: tuple[Placed, ...] = ([], [])
    used = [0, 0]
    for _, same_turn in itertools.groupby(turns, key=operator.itemgetter(0)):
        chunks = [(way, chunk) for _, way, chunk in same_turn]
        crowded = max(map(len, ways)) >= _MAX_CHUNKS_IN_ROUND and capacity < ALL_AT_ONCE
        if crowded or any(used[way] and used[way] + chunk.nbytes > capacity for way, chunk in chunks):
            # Local copies go in the same round, as they often share cache lines with the chunks just packed.
            yield Round(ways[0], ways[1], next(copies, []))
            ways, used = ([], []), [0, 0]
        for way, chunk in chunks:
            ways[way].append((chunk, used[way]))
            used[way] += aligned(chunk.nbytes)
    if capacity == ALL_AT_ONCE:
        copies = iter([Reused(itertools.chain.from_iterable(copies))])
    yield Round(ways[0], ways[1], next(copies, []))
    yield from (Round([], [], rest) for rest in copies)


def _apart(views: Iterable[View], least: int) -> Iterator[Iterable[View]]:
    for is_large, group in itertools.groupby(views, lambda view: math.prod(view.shape) >= least):
        batch = list(group)
        yield from ([view] for view in batch) if is_large else [batch]


def _by_peer(placed: Placed) -> Counter[int]:
    totals = Counter[int]()
    for chunk, _ in placed:
        totals[chunk.peer] += chunk.nbytes
    return totals


def _extents(placed: Placed) -> tuple[int, int]:
    """Return the bytes of a slot that all the chunks need, and the bytes that the chunks with gaps need."""
    ends = [(at + chunk.nbytes, chunk.run) for chunk, at in placed]
    return max((end for end, _ in ends), default=0), max((end for end, run in ends if not run), default=0)


def _in_turn(
    peers: Sequence[tuple[int, Iterator[Chunk]]], way: int
) -> Iterator[tuple[tuple[int, int], int, Chunk]]:
    for distance, chunks in sorted(peers, key=operator.itemgetter(0)):
        for index, chunk in enumerate(chunks):
            yield (distance, index), way, chunk
