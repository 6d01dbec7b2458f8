"""One plane of a tensor, with the ranks that hold its parts. Every picture of a layout shows one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..dtypes import Array
from .boxes import OpenBox
from .cuts import Blocks, Cut, Cyclic, Segments
from .mesh import Mesh
from .owners import owners_of
from .placement import Placement
from .shapes import Shape

_PIXELS = 128
_MAX_LABELS = 64
COLOURS = 12


class LayoutLike(Protocol):
    """What this module uses of a Layout, which draws itself with it."""

    mesh: Mesh
    cuts: tuple[Cut | None, ...]
    partial: tuple[str, ...]
    boxes: tuple[OpenBox, ...] | None

    def place(self, shape: Shape, /) -> Placement: ...


class Side(NamedTuple):
    """One side of a plane: the first `shown` indices of dimension `dim`, which has `extent`.

    `dim` is None if the tensor has too few dimensions.
    """

    dim: int | None = None
    shown: int = 1
    extent: int = 1

    def samples(self) -> Array:
        pixels = min(self.shown, _PIXELS)
        return np.array([(2 * pixel + 1) * self.shown // (2 * pixels) for pixel in range(pixels)])

    def __str__(self) -> str:
        cropped = f", first {self.shown:,} of {self.extent:,}" if self.shown < self.extent else ""
        return f"dimension {self.dim}{cropped}"


class Patch(NamedTuple):
    """A rectangle with one first holder. Its borders are shares of the plane's sides."""

    top: float
    left: float
    bottom: float
    right: float
    rank: int
    label: str


class Plane:
    """The plane of the dimensions that are cut, up to two, at index 0 of the others. `shape` has elements.

    `owners` has the first holder of each sampled element. `patches` is empty if there are too many to label.
    """

    def __init__(self, layout: LayoutLike, shape: Shape, prefer: Sequence[int] = ()) -> None:
        dims = sorted(list(dict.fromkeys([*drawn_dims(layout), *prefer, *range(len(shape))]))[:2])
        self.rows, self.columns = [Side()] * (2 - len(dims)) + [_side(layout, shape, dim) for dim in dims]
        placement = layout.place(shape)
        down, across = self.rows.samples()[:, None], self.columns.samples()
        indices = [{self.rows.dim: down, self.columns.dim: across}.get(dim, 0) for dim in range(len(shape))]
        self.owners = np.broadcast_to(owners_of(placement, indices), (down.size, across.size))
        corners = list(itertools.islice(_rectangles(self.owners), _MAX_LABELS + 1))
        separator = " + " if layout.partial and _has_only_addends(layout) else ", "
        self.patches = [
            Patch(
                *(top / down.size, left / across.size, bottom / down.size, right / across.size),
                rank := int(self.owners[top, left]),
                _holders(placement, rank, separator),
            )
            for top, left, bottom, right in (corners if len(corners) <= _MAX_LABELS else ())
        ]


def colour_of(rank: Any) -> Any:
    """Return a rank's place in a palette. The colours shift in each cycle, so ranks a cycle apart differ."""
    return (rank + rank // COLOURS) % COLOURS


def drawn_dims(layout: LayoutLike) -> list[int]:
    cut = [dim for box in layout.boxes or () for dim, ends in enumerate(box) if ends != (None, None)]
    return cut + [dim for dim, entry in enumerate(layout.cuts) if entry]


def example_shape(layout: LayoutLike) -> Shape:
    """Return a shape of two dimensions or more that shows a layout's pattern."""
    if layout.boxes is None:
        extents = [_example_extent(layout.mesh, cut) for cut in layout.cuts]
    else:
        extents = list(map(_reach, itertools.zip_longest(*layout.boxes, fillvalue=(None, None))))
    return (*extents, 1, 1)[: max(2, len(extents))]


def _example_extent(mesh: Mesh, cut: Cut | None) -> int:
    if isinstance(cut, Cyclic):
        return 3 * cut.block * mesh.size_along(cut.axes)
    if isinstance(cut, Blocks) and cut.sizes is None:
        return _PIXELS * cut.align * mesh.size_along(cut.axes)
    return sum(cut.sizes or ()) if isinstance(cut, Blocks | Segments) else 1


def _reach(intervals: Sequence[tuple[int | None, int | None]]) -> int:
    """Return an extent that the boxes fit. If the last is open, it gets the mean size of the others."""
    ends = {end for interval in intervals for end in interval if end}
    front, back = max(ends | {0}), -min(ends | {0})
    is_closed = not back and all(stop is not None or not start for start, stop in intervals)
    return max(1, front + back + (0 if is_closed else -(-(front + back) // len(ends))))


def _side(layout: LayoutLike, shape: Shape, dim: int) -> Side:
    """Sampling a long cyclic dimension would show a false pattern, so only its first periods are drawn."""
    cut, extent = layout.cuts[dim] if dim < len(layout.cuts) else None, shape[dim]
    is_cropped = isinstance(cut, Cyclic) and extent > _PIXELS
    return Side(dim, min(extent, _example_extent(layout.mesh, cut)) if is_cropped else extent, extent)


def _rectangles(owners: Array) -> Iterator[tuple[int, int, int, int]]:
    """Yield the top, left, bottom and right of each rectangle that has one owner."""
    padded = np.pad(owners, 1, constant_values=-1)
    for top, left in np.argwhere((owners != padded[:-2, 1:-1]) & (owners != padded[1:-1, :-2])).tolist():
        height = np.argmax(padded[top + 1 :, left + 1] != owners[top, left])
        width = np.argmax(padded[top + 1, left + 1 :] != owners[top, left])
        yield top, left, top + int(height), left + int(width)


def _has_only_addends(layout: LayoutLike) -> bool:
    """Return whether the ranks that hold the same indices all have different addends."""
    cutting = {axis for cut in layout.cuts if cut for axis in cut.axes}
    return set(layout.mesh.names) - cutting == set(layout.partial)


def _holders(placement: Placement, first: int, separator: str) -> str:
    cell = placement.cell(first) or ()
    copies = placement.copies(cell)
    if copies > 4:
        return f"{first} and {copies - 1:,} more"
    return separator.join(str(placement.holder(cell, copy)) for copy in range(copies))
