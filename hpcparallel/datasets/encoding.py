"""Has xarray encode a tensor batch by batch, and write all of a dataset but its tensors' values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..errors import ArgumentError, Error, also_a
from ..storage.formats.writer import TensorEntry
from .files import import_xarray
from .headers import PACKING

# Every placeholder is a view of these bytes, by which it is known when xarray comes to write it.
_NOTHING = np.zeros(32, np.uint8)
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNPACK = "Give it another encoding, or none, as with dataset.drop_encoding()."


class VariableEncoder:
    """Packs and fills the values of one variable, as its `encoding` says."""

    def __init__(self, name: str, variable: Any) -> None:
        self._xarray, self._name = import_xarray("save_dataset"), name
        self._dims, self._attrs, self._encoding = variable.dims, variable.attrs, dict(variable.encoding)
        if variable.dtype.kind in "mM" and "units" not in self._encoding:
            # xarray would choose the units from the values, and so differently for each batch.
            unit = _TIME_UNITS[np.datetime_data(variable.dtype)[0]]
            self._encoding |= {
                "units": unit + " since 1970-01-01" * (variable.dtype.kind == "M"),
                "dtype": "int64",
            }
        self._template = self._encoded(np.zeros((0,) * variable.ndim, variable.dtype))
        self.entry = TensorEntry(name, variable.shape, self._template.dtype.newbyteorder("="), None, {})
        self.signature = repr([self.entry.dtype, *map(self._template.attrs.get, (*PACKING, "units"))])
        """Text that is the same on ranks that encode alike."""

    def _encoded(self, values: Array) -> Any:
        variable = self._xarray.Variable(self._dims, values, self._attrs, self._encoding)
        return self._xarray.conventions.encode_cf_variable(variable, name=self._name)

    def placeholder(self) -> Any:
        """Return the encoded variable, with values that take no memory."""
        shape, dtype = self.entry.shape, self.entry.dtype
        values: Array = np.ndarray(shape, dtype, _NOTHING, strides=(0,) * len(shape))
        return self._xarray.Variable(self._dims, values, self._template.attrs, self._template.encoding)

    def __call__(self, values: Array) -> Array:
        if values.dtype.kind in "iuf" and self.entry.dtype.kind in "iu" and values.dtype != self.entry.dtype:
            self._require_fit(values)
        encoded = self._encoded(values)
        if (encoded.attrs.get("units"), encoded.dtype.kind) != (
            self._template.attrs.get("units"),
            self.entry.dtype.kind,
        ):
            raise ArgumentError(
                f"The times of {self._name!r} are not whole numbers of {self._template.attrs['units']}.\n"
                + _UNPACK
            )
        return np.ascontiguousarray(encoded.to_numpy(), self.entry.dtype)

    def _require_fit(self, values: Array) -> None:
        """Raise if integers can't stand for the values. xarray would let them wrap around."""
        ends = np.array([np.fmin.reduce(values, None), np.fmax.reduce(values, None), values.max()])
        with np.errstate(invalid="ignore"):
            stored = self._encoded(ends.reshape(-1, *[1] * (values.ndim - 1)))
        back = self._xarray.conventions.decode_cf_variable(
            self._name, stored, decode_times=False, decode_timedelta=False
        )
        step = np.abs(stored.attrs.get("scale_factor", 1))
        fits = np.isclose(back.to_numpy().ravel(), ends, rtol=1e-6, atol=step, equal_nan=True)
        # A value may be the fill value itself, in data that was never masked.
        fits |= np.isin(ends, [stored.attrs.get(key, np.nan) for key in ("_FillValue", "missing_value")])
        if not fits.all():
            kept = {key: self._encoding[key] for key in PACKING if key in self._encoding}
            raise ArgumentError(
                f"{self._name!r} has the value {ends[~fits][0]}, which its encoding {kept} can't store.\n"
                + _UNPACK
            )


class SkeletonWriter:
    """Takes the place of xarray's ArrayWriter, and writes every array but the placeholders."""

    def add(self, source: Any, target: Any, region: Any = None) -> None:
        if not np.may_share_memory(source, _NOTHING):
            target[region or ...] = source


@contextlib.contextmanager
def translate_xarray_errors(path: str) -> Iterator[None]:
    """Name the file in an error about what it was to hold."""
    try:
        yield
    except Error:
        raise
    except (
        AttributeError,
        KeyError,
        NotImplementedError,
        OverflowError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise also_a(
            ArgumentError, type(error), f"xarray can't write this dataset to {path}: {error}"
        ) from error
