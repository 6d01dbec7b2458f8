"""Finds the files of a dataset, and opens each lazily with xarray."""

import contextlib
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import h5py

from ..dtypes import Array
from ..errors import ArgumentError, StorageError, UnknownNameError, UnsupportedError, also_a, import_extra
from ..layout.placement import Box
from ..storage.filesystem.folders import finish_all_replacing
from ..storage.filesystem.paths import PathLike, as_path, translate_library_errors, translate_os_errors
from ..storage.formats.foreign import unknown_format
from ..storage.formats.netcdf import is_netcdf3, open_netcdf, require_whole
from ..storage.formats.zarr import ZarrFormat
from ..storage.formats.zarr.stores import OpenStore, quietly, refuse_pickles
from ..storage.messages import changed, unknown_name
from .packed import Unpacker, is_worth_a_table

MOST_OPEN = 32

_OPTIONS = (
    "concat_characters",
    "decode_cf",
    "decode_coords",
    "decode_timedelta",
    "decode_times",
    "drop_variables",
    "mask_and_scale",
    "use_cftime",
)


def import_xarray(purpose: str) -> Any:
    return import_extra("xarray", "xarray", purpose)


def as_paths(given: PathLike | Iterable[PathLike]) -> tuple[list[str], bool]:
    """Return the paths or patterns, and whether the caller has put them in order."""
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        return [as_path(given)], False
    if not (paths := list(map(as_path, given))):
        raise ArgumentError("The list of files is empty.")
    return (paths, True) if isinstance(given, list | tuple) else (sorted(paths, key=_naturally), False)


def expand(pattern: str) -> list[str]:
    """Return the paths that a pattern matches, a folder's netCDF files, or else the path itself."""
    if os.path.isdir(pattern) and not ZarrFormat().recognizes(pattern):
        pattern = os.path.join(glob.escape(pattern), "*.nc")
    elif os.path.lexists(pattern) or not glob.has_magic(pattern):
        return [pattern]
    # A store whose replacement was killed halfway would be left out.
    for folder in glob.glob(os.path.dirname(pattern.rstrip(os.sep)) or os.curdir, recursive=True):
        with translate_os_errors("finish an interrupted save in", folder):
            finish_all_replacing(folder)
    if not (found := glob.glob(pattern, recursive=True)):
        raise also_a(
            StorageError, FileNotFoundError, f"No file matches {pattern}.\nCheck the pattern and the folder."
        )
    return sorted(found, key=_naturally)


def _naturally(path: str) -> tuple[list[Any], str]:
    """Return a key by which part2.nc comes before part10.nc."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path))], path


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - _OPTIONS):
        raise UnsupportedError(
            f"open_dataset takes no {unknown[0]}=.\nOf xarray's options, it takes {', '.join(_OPTIONS)}."
        )


class _OpenFile(NamedTuple):
    dataset: Any
    stored: Callable[[], Mapping[str, Any]]
    """Returns the lazy variables as they are stored."""
    version: int | None
    """When it was written."""
    zarr: OpenStore | None
    closing: contextlib.ExitStack


class DatasetFiles:
    """Opens files on demand, and keeps the last few open."""

    def __init__(
        self, variables: list[str] | None, subgroup: str | None, verify: bool, options: Mapping[str, Any]
    ) -> None:
        self._variables, self._subgroup, self._verify, self._options = variables, subgroup, verify, options
        self._xarray = import_xarray("open_dataset")
        self._unpacker = Unpacker(self._xarray)
        self._open: dict[str, _OpenFile] = {}

    @contextlib.contextmanager
    def open(self, path: str, what: str | None = None) -> Iterator[Any]:
        """Give a file as a lazy Dataset, and explain any failure to read `what` from it."""
        if path not in self._open and len(self._open) == MOST_OPEN:
            self._open.pop(next(iter(self._open))).closing.close()
        self._open[path] = file = self._open.pop(path, None) or self._opened(path)
        with file.zarr.reading(what or path) if file.zarr else translate_library_errors(path, what or path):
            yield file.dataset

    def version(self, path: str) -> int | None:
        """Return when an open file was written."""
        return self._open[path].version

    def read(self, path: str, version: int | None, name: str, box: Box, out: Array) -> None:
        """Decode values into `out`. A file lacks the first dimension of `box` if that is a new one."""
        with self.open(path, f"variable {name!r} of {path}") as dataset:
            if self.version(path) != version:
                raise changed(path)
            variable = dataset.variables[name]
            index = tuple(itertools.starmap(slice, box[len(box) - variable.ndim :]))
            if is_worth_a_table(part := variable[index]):
                self._unpacker.read(self._open[path].stored()[name], index, out)
            else:
                out[...] = part.to_numpy()

    def _opened(self, path: str) -> _OpenFile:
        with contextlib.ExitStack() as closing:
            store, version, zarr = (
                self._open_zarr(path) if ZarrFormat().recognizes(path) else self._open_netcdf(path, closing)
            )
            stored = functools.cache(store.get_variables)
            return _OpenFile(self._decoded(path, store), stored, version, zarr, closing.pop_all())

    def _open_netcdf(self, path: str, closing: contextlib.ExitStack) -> tuple[Any, int, None]:
        with translate_os_errors("read", path), open(path, "rb") as file:
            version = os.fstat(file.fileno()).st_mtime_ns
        if is_netcdf3(path):
            require_whole(path)
        elif not h5py.is_hdf5(path):
            raise unknown_format(path)
        with translate_library_errors(path, path):
            group = root = closing.enter_context(open_netcdf(path))
            for name in filter(None, (self._subgroup or "").split("/")):
                if (group := group.groups.get(name)) is None:
                    raise UnknownNameError(f"{path} has no group {self._subgroup!r}.")
            # Each chunk is read once, and every variable's cache would keep up to 64 MiB of them.
            for variable in group.variables.values() if root.disk_format == "HDF5" else ():
                variable.set_var_chunk_cache(size=1)
            return self._xarray.backends.NetCDF4DataStore(root, group=self._subgroup), version, None

    def _open_zarr(self, path: str) -> tuple[Any, int | None, OpenStore]:
        opened = OpenStore(path, self._verify)
        with opened.reading(path), quietly():
            if not hasattr(opened.root, "arrays"):
                raise UnsupportedError(f"{path} is one Zarr array, and not a dataset.\nRead it with hp.load.")
            group = opened.root.get(self._subgroup) if self._subgroup else opened.root
            if not hasattr(group, "arrays"):
                raise UnknownNameError(f"{path} has no group {self._subgroup!r}.")
            for name, array in group.arrays():
                refuse_pickles(array, f"array {name!r} of {path}")
            open_group = self._xarray.backends.ZarrStore.open_group
            return open_group(opened.store, group=self._subgroup, consolidated=False), opened.version, opened

    def _decoded(self, path: str, store: Any) -> Any:
        with translate_library_errors(path, path):
            try:
                dataset = self._xarray.open_dataset(store, cache=False, **self._options)
            except (KeyError, TypeError, ValueError) as error:
                raise ArgumentError(f"xarray can't decode {path}: {error}") from error
        if self._variables is None:
            return dataset
        if unknown := [name for name in self._variables if name not in dataset.variables]:
            raise unknown_name(path, f"has no variable {unknown[0]!r}", list(dataset.data_vars))
        return dataset[self._variables]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].closing.close()
