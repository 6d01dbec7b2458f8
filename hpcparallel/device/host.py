"""Memory for NumPy arrays."""

import contextlib
import functools
import importlib
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import Array, DType
from .memory import Memory, Strided

_BYTE = np.dtype(np.uint8)

# A block this large won't stay in a core's share of the cache, so writes to it go straight to memory.
LEAST_BYTES_PAST_CACHE = 8 << 20


def copy_runs_with_numpy(
    target: Array,
    target_offset: int,
    target_strides: tuple[int, ...] | None,
    source: Array,
    source_offset: int,
    source_strides: tuple[int, ...] | None,
    shape: tuple[int, ...],
    width: int,
    past_cache: bool,
    /,
) -> int:
    """Copy a run of `width` bytes for each point of `shape`, and return how many bytes that was.

    Strides of None mean end to end. `past_cache` is a hint, which NumPy can't take.
    """
    runs = np.ndarray(shape, _item(width), source, source_offset, source_strides)
    np.ndarray(shape, runs.dtype, target, target_offset, target_strides)[...] = runs
    return runs.nbytes


copy_runs = copy_runs_with_numpy
with contextlib.suppress(ImportError):  # installed without a C compiler
    copy_runs = importlib.import_module("._strided", __package__).copy_runs


class HostMemory(Memory):
    __slots__ = ("_bytes", "_is_large", "_origin")

    def __init__(self, array: Array) -> None:
        self.strides, self._is_large = array.strides, array.nbytes >= LEAST_BYTES_PAST_CACHE
        self._bytes, self._origin = (array, 0) if array.flags.forc else _spanned_bytes(array)

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        self._pack(parts, into, False)

    def pack_for_peer(self, parts: Sequence[Strided], into: Array) -> None:
        """For another core to read. Unless it shares our cache, it gets them far sooner from memory."""
        self._pack(parts, into, True)

    def _pack(self, parts: Sequence[Strided], into: Array, past_cache: bool) -> None:
        at, own, origin = 0, self._bytes, self._origin
        for offset, shape, strides, width in parts:
            at += copy_runs(into, at, None, own, origin + offset, strides, shape, width, past_cache)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        at, own, origin = 0, self._bytes, self._origin
        for offset, shape, strides, width in parts:
            at += copy_runs(own, origin + offset, strides, data, at, None, shape, width, self._is_large)

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, HostMemory)
        for (start, shape, steps, width), (offset, _, strides, _) in pairs:
            start, offset = source._origin + start, self._origin + offset
            copy_runs(self._bytes, offset, strides, source._bytes, start, steps, shape, width, self._is_large)

    def exposed(self, part: Strided) -> Array:
        return np.ndarray(part.width, _BYTE, self._bytes, self._origin + part.offset)

    def synchronize(self) -> None:
        """NumPy queues nothing."""


@functools.lru_cache(maxsize=1024)
def _item(width: int) -> DType:
    """A run as one item: NumPy copies short runs several times faster that way."""
    return np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def _spanned_bytes(array: Array) -> tuple[Array, int]:
    """The bytes from an array's lowest address to its highest, and where its first element is in them."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    length = sum(map(abs, reaches)) + array.itemsize
    spanned = as_strided(np.ndarray(array.itemsize, _BYTE, lowest), (length,), (1,))
    return spanned, -sum(reach for reach in reaches if reach < 0)
