"""Allocations of device memory and of pinned host memory."""

import bisect
import ctypes
import math
import mmap
import os
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver
from cupy_backends.cuda.api import runtime

from . import devices, pages, streams
from .errors import ALREADY_REGISTERED, INVALID_VALUE, NOT_REGISTERED, OUT_OF_MEMORY, cuda_error
from .hooks import binding_call, runtime_call

JUNK = 0xA5
_MAX_PINNED = 16 << 30
_UNBOUNDED = ctypes.c_char * (1 << 40)

# The kinds of allocation, by the call that makes them.
MALLOC, IPC, HOST_ALLOC, REGISTERED = "malloc", "ipcOpenMemHandle", "hostAlloc", "hostRegister"


@dataclass(eq=False)
class Allocation:
    kind: str
    address: int
    size: int
    device: int
    mapping: mmap.mmap | None = None  # holds the memory of hostAlloc
    descriptor: int | None = None  # of the file that holds the memory once other processes may open it

    @property
    def on_device(self):
        return self.kind in (MALLOC, IPC)


_live = []  # sorted by address


def add(allocation):
    bisect.insort(_live, allocation, key=lambda each: each.address)
    return allocation


def remove(allocation):
    _live.remove(allocation)


def holding(address):
    index = bisect.bisect_right(_live, address, key=lambda each: each.address) - 1
    return _live[index] if index >= 0 and address < _live[index].address + _live[index].size else None


def made_by(kind, address, status=INVALID_VALUE):
    allocation = holding(address)
    if not allocation or (allocation.kind, allocation.address) != (kind, address):
        raise cuda_error(status, f"{address:#x} is not the start of live memory from {kind}")
    return allocation


def spanning(address, size):
    """Return the allocation that holds all these bytes, or None if they are pageable host memory."""
    allocation = holding(address)
    if allocation is None:
        if not address or any(0 <= address - space.start < space.SIZE for space in pages.spaces):
            raise cuda_error(INVALID_VALUE, f"{address:#x} is in no live allocation")
    elif (excess := address + size - allocation.address - allocation.size) > 0:
        raise cuda_error(INVALID_VALUE, f"{size} bytes end {excess} past the memory from {allocation.kind}")
    return allocation


def array_at(address, shape, dtype, strides):
    """Return any memory as an array, unchecked."""
    return np.ndarray(shape, dtype, _UNBOUNDED.from_address(address), strides=strides)


def view(address, shape, dtype, steps=None):
    """Return device memory as an array, for queued work. `steps` are strides in elements."""
    dtype = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    steps = steps or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    strides = [step * dtype.itemsize for step in steps]
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if not spanning(address, last + dtype.itemsize):
        raise cuda_error(INVALID_VALUE, f"a library was given pageable host memory at {address:#x}")
    return array_at(address, shape, dtype, strides)


@runtime_call("memGetInfo")
def free_and_total():
    device = devices.current()
    used = sum(each.size for each in _live if each.kind == MALLOC and each.device == device)
    return devices.MEMORY - used, devices.MEMORY


@runtime_call("malloc")
def allocate(size):
    if not size:
        return 0
    device = devices.current()
    if size > free_and_total()[0] or not (address := pages.spaces[device].take(size)):
        raise cuda_error(OUT_OF_MEMORY, f"device {device} has no room for {size} bytes")
    with pages.opened(device):
        ctypes.memset(address, JUNK, size)
    return add(Allocation(MALLOC, address, size, device)).address


@runtime_call("free")
def free(address):
    if not address:
        return
    allocation = made_by(MALLOC, address)
    streams.finish_device(allocation.device)
    if allocation.descriptor is not None:
        with pages.opened(allocation.device):
            ctypes.memset(address, JUNK, allocation.size)  # for the processes that still have it open
        os.close(allocation.descriptor)
    remove(allocation)
    pages.spaces[allocation.device].give_back(address)


@runtime_call("hostAlloc")
def allocate_pinned(size, flags):
    if not size:
        return 0
    if size > _MAX_PINNED:
        raise cuda_error(OUT_OF_MEMORY, f"the host can't pin {size} bytes")
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    ctypes.memset(address, JUNK, size)
    return add(Allocation(HOST_ALLOC, address, size, devices.current(), mapping)).address


@runtime_call("freeHost")
def free_pinned(address):
    if address:
        allocation = made_by(HOST_ALLOC, address)
        streams.finish_device(allocation.device)
        remove(allocation)
        allocation.mapping.close()


@runtime_call("hostRegister")
def register(address, size, flags):
    if not address or not size:
        raise cuda_error(INVALID_VALUE, "there is nothing to register")
    for other in _live:
        if other.address < address + size and address < other.address + other.size:
            status = ALREADY_REGISTERED if other.kind == REGISTERED else INVALID_VALUE
            raise cuda_error(status, f"the range overlaps memory from {other.kind}")
    add(Allocation(REGISTERED, address, size, devices.current()))


@runtime_call("hostUnregister")
def unregister(address):
    remove(made_by(REGISTERED, address, NOT_REGISTERED))


@runtime_call("pointerGetAttributes")
def attributes(address):
    if not (allocation := holding(address)):
        return runtime.PointerAttributes(-2, 0, address, runtime.memoryTypeUnregistered)
    if allocation.on_device:
        return runtime.PointerAttributes(allocation.device, address, 0, runtime.memoryTypeDevice)
    return runtime.PointerAttributes(allocation.device, address, address, runtime.memoryTypeHost)


@runtime_call("pointerGetMemoryType")
def memory_type(address):
    return attributes(address).type


@binding_call("cuMemGetAddressRange")
def address_range(address):
    allocation = holding(int(address))
    if not allocation or not allocation.on_device:
        return driver.CUresult.CUDA_ERROR_NOT_FOUND, None, None
    return driver.CUresult.CUDA_SUCCESS, driver.CUdeviceptr(allocation.address), allocation.size
