"""ShardedTensor: making one, moving it, and computing on it."""

from ..comm.messaging.channel import carriers
from .channels import TensorCarrier
from .creation import distribute, empty, from_local, fromfunction, full, zeros
from .halos import HaloTensor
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
