"""ShardedTensor: making one, moving it, and computing on it.

`sharded` has the class and its moves. The array operations in `ops` are declared in the `registry`, and are
built from a few `primitives`. `halo` and `map_blocks` run stencils and users' own functions.
"""

from ..comm.messaging.channel import carriers

# Importing these declares their operations.
from . import map_blocks, ops  # noqa: F401
from .channels import TensorCarrier
from .creation import distribute, empty, from_local, fromfunction, full, zeros
from .halo import HaloTensor
from .redistribution import Redistribution
from .sharded import ShardedTensor

carriers.append(TensorCarrier())

__all__ = [
    "HaloTensor",
    "Redistribution",
    "ShardedTensor",
    "distribute",
    "empty",
    "from_local",
    "fromfunction",
    "full",
    "zeros",
]
