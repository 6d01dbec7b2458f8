"""NumPy's inner loops, for kernels to call.

They are vectorised where the C library's functions are not, and give exactly NumPy's values.
"""

import ctypes
import functools
from typing import NamedTuple

import numpy as np

from ...dtypes import DType

# NumPy gives the capsule a new name whenever the layout of its contents changes.
_CAPSULE = b"numpy_1.24_ufunc_call_info"


class _CallInfo(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_ssize_t),
        ("context", ctypes.c_ssize_t),
        ("auxdata", ctypes.c_ssize_t),
        ("needs_python", ctypes.c_bool),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_CallInfo), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class StridedLoop(NamedTuple):
    """The addresses for a call of `function(context, data, count, strides, auxdata)`."""

    function: int
    context: int
    auxdata: int
    owner: object


@functools.cache  # There are only so many ufuncs and dtypes.
def loop_of(ufunc: np.ufunc, inputs: tuple[DType, ...]) -> StridedLoop | None:
    """Return the loop for these dtypes, or None if this version of NumPy offers none that we can call."""
    try:
        dtypes, capsule = ufunc._resolve_dtypes_and_context((*inputs, None))  # type: ignore[attr-defined]
        ufunc._get_strided_loop(capsule)  # type: ignore[attr-defined]
        info = _open_capsule(capsule, _CAPSULE).contents
    except (AttributeError, TypeError, ValueError):
        return None
    if info.needs_python or dtypes[:-1] != inputs:
        return None
    return StridedLoop(info.function, info.context, info.auxdata, capsule)
