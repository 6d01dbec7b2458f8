"""The one CUDA kernel: a strided copy of bytes, which serves every dtype, and strides of any sign."""

import math
from typing import NamedTuple

import numpy as np

from ..memory import Strided

NAME = "copy_strided"
THREADS = 256
_MAX_BLOCKS = 1 << 16
_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long", 16: "uint4"}

_SOURCE = """
extern "C" __global__ void {name}(long long target, long long source, long long count{parameters}) {{
    const long long threads = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {{
        long long to = target, from = source, rest = i, at;{steps}
        *({type}*)to = *(const {type}*)from;
    }}
}}
"""
_PARAMETERS = ", long long extent{0}, long long to{0}, long long from{0}"
_STEP = "\n        at = rest % extent{0}; rest /= extent{0}; to += at * to{0}; from += at * from{0};"


class Launch(NamedTuple):
    """The settings of one launch.

    A thread copies `unit` bytes for each point of an `ndim`-dimensional grid.
    """

    unit: int
    ndim: int
    blocks: int
    arguments: tuple[np.int64, ...]


def source_code(unit: int, ndim: int) -> str:
    return _SOURCE.format(
        name=NAME,
        type=_TYPES[unit],
        parameters="".join(_PARAMETERS.format(dim) for dim in range(ndim)),
        steps="".join(_STEP.format(dim) for dim in reversed(range(ndim))),
    )


def launch_for(target: Strided, source: Strided) -> Launch:
    """Return the launch that copies between two parts of one shape, whose offsets are addresses."""
    dims = [dim for dim in zip(target.shape, target.strides, source.strides, strict=True) if dim[0] != 1]
    # A GPU faults on an access that isn't aligned to its own size.
    strides = [stride for dim in dims for stride in dim[1:]]
    unit = math.gcd(max(_TYPES), target.width, target.offset, source.offset, *strides)
    if target.width > unit:
        dims.append((target.width // unit, unit, unit))
    count = target.nbytes // unit
    numbers = (target.offset, source.offset, count, *(number for dim in dims for number in dim))
    return Launch(unit, len(dims), min(-(-count // THREADS), _MAX_BLOCKS), tuple(map(np.int64, numbers)))
