"""Works out each tensor's whole shape from its shards, and its placements before and after."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...dtypes import DType
from ...errors import CorruptionError, LayoutError
from ...layout import Layout, Shape
from ...layout.placement import Placement
from ..messages import listing
from .schemes import Scheme
from .source_files import SourceFiles


class TensorPlan(NamedTuple):
    """A tensor, with a placement for each stage that has it. Their ranks are the positions of files."""

    name: str
    shape: Shape
    dtype: DType
    sources: tuple[Placement, ...]
    targets: tuple[Placement, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def plan_tensors(sources: SourceFiles, before: Scheme, after: Scheme) -> list[TensorPlan]:
    names = sorted(sources.tensors)
    before.learn(names, is_source=True)
    after.learn(names, is_source=False)
    stages = [before.stage_at(position) for position in before.mesh.ranks]
    tensors = []
    for name in names:
        try:
            held = tuple(_placements(name, sources, before, stages))
            shape = held[0].shape
            wanted = tuple(after.layout(name, stage, shape).place(shape) for stage in after.stages_of(name))
        except LayoutError as error:
            raise LayoutError(f"For {name!r}: {error}") from None
        tensors.append(TensorPlan(name, shape, sources.tensors[name].dtype, held, wanted))
    return tensors


def _placements(name: str, sources: SourceFiles, scheme: Scheme, stages: list[int]) -> Iterator[Placement]:
    """Yield a placement for each stage that has the tensor, however the source divides its layers."""
    shards = sources.tensors[name]
    by_stage: dict[int, dict[int, Shape]] = {}
    for position, shape in zip(shards.positions, shards.shapes, strict=True):
        by_stage.setdefault(stages[position], {})[position] = shape

    def disagreement(why: str) -> CorruptionError:
        rows = zip(shards.positions, shards.shapes, strict=True)
        # List the rarest shapes first, since those are most likely the wrong ones.
        shown = sorted(rows, key=lambda row: shards.shapes.count(row[1]))
        lines = listing([f"{shape} in {sources.path_of(name, position)}" for position, shape in shown])
        return CorruptionError(
            f"The shards of {name!r} disagree in shape{why}:{lines}\n"
            "Check that the files are of one checkpoint, and the rules and mesh those that it was cut by."
        )

    if len(set(map(len, shards.shapes))) > 1:
        raise disagreement("")
    whole = None
    for stage, shapes in by_stage.items():
        grid = _grid(scheme.outline(name, stage), len(shards.shapes[0]))
        cells = {position: _cell(grid, position) for position in grid.mesh.ranks}
        there = {cells[position] for position in shapes} if scheme.may_omit_replicas else ()
        if lacking := [at for at, cell in cells.items() if at not in shapes and cell not in there]:
            raise CorruptionError(
                f"A shard of {name!r} is missing. {sources.path_of(name, min(shapes))} has one, "
                f"but there is none in:{listing([sources.path_of(name, at) for at in lacking])}"
            )
        whole = whole or tuple(
            sum({cells[position][dim]: shape[dim] for position, shape in shapes.items()}.values())
            for dim in range(len(grid.shape))
        )
        try:
            placement = scheme.layout(name, stage, whole).place(whole)
        except LayoutError:
            if len(set(shapes.values())) > 1:
                raise disagreement("") from None
            raise
        for position, shape in shapes.items():
            if shape != (expected := local_shape(placement, position)):
                raise disagreement(f" (of {whole}, {sources.path_of(name, position)} should have {expected})")
        yield placement


@functools.lru_cache(maxsize=256)
def _grid(outline: Layout, ndim: int) -> Placement:
    """Return a placement that tells which piece of each dimension a position has, for any extents."""
    if len(outline.cuts) > ndim:
        raise LayoutError(f"Its layout cuts dimension {len(outline.cuts) - 1}, but it has only {ndim}.")
    return Layout(outline.mesh, *(cut and cut.axes for cut in outline.cuts)).place((1,) * ndim)


# A model's layers repeat, and with them its placements.
@functools.lru_cache(maxsize=1 << 14)
def _cell(placement: Placement, position: int) -> Shape:
    return placement.cell(position) or ()


@functools.lru_cache(maxsize=1 << 14)
def local_shape(placement: Placement, position: int) -> Shape:
    return placement.local_shape(position)
