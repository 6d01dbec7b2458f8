"""ShardedTensor: making one, moving it, and computing on it.

`sharded` has the class and its moves. The array operations in `ops` are declared in the `registry`, and are
built from a few `primitives`. `halo`, `map_blocks` and `apply` run stencils and users' own functions, and
`migration` moves rows where the data says.
"""

from .. import probes
from ..comm.messaging.channel import carriers

# Importing these declares their operations.
from . import apply, map_blocks, ops, owners  # noqa: F401
from .channels import TensorCarrier
from .creation import distribute, empty, from_local, fromfunction, full, ones, zeros
from .halo import HaloTensor
from .migration import migrate
from .ranges import arange, linspace
from .redistribution import Redistribution
from .sharded import ShardedTensor

carriers.append(TensorCarrier())

__all__ = [
    "HaloTensor",
    "Redistribution",
    "ShardedTensor",
    "arange",
    "distribute",
    "empty",
    "from_local",
    "fromfunction",
    "full",
    "linspace",
    "migrate",
    "ones",
    "zeros",
]

probes.mark(*(globals()[name] for name in __all__), Redistribution.__init__)
