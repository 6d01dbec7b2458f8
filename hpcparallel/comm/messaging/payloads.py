"""The tensors of a large value, as a prepared move between two ranks."""

import itertools
from collections.abc import Sequence

from ...device import blocks
from ...device.blocks import Block
from ..exchange import messages
from ..exchange.prepared import PreparedMove
from ..runtime.context import CommContext
from ..runtime.progress import Steps
from ..runtime.tags import Lease


class Payload(PreparedMove):
    """A move with one stage for each tensor.

    Without a lease, all ranks must make their payloads in the same order, and wait for them.
    """

    def __init__(
        self, context: CommContext, lease: Lease | None, peer: int, tensors: Sequence[Block], sends: bool
    ) -> None:
        super().__init__(context, "a message to be received" if sends else "the data of a message", lease)
        self.is_synchronous, self.is_collective = True, False
        self._in_place: list[bool] = []
        for tensor in tensors:
            memory, device = blocks.memory_of(tensor), blocks.device_of(tensor)
            in_place = device == "cpu" and blocks.is_contiguous(tensor)
            key = peer, tensor.shape, memory.strides, tensor.dtype.itemsize, in_place, sends
            if (transport := context.prepared.get(key)) is None:
                transport = messages.whole_block(*key)
                context.prepared.add(key, transport, transport.weight)
            self.add(transport, memory, memory, device)
            self._in_place.append(in_place)

    def steps(self) -> Steps:
        """Yield the steps.

        Tensors that need no staging are all posted together, so that they don't depend on a later call of
        this rank.
        """
        started: list[Steps] = []
        for (transport, source, target), in_place in zip(self.stages, self._in_place, strict=True):
            steps = transport.steps(self, source, target)
            if not in_place:
                yield from steps
            else:
                started.append(itertools.chain(list(itertools.islice(steps, 1)), steps))
        for steps in started:
            yield from steps
