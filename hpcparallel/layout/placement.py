"""A layout applied to a shape. It gives the region of a rank, and the ranks that hold a region."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from .cuts import Pieces
from .limits import counted, spend
from .mesh import Mesh, line_of
from .runs import Region, Runs, interval, shared_size, size_of
from .shapes import Shape, digits_of, flat_index

Cell: TypeAlias = tuple[int, ...]
"""The name of one distinct shard. The ranks that have a copy of it are its holders."""

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""

_MAX_PIECES_TRIED = 4096


class Placement(ABC):
    """The regions that the ranks of `mesh` hold of a tensor of `shape`."""

    shape: Shape
    mesh: Mesh
    cell_count: int
    # Cached, because a rank asks for its own with every new tensor.
    _last_local_shape: tuple[int | None, Shape] = (None, ())

    @abstractmethod
    def cell(self, rank: int) -> Cell | None:
        """Return the cell that `rank` holds, or None."""

    @abstractmethod
    def region(self, cell: Cell) -> Region: ...

    @abstractmethod
    def cells_touching(self, region: Region) -> Iterable[Cell]:
        """Return every cell that shares an index with `region`, and perhaps a few more."""

    @abstractmethod
    def copies(self, cell: Cell) -> int:
        """Return how many ranks hold `cell`."""

    @abstractmethod
    def holder(self, cell: Cell, copy: int) -> int: ...

    @abstractmethod
    def copy_of(self, rank: int) -> int:
        """Return the position of `rank` among the holders of its cell."""

    @abstractmethod
    def largest(self) -> int:
        """Return the number of elements in the largest shard."""

    def turn(self, rank: int, region: Region) -> int:
        """Return the position of `rank` in the list of all ranks whose cells touch `region`."""
        own = self.cell(rank)
        ahead = itertools.takewhile(lambda cell: cell != own, self.cells_touching(region))
        return sum(map(self.copies, ahead)) + self.copy_of(rank)

    def in_turn(self, region: Region, first: int, step: int) -> Iterator[tuple[Cell, int]]:
        """Return (cell, rank) for every `step`-th rank in the list of `turn`, from position `first` on."""
        queue = ((cell, copy) for cell in self.cells_touching(region) for copy in range(self.copies(cell)))
        return ((cell, self.holder(cell, copy)) for cell, copy in itertools.islice(queue, first, None, step))

    def filled_ranks(self) -> tuple[int, Callable[[int], int]]:
        """Return how many ranks may have elements, and a function that gives the n-th of them."""
        return self.mesh.size, self.mesh.ranks.__getitem__

    def region_of(self, rank: int) -> Region | None:
        cell = self.cell(rank)
        return None if cell is None else self.region(cell)

    def box_of(self, rank: int) -> Box | None:
        """Return what a rank holds if that is one box with elements, and otherwise None."""
        region = self.region_of(rank)
        if region is None or not all(
            len(runs) == 1 and runs[0].size == runs[0].stop - runs[0].start for runs in region
        ):
            return None
        return tuple((runs[0].start, runs[0].stop) for runs in region)

    def local_shape(self, rank: int) -> Shape:
        asked, shape = self._last_local_shape
        if rank != asked:
            region = self.region_of(rank)
            # A 0-d array can't be empty, so an absent shard has at least one dimension.
            shape = (0,) * max(1, len(self.shape)) if region is None else tuple(map(size_of, region))
            self._last_local_shape = rank, shape
        return shape


class OneCellEach(Placement):
    """A placement without replicas, in which a rank's cell is its position in the mesh."""

    def __init__(self, shape: Shape, mesh: Mesh) -> None:
        self.shape, self.mesh, self.cell_count = shape, mesh, mesh.size

    def copies(self, cell: Cell) -> int:
        return 1

    def holder(self, cell: Cell, copy: int) -> int:
        return self.mesh.ranks[cell[0]]

    def copy_of(self, rank: int) -> int:
        return 0


class Grid(Placement):
    """A placement in which each dimension is cut on its own, over the mesh axes in `dim_axes`."""

    def __init__(
        self, shape: Shape, mesh: Mesh, dim_axes: Sequence[tuple[int, ...]], pieces: Sequence[Pieces]
    ) -> None:
        self.shape, self.mesh, self.dim_axes, self.pieces = shape, mesh, dim_axes, pieces
        self.cut_axes = {axis for axes in dim_axes for axis in axes}
        self.spare_axes = tuple(axis for axis in range(len(mesh.shape)) if axis not in self.cut_axes)
        self.cell_count = math.prod(cut.count for cut in pieces)

    def sizes(self, axes: Iterable[int]) -> list[int]:
        return [self.mesh.shape[axis] for axis in axes]

    def index_on(self, axes: Sequence[int], coords: Sequence[int]) -> int:
        """Return the row-major position of `coords`, counting only `axes`."""
        return flat_index((coords[axis] for axis in axes), self.sizes(axes))

    def set_index(self, axes: Sequence[int], index: int, coords: list[int]) -> None:
        """Set `coords` on `axes` to the position `index`. This is the inverse of `index_on`."""
        for axis, digit in zip(axes, digits_of(index, self.sizes(axes)), strict=True):
            coords[axis] = digit

    def move_to_cell(self, cell: Cell, coords: list[int]) -> None:
        """Set `coords` on the cutting axes to those of `cell`."""
        for axes, piece in zip(self.dim_axes, cell, strict=True):
            if axes:
                self.set_index(axes, piece, coords)

    def cell(self, rank: int) -> Cell | None:
        coords = self.mesh.coords(rank)
        return None if coords is None else tuple(self.index_on(axes, coords) for axes in self.dim_axes)

    def region(self, cell: Cell) -> Region:
        return tuple(cut.runs(piece) for cut, piece in zip(self.pieces, cell, strict=True))

    def cells_touching(self, region: Region, pinned: Mapping[int, int] | None = None) -> Iterable[Cell]:
        """Return the cells that touch `region`.

        `pinned` keeps only the cells that have the given coordinates on the given mesh axes.
        """
        choices = []
        for cut, axes, runs in zip(self.pieces, self.dim_axes, region, strict=True):
            digits = [(self.mesh.shape[axis], (pinned or {}).get(axis)) for axis in axes]
            pieces = (piece for span in _touched(cut, runs) for piece in _matching(span, digits))
            choices.append(list(counted(pieces, 1)))
        spend(2 * math.prod(map(len, choices)))  # charged first, so that far too many are refused at once
        return itertools.product(*choices)

    def count_sharing(self, dim: int, runs: Runs) -> tuple[int, bool]:
        """Return how many pieces of dimension `dim` have indices in `runs`, and whether that is exact.

        If there are many candidates, the count comes from a sample.
        """
        cut = self.pieces[dim]
        if len(runs) == 1 == runs[0].repeats and (count := cut.count_meeting(runs[0].start, runs[0].stop)):
            return count, True
        spans = _touched(cut, runs)
        pieces: Iterable[int] = itertools.chain(*spans)
        if (total := sum(map(len, spans))) > _MAX_PIECES_TRIED:
            spend(len(spans) * _MAX_PIECES_TRIED // 16)
            pieces = (_piece_at(spans, at) for at in random.Random(0).sample(range(total), _MAX_PIECES_TRIED))
        found = [
            shared_size(cut.runs(piece), runs) > 0 for piece in counted(pieces, 3 + len(self.dim_axes[dim]))
        ]
        return max(sum(found) * total // max(1, len(found)), bool(runs)), len(found) == total

    def filled_ranks(self) -> tuple[int, Callable[[int], int]]:
        counts, pieces = zip(*(cut.filled() for cut in self.pieces), (self.copies(()), int), strict=True)
        if (count := math.prod(counts)) == self.mesh.size:
            return super().filled_ranks()

        def rank_at(place: int) -> int:
            spend(len(counts) + len(self.mesh.shape))
            *cell, copy = (piece(at) for piece, at in zip(pieces, digits_of(place, counts), strict=True))
            return self.holder(tuple(cell), copy)

        return count, rank_at

    def copies(self, cell: Cell) -> int:
        return self.mesh.size // self.cell_count

    def holder(self, cell: Cell, copy: int) -> int:
        coords = [0] * len(self.mesh.shape)
        self.move_to_cell(cell, coords)
        self.set_index(self.spare_axes, copy, coords)
        return self.mesh.rank_at(coords)

    def copy_of(self, rank: int) -> int:
        return self.index_on(self.spare_axes, self.mesh.coords(rank) or ())

    def turn(self, rank: int, region: Region) -> int:
        touched, counts = self._queue(region)
        places = (
            sum(len(range(span.start, min(span.stop, piece))) for span in spans)
            for piece, spans in zip(self.cell(rank) or (), touched, strict=True)
        )
        return flat_index((*places, self.copy_of(rank)), counts)

    def in_turn(self, region: Region, first: int, step: int) -> Iterator[tuple[Cell, int]]:
        touched, counts = self._queue(region)
        spend(2 * math.prod(counts) // step)
        for turn in range(first, math.prod(counts), step):
            *places, copy = digits_of(turn, counts)
            cell = tuple(map(_piece_at, touched, places))
            yield cell, self.holder(cell, copy)

    def _queue(self, region: Region) -> tuple[list[list[range]], list[int]]:
        """Return the pieces that `region` touches in each dimension, and their counts.

        The last count is the number of copies of a cell.
        """
        touched = [_touched(cut, runs) for cut, runs in zip(self.pieces, region, strict=True)]
        return touched, [*(sum(map(len, spans)) for spans in touched), self.copies(())]

    def largest(self) -> int:
        return math.prod(cut.largest() for cut in self.pieces)


class Boxes(Placement):
    """A placement in which each rank holds one box.

    As the target of a move, the boxes may overlap and leave gaps.
    """

    def __init__(self, shape: Shape, boxes: Mapping[int, Box]) -> None:
        self.shape, self.mesh = shape, line_of(list(boxes))
        holders: dict[Box, list[int]] = {}
        for rank, box in boxes.items():
            holders.setdefault(box, []).append(rank)
        self.boxes, self.holders = list(holders), list(holders.values())
        self.cell_count = len(self.boxes)
        self._places = {
            rank: (cell, copy) for cell, ranks in enumerate(self.holders) for copy, rank in enumerate(ranks)
        }
        self.bounds = np.array(self.boxes, np.int64).reshape(self.cell_count, len(shape), 2)

    def cell(self, rank: int) -> Cell | None:
        return self._places[rank][:1] if rank in self._places else None

    def region(self, cell: Cell) -> Region:
        return tuple(interval(start, stop) for start, stop in self.boxes[cell[0]])

    def cells_touching(self, region: Region) -> Iterable[Cell]:
        if not all(region):
            return []
        starts = [min(run.start for run in runs) for runs in region]
        stops = [max(run.stop for run in runs) for runs in region]
        meets = np.maximum(self.bounds[..., 0], starts) < np.minimum(self.bounds[..., 1], stops)
        cells = np.flatnonzero(meets.all(axis=1)).tolist()
        spend(15 + self.bounds.size // 100 + len(cells))
        return [(cell,) for cell in cells]

    def copies(self, cell: Cell) -> int:
        return len(self.holders[cell[0]])

    def holder(self, cell: Cell, copy: int) -> int:
        return self.holders[cell[0]][copy]

    def copy_of(self, rank: int) -> int:
        return self._places[rank][1]

    def largest(self) -> int:
        return max(math.prod(stop - start for start, stop in box) for box in self.boxes)


def _touched(cut: Pieces, runs: Runs) -> list[range]:
    """Return the pieces that may touch `runs`, as ascending ranges without repeats."""
    merged: list[range] = []
    spans = counted((span for run in runs for span in cut.touching(run)), 4)
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _piece_at(spans: Sequence[range], place: int) -> int:
    for span in spans:
        if place < len(span):
            break
        place -= len(span)
    return span[place]


def _matching(span: range, digits: Sequence[tuple[int, int | None]]) -> Iterator[int]:
    """Yield the numbers in `span` that have the pinned digits.

    Each digit is given as (radix, value), with None for any value.
    """
    if all(value is None for _, value in digits):
        yield from span
        return
    inner = math.prod(radix for radix, _ in digits[1:])
    leading = range(span.start // inner, (span.stop - 1) // inner + 1)
    if (value := digits[0][1]) is not None:
        leading = range(value, value + (value in leading))
    for digit in counted(leading, 2):
        base = digit * inner
        rest = range(max(span.start - base, 0), min(span.stop - base, inner))
        yield from (base + number for number in _matching(rest, digits[1:]))
