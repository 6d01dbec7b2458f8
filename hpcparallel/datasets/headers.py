"""What a file holds beside its sharded values, as plain values that can be sent to another rank."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .. import dtypes
from ..comm.messaging import wire
from ..dtypes import Array
from ..errors import UnsupportedError, import_extra
from ..layout import Shape
from ..storage.batching.batches import BATCH_BYTES
from ..storage.checksums import digest_of
from ..storage.formats.hdf5.schema import PREFIX

PACKING = ("dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")

_TIME_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")


class VariableHeader(NamedTuple):
    """A decoded variable."""

    dims: tuple[str, ...]
    shape: Shape
    is_coord: bool
    is_sharded: bool
    dtype: Any
    """As `dtypes.to_json` describes it."""
    meaning: str
    """Words that are the same in all files if the values can be joined, such as "numbers in K"."""
    packing: str
    chunks: Shape | None
    attrs: dict[str, Any]
    encoding: dict[str, Any]
    digest: str | None
    """A hash of the values, unless they are sharded and each file has its own."""
    values: Any
    """As `to_plain` gives them, if they are needed."""


class FileHeader(NamedTuple):
    path: str
    version: int | None
    variables: dict[str, VariableHeader]
    attrs: dict[str, Any]
    unlimited: list[str]

    @property
    def sizes(self) -> dict[str, int]:
        return {
            dim: size
            for each in self.variables.values()
            for dim, size in zip(each.dims, each.shape, strict=True)
        }


def to_bytes(value: Any) -> bytes:
    return wire.seal(wire.pack(value))


def from_bytes(data: bytes | memoryview) -> Any:
    envelope = wire.unseal(bytearray(data))
    return wire.assemble(envelope.header.tree, iter(envelope.tensors or ()))


def as_header(received: Any) -> FileHeader:
    """Return a header that has arrived as plain tuples."""
    header = FileHeader(*received)
    return header._replace(variables={name: VariableHeader(*each) for name, each in header.variables.items()})


def describe(
    dataset: Any, path: str, version: int | None, split: str | None, concat_dim: str | None
) -> FileHeader:
    """Read a lazy Dataset's header, with the values of the variables that won't be sharded."""
    is_new = concat_dim is not None and concat_dim not in dataset.dims
    variables = {}
    for name, variable in dataset.variables.items():
        is_coord, encoding = name in dataset.coords, _plain_encoding(variable.encoding)
        has_split = split in variable.dims or (is_new and split == concat_dim)
        is_sharded = has_split and not is_coord and not variable.dtype.hasobject and name != concat_dim
        values = None if is_sharded else to_plain(variable.to_numpy(), f"{name!r} of {path}")
        chunks, digest = _chunks_of(variable), None
        if not is_sharded:
            digest = _digest(values)
        elif concat_dim in dataset.dims and concat_dim not in variable.dims:
            digest = _digest_in_slabs(variable, chunks[0] if chunks else 1)
        variables[name] = VariableHeader(
            variable.dims,
            variable.shape,
            is_coord,
            is_sharded,
            "O" if variable.dtype.hasobject else dtypes.to_json(variable.dtype),
            _meaning(variable, values),
            repr([encoding.get(key) for key in PACKING]),
            chunks,
            {key: value for key, value in variable.attrs.items() if not key.startswith(PREFIX)},
            encoding,
            digest,
            values,
        )
    attrs = {key: value for key, value in dataset.attrs.items() if not key.startswith(PREFIX)}
    return FileHeader(path, version, variables, attrs, sorted(dataset.encoding.get("unlimited_dims", ())))


def _chunks_of(variable: Any) -> Shape | None:
    if not (chunks := variable.encoding.get("preferred_chunks")):
        return None
    return tuple(max(1, int(np.max(chunks.get(dim, size)))) for dim, size in variable.sizes.items())


def _meaning(variable: Any, values: Any) -> str:
    kinds = {"M": "NumPy's dates", "m": "durations", "S": "bytes", "U": "strings", "V": "records"}
    if isinstance(values, dict):
        return f"dates of the {values['calendar']} calendar" if "calendar" in values else "strings"
    units = " ".join(str(variable.attrs[key]) for key in ("units", "calendar") if key in variable.attrs)
    # Values that were not decoded mean the same only if they are packed alike.
    packing = ", ".join(f"{key} {variable.attrs[key]}" for key in PACKING[1:] if key in variable.attrs)
    return (
        kinds.get(variable.dtype.kind, "numbers")
        + f" in {units!r}" * bool(units)
        + f" with {packing}" * bool(packing)
    )


def _plain_encoding(encoding: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what can't be sent, such as Zarr's codecs, and what holds for one file alone."""
    plain: dict[str, Any] = {
        key: value
        for key, value in encoding.items()
        if isinstance(value, str | bytes | int | float | np.generic | np.ndarray | None) and key != "source"
    }
    plain |= {
        key: encoding[key] for key in ("chunks", "chunksizes", "shards") if _is_shape(encoding.get(key))
    }
    plain.pop("dtype", None)
    if "dtype" in encoding and (dtype := np.dtype(encoding["dtype"])).kind in "biufcS":
        plain["dtype"] = dtype.str, dict(dtype.metadata or {})  # An enum has its labels there.
    return plain


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(extent, int) for extent in value)


def to_plain(values: Array, what: str) -> Any:
    """Return an array as it is, or its strings or cftime dates as a dict of plain values."""
    if not values.dtype.hasobject:
        return values
    items = values.ravel().tolist()
    if items and all(hasattr(item, "calendar") for item in items):
        fields = np.array([[getattr(item, field) for field in _TIME_FIELDS] for item in items], np.int32)
        first = items[0]
        kind = {"class": type(first).__name__, "calendar": first.calendar, "zero": first.has_year_zero}
        return {"shape": values.shape, "fields": fields, **kind}
    if all(isinstance(item, str | bytes | float | None) for item in items):  # xarray masks a string with NaN.
        return {"shape": values.shape, "items": items, "dtype": values.dtype.kind}
    raise UnsupportedError(f"The values of {what} have variable length.\nLeave it out with drop_variables=.")


def from_plain(plain: Any) -> Array:
    if isinstance(plain, np.ndarray):
        return plain
    if "items" in plain:
        return np.array(plain["items"], plain["dtype"]).reshape(plain["shape"])
    make = getattr(import_extra("cftime", "xarray", "This calendar"), plain["class"])
    dates = [
        make(*row, calendar=plain["calendar"], has_year_zero=plain["zero"])
        for row in plain["fields"].tolist()
    ]
    return np.array(dates, object).reshape(plain["shape"])


def _digest(plain: Any) -> str:
    """Return a hash that is the same for equal values, whatever the width of their floats."""
    if isinstance(plain, dict):
        return digest_of(plain["fields"] if "fields" in plain else np.array(repr(plain["items"])))
    return digest_of(_widened(plain))


def _widened(values: Array) -> Array:
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), np.nan, values.astype(float) + 0.0)
    return values.astype(np.int64) if values.dtype.kind in "iu" else values


def _digest_in_slabs(variable: Any, chunk_rows: int) -> str:
    """Return a hash of a lazy variable that may be too large to hold. It doesn't depend on the chunks."""
    rows = max(1, BATCH_BYTES // 8 // max(1, chunk_rows * math.prod(variable.shape[1:]))) * chunk_rows
    digest = xxhash.xxh3_64()
    for start in range(0, len(variable), rows):
        digest.update(_widened(variable[start : start + rows].to_numpy()).tobytes())
    return digest.hexdigest()
