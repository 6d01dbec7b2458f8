"""The marks that the netCDF library leaves in an HDF5 file."""

import contextlib
import posixpath
from collections.abc import Mapping
from typing import Any

# A dimension takes the dataset of its name, so a variable that is not its coordinate gets this prefix.
_RENAMED = b"_nc4_non_coord_"
_BARE = b"This is a netCDF dimension but not a netCDF variable"
_INTERNAL = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"}


def renamed(name: bytes) -> bytes:
    """Return the dataset that holds the variable `name`, if a dimension has that name too."""
    group, last = posixpath.split(name)
    return posixpath.join(group, _RENAMED + last)


def variable_name(name: bytes) -> bytes:
    group, last = posixpath.split(name)
    return posixpath.join(group, last.removeprefix(_RENAMED))


def is_bare_dimension(dataset: Any) -> bool:
    """Return whether a dataset only stands for a dimension, and has no values of its own."""
    return _is_scale(dataset.attrs) and _text(dataset.attrs.get("NAME")).startswith(_BARE)


def has_dimensions(dataset: Any) -> bool:
    """Return whether a dataset is attached to dimensions or is one, as hpcparallel's never are."""
    return "DIMENSION_LIST" in dataset.attrs or dataset.is_scale


def lacks_records(dataset: Any) -> bool:
    """Return whether another variable is longer along an unlimited dimension. netCDF then pads this one."""
    if "DIMENSION_LIST" not in dataset.attrs or "_Netcdf4Coordinates" not in dataset.attrs:
        return False
    # In a copy that another tool has made, the references may lead nowhere.
    with contextlib.suppress(LookupError, OSError, RuntimeError, TypeError, ValueError):
        for extent, most, scales in zip(dataset.shape, dataset.maxshape, dataset.dims, strict=True):
            for scale in scales.values() if most is None else ():
                others = (
                    dataset.file[other].shape[dim] for other, dim in scale.attrs.get("REFERENCE_LIST", ())
                )
                if max([len(scale), *others]) > extent:
                    return True
    return False


def internal_attributes(attrs: Mapping[str, Any]) -> set[str]:
    """Return the names of attributes that describe one file's dimensions, and would break another file."""
    return _INTERNAL | ({"CLASS", "NAME"} if _is_scale(attrs) else set())


def _is_scale(attrs: Mapping[str, Any]) -> bool:
    return "CLASS" in attrs and _text(attrs["CLASS"]) == b"DIMENSION_SCALE"


def _text(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
