"""Finds the files of a dataset, and opens each lazily with xarray."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py

from ..errors import ArgumentError, StorageError, UnknownNameError, UnsupportedError, also_a, import_extra
from ..storage.filesystem.paths import PathLike, as_path, translate_library_errors, translate_os_errors
from ..storage.formats.foreign import unknown_format
from ..storage.formats.netcdf import import_netcdf4, is_netcdf3, require_whole
from ..storage.formats.zarr import ZarrFormat
from ..storage.formats.zarr.stores import OpenStore, quietly, refuse_pickles
from ..storage.messages import changed, unknown_name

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


class DatasetFiles:
    """Opens files on demand. Only the last one stays open, since each holds a cache of its chunks."""

    def __init__(
        self, variables: list[str] | None, subgroup: str | None, verify: bool, options: Mapping[str, Any]
    ) -> None:
        self._variables, self._subgroup, self._verify, self._options = variables, subgroup, verify, options
        self._xarray = import_xarray("open_dataset")
        self._known: dict[str, tuple[Any, Any, int | None]] = {}
        self._last: Any = None

    @contextlib.contextmanager
    def open(self, path: str, what: str | None = None) -> Iterator[Any]:
        """Give a file as a lazy Dataset, and explain any failure to read `what` from it."""
        if path not in self._known:
            self.close()
            self._known[path] = (
                self._open_zarr(path) if ZarrFormat().recognizes(path) else self._open_netcdf(path)
            )
        dataset, source, _ = self._known[path]
        if isinstance(source, OpenStore):
            with source.reading(what or path):
                yield dataset
            return
        if source is not self._last:
            self.close()
            self._last = source
        with translate_library_errors(path, what or path):
            yield dataset
            if os.stat(path).st_mtime_ns != self.version(path):
                raise changed(path)

    def version(self, path: str) -> int | None:
        """Return when a file that has been opened was written."""
        return self._known[path][2]

    def _open_netcdf(self, path: str) -> tuple[Any, Any, int]:
        with translate_os_errors("read", path), open(path, "rb") as file:
            version = os.fstat(file.fileno()).st_mtime_ns
        import_netcdf4(f"Reading {path} as netCDF")
        if is_netcdf3(path):
            require_whole(path)
        elif not h5py.is_hdf5(path):
            raise unknown_format(path)
        with translate_library_errors(path, path):
            try:
                self._last = store = self._xarray.backends.NetCDF4DataStore.open(
                    os.path.abspath(path), group=self._subgroup
                )
            except OSError as error:
                if "group not found" in str(error):
                    raise UnknownNameError(f"{path} has no group {self._subgroup!r}.") from error
                raise
        return self._decoded(path, store), store, version

    def _open_zarr(self, path: str) -> tuple[Any, Any, int | None]:
        opened = OpenStore(path, self._verify)
        with opened.reading(path), quietly():
            if not hasattr(opened.root, "arrays"):
                raise UnsupportedError(f"{path} is one Zarr array, and not a dataset.\nRead it with hp.load.")
            if not hasattr(
                group := opened.root.get(self._subgroup) if self._subgroup else opened.root, "arrays"
            ):
                raise UnknownNameError(f"{path} has no group {self._subgroup!r}.")
            for name, array in group.arrays():
                refuse_pickles(array, f"array {name!r} of {path}")
            store = self._xarray.backends.ZarrStore.open_group(
                opened.store, group=self._subgroup, consolidated=False
            )
            return self._decoded(path, store), opened, opened.version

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
        """Close the last file. xarray opens it again if it is read."""
        last, self._last = self._last, None
        if last is not None:
            last.close()
