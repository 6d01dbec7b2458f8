"""The exchange: the one loop that carries parcels between ranks, for every move, halo and message."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..device import blocks
from ..device.host import HostMemory
from ..device.memory import Memory
from ..dtypes import Array
from .link import SLOT_FREE_TAG, Link
from .mpi import MPI
from .parcels import ALIGNMENT, Parcel, Round
from .ring import SLOT_BYTES, SLOTS, Ring
from .waiting import Steps, Test

# Below this, MPI's own shared-memory path is as fast as the ring.
SMALLEST_RING_PARCEL = 32 << 10


class Route(NamedTuple):
    """How parcels travel. On the link's collective communicator, tags say where in the `ring` one lies."""

    link: Link
    comm: MPI.Intracomm
    tag: int = 0
    ring: Ring | None = None
    snapshot: bool = False  # never send from the source itself, which may change


class _Arrival(NamedTuple):
    request: MPI.Request
    parcel: Parcel
    staged: Array | None


class Exchange:
    """Rounds overlap: while one is in flight, the next is packed and the last unpacked."""

    def __init__(self, route: Route, source: Memory, target: Memory, device: str) -> None:
        self.route, self.source, self.target, self.device = route, source, target, device
        self._slots: dict[tuple[str, int], Array] = {}
        self._status = MPI.Status()

    def steps(self, rounds: Iterable[Round]) -> Steps:
        source, target = self.source, self.target
        in_use: list[list[tuple[Test, int]]] = [[] for _ in range(SLOTS)]
        arriving: list[_Arrival] = []
        for number, (sends, receives, copies) in enumerate(rounds):
            slot = number % SLOTS
            yield from in_use[slot]
            if not number:
                source.synchronize()
            packed = [self._pack(parcel, at, slot, sends) for parcel, at in sends]
            if arriving:
                yield self._test(arriving[0])
            source.synchronize()
            target.synchronize()
            posted = [self._receive(parcel, at, slot, receives) for parcel, at in receives]
            in_use[slot] = [
                wait
                for (parcel, _), item in zip(sends, packed, strict=True)
                for wait in self._send(parcel, *item)
            ]
            if copies:
                target.copy_from(source, copies)
            yield from self._unpack(arriving, first_has_arrived=True)
            arriving = posted
        yield from self._unpack(arriving, first_has_arrived=False)
        for waits in in_use:
            yield from waits
        target.synchronize()

    def _pack(self, parcel: Parcel, at: int, slot: int, among: list[tuple[Parcel, int]]) -> tuple[Any, int]:
        """The buffer to send, and its tag."""
        route = self.route
        if (
            route.ring
            and parcel.nbytes >= SMALLEST_RING_PARCEL
            and parcel.peer in route.ring
            and isinstance(self.source, HostMemory)
        ):
            at += slot * SLOT_BYTES
            self.source.pack_for_peer(parcel.parts, route.ring[route.link.rank][at:])
            return None, 1 + at // ALIGNMENT
        if parcel.run and not route.snapshot and (exposed := self.source.exposed(parcel.run)) is not None:
            return exposed, route.tag
        staged = self._staging("out", slot, among)[at : at + parcel.nbytes]
        self.source.pack(parcel.parts, staged)
        return staged, route.tag

    def _send(self, parcel: Parcel, buffer: Any, tag: int) -> list[tuple[Test, int]]:
        link, comm, peer = self.route.link, self.route.comm, parcel.peer
        if buffer is not None:
            return [(comm.Isend(buffer, peer, tag).Test, peer)]
        freed = link.post.Irecv(bytearray(), peer, SLOT_FREE_TAG)
        return [(comm.Isend(b"", peer, tag).Test, peer), (freed.Test, peer)]

    def _receive(self, parcel: Parcel, at: int, slot: int, among: list[tuple[Parcel, int]]) -> _Arrival:
        route, staged = self.route, None
        buffer = parcel.run and self.target.exposed(parcel.run)
        if buffer is None:
            buffer = staged = self._staging("in", slot, among)[at : at + parcel.nbytes]
        return _Arrival(
            route.comm.Irecv(buffer, parcel.peer, MPI.ANY_TAG if route.ring else route.tag), parcel, staged
        )

    def _test(self, arrival: _Arrival) -> tuple[Test, int]:
        return functools.partial(arrival.request.Test, self._status), arrival.parcel.peer

    def _unpack(self, arriving: list[_Arrival], first_has_arrived: bool) -> Steps:
        """One at a time and in order: a sender may need its slot back before it can send a later one."""
        link, ring = self.route.link, self.route.ring
        for index, arrival in enumerate(arriving):
            if index or not first_has_arrived:
                yield self._test(arrival)
            _, parcel, staged = arrival
            link.bytes_received += parcel.nbytes
            if ring and (tag := self._status.Get_tag()):
                self.target.unpack(ring[parcel.peer][(tag - 1) * ALIGNMENT :], parcel.parts)
                self.target.synchronize()
                yield link.post.Isend(b"", parcel.peer, SLOT_FREE_TAG).Test, parcel.peer
            elif staged is not None:
                self.target.unpack(staged, parcel.parts)

    def _staging(self, way: str, slot: int, parcels: list[tuple[Parcel, int]]) -> Array:
        last, at = parcels[-1]
        held = self._slots.get((way, slot))
        if held is None or len(held) < at + last.nbytes:
            self.target.synchronize()  # it may still be reading the buffer that this one replaces
            held = self._slots[way, slot] = blocks.staging(at + last.nbytes, self.device)
        return held
