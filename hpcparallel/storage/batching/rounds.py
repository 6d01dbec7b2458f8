"""The moves between a tensor's shards and a file's batches, one for each round."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...dtypes import Array
from ...layout import Layout, Shape
from ...layout.boxes import contains, part_of
from ...layout.placement import Box, Placement
from ...layout.planner.move import Move
from .batches import Batches
from .regions import RegionMap

# On more ranks than this, planning is slow enough that rounds should share their plans.
FEW_RANKS = 16


class IoRound(NamedTuple):
    """One round: `move` goes between `shard[part]` and this rank's `box` of the file, if it has one."""

    move: Move
    box: Box | None
    part: tuple[slice, ...]


class Rounds:
    """One rank's rounds for the part of a file that `selection` picks, which is a tensor in `layout`.

    If the layout does not cut the leading dimensions, every batch has a piece of every shard. Planning a
    round then takes time in proportion to the rank count. So the file is split into sections along those
    dimensions, each with one batch for every rank, and sections of the same form share their moves.
    """

    def __init__(self, batches: Batches, selection: RegionMap, layout: Layout, rank: int) -> None:
        self._selection, self._layout, self._rank = selection, layout, rank
        is_large = batches.mesh.size > FEW_RANKS
        self._sections = batches.sections(selection.whole_dims(layout)) if is_large else [batches]

    def largest_shape(self) -> Shape:
        return tuple(map(max, zip(*(batches.largest_shape() for batches in self._sections), strict=True)))

    def largest(self) -> int:
        return max(batches.largest() for batches in self._sections)

    def share(self) -> int:
        """Return how many elements this rank's batches have in all."""
        return sum(batches.share_of(self._rank) for batches in self._sections)

    def rooms_in(self, shard: Array) -> list[tuple[Box, Array]] | None:
        """Pair this rank's batches with their places in its shard. The selection must start at the origin.

        Return None if a batch has elements for another rank, or would have gaps in the shard.
        """
        placement = self._layout.place(self._selection.shape)
        own, cell, rooms = placement.box_of(self._rank), placement.cell(self._rank), []
        is_only_holder = cell is not None and placement.copies(cell) == 1
        for io_round in (each for batches in self._sections for each in batches.rounds()):
            if (box := io_round.box_of(self._rank)) is None:
                continue
            if not (is_only_holder and own and contains(own, box)):
                return None
            if not (room := part_of(shard, own, box)).flags.c_contiguous:
                return None
            rooms.append((box, room))
        return rooms

    def to_file(self) -> Iterator[IoRound]:
        return self._rounds(lambda placement, shards, picks: Move(shards, placement, picks.transposed()))

    def from_file(self) -> Iterator[IoRound]:
        return self._rounds(lambda placement, shards, picks: Move(placement, shards, picks))

    def _rounds(self, make: Callable[[Placement, Placement, RegionMap], Move]) -> Iterator[IoRound]:
        known: dict[object, Move] = {}
        for batches in self._sections:
            selection, part = self._selection.within(batches.window)
            shards, form = selection.placement(self._layout), batches.form
            for number, placement in enumerate(batches.rounds()):
                move = known.get((form, number)) or make(placement, shards, selection)
                if len(self._sections) > 1:
                    known[form, number] = move
                yield IoRound(move, placement.box_of(self._rank), part)
