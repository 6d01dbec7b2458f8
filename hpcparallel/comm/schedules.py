"""A rank's part of a move, worked out for particular strides and kept for the next time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ..layout.moves import Move
from .parcels import Round, Strides, copies_of, parcels_of, rounds_of

T = TypeVar("T")

ALL_AT_ONCE = math.inf
"""As a capacity: a single round, so that the transfer needs nothing more from this rank."""

_MOST_PARTS_KEPT = 8192


class Schedule(Generic[T]):
    """Rounds that are remembered if they are few, and otherwise made afresh each time, one by one."""

    def __init__(self, make: Callable[[], Iterator[T]], parts: Callable[[T], int]) -> None:
        self._make, self._parts = make, parts
        self._kept: list[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._record() if self._kept is None else iter(self._kept)

    def _record(self) -> Iterator[T]:
        kept, parts = [], 0
        for item in self._make():
            if (parts := parts + 1 + self._parts(item)) <= _MOST_PARTS_KEPT:
                kept.append(item)
            yield item
        if parts <= _MOST_PARTS_KEPT:
            self._kept = kept


@functools.lru_cache(maxsize=64)
def message_rounds(
    move: Move,
    rank: int,
    size: int,
    source: Strides,
    target: Strides,
    itemsize: int,
    limit: int,
    capacity: float,
    alone: int | None = None,
) -> Iterable[Round]:
    """Parcels have at most `limit` elements, which must be the same on all ranks."""

    def make() -> Iterator[Round]:
        sends = [
            (
                (sent.peer - rank) % size,
                parcels_of(sent.peer, sent.source_views(source), itemsize, limit, alone),
            )
            for sent in move.sends(rank)
        ]
        receives = [
            ((rank - got.peer) % size, parcels_of(got.peer, got.target_views(target), itemsize, limit, alone))
            for got in move.receives(rank)
        ]
        return rounds_of(
            sends, receives, copies_of(move.keeps(rank), source, target, itemsize, limit), capacity
        )

    return Schedule(make, _parts_in)


def _parts_in(round_: Round) -> int:
    parcels = itertools.chain(round_.sends, round_.receives)
    return len(round_.copies) + sum(len(parcel.parts) for parcel, _ in parcels)
