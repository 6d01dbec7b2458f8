"""What hpcparallel adds to a Zarr array, and how values that Zarr lacks are stored. See docs/file-format.md.

The notes are a file in the array's folder. As attributes, they would travel to other tools' copies.
"""

import base64
import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .... import dtypes
from ....dtypes import DType
from ....errors import UnsupportedError
from ....layout import Layout, Shape
from ....layout.layout import from_json, to_json
from ...filesystem.json_io import parse_json, read_bytes
from ...messages import too_new
from ..hdf5.netcdf4 import internal_attributes
from ..hdf5.schema import PREFIX

VERSION = 1
FILE_NAME = "hpcparallel.json"


class ArrayNotes(NamedTuple):
    dtype: DType
    layout: Layout | None
    written: Shape | None
    """How many chunks there are along each dimension, if every one was written."""

    def to_bytes(self) -> bytes:
        described = {"dtype": dtypes.to_json(self.dtype), "layout": self.layout and to_json(self.layout)}
        return json.dumps({"format": VERSION, **described, "written": self.written}).encode()


def read_notes(folder: str) -> ArrayNotes | None:
    if not os.path.exists(path := os.path.join(folder, FILE_NAME)):
        return None
    found = parse_json(read_bytes(path))
    if found["format"] > VERSION:
        raise too_new(folder, found["format"], VERSION)
    layout, written = found["layout"], found["written"]
    return ArrayNotes(
        dtypes.from_json(found["dtype"]),
        layout and from_json(layout),
        None if written is None else tuple(written),
    )


def stored_dtype(dtype: DType) -> DType:
    """Return `dtype` in native byte order if Zarr has it, and otherwise one that holds its bytes."""
    if dtype.kind in "biufcmMSU" and dtype.char not in "gG" and not dtypes.is_extended(dtype):
        return dtype.newbyteorder("=")
    return np.dtype(f"u{dtype.itemsize}" if dtypes.is_extended(dtype) else f"V{dtype.itemsize}")


def to_attributes(attrs: Mapping[str, Any], whose: str, dtype: DType | None = None) -> dict[str, Any]:
    """Return attributes as JSON values. A float array's `_FillValue` is written as xarray expects it."""
    converted, internal = {}, internal_attributes(attrs) | {"DIMENSION_LIST", "REFERENCE_LIST"}
    for name, value in attrs.items():
        try:
            if name == "_FillValue" and dtype is not None and dtype.kind in "iuf":
                value = np.asarray(value).reshape(())
                if dtype.kind == "f":
                    value = base64.b64encode(value.astype("<f8").tobytes())
            if not name.startswith(PREFIX) and name not in internal:
                converted[name] = json.loads(json.dumps(value, default=_plain))
        except (AttributeError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"Zarr can't store attribute {name!r} of {whose}, a {type(value).__name__}: {error}\n"
                "Attributes have string names, and are real numbers, strings, lists, arrays or dicts."
            ) from error
    return converted


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if (
        isinstance(value, np.ndarray | np.generic)
        and value.dtype.kind not in "mM"
        and value.dtype.char not in "gG"
    ):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def attributes_of(array: Any) -> dict[str, Any]:
    """Return an array's attributes, with `_FillValue` as a number wherever xarray has put it."""
    attrs = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value
    elif isinstance(text := attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        with contextlib.suppress(ValueError):
            attrs["_FillValue"] = np.frombuffer(base64.b64decode(text), "<f8").item()
    return attrs
