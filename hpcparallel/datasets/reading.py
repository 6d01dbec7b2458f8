"""Reads a variable of one or many files into shards."""

import bisect
import itertools
from collections.abc import Sequence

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
from ..storage.batching.batches import BATCH_BYTES
from ..storage.filesystem.extents import array_in
from ..storage.messages import changed
from ..tensor import ShardedTensor, empty
from .files import DatasetFiles
from .headers import VariableHeader
from .joining import FilePart, values_differ


class JoinedVariable:
    """A variable of all files together, of which one process reads boxes."""

    def __init__(
        self,
        name: str,
        header: VariableHeader,
        files: DatasetFiles,
        parts: Sequence[FilePart],
        dim: str | None,
    ) -> None:
        self.name, self.dims, self.shape, self.dtype = (
            name,
            header.dims,
            header.shape,
            dtypes.from_json(header.dtype),
        )
        self._files, self._parts, self._dim = files, parts, dim
        self._axis = self.dims.index(dim) if dim in self.dims else None
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]
        self.chunk = tuple(map(min, header.chunks or (1,) * len(self.shape), self.shape))

    def chunk_edges(self) -> list[Sequence[int]]:
        """Return the borders of the chunks along each dimension. Each file starts a new chunk."""
        edges: list[Sequence[int]] = []
        for axis, (extent, step) in enumerate(zip(self.shape, self.chunk, strict=True)):
            spans = itertools.pairwise(self._starts if axis == self._axis else (0, extent))
            edges.append(
                range(extent + 1)
                if step == 1
                else [*(at for ends in spans for at in range(*ends, step)), extent]
            )
        return edges

    def read(self, box: Box, out: Array) -> None:
        if (axis := self._axis) is None:
            out[...] = self._values(self._parts[0], box)
            for part in self._parts[1:]:
                if not np.array_equal(self._values(part, box), out, equal_nan=out.dtype.kind in "fcmM"):
                    raise values_differ(self._parts[0].path, part.path, self.name, self._dim)
            return
        start, stop = box[axis]
        for number in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            origin = self._starts[number]
            low, high = max(start, origin), min(stop, self._starts[number + 1])
            values = self._values(
                self._parts[number], with_interval(box, axis, (low - origin, high - origin))
            )
            out[(*[slice(None)] * axis, slice(low - start, high - start))] = values

    def _values(self, part: FilePart, box: Box) -> Array:
        with self._files.open(part.path, f"variable {self.name!r} of {part.path}") as dataset:
            if self._files.version(part.path) != part.version:
                raise changed(part.path)
            variable = dataset.variables[self.name]
            # A file lacks the first dimension if it is a new one.
            values: Array = variable[
                tuple(itertools.starmap(slice, box[len(box) - variable.ndim :]))
            ].to_numpy()
        return values


def read_shards(
    variable: JoinedVariable, split: str, group: Group, device: str, max_buffer: int
) -> ShardedTensor:
    """Read a variable in even blocks of the dimension `split`. Collective."""
    context, dim, dtype = group.context, variable.dims.index(split), variable.dtype
    layout = Layout(line_of(range(group.size)), *[None] * dim, "x")
    tensor = empty(variable.shape, layout, dtype, group=group, device=device)
    if not tensor.size:
        return tensor
    with propagate_errors(context, "open_dataset"):
        shards = layout.place(variable.shape)
        cuts = [0, *itertools.accumulate(shards.local_shape(rank)[dim] for rank in range(group.size))]
        # Decoding holds a few copies of a batch.
        most = max(1, min(BATCH_BYTES, max_buffer // 8) // dtype.itemsize)
        bands = BandBatches(variable.chunk_edges(), variable.chunk, dim, cuts, most)
        scratch = np.empty(bands.largest() * dtype.itemsize, np.uint8)
    for placement in bands.rounds():
        with propagate_errors(context, "open_dataset") as agreement:
            batch = np.empty((0,) * tensor.ndim, dtype)
            if (box := placement.box_of(group.rank)) is not None:
                variable.read(box, batch := array_in(scratch, shape_of(box), dtype))
            if device != "cpu":
                batch = blocks.copy_to(batch, tensor.device)
            move, room = Move(placement, shards), max(max_buffer // 2, dtype.itemsize)
            agreement.then(prepare(context, move, batch, tensor.local, room).run)
    return tensor
