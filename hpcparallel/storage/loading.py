"""Loading: ranks read and check batches of a file in turn, and the planner moves them to their shards."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..comm import Group, allreduce_ints, as_group, prepare, propagate_errors, run_move
from ..device import blocks
from ..errors import LayoutError, UnsupportedError
from ..layout import Layout, Mesh, Shape
from ..layout.layout import slabs
from ..layout.mesh import line_of
from ..layout.placement import Box
from ..layout.planner.costs import check_max_buffer
from ..layout.planner.steps import plan_replication
from ..tensor import ShardedTensor
from .batches import BATCH_BYTES, Batches, whole_box
from .checksums import BLOCK_BYTES
from .formats import open_tensor
from .paths import PathLike, as_path
from .regions import select
from .rounds import Rounds
from .stored import Stored


def load(
    path: PathLike,
    name: str | Layout | None = None,
    layout: Layout | None = None,
    *,
    region: Any = None,
    dtype: DTypeLike | None = None,
    verify: bool = True,
    group: Group | None = None,
    device: str = "cpu",
    max_buffer: int | None = None,
) -> ShardedTensor:
    """Read a tensor from an HDF5, .npy or safetensors file into any layout. Collective.

    A file with one tensor needs no `name`. Without a `layout`, it takes the saved one if that fits the group,
    else blocks of dimension 0. `region`, such as `np.s_[10:20, :, 3]`, reads a part, and `dtype` converts.
    What hpcparallel saved is checked against its checksums, unless `verify` is false.

    Beside its shard a rank holds `max_buffer` bytes, or one checksum block or compressed chunk if larger.
    """
    if isinstance(name, Layout) and layout is None:
        name, layout = None, name
    group = as_group(group)
    context = group.context
    with contextlib.ExitStack() as stack:
        with propagate_errors(context, "load") as agreement:
            path = as_path(path)
            stored = stack.enter_context(open_tensor(path, name, verify, context))  # type: ignore[arg-type]
            selection = select(stored.shape, region)
            stored.selected = selection.indices
            shape, dtype = selection.shape, _conversion(stored, dtype)
            layout = context.check_layout(
                first_that_fits([stored.layout], shape, group) if layout is None else layout
            )
            max_buffer = check_max_buffer(max_buffer, dtype.itemsize)
            shard = blocks.empty_shard(layout.local_shape(shape, context.rank), dtype, blocks.resolve(device))
            if layout.partial:
                blocks.fill(shard, 0)
            agreement.update(path=os.path.normpath(path), name=name)
            agreement.update(shape=stored.shape, stored=stored.dtype, version=stored.identity)
            agreement.update(block=stored.block, region=tuple(selection.indices))
            agreement.update(dtype=dtype, layout=layout, max_buffer=max_buffer)
            # A converted batch, and one on a device, lie beside the batch as it was read.
            most = min(BATCH_BYTES, max_buffer // 4) // max(stored.dtype.itemsize, dtype.itemsize)
            (first, copying), readers = plan_replication(layout, shape), layout.mesh
            if copying:  # or a small tensor would come to its first holders in a piece from every rank
                wanted = max(first.mesh.size, math.prod(shape) * dtype.itemsize // BLOCK_BYTES)
                readers = line_of(readers.ranks[:: max(1, readers.size // wanted)])
            batches = batches_of(stored, selection.window, most, readers)
            rounds = Rounds(batches, selection, first, context.rank)
            scratch = np.empty(rounds.largest() * stored.dtype.itemsize, np.uint8)
        for_exchange = max(max_buffer // 2, dtype.itemsize)
        for move, box, index in rounds.from_file():
            with propagate_errors(context, "load") as agreement:
                batch = np.empty((0,) * max(1, len(stored.shape)), dtype)
                if box is not None and selection.touches(box):
                    batch = stored.read(box, scratch).astype(dtype, copy=False)
                if device != "cpu":
                    batch = blocks.copy_to(batch, blocks.device_of(shard))
                agreement.then(prepare(context, move, batch, blocks.view(shard, index), for_exchange).run)
        if stored.checker:
            stored.checker.finish()
    if copying:
        run_move(context, copying, shard, shard, for_exchange)
    return ShardedTensor(shard, shape, layout, group)


def check_tensor(path: str, name: str, group: Group) -> Iterator[int]:
    """Read a whole tensor, checking any checksums, and yield the bytes that each round read. Collective."""
    context = group.context
    with contextlib.ExitStack() as stack:
        with propagate_errors(context, "verify") as agreement:
            stored = stack.enter_context(open_tensor(path, name, True, context))
            agreement.update(name=name, shape=stored.shape, version=stored.identity)
            most = BATCH_BYTES // stored.dtype.itemsize
            batches = batches_of(stored, whole_box(stored.shape), most, line_of(range(context.size)))
            scratch = np.empty(batches.largest() * stored.dtype.itemsize, np.uint8)
        for turn in batches.turns():
            with propagate_errors(context, "verify"):
                box = turn.box_of(context.rank)
                nbytes = 0 if box is None else stored.read(box, scratch).nbytes
            yield int(allreduce_ints(context, np.array([nbytes]))[0])
        if stored.checker:
            stored.checker.finish()


def batches_of(stored: Stored, window: Box, most: int, readers: Mesh) -> Batches:
    bounds = whole_box(stored.shape) if stored.needs_whole_blocks else window
    return Batches(stored.shape, stored.block, window, bounds, most, readers, stored.order)


def first_that_fits(candidates: list[Layout | None], shape: Shape, group: Group) -> Layout:
    """If none does, blocks of dimension 0."""
    for layout in filter(None, candidates):
        with contextlib.suppress(LayoutError):
            group.context.check_layout(layout).place(shape)
            return layout
    return slabs(range(group.size), len(shape))


def _conversion(stored: Stored, dtype: DTypeLike | None) -> dtypes.DType:
    wanted = stored.dtype if dtype is None else dtypes.movable(dtype)
    # NumPy would try to parse text and raw bytes as numbers, and would drop imaginary parts.
    was_bytes, is_bytes = (issubclass(each.type, np.flexible) for each in (stored.dtype, wanted))
    loses_meaning = (was_bytes and not is_bytes) or (stored.dtype.kind == "c" and wanted.kind not in "cb")
    if loses_meaning or not np.can_cast(stored.dtype, wanted, "unsafe"):
        raise UnsupportedError(f"The stored {stored.dtype} values can't be converted to {wanted}.")
    return wanted
