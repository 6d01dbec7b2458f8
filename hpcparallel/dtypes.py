"""Which dtypes can be moved, and how they are written in headers and files."""

import importlib
import re
import reprlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

# This matches what `to_json` writes. NumPy parses more, but is slow on some of it, and crashes on "M8[s/0]".
_PLAIN = re.compile(r"[<>|][biufcmMOSUV]\d*(\[([1-9]\d*)?[A-Za-z]+\])?|(b?float|u?int|b?complex)\w+")


def as_dtype(dtype: Any) -> DType:
    """Convert to a dtype as `np.dtype` does, and also accept names such as "bfloat16"."""
    try:
        try:
            result: DType = np.dtype(dtype)
        except TypeError:
            importlib.import_module("ml_dtypes")  # imported late, as that takes a second on every rank
            result = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise UnsupportedError(f"{dtype!r} is not a dtype. Use a name such as 'float32'.") from error
    return result


def movable(dtype: DTypeLike | None) -> DType:
    """Return `dtype` as a NumPy dtype, provided that its values are plain bytes of a fixed size."""
    result = as_dtype(dtype)
    if result.hasobject or result.itemsize == 0 or result.subdtype:
        raise UnsupportedError(
            f"dtype {result} has no fixed-size values, and hpcparallel never pickles.\n"
            "Convert the data to a numeric, fixed-width string or structured dtype."
        )
    return result


def is_extended(dtype: DType) -> bool:
    """Return whether `dtype` comes from ml_dtypes, as bfloat16 and the float8 kinds do."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def to_json(dtype: DType) -> Any:
    """Describe a dtype in JSON values, byte order and padding included."""
    if dtype.subdtype:
        return [to_json(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        titles = [str(field[2]) if len(field) > 2 else None for field in fields]
        return {
            **({"titles": titles} if any(len(field) > 2 for field in fields) else {}),
            **({"aligned": True} if dtype.isalignedstruct else {}),
            "names": list(dtype.names),
            "formats": [to_json(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
    return dtype.name if is_extended(dtype) else dtype.str


def from_json(description: Any) -> DType:
    """Return the dtype that `to_json` described."""
    return movable(_specification(description))


def canonical(dtype: DType) -> DType:
    """Return an equal dtype in a standard form, so that equal structured dtypes print the same."""
    if dtype.subdtype:
        return np.dtype((canonical(dtype.subdtype[0]), dtype.subdtype[1]))
    if dtype.names is None:
        return dtype
    formats = [canonical(dtype[name]) for name in dtype.names]
    result: DType = np.dtype(to_json(dtype) | {"formats": formats, "aligned": False})
    return result


def _specification(description: Any) -> Any:
    if isinstance(description, list):
        return (_specification(description[0]), tuple(description[1]))
    if isinstance(description, dict) and all(
        isinstance(t, str | None) for t in description.get("titles", ())
    ):
        # Each field is made on its own, or it would take on the alignment of the whole.
        return {**description, "formats": [as_dtype(_specification(each)) for each in description["formats"]]}
    if not isinstance(description, str) or not _PLAIN.fullmatch(description):
        raise UnsupportedError(f"{reprlib.repr(description)} does not describe a dtype.")
    return description


def accumulation_dtype(dtype: DType) -> DType:
    """Return the dtype to accumulate in: float32 for the floats that are narrower."""
    return np.dtype(np.float32) if is_extended(dtype) or dtype.char == "e" else dtype
