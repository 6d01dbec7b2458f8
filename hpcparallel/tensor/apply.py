"""`ShardedTensor.apply`, which runs a user's function along whole dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..comm import guard_collective
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..device.blocks import Block
from .primitives.lanes import apply_whole
from .primitives.operands import Axis, as_dimensions, scalar_if_0d
from .registry import operation
from .sharded import ShardedTensor


@operation(method="apply")
def apply(t: ShardedTensor, fn: Callable[[Block], Any], axes: Axis) -> Any:
    """Make some dimensions whole, and apply a function to each shard.

    The cuts of those dimensions move to the others, and the result keeps that layout. A rank holds its new
    shard beside the old one. If `axes` names every dimension, that is the whole tensor. If `fn` raises on one
    rank, all ranks raise.

    Parameters
    ----------
    fn : callable
        It gets a read-only block, and returns an array or a tuple of arrays. It may resize the `axes`, drop
        them all or, if they are adjacent, replace them with any number of dimensions. It must treat each
        index of the other dimensions on its own, and is not called for a shard that has none.
    axes : int or tuple of int
        The dimensions that `fn` needs whole.

    Returns
    -------
    ShardedTensor or tuple of ShardedTensor
        A result with no dimension is a NumPy scalar on every rank.

    Examples
    --------
    >>> t = hp.distribute(np.array([[1, 5], [4, 2], [9, 9]]), hp.Layout(world.mesh("x"), "x"))
    >>> t.apply(lambda block: np.diff(block, axis=0), axes=0).gather()
    array([[ 3, -3],
           [ 5,  7]])
    """

    def owned(returned: Any) -> Block:
        # The function may keep or reuse the array that it returns.
        return blocks.copy_to(as_plain_block(returned), t.device)

    def compute(block: Block) -> Any:
        block = block.view()
        if isinstance(block, np.ndarray):  # CuPy has no read-only arrays
            block.flags.writeable = False
        returned = fn(block)
        return tuple(map(owned, returned)) if isinstance(returned, tuple) else owned(returned)

    with guard_collective(t.group.context, "apply"):
        result = apply_whole("apply", compute, tuple(sorted(as_dimensions(axes, t.ndim))), t)
    return tuple(map(scalar_if_0d, result)) if isinstance(result, tuple) else scalar_if_0d(result)
