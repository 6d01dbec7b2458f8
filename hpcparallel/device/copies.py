"""Copies whole arrays within a device, or between two devices through a pair of pinned slots."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..dtypes import Array
from ..layout.planner.transfer import View, chunked
from ..layout.shapes import Shape
from .addresses import owner_of
from .devices import Device
from .host import HostMemory
from .memory import Memory, Strided, coalesce_views
from .pools import Buffer

SLOT = 16 << 20
_MIN_BYTES_PER_THREAD = 2 << 20
_MAX_THREADS = 4


def copy_within(target: Memory, source: Memory, shape: Shape, itemsize: int) -> None:
    """Copy between two arrays of one shape on one device, and wait."""
    if 0 in shape:
        return
    source.synchronize()
    target.synchronize()
    target.copy_from(
        source, [coalesce_views(itemsize, View(0, shape, source.strides), View(0, shape, target.strides))]
    )
    target.synchronize()


def upload(target: Memory, array: Array, device: Device) -> None:
    """Copy a host array to a device, and wait."""
    if array.size:
        with _ThreadedHost(array) as source:
            copy_across(target, source, array.shape, array.itemsize, device)


def download(array: Array, source: Memory, device: Device) -> None:
    """Fill a host array from a device, and wait."""
    if array.size:
        with _ThreadedHost(array) as target:
            copy_across(target, source, array.shape, array.itemsize, device)


def copy_across(target: Memory, source: Memory, shape: Shape, itemsize: int, device: Device) -> None:
    """Copy through `device`'s pinned memory, filling one slot while the other drains, and wait."""
    size = math.prod(shape)
    if size == 0:
        return
    per_slot = min(size, max(1, SLOT // itemsize))
    slots = [device.staging(per_slot * itemsize) for _ in range(1 if size == per_slot else 2)]
    chunks = zip(*(_chunks(end, shape, itemsize, per_slot) for end in (source, target)), strict=True)
    # The host's copy blocks, so the device's is queued before it.
    drain_first = isinstance(source, HostMemory)
    filled: Sequence[Strided] = ()
    source.synchronize()
    target.synchronize()
    for theirs, ours in chunks:
        if drain_first:
            target.unpack(slots[-1], filled)
        source.pack(theirs, slots[0])
        if not drain_first:
            target.unpack(slots[-1], filled)
        source.synchronize()
        target.synchronize()
        slots.reverse()
        filled = ours
    target.unpack(slots[-1], filled)
    target.synchronize()
    for slot in slots:
        _mark_idle(slot)


def _mark_idle(slot: Array) -> None:
    """Mark a slot as unused, so that its next user needn't wait for the whole device."""
    buffer = owner_of(slot)
    assert isinstance(buffer, Buffer)
    buffer.user = None


def _chunks(memory: Memory, shape: Shape, itemsize: int, limit: int) -> Iterator[list[Strided]]:
    for views in chunked([View(0, shape, memory.strides)], limit):
        yield [coalesce_views(itemsize, view)[0] for view in views]


class _ThreadedHost(HostMemory):
    """Host memory that copies long runs with several threads, because one core is slower than the bus."""

    __slots__ = ("_count", "_threads")

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        cores = len(os.sched_getaffinity(0))
        self._count = min(_MAX_THREADS, cores, array.nbytes // _MIN_BYTES_PER_THREAD)
        self._threads = ThreadPoolExecutor(self._count) if self._count > 1 else None

    def __enter__(self) -> "_ThreadedHost":
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown()

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        if self._can_share(parts):
            self._share(into[: parts[0].width], self.exposed(parts[0]))
        else:
            super().pack(parts, into)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        if self._can_share(parts):
            self._share(self.exposed(parts[0]), data[: parts[0].width])
        else:
            super().unpack(data, parts)

    def _can_share(self, parts: Sequence[Strided]) -> bool:
        return self._threads is not None and len(parts) == 1 and not parts[0].shape

    def _share(self, target: Array, source: Array) -> None:
        assert self._threads
        list(
            self._threads.map(
                np.copyto, np.array_split(target, self._count), np.array_split(source, self._count)
            )
        )
