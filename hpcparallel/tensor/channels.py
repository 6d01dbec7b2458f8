"""Carries a ShardedTensor through a channel, from its producers to its consumers."""

import json
from collections.abc import Mapping
from typing import Any

from .. import dtypes
from ..comm import Channel
from ..comm.exchange.prepared import PreparedMove, add_between_peers
from ..comm.runtime.liveness import translate
from ..comm.runtime.progress import show_ranks
from ..device import blocks
from ..errors import LayoutError, MismatchError
from ..layout import Layout, Shape, plan
from ..layout import layout as layouts
from .sharded import ShardedTensor


class TensorCarrier:
    """The carrier that channels use for a ShardedTensor, which `comm` does not know."""

    def carries(self, value: Any) -> bool:
        return isinstance(value, ShardedTensor)

    def announce(self, channel: Channel, move: PreparedMove, value: ShardedTensor) -> str:
        ranks = translate(value.layout.mesh.ranks, value.group.context.comm, move.context.comm)
        if not set(ranks) <= set(channel.producers) or value.layout.partial:
            raise LayoutError(
                f"A channel carries a tensor that its producers, {show_ranks(channel.producers)}, hold with "
                f"no sum pending, but this one has {value.layout!r}.\nRedistribute it first."
            )
        layout, block = value.layout.on_ranks(ranks), value.local
        add_between_peers(
            move, plan(value.shape, layout, _target_layout(channel, value.shape)).steps[0], block, block
        )
        device = value.device.partition(":")[0]
        return json.dumps([value.shape, dtypes.to_json(block.dtype), layouts.to_json(layout), device])

    def expect(self, channel: Channel, move: PreparedMove, notices: Mapping[int, str]) -> ShardedTensor:
        described = {
            rank: json.loads(notices[rank])[:3] if rank in notices else "closed it"
            for rank in channel.producers
        }
        if len(set(map(str, described.values()))) > 1:
            raise MismatchError(
                f"The producers disagree about a tensor in a channel: {described}.\n"
                "Every producer must put each ShardedTensor, in the same order."
            )
        extents, dtype, source, device = json.loads(notices[channel.producers[0]])
        shape = tuple(extents)
        layout = _target_layout(channel, shape)
        local_shape = layout.local_shape(shape, move.context.rank)
        block = blocks.empty_shard(local_shape, dtypes.from_json(dtype), blocks.resolve(device))
        add_between_peers(move, plan(shape, layouts.from_json(source), layout).steps[0], block, block)
        assert channel.group
        return ShardedTensor(
            block, shape, layout.on_ranks(map(channel.consumers.index, layout.mesh.ranks)), channel.group
        )


def _target_layout(channel: Channel, shape: Shape) -> Layout:
    return channel.layout or layouts.slabs(channel.consumers, len(shape))
