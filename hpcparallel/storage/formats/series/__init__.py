"""The folder of an `hp.Series`, read as tensors whose first dimension counts the frames.

`catalog` is the HDF5 file that lists the frames, and `reader` reads a tensor from theirs.
"""

import os

from ....comm import CommContext
from ....errors import UnsupportedError
from ...filesystem.paths import plain_name
from ...messages import unknown_name
from ..base import FileFormat
from ..conventions import ATTRIBUTES
from ..hdf5.reader import Hdf5Reader
from ..reader import TensorReader
from . import catalog
from .reader import SeriesReader


class SeriesFormat(FileFormat):
    name = "series"

    def recognizes(self, path: str) -> bool:
        if os.path.isdir(path):
            return os.path.isfile(os.path.join(path, catalog.NAME))
        # Read as plain HDF5, the catalog would give values that no checksum covers.
        return os.path.basename(path) == catalog.NAME and catalog.is_catalog(path)

    def list_tensors(self, path: str) -> list[str]:
        with catalog.opened(_folder_of(path)) as listed:
            return list(listed.tensors)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        folder, name = _folder_of(path), plain_name(name)
        with catalog.opened(folder) as listed:
            if name in listed.tensors:
                return SeriesReader(folder, name, listed, verify)
            if name in catalog.COLUMNS:
                return Hdf5Reader(os.path.join(folder, catalog.NAME), name, verify, context)
            raise unknown_name(path, f"has no tensor {name!r}", list(listed.tensors))

    def decoded(self, stored: TensorReader, path: str) -> TensorReader:
        if found := [key for key in stored.info().attrs if key in ATTRIBUTES]:
            raise UnsupportedError(
                f"decode=True can't apply {found} to the series {path}, as each frame has its own.\n"
                "Load the files of its frames instead."
            )
        return stored


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)
