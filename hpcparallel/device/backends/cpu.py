"""The host as a device, built on NumPy. It queues nothing, so its streams are only numbers."""

import itertools
from typing import Any

import numpy as np

from ...dtypes import Array
from ..addresses import address_of, host_bytes
from ..host import HostMemory
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, bounds


def device_count() -> int:
    return 1


def open_backend(index: int) -> Backend:
    return CpuBackend()


class CpuBackend(Backend):
    alignment = 64

    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}
        self._handles = itertools.count(1)

    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        try:
            array = np.empty(nbytes + self.alignment, np.uint8)
        except (MemoryError, ValueError):
            raise MemoryError("the system has no room for them") from None
        address = address_of(array) + -address_of(array) % self.alignment
        self._arrays[address] = array
        return address

    def free(self, address: int, *, pinned: bool) -> None:
        del self._arrays[address]

    def create_stream(self) -> int:
        return next(self._handles)

    def destroy_stream(self, stream: int) -> None:
        pass

    def handle_of(self, stream: Any) -> int | None:
        return stream if type(stream) is int else None

    def synchronize(self, stream: Any = None) -> None:
        pass

    def memory(self, raw: RawArray, stream: Any) -> Memory:
        return HostMemory(self.array(raw))

    def array(self, raw: RawArray) -> Array:
        address, shape, dtype, strides, owner = raw
        if 0 in shape:
            return np.empty(shape, dtype)
        low, high = bounds(Strided(0, shape, strides, dtype.itemsize))
        return np.ndarray(shape, dtype, host_bytes(address + low, high - low, owner), -low, strides)

    def close(self) -> None:
        pass
