"""Decides which replica sends to which rank. Both ends work that out alone, with the same result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..limits import counted
from ..placement import Cell, Grid, Placement
from ..runs import Region
from .index_maps import IdentityMap, IndexMap


class Pairing(ABC):
    @abstractmethod
    def sender(self, cell: Cell, receiver: int) -> int:
        """Return the holder of source `cell` that sends to `receiver`, which doesn't hold that cell."""

    @abstractmethod
    def receivers(self, sender: int, cell: Cell) -> Iterator[tuple[Cell, int]]:
        """Yield (target cell, rank) for the ranks that `sender` would serve. Some may need nothing."""


def pair(source: Placement, target: Placement, index_map: IndexMap) -> Pairing:
    if isinstance(source, Grid) and isinstance(target, Grid) and share_mesh(source, target):
        return _Nearest(source, target, index_map)
    return _RoundRobin(source, target, index_map)


def share_mesh(a: Placement, b: Placement) -> bool:
    return a.mesh.shape == b.mesh.shape and a.mesh.ranks == b.mesh.ranks


class _RoundRobin(Pairing):
    """A pairing that numbers the ranks that need a cell, and gives them to its holders in turn."""

    def __init__(self, source: Placement, target: Placement, index_map: IndexMap) -> None:
        self.source, self.target, self.index_map = source, target, index_map

    def _needed(self, cell: Cell) -> Region:
        return self.index_map.targets_of(self.source.region(cell))

    def sender(self, cell: Cell, receiver: int) -> int:
        copies = self.source.copies(cell)
        turn = self.target.turn(receiver, self._needed(cell)) if copies > 1 else 0
        return self.source.holder(cell, turn % copies)

    def receivers(self, sender: int, cell: Cell) -> Iterator[tuple[Cell, int]]:
        source = self.source
        for wanted, receiver in self.target.in_turn(
            self._needed(cell), source.copy_of(sender), source.copies(cell)
        ):
            if source.cell(receiver) != cell:
                yield wanted, receiver


class _Nearest(Pairing):
    """A pairing within one mesh: the sender has the receiver's coordinates on the replicating axes.

    From Layout("x") to Layout("y"), that would leave all the sending to the diagonal. So where a
    replicating axis decides which cells a rank needs, it rotates: the next rank along is served by the
    nearest replica, the one after by the replica beside that, and so on.
    """

    def __init__(self, source: Grid, target: Grid, index_map: IndexMap) -> None:
        self.source, self.target, self.index_map = source, target, index_map
        self.rotating = _rotating_axes(source, target, index_map)
        self.cut_in_both = sorted(source.cut_axes & target.cut_axes)
        self.cut_in_source = sorted(source.cut_axes - target.cut_axes)

    def _ahead(self, axes: list[int], of: list[int], coords: list[int]) -> int:
        grid = self.source
        return (grid.index_on(axes, coords) - grid.index_on(axes, of)) % self._count(axes)

    def _count(self, axes: list[int]) -> int:
        return math.prod(self.source.sizes(axes))

    def sender(self, cell: Cell, receiver: int) -> int:
        grid = self.source
        theirs = list(grid.mesh.coords(receiver) or ())
        coords = list(theirs)
        grid.move_to_cell(cell, coords)
        if self.rotating:
            distance = self._ahead(self.cut_in_both, coords, theirs) * self._count(self.cut_in_source)
            distance += self._ahead(self.cut_in_source, coords, theirs)
            replica = grid.index_on(self.rotating, theirs) + distance - 1
            grid.set_index(self.rotating, replica % self._count(self.rotating), coords)
        return grid.mesh.rank_at(coords)

    def receivers(self, sender: int, cell: Cell) -> Iterator[tuple[Cell, int]]:
        grid = self.source
        mine = list(grid.mesh.coords(sender) or ())
        if grid.cell_count <= self._count(self.rotating):
            return self._at_each_distance(mine)
        return self._from_target_cells(mine, cell)

    def _at_each_distance(self, mine: list[int]) -> Iterator[tuple[Cell, int]]:
        """Yield the receivers by inverting `sender`: a holder serves one rank at each distance."""
        grid = self.source
        for distance in range(1, grid.cell_count):
            theirs = list(mine)
            shifts = (*divmod(distance, self._count(self.cut_in_source)), 1 - distance)
            for axes, shift in zip(
                (self.cut_in_both, self.cut_in_source, self.rotating), shifts, strict=True
            ):
                grid.set_index(axes, (grid.index_on(axes, mine) + shift) % self._count(axes), theirs)
            receiver = grid.mesh.rank_at(theirs)
            yield self.target.cell(receiver) or (), receiver

    def _from_target_cells(self, mine: list[int], cell: Cell) -> Iterator[tuple[Cell, int]]:
        """Yield the same ranks as `_at_each_distance`, by starting from the target cells that need the data.

        This is quicker if the source has many cells.
        """
        grid = self.source
        pinned = {axis: mine[axis] for axis in grid.spare_axes if axis not in self.rotating}
        free, replicas = self._count(self.cut_in_source), self._count(self.rotating)
        origin = grid.index_on(self.cut_in_source, mine)
        cells = self.target.cells_touching(self.index_map.targets_of(grid.region(cell)), pinned)
        for wanted in counted(cells, 10 + len(mine) + len(cell)):
            theirs = list(mine)
            self.target.move_to_cell(wanted, theirs)
            base = self._ahead(self.cut_in_both, mine, theirs) * free
            first = (self._ahead(self.rotating, theirs, mine) + 1 - base) % replicas
            for ahead in range(first, free, replicas):
                if base + ahead:  # at distance 0, the rank holds the cell itself
                    grid.set_index(self.cut_in_source, (origin + ahead) % free, theirs)
                    yield wanted, grid.mesh.rank_at(theirs)


def _rotating_axes(source: Grid, target: Grid, index_map: IndexMap) -> list[int]:
    if not source.cut_axes:
        return []
    if not isinstance(index_map, IdentityMap):
        return sorted(target.cut_axes - source.cut_axes)
    return [
        axis
        for before, after in zip(source.dim_axes, target.dim_axes, strict=True)
        if after[: len(before)] != before
        for axis in after
        if axis not in source.cut_axes
    ]
