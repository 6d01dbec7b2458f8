"""Moves. A move is the intersection of two placements, and may be exactly one MPI collective."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..limits import counted, spend
from ..mesh import Mesh, line_of
from ..placement import Placement
from ..shapes import Shape, c_strides, flat_index
from .index_maps import IdentityMap, IndexMap
from .pairing import pair
from .transfer import LocalIndexer, Span, Transfer, transfer_of, whole_transfer

DEFAULT_MAX_BUFFER = 32 << 20

# Above both of these sizes, messages that overlap with their packing are faster than one MPI call.
MAX_ALLTOALL_SHARD = 256 << 10
MAX_ALLTOALL_PIECE = 4 << 10


class Call(enum.Enum):
    """The MPI collectives that a move may be. Each value names the call that is made."""

    Bcast = "Ibcast"
    Allgather = "Iallgather"
    Alltoall = "Ialltoallv"
    Gather = "Igatherv"
    Scatter = "Iscatterv"
    Reduce_scatter = "Ireduce_scatter_block"
    Allreduce = "Iallreduce"

    @property
    def is_pairwise(self) -> bool:
        """Whether MPI just sends one message to each peer, so that the call only saves our overhead."""
        return self in (Call.Alltoall, Call.Gather, Call.Scatter)


@dataclass(frozen=True)
class SubMeshes:
    """A mesh divided into the groups of ranks that differ only on `axes`."""

    mesh: Mesh
    axes: tuple[int, ...]

    @functools.cached_property
    def size(self) -> int:
        """The number of ranks in each submesh."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @functools.cached_property
    def ranks(self) -> Sequence[int] | None:
        """The ranks in order if there is only one submesh, and otherwise None."""
        return self.mesh.ranks if self.size == self.mesh.size else None

    def members(self, rank: int) -> list[int]:
        """Return the ranks of the submesh that `rank` is in, in order, or [] if it is outside the mesh."""
        coords = self.mesh.coords(rank)
        if coords is None:
            return []
        shape, strides = self.mesh.shape, c_strides(self.mesh.shape)
        places = [flat_index(coords, shape)]
        for axis in self.axes:
            shifts = [(at - coords[axis]) * strides[axis] for at in range(shape[axis])]
            places = [place + shift for place in places for shift in shifts]
        return [self.mesh.ranks[place] for place in places]

    def position(self, rank: int) -> int:
        """Return the position of `rank` in its submesh."""
        coords = self.mesh.coords(rank) or ()
        return flat_index((coords[axis] for axis in self.axes), (self.mesh.shape[axis] for axis in self.axes))


class Collective(NamedTuple):
    """The MPI `call` that a move is within each of `submeshes`.

    If the call has a root, that is the only rank of the source or the target.
    """

    call: Call
    submeshes: SubMeshes


class Move:
    """The transfers that give each rank of `target` its elements from `source`, each from one holder.

    A rank works out only its own transfers, in time that grows with its peers and runs.
    """

    adds = False
    """Whether what arrives is added to the target, because several elements may go to one place."""
    clears = False
    """Whether the target is set to zero first."""

    def __init__(
        self,
        source: Placement,
        target: Placement,
        index_map: IndexMap | None = None,
        collective: Collective | None = None,
    ) -> None:
        self.source, self.target, self.collective = source, target, collective
        self.index_map = index_map or IdentityMap()
        self._pairing = pair(source, target, self.index_map)

    def between(self, sender: int, receiver: int, peer: int) -> Transfer:
        """Return all that `receiver` needs of what `sender` holds, even if another replica is to send it."""
        held, wanted = self.source.region_of(sender), self.target.region_of(receiver)
        if held is None or wanted is None:
            return Transfer(peer, 0)
        return transfer_of(peer, self.index_map.match(held, wanted))

    def keeps(self, rank: int) -> Transfer:
        """Return what `rank` copies from its own source shard."""
        return self.between(rank, rank, rank)

    def receives(self, rank: int) -> Iterator[Transfer]:
        wanted = self.target.region_of(rank)
        if wanted is None or not all(wanted):
            return
        own = self.source.cell(rank)
        for cell in counted(self.source.cells_touching(self.index_map.sources_of(wanted)), self.steps_a_peer):
            if cell != own and all(product := self.index_map.match(self.source.region(cell), wanted)):
                yield transfer_of(self._pairing.sender(cell, rank), product)

    def sends(self, rank: int) -> Iterator[Transfer]:
        cell = self.source.cell(rank)
        if cell is None or not all(held := self.source.region(cell)):
            return
        for wanted, receiver in counted(self._pairing.receivers(rank, cell), self.steps_a_peer):
            if all(product := self.index_map.match(held, self.target.region(wanted))):
                yield transfer_of(receiver, product)

    @functools.cached_property
    def steps_a_peer(self) -> int:
        """The steps that it takes to find one peer's regions, as `limits` counts them."""
        return sum(len(end.shape) + len(end.mesh.shape) for end in (self.source, self.target)) + 6

    @functools.cached_property
    def largest(self) -> int:
        """The most elements in a shard at either end, on any rank."""
        return max(self.source.largest(), self.target.largest())

    def call(self, itemsize: int, max_buffer: int) -> Call | None:
        """Return the MPI collective that runs this move, or None for messages.

        All ranks get the same answer.
        """
        if self.collective is None:
            return None
        call, submeshes = self.collective
        if call.is_pairwise:
            small = max(MAX_ALLTOALL_SHARD, MAX_ALLTOALL_PIECE * submeshes.size)
            return call if self.largest * itemsize <= min(small, max_buffer // 2, 1 << 30) else None
        if call is Call.Allgather and max_buffer < (submeshes.size + 1) * itemsize:
            return None
        return call


class Summation(Move):
    """A move that adds up the addends within each submesh: a Reduce_scatter or an Allreduce."""

    collective: Collective

    def _even_shares(self, rank: int, line: list[int]) -> Iterator[Transfer]:
        """Return an Allreduce's transfers, counted as a reduce-scatter and an allgather of even parts."""
        small, larger = divmod(self.keeps(rank).size, len(line))
        own = small + (line.index(rank) < larger)
        return (Transfer(peer, own + small + (position < larger)) for position, peer in enumerate(line))

    def _with_line(self, rank: int, incoming: bool) -> Iterator[Transfer]:
        if self.source.cell(rank) is not None:
            spend(self.collective.submeshes.size * self.steps_a_peer)
        line = self.collective.submeshes.members(rank)
        if line and self.collective.call is Call.Allreduce:
            transfers = self._even_shares(rank, line)
        elif incoming:
            transfers = (self.between(peer, rank, peer) for peer in line)
        else:
            transfers = (self.between(rank, peer, peer) for peer in line)
        return (transfer for transfer in transfers if transfer.peer != rank and transfer.size)

    def traffic_of_line(self, rank: int) -> tuple[int, int]:
        """Count the elements and messages of a submesh whose ranks all get a shard like `rank`'s."""
        size, length = math.prod(self.target.local_shape(rank)), self.collective.submeshes.size
        if self.collective.call is not Call.Allreduce:
            return length * (length - 1) * size, length * (length - 1) * bool(size)
        idle = max(0, length - size)  # two ranks without a part exchange nothing
        return 2 * (length - 1) * size, length * (length - 1) - idle * (idle - 1)

    def receives(self, rank: int) -> Iterator[Transfer]:
        return self._with_line(rank, incoming=True)

    def sends(self, rank: int) -> Iterator[Transfer]:
        return self._with_line(rank, incoming=False)


class AlltoallvMove(Move):
    """One rank's part of an Alltoall along `axis`, with counts that the ranks have told each other.

    No pair of layouts describes it. So it has no placements, and answers only for that rank.

    The source's next `sent[p]` indices go to rank p, and the target's next `received[p]` come from it.
    `shape` gives the other extents. `largest` is a bound on the size of every rank's blocks, and is the same
    on all ranks.
    """

    def __init__(
        self, rank: int, shape: Shape, axis: int, sent: Sequence[int], received: Sequence[int], largest: int
    ) -> None:
        self.index_map, self.largest = IdentityMap(), largest
        self.collective = Collective(Call.Alltoall, SubMeshes(line_of(range(len(sent))), (0,)))
        self._rank, self._axis, self._sent, self._received = rank, axis, sent, received
        (self._whole,) = whole_transfer(rank, shape).products
        self._sent_from = list(itertools.accumulate(sent, initial=0))
        self._received_at = list(itertools.accumulate(received, initial=0))

    def between(self, sender: int, receiver: int, peer: int) -> Transfer:
        """Return a transfer of this rank. If the peer is another rank, only this rank's end is valid."""
        count = self._sent[receiver] if sender == self._rank else self._received[sender]
        span = Span(
            1,
            count,
            LocalIndexer(self._sent_from[receiver], 0, 1),
            LocalIndexer(self._received_at[sender], 0, 1),
        )
        along = (span,) if count else ()
        return transfer_of(peer, (*self._whole[: self._axis], along, *self._whole[self._axis + 1 :]))

    def receives(self, rank: int) -> Iterator[Transfer]:
        transfers = (self.between(peer, rank, peer) for peer in range(len(self._sent)) if peer != rank)
        return (transfer for transfer in transfers if transfer.size)

    def sends(self, rank: int) -> Iterator[Transfer]:
        transfers = (self.between(rank, peer, peer) for peer in range(len(self._sent)) if peer != rank)
        return (transfer for transfer in transfers if transfer.size)
