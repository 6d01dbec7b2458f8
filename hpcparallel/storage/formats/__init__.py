"""The registry of file formats. A file's suffix names its format, unless one recognizes its contents.

Each format is one module, with a `FileFormat` (`base`) that opens a `TensorReader` (`reader`) and names a
`TensorWriter` (`writer`). The code outside this folder knows only those three classes.
"""

import os

from ...comm import CommContext
from ...errors import UnsupportedError
from ..filesystem.paths import suffix_of
from ..messages import unknown_name
from .base import FileFormat
from .hdf5 import Hdf5Format
from .npy import NpyFormat
from .reader import TensorReader
from .safetensors import SafetensorsFormat

FORMATS: tuple[FileFormat, ...] = (Hdf5Format(), NpyFormat(), SafetensorsFormat())


def find_format(path: str) -> FileFormat | None:
    """Return the format that the path's suffix names, if there is one."""
    suffix = suffix_of(path)
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def format_by_name(path: str) -> FileFormat:
    """Return the format of a new file. Under an unknown suffix, it is HDF5."""
    return find_format(path) or FORMATS[0]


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
    path: str, name: str | None, verify: bool = True, context: CommContext | None = None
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
    return file_format.open(path, name, verify, context)
