"""Buffers on CPU, CUDA and Ascend, and the few things that the runtime asks of a device. No MPI."""

from .devices import Stream, pool_of
from .pools import Pool
from .tensor import DeviceTensor

__all__ = ["DeviceTensor", "Pool", "Stream", "pool_of"]
