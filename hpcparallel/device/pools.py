"""Pools that keep freed buffers for reuse, since allocating on a device is slow and stalls it."""

import collections
import threading
from typing import NamedTuple, Protocol

from ..errors import ArgumentError, DeviceError, also_a
from .interface import Backend

_COARSEST_STEP = 2 << 20


class Queue(Protocol):
    """A stream, or a whole device."""

    def synchronize(self) -> None: ...


class _Spare(NamedTuple):
    address: int
    nbytes: int
    user: Queue | None


class Buffer:
    """Memory that goes back to its pool when the last reference to it goes.

    `user` is the queue that may still have work on it. Borrowed memory has an `owner` and no pool.
    """

    __slots__ = ("_returns", "address", "is_pinned", "nbytes", "owner", "user")

    def __init__(self, address: int, nbytes: int, user: Queue | None, owner: object = None) -> None:
        self.address, self.nbytes, self.user, self.owner = address, nbytes, user, owner
        self.is_pinned = False
        self._returns: collections.deque[_Spare] | None = None

    def __del__(self) -> None:
        # The garbage collector can run this in the middle of the pool's own code. So it only appends to a
        # queue, which the pool reads later.
        if self._returns is not None:
            self._returns.append(_Spare(self.address, self.nbytes, self.user))


class Pool:
    """The buffers of one device, or its pinned host buffers, as `pool_of` returns them.

    Not collective. Freed buffers are kept for reuse.
    """

    def __init__(self, backend: Backend, name: str, *, pinned: bool = False) -> None:
        self._backend, self._name, self._pinned = backend, name, pinned
        self._lock = threading.RLock()
        self._returns: collections.deque[_Spare] = collections.deque()
        self._spares: dict[int, list[_Spare]] = {}  # by size, with the least recently returned size first
        self._limit: int | None = None
        self._in_use = self._cached = self._peak = 0

    def __repr__(self) -> str:
        figures = f"in_use={self.in_use}, cached={self.cached}, peak={self.peak}, limit={self.limit}"
        return f"Pool({self._name!r}, {figures})"

    @property
    def in_use(self) -> int:
        """The bytes that tensors and their views hold."""
        self._collect()
        return self._in_use

    @property
    def cached(self) -> int:
        """The bytes that are kept for reuse."""
        self._collect()
        return self._cached

    @property
    def peak(self) -> int:
        """The most bytes that have been in use at once."""
        return self._peak

    @property
    def limit(self) -> int | None:
        """The most bytes that may be in use and cached together, or None for no limit. It can be set."""
        return self._limit

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        if nbytes is not None and (
            isinstance(nbytes, bool) or not hasattr(nbytes, "__index__") or nbytes < 0
        ):
            raise ArgumentError(f"A pool's limit is a whole number of bytes, or None, not {nbytes!r}.")
        with self._lock:
            self._limit = None if nbytes is None else int(nbytes)
            if self._limit is not None:
                self._trim(self._limit - self.in_use)

    def reset_peak(self) -> None:
        """Set `peak` to the bytes that are in use now.

        Not collective.
        """
        with self._lock:
            self._peak = self.in_use

    def empty_cache(self) -> None:
        """Give every cached buffer back to the device.

        Not collective.
        """
        with self._lock:
            self._collect()
            self._trim(0)

    def allocate(self, nbytes: int, user: Queue) -> Buffer:
        """Internal: return a buffer of at least `nbytes`, for work that will be queued on `user`."""
        if nbytes == 0:
            return Buffer(0, 0, user)
        size = self._rounded(nbytes)
        with self._lock:
            self._collect()
            address = self._reuse(size, user) if size in self._spares else self._grow(size, nbytes)
            buffer = Buffer(address, size, user)
            buffer.is_pinned, buffer._returns = self._pinned, self._returns
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
        return buffer

    def _rounded(self, nbytes: int) -> int:
        """Round a size up, so that similar sizes share buffers.

        That wastes an eighth or 2 MiB, whichever is less.
        """
        step = max(self._backend.alignment, min((1 << nbytes.bit_length()) >> 4, _COARSEST_STEP))
        return -(-nbytes // step) * step

    def _collect(self) -> None:
        with self._lock:
            while self._returns:
                spare = self._returns.popleft()
                self._spares[spare.nbytes] = same_size = self._spares.pop(spare.nbytes, [])
                same_size.append(spare)
                self._in_use -= spare.nbytes
                self._cached += spare.nbytes

    def _reuse(self, size: int, user: Queue) -> int:
        spares = self._spares[size]
        spare = next((spare for spare in reversed(spares) if spare.user is user), spares[-1])
        # A stream runs its work in order, but the host writes to pinned memory without queueing.
        if spare.user is not None and (self._pinned or spare.user is not user):
            spare.user.synchronize()
        self._forget(spare)
        return spare.address

    def _grow(self, size: int, asked: int) -> int:
        self._trim(self._peak)  # otherwise changing sizes would fill the device with spares
        try:
            return self._allocate(size)
        except MemoryError:
            self.empty_cache()
        try:
            return self._allocate(size)
        except MemoryError as error:
            raise also_a(
                DeviceError,
                MemoryError,
                f"Out of {'pinned host ' * self._pinned}memory on {self._name}: {asked} bytes were asked "
                f"for, {self._in_use} are in use, the cache is empty, and {error}.\n"
                "Release tensors that are no longer needed, raise the pool's limit if it has one, "
                "or use more ranks.",
            ) from None

    def _allocate(self, size: int) -> int:
        if self._limit is not None and self._in_use + self._cached + size > self._limit:
            raise MemoryError(f"the pool's limit is {self._limit}")
        return self._backend.allocate(size, pinned=self._pinned)

    def _trim(self, keep: int) -> None:
        while self._cached > max(keep, 0):
            spare = next(iter(self._spares.values()))[0]
            if spare.user is not None:
                spare.user.synchronize()
            self._backend.free(spare.address, pinned=self._pinned)
            self._forget(spare)  # last, so that a failed call loses no buffer

    def _forget(self, spare: _Spare) -> None:
        self._spares[spare.nbytes].remove(spare)
        if not self._spares[spare.nbytes]:
            del self._spares[spare.nbytes]
        self._cached -= spare.nbytes
