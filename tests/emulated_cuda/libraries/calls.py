"""What the stand-ins share: queued calls, matrices in device memory, and the names of dtypes."""

import functools

import cupy
import ml_dtypes
import numpy as np
from cupy_backends.cuda.api import runtime

from .. import devices, memory, streams
from ..hooks import atomic

PREFIXES = {"s": np.dtype("f"), "d": np.dtype("d"), "c": np.dtype("F"), "z": np.dtype("D")}
DTYPES = {
    runtime.CUDA_R_16F: np.dtype("e"),
    runtime.CUDA_R_16BF: np.dtype(ml_dtypes.bfloat16),
    runtime.CUDA_R_32F: np.dtype("f"),
    runtime.CUDA_R_64F: np.dtype("d"),
    runtime.CUDA_C_32F: np.dtype("F"),
    runtime.CUDA_C_64F: np.dtype("D"),
}


def queued(function):
    """Make a function of addresses run on the current stream, like a kernel."""

    @functools.wraps(function)
    def call(*arguments):
        _queue(cupy.cuda.get_current_stream().ptr, function, arguments)

    return call


@atomic
def _queue(stream, function, arguments):
    def action():
        with np.errstate(all="ignore"):
            function(*arguments)

    streams.on_current_device(stream).queue(action, reach=frozenset(devices.reachable[devices.current()]))


def typed(module, name, namespace):
    """Return the function that a name such as dgetrf means: `_getrf` of a module, with its dtype first."""
    if name[0] not in PREFIXES or f"_{name[1:]}" not in namespace:
        raise AttributeError(f"The emulation of {module} has no {name}.")
    function = functools.partial(namespace[f"_{name[1:]}"], PREFIXES[name[0]])
    function.__name__ = name
    return function


def matrix(address, rows, columns, leading, dtype):
    """Return a matrix that is stored by columns."""
    if leading < rows:
        raise ValueError(f"The leading dimension {leading} is less than the {rows} rows.")
    return memory.view(address, (rows, columns), dtype, (1, leading))


def vector(address, size, dtype):
    return memory.view(address, (size,), dtype)


def pointers(address, count):
    return vector(address, count, np.uintp).tolist()
