"""The transpose of a move: the same transfers, from the receivers back to the senders.

A move is a linear map from all ranks' source shards to all their target shards, and this is its adjoint. An
element that was copied to several places gets the sum of what they hold, and one that was not read gets zero.
"""

from collections.abc import Iterator

from ..layout import Layout
from ..mesh import line_of
from ..placement import Grid, Placement
from ..runs import Region
from ..shapes import Shape
from .index_maps import IndexMap
from .move import Call, Collective, Move, Summation
from .pairing import share_mesh
from .steps import steps_between
from .transfer import LazySpans, Product, Span, Spans, Transfer

_TRANSPOSED_CALLS = {
    Call.Allgather: Call.Reduce_scatter,
    Call.Reduce_scatter: Call.Allgather,
    Call.Allreduce: Call.Allreduce,
    Call.Alltoall: Call.Alltoall,
    Call.Gather: Call.Scatter,
    Call.Scatter: Call.Gather,
}


def transposed_steps(move: Move) -> tuple[Move, ...]:
    """Return the moves that carry out the transpose of one step of a plan."""
    source, target = move.source, move.target
    if move.collective is None:
        repeats, skips = _reads(source, target)
        return (TransposedMove(move, adds=repeats, clears=repeats or skips),)
    call, submeshes = move.collective
    if call is Call.Bcast:  # The root would otherwise add up every copy by itself.
        addends = Layout(line_of(target.mesh.ranks), partial="x")
        return steps_between(source.shape, addends, Layout(line_of(source.mesh.ranks)), source.shape)
    kind = Summation if call in (Call.Allgather, Call.Allreduce) else Move
    return (kind(target, source, collective=Collective(_TRANSPOSED_CALLS[call], submeshes)),)


def _reads(source: Placement, target: Placement) -> tuple[bool, bool]:
    """Return whether a move may read an element of a shard several times, and whether it may skip one."""
    if source is target:
        return False, False
    if isinstance(source, Grid) and isinstance(target, Grid) and share_mesh(source, target):
        # Along an axis that replicates both, the copies never meet.
        return bool(source.cut_axes - target.cut_axes), bool(target.cut_axes - source.cut_axes)
    return target.cell_count < target.mesh.size, source.cell_count < source.mesh.size


class TransposedMove(Move):
    """The transfers of `original`, each in the other direction."""

    def __init__(self, original: Move, *, adds: bool, clears: bool) -> None:
        self.original, self.source, self.target = original, original.target, original.source
        self.index_map, self.collective = _TransposedMap(original.index_map), None
        self.adds, self.clears = adds, clears

    def keeps(self, rank: int) -> Transfer:
        return _backwards(self.original.keeps(rank))

    def receives(self, rank: int) -> Iterator[Transfer]:
        return map(_backwards, self.original.sends(rank))

    def sends(self, rank: int) -> Iterator[Transfer]:
        return map(_backwards, self.original.receives(rank))


class _TransposedMap(IndexMap):
    def __init__(self, original: IndexMap) -> None:
        self._original = original

    def match(self, source: Region, target: Region) -> Product:
        return tuple(map(_swapped, self._original.match(target, source)))

    def sources_of(self, target: Region) -> Region:
        return self._original.targets_of(target)

    def targets_of(self, source: Region) -> Region:
        return self._original.sources_of(source)

    def source_shape(self, local_shape: Shape) -> Shape:
        return self._original.target_shape(local_shape)

    def target_shape(self, local_shape: Shape) -> Shape:
        return self._original.source_shape(local_shape)


def _backwards(transfer: Transfer) -> Transfer:
    return transfer._replace(products=tuple(tuple(map(_swapped, each)) for each in transfer.products))


def _swapped(spans: Spans) -> Spans:
    def listing(*_: object) -> Iterator[Span]:
        return (span._replace(source=span.target, target=span.source) for span in spans)

    if isinstance(spans, LazySpans):
        return LazySpans(spans.size, listing, spans.target, spans.source)
    return tuple(listing())
