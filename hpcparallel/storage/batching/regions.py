"""The part of a stored tensor that `region=` selects."""

import operator
from collections.abc import Sequence
from typing import Any

from ...errors import IndexingError
from ...layout import Layout, Shape
from ...layout.placement import Box, Placement
from ...layout.planner.index_maps import AffineRange, PiecewiseAffineMap
from ...layout.planner.steps import at_origin
from ...layout.runs import interval
from ...layout.shapes import expand_index


class RegionMap(PiecewiseAffineMap):
    """Maps a stored tensor to `whole[region]`. A dimension that an integer picks keeps extent 1."""

    def __init__(self, picks: Sequence[int | range]) -> None:
        self._picks = picks
        self.indices = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        self._dropped = [dim for dim, pick in enumerate(picks) if not isinstance(pick, range)]
        self.shape = tuple(len(pick) for pick in picks if isinstance(pick, range))
        super().__init__([[AffineRange(len(kept), kept.start, 0, kept.step)] for kept in self.indices])

    @property
    def window(self) -> Box:
        """The smallest box around the selection."""
        return tuple((min(r[0], r[-1]), max(r[0], r[-1]) + 1) if r else (0, 0) for r in self.indices)

    def touches(self, box: Box) -> bool:
        """Return whether anything in `box` is selected. With large steps, most boxes have nothing."""
        return all(self.targets_of(tuple(interval(start, stop) for start, stop in box)))

    def whole_dims(self, layout: Layout) -> list[int]:
        """Return the stored dimensions that are selected with step 1, and that `layout` does not cut."""
        if layout.boxes is not None:
            return []
        cuts = self._widened([*layout.cuts, *[None] * len(self.shape)], None)
        return [dim for dim, kept in enumerate(self.indices) if kept.step == 1 and not cuts[dim]]

    def within(self, window: Box) -> tuple["RegionMap", tuple[slice, ...]]:
        """Narrow the selection to a window along `whole_dims`. Return it, and its index in a shard."""
        picks, index = list(self._picks), []
        for dim, (pick, own, (start, stop)) in enumerate(zip(picks, self.window, window, strict=True)):
            if isinstance(pick, range) and own != (start, stop):
                picks[dim] = range(start, stop)
                index.append(slice(start - pick.start, stop - pick.start))
            elif isinstance(pick, range):
                index.append(slice(None))
        return RegionMap(picks), tuple(index)

    def target_shape(self, local_shape: Shape) -> Shape:
        return tuple(self._widened(list(local_shape[: len(self.shape)]), 1))

    def placement(self, layout: Layout) -> Placement:
        """Return where `layout` puts the selection, with the dropped dimensions put back."""
        layout = at_origin(layout)
        if self._dropped and layout.boxes is not None:
            boxes = [self._widened([slice(*ends) for ends in box], slice(None)) for box in layout.boxes]
            layout = Layout.from_boxes(dict(zip(layout.mesh.ranks, boxes, strict=True)))
        elif self._dropped:
            layout = Layout(layout.mesh, *self._widened(list(layout.cuts), None))
        return layout.place(tuple(map(len, self.indices)))

    def _widened(self, entries: list[Any], filler: Any) -> list[Any]:
        for dim in self._dropped:
            entries.insert(dim, filler)
        return entries


def select(shape: Shape, region: Any) -> RegionMap:
    named, _ = expand_index(() if region is None else region, shape, "region=")
    picks: list[int | range] = []
    for entry in named:
        try:
            if isinstance(entry, bool):
                raise TypeError("a bool would be a mask")
            pick = entry if isinstance(entry, slice) else operator.index(entry)
            picks.append(range(shape[len(picks)])[pick])
        except (TypeError, ValueError, IndexError) as error:
            raise IndexingError(
                f"region= can't take {entry!r} from shape {shape}: {error}.\n"
                "Give slices and integers, as in np.s_[10:20, :, 3]."
            ) from error
    return RegionMap(picks)
