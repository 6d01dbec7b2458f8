"""NumPy's namespace, in which the functions that create an array give tensors.

Use it as `import hpcparallel.numpy as np`. Every name that is not defined here is NumPy's own, which reaches
a tensor's operations by NumPy's dispatch.
"""

import sys
from typing import Any

import numpy

from .. import random
from . import creation, grids
from . import fft as fft
from .creation import *  # noqa: F403
from .grids import *  # noqa: F403

__all__ = sorted({*numpy.__all__, *creation.__all__, *grids.__all__, "fft", "random"})

# These let `import hpcparallel.numpy.linalg` work.
sys.modules |= {f"{__name__}.random": random, f"{__name__}.linalg": numpy.linalg}


def __getattr__(name: str) -> Any:
    return getattr(numpy, name)


def __dir__() -> list[str]:
    return __all__
