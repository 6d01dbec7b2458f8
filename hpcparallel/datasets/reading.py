"""Reads the variables of one or many files into shards.

Opening a file takes time for each of its variables. So all variables go through the files side by side.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .. import dtypes
from ..comm import Group, prepare, propagate_errors
from ..device import blocks
from ..dtypes import Array
from ..layout import Layout
from ..layout.boxes import shape_of, with_interval
from ..layout.mesh import line_of
from ..layout.placement import Box
from ..layout.planner.move import Move
from ..storage.batching.bands import BandBatches
from ..storage.batching.batches import BATCH_BYTES, RoundPlacement
from ..storage.batching.tiles import tile_shape
from ..tensor import ShardedTensor, empty
from ..tensor.primitives.slices import index_along
from .files import MOST_OPEN, DatasetFiles
from .headers import FileHeader, VariableHeader
from .joining import FilePart

# Without chunks, a library reads the gaps between short runs too. So whole rows are read, and shared.
_RUN_BYTES = 256 << 10


class JoinedVariable:
    """A variable of all files together, which is to be cut along its dimension `cut`."""

    def __init__(
        self, name: str, header: VariableHeader, parts: Sequence[FilePart], split: str, dim: str | None
    ) -> None:
        self.name, self.shape, self.dtype = name, header.shape, dtypes.from_json(header.dtype)
        self.cut = header.dims.index(split)
        self.axis = header.dims.index(dim) if dim in header.dims else None
        """The dimension that joins the files. Without one, the first file has all values."""
        self._parts, self._starts = parts, [0, *itertools.accumulate(part.length for part in parts)]
        longest = max(part.length for part in parts)
        stored = tuple(longest if axis == self.axis else extent for axis, extent in enumerate(self.shape))
        self.chunk = tuple(
            map(min, header.chunks or tile_shape(stored, _RUN_BYTES // self.dtype.itemsize), stored)
        )

    def _edges(self, axis: int, starts: Sequence[int]) -> Sequence[int]:
        """Return the borders of the chunks along a dimension, in the files that have these `starts`."""
        borders, step = starts if axis == self.axis else (0, self.shape[axis]), self.chunk[axis]
        each = (
            at for ends in itertools.pairwise(borders) for at in range(*ends, step)
        )  # A file starts anew.
        return range(borders[0], borders[-1] + 1) if step == 1 else [*each, borders[-1]]

    def has_chunks_within(self, cuts: Sequence[int]) -> bool:
        """Return whether each chunk lies in one shard."""
        return set(cuts) <= set(self._edges(self.cut, self._starts))

    def batches(self, numbers: range, cuts: Sequence[int], nbytes: int) -> BandBatches | None:
        """Share out the values that the files with these `numbers` have, if there are any."""
        starts = self._starts[numbers.start : numbers.stop + 1]
        if (numbers.start > 0) if self.axis is None else (starts[0] == starts[-1]):
            return None
        edges = [self._edges(axis, starts) for axis in range(len(self.shape))]
        most = nbytes // self.dtype.itemsize
        if self.axis == self.cut:  # A batch must not span more files than stay open.
            most = min(most, math.prod(self.shape) // len(self._parts) * MOST_OPEN // 4)
        return BandBatches(self.shape, edges, self.chunk, self.cut, cuts, max(1, most))

    def read(self, files: DatasetFiles, box: Box, out: Array) -> None:
        if (axis := self.axis) is None:
            files.read(self._parts[0].path, self._parts[0].version, self.name, box, out)
            return
        start, stop = box[axis]
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            (path, version, length), origin = self._parts[number], self._starts[number]
            low, high = max(start, origin), min(stop, origin + length)
            part = with_interval(box, axis, (low - origin, high - origin))
            files.read(
                path, version, self.name, part, out[index_along(axis, slice(low - start, high - start))]
            )


_Rounds: TypeAlias = Iterator[tuple[JoinedVariable, RoundPlacement]]


def read_shards(
    files: DatasetFiles,
    header: FileHeader,
    parts: Sequence[FilePart],
    split: str,
    dim: str | None,
    group: Group,
    device: str,
    max_buffer: int,
) -> dict[str, ShardedTensor]:
    """Read the sharded variables in even blocks of `split`. `dim` joins the files. Collective."""
    mesh, tensors = line_of(range(group.size)), {}
    variables = [
        JoinedVariable(name, each, parts, split, dim)
        for name, each in header.variables.items()
        if each.is_sharded
    ]
    for each in variables:
        layout = Layout(mesh, *[None] * each.cut, "x")
        tensors[each.name] = empty(each.shape, layout, each.dtype, group=group, device=device)
    if not (variables := [each for each in variables if 0 not in each.shape]):
        return tensors
    shards = Layout(mesh, "x").place((header.sizes[split],))
    cuts = [0, *itertools.accumulate(shards.local_shape(rank)[0] for rank in range(group.size))]
    # Decoding holds a few copies of a batch.
    rounds = _rounds(variables, len(parts), cuts, min(BATCH_BYTES, max_buffer // 8))
    in_place = {each for each in variables if device == "cpu" and each.has_chunks_within(cuts)}
    for is_in_place, some in itertools.groupby(rounds, key=lambda each: each[0] in in_place):
        if is_in_place:
            _read_in_place(files, some, tensors, cuts[group.rank], group)
        else:
            _read_and_move(files, some, tensors, max_buffer, group)
    return tensors


def _read_in_place(
    files: DatasetFiles, rounds: _Rounds, tensors: dict[str, ShardedTensor], first: int, group: Group
) -> None:
    """Read batches that lie in the reader's shard, which starts at `first`. No rank waits between them."""
    with propagate_errors(group.context, "open_dataset"):
        for variable, placement in rounds:
            if (box := placement.box_of(group.rank)) is not None:
                start, stop = box[variable.cut]
                own = with_interval(box, variable.cut, (start - first, stop - first))
                variable.read(files, box, tensors[variable.name].local[tuple(itertools.starmap(slice, own))])


def _read_and_move(
    files: DatasetFiles, rounds: _Rounds, tensors: dict[str, ShardedTensor], max_buffer: int, group: Group
) -> None:
    room = np.empty(0, np.uint8)  # The pages of a new array for each batch would have to be cleared.
    for variable, placement in rounds:
        with propagate_errors(group.context, "open_dataset") as agreement:
            tensor, box = tensors[variable.name], placement.box_of(group.rank)
            shape = (0,) * tensor.ndim if box is None else shape_of(box)
            if (nbytes := math.prod(shape) * tensor.itemsize) > len(room):
                room = np.empty(nbytes, np.uint8)
            batch: Array = np.ndarray(shape, tensor.dtype, room)
            if box is not None:
                variable.read(files, box, batch)
            if tensor.device != "cpu":
                batch = blocks.copy_to(batch, tensor.device)
            move = Move(placement, tensor.layout.place(tensor.shape))
            most = max(max_buffer // 2, tensor.itemsize)
            agreement.then(prepare(group.context, move, batch, tensor.local, most).run)


def _rounds(variables: list[JoinedVariable], count: int, cuts: list[int], nbytes: int) -> _Rounds:
    """Yield the rounds for `count` files, in an order in which a rank seldom returns to a file."""
    # Take as many files at a time as stay open. Ranks that need the same chunks take different files.
    sharing = [
        (len(cuts) - 1) * each.chunk[each.cut] // cuts[-1] for each in variables if each.axis is not None
    ]
    step = MOST_OPEN // 2 * max(1, min(sharing, default=1))
    if variables[0].axis == variables[0].cut:  # Each rank goes through its own files.
        step = count
    for first in range(0, count, step):
        rounds = []
        for variable in variables:
            batches = variable.batches(range(first, min(first + step, count)), cuts, nbytes)
            own = list(batches.rounds()) if batches else []
            rounds += [(number / len(own), variable, placement) for number, placement in enumerate(own)]
        yield from (each[1:] for each in sorted(rounds, key=lambda each: each[0]))
