"""Shares a file among the ranks in batches. The planner treats the batches of a round as shards."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence

from ...layout import Shape
from ...layout.boxes import shape_of
from ...layout.mesh import Mesh
from ...layout.placement import Box, Cell, OneCellEach
from ...layout.runs import Region, interval
from ...layout.shapes import digits_of, flat_index
from .tiles import blocks_touching, tile_shape

# Large enough to hide the cost of a round, and small enough to stay in the cache between its passes.
BATCH_BYTES = 8 << 20


class BatchShares(ABC):
    """Numbered boxes of a stored tensor of `shape`. Each position of `mesh` has a range of the numbers."""

    shape: Shape
    mesh: Mesh

    @abstractmethod
    def numbers(self, position: int) -> range: ...

    @abstractmethod
    def box(self, number: int) -> Box: ...

    @abstractmethod
    def positions_touching(self, region: Region) -> range:
        """Return every position that has a box in `region`, and perhaps a few more."""

    @abstractmethod
    def largest(self) -> int:
        """Return an upper bound on the number of elements in a box."""


class Batches(BatchShares):
    """The blocks that touch `window`, grouped into boxes of about `most` elements and clipped to `bounds`.

    Each rank of `mesh` gets consecutive batches. So shards of rows hardly move, and ranks write far apart,
    which is fast on parallel file systems.
    """

    def __init__(
        self, shape: Shape, block: Shape, window: Box, bounds: Box, most: int, mesh: Mesh, order: str = "C"
    ) -> None:
        self.shape, self.mesh, self.window, self._bounds = shape, mesh, window, bounds
        self._block, self._most, self._order = block, most, order
        touched = blocks_touching(window, block)
        counts, way = shape_of(touched), 1 if order == "C" else -1
        share = -(-math.prod(counts) // mesh.size)
        rounds = max(1, -(-share // max(1, most // math.prod(block))))
        span = tile_shape(counts[::way], -(-share // rounds))[::way]
        self._origin = [first * size for (first, _), size in zip(touched, block, strict=True)]
        self._ends = [last * size for (_, last), size in zip(touched, block, strict=True)]
        self._extents = [blocks * size for blocks, size in zip(span, block, strict=True)]
        self._grid = [-(-count // blocks) for count, blocks in zip(counts, span, strict=True)]
        self._count = math.prod(self._grid)

    def sections(self, dims: Container[int]) -> list["Batches"]:
        """Split the window along the leading `dims`, into parts that have about one batch for each rank."""
        touched, way = blocks_touching(self.window, self._block), 1 if self._order == "C" else -1
        counts, most = shape_of(touched), self.mesh.size * max(1, self._most // math.prod(self._block))
        tile, spans = tile_shape(counts[::way], most)[::way], [[ends] for ends in self.window]
        for dim in itertools.takewhile(dims.__contains__, range(len(counts))[::way]):
            (low, high), step = self.window[dim], tile[dim] * self._block[dim]
            starts = range(self._origin[dim], high, step)
            spans[dim] = [(max(start, low), min(start + step, high)) for start in starts]
            if min(step, high - low) > 1:  # Splitting the next dimension too would leave gaps.
                break
        return [
            Batches(self.shape, self._block, box, self._bounds, self._most, self.mesh, self._order)
            for box in itertools.product(*spans)
        ] or [self]

    @property
    def form(self) -> tuple[Shape, ...]:
        """A key that is equal for sections whose batches and windows differ only by a shift."""
        rows = zip(self._origin, self._ends, self.window, self._bounds, strict=True)
        return tuple(
            (start - origin, stop - origin, max(low - origin, 0), min(end, high) - origin)
            for origin, end, (start, stop), (low, high) in rows
        )

    def rounds(self) -> Iterator["RoundPlacement"]:
        return (RoundPlacement(self, number) for number in range(len(self.numbers(0))))

    def numbers(self, position: int) -> range:
        return range(*(-(-at * self._count // self.mesh.size) for at in (position, position + 1)))

    def positions_touching(self, region: Region) -> range:
        if not all(region):
            return range(0)
        lows, highs = [], []
        for runs, origin, extent, count in zip(region, self._origin, self._extents, self._grid, strict=True):
            lows.append(max((min(run.start for run in runs) - origin) // extent, 0))
            highs.append(min((max(run.stop for run in runs) - 1 - origin) // extent, count - 1))
            if lows[-1] > highs[-1]:
                return range(0)
        first, last = (flat_index(ends, self._grid) * self.mesh.size // self._count for ends in (lows, highs))
        return range(first, last + 1)

    def box(self, number: int) -> Box:
        rows = zip(digits_of(number, self._grid), self._origin, self._extents, strict=True)
        return tuple(
            (max(origin + at * extent, low), min(origin + (at + 1) * extent, end, high))
            for (at, origin, extent), end, (low, high) in zip(rows, self._ends, self._bounds, strict=True)
        )

    def largest_shape(self) -> Shape:
        return tuple(map(min, self._extents, shape_of(self._bounds)))

    def largest(self) -> int:
        return math.prod(self.largest_shape())

    def largest_share(self) -> int:
        """Return an upper bound on any rank's `share_of`."""
        return self.largest() * len(self.numbers(0))

    def share_of(self, rank: int) -> int:
        """Return how many elements a rank's batches have in all."""
        position = self.mesh.position(rank)
        numbers = () if position is None else self.numbers(position)
        return sum(math.prod(shape_of(self.box(number))) for number in numbers)


class RoundPlacement(OneCellEach):
    """The batches of one round: at most one for each rank."""

    def __init__(self, batches: BatchShares, number: int) -> None:
        super().__init__(batches.shape, batches.mesh)
        self._batches, self._number = batches, number

    def box_of(self, rank: int) -> Box | None:
        cell = self.cell(rank)
        return None if cell is None else self._box(cell)

    def _box(self, cell: Cell) -> Box:
        return self._batches.box(self._batches.numbers(cell[0])[self._number])

    def _busy(self, positions: Sequence[int]) -> list[Cell]:
        return [(at,) for at in positions if self._number < len(self._batches.numbers(at))]

    def cell(self, rank: int) -> Cell | None:
        position = self.mesh.position(rank)
        return next(iter(self._busy(() if position is None else (position,))), None)

    def region(self, cell: Cell) -> Region:
        return tuple(itertools.starmap(interval, self._box(cell)))

    def cells_touching(self, region: Region) -> Iterable[Cell]:
        return self._busy(self._batches.positions_touching(region))

    def largest(self) -> int:
        return self._batches.largest()
