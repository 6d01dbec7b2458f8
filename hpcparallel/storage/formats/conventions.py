"""The attributes by which netCDF and the CF conventions say that values are packed or missing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...dtypes import Array, DType
from ...errors import ArgumentError, also_a

# For each attribute, the value with which it changes nothing.
_NEUTRAL = {
    "scale_factor": 1,
    "add_offset": 0,
    "_FillValue": np.nan,
    "missing_value": np.nan,
    "_Unsigned": "false",
}
ATTRIBUTES = (*_NEUTRAL, "valid_range", "valid_min", "valid_max")


class MissingValues(Exception):
    """Values are missing, and the dtype has no NaN to stand for them."""


def encoding_of(attrs: Mapping[str, Any]) -> list[str]:
    """Return the names of the attributes that make the stored values differ from what they mean."""
    return [name for name, same in _NEUTRAL.items() if name in attrs and not _equals(attrs[name], same)]


def _equals(value: Any, neutral: Any) -> bool:
    values = np.ravel(value)
    if isinstance(neutral, str):
        return bool((np.char.lower(values.astype(str)) == neutral).all())
    return values.dtype.kind in "iuf" and np.array_equal(
        values, np.full(values.shape, neutral), equal_nan=True
    )


def with_nan(dtype: DType) -> DType:
    """Return the smallest dtype that has NaN, and the values of `dtype`."""
    return np.result_type(dtype, np.float32) if dtype.kind in "iu" else dtype


def require_nan(dtype: DType, what: str) -> None:
    if dtype.kind in "biu":
        message = (
            f"Values of {what} are missing, and {dtype} has no NaN.\nLoad it as floats, or with decode=False."
        )
        raise also_a(ArgumentError, MissingValues, message)


def store_decoded(values: Any, out: Array, what: str) -> Array:
    """Copy values into `out`, with NaN for those that are masked."""
    np.copyto(out, np.ma.getdata(values), casting="unsafe")
    if np.ma.is_masked(values):
        require_nan(out.dtype, what)
        np.copyto(out, np.nan, where=np.ma.getmaskarray(values), casting="unsafe")
    return out
