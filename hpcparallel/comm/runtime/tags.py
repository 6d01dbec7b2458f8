"""The MPI tags of a group's `p2p_comm`. None is given out while a message may still carry it."""

import weakref

import numpy as np

from ...dtypes import Array
from .mpi import MPI

ENVELOPE_TAG, NOTICE_TAG = 0, 1
MAX_TAGS = 1 << 21


class Lease:
    """The right to use a tag, for as long as this object lives. Whatever has messages in flight holds it.

    `number` is different for every lease that a group's ranks take together, until they recover.
    """

    __slots__ = ("__weakref__", "number", "tag")

    def __init__(self, tag: int, number: int = 0) -> None:
        self.tag, self.number = tag, number


class Tags:
    """A group's tags.

    The lower half is for what the ranks prepare together, and the upper half for single messages.
    """

    def __init__(self) -> None:
        half = min(MAX_TAGS, MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) // 4 * 2
        self.shared = range(2, half, 2)  # each comes with the tag after it, for replies
        self.single = range(half, 2 * half)
        self._shared_leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self._single_leases: weakref.WeakValueDictionary[tuple[int, int], Lease]
        self._single_leases = weakref.WeakValueDictionary()
        self._free = iter(self.shared)
        self._shared_count = self._single_count = 0

    def lease_shared(self) -> Lease | None:
        """Lease the next shared tag, or return None once all have been given out.

        All ranks get the same tag if they call this in the same order.
        """
        if (tag := next(self._free, None)) is None:
            return None
        self._shared_count += 1
        self._shared_leases[tag] = lease = Lease(tag, self._shared_count)
        return lease

    def held(self) -> Array:
        """Return a bit for each shared tag that this rank still holds."""
        bits = np.zeros(len(self.shared), bool)
        bits[[self.shared.index(tag) for tag in self._shared_leases]] = True
        return np.packbits(bits)

    def start_over(self, held_anywhere: Array) -> None:
        """Give out the shared tags again, except those that any rank holds."""
        is_held = np.unpackbits(held_anywhere).tobytes()
        self._free = (tag for tag, taken in zip(self.shared, is_held, strict=False) if not taken)

    def start_again(self, held_anywhere: Array) -> None:
        """Do what `start_over` does, for ranks that may have leased different numbers of tags."""
        self._shared_count = 0
        self.start_over(held_anywhere)

    def lease_single(self, peer: int) -> Lease | None:
        """Lease a tag that no unreceived message to `peer` has, or return None if there is none."""
        for _ in self.single:
            self._single_count += 1
            tag = self.single[self._single_count % len(self.single)]
            if (peer, tag) not in self._single_leases:
                self._single_leases[peer, tag] = lease = Lease(tag)
                return lease
        return None
