"""Format 1: what hpcparallel adds to an ordinary HDF5 file. docs/file-format.md describes it."""

import json
from typing import Any

import h5py
import numpy as np

from .... import dtypes
from ....dtypes import DType

VERSION = 1

PREFIX = "hpcparallel_"
FORMAT, DTYPE, LAYOUT, BLOCK, CHECKSUMS = (
    PREFIX + name for name in ("format", "dtype", "layout", "block", "checksums")
)

# HDF5 1.8 was the first to checksum its own records and to take large attributes, and all tools read it.
LIBRARY_VERSIONS = ("v108", "v110")


def as_attribute(value: Any) -> np.bytes_:
    """Return JSON as a fixed-length string. HDF5 does not checksum variable-length strings."""
    return np.bytes_(json.dumps(value))


def file_type(dtype: DType) -> Any:
    """Return an HDF5 type with exactly the bytes of `dtype`, and as much of its meaning as HDF5 has."""
    if dtypes.to_json(dtype) == "bfloat16":
        described = h5py.h5t.IEEE_F32LE.copy()
        described.set_fields(15, 7, 8, 0, 7)
        described.set_precision(16)
        described.set_size(2)
        return described
    return h5py.h5t.py_create(_storable(dtype), logical=True)


def _storable(dtype: DType) -> DType:
    if dtype.subdtype:
        return np.dtype((_storable(dtype.subdtype[0]), dtype.subdtype[1]))
    if dtype.names and dtype.fields:
        formats = [_storable(dtype.fields[name][0]) for name in dtype.names]
        return dtypes.movable(dtypes.to_json(dtype) | {"formats": formats})
    if dtypes.is_extended(dtype):
        return np.dtype(f"u{dtype.itemsize}")
    opaque: DType = h5py.opaque_dtype(dtype) if dtype.kind in "MmU" else dtype
    return opaque
