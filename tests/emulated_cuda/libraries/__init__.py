"""Stand-ins for the libraries that are compiled for GPUs. CuPy's own code still checks the arguments."""

import importlib
import sys

_STAND_INS = {
    "cupy.cuda.thrust": "thrust",
    "cupy.cuda.cufft": "cufft",
    "cupy_backends.cuda.libs.cublas": "cublas",
    "cupy_backends.cuda.libs.cusolver": "cusolver",
    "cupyx._cusolver": "batched",
}


def register():
    for name, ours in _STAND_INS.items():
        sys.modules[name] = importlib.import_module(f"{__name__}.{ours}")


def attach():
    """Make each an attribute of its package, which would otherwise look for NVIDIA's library."""
    for name in _STAND_INS:
        package, _, attribute = name.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], attribute, sys.modules[name])
