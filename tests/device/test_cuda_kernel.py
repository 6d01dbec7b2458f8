"""The kernel's own source: NVIDIA's compiler accepts it, and its arithmetic is NumPy's."""

import numpy as np
import pytest

from hpcparallel.device.backends import cuda_kernel
from hpcparallel.device.memory import coalesce_views
from hpcparallel.layout.planner.transfer import View

CASES = [
    ("u1", np.s_[1:, ::-2, 3:8], 1),
    ("i2", np.s_[::2, 1:, 5], 2),
    ("f4", np.s_[:, 2:4, 1:5], 4),
    ("f4", np.s_[::-1, :, 2:6], 8),
    ("f4", np.s_[1:, ::3, 4:12], 16),
    ("S3", np.s_[2, 3, 4:5], 1),
]


def part(view, whole, on_device):
    """Return where a view of a host array lies in that array's copy on the device."""
    return View(on_device.data.ptr + view.ctypes.data - whole.ctypes.data, view.shape, view.strides)


@pytest.mark.parametrize(("dtype", "cut", "unit"), CASES)
def test_the_kernel_copies_as_numpy_does(cupy, dtype, cut, unit):
    source = np.arange(3 * 5 * 16).astype(dtype).reshape(3, 5, 16)
    target = np.zeros_like(source)
    source_bytes, target_bytes = (cupy.asarray(each.view(np.uint8)) for each in (source, target))
    parts = part(target[::-1][cut], target, target_bytes), part(source[cut], source, source_bytes)
    launch = cuda_kernel.launch_for(*coalesce_views(source.itemsize, *parts))
    assert launch.unit == unit
    kernel = cupy.RawKernel(cuda_kernel.source_code(launch.unit, launch.ndim), cuda_kernel.NAME)
    kernel((2,), (3,), launch.arguments)  # fewer threads than work, so that each must loop
    target[::-1][cut] = source[cut]
    assert np.array_equal(target_bytes.get().view(dtype), target)


@pytest.mark.parametrize("architecture", ["75", "90"])
def test_nvrtc_compiles_every_kernel(cupy, architecture):
    """This is the real NVRTC under emulation too, since it needs no driver."""
    for unit in (1, 2, 4, 8, 16):
        for ndim in (0, 1, 2, 5):
            source = cuda_kernel.source_code(unit, ndim)
            binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, arch=architecture)
            assert binary.startswith(b"\x7fELF")
            assert f".text.{cuda_kernel.NAME}\0".encode() in binary
