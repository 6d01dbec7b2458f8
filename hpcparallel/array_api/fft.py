"""The standard's `fft` extension."""

from typing import Any

import numpy as np

from ..numpy import fft as with_tensors
from .wrapping import from_numpy

_NAMESAKES = from_numpy(np.fft, "fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft fftshift ifftshift")
globals().update(_NAMESAKES)

__all__ = ["fftfreq", "rfftfreq"]
__all__ += _NAMESAKES


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Any:
    return with_tensors.fftfreq(n, d, device).astype(dtype, copy=False)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Any:
    return with_tensors.rfftfreq(n, d, device).astype(dtype, copy=False)
