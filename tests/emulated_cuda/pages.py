"""The address space of each device. Its pages are closed except while queued work runs.

So the host crashes if it reads device memory, as it would with a real GPU.
"""

import contextlib
import ctypes
import mmap
import os

from . import devices

_FIXED, _NO_RESERVE = 0x10, 0x4000
_CLOSED, _OPEN = 0, mmap.PROT_READ | mmap.PROT_WRITE
_BLANK = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def rounded(size):
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Space:
    SIZE = 4 * devices.MEMORY  # with room for gaps, and for the memory of other processes

    def __init__(self):
        self.start = _checked(_libc.mmap(None, self.SIZE, _CLOSED, _BLANK, -1, 0))
        self._taken = {}
        self._extent = 0
        self._protection = _CLOSED

    def take(self, size):
        """Return the first free address, or None. As in CUDA, an address that was freed soon comes back."""
        address, size = self.start, rounded(size)
        for start, length in sorted(self._taken.items()):
            if address + size <= start:
                break
            address = start + length
        if address + size > self.start + self.SIZE:
            return None
        self._taken[address] = size
        self._extent = max(self._extent, address + size - self.start)
        return address

    def give_back(self, address):
        _checked(_libc.mmap(address, self._taken.pop(address), self._protection, _BLANK | _FIXED, -1, 0))

    def map_file(self, address, descriptor):
        size = self._taken[address]
        _checked(_libc.mmap(address, size, self._protection, mmap.MAP_SHARED | _FIXED, descriptor, 0))

    def protect(self, protection):
        if protection != self._protection:
            _checked(_libc.mprotect(self.start, self._extent, protection))
            self._protection = protection


spaces = [Space() for _ in range(devices.COUNT)]


def open_only(wanted):
    for device, space in enumerate(spaces):
        space.protect(_OPEN if device in wanted else _CLOSED)


@contextlib.contextmanager
def opened(device):
    """Open a device's pages for the emulation's own use."""
    open_only({device})
    try:
        yield
    finally:
        open_only(())
