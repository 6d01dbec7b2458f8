"""Turns two layouts into moves, and recognises the moves that are MPI collectives."""

import math
from collections.abc import Sequence

from ..cuts import Blocks
from ..layout import Entry, Layout
from ..limits import check_listing
from ..mesh import Mesh, line_of, same_members
from ..placement import Grid
from ..shapes import Shape
from .move import Call, Collective, Move, SubMeshes, Summation
from .pairing import share_mesh
from .reshape import ReshapeMap
from .transfer import Transfer

# With fewer ranks, a root's own messages are as fast as a Gather or a Scatter.
MIN_RANKS_TO_GATHER = 32
# For up to this many copies, sending the data to each directly is as good as a Bcast.
_FEW_COPIES = 2


def steps_between(shape: Shape, src: Layout, dst: Layout, new_shape: Shape) -> tuple[Move, ...]:
    """Return the moves of a plan: a summation, a move, or a summation and then a move."""
    source = src.place(shape)
    if (src, shape) == (dst, new_shape):
        return (Move(source, source),)
    dst = at_origin(dst)
    pending = _pending_axes(src)
    if not pending:
        return (_move(shape, src, dst, new_shape),)
    submeshes = SubMeshes(src.mesh, pending)
    if shape == new_shape and (change := _axes_changed(shape, src, dst)) in (((), ()), ((), pending)):
        call = Call.Reduce_scatter if change[1] else Call.Allreduce
        return (Summation(source, dst.place(shape), collective=Collective(call, submeshes)),)
    if (
        shape == new_shape
        and source.cell_count == dst.place(shape).cell_count == 1
        and same_members(src.mesh, dst.mesh)
    ):
        return (Summation(source, dst.place(shape), collective=Collective(Call.Allreduce, submeshes)),)
    summed = _scattered(shape, src, dst)
    call = Call.Allreduce if summed == src.resolved() else Call.Reduce_scatter
    summation = Summation(source, summed.place(shape), collective=Collective(call, submeshes))
    return summation, _move(shape, summed, dst, new_shape)


def _move(shape: Shape, src: Layout, dst: Layout, new_shape: Shape) -> Move:
    if shape != new_shape:
        return Move(src.place(shape), dst.place(new_shape), ReshapeMap(shape, new_shape))
    collective = _collective(shape, src, dst) if math.prod(shape) else None
    return Move(src.place(shape), dst.place(shape), collective=collective)


def _collective(shape: Shape, src: Layout, dst: Layout) -> Collective | None:
    source, target = src.place(shape), dst.place(shape)
    if change := _axes_changed(shape, src, dst):
        dropped, added = change
        if dropped and added in ((), dropped):
            return Collective(Call.Alltoall if added else Call.Allgather, SubMeshes(src.mesh, dropped))
    for call, one, many in ((Call.Gather, target, source), (Call.Scatter, source, target)):
        is_spread = many.cell_count == many.mesh.size >= MIN_RANKS_TO_GATHER
        if is_spread and one.mesh.size == 1 and many.cell(one.mesh.ranks[0]) is not None:
            return Collective(call, _all_of(many.mesh))
    everyone = _all_of(dst.mesh)
    if dst.mesh.size == 1 or source.cell_count < src.mesh.size:
        return None
    if target.cell_count == 1 and src.mesh.size == 1:
        root = src.mesh.ranks[0]
        if dst.mesh.position(root) is not None:
            return Collective(Call.Bcast, everyone)
        check_listing(dst.mesh.size, "A broadcast from outside the target mesh")
        return Collective(Call.Bcast, SubMeshes(line_of([root, *dst.mesh.ranks]), (0,)))
    if not same_members(src.mesh, dst.mesh):
        return None
    if target.cell_count == 1:
        return Collective(Call.Allgather, everyone)
    if isinstance(source, Grid) and isinstance(target, Grid) and target.cell_count == dst.mesh.size:
        crossed = not any(a and b for a, b in zip(source.dim_axes, target.dim_axes, strict=True))
        return Collective(Call.Alltoall, everyone) if crossed else None
    return None


def _all_of(mesh: Mesh) -> SubMeshes:
    return SubMeshes(mesh, tuple(range(len(mesh.shape))))


def _axes_changed(shape: Shape, src: Layout, dst: Layout) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the mesh axes that stop cutting, and those that start.

    Return None unless each dimension only merges its pieces or only divides them.
    """
    source, target = src.place(shape), dst.place(shape)
    if not (isinstance(source, Grid) and isinstance(target, Grid) and share_mesh(source, target)):
        return None
    dropped: list[int] = []
    added: list[int] = []
    for dim, (before, after) in enumerate(zip(source.dim_axes, target.dim_axes, strict=True)):
        kept = min(len(before), len(after))
        old, new = src.cut(dim), dst.cut(dim)
        if kept and old and new:
            alike = type(old) is type(new) and old.options() == new.options()
            if not (alike and before[:kept] == after[:kept] and (before == after or old.is_plain)):
                return None
        dropped += before[kept:]
        added += after[kept:]
    return tuple(sorted(dropped)), tuple(sorted(added))


def _pending_axes(layout: Layout) -> tuple[int, ...]:
    mesh = layout.mesh
    return tuple(
        axis for axis, name in enumerate(mesh.names) if name in layout.partial and mesh.shape[axis] > 1
    )


def at_origin(layout: Layout) -> Layout:
    """Return the layout that a move fills for this target.

    If it has a pending sum, the value goes to coordinate 0 of the pending axes.
    """
    pending = _pending_axes(layout)
    if not pending:
        return layout.resolved()
    mesh = layout.mesh
    others = tuple(axis for axis in range(len(mesh.shape)) if axis not in pending)
    axes = {mesh.names[axis]: mesh.shape[axis] for axis in others}
    axes |= {name: 1 for name in mesh.names if name not in axes}
    return Layout(Mesh(axes, ranks=_first_line(mesh, others)), *layout.cuts)


def _first_line(mesh: Mesh, axes: tuple[int, ...]) -> Sequence[int]:
    """Return the ranks at coordinate 0 of all axes but `axes`. If `axes` are adjacent, this is a slice."""
    submeshes = SubMeshes(mesh, axes)
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        step = math.prod(mesh.shape[axes[-1] + 1 :])
        return mesh.ranks[: submeshes.size * step : step]
    check_listing(submeshes.size, "A target whose pending axis lies between two others")
    return submeshes.members(mesh.ranks[0])


def _scattered(shape: Shape, src: Layout, dst: Layout) -> Layout:
    """Return the layout to reduce-scatter into.

    The pending axes cut the dimension that can be divided furthest. In a tie, that is one that `dst` cuts.
    """
    parts = src.mesh.size_along(src.partial)
    local = src.local_shape(shape, src.mesh.ranks[0])
    dims = [dim for dim in range(len(shape)) if (cut := src.cut(dim)) is None or cut.is_plain]
    if not dims:
        return src.resolved()
    dim = max(dims, key=lambda dim: (min(local[dim], parts), dst.cut(dim) is not None))
    entries: list[Entry] = [src.cut(other) for other in range(len(shape))]
    cut = src.cut(dim)
    entries[dim] = Blocks((cut.axes if cut else ()) + src.partial)
    return Layout(src.mesh, *entries)


class _InPlaceBcast(Move):
    def keeps(self, rank: int) -> Transfer:
        return Transfer(rank, 0)


def plan_replication(layout: Layout, shape: Shape) -> tuple[Layout, Move | None]:
    """Plan how to fill a replicated tensor: first one copy of each shard, then the others by a Bcast.

    Return the layout of the first copies, and the move that fills the rest in place, or None.
    """
    layout = at_origin(layout)
    if not isinstance(grid := layout.place(shape), Grid) or grid.copies(()) <= _FEW_COPIES:
        return layout, None
    mesh, spare = grid.mesh, grid.spare_axes
    replicating = [mesh.names[axis] for axis in spare if mesh.shape[axis] > 1]
    first = at_origin(Layout(mesh, *layout.cuts, partial=replicating))
    return first, _InPlaceBcast(
        first.place(shape), grid, None, Collective(Call.Bcast, SubMeshes(mesh, spare))
    )
