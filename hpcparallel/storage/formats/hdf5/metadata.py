"""Writes an HDF5 file's metadata from one process, and leaves room for the data that all ranks write."""

import os
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from .... import dtypes
from ....dtypes import Array
from ....errors import ArgumentError, UnsupportedError
from ....layout import Shape
from ....layout.layout import to_json
from ...checksums import block_shape
from ..writer import TensorEntry
from . import netcdf4, schema
from .chunks import ChunkIndex
from .compression import Compression


class Hdf5Metadata(ChunkIndex):
    """An open HDF5 file in which datasets get their room, but no data is written."""

    def __init__(self, fd: int, attrs: Mapping[str, Any], compression: Compression | None) -> None:
        super().__init__(fd, "w")
        self._attrs, self._compression = attrs, compression

    def add(self, entry: TensorEntry) -> int | None:
        """Add a dataset. Return the offset of its data, or None if it is compressed or empty."""
        block = block_shape(entry.shape, entry.dtype)
        try:
            file_type = schema.file_type(entry.dtype)
            if self._compression and self._compression.applies_to(entry):
                dataset = self._file.create_dataset(
                    entry.name,
                    entry.shape,
                    h5py.Datatype(file_type),
                    chunks=block,
                    **self._compression.settings,
                )
            else:
                self._file[entry.name] = dataset = _allocated(self._file, entry.shape, file_type)
        except (TypeError, ValueError, OSError) as error:
            raise ArgumentError(
                f"HDF5 can't store {entry.name!r}, of shape {entry.shape} and dtype {entry.dtype}: {error}"
            ) from error
        self._datasets[entry.name] = dataset
        _set_attributes(dataset, entry.attrs, repr(entry.name))
        dataset.attrs[schema.DTYPE] = schema.as_attribute(dtypes.to_json(entry.dtype))
        dataset.attrs[schema.BLOCK] = np.array(block, np.int64)
        if entry.layout:
            dataset.attrs[schema.LAYOUT] = schema.as_attribute(to_json(entry.layout))
        offset: int | None = dataset.id.get_offset()
        return offset

    def start(self) -> None:
        """Write the metadata after the last `add`, so that a file that can't be written fails early."""
        _set_attributes(self._file, self._attrs, "the file")
        self._file.attrs[schema.FORMAT] = schema.VERSION
        self._file.flush()
        self._disk.raise_failure()

    def put_away(self) -> None:
        """Close the file until `finish`, since HDF5 holds about 20 KiB for each open dataset.

        `place` must not be called afterwards.
        """
        self._datasets.clear()
        self.complete()

    def finish(self, checksums: Mapping[str, Array]) -> None:
        if not self._file:
            self._file = h5py.File(self._disk, "r+", libver=schema.LIBRARY_VERSIONS)
        for name, sums in checksums.items():
            self._file[name].attrs[schema.CHECKSUMS] = sums.reshape(-1)
        self.complete()


def _allocated(file: Any, shape: Shape, file_type: Any) -> Any:
    """Create a dataset whose room is allocated at once. create_dataset can't do that for a scalar."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    return h5py.Dataset(h5py.h5d.create(file.id, None, file_type, h5py.h5s.create_simple(shape), settings))


def _set_attributes(holder: Any, attrs: Mapping[str, Any], whose: str) -> None:
    internal = netcdf4.internal_attributes(attrs)
    for name, value in attrs.items():
        try:
            # Attributes copied from another file may be ours, netCDF's, or references. None is valid here.
            if not name.startswith(schema.PREFIX) and name not in internal:
                holder.attrs[name] = _as_attribute(value)
                if holder.attrs.get_id(name).get_type().detect_class(h5py.h5t.REFERENCE):
                    del holder.attrs[name]
        except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UnsupportedError(
                f"HDF5 can't store attribute {name!r} of {whose}, a {type(value).__name__}: {error}\n"
                "Attributes have string names, and are numbers, strings or arrays. Use json.dumps for others."
            ) from error


def _as_attribute(value: Any) -> Any:
    """Convert a value for h5py, which refuses paths and NumPy's strings, and stores bfloat16 as bytes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes | Mapping) or (array := np.asarray(value)).dtype.hasobject:
        return value
    if array.dtype.kind in "UT":
        return np.array(array.tolist(), h5py.string_dtype())
    return array.astype(np.float32) if dtypes.is_extended(array.dtype) else value
