"""Decodes packed integers by a table, which takes one pass where xarray takes several."""

import warnings
from typing import Any

import numpy as np

from ..dtypes import Array, DType

_LEAST_USES = 2  # of an entry, on average, for the table to pay
_TILE = 1 << 14  # `take` first widens its indices, which then stay in the cache


def is_worth_a_table(decoded: Any) -> bool:
    """Return whether a lazy xarray Variable has many floats that are stored as short integers."""
    stored = np.dtype(decoded.encoding.get("dtype", decoded.dtype))
    is_packed = decoded.dtype.kind == "f" and stored.kind in "iu" and stored.itemsize <= 2
    return is_packed and decoded.size >= _LEAST_USES * 256**stored.itemsize


class Unpacker:
    """Has xarray decode every possible integer of a variable once, so that the values are xarray's own."""

    def __init__(self, xarray: Any) -> None:
        self._xarray = xarray
        self._last: tuple[Any, Array] = None, np.empty(0)

    def read(self, stored: Any, index: tuple[slice, ...], out: Array) -> None:
        """Decode part of a lazy Variable into `out`."""
        codes = stored[index].to_numpy().reshape(-1)
        if self._last[0] is not stored:
            self._last = stored, self._table(stored, codes.dtype).astype(out.dtype, copy=False)
        table, places = self._last[1], codes.view(f"u{codes.itemsize}")
        values = out.reshape(-1) if out.flags.c_contiguous else np.empty(out.size, out.dtype)
        for start in range(0, len(places), _TILE):
            table.take(places[start : start + _TILE], out=values[start : start + _TILE], mode="clip")
        if not out.flags.c_contiguous:
            out[...] = values.reshape(out.shape)

    def _table(self, stored: Any, dtype: DType) -> Array:
        possible = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
        dataset = self._xarray.Dataset({"table": ("code", possible, stored.attrs, stored.encoding)})
        with warnings.catch_warnings(action="ignore"):  # Opening the file has given them.
            options = dict.fromkeys(("decode_times", "decode_timedelta", "decode_coords"), False)
            table: Array = self._xarray.decode_cf(dataset, **options)["table"].to_numpy()
        return table
