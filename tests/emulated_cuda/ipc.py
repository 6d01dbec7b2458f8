"""Device memory that other processes open. It moves into a file, which they find under /proc."""

import collections
import ctypes
import os
import struct

from . import devices, memory, pages
from .errors import INVALID_CONTEXT, INVALID_HANDLE, OUT_OF_MEMORY, cuda_error
from .hooks import runtime_call

_HANDLE = struct.Struct("5q24x")  # process, descriptor, inode, size, device

_addresses = {}  # by the handle, and the device that opened it
_openings = collections.Counter()  # by address


@runtime_call("ipcGetMemHandle")
def handle_of(address):
    allocation = memory.made_by(memory.MALLOC, address)
    if allocation.descriptor is None:
        allocation.descriptor = os.memfd_create("emulated-cuda")
        os.ftruncate(allocation.descriptor, pages.rounded(allocation.size))
        with pages.opened(allocation.device), open(allocation.descriptor, "wb", closefd=False) as file:
            file.write((ctypes.c_char * allocation.size).from_address(address))
        pages.spaces[allocation.device].map_file(address, allocation.descriptor)
    inode = os.fstat(allocation.descriptor).st_ino
    return _HANDLE.pack(os.getpid(), allocation.descriptor, inode, allocation.size, allocation.device)


@runtime_call("ipcOpenMemHandle")
def open_handle(handle, flags=1):
    if not isinstance(handle, bytes):
        raise TypeError(f"Argument 'handle' has incorrect type (expected bytes, got {type(handle).__name__})")
    key = handle, devices.current()
    if key not in _addresses:
        _addresses[key] = _mapped(*_HANDLE.unpack(handle))
    _openings[_addresses[key]] += 1
    return _addresses[key]


@runtime_call("ipcCloseMemHandle")
def close_handle(address):
    allocation = memory.made_by(memory.IPC, address)
    _openings[address] -= 1
    if not _openings[address]:
        handle, device = next(key for key, value in _addresses.items() if value == address)
        del _addresses[handle, device]
        memory.remove(allocation)
        pages.spaces[device].give_back(address)


def _mapped(process, descriptor, inode, size, owner):
    if process == os.getpid():
        raise cuda_error(INVALID_CONTEXT, "a process can't open its own handle")
    path = f"/proc/{process}/fd/{descriptor}"
    if not os.path.exists(path) or os.stat(path).st_ino != inode:
        raise cuda_error(INVALID_HANDLE, "the handle's memory was freed, or never existed")
    # Only the device that opens the memory gets access to it, whichever device holds it.
    space = pages.spaces[devices.current()]
    if not (address := space.take(size)):
        raise cuda_error(OUT_OF_MEMORY, f"there is no room to map {size} bytes")
    with open(path, "r+b") as file:
        space.map_file(address, file.fileno())
    return memory.add(memory.Allocation(memory.IPC, address, size, owner)).address
