"""Parts of a tensor, named by the dimensions in which they are cut. They are whole in all others."""

import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NoReturn, TypeAlias

from ..layout.intervals import Interval, Intervals, merged

Spans: TypeAlias = Mapping[int, Interval]
"""One box, with an interval for each dimension that is cut."""

Area: TypeAlias = Mapping[int, Intervals]
"""A product of rows, which is several boxes if a dimension has several intervals. None is no part at all."""

WHOLE: Mapping[int, NoReturn] = MappingProxyType({})


def boxes_of(area: Area | None) -> list[Spans]:
    if area is None:
        return []
    return [dict(zip(area, spans, strict=True)) for spans in itertools.product(*area.values())]


def area_of(spans: Spans) -> Area:
    return {dim: (span,) for dim, span in spans.items()}


def union(one: Area | None, other: Area | None) -> Area | None:
    """Return the smallest area that has both."""
    if one is None or other is None:
        return other if one is None else one
    return {dim: merged(rows + other[dim]) for dim, rows in one.items() if dim in other}


def with_rows(area: Area, dim: int, rows: Intervals) -> Area | None:
    return {**area, dim: rows} if rows else None
