"""A move that no pair of layouts describes, so the ranks have told each other their counts."""

import itertools
from collections.abc import Iterator, Sequence

from .mapping import Identity
from .mesh import line_of
from .moves import Call, Collective, Lines, Move
from .shapes import Shape
from .transfer import Span, Transfer, Walk, transfer_of, whole_transfer


class CountedMove(Move):
    """One rank's part of an Alltoall along `axis`. It has no placements, and answers only for that rank.

    The source's next `sent[p]` indices go to rank p, and the target's next `received[p]` come from it.
    `shape` gives the other extents. `largest` bounds every rank's blocks, and is the same on all.
    """

    def __init__(
        self, rank: int, shape: Shape, axis: int, sent: Sequence[int], received: Sequence[int], largest: int
    ) -> None:
        self.mapping, self.largest = Identity(), largest
        self.collective = Collective(Call.Alltoall, Lines(line_of(range(len(sent))), (0,)))
        self._rank, self._axis, self._sent, self._received = rank, axis, sent, received
        (self._whole,) = whole_transfer(rank, shape).products
        self._sent_from = list(itertools.accumulate(sent, initial=0))
        self._received_at = list(itertools.accumulate(received, initial=0))

    def between(self, sender: int, receiver: int, peer: int) -> Transfer:
        """Of a transfer with another rank, only this rank's end is known."""
        count = self._sent[receiver] if sender == self._rank else self._received[sender]
        span = Span(1, count, Walk(self._sent_from[receiver], 0, 1), Walk(self._received_at[sender], 0, 1))
        along = (span,) if count else ()
        return transfer_of(peer, (*self._whole[: self._axis], along, *self._whole[self._axis + 1 :]))

    def receives(self, rank: int) -> Iterator[Transfer]:
        transfers = (self.between(peer, rank, peer) for peer in range(len(self._sent)) if peer != rank)
        return (transfer for transfer in transfers if transfer.size)

    def sends(self, rank: int) -> Iterator[Transfer]:
        transfers = (self.between(rank, peer, peer) for peer in range(len(self._sent)) if peer != rank)
        return (transfer for transfer in transfers if transfer.size)
