"""Reuses the host memory of freed shards, because the kernel takes time to clear new pages."""

import collections
import math
import os
import resource
import threading
import weakref

import numpy as np

from ..dtypes import Array, DType
from ..layout.shapes import Shape
from .addresses import address_of, host_bytes, offer_to_kernel

MIN_BYTES = 4 << 20  # malloc reuses smaller blocks by itself
MAX_SPARES = 4
MAX_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (os.cpu_count() or 1) // 4

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20

_spares: collections.deque[Array] = collections.deque(maxlen=MAX_SPARES)  # the oldest comes first
_lock = threading.Lock()


class _BlockOwner:
    """An object that every view of a recycled block refers to, so that it is freed after the last view."""


def empty(shape: Shape, dtype: DType) -> Array:
    """Allocate an array as `numpy.empty` does, in recycled memory if it is large."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not MIN_BYTES <= nbytes <= MAX_BYTES:
        return np.empty(shape, dtype)
    memory = _take(nbytes + _ALIGNMENT)
    loan = _BlockOwner()
    weakref.finalize(loan, _keep, memory).atexit = False
    start = address_of(memory) + -address_of(memory) % _ALIGNMENT
    return np.ndarray(shape, dtype, host_bytes(start, nbytes, loan))


def cached_bytes() -> int:
    return sum(spare.nbytes for spare in list(_spares))


def _take(nbytes: int) -> Array:
    """Return a spare that is at most an eighth too large.

    If there is none, free spares of that size in all, and allocate new memory.
    """
    with _lock:
        spares = []
        while _spares:
            spares.append(_spares.popleft())
        fitting = [at for at, spare in enumerate(spares) if nbytes <= spare.nbytes <= nbytes + nbytes // 8]
        found = spares.pop(fitting[-1]) if fitting else None
        lacking = 0 if fitting else nbytes
        while spares and lacking > 0:
            lacking -= spares.pop(0).nbytes
        _spares.extend(spares)
    return np.empty(nbytes, np.uint8) if found is None else found


def _keep(memory: Array) -> None:
    # Under a limit on address space, a spare could make another allocation fail.
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    # The small pages at its ends would take longer to offer and to take back than all the huge ones.
    start = -address_of(memory) % _HUGE_PAGE
    middle = memory[start : start + (len(memory) - start) // _HUGE_PAGE * _HUGE_PAGE]
    # The collector may call this while `_take` holds the lock. The memory is then simply freed.
    if limits == {resource.RLIM_INFINITY} and offer_to_kernel(middle) and _lock.acquire(blocking=False):
        try:
            _spares.append(memory)
            while cached_bytes() > MAX_BYTES + _ALIGNMENT:
                _spares.popleft()
        finally:
            _lock.release()
