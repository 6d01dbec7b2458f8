"""`Memory` for NumPy arrays, and the strided copies that it makes."""

import array
import contextlib
import functools
import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import Array, DType
from .memory import Memory, Reused, Strided, as_values, packed, without_repeats

_BYTE = np.dtype(np.uint8)

# A block this large won't stay in a core's share of the cache, so writes to it go straight to memory.
MIN_BYTES_PAST_CACHE = 8 << 20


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

    Strides of None mean that the runs lie end to end. `past_cache` asks for non-temporal stores, which NumPy
    doesn't have.
    """
    runs = np.ndarray(shape, _item(width), source, source_offset, source_strides)
    np.ndarray(shape, runs.dtype, target, target_offset, target_strides)[...] = runs
    return runs.nbytes


def table_of(pairs: Iterable[Sequence[Strided]]) -> bytes:
    """Compile (part of the source, part of the target) pairs for `copy_table`, which does all in one call."""
    table = array.array("q")
    for (start, shape, steps, width), (offset, _, strides, _) in pairs:
        if width and 0 not in shape:
            table.extend((len(shape), width, offset, start, *shape, *strides, *steps))
    return table.tobytes()


def copy_table_with_numpy(
    target: Array, target_origin: int, source: Array, source_origin: int, table: bytes, past_cache: bool, /
) -> None:
    """Make the copies that `table` lists. Its offsets count from the two origins."""
    numbers = iter(memoryview(table).cast("q"))
    for dims in numbers:
        width, offset, start = itertools.islice(numbers, 3)
        shape, strides, steps = (tuple(itertools.islice(numbers, dims)) for _ in range(3))
        offset, start = target_origin + offset, source_origin + start
        copy_runs_with_numpy(target, offset, strides, source, start, steps, shape, width, past_cache)


copy_runs, copy_table = copy_runs_with_numpy, copy_table_with_numpy
with contextlib.suppress(ImportError):  # it is missing if there was no C compiler
    _compiled = importlib.import_module("._strided", __package__)
    copy_runs, copy_table = _compiled.copy_runs, _compiled.copy_table


class HostMemory(Memory):
    __slots__ = ("_bytes", "_is_large", "_origin")

    def __init__(self, array: Array) -> None:
        self.strides, self._is_large = array.strides, array.nbytes >= MIN_BYTES_PAST_CACHE
        self._bytes, self._origin = (array, 0) if array.flags.forc else _spanned_bytes(array)

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        self._pack(parts, into, False)

    def pack_for_peer(self, parts: Sequence[Strided], into: Array) -> None:
        """Pack with non-temporal stores, because another core reads the result."""
        self._pack(parts, into, True)

    def _pack(self, parts: Sequence[Strided], into: Array, past_cache: bool) -> None:
        at, own, origin = 0, self._bytes, self._origin
        if type(parts) is Reused:
            copy_table(into, 0, own, origin, (parts.compiled or _compile(parts))[0], past_cache)
            return
        for offset, shape, strides, width in parts:
            at += copy_runs(into, at, None, own, origin + offset, strides, shape, width, past_cache)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        at, own, origin = 0, self._bytes, self._origin
        if type(parts) is Reused:
            copy_table(own, origin, data, 0, (parts.compiled or _compile(parts))[1], self._is_large)
            return
        for offset, shape, strides, width in parts:
            at += copy_runs(own, origin + offset, strides, data, at, None, shape, width, self._is_large)

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, HostMemory)
        if type(pairs) is Reused:
            if pairs.compiled is None:
                pairs.compiled = table_of(pairs)
            copy_table(
                self._bytes, self._origin, source._bytes, source._origin, pairs.compiled, self._is_large
            )
            return
        for (start, shape, steps, width), (offset, _, strides, _) in pairs:
            start, offset = source._origin + start, self._origin + offset
            copy_runs(self._bytes, offset, strides, source._bytes, start, steps, shape, width, self._is_large)

    def copy_out(self, table: bytes, into: Array, past_cache: bool) -> None:
        """Make the copies of `table_of`, from this block to the host bytes `into`."""
        copy_table(into, 0, self._bytes, self._origin, table, past_cache)

    def add(self, data: Array, parts: Sequence[Strided], dtype: DType) -> None:
        at = 0
        # A filter could turn a warning into an error on one rank, in mid-move.
        with np.errstate(all="ignore"):
            for part in parts:
                values, distinct = without_repeats(as_values(data, at, None, part, dtype), part)
                held = as_values(self._bytes, self._origin + part.offset, part.strides, distinct, dtype)
                held += values
                at += part.nbytes

    @property
    def is_exposed(self) -> bool:
        return True

    def exposed(self, part: Strided) -> Array:
        return np.ndarray(part.width, _BYTE, self._bytes, self._origin + part.offset)

    def synchronize(self) -> None:
        """Do nothing, because NumPy queues no work."""


def _compile(parts: Reused[Strided]) -> tuple[bytes, bytes]:
    """Return the tables that pack and unpack `parts`."""
    starts: Iterator[int] = itertools.accumulate((part.nbytes for part in parts), initial=0)
    pairs = [(part, packed(part, at)) for part, at in zip(parts, starts, strict=False)]
    parts.compiled = tables = table_of(pairs), table_of(pair[::-1] for pair in pairs)
    return tables


@functools.lru_cache(maxsize=1024)
def _item(width: int) -> DType:
    """Return a dtype of `width` bytes. NumPy copies short runs several times faster as single items."""
    return np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def _spanned_bytes(array: Array) -> tuple[Array, int]:
    """Return the bytes from an array's lowest address to its highest, and its first element's offset."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    length = sum(map(abs, reaches)) + array.itemsize
    spanned = as_strided(np.ndarray(array.itemsize, _BYTE, lowest), (length,), (1,))
    return spanned, -sum(reach for reach in reaches if reach < 0)
