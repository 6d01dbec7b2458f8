"""The real CuPy, on two GPUs that the CPU emulates. `CUDA=emulated scripts/test` runs the tests on it.

| Module                          | Job                                                     |
|---------------------------------|---------------------------------------------------------|
| hooks                           | Points CuPy's runtime and driver calls at ours          |
| devices, memory, ipc, streams   | The state of the GPUs, and CUDA's rules for it          |
| copies, kernels                 | The work that streams take                              |
| compiler, threads.cpp, include  | Compile kernels for the CPU, and run their threads      |
| libraries                       | NumPy and LAPACK, in place of NVIDIA's libraries        |
"""

import os
import sys

CUPY_VERSION = "14.3.0"


def before_cupy():
    """CuPy's compiled modules look up the functions that they call as they are imported."""
    from . import copies, devices, hooks, ipc, kernels, libraries, memory, streams  # noqa: F401

    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is compiled for GPUs, so CuPy's own kernels do its work
    hooks.install()
    libraries.register()


def after_cupy():
    from . import kernels, libraries

    cupy = sys.modules["cupy"]
    if cupy.__version__ != CUPY_VERSION:
        raise RuntimeError(f"The emulation needs CuPy {CUPY_VERSION}, not {cupy.__version__}.")
    cupy.cuda.compiler._compile_module_with_cache = kernels.module_of
    libraries.attach()
