"""Makes a tensor from the shards that a user's function computes on each rank."""

from collections.abc import Callable

from ... import dtypes
from ...comm import broadcast_json, check_collective, propagate_errors
from ...comm.messaging.wire import as_plain_block
from ...device import blocks
from ...device.blocks import Block
from ...errors import MismatchError
from ...layout import Layout, Shape
from ...layout.runs import interval
from ..sharded import ShardedTensor


def compute_shards(
    call: str, frame: ShardedTensor, compute: Callable[[], Block], otherwise: dtypes.DType
) -> ShardedTensor:
    """Return a tensor in the layout of `frame`, with shards from `compute`. Collective.

    A rank with an empty shard skips `compute`. If the whole tensor is empty, its dtype is `otherwise`.
    """
    context = frame.group.context
    with propagate_errors(context, call):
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
