"""Moves of PyTorch's tensors that autograd can go back through.

Each call (`moves`, `collectives`) makes a linear operator on the ranks' shards (`operators`), and `autograd`
runs its transpose in the backward pass. `gradients` adds up the gradients of replicated parameters.
"""

from ..errors import import_extra

import_extra("torch", "torch", "hp.torch")

from .collectives import allgather, allreduce, broadcast, reduce_scatter  # noqa: E402
from .gradients import allreduce_gradients  # noqa: E402
from .moves import pad_halo, redistribute  # noqa: E402
from .shards import as_tensor  # noqa: E402

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_gradients",
    "as_tensor",
    "broadcast",
    "pad_halo",
    "redistribute",
    "reduce_scatter",
]
