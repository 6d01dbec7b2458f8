"""Shares a stored tensor's chunks among the ranks, so that each is read once, by a rank that needs it.

The shards are blocks of one dimension. Along it, a band is a run of chunks that the same shards overlap.
Each band is cut into batches, which those ranks share in proportion to their overlap.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...layout import Shape
from ...layout.mesh import line_of
from ...layout.placement import Box
from ...layout.runs import Region
from ...layout.shapes import digits_of
from .batches import BatchShares, RoundPlacement
from .tiles import tile_shape


class _Band(NamedTuple):
    ranks: range
    first: int
    """The number of its first batch."""
    edges: list[Sequence[int]]
    """The borders of its chunks along each dimension."""
    span: Shape
    """How many chunks a batch has along each dimension."""

    @property
    def grid(self) -> Shape:
        return tuple(-(-(len(edges) - 1) // span) for edges, span in zip(self.edges, self.span, strict=True))


class BandBatches(BatchShares):
    """Batches of about `most` elements, for a tensor that has some.

    Rank r holds the indices from `cuts[r]` to `cuts[r + 1]` of dimension `dim`. `edges` has the borders of
    the chunks to read along each dimension, which along `dim` are all. `chunk` is the largest one's shape.
    """

    def __init__(
        self,
        shape: Shape,
        edges: Sequence[Sequence[int]],
        chunk: Shape,
        dim: int,
        cuts: Sequence[int],
        most: int,
    ) -> None:
        self.shape, self.mesh = shape, line_of(range(len(cuts) - 1))
        self._dim, self._largest = dim, max(most, math.prod(chunk))
        self._bands: list[_Band] = []
        counts, along = [0] * self.mesh.size, edges[dim]
        # A band ends on both sides of every chunk that has a cut within it.
        ends = {
            at for cut in cuts for at in (bisect.bisect_right(along, cut) - 1, bisect.bisect_left(along, cut))
        }
        first = 0
        for low, high in itertools.pairwise(sorted(ends)):
            start, stop = along[low], along[high]
            ranks = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
            own = [*edges[:dim], along[low : high + 1], *edges[dim + 1 :]]
            chunks = tuple(len(each) - 1 for each in own)
            span = tile_shape(chunks, min(most // math.prod(chunk), math.prod(chunks) // len(ranks)))
            self._bands.append(band := _Band(ranks, first, own, span))
            first += (count := math.prod(band.grid))
            for rank in ranks:
                before, after = (min(max(cuts[at], start), stop) - start for at in (rank, rank + 1))
                counts[rank] += count * after // (stop - start) - count * before // (stop - start)
        self._firsts, self._rounds = [0, *itertools.accumulate(counts)], max(counts)

    def rounds(self) -> Iterator[RoundPlacement]:
        return (RoundPlacement(self, number) for number in range(self._rounds))

    def numbers(self, position: int) -> range:
        return range(self._firsts[position], self._firsts[position + 1])

    def box(self, number: int) -> Box:
        band = self._bands[bisect.bisect_right(self._bands, number, key=lambda band: band.first) - 1]
        rows = zip(digits_of(number - band.first, band.grid), band.edges, band.span, strict=True)
        return tuple(
            (edges[at * span], edges[min((at + 1) * span, len(edges) - 1)]) for at, edges, span in rows
        )

    def positions_touching(self, region: Region) -> range:
        if not all(region):
            return range(0)
        first, last = (
            self._bands[
                bisect.bisect_right(self._bands, index, key=lambda band: band.edges[self._dim][0]) - 1
            ]
            for index in (region[self._dim][0].start, region[self._dim][-1].stop - 1)
        )
        return range(first.ranks.start, last.ranks.stop)

    def largest(self) -> int:
        return min(self._largest, math.prod(self.shape))
