"""The array operations, grouped as in the array API standard. Importing a module declares its operations."""

from . import (  # noqa: F401
    creation,
    elementwise,
    fft,
    histograms,
    indexing,
    inspection,
    linalg,
    logic,
    manipulation,
    searching,
    statistics,
    ufuncs,
)
