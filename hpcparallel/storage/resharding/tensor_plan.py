"""Works out each tensor's whole shape from its shards, and its placements before and after."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...dtypes import DType
from ...errors import CorruptionError, LayoutError
from ...layout import Layout, Shape
from ...layout.placement import Placement
from ..messages import listing
from .schemes import HeldTensor, Scheme
from .source_files import SourceFiles

_IF_MEANT = 'if torch.chunk did cut them so, put blocks = "chunk" in the rules'
_EMPTY = (0,)  # PyTorch may give an empty shard this shape, whatever its tensor's dimensions.


class TensorPlan(NamedTuple):
    """A tensor, with a placement for each submesh that has it. Their ranks are the positions of files.

    `name` is its name in the whole model. Files that number their layers from 0 have another.
    """

    name: str
    shape: Shape
    dtype: DType
    sources: tuple[Placement, ...]
    targets: tuple[Placement, ...]
    source_name: str
    target_name: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def held_tensors(sources: SourceFiles, scheme: Scheme) -> dict[str, HeldTensor]:
    """Return the sources' tensors by their names in the whole model."""
    tables = sorted(sources.tensors.items())
    return scheme.identify({name: HeldTensor(name, table.positions, table.shapes) for name, table in tables})


def plan_sources(held: Mapping[str, HeldTensor], sources: SourceFiles, scheme: Scheme) -> list[TensorPlan]:
    """Return the tensors, as yet without targets."""
    tensors, irregular = {}, []
    for name, shards in held.items():
        fit = _ShardFit(name, shards, sources, scheme)
        with _errors_for(name):
            placements = tuple(fit.placements())
        dtype = sources.tensors[shards.stored_name].dtype
        tensors[name] = TensorPlan(name, placements[0].shape, dtype, placements, (), shards.stored_name, name)
        if fit.is_irregular:
            irregular.append(fit)
    if irregular:
        _require_plausible(irregular, tensors, scheme)
    return list(tensors.values())


def plan_targets(tensors: Sequence[TensorPlan], scheme: Scheme) -> Iterator[TensorPlan]:
    for tensor in tensors:
        name, shape = tensor.name, tensor.shape
        with _errors_for(name):
            targets = tuple(scheme.layout(name, at, shape).place(shape) for at in scheme.submeshes_of(name))
        yield tensor._replace(targets=targets, target_name=scheme.stored_name(name))


@contextlib.contextmanager
def _errors_for(name: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise LayoutError(f"For {name!r}: {error}") from None


class _ShardFit:
    """Fits placements to one tensor's shards. It `is_irregular` if they fit only a scheme's other layout."""

    def __init__(self, name: str, shards: HeldTensor, sources: SourceFiles, scheme: Scheme) -> None:
        self.name, self._shards, self._scheme = name, shards, scheme
        self._path = functools.partial(sources.path_of, shards.stored_name)
        self.is_irregular = False

    def placements(self) -> Iterator[Placement]:
        """Yield a placement for each submesh that has the tensor, however the source divides its layers."""
        by_submesh: dict[int, dict[int, Shape]] = {}
        for position, shape in zip(self._shards.positions, self._shards.shapes, strict=True):
            by_submesh.setdefault(self._scheme.submesh_at(self.name, position), {})[position] = shape
        ndims = {len(shape) for shape in self._shards.shapes if shape != _EMPTY} or {1}
        if len(ndims) > 1:
            raise self.disagreement("")
        ndim, whole = min(ndims), None
        for submesh, shapes in by_submesh.items():
            cells = self._cells(submesh, shapes, ndim)
            whole = whole or tuple(
                sum(
                    {
                        cells[at][dim]: shape[dim] for at, shape in shapes.items() if len(shape) == ndim
                    }.values()
                )
                for dim in range(ndim)
            )
            yield self._placement(submesh, shapes, whole)

    def _cells(self, submesh: int, shapes: Mapping[int, Shape], ndim: int) -> dict[int, Shape]:
        """Return which piece of each dimension every position has, and raise if a shard is missing."""
        grid = _grid(self._scheme.outline(self.name, submesh), ndim)
        cells = {position: _cell(grid, position) for position in grid.mesh.ranks}
        there = {cells[position] for position in shapes} if self._scheme.may_omit_replicas else ()
        if lacking := [at for at, cell in cells.items() if at not in shapes and cell not in there]:
            raise CorruptionError(
                f"A shard of {self._shards.stored_name!r} is missing. {self._path(min(shapes))} has one, "
                f"but there is none in:{listing([self._path(at) for at in lacking])}"
            )
        return cells

    def _placement(self, submesh: int, shapes: Mapping[int, Shape], whole: Shape) -> Placement:
        try:
            placement = self._scheme.layout(self.name, submesh, whole).place(whole)
        except LayoutError:
            if len(set(shapes.values())) > 1:
                raise self.disagreement("") from None
            raise
        if (misfit := _first_misfit(placement, shapes)) is None:
            return placement
        with contextlib.suppress(LayoutError):
            other = self._scheme.other_layout(self.name, submesh, whole)
            if other and _first_misfit(other.place(whole), shapes) is None:
                self.is_irregular = True
                return other.place(whole)
        raise self.disagreement(
            f" (of {whole}, {self._path(misfit)} should have {local_shape(placement, misfit)})"
        )

    def disagreement(self, why: str) -> CorruptionError:
        name, positions, shapes = self._shards
        counts = Counter(shapes)
        # List the rarest shapes first, since those are most likely the wrong ones.
        shown = sorted(zip(positions, shapes, strict=True), key=lambda row: counts[row[1]])
        lines = listing([f"{shape} in {self._path(position)}" for position, shape in shown])
        return CorruptionError(
            f"The shards of {name!r} disagree in shape{why}:{lines}\n"
            "Check that the files are of one checkpoint, and the rules and mesh those that it was cut by."
        )


def _first_misfit(placement: Placement, shapes: Mapping[int, Shape]) -> int | None:
    for position, shape in shapes.items():
        if shape != (expected := local_shape(placement, position)) and (shape != _EMPTY or all(expected)):
            return position
    return None


def _require_plausible(fits: Sequence[_ShardFit], tensors: Mapping[str, TensorPlan], scheme: Scheme) -> None:
    """Raise if a last shard that lost rows has passed for the short one that `torch.chunk` leaves.

    It then has an extent that no other tensor has, where it should share one with others of its kind.
    """
    users = Counter(extent for tensor in tensors.values() for extent in set(tensor.shape))
    sizes = Counter(filter(None, (scheme.extent_of(name, tensor.shape) for name, tensor in tensors.items())))
    for fit in fits:
        shape = tensors[fit.name].shape
        if (own := scheme.extent_of(fit.name, shape)) and sizes[own] == 1:
            for key, size in sizes.keys() - {own}:
                if key == own[0]:
                    raise fit.disagreement(
                        f" (they make {shape}, but another tensor's {key} is {size}; {_IF_MEANT})"
                    )
        if all(users[extent] > 1 or users[2 * extent] for extent in shape):  # A fused pair has it twice.
            continue
        others = {tensors[name].shape for name in scheme.counterparts(fit.name)}
        if len(others) == 1 and shape not in others:
            raise fit.disagreement(
                f" (they make {shape}, but the other layers have {others.pop()}; {_IF_MEANT})"
            )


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
