"""Turns a graph into a kernel's instructions, by pushing its views down to its sources."""

import functools
from typing import TypeAlias

from ..dtypes import DType
from ..layout.placement import Box
from ..layout.planner.stencil import Access, Subscript, constant, reads_within
from ..layout.shapes import Shape
from .forms import Form, whole_form
from .graph import Source, Steps, Term, flatten
from .kernels.text import Instruction, is_inline

Read: TypeAlias = tuple[int, Access]
"""A source's number, and an access to it."""


class Lowering:
    """The instructions that compute a graph in `dtype`, for the part of a target that `view` selects.

    Pointer k + 1 is `reads[k]`.
    """

    def __init__(self, steps: Steps, view: Form, dtype: DType) -> None:
        self._steps = steps
        self._numbers: dict[Instruction, int] = {}
        self._done: dict[tuple[int, Access], int] = {}
        leaves = [at for at, (form, *_) in enumerate(steps) if form.kind == "source"]
        self._sources = {at: number for number, at in enumerate(leaves)}
        self.sources: list[Form] = [steps[at][0] for at in leaves]
        self.reads: list[Read] = []
        scalars = {at: each for form, *ats in steps for at, each in zip(ats, form.inputs, strict=False)}
        self.scalars: list[DType] = [scalars[at] for at in sorted(scalars, reverse=True) if at < 0]

        selection = view.option
        self.window = _window_of(view)
        selected = tuple(
            constant(0) if extent == 1 else Subscript(dim, ((*self.window[dim], -self.window[dim][0]),))
            for dim, extent in zip(selection.origins, selection.shape, strict=True)
        )
        self.identity = _through_view(view, selected)
        """The access that reads each element of the target where it is written."""
        self._operand(len(steps) - 1, selected, dtype)
        self.program = list(self._numbers)

    def _add(self, instruction: Instruction) -> int:
        return self._numbers.setdefault(instruction, len(self._numbers))

    def _operand(self, at: int, access: Access, dtype: DType) -> int:
        if at < 0:
            return self._add(Instruction("scalar", dtype, (~at,)))
        given = self._steps[at][0].result
        key = at, _broadcast(access, given.shape)
        if key not in self._done:
            self._done[key] = self._value(*key)
        value = self._done[key]
        return value if given.dtype == dtype else self._add(Instruction("astype", dtype, (value,)))

    def _value(self, at: int, access: Access) -> int:
        form, *operands = self._steps[at]
        dtype = form.result.dtype
        if form.kind == "source":
            self.reads.append((self._sources[at], access))
            return self._add(Instruction("load", dtype, (len(self.reads),)))
        if form.is_view:
            return self._operand(operands[0], _through_view(form, access), dtype)
        values = tuple(
            self._operand(each, access, to) for each, to in zip(operands, form.inputs, strict=True)
        )
        if form.kind in ("astype", "scalar"):
            return values[0]
        if form.kind != "ufunc":
            return self._add(Instruction(form.kind, dtype, values))
        if is_inline(form.option.__name__, form.inputs):
            return self._add(Instruction(form.option.__name__, dtype, values))
        return self._add(Instruction("call", dtype, values, form.option))


def reads_part(term: Term, source: Source, view: Form) -> bool:
    """Return whether a term reads any of the part of a source that `view` selects, on any rank."""
    graph = flatten(term)
    return source in graph.sources and _reads_part(graph.steps, graph.sources.index(source), view)


@functools.lru_cache(maxsize=256)
def _reads_part(steps: Steps, source: int, view: Form) -> bool:
    kind = steps[-1][0].result
    lowering, part = Lowering(steps, whole_form(kind), kind.dtype), _window_of(view)
    return any(at == source and reads_within(access, lowering.window, part) for at, access in lowering.reads)


def _window_of(view: Form) -> Box:
    return tuple((pick.start, pick.stop) for pick in view.option.picks)


def _broadcast(access: Access, shape: Shape) -> Access:
    lined_up = zip(shape[::-1], (*access[::-1], *[constant(0)] * len(shape)), strict=False)
    return tuple(constant(0) if extent == 1 else each for extent, each in lined_up)[::-1]


def _through_view(form: Form, access: Access) -> Access:
    """Return the access to a view's operand, given that to the view."""
    if form.kind == "roll":
        return tuple(map(Subscript.rolled, access, form.option, form.result.shape))
    picks, origins = form.option.picks, form.option.origins
    return tuple(
        access[origins.index(dim)].shifted(pick.start) if dim in origins else constant(pick.start)
        for dim, pick in enumerate(picks)
    )
