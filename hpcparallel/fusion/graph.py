"""Expression graphs, whose leaves keep their values whatever is written to the tensors afterwards."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..comm import Group
from ..device import blocks
from ..device.addresses import address_of
from ..dtypes import Array
from ..tensor import ShardedTensor
from .forms import Form, Unfusable, source_form, type_of, whole_form
from .scope import current

Steps: TypeAlias = tuple[tuple[Any, ...], ...]
"""A graph's structure, operands first. A step is a form and the numbers of its operands' steps. Scalar k has
the number ~k."""


class Term:
    """An operation, and its operands: terms, and scalars of the dtypes in `form.inputs`."""

    __slots__ = ("__weakref__", "form", "is_collective", "operands", "passes", "size", "stamp", "views")

    is_collective: bool
    size: int
    """An upper bound on the operations that a kernel needs for it."""
    passes: int
    """How many passes have computed it."""
    views: int
    """How many slices and rolls have been taken of it."""
    stamp: int
    """The value of `Source.orphanings` when its orphans were last counted."""

    def __init__(self, form: Form, operands: tuple[Any, ...], size: int, is_collective: bool) -> None:
        self.form = form
        self.operands = operands
        self.is_collective = is_collective
        self.size = size
        self.passes = self.views = 0
        self.stamp = Source.orphanings

    def become(self, source: Source) -> None:
        """Read stored values from now on, in every graph that has this term."""
        self.form, self.operands, self.size = whole_form(source.form.result), (source,), 1

    def walk(self, seen: set[Term]) -> Iterator[Term]:
        """Yield each term that is not yet `seen`, before its operands."""
        if self not in seen:
            seen.add(self)
            yield self
            for each in self.operands:
                if isinstance(each, Term):
                    yield from each.walk(seen)

    def sources(self) -> list[Source]:
        return [each for each in self.walk(set()) if isinstance(each, Source)]

    def recount(self) -> int:
        """Correct `size`. A term that is used twice counts once, unless it is under different views."""
        seen: set[tuple[Term, tuple[Term, ...]]] = set()
        pending: list[tuple[Term, tuple[Term, ...]]] = [(self, ())]
        while pending:
            term, views = place = pending.pop()
            if term.operands and place not in seen:
                seen.add(place)
                views += (term,) * term.form.is_view
                pending += ((each, views) for each in term.operands if isinstance(each, Term))
        self.size = len(seen)
        return self.size


class Source(Term):
    """The values that a shard or an array had when they were taken.

    It is an orphan once no tensor has those values, since it alone then keeps their memory in use.
    """

    __slots__ = ("address", "block", "link", "name")

    orphanings = 0
    """A number that changes whenever a source becomes an orphan."""
    _counter = itertools.count(1)

    def __init__(self, form: Form, block: Array, address: int, link: Link | None = None) -> None:
        self.form, self.operands, self.is_collective = form, (), False
        self.size = self.passes = self.views = 0
        self.block, self.address, self.link = block, address, link and weakref.ref(link)
        self.name = "a tensor" if current.notes is None else current.name_of(link)

    @classmethod
    def note_orphan(cls) -> None:
        cls.orphanings = next(cls._counter)

    @property
    def is_orphan(self) -> bool:
        return self.form.result.layout is not None and not (self.link and self.link())

    def detach(self) -> None:
        """Keep the values in a copy, as the shard may be written. Not collective."""
        copy = blocks.empty_shard(self.block.shape, self.block.dtype, "cpu")
        copy[...] = self.block
        current.note(f"copied the shard of {self.name}, whose old values are still referred to")
        self.form = source_form(self.form.result, copy.strides)
        self.block, self.address = copy, address_of(copy)
        if link := self.link and self.link():
            link.forget()
        self.link = None
        self.note_orphan()


class Link:
    """What fused functions know of a tensor. The tensor calls it before any use that might write."""

    __slots__ = ("__weakref__", "_source", "address", "form")

    def __init__(self, t: ShardedTensor) -> None:
        self._source: weakref.ref[Source] | None = None
        if type(block := t._shard) is not np.ndarray:
            raise Unfusable(f"a tensor is on {t.device}")
        self.form = source_form(type_of(t.shape, block.dtype, t.layout), block.strides)
        self.address = address_of(block)

    def source(self) -> Source | None:
        """Return the source that reads the shard in place, if any graph still has it."""
        return self._source() if self._source else None

    def forget(self) -> None:
        self._source = None

    def __call__(self) -> None:
        if source := self.source():
            source.detach()

    def __del__(self) -> None:
        if self.source():
            Source.note_orphan()


def link_of(t: ShardedTensor) -> Link:
    if not isinstance(link := t._before_use, Link):
        link = t.__dict__["_before_use"] = Link(t)
    return link


def source_of(t: ShardedTensor) -> Source:
    """Return the source of a tensor's present values."""
    link = link_of(t)
    if (source := link.source()) is None:
        source = Source(link.form, t._shard, link.address, link)
        link._source = weakref.ref(source)
        t.__dict__.pop("_block", None)
    return source


def array_source(array: Array) -> Source:
    """Return a source with a copy of an array, as nothing would tell us of a write to it."""
    result, copy = type_of(array.shape, array.dtype, None), np.array(array, order="C")
    return Source(source_form(result, copy.strides), copy, address_of(copy))


class Flattened(NamedTuple):
    """A graph, split into its structure and its values."""

    steps: Steps
    terms: list[Term]
    """The term of each step."""
    sources: list[Source]
    scalars: list[Any]


def flatten(root: Term) -> Flattened:
    steps: list[tuple[Any, ...]] = []
    numbers: dict[Term, int] = {}
    sources: list[Source] = []
    scalars: list[Any] = []
    _visit(root, steps, numbers, sources, scalars)
    return Flattened(tuple(steps), list(numbers), sources, scalars)


def _visit(
    term: Term, steps: list[Any], numbers: dict[Term, int], sources: list[Any], scalars: list[Any]
) -> int:
    step: list[Any] = [term.form]
    for each in term.operands:
        if type(each) is not Term and type(each) is not Source:
            step.append(~len(scalars))
            scalars.append(each)
        elif (number := numbers.get(each)) is None:
            step.append(_visit(each, steps, numbers, sources, scalars))
        else:
            step.append(number)
    if not term.operands:
        sources.append(term)
    numbers[term] = number = len(steps)
    steps.append(tuple(step))
    return number


def replay(graph: Flattened, group: Group) -> Any:
    """Compute a graph by the usual operations, one at a time. Collective if they are."""
    uses = Counter(each for _, *operands in graph.steps for each in operands)
    values = {~at: scalar for at, scalar in enumerate(graph.scalars)}
    for number, (form, *operands) in enumerate(graph.steps):
        if isinstance(source := graph.terms[number], Source):
            shape, layout = form.result.shape, form.result.layout
            values[number] = ShardedTensor(source.block, shape, layout, group) if layout else source.block
            continue
        values[number] = _as_usual(form, *(values[each] for each in operands))
        uses.subtract(operands)
        values = {each: value for each, value in values.items() if uses[each] or each == number}
    return values[len(graph.steps) - 1]


def _as_usual(form: Form, first: Any, *others: Any) -> Any:
    match form.kind:
        case "ufunc":
            return form.option(first, *others)
        case "where":
            return np.where(first, *others)
        case "astype":
            return first.astype(form.result.dtype)
        case "roll":
            return np.roll(first, form.option, range(first.ndim))
        case "slice":
            return first[form.option.entries()] if form.is_collective else first
        case "scalar":
            return first
    return getattr(first, form.kind)
