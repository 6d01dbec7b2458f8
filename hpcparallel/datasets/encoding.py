"""Has xarray encode a tensor batch by batch, and write all of a dataset but its tensors' values."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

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
        require_fit(self._name, values, self._attrs, self._encoding)
        encoded, units = self._encoded(values), self._template.attrs.get("units")
        # xarray switches to finer units, or to floats, for times that need them.
        if values.dtype.kind in "mM" and (encoded.attrs["units"], encoded.dtype) != (
            units,
            self._template.dtype,
        ):
            raise ArgumentError(f"The times of {self._name!r} are not whole numbers of {units}.\n{_UNPACK}")
        return np.ascontiguousarray(encoded.to_numpy(), self.entry.dtype)


def require_fit(name: str, values: Array, attrs: Mapping[str, Any], encoding: Mapping[str, Any]) -> None:
    """Raise if the integers of an encoding can't stand for the values. xarray would let them wrap around."""
    stored = np.dtype(encoding.get("dtype", values.dtype))
    if not (values.size and values.dtype.kind in "iuf" and stored.kind in "iu" and stored != values.dtype):
        return
    xarray = import_xarray("save_dataset")
    ends = np.array([np.fmin.reduce(values, None), np.fmax.reduce(values, None), values.max()])
    with warnings.catch_warnings(action="ignore"):
        packed = xarray.conventions.encode_cf_variable(
            xarray.Variable("end", ends, attrs, encoding), name=name
        )
        back = xarray.conventions.decode_cf_variable(name, packed, decode_times=False, decode_timedelta=False)
    step = np.abs(packed.attrs.get("scale_factor", 1))
    fits = np.isclose(back.to_numpy(), ends, rtol=1e-6, atol=step, equal_nan=True)
    if not packed.attrs.keys() & {"scale_factor", "add_offset"}:
        # A value may be the fill value itself, in data that was never masked.
        fits |= np.isin(
            ends, np.hstack([packed.attrs.get(key, np.nan) for key in ("_FillValue", "missing_value")])
        )
    if not fits.all():
        kept = {key: encoding[key] for key in PACKING if key in encoding}
        raise ArgumentError(
            f"{name!r} has the value {ends[~fits][0]}, which its encoding {kept} can't store.\n{_UNPACK}"
        )


class Skeleton(NamedTuple):
    """A Dataset with placeholders for its tensors, and the variables whose encoding the user has given."""

    dataset: Any
    given: Collection[str]

    def write(self, store: Any, **options: Any) -> None:
        # xarray refuses unknown keys only in an encoding that it is given.
        encoding = {name: self.dataset.variables[name].encoding for name in self.given}
        self.dataset.dump_to_store(store, writer=_SkeletonWriter(), encoding=encoding, **options)


class _SkeletonWriter:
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
