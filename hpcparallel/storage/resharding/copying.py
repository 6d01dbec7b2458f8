"""Copies in batches. A batch is a box of a whole tensor, and the planner says what each file has of it.

One rank reads a batch from the sources and writes it to the targets, so only fragments of pages pass
between ranks. Each source byte is read once, and a batch is one run of bytes in every file that it touches.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...comm import CommContext, allreduce_ints, propagate_errors
from ...device.host import HostMemory
from ...device.memory import Strided, coalesce_views
from ...dtypes import Array
from ...errors import CorruptionError
from ...layout.boxes import shape_of
from ...layout.mesh import line_of
from ...layout.placement import Box, Boxes, Placement
from ...layout.planner.move import Move
from ...layout.shapes import c_strides, flat_index
from ...report import Progress
from ..batching.batches import Batches
from ..batching.tiles import whole_box
from ..filesystem.extents import array_in, is_packed
from .output_writer import OutputWriter
from .source_files import SourceFiles
from .tensor_plan import TensorPlan

_SECONDS_BETWEEN_REPORTS = 0.25
_SHARD_COST = 32 << 10  # The fixed cost of each shard is about that of copying this many bytes.


class _ShardPart(NamedTuple):
    """The `box` of a shard that lies in a batch.

    `holders` are the positions that have the shard. `pairs` match its bytes with those of the batch.
    """

    holders: list[int]
    box: Box
    pairs: list[list[Strided]]
    nbytes: int

    def in_place(self, batch: Array) -> Array | None:
        """Return the part's bytes within the batch, or None if they are not contiguous there."""
        if len(self.pairs) > 1 or (part := self.pairs[0][1]).shape:
            return None
        return batch[part.offset : part.offset + part.width]

    def put(self, data: Array, batch: Array) -> None:
        HostMemory(batch).copy_from(HostMemory(data), self.pairs)

    def take(self, batch: Array, scratch: Array) -> Array:
        if (data := self.in_place(batch)) is not None:
            return data
        HostMemory(scratch).copy_from(HostMemory(batch), [pair[::-1] for pair in self.pairs])
        return scratch[: self.nbytes]


def _pieces(files: Placement, box: Box, itemsize: int) -> Iterator[_ShardPart]:
    batch = Boxes(files.shape, {0: box})
    move, batch_strides = Move(files, batch), c_strides(shape_of(box), itemsize)
    for cell in files.cells_touching(batch.region((0,))):
        holders = [files.holder(cell, copy) for copy in range(files.copies(cell))]
        if not (transfer := move.between(holders[0], 0, 0)).size:
            continue
        # A shard's indices ascend, so its part of the batch is a box within the shard.
        (product,) = transfer.products
        starts = [min(span.source.start for span in spans) for spans in product]
        shape = [sum(span.repeats * span.length for span in spans) for spans in product]
        origin = flat_index(starts, shape) * itemsize
        views = zip(
            transfer.source_views(c_strides(shape, itemsize)),
            transfer.target_views(batch_strides),
            strict=True,
        )
        pairs = [
            coalesce_views(itemsize, own._replace(offset=own.offset - origin), theirs)
            for own, theirs in views
        ]
        local = tuple((start, start + extent) for start, extent in zip(starts, shape, strict=True))
        yield _ShardPart(holders, local, pairs, transfer.size * itemsize)


class Copier:
    """Copies tensors from the sources to the targets. It holds three buffers of `nbytes`."""

    def __init__(self, sources: SourceFiles, targets: OutputWriter, nbytes: int) -> None:
        self._sources, self._targets, self._nbytes = sources, targets, nbytes
        self._batch, self._scratch, self._replica = np.empty((3, nbytes), np.uint8)

    def run(self, tensors: Sequence[TensorPlan], context: CommContext, show: bool) -> None:
        """Copy all tensors. Collective.

        Ranks work on their own, and meet a few times a second to share progress and errors.
        """
        share, total = self._share(tensors, context), sum(tensor.nbytes for tensor in tensors)
        with Progress("Resharding (bytes)", total, show=show and context.rank == 0) as progress:
            while progress.done < total:
                done, deadline = 0, time.monotonic() + _SECONDS_BETWEEN_REPORTS
                with propagate_errors(context, "reshard"):
                    for tensor, box in share:
                        self._read(tensor, box)
                        self._write(tensor, box)
                        done += math.prod(shape_of(box)) * tensor.dtype.itemsize
                        if time.monotonic() > deadline or self._targets.held_bytes > self._nbytes // 2:
                            break
                self._targets.settle()
                progress.advance(int(allreduce_ints(context, np.array([done]))[0]))

    def _share(self, tensors: Sequence[TensorPlan], context: CommContext) -> Iterator[tuple[TensorPlan, Box]]:
        """Yield this rank's consecutive batches. All ranks get about equally many bytes to read and write."""
        costs = list(map(_cost, tensors))
        total, start = sum(costs), 0
        low, high = (total * rank // context.size for rank in (context.rank, context.rank + 1))
        for tensor, cost in zip(tensors, costs, strict=True):
            if tensor.nbytes and low < start + cost and start < high:
                whole, most = whole_box(tensor.shape), self._nbytes // tensor.dtype.itemsize
                batches = Batches(tensor.shape, (1,) * len(whole), whole, whole, most, line_of([0]))
                numbers = batches.numbers(0)
                if is_packed(tensor.dtype):  # Its batches may share bytes, so one rank takes all.
                    numbers = numbers if low <= start else range(0)
                else:
                    first, stop = (max(0, (end - start) * len(numbers) // cost) for end in (low, high))
                    numbers = numbers[first:stop]
                yield from ((tensor, batches.box(number)) for number in numbers)
            start += cost

    def _read(self, tensor: TensorPlan, box: Box) -> None:
        name, first = tensor.source_name, tensor.sources[0]
        shards = self._sources.tensors[name]
        for placement in tensor.sources:
            for piece in _pieces(placement, box, tensor.dtype.itemsize):
                holders = [position for position in piece.holders if shards.find(position) is not None]
                origin = holders.pop(0) if placement is first else None
                if origin is not None:
                    landing = piece.in_place(self._batch)
                    self._sources.read(name, origin, piece.box, self._scratch if landing is None else landing)
                    if landing is None:
                        piece.put(self._scratch, self._batch)
                if holders:
                    self._compare(tensor, piece, holders, origin)

    def _compare(self, tensor: TensorPlan, piece: _ShardPart, holders: list[int], origin: int | None) -> None:
        expected, found = piece.take(self._batch, self._scratch), self._replica[: piece.nbytes]
        for position in holders:
            self._sources.read(tensor.source_name, position, piece.box, found)
            if np.bitwise_xor(found, expected, out=found).any():
                within = np.unravel_index(
                    found.astype(bool).argmax() // tensor.dtype.itemsize, shape_of(piece.box)
                )
                index = tuple(start + int(at) for (start, _), at in zip(piece.box, within, strict=True))
                if origin is None:
                    origin = _counterpart(tensor, position)
                paths = [self._sources.path_of(tensor.source_name, at) for at in (origin, position)]
                raise CorruptionError(
                    f"The replicas of {tensor.name!r} differ: {paths[0]} and {paths[1]} should have the same "
                    f"values, but don't at index {index}.\nCheck that the files are of one checkpoint, and "
                    "the rules and mesh those that it was cut by."
                )

    def _write(self, tensor: TensorPlan, box: Box) -> None:
        for placement in tensor.targets:
            for piece in _pieces(placement, box, tensor.dtype.itemsize):
                data = array_in(piece.take(self._batch, self._scratch), shape_of(piece.box), tensor.dtype)
                for position in piece.holders:
                    self._targets.write(tensor.name, position, piece.box, data)


def _counterpart(tensor: TensorPlan, position: int) -> int:
    """Return the position in the tensor's first stage that matches `position` in its own stage."""
    place = next(at for stage in tensor.sources if (at := stage.mesh.position(position)) is not None)
    return tensor.sources[0].mesh.ranks[place]


def _cost(tensor: TensorPlan) -> int:
    return sum(
        (tensor.nbytes // placement.cell_count + _SHARD_COST) * placement.mesh.size
        for placement in tensor.sources + tensor.targets
    )
