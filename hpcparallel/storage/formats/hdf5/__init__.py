"""HDF5 files, netCDF-4 included.

`reader` reads any writer's file, and `sources` checks the other files of a virtual dataset. `writer` has all
ranks write the data, while rank 0 writes the `metadata`. `compression` and `chunks` serve filtered
datasets. `schema` is what hpcparallel adds to the file, and `netcdf4` is what netCDF adds.
"""

import posixpath

from ....comm import CommContext
from ..base import FileFormat
from ..netcdf import NetcdfReader
from ..reader import TensorReader
from .reader import Hdf5Reader, list_datasets
from .writer import Hdf5Writer


class Hdf5Format(FileFormat):
    name = "HDF5"
    suffixes = (".h5", ".hdf5", ".hdf", ".he5", ".nc")
    writer = Hdf5Writer

    def list_tensors(self, path: str) -> list[str]:
        return list_datasets(path)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        return Hdf5Reader(path, name, verify, context)

    def decoded(self, stored: TensorReader, path: str) -> TensorReader:
        assert isinstance(stored, Hdf5Reader)
        return NetcdfReader(path, stored.netcdf_name, stored) if stored.may_be_encoded() else stored

    def keeps_name(self, name: str) -> bool:
        # To HDF5 a name is a path, so it drops "." and repeated slashes.
        return bool(name) and posixpath.normpath("/" + name)[1:] == name
