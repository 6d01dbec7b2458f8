"""Runs a user's function on each rank's own data, and makes a tensor from the shards that it computes."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ... import dtypes
from ...comm import CommContext, broadcast_json, check_collective, propagate_errors
from ...comm.messaging.wire import as_plain_block
from ...device import blocks
from ...device.blocks import Block
from ...errors import Error, MismatchError, UnsupportedError
from ...layout import Layout, Shape
from ...layout.runs import interval
from ..sharded import ShardedTensor

is_in_callback = ContextVar("is_in_callback", default=False)
"""Whether the ranks are at work on their own data, so that a new array must be this rank's alone."""


@contextlib.contextmanager
def in_callback() -> Iterator[None]:
    token = is_in_callback.set(True)
    try:
        yield
    finally:
        is_in_callback.reset(token)


@contextlib.contextmanager
def without_collectives(context: CommContext, call: str) -> Iterator[None]:
    """Refuse collective calls, which would take different ranks' data for one operand."""

    def refusal() -> Error:
        return UnsupportedError(
            f"The function of {call} runs on each rank's own data, so it can't make a collective call.\n"
            "Gather the tensors that it needs beforehand, as in weights = weights.gather()."
        )

    context.refusal = refusal
    try:
        with in_callback():
            yield
    finally:
        if context.refusal is refusal:
            context.refusal = None


def compute_shards(
    call: str, frame: ShardedTensor, compute: Callable[[], Block], otherwise: dtypes.DType
) -> ShardedTensor:
    """Return a tensor in the layout of `frame`, with shards from `compute`. Collective.

    A rank with an empty shard skips `compute`. If the whole tensor is empty, its dtype is `otherwise`.
    """
    context = frame.group.context
    with propagate_errors(context, call), in_callback():
        block = as_plain_block(compute()) if frame.local.size else None
        if block is not None:
            blocks.memory_of(block).synchronize()
    dtype = otherwise
    if frame.size:
        teller = holder_of_first_element(frame.layout, frame.shape)
        dtype = dtypes.from_json(
            broadcast_json(context, block is not None and dtypes.to_json(block.dtype), teller)
        )
    with check_collective(context, call):
        if block is None:
            block = blocks.empty(frame.local.shape, dtype, frame.device)
        elif block.dtype != dtype:
            raise MismatchError(
                f"The function returned {block.dtype} on rank {context.rank}, but {dtype} on rank {teller}.\n"
                "Return one dtype on all ranks."
            )
    return ShardedTensor(block, frame.shape, frame.layout, frame.group)


def holder_of_first_element(layout: Layout, shape: Shape) -> int:
    placement = layout.place(shape)
    cells = placement.cells_touching((interval(0, 1),) * len(shape))
    return placement.holder(next(cell for cell in cells if all(placement.region(cell))), 0)
