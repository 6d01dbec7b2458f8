"""`numpy.fft`, with sample frequencies as tensors."""

from typing import Any

import numpy

from .. import probes
from ..comm import Group
from ..layout.shapes import whole_number
from ..tensor.primitives.operands import whole_value
from .adapting import outside_callbacks
from .creation import arange

__all__ = numpy.fft.__all__


def _fftfreq(n: int, d: Any = 1.0, device: str | None = None, *, group: Group | None = None) -> Any:
    """Return the frequencies of `fft`'s result. Collective."""
    waves = arange(whole_number(n, "n"), group=group, device=device)
    return numpy.where(waves < (n + 1) // 2, waves, waves - n) * (1.0 / (n * whole_value(d)))


def _rfftfreq(n: int, d: Any = 1.0, device: str | None = None, *, group: Group | None = None) -> Any:
    """Return the frequencies of `rfft`'s result. Collective."""
    return arange(whole_number(n, "n") // 2 + 1, group=group, device=device) * (1.0 / (n * whole_value(d)))


probes.mark(_fftfreq, _rfftfreq)
fftfreq = outside_callbacks(_fftfreq, numpy.fft.fftfreq)
rfftfreq = outside_callbacks(_rfftfreq, numpy.fft.rfftfreq)


def __getattr__(name: str) -> Any:
    return getattr(numpy.fft, name)
