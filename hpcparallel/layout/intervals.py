"""Arithmetic on intervals of rows along one dimension."""

from collections.abc import Iterable
from typing import TypeAlias

Interval: TypeAlias = tuple[int, int]
Intervals: TypeAlias = tuple[Interval, ...]
"""Ascending intervals with gaps between them. There are several where a read wraps around an edge."""


def length(spans: Intervals) -> int:
    return sum(stop - start for start, stop in spans)


def merged(spans: Iterable[Interval]) -> Intervals:
    """Return the union of the intervals."""
    result: list[Interval] = []
    for start, stop in sorted(spans):
        if start >= stop:
            continue
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], stop))
        else:
            result.append((start, stop))
    return tuple(result)


def portion(spans: Intervals, first: int, last: int) -> Intervals:
    """Return the rows at positions `first` up to `last`, where only the rows in `spans` are counted."""
    found = []
    for start, stop in spans:
        found.append((start + max(first, 0), min(start + last, stop)))
        first, last = first - (stop - start), last - (stop - start)
    return merged(found)


def without(spans: Intervals, hole: Interval) -> Intervals:
    return merged(part for a, b in spans for part in ((a, min(b, hole[0])), (max(a, hole[1]), b)))


def clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))
