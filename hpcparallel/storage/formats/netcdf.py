"""What the netCDF4 library reads for us: netCDF-3 files, and the decoded values of any netCDF file."""

import contextlib
import itertools
import math
import mmap
import os
from typing import Any

import numpy as np

from ...comm import CommContext
from ...dtypes import Array
from ...errors import CorruptionError, import_extra
from ...layout.boxes import shape_of
from ...layout.placement import Box
from ..filesystem.extents import array_in
from ..filesystem.paths import translate_library_errors
from ..messages import unknown_name
from .base import FileFormat
from .conventions import encoding_of, store_decoded, with_nan
from .foreign import first_bytes
from .reader import TensorInfo, TensorReader

_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_READ_AHEAD = 1 << 16


def is_netcdf3(path: str) -> bool:
    return os.path.isfile(path) and first_bytes(path).startswith(_SIGNATURES)


def import_netcdf4(purpose: str) -> Any:
    return import_extra("netCDF4", "xarray", purpose)


def open_netcdf(path: str) -> Any:
    # The library would take a relative path such as "http://x" for a server's address.
    return import_netcdf4(f"Reading {path} as netCDF").Dataset(os.path.abspath(path))


def require_whole(path: str) -> None:
    """Raise if a netCDF-3 file is cut short. The library would give zeros for what is missing.

    It does check the bounds of a file in memory, so this reads each variable's last value from a mapping.
    """
    netcdf4 = import_netcdf4(f"Reading {path} as netCDF")

    def last_values(memory: Any) -> list[bytes] | None:
        with contextlib.suppress(OSError, RuntimeError), netcdf4.Dataset("check", memory=memory) as file:
            file.set_auto_maskandscale(False)
            file.set_auto_chartostring(False)
            return [np.asarray(v[(-1,) * v.ndim]).tobytes() for v in file.variables.values() if v.size]
        return None

    with translate_library_errors(path, path), open(path, "rb") as file:
        with open_netcdf(path) as opened:
            if not opened.variables:  # The library reads zeros for the rest of a header too.
                raise CorruptionError(f"{path} has no variables. It may be truncated.")
        if last_values(mapped := mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)) is not None:
            return
        # The library reads ahead of the header, and so past the end of a file that has little else.
        # The file is whole if what follows it makes no difference.
        if len(mapped) < 256 * _READ_AHEAD:
            zeros, ones = (last_values(mapped[:] + byte * _READ_AHEAD) for byte in (b"\0", b"\xff"))
            if zeros is not None and zeros == ones:
                return
    raise CorruptionError(f"{path} is truncated: its header describes more than its {len(mapped):,} bytes.")


class Netcdf3Format(FileFormat):
    name = "netCDF-3"

    def recognizes(self, path: str) -> bool:
        return is_netcdf3(path)

    def list_tensors(self, path: str) -> list[str]:
        require_whole(path)
        with translate_library_errors(path, path), open_netcdf(path) as file:
            return list(file.variables)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        require_whole(path)
        return NetcdfReader(path, name.lstrip("/"))

    def decoded(self, stored: TensorReader, path: str) -> TensorReader:
        return NetcdfReader(path, stored.info().name, stored) if stored.dtype.kind in "iuf" else stored


class NetcdfReader(TensorReader):
    """A variable as netCDF4 reads it. Given a reader of the `stored` values, this one decodes them."""

    def __init__(self, path: str, name: str, stored: TensorReader | None = None) -> None:
        self._path, self._name, self._stored = path, name, stored
        self._what = f"variable {name!r} of {path}"
        with self._reading(), contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(open_netcdf(path))
            try:
                self._variable = variable = self._file[name]
            except LookupError:
                raise unknown_name(path, f"has no variable {name!r}", list(self._file.variables)) from None
            variable.set_auto_maskandscale(stored is not None)
            variable.set_auto_chartostring(False)
            self.shape, self.dtype, self.block = variable.shape, variable.dtype, (1,) * variable.ndim
            if stored:
                self._learn_decoding(stored)
            on_failure.pop_all()

    def _learn_decoding(self, stored: TensorReader) -> None:
        variable, attrs = self._variable, _attributes(self._variable)
        # A masked scalar has lost its dtype, and an empty slice costs no chunk.
        variable.set_auto_mask(False)
        self.dtype = np.asarray(variable[(slice(0, 0),) * variable.ndim]).dtype.newbyteorder("=")
        variable.set_auto_mask(True)
        if attrs.keys() & {"_FillValue", "missing_value"} or self.shape != stored.shape:
            self.dtype = with_nan(self.dtype)
        self.block, self.layout, self.identity = stored.block, stored.layout, stored.identity
        self.needs_whole_blocks = self.verifies = stored.verifies

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return translate_library_errors(self._path, self._what)

    def read(self, box: Box, scratch: Array) -> Array:
        if stored := self._stored:
            stored.selected = self.selected
            stored.require_sources(box)
            if self.verifies:  # Only the stored bytes can be compared with their checksums.
                stored.read(box, np.empty(math.prod(shape_of(box)) * stored.dtype.itemsize, np.uint8))
        with self._reading():
            values = self._variable[tuple(itertools.starmap(slice, box))]
        return store_decoded(values, array_in(scratch, shape_of(box), self.dtype), self._what)

    def finish_checks(self) -> None:
        if self._stored:
            self._stored.finish_checks()

    def encoding(self) -> list[str]:
        return encoding_of(_attributes(self._variable))

    def info(self) -> TensorInfo:
        with self._reading():
            attrs, file_attrs = _attributes(self._variable), _attributes(self._file)
        return TensorInfo(self._name, self.shape, self.dtype, attrs=attrs, file_attrs=file_attrs)

    def close(self) -> None:
        self._file.close()
        if self._stored:
            self._stored.close()


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.getncattr(name) for name in holder.ncattrs()}
