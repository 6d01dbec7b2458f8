"""Filling a replicated tensor: first one copy of each shard, and from that the others, by a Bcast."""

from collections.abc import Iterable

from .moves import Call, Collective, Lines, Move
from .placement import Cell, Grid, Placement
from .runs import Region
from .transfer import Transfer

# Up to here, whoever has the data may as well send it to each copy.
_FEW_COPIES = 2


class _FirstCopies(Placement):
    def __init__(self, grid: Grid) -> None:
        self.shape, self.mesh, self.cell_count, self.grid = grid.shape, grid.mesh, grid.cell_count, grid

    def cell(self, rank: int) -> Cell | None:
        cell = self.grid.cell(rank)
        return None if cell is None or self.grid.copy_of(rank) else cell

    def region(self, cell: Cell) -> Region:
        return self.grid.region(cell)

    def cells_touching(self, region: Region) -> Iterable[Cell]:
        return self.grid.cells_touching(region)

    def copies(self, cell: Cell) -> int:
        return 1

    def holder(self, cell: Cell, copy: int) -> int:
        return self.grid.holder(cell, 0)

    def copy_of(self, rank: int) -> int:
        return 0

    def largest(self) -> int:
        return self.grid.largest()


class _InPlace(Move):
    def keeps(self, rank: int) -> Transfer:
        return Transfer(rank, 0)


def first_copies(placement: Placement) -> Placement:
    """The ranks to fill, before `replication` fills the rest."""
    if isinstance(placement, Grid) and placement.copies(()) > _FEW_COPIES:
        return _FirstCopies(placement)
    return placement


def replication(placement: Placement) -> Move | None:
    """A move whose source and target are one block, if any rank is left to fill."""
    if not isinstance(first := first_copies(placement), _FirstCopies):
        return None
    return _InPlace(first, placement, None, Collective(Call.Bcast, Lines(first.mesh, first.grid.spare_axes)))
