"""The moves between a tensor's shards and a file's batches, one for each round."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..layout import Layout, Shape
from ..layout.placement import Box, Placement
from ..layout.planner.move import Move
from .batches import Batches
from .regions import Selection

# On more ranks, it pays to plan a round once for many.
FEW_RANKS = 16


class Round(NamedTuple):
    """`move` is between this rank's `box` of the file, if it has one, and `shard[part]`."""

    move: Move
    box: Box | None
    part: tuple[slice, ...]


class Rounds:
    """One rank's rounds for the part of a file that `selection` picks, which is a tensor in `layout`.

    Where the layout leaves the leading dimensions whole, every batch has a piece of every shard, and planning
    a round takes as long as there are ranks. So the file is taken in sections along those dimensions, each
    with a batch for every rank. Sections of one form share their moves.
    """

    def __init__(self, batches: Batches, selection: Selection, layout: Layout, rank: int) -> None:
        self._selection, self._layout, self._rank = selection, layout, rank
        is_large = batches.mesh.size > FEW_RANKS
        self._sections = batches.sections(selection.whole_dims(layout)) if is_large else [batches]

    def largest_shape(self) -> Shape:
        return tuple(map(max, zip(*(batches.largest_shape() for batches in self._sections), strict=True)))

    def largest(self) -> int:
        return max(batches.largest() for batches in self._sections)

    def share(self) -> int:
        """How many elements this rank's batches have in all."""
        return sum(batches.share_of(self._rank) for batches in self._sections)

    def to_file(self) -> Iterator[Round]:
        return self._rounds(lambda turn, shards, picks: Move(shards, turn, picks.transposed()))

    def from_file(self) -> Iterator[Round]:
        return self._rounds(lambda turn, shards, picks: Move(turn, shards, picks))

    def _rounds(self, make: Callable[[Placement, Placement, Selection], Move]) -> Iterator[Round]:
        known: dict[object, Move] = {}
        for batches in self._sections:
            selection, part = self._selection.within(batches.window)
            shards, form = selection.placement(self._layout), batches.form
            for number, turn in enumerate(batches.turns()):
                move = known.get((form, number)) or make(turn, shards, selection)
                if len(self._sections) > 1:
                    known[form, number] = move
                yield Round(move, turn.box_of(self._rank), part)
