"""ShardedTensor: making one, moving it, and computing on it."""

from .creation import distribute, empty, from_local, fromfunction, full, zeros
from .halos import HaloTensor
from .sharded import ShardedTensor

__all__ = [
    "HaloTensor",
    "ShardedTensor",
    "distribute",
    "empty",
    "from_local",
    "fromfunction",
    "full",
    "zeros",
]
