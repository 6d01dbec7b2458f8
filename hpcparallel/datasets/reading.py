"""Reads the variables of one or many files into shards.

Opening a file takes time for each of its variables. So all variables go through the files side by side.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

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

    def batches(self, numbers: range, cuts: Sequence[int], nbytes: int) -> BandBatches | None:
        """Share out the values that the files with these `numbers` have, if there are any."""
        starts = self._starts[numbers.start : numbers.stop + 1]
        if (numbers.start > 0) if self.axis is None else (starts[0] == starts[-1]):
            return None
        edges = []
        for axis, (extent, step) in enumerate(zip(self.shape, self.chunk, strict=True)):
            borders = starts if axis == self.axis else (0, extent)  # Each file starts a new chunk.
            each = (at for ends in itertools.pairwise(borders) for at in range(*ends, step))
            edges.append(range(borders[0], borders[-1] + 1) if step == 1 else [*each, borders[-1]])
        most = nbytes // self.dtype.itemsize
        if self.axis == self.cut:  # A batch must not span more files than stay open.
            most = min(most, math.prod(self.shape) // len(self._parts) * MOST_OPEN // 4)
        return BandBatches(self.shape, edges, self.chunk, self.cut, cuts, max(1, most))

    def read(self, files: DatasetFiles, box: Box) -> Array:
        out = np.empty(shape_of(box), self.dtype)
        if (axis := self.axis) is None:
            out[...] = files.read(self._parts[0].path, self._parts[0].version, self.name, box)
            return out
        start, stop = box[axis]
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            (path, version, length), origin = self._parts[number], self._starts[number]
            low, high = max(start, origin), min(stop, origin + length)
            values = files.read(
                path, version, self.name, with_interval(box, axis, (low - origin, high - origin))
            )
            if values.shape == out.shape:
                return np.ascontiguousarray(values, self.dtype)
            out[(*[slice(None)] * axis, slice(low - start, high - start))] = values
        return out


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
    context, mesh, tensors = group.context, line_of(range(group.size)), {}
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
    for variable, placement in _rounds(variables, len(parts), cuts, min(BATCH_BYTES, max_buffer // 8)):
        with propagate_errors(context, "open_dataset") as agreement:
            tensor, box = tensors[variable.name], placement.box_of(group.rank)
            batch = np.empty((0,) * tensor.ndim, tensor.dtype) if box is None else variable.read(files, box)
            if device != "cpu":
                batch = blocks.copy_to(batch, tensor.device)
            move, room = (
                Move(placement, tensor.layout.place(tensor.shape)),
                max(max_buffer // 2, tensor.itemsize),
            )
            agreement.then(prepare(context, move, batch, tensor.local, room).run)
    return tensors


def _rounds(
    variables: list[JoinedVariable], count: int, cuts: list[int], nbytes: int
) -> Iterator[tuple[JoinedVariable, RoundPlacement]]:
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
