"""Intervals along one dimension, and the boxes that they make."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from ..dtypes import Array, DType
from ..layout import Shape
from ..layout.placement import Box

Span: TypeAlias = tuple[int, int]
Spans: TypeAlias = tuple[Span, ...]
"""Ascending, with gaps between them. There is more than one where a model wraps around an edge."""


class Value(NamedTuple):
    """A tensor of the graph. As the dimension None, a tensor that isn't cut has one row: all of it."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def extent(self, dim: int | None) -> int:
        return 1 if dim is None else self.shape[dim]

    def bytes_of(self, dim: int | None, spans: Spans) -> int:
        return self.nbytes // max(self.extent(dim), 1) * length(spans)

    def box(self, dim: int | None = None, span: Span = (0, 1)) -> Box:
        return tuple(span if each == dim else (0, extent) for each, extent in enumerate(self.shape))


def length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def merged(spans: Iterable[Span]) -> Spans:
    result: list[Span] = []
    for start, stop in sorted(spans):
        if start >= stop:
            continue
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], stop))
        else:
            result.append((start, stop))
    return tuple(result)


def portion(spans: Spans, first: int, last: int) -> Spans:
    """The indices from the `first` up to the `last`, counting only those in `spans`."""
    found = []
    for start, stop in spans:
        found.append((start + max(first, 0), min(start + last, stop)))
        first, last = first - (stop - start), last - (stop - start)
    return merged(found)


def without(spans: Spans, hole: Span) -> Spans:
    return merged(part for a, b in spans for part in ((a, min(b, hole[0])), (max(a, hole[1]), b)))


def clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


def with_span(box: Box, dim: int, span: Span) -> Box:
    return (*box[:dim], span, *box[dim + 1 :])


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= start and stop <= b for (a, b), (start, stop) in zip(outer, inner, strict=True))


def common(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple(slice(start - a, stop - a) for (a, _), (start, stop) in zip(outer, inner, strict=True))


def part_of(array: Array, outer: Box, inner: Box) -> Array:
    """A view of `inner`, in an array that holds `outer`."""
    index: Any = (*within(outer, inner), ...)
    part: Array = array[index]
    return part
