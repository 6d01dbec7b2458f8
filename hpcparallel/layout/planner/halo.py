"""A halo update as a move, from shards to the same shards with ghost cells around them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ...errors import ArgumentError
from ..cuts import Pieces
from ..placement import Boxes, Grid, Placement
from ..runs import Run, Runs, interval
from .index_maps import AffineRange, PiecewiseAffineMap
from .move import Move
from .transfer import Transfer, transfer_of

Widths: TypeAlias = tuple[tuple[int, int], ...]
"""The number of ghost cells before and after, for each dimension."""

Mode: TypeAlias = str | tuple[str, str]
"""The rule at both edges of a dimension, or the rules before and after it if they differ."""

BOUNDARIES = {name: name for name in ("reflect", "mirror", "nearest", "wrap", "constant", "none")} | {
    "grid-mirror": "reflect",
    "grid-wrap": "wrap",
    "grid-constant": "constant",
}

_MAX_REPEATS = 1024  # each repeat of the dimension adds a range to the index map


def sides_of(mode: Mode) -> tuple[str, str]:
    return (mode, mode) if isinstance(mode, str) else mode


class HaloMove(Move):
    """A move that fills the ghost cells of padded shards, with their corners, and not their interiors.

    Each dimension with a halo must be cut into contiguous pieces. Cells beyond a "constant" or "none" edge
    are not filled.
    """

    def __init__(self, source: Placement, widths: Widths, boundaries: Sequence[Mode]) -> None:
        self.widths = widths
        dims = zip(source.shape, widths, boundaries, strict=True)
        index_map = PiecewiseAffineMap(
            [list(_extension(extent, *width, mode)) for extent, width, mode in dims]
        )
        super().__init__(source, _grown(source, widths), index_map)
        shifts = [-before for before, _ in widths]
        self.adjoint = _GhostsToOwners(self.target, source, index_map.transposed(), shifts)

    def keeps(self, rank: int) -> Transfer:
        return _without_interior(super().keeps(rank), [before for before, _ in self.widths])


class _GhostsToOwners(Move):
    """A move from each ghost cell to the cell that it is a copy of.

    Several may go to one cell. Unlike in a `TransposedMove`, every replica of a shard gets the sum.
    """

    adds = True

    def __init__(
        self, padded: Placement, target: Placement, index_map: PiecewiseAffineMap, shifts: list[int]
    ) -> None:
        super().__init__(padded, target, index_map)
        self._shifts = shifts

    def keeps(self, rank: int) -> Transfer:
        return _without_interior(super().keeps(rank), self._shifts)


def _without_interior(kept: Transfer, shifts: list[int]) -> Transfer:
    """Return `kept` without the interior, which is already in place.

    The interior is the block that is moved by exactly `shifts`.
    """
    ghosts = [
        tuple((span,) for span in spans)
        for spans in kept.blocks()
        if any(span.target.start != span.source.start + by for span, by in zip(spans, shifts, strict=True))
    ]
    return transfer_of(kept.peer, *ghosts)


def _extension(extent: int, before: int, after: int, modes: Mode) -> Iterator[AffineRange]:
    """Map the extended dimension, whose index 0 is the first ghost cell, onto the real one."""
    if not extent:
        return
    yield AffineRange(extent, 0, before)
    for (start, stop), mode in zip(((-before, 0), (extent, extent + after)), sides_of(modes), strict=True):
        if mode in ("constant", "none"):
            continue
        if mode != "nearest" and extent > 1 and stop - start > _MAX_REPEATS * extent:
            raise ArgumentError(
                f"A halo of {stop - start} would repeat a dimension of extent {extent} more than "
                f'{_MAX_REPEATS} times, which is the limit for boundary "{mode}".\n'
                "Give each dimension its own halo."
            )
        while start < stop:
            source, step, room = _continuation(start, extent, mode)
            length = min(room or stop - start, stop - start)
            yield AffineRange(length, source, start + before, step)
            start += length


def _continuation(index: int, extent: int, mode: str) -> tuple[int, int, int | None]:
    """Return the real index that an index outside the dimension is a copy of.

    Also return the step from one such real index to the next, and for how many indices that step holds, which
    is None for all.
    """
    if mode == "nearest" or extent == 1:
        return (0 if index < 0 else extent - 1), 0, None
    period = {"wrap": extent, "reflect": 2 * extent, "mirror": 2 * extent - 2}[mode]
    phase = index % period
    if phase < extent:
        return phase, 1, extent - phase
    return period - phase - (mode == "reflect"), -1, period - phase


class _GrownPieces(Pieces):
    def __init__(self, inner: Pieces, width: int) -> None:
        self.inner, self.width, self.count = inner, width, inner.count

    def runs(self, piece: int) -> Runs:
        runs = self.inner.runs(piece)
        return interval(runs[0].start, runs[-1].stop + self.width) if runs else ()

    def touching(self, run: Run) -> Iterator[range]:
        return itertools.chain(*map(self.inner.touching, interval(max(run.start - self.width, 0), run.stop)))

    def largest(self) -> int:
        return self.inner.largest() + self.width


def _grown(placement: Placement, widths: Widths) -> Placement:
    extra = [before + after for before, after in widths]
    shape = tuple(extent + width for extent, width in zip(placement.shape, extra, strict=True))
    if isinstance(placement, Grid):
        pieces = [_GrownPieces(cut, n) if n else cut for cut, n in zip(placement.pieces, extra, strict=True)]
        return Grid(shape, placement.mesh, placement.dim_axes, pieces)
    assert isinstance(placement, Boxes)
    boxes = {
        rank: tuple((start, stop + n * (stop > start)) for (start, stop), n in zip(box, extra, strict=True))
        for box, ranks in zip(placement.boxes, placement.holders, strict=True)
        for rank in ranks
    }
    return Boxes(shape, boxes)
