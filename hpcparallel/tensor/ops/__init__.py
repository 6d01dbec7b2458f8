"""The array operations, one module for each topic. Importing a module declares its operations."""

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
