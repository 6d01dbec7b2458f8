"""The HDF5 file that lists a series' frames, and joins them. docs/file-format.md describes it."""

import bisect
import contextlib
import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from .... import dtypes
from ....dtypes import Array, DType
from ....errors import StorageError
from ....layout import Shape
from ...filesystem.paths import translate_library_errors
from ...messages import too_new
from ..hdf5 import schema
from ..hdf5.chunks import FileDriver
from ..hdf5.reader import open_file

VERSION = 1

NAME = "series.h5"
INDEX, TIME, FILE = "#index", "#time", "#file"
COLUMNS = {INDEX: "<i8", TIME: "<f8", FILE: "S32"}
_LINKS, _END = "#frames", "end"
_FORMAT, _TENSORS, _REVISION = (schema.PREFIX + name for name in ("series", "tensors", "revision"))
_ROWS_IN_A_CHUNK = 256

FrameContents: TypeAlias = Mapping[str, tuple[Shape, DType]]
"""The shape and dtype that each tensor has in every frame."""
Geometry: TypeAlias = Mapping[str, Sequence[float]]
"""The grid's "spacing" and "origin", if they are known."""


class CatalogRow(NamedTuple):
    """A row of the catalog. `number` is the frame's index, and `file` is relative to the series' folder."""

    number: int
    time: float
    file: str


class CatalogEdit(NamedTuple):
    """Puts `frames` in the rows from `start` on, and leaves `length` rows. `revision` names the outcome."""

    start: int
    frames: Sequence[CatalogRow]
    length: int
    geometry: Geometry
    revision: str


class Catalog:
    """An open catalog. It reads only the rows that are asked for."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.tensors = _contents_of(file)
        self.revision: str = file.attrs[_REVISION].decode()
        self.geometry = {key: file.attrs[key].tolist() for key in ("spacing", "origin") if key in file.attrs}

    def __len__(self) -> int:
        return len(self._file[INDEX])

    def column(self, name: str) -> Array:
        values: Array = self._file[name][...]
        return values

    def frames(self, start: int = 0, stop: int | None = None) -> list[CatalogRow]:
        rows = zip(*(self._file[name][start:stop].tolist() for name in COLUMNS), strict=True)
        return [CatalogRow(index, time, file.decode()) for index, time, file in rows]

    def row_for(self, index: int) -> int:
        """Return the first row whose index is at least `index`."""
        indices = self._file[INDEX]
        if not len(indices) or indices[-1] < index:
            return len(indices)
        return bisect.bisect_left(indices, index)


def is_catalog(path: str) -> bool:
    try:
        with translate_library_errors(path, path), open_file(path) as file:
            return _FORMAT in file.attrs
    except StorageError:
        return False


@contextlib.contextmanager
def opened(folder: str) -> Iterator[Catalog]:
    """Open a folder's catalog. An error of h5py's in the block is reported as damage to it."""
    path = os.path.join(folder, NAME)
    with translate_library_errors(path, path), open_file(path) as file:
        if _FORMAT not in file.attrs:
            raise StorageError(f"{folder} is not a series: its {NAME} is a file of another kind.")
        if (version := file.attrs[_FORMAT]) > VERSION:
            raise too_new(f"The series {folder}", version, VERSION)
        yield Catalog(file)


@contextlib.contextmanager
def editing(path: str, mode: str = "r+") -> Iterator[Any]:
    """Open a draft to write it. HDF5's own driver might lock it, and couldn't close it on a full disk."""
    with open(path, "r+b", buffering=0) as raw:
        disk = FileDriver(raw.fileno())
        try:
            with h5py.File(disk, mode, libver=schema.LIBRARY_VERSIONS) as file:
                yield file
        finally:
            disk.raise_failure()


def create(path: str, tensors: FrameContents, revision: str) -> None:
    """Make an empty file a catalog with no frames."""
    with editing(path, "w") as file:
        file.attrs[_FORMAT], file.attrs[_REVISION] = VERSION, np.bytes_(revision)
        file.attrs[_TENSORS] = schema.as_attribute(
            {name: [shape, dtypes.to_json(dtype)] for name, (shape, dtype) in tensors.items()}
        )
        for name, kind in COLUMNS.items():
            file.create_dataset(name, (0,), kind, maxshape=(None,), chunks=_ROWS_IN_A_CHUNK, fletcher32=True)
        # HDF5 looks for frames until one lacks the dataset. From 2.0 on, it raises if a group on the way is
        # missing. That reports a frame that doesn't open, but the list must end in a group that does.
        file[f"{_LINKS}/0"] = end = file.create_group(f"{_LINKS}/{_END}")
        for name, (shape, dtype) in tensors.items():
            if parent := posixpath.dirname(name):
                end.require_group(parent)
            file[name] = joined = _joined(file, name, shape, dtype)
            joined.attrs[schema.DTYPE] = schema.as_attribute(dtypes.to_json(dtype))


def apply(path: str, edit: CatalogEdit) -> None:
    """Edit a catalog in place."""
    with editing(path) as file:
        links, before, stop = file[_LINKS], len(file[INDEX]), edit.start + len(edit.frames)
        for row in {*range(edit.start, min(stop, before)), *range(edit.length, before), before}:
            del links[str(row)]
        for row, frame in enumerate(edit.frames, edit.start):
            links[str(row)] = h5py.ExternalLink(frame.file, "/")
        links[str(edit.length)] = links[_END]
        for at, (name, kind) in enumerate(COLUMNS.items()):
            (column := file[name]).resize(edit.length, 0)
            column[edit.start : stop] = np.array([frame[at] for frame in edit.frames], kind)
        for name, (shape, _) in _contents_of(file).items():
            if 0 in shape:
                file[name].resize(edit.length, 0)
        for key, values in edit.geometry.items():
            if not np.array_equal(file.attrs.get(key), values):
                file.attrs[key] = values
        file.attrs.modify(_REVISION, np.bytes_(edit.revision))


def _contents_of(file: Any) -> FrameContents:
    described = json.loads(file.attrs[_TENSORS])
    return {name: (tuple(shape), dtypes.from_json(dtype)) for name, (shape, dtype) in described.items()}


def _joined(file: Any, name: str, shape: Shape, dtype: DType) -> Any:
    """Create a virtual dataset that has a row for each link, however many there will be."""
    settings, endless = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5s.UNLIMITED
    settings.set_obj_track_times(False)
    if 0 in shape:  # HDF5 can't map an empty selection.
        settings.set_chunk((1,) * (1 + len(shape)))
        space = h5py.h5s.create_simple((0, *shape), (endless,) * (1 + len(shape)))
    else:
        space = h5py.h5s.create_simple((0, *shape), (endless, *shape))
        space.select_hyperslab((0,) * (1 + len(shape)), (endless, *[1] * len(shape)), block=(1, *shape))
        source = f"/{_LINKS}/%b/{name.replace('%', '%%')}"
        settings.set_virtual(space, b".", source.encode(), h5py.h5s.create_simple(shape))
        # An older HDF5 fills in for a frame that it can't open, and zeros would pass for data.
        if dtype.kind in "fc" or dtype.name == "bfloat16":
            settings.set_fill_value(np.array(np.nan, dtype if dtype.kind == "c" else float))
    return h5py.Dataset(h5py.h5d.create(file.id, None, schema.file_type(dtype), space, settings))
