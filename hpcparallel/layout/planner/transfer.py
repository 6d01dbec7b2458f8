"""What one rank passes to another, and where those elements lie in each rank's memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..runs import Runs
from ..shapes import Shape


class LocalIndexer(NamedTuple):
    """The local index `start + k * jump + j * step` of element j of interval k."""

    start: int
    jump: int
    step: int


class Span(NamedTuple):
    """Indices along one dimension, as they lie in the source shard and in the target shard."""

    repeats: int
    length: int
    source: LocalIndexer
    target: LocalIndexer


@dataclass(frozen=True)
class LazySpans:
    """Spans that may be many, so they are listed only when data moves."""

    size: int
    listing: Callable[[Runs, Runs], Iterator[Span]]
    source: Runs
    target: Runs

    def __bool__(self) -> bool:
        return self.size > 0

    def __iter__(self) -> Iterator[Span]:
        return self.listing(self.source, self.target)


Spans: TypeAlias = tuple[Span, ...] | LazySpans
Product: TypeAlias = tuple[Spans, ...]


class View(NamedTuple):
    """A strided part of a shard, in the units of the strides that it was made from."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]


class Transfer(NamedTuple):
    """The elements that pass between a rank and one peer, as `Plan.sends` and `Plan.receives` list them.

    Needs no MPI. Both ends visit the elements in the same order.

    Attributes
    ----------
    peer : int
        The other rank.
    size : int
        The number of elements.
    """

    peer: int
    size: int
    products: tuple[Product, ...] = ()

    def __repr__(self) -> str:
        return f"Transfer(peer={self.peer}, size={self.size})"

    def source_views(self, strides: Sequence[int]) -> Iterator[View]:
        """Internal: yield the views that hold the elements, in a source shard with these strides."""
        for spans in self.blocks():
            yield _view(spans, [span.source for span in spans], strides)

    def target_views(self, strides: Sequence[int]) -> Iterator[View]:
        """Internal: yield the views that the elements go to, in a target shard with these strides."""
        for spans in self.blocks():
            yield _view(spans, [span.target for span in spans], strides)

    def blocks(self) -> Iterator[tuple[Span, ...]]:
        """Internal: yield the transfer as strided blocks, each with one span for each dimension."""
        for product in self.products:
            yield from itertools.product(*product)


def transfer_of(peer: int, *products: Product) -> Transfer:
    return Transfer(peer, sum(math.prod(map(_size_of, product)) for product in products), products)


def _size_of(spans: Spans) -> int:
    return spans.size if isinstance(spans, LazySpans) else sum(s.repeats * s.length for s in spans)


def whole_transfer(peer: int, shape: Shape) -> Transfer:
    """Return the transfer of a whole array to the same places in another."""
    straight = LocalIndexer(0, 0, 1)
    return transfer_of(peer, tuple((Span(1, n, straight, straight),) if n else () for n in shape))


def chunked(views: Iterable[View], limit: int) -> Iterator[list[View]]:
    """Group and split views into chunks of at most `limit` elements.

    The chunks depend only on the shapes of the views, so both ends of a transfer make the same ones.
    """
    chunk: list[View] = []
    room = limit
    for view in views:
        for part in _split(view, limit):
            size = math.prod(part.shape)
            if size > room:
                yield chunk
                chunk, room = [], limit
            chunk.append(part)
            room -= size
    if chunk:
        yield chunk


def _split(view: View, limit: int) -> Iterator[View]:
    offset, shape, strides = view
    if math.prod(shape) <= limit:
        yield view
    elif rows := limit // math.prod(shape[1:]):
        for row in range(0, shape[0], rows):
            yield View(offset + row * strides[0], (min(rows, shape[0] - row), *shape[1:]), strides)
    else:
        for row in range(shape[0]):
            yield from _split(View(offset + row * strides[0], shape[1:], strides[1:]), limit)


def _view(spans: Sequence[Span], walks: Sequence[LocalIndexer], strides: Sequence[int]) -> View:
    offset, shape, steps = 0, [], []
    for span, walk, stride in zip(spans, walks, strides, strict=True):
        offset += walk.start * stride
        for extent, step in ((span.repeats, walk.jump), (span.length, walk.step)):
            if extent != 1:
                shape.append(extent)
                steps.append(step * stride)
    return View(offset, tuple(shape), tuple(steps))
