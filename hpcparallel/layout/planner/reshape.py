"""A reshape as an index map. Dimensions that trade elements are flattened into one, on both sides."""

import math
from collections.abc import Iterator, Sequence

from ..layout import Layout, slabs
from ..limits import counted, spend
from ..runs import Region, Run, Runs, interval, size_of, strided
from ..shapes import Shape
from .index_maps import IdentityMap, IndexMap
from .transfer import Product

# A run with up to this many intervals is followed interval by interval, which skips the ranks in between.
_FEW_REPEATS = 256


class ReshapeMap(IndexMap):
    def __init__(self, shape: Shape, new_shape: Shape) -> None:
        groups = matching_groups(shape, new_shape)
        self._source = _Flattening(shape, [old for old, _ in groups])
        self._target = _Flattening(new_shape, [new for _, new in groups])

    def match(self, source: Region, target: Region) -> Product:
        return IdentityMap().match(self._source.flatten(source), self._target.flatten(target))

    def sources_of(self, target: Region) -> Region:
        return self._source.cover(self._target.flatten(target))

    def targets_of(self, source: Region) -> Region:
        return self._target.cover(self._source.flatten(source))

    def source_shape(self, local_shape: Shape) -> Shape:
        return tuple(math.prod(local_shape[group]) for group in self._source.groups)

    def target_shape(self, local_shape: Shape) -> Shape:
        return tuple(math.prod(local_shape[group]) for group in self._target.groups)


def matching_groups(shape: Shape, new_shape: Shape) -> list[tuple[slice, slice]]:
    """Split both shapes into as many groups of dimensions as possible, with equal sizes in each pair."""
    groups = []
    old = new = 0
    if 0 not in shape:
        borders = {math.prod(new_shape[:dim]): dim for dim in range(len(new_shape), 0, -1)}
        for dim in range(1, len(shape)):
            size = math.prod(shape[:dim])
            if shape[dim - 1] > 1 and size in borders and size < math.prod(shape):
                groups.append((slice(old, dim), slice(new, borders[size])))
                old, new = dim, borders[size]
    return [*groups, (slice(old, len(shape)), slice(new, len(new_shape)))]


def layout_after_reshape(layout: Layout, shape: Shape, new_shape: Shape) -> Layout:
    """Return a layout for the new shape that keeps each cut with its data, so that little moves."""
    if layout.boxes is not None:
        return layout if shape == new_shape else slabs(layout.mesh.ranks, len(new_shape))
    entries: list[object] = [None] * len(new_shape)
    for old, new in matching_groups(shape, new_shape):
        cuts = {dim: cut for dim in range(len(shape))[old] if (cut := layout.cut(dim))}
        axes = tuple(axis for cut in cuts.values() for axis in cut.axes)
        dims = range(len(new_shape))[new]
        if cuts and dims:
            parts = layout.mesh.size_along(axes)
            dim = max(dims, key=lambda dim: min(new_shape[dim], parts))
            (first, cut), *others = cuts.items()
            entries[dim] = cut if not others and shape[first] == new_shape[dim] else axes
    return Layout(layout.mesh, *entries)  # type: ignore[arg-type]


class _Flattening:
    """One side of a reshape, with each of its `groups` of dimensions flattened into one."""

    def __init__(self, shape: Shape, groups: Sequence[slice]) -> None:
        self.shape, self.groups = shape, groups
        self._latest: tuple[Region, Region] | None = None

    def flatten(self, region: Region) -> Region:
        # The last result is cached, because a rank matches its own region against each peer's in turn.
        if self._latest is None or self._latest[0] != region:
            self._latest = (
                region,
                tuple(_flat_runs(region[group], self.shape[group]) for group in self.groups),
            )
        return self._latest[1]

    def cover(self, flat: Region) -> Region:
        """Return a region of the original shape that includes all of the flattened region `flat`."""
        return tuple(
            tuple({cover for run in runs for cover in _digit_cover(run, self.shape[group], dim)})
            for group, runs in zip(self.groups, flat, strict=True)
            for dim in range(len(self.shape[group]))
        )


def _flat_runs(region: Region, shape: Shape) -> Runs:
    """Return the row-major positions of a region's elements, built from the innermost dimension out."""
    if not all(region):
        return ()
    flat, inner = interval(0, 1), 1
    for runs, extent in zip(reversed(region), reversed(shape), strict=True):
        flat = tuple(part for run in runs for part in counted(_repeat(flat, inner, run), 3))
        inner *= extent
    return flat


def _repeat(row: Runs, width: int, rows: Run) -> Iterator[Run]:
    """Yield the runs of `row` once in each of `rows`, in a flattened matrix of `width` columns."""
    spend(1 + len(row) // 4)
    first = row[0]
    if size_of(row) == width:
        yield Run(rows.start * width, rows.length * width, rows.stride * width, rows.repeats)
    elif len(row) == 1 and first.repeats == 1 and rows.length == 1:
        yield from strided(rows.start * width + first.start, first.length, rows.stride * width, rows.repeats)
    elif len(row) == 1 and (first.repeats == 1 or first.stride * first.repeats == width):
        stride, repeats = width // first.repeats, first.repeats * rows.length
        for start in rows.starts():
            yield from strided(start * width + first.start, first.length, stride, repeats)
    else:
        for start in rows.starts():
            for index in range(start, start + rows.length):
                yield from (run._replace(start=index * width + run.start) for run in row)


def _digit_cover(run: Run, shape: Shape, dim: int) -> Runs:
    """Return indices of dimension `dim` that include those of the flat positions in `run`."""
    inner, extent = math.prod(shape[dim + 1 :]), shape[dim]

    def cover(start: int, stop: int) -> Runs:
        spend(3)
        first = start // inner % extent
        end = first + min(extent, (stop - 1) // inner - start // inner + 1)
        return interval(first, min(end, extent)) + interval(0, end - extent)

    head = cover(run.start, run.start + run.length)
    if run.repeats == 1 or run.stride % (inner * extent) == 0:
        return head
    if dim == 0 and run.stride % inner == 0:
        return strided(head[0].start, head[0].length, run.stride // inner, run.repeats)
    if run.repeats <= _FEW_REPEATS:
        return tuple(part for start in run.starts() for part in cover(start, start + run.length))
    return cover(run.start, run.stop)
