"""Fourier, cosine and sine transforms, with the conventions of `scipy.fft`.

`functions` has the public calls, and `dispatch` their namesakes in `np.fft`. `transform` checks a call and
picks its method: `pencils` transforms several dimensions in turn, `four_step` and `cosine` a vector that is
cut, and `local` one block.
"""

from .... import probes
from . import dispatch  # noqa: F401
from .functions import (
    dctn,
    dstn,
    fft,
    fft2,
    fftn,
    fftshift,
    hfft,
    idctn,
    idstn,
    ifft,
    ifft2,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "dctn",
    "dstn",
    "fft",
    "fft2",
    "fftn",
    "fftshift",
    "hfft",
    "idctn",
    "idstn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]

probes.mark(*(globals()[name] for name in __all__))
