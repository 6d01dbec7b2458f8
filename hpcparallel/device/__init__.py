"""Memory on CPU, CUDA and Ascend devices. No MPI.

Other packages use blocks.py, which treats the arrays of all devices alike. Users get `DeviceTensor`
(tensor.py, with interop.py and kernel_inputs.py), `Stream` (devices.py) and `Pool` (pools.py).
Each module of `backends` implements `Backend` (interface.py) and `Memory` (memory.py) for one kind of device,
and copies.py moves whole arrays between them. Host memory is copied by host.py and _strided.c, reused by
recycling.py, and mapped by addresses.py. pivoting.py and _pivoting.c partition a block for sorting.
cupy_namespace.py and cupy_linalg.py compute on a GPU as NumPy does.
"""

from .. import probes
from .devices import Stream, pool_of
from .pools import Pool
from .tensor import DeviceTensor

__all__ = ["DeviceTensor", "Pool", "Stream", "pool_of"]

probes.mark(DeviceTensor, Stream)
