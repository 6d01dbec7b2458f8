"""NumPy arrays over raw host addresses, and the calls on pages that Python's mmap module lacks."""

import ctypes
import functools
import mmap
import os
import weakref

import numpy as np

from ..dtypes import Array

_MADV_FREE = 8


class _ForeignMemory:
    """The base of an array over foreign memory. It holds whatever keeps that memory alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def host_bytes(address: int, nbytes: int, owner: object) -> Array:
    """Return host memory as an array of bytes. `owner` lives as long as any view of it."""
    return np.asarray(_ForeignMemory(address, nbytes, owner))


def owner_of(array: Array) -> object:
    """Return the owner that `host_bytes` was given, if `array` is a view of its result, or else None."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.owner if isinstance(base, _ForeignMemory) else None


def address_of(array: Array) -> int:
    return array.ctypes.data


class _MmapOwner:
    """An object that lives as long as any view of a mapped file."""


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pages = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [*pages, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = pages
    libc.madvise.argtypes = [*pages, ctypes.c_int]
    return libc


def map_shared(fd: int, offset: int, nbytes: int) -> Array:
    """Map part of a file, until its last view is freed. Unlike `mmap.mmap`, this keeps no descriptor open."""
    libc = _libc()
    address = libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping = _MmapOwner()
    weakref.finalize(mapping, libc.munmap, address, nbytes).atexit = False  # exit handlers may still read it
    return host_bytes(address, nbytes, mapping)


def offer_to_kernel(data: Array) -> bool:
    """Let the kernel reclaim the whole pages of `data` if memory runs short, and return whether it agrees.

    The values are then undefined. A page that is written to again is not reclaimed.
    """
    skipped = -address_of(data) % mmap.PAGESIZE
    length = (data.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    return not _libc().madvise(address_of(data) + skipped, length, _MADV_FREE)
