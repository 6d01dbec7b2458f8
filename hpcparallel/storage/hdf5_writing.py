"""The records of an HDF5 file, which one process writes while all ranks write the data between them."""

import io
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from .. import dtypes
from ..dtypes import Array, DType
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Shape
from ..layout.layout import to_json
from ..layout.placement import Box
from . import hdf5_format as ours
from .batches import each_block, shape_of
from .checksums import block_shape
from .raw import write_at


class Entry(NamedTuple):
    """A tensor to be written."""

    name: str
    shape: Shape
    dtype: DType
    layout: Layout | None
    attrs: Mapping[str, Any]


class Chunk(NamedTuple):
    """A compressed block. `skipped` has a bit for each filter that didn't apply."""

    start: Shape
    skipped: int
    data: bytes


class Compression:
    """h5py's `compression` and `compression_opts`. HDF5 itself compresses, so any filter works."""

    def __init__(self, compression: Any, options: Any) -> None:
        is_built_in = isinstance(compression, str) or compression in range(10)
        self.settings = {"compression": compression, "compression_opts": options, "shuffle": is_built_in}
        if isinstance(compression, h5py.filters.FilterRefBase):
            self.settings.update(compression)
        try:
            with _in_memory() as file:
                file.create_dataset("trial", (64, 64), "f4", **self.settings)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"compression={compression!r} doesn't work: {error}.\n"
                'Give "gzip", "lzf" or a filter of hdf5plugin.'
            ) from error

    def applies_to(self, entry: Entry) -> bool:
        return bool(entry.shape) and 0 not in entry.shape  # HDF5 can't cut these into chunks

    def chunks(self, entry: Entry, box: Box, data: Array) -> Iterator[Chunk]:
        block, file_type = block_shape(entry.shape, entry.dtype), ours.file_type(entry.dtype)
        with _in_memory() as file:
            batch = file.create_dataset(
                "batch",
                shape_of(box),
                h5py.Datatype(file_type),
                maxshape=entry.shape,
                chunks=block,
                **self.settings,
            )
            batch.id.write(h5py.h5s.ALL, h5py.h5s.ALL, data, file_type)
            for coords, index in each_block(box, block, entry.shape):
                start = tuple(at * size for at, size in zip(coords, block, strict=True))
                yield Chunk(start, *batch.id.read_direct_chunk(tuple(part.start for part in index)))


def compression_of(compression: Any, options: Any = None) -> Compression | None:
    if compression is not None and compression is not False:
        return Compression(compression, options)
    if options is not None:
        raise ArgumentError(f'compression_opts={options!r} needs a compression=, such as "gzip".')
    return None


class Skeleton:
    """An HDF5 file in which room is made for the data, but none is written."""

    def __init__(self, fd: int, attrs: Mapping[str, Any], compression: Compression | None) -> None:
        self._disk, self._compression = _Disk(fd), compression
        self._file = h5py.File(self._disk, "w", libver=ours.LIBRARY_VERSIONS)
        self._datasets: dict[str, Any] = {}
        self._attrs = attrs

    def add(self, entry: Entry) -> int | None:
        """Returns the offset of the data, unless that is compressed or empty."""
        block = block_shape(entry.shape, entry.dtype)
        try:
            file_type = ours.file_type(entry.dtype)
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
        dataset.attrs[ours.DTYPE] = ours.as_attribute(dtypes.to_json(entry.dtype))
        dataset.attrs[ours.BLOCK] = np.array(block, np.int64)
        if entry.layout:
            dataset.attrs[ours.LAYOUT] = ours.as_attribute(to_json(entry.layout))
        offset: int | None = dataset.id.get_offset()
        return offset

    def start(self) -> None:
        """After the last `add`: write the records so far, so that a file that can't work fails early."""
        _set_attributes(self._file, self._attrs, "the file")
        self._file.attrs[ours.FORMAT] = ours.VERSION
        self._file.flush()
        self._disk.raise_failure()

    def place(self, name: str, start: Shape, skipped: int, nbytes: int) -> int:
        """Enter a compressed chunk, and return the offset at which its owner is to write it."""
        disk = self._disk
        disk.stand_in, disk.place = np.empty(nbytes, np.uint8), None
        self._datasets[name].id.write_direct_chunk(start, disk.stand_in, skipped)
        disk.raise_failure()
        assert disk.place is not None, "HDF5 passes a direct chunk straight to its file driver"
        return disk.place

    def put_away(self) -> None:
        """Close the file until `finish`, with no `place` to come. HDF5 holds some 20 KiB for each dataset."""
        self._datasets.clear()
        self._file.close()
        self._disk.raise_failure()

    def finish(self, checksums: Mapping[str, Array]) -> None:
        if not self._file:
            self._file = h5py.File(self._disk, "r+", libver=ours.LIBRARY_VERSIONS)
        for name, sums in checksums.items():
            self._file[name].attrs[ours.CHECKSUMS] = sums.reshape(-1)
        self._file.close()
        self._disk.raise_failure()

    def close(self) -> None:
        self._file.close()


class _Disk(io.RawIOBase):
    """The file as HDF5 sees it. No write fails, since HDF5 can't close a file after one has."""

    def __init__(self, fd: int) -> None:
        self._fd, self._at = fd, 0
        self._failure: OSError | None = None
        self.stand_in = np.empty(0, np.uint8)  # bytes that are given a place, but not written
        self.place: int | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (os.fstat(self._fd).st_size if whence == os.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        return os.preadv(self._fd, [buffer], self._at)

    def write(self, buffer: Any) -> int:
        data = np.frombuffer(buffer, np.uint8)
        if np.may_share_memory(data, self.stand_in):
            self.place = self._at
        else:
            self._attempt(write_at, self._at, data.data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._attempt(os.ftruncate, size)
        return size or 0

    def _attempt(self, call: Any, *arguments: Any) -> None:
        try:
            call(self._fd, *arguments)
        except OSError as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure


def _allocated(file: Any, shape: Shape, file_type: Any) -> Any:
    """A dataset that has its place in the file already. create_dataset can't do that for a scalar."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    return h5py.Dataset(h5py.h5d.create(file.id, None, file_type, h5py.h5s.create_simple(shape), settings))


def _in_memory() -> Any:
    return h5py.File(secrets.token_hex(), "w", driver="core", backing_store=False, rdcc_nbytes=0)


def _set_attributes(holder: Any, attrs: Mapping[str, Any], whose: str) -> None:
    for name, value in attrs.items():
        try:
            # Attributes that were copied from a file bring along ours, and references, which no longer hold.
            if not name.startswith(ours.PREFIX):
                holder.attrs[name] = _as_attribute(value)
                if holder.attrs.get_id(name).get_type().detect_class(h5py.h5t.REFERENCE):
                    del holder.attrs[name]
        except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UnsupportedError(
                f"HDF5 can't store attribute {name!r} of {whose}, a {type(value).__name__}: {error}\n"
                "Attributes have string names, and are numbers, strings or arrays. Use json.dumps for others."
            ) from error


def _as_attribute(value: Any) -> Any:
    """h5py refuses paths and NumPy's strings, and would store bfloat16 and its kin as bytes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes | Mapping) or (array := np.asarray(value)).dtype.hasobject:
        return value
    if array.dtype.kind in "UT":
        return np.array(array.tolist(), h5py.string_dtype())
    return array.astype(np.float32) if dtypes.is_extended(array.dtype) else value
