"""Zarr stores in a folder, through zarr-python. Versions 2 and 3 are read, and 3 is written.

`stores` and `local` open the folder, and `notes` is what hpcparallel adds to it.
"""

import os

from ....comm import CommContext
from ...filesystem.folders import is_being_replaced
from ..base import FileFormat
from ..reader import TensorReader
from .reader import ZarrReader, list_arrays
from .stores import import_zarr, is_named_zarr, is_store
from .writer import ZarrWriter

__all__ = ["ZarrFormat", "import_zarr", "is_named_zarr"]


class ZarrFormat(FileFormat):
    # It has no suffixes, since a file that is named *.zarr is HDF5, and `reshard` writes no Zarr.
    name = "Zarr"
    writer = ZarrWriter

    def recognizes(self, path: str) -> bool:
        # Another rank may finish the replacement meanwhile, so look for the folder after that.
        return (is_named_zarr(path) and (is_being_replaced(path) or os.path.isdir(path))) or is_store(path)

    def list_tensors(self, path: str) -> list[str]:
        return list_arrays(path)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        return ZarrReader(path, name, verify)

    def decoded(self, stored: TensorReader, path: str) -> TensorReader:
        assert isinstance(stored, ZarrReader)
        stored.start_decoding()
        return stored
