"""The transport over CUDA IPC: each rank's GPU writes straight into the targets on its node."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...device import blocks
from ...device.backends import cuda_ipc
from ...device.backends.cuda_memory import CudaMemory
from ...device.blocks import Block
from ...device.memory import Memory, Strided, shifted
from ...dtypes import Array
from ...layout.planner.move import Move
from ..runtime import control, shared_memory
from ..runtime.context import CommContext
from ..runtime.node import share_memory
from ..runtime.shared_memory import Segment
from .schedule import Copies, Lists, RoundSchedule, Strides, copies_of
from .shared import TARGET_OFFSET, Push

_WORD = 8
_COPIES_IN_ROUND = 256


class Export(NamedTuple):
    """A rank's target, and a word for each rank of its node, on which they try out their writes."""

    target: Block
    trial: Block
    words: list[int]
    """The two handles, and the target's strides."""


def export(context: CommContext, target: Block, ndim: int) -> Export | None:
    """Return what peers need to write into `target`, or None if they can't."""
    device = blocks.device_of(target)
    if not (device.startswith("cuda") and shared_memory.meet):
        return None
    trial = blocks.copy_to(np.full(len(context.node.ranks), context.rank, np.int64), device)
    # An empty target has no address, and nobody writes to it.
    first, second = cuda_ipc.handle_of(trial), cuda_ipc.handle_of(target if target.size else trial)
    return Export(target, trial, [*first, *second, *target.strides[:ndim]]) if first and second else None


class PeerTargets:
    """The targets of a node's ranks, as this rank's GPU addresses them while this object lives.

    Each rank sets a byte in `segment` once it has closed its handles. Its peers keep their memory till then.
    """

    def __init__(self, context: CommContext, segment: Segment, own: Export) -> None:
        self.segment = segment
        self.places = {context.rank: (own.target.data.ptr, own.target.strides)}
        self._context, self._own, self._mappings = context, own, contextlib.ExitStack()
        weakref.finalize(self, _close, self._mappings, segment, own).atexit = False

    def open(self, rows: Array, peers: Iterable[int]) -> bool:
        """Map the targets of `peers`, and write this rank's number to its word beside each.

        `rows` has the `words` of the node's ranks. Return whether that was possible.
        """
        ranks, own, count = list(self.segment.starts), self._own, cuda_ipc.HANDLE_WORDS
        word = Strided(_WORD * ranks.index(self._context.rank), (), (), _WORD)
        memory = blocks.memory_of(own.trial)
        assert isinstance(memory, CudaMemory)
        for peer in peers:
            words = rows[ranks.index(peer)].tolist()
            trial = cuda_ipc.open_handle(words[:count], own.trial, self._mappings)
            target = cuda_ipc.open_handle(words[count : 2 * count], own.trial, self._mappings)
            if trial is None or target is None:
                return False
            self.places[peer] = target, tuple(words[2 * count :])
            memory.copy_out([(word, shifted(word, trial))])
        memory.synchronize()
        return True

    def has_heard_from(self, peers: Iterable[int]) -> bool:
        """Return whether the peers' trial writes arrived. On some PCIe systems they vanish with no error."""
        found = dict(zip(self.segment.starts, blocks.on_host(self._own.trial).tolist(), strict=True))
        return all(found[peer] == peer for peer in peers)


def _close(mappings: contextlib.ExitStack, segment: Segment, own: Export) -> None:
    mappings.close()
    segment.own[TARGET_OFFSET] = 1
    flags = [start + TARGET_OFFSET for start in segment.starts.values()]
    cuda_ipc.keep_until(lambda: bool(segment.whole[flags].all()), own)


def share_targets(context: CommContext, move: Move, own: Export | None) -> PeerTargets | None:
    """Let the ranks of a node reach each other's targets. Collective, once agreed.

    If any of them passes None or fails, all get None.
    """
    if not (segment := share_memory(context, own and TARGET_OFFSET + 1)):
        return None
    assert own
    comm, rank = context.node.comm or context.comm, context.rank
    targets = PeerTargets(context, segment, own)
    receivers, senders = (
        [transfer.peer for transfer in way if transfer.peer in segment.starts and transfer.size]
        for way in (move.sends(rank), move.receives(rank))
    )
    rows = control.allgather_ints(context, *own.words, comm=comm)
    if not control.allgather_ints(context, targets.open(rows, receivers), comm=comm).all():
        return None
    return (
        targets if control.allgather_ints(context, targets.has_heard_from(senders), comm=comm).all() else None
    )


class _Launches(NamedTuple):
    copies: Copies
    weight: int
    staging: tuple[int, ...] = ()


class PeerToPeer(Push):
    """A push into targets on GPUs."""

    def __init__(
        self, context: CommContext, move: Move, targets: PeerTargets, source: Strides, itemsize: int
    ) -> None:
        super().__init__(context, move, targets.segment, itemsize)
        # The schedule must not refer to this object, or the handles would stay open until a collection.
        transfers = [sent for sent in self._transfers if sent.size]

        def make(_: Lists) -> Iterator[_Launches]:
            copies = (
                [ours, shifted(theirs, targets.places[sent.peer][0])]
                for sent in transfers
                for pairs in copies_of(sent, source, targets.places[sent.peer][1], itemsize, sent.size, list)
                for ours, theirs in pairs
            )
            while some := list(itertools.islice(copies, _COPIES_IN_ROUND)):
                yield _Launches(some, len(some))

        self._targets, self._launches = targets, RoundSchedule(make, context.size)

    def _write(self, source: Memory) -> None:
        assert isinstance(source, CudaMemory)
        for copies, _, _ in self._launches:
            source.copy_out(copies)
        source.synchronize()
