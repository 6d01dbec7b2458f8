"""Reads parts of an array that slices lazily, such as a dataset of h5py, Zarr or netCDF4."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import dtypes
from ..dtypes import Array, DType
from ..errors import UnsupportedError
from ..layout.runs import Region, Runs, interval
from .lost_writes import warn_user
from .sharded import ShardedTensor

_PIECE_BYTES = 8 << 20
_IN_MEMORY = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "iloc")


def is_lazy(array: Any) -> bool:
    """Return whether `array` can be sliced, and doesn't offer its values as memory."""
    if isinstance(array, np.ndarray | np.generic | ShardedTensor):
        return False
    kind, dtype = type(array), getattr(array, "dtype", None)
    if any(hasattr(kind, name) for name in _IN_MEMORY) or not hasattr(kind, "__getitem__"):
        return False
    # netCDF4 joins characters into strings, but only if it reads all of the last dimension.
    return isinstance(dtype, np.dtype) and dtype != "S1" and bool(getattr(array, "shape", None))


def dtype_of_slices(array: Any) -> DType:
    """Return the dtype that slicing gives. A packed netCDF variable reports the one that it stores."""
    sample = np.asarray(array[(slice(0, 0),) * len(array.shape)])
    if sample.ndim != len(array.shape):
        raise UnsupportedError(
            f"Slicing this {type(array).__name__} changes its number of dimensions.\nPass array[...] instead."
        )
    return dtypes.movable(sample.dtype)


def read_whole(array: Any) -> Array:
    out = np.empty(array.shape, dtype_of_slices(array))
    read_region(array, tuple(interval(0, extent) for extent in out.shape), out)
    return out


def read_region(array: Any, region: Region, out: Array) -> None:
    """Read a region into `out`, in pieces that end at the array's chunks. Masked floats become NaN."""
    if not out.size:
        return
    chunk = _rows_of_a_chunk(array)
    rows = max(1, _PIECE_BYTES // (math.prod(out.shape[1:]) * out.itemsize) // chunk) * chunk
    lists = [list(_slices(runs, None if dim else rows)) for dim, runs in enumerate(region)]
    for pairs in itertools.product(*lists):
        source, target = zip(*pairs, strict=True)
        values = array[source]
        np.copyto(out[target], np.asarray(values), casting="safe")
        if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
            continue
        if out.dtype.kind in "fc":
            out[target][values.mask] = np.nan
        else:
            warn_user(
                f"The array has masked values, and {out.dtype} has no NaN, so they keep their fill value.\n"
                "Use hp.load with decode=True, or switch the masking off, as with set_auto_mask(False)."
            )


def _rows_of_a_chunk(array: Any) -> int:
    chunks = array.chunking() if hasattr(type(array), "chunking") else getattr(array, "chunks", None)
    return max(1, chunks[0]) if isinstance(chunks, tuple | list) and isinstance(chunks[0], int) else 1


def _slices(runs: Runs, period: int | None) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the array and of the shard. An interval is cut at each multiple of `period`."""
    done = 0
    for run in runs:
        if run.length == 1 and run.repeats > 1:
            spans = [run.starts()]
        else:
            spans = [range(start, start + run.length) for start in run.starts()]
        for span in spans:
            while span:
                end = (span.start // period + 1) * period if period else span.stop
                piece = span[: len(range(span.start, end, span.step))]
                yield slice(piece.start, piece[-1] + 1, piece.step), slice(done, done + len(piece))
                span, done = span[len(piece) :], done + len(piece)
