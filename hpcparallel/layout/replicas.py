"""Filling a replicated tensor: first one copy of each shard, and from that the others, by a Bcast."""

from .layout import Layout
from .moves import Call, Collective, Lines, Move
from .placement import Grid
from .shapes import Shape
from .steps import at_origin
from .transfer import Transfer

# Up to here, whoever has the data may as well send it to each copy.
_FEW_COPIES = 2


class _InPlace(Move):
    def keeps(self, rank: int) -> Transfer:
        return Transfer(rank, 0)


def replication(layout: Layout, shape: Shape) -> tuple[Layout, Move | None]:
    """The layout to fill first, and any move that then fills the rest, within the same blocks."""
    layout = at_origin(layout)
    if not isinstance(grid := layout.place(shape), Grid) or grid.copies(()) <= _FEW_COPIES:
        return layout, None
    mesh, spare = grid.mesh, grid.spare_axes
    replicating = [mesh.names[axis] for axis in spare if mesh.shape[axis] > 1]
    first = at_origin(Layout(mesh, *layout.cuts, partial=replicating))
    return first, _InPlace(first.place(shape), grid, None, Collective(Call.Bcast, Lines(mesh, spare)))
