"""The registry of file formats. A file's suffix names its format, unless one recognizes its contents.

Each format is a module or a folder, with a `FileFormat` (`base`) that opens a `TensorReader` (`reader`) and
names a `TensorWriter` (`writer`).
"""

import os

from ...comm import CommContext
from ...errors import MissingExtraError, UnsupportedError
from ...tensor.lost_writes import warn_user
from ..filesystem.paths import suffix_of
from ..messages import unknown_name
from .base import FileFormat
from .foreign import FOREIGN_SUFFIXES
from .hdf5 import Hdf5Format
from .hugging_face import HuggingFaceFormat
from .netcdf import Netcdf3Format
from .npy import NpyFormat
from .pytorch import DistributedFormat, ShardedSafetensorsFormat, TorchSaveFormat
from .reader import TensorReader
from .safetensors import SafetensorsFormat
from .series import SeriesFormat
from .zarr import ZarrFormat, import_zarr, is_named_zarr

FORMATS: tuple[FileFormat, ...] = (
    Hdf5Format(),
    NpyFormat(),
    SafetensorsFormat(),
    Netcdf3Format(),
    ZarrFormat(),
    SeriesFormat(),
    HuggingFaceFormat(lambda path: format_of(path)),
    DistributedFormat(),
    ShardedSafetensorsFormat(),
    TorchSaveFormat(),
)


def find_format(path: str) -> FileFormat | None:
    """Return the format that the path's suffix names, if there is one."""
    suffix = suffix_of(path)
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def format_by_name(path: str) -> FileFormat:
    """Return the format of a new file. Under an unknown suffix, it is HDF5."""
    return find_format(path) or FORMATS[0]


def format_to_write(path: str) -> FileFormat:
    """Return the format that `save` and `create` write at `path`, and warn if its name says otherwise."""
    if is_named_zarr(path):
        # The first release wrote HDF5 under this suffix, and programs that did so must keep working.
        if os.path.isfile(path):
            warn_user(f"{path} is a file, so it is replaced by an HDF5 file. Remove it to get a Zarr store.")
            return FORMATS[0]
        try:
            import_zarr(f"Writing {path} as Zarr")
        except MissingExtraError as error:
            if os.path.isdir(path):
                raise
            warn_user(f"{error}\nUntil then, it is written as an HDF5 file.")
            return FORMATS[0]
        return ZarrFormat()
    if not (file_format := format_by_name(path)).can_save:
        raise UnsupportedError(
            f"save and create write HDF5, .npy and Zarr, not {path}. Use hp.reshard to convert."
        )
    if (suffix := suffix_of(path)) in FOREIGN_SUFFIXES:
        warn_user(
            f"{path} is written as HDF5, so programs that expect a {suffix} file won't open it.\n"
            "Name it *.h5, *.npy or *.zarr, or use hp.save_dataset for netCDF."
        )
    return file_format


def format_of(path: str) -> FileFormat:
    """Return the format of an existing file or folder."""
    named = format_by_name(path)
    if named is not FORMATS[0] and not os.path.isdir(path):
        return named
    return next((each for each in FORMATS if each.recognizes(path)), named)


def is_plain_folder(path: str) -> bool:
    """Return whether `path` is a folder that no format claims, as a work directory is."""
    return os.path.isdir(path) and not any(each.recognizes(path) for each in FORMATS)


def list_tensors(path: str) -> list[str]:
    """Return the names of a file's tensors."""
    return format_of(path).list_tensors(path)


def open_tensor(
    path: str, name: str | None, verify: bool = True, context: CommContext | None = None, decode: bool = False
) -> TensorReader:
    """Open a tensor. Without a name, the file must have exactly one.

    With a `context`, all its ranks open the tensor, and call `finish_checks` before they use the data.
    """
    if name is not None and not isinstance(name, str):
        raise UnsupportedError(f"A tensor's name is a string, not {name!r}.")
    file_format = format_of(path)
    if name is None:
        if len(names := file_format.list_tensors(path)) != 1:
            raise unknown_name(path, f"has {len(names)} tensors, so name the one you mean", names)
        name = names[0]
    reader = file_format.open(path, name, verify, context)
    try:
        return file_format.decoded(reader, path) if decode else reader
    except BaseException:
        reader.close()
        raise
