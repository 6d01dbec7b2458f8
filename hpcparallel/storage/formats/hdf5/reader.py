"""Reads datasets from any writer's HDF5 file, and checks those that hpcparallel wrote."""

import bisect
import contextlib
import json
import os
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np

from .... import dtypes
from ....comm import CommContext
from ....dtypes import Array
from ....errors import CorruptionError, StorageError, UnsupportedError
from ....layout.boxes import shape_of
from ....layout.layout import from_json
from ....layout.placement import Box
from ...checksums import BlockGrid, ChecksumVerifier, digest_of
from ...filesystem.extents import array_in
from ...filesystem.locks import NO_LOCKS
from ...filesystem.paths import plain_name, translate_library_errors
from ...messages import too_new, unknown_name
from ..conventions import ATTRIBUTES, encoding_of
from ..foreign import unknown_format
from ..reader import TensorInfo, TensorReader
from . import netcdf4, schema
from .sources import SourceCheck

_MOST_CHECKSUMS_ON_EVERY_RANK = 4096
_EDITED = "If another tool has edited it on purpose, load it with verify=False."
_REWRITTEN = (
    "Another tool has rewritten {}, and has kept checksums that are for other values or another shape.\n"
    "Load it with verify=False, or remove the attributes whose names start with hpcparallel_."
)


def open_file(path: str) -> Any:
    """Open a file with HDF5's lock, which keeps out editors, or without it where there are no locks."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    return h5py.File(path, "r", locking=False)


def _open(path: str) -> Any:
    with translate_library_errors(path, path), contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(open_file(path))
        except OSError as error:
            if "signature not found" in str(error):
                raise unknown_format(path) from error
            if "already open for write" in str(error):
                raise StorageError(
                    f"{path} is marked as open for writing.\n"
                    "Close it in the program that writes it or, if that has died, run h5clear -s on it."
                ) from error
            raise
        if (version := file.attrs.get(schema.FORMAT, 0)) > schema.VERSION:
            raise too_new(path, version, schema.VERSION)
        on_failure.pop_all()
    return file


def list_datasets(path: str) -> list[str]:
    with _open(path) as file, translate_library_errors(path, path):
        return _dataset_names(file)


def _dataset_names(file: Any) -> list[str]:
    names: list[bytes] = []
    file.id.links.visit(names.append)  # Other writers' names may not be UTF-8, so use bytes.
    return [
        netcdf4.variable_name(name).decode(errors="surrogateescape")
        for name in names
        if isinstance(found := _follow(file, name), h5py.Dataset) and not netcdf4.is_bare_dimension(found)
    ]


def _has_link(file: Any, name: bytes) -> bool:
    """Return whether a link exists.

    h5py's `in` takes only UTF-8, and HDF5's own test fails unless the parent is a group.
    """
    parent = name.rpartition(b"/")[0]
    if parent and not (_has_link(file, parent) and isinstance(_follow(file, parent), h5py.Group)):
        return False
    return bool(file.id.links.exists(name))


def _follow(file: Any, name: bytes) -> Any:
    """Return a link's target, or None for a dangling or circular link. Raise if the target is damaged."""
    try:
        return file[name]
    except (KeyError, RuntimeError):
        if file.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
            raise
        return None


class Hdf5Reader(TensorReader):
    _verifier: ChecksumVerifier | None = None

    def __init__(self, path: str, name: str, verify: bool, context: CommContext | None) -> None:
        self.path, self.name, self._what = path, name, f"dataset {name!r} of {path}"
        self._file = _open(path)
        try:
            with translate_library_errors(path, self._what):
                self._dataset = self._find()
                self._learn_type()
                if verify and schema.BLOCK in self._dataset.attrs:
                    self._learn_checksums(context)
        except BaseException:
            self._file.close()
            raise

    def _find(self) -> Any:
        file, name = self._file, self.name
        problem = f"has no dataset {name!r}"
        raw = plain_name(name).encode(errors="surrogateescape")
        if _has_link(file, renamed := netcdf4.renamed(raw)):
            raw = renamed
        self.netcdf_name = netcdf4.variable_name(raw).decode(errors="surrogateescape")
        if raw and _has_link(file, raw):
            if isinstance(found := _follow(file, raw), h5py.Dataset):
                return found
            what = "a broken link" if found is None else f"a {type(found).__name__.lower()}, not a dataset,"
            problem = f"has {what} at {name!r}"
        raise unknown_name(self.path, problem, _dataset_names(file))

    def _learn_type(self) -> None:
        dataset = self._dataset
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise UnsupportedError(f"NumPy has no dtype for {self._what}: {error}") from error
        if dtype.hasobject:
            raise UnsupportedError(
                f"Can't load {self._what}: its values have variable length, or are references.\n"
                "A tensor's values have one size. Read it with h5py, or store it with a fixed width."
            )
        self._memory_type = h5py.h5t.py_create(dtype)
        if schema.DTYPE in dataset.attrs:
            saved = dtypes.from_json(json.loads(dataset.attrs[schema.DTYPE]))
            # Users copy attributes between datasets, so trust this one only if it matches the HDF5 type.
            if schema.file_type(saved) == dataset.id.get_type():
                dtype, self._memory_type = saved, dataset.id.get_type()
        if schema.LAYOUT in dataset.attrs:
            self.layout = from_json(json.loads(dataset.attrs[schema.LAYOUT]))
        self.dtype, item_shape = dtype.subdtype or (dtype, ())
        self._extents = (0,) if dataset.shape is None else dataset.shape  # a null dataspace
        self.shape = self._extents + item_shape
        settings = dataset.id.get_create_plist()
        is_filtered = settings.get_nfilters() > 0
        self._has_sources = settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count() > 0
        self.block = (dataset.chunks if is_filtered else (1,) * len(self._extents)) + item_shape
        self.needs_whole_blocks = bool(item_shape)

    def _learn_checksums(self, context: CommContext | None) -> None:
        attrs, misfit = self._dataset.attrs, _REWRITTEN.format(self._what)
        block = tuple(np.ravel(attrs[schema.BLOCK]).tolist())
        if len(block) != len(self.shape) or not all(type(size) is int and size > 0 for size in block):
            raise CorruptionError(misfit)
        self.block, self.needs_whole_blocks, grid = block, True, BlockGrid(self.shape, block)
        # HDF5 can only read an attribute whole, so a long list of checksums is left to rank 0.
        context = context if (count := grid.numbers.stop) > _MOST_CHECKSUMS_ON_EVERY_RANK else None
        sums = None if context and context.rank else attrs[schema.CHECKSUMS]
        if sums is not None and sums.shape != (count,):
            raise CorruptionError(misfit)
        self.identity = f"{count} checksums" if context or sums is None else digest_of(sums)
        # Our attributes travel with the values through xarray, or through a copy made with h5py.
        is_rewritten = netcdf4.has_dimensions(self._dataset) or schema.FORMAT not in self._dataset.file.attrs
        describe = (lambda box: misfit) if is_rewritten else partial(_damage, self.path, self.name)
        self._verifier, self.verifies = ChecksumVerifier(grid, sums, context, describe), True

    def encoding(self) -> list[str]:
        dataset = self._dataset
        with translate_library_errors(self.path, self._what):
            if schema.BLOCK in dataset.attrs and not netcdf4.has_dimensions(dataset):
                return []
            return encoding_of(dataset.attrs) + ["unwritten records"] * netcdf4.lacks_records(dataset)

    def may_be_encoded(self) -> bool:
        """Return whether netCDF4 might change the values. It masks default fill values in its own files."""
        dataset = self._dataset
        with translate_library_errors(self.path, self._what):
            if self.dtype.kind not in "iuf" or netcdf4.is_bare_dimension(dataset):
                return False
            return netcdf4.has_dimensions(dataset) or any(name in dataset.attrs for name in ATTRIBUTES)

    def require_sources(self, box: Box) -> None:
        if not self._has_sources:
            return
        selected = self.selected or [range(extent) for extent in self.shape]
        ascending = (each if each.step > 0 else each[::-1] for each in selected[: len(self._extents)])
        indices = [
            each[bisect.bisect_left(each, start) : bisect.bisect_left(each, stop)]
            for each, (start, stop) in zip(ascending, box, strict=False)
        ]
        with translate_library_errors(self.path, self._what):
            self._sources.require(indices)

    @cached_property
    def _sources(self) -> SourceCheck:
        return SourceCheck(self._dataset, self._what, open_file)

    def read(self, box: Box, scratch: Array) -> Array:
        out = array_in(scratch, shape_of(box), self.dtype)
        own = box[: len(self._extents)]
        self.require_sources(box)
        with translate_library_errors(self.path, self._what):
            wanted = room = h5py.h5s.ALL
            if own:
                wanted, room = self._dataset.id.get_space(), h5py.h5s.create_simple(shape_of(own))
                wanted.select_hyperslab(tuple(start for start, _ in own), shape_of(own))
            try:
                self._dataset.id.read(room, wanted, out, self._memory_type)
            except OSError:
                self._require_filters()
                raise
        if self._verifier:
            self._verifier.check(box, out)
        return out

    def finish_checks(self) -> None:
        if self._verifier:
            self._verifier.finish()

    def _filters(self) -> dict[int, str]:
        settings = self._dataset.id.get_create_plist()
        filters = map(settings.get_filter, range(settings.get_nfilters()))
        return {code: os.fsdecode(name).partition(";")[0] or str(code) for code, _, _, name in filters}

    def _require_filters(self) -> None:
        for code, name in self._filters().items():
            if not h5py.h5z.filter_avail(code):
                raise StorageError(
                    f"Can't read {self._what}: it needs the HDF5 filter {code} ({name}), which is missing.\n"
                    "Install hdf5plugin and import it first, or set HDF5_PLUGIN_PATH."
                )

    def info(self) -> TensorInfo:
        dataset = self._dataset
        with translate_library_errors(self.path, self._what):
            compression = dataset.compression
            if compression in (None, "unknown"):
                plugins = [name for code, name in self._filters().items() if code >= h5py.h5z.FILTER_RESERVED]
                compression = ", ".join(plugins) or None
            return TensorInfo(
                self.name,
                self.shape,
                self.dtype,
                dataset.chunks,
                compression,
                self.layout,
                schema.BLOCK in dataset.attrs,
                _users_attributes(dataset),
                _users_attributes(self._file),
            )

    def close(self) -> None:
        self._file.close()


def _damage(path: str, name: str, box: Box) -> str:
    return (
        f"Dataset {name!r} of {path} is damaged: the block of shape {shape_of(box)} "
        f"at {tuple(start for start, _ in box)} fails its checksum.\n{_EDITED}"
    )


def _users_attributes(holder: Any) -> dict[str, Any]:
    # Listing the attributes, or testing for the checksums, would read all the checksums.
    # So count ours instead. A dataset with a block attribute has checksums too.
    own = sum(name in holder.attrs for name in (schema.DTYPE, schema.LAYOUT)) + 2 * (
        schema.BLOCK in holder.attrs
    )
    if len(holder.attrs) == own:
        return {}
    return {name: holder.attrs[name] for name in holder.attrs if not str(name).startswith(schema.PREFIX)}
