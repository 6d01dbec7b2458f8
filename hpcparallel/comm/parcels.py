"""Transfers as parcels of bounded size, and the order in which a rank handles them."""

import heapq
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ..device.memory import Strided, widened
from ..layout.transfer import Transfer, View, chunked

Strides: TypeAlias = tuple[int, ...]
Copies: TypeAlias = list[list[Strided]]
"""Parts of the source, each with the part of the target that it is copied to."""

# Parcels start on this boundary in a staging slot.
ALIGNMENT = 128
_MOST_PARCELS_IN_ROUND = 256


class Parcel(NamedTuple):
    """One message's worth of a shard. If it is a single run of bytes, that is `run`."""

    peer: int
    nbytes: int
    parts: list[Strided]
    run: Strided | None


class Round(NamedTuple):
    """Parcels that are in flight together, each with its offset in a staging slot."""

    sends: list[tuple[Parcel, int]]
    receives: list[tuple[Parcel, int]]
    copies: Copies


def parcels_of(
    peer: int, views: Iterable[View], itemsize: int, limit: int, alone: int | None = None
) -> Iterator[Parcel]:
    """Parcels of at most `limit` elements. Both ends of a transfer cut it alike.

    A view of at least `alone` bytes shares no parcel, so that it can travel in place if it has no gaps.
    """
    batches = [views] if alone is None else _apart(views, alone // itemsize)
    for chunk in itertools.chain.from_iterable(chunked(batch, limit) for batch in batches):
        parts = [widened(itemsize, view)[0] for view in chunk]
        run = parts[0] if len(parts) == 1 and not parts[0].shape else None
        yield Parcel(peer, sum(part.nbytes for part in parts), parts, run)


def _apart(views: Iterable[View], least: int) -> Iterator[Iterable[View]]:
    for is_large, group in itertools.groupby(views, lambda view: math.prod(view.shape) >= least):
        batch = list(group)
        yield from ([view] for view in batch) if is_large else [batch]


def copies_of(
    transfer: Transfer, source: Strides, target: Strides, itemsize: int, limit: int
) -> Iterator[Copies]:
    chunks = chunked(transfer.source_views(source), limit), chunked(transfer.target_views(target), limit)
    for theirs, ours in zip(*chunks, strict=True):
        yield [widened(itemsize, *pair) for pair in zip(theirs, ours, strict=True)]


def rounds_of(
    sends: Sequence[tuple[int, Iterator[Parcel]]],
    receives: Sequence[tuple[int, Iterator[Parcel]]],
    copies: Iterator[Copies],
    capacity: float,
) -> Iterator[Round]:
    """Batch parcels into rounds of at most `capacity` bytes each way.

    Each peer's parcels come with the distance from sender to receiver. All ranks go by distance, then by
    parcel, and keep equal turns in one round, so the earliest unfinished parcel is always posted at both
    ends: the exchange can't deadlock, and no rank is everyone's first destination.
    """
    turns = heapq.merge(_in_turn(sends, 0), _in_turn(receives, 1), key=operator.itemgetter(0))
    ways: tuple[list[tuple[Parcel, int]], ...] = ([], [])
    used = [0, 0]
    for _, same_turn in itertools.groupby(turns, key=operator.itemgetter(0)):
        parcels = [(way, parcel) for _, way, parcel in same_turn]
        crowded = max(map(len, ways)) >= _MOST_PARCELS_IN_ROUND and capacity < float("inf")
        if crowded or any(used[way] and used[way] + parcel.nbytes > capacity for way, parcel in parcels):
            # Our own elements often share cache lines with those just packed.
            yield Round(ways[0], ways[1], next(copies, []))
            ways, used = ([], []), [0, 0]
        for way, parcel in parcels:
            ways[way].append((parcel, used[way]))
            used[way] += -(-parcel.nbytes // ALIGNMENT) * ALIGNMENT
    if capacity == float("inf"):
        copies = iter([list(itertools.chain.from_iterable(copies))])
    yield Round(ways[0], ways[1], next(copies, []))
    yield from (Round([], [], rest) for rest in copies)


def _in_turn(
    peers: Sequence[tuple[int, Iterator[Parcel]]], way: int
) -> Iterator[tuple[tuple[int, int], int, Parcel]]:
    for distance, parcels in sorted(peers, key=operator.itemgetter(0)):
        for index, parcel in enumerate(parcels):
            yield (distance, index), way, parcel
