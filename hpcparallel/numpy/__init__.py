"""NumPy's namespace, in which the functions that create an array give tensors.

Use it as `import hpcparallel.numpy as np`. Every name that is not defined here is NumPy's own, which reaches
a tensor's operations by NumPy's dispatch.
"""

import sys
from typing import Any

import numpy

from .. import probes, random
from . import creation, grids
from . import fft as fft
from .adapting import outside_callbacks, with_first_as_tensor

_TAKING_LISTS = """
all amax amin any argmax argmin argsort average corrcoef cov cumsum diff max mean median min nanmax nanmean
nanmedian nanmin nanstd nansum nanvar percentile prod ptp quantile ravel repeat reshape sort squeeze std sum
take transpose unique var
"""

for _module in (creation, grids):
    for _name in reversed(_module.__all__):  # so that asarray keeps its name, and not its alias's
        probes.mark(getattr(_module, _name), name=_name)
    globals().update(
        {name: outside_callbacks(getattr(_module, name), getattr(numpy, name)) for name in _module.__all__}
    )
globals().update({name: with_first_as_tensor(getattr(numpy, name)) for name in _TAKING_LISTS.split()})

__all__ = list(numpy.__all__)

# These let `import hpcparallel.numpy.linalg` work.
sys.modules |= {f"{__name__}.random": random, f"{__name__}.linalg": numpy.linalg}


def __getattr__(name: str) -> Any:
    return getattr(numpy, name)


def __dir__() -> list[str]:
    return __all__
