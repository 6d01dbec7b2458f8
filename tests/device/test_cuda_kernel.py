"""The kernel's own source, compiled for the host, so that its arithmetic is tested without a GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from hpcparallel.device.backends import cuda_kernel
from hpcparallel.device.memory import coalesce_views
from hpcparallel.layout.planner.transfer import View

PRELUDE = """
#define __global__
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
Index gridDim, blockDim, blockIdx, threadIdx;
"""
CASES = [
    ("u1", np.s_[1:, ::-2, 3:8], 1),
    ("i2", np.s_[::2, 1:, 5], 2),
    ("f4", np.s_[:, 2:4, 1:5], 4),
    ("f4", np.s_[::-1, :, 2:6], 8),
    ("f4", np.s_[1:, ::3, 4:12], 16),
    ("S3", np.s_[2, 3, 4:5], 1),
]


def part(view):
    return View(view.ctypes.data, view.shape, view.strides)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.parametrize(("dtype", "cut", "unit"), CASES)
def test_the_kernel_copies_as_numpy_does(tmp_path, dtype, cut, unit):
    source = np.arange(3 * 5 * 16).astype(dtype).reshape(3, 5, 16)
    target, expected = np.zeros((2, 3, 5, 16), dtype)
    expected[::-1][cut] = source[cut]
    launch = cuda_kernel.launch_for(
        *coalesce_views(source.itemsize, part(target[::-1][cut]), part(source[cut]))
    )
    assert launch.unit == unit
    code = PRELUDE + cuda_kernel.source_code(launch.unit, launch.ndim)
    command = ["c++", "-x", "c++", "-shared", "-fPIC", "-nostdlib", "-", "-o", tmp_path / "kernel.so"]
    subprocess.run(command, input=code, text=True, check=True, timeout=60)
    library = ctypes.CDLL(tmp_path / "kernel.so")
    for block, thread in np.ndindex(2, 3):  # fewer threads than work, so that each must loop
        for name, value in {"gridDim": 2, "blockDim": 3, "blockIdx": block, "threadIdx": thread}.items():
            ctypes.c_uint.in_dll(library, name).value = value
        library[cuda_kernel.NAME](*map(ctypes.c_longlong, launch.arguments))
    assert np.array_equal(target, expected)
