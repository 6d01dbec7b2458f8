"""`load` and `info`. Ranks read and check batches of a file, and the planner moves them to the shards."""

import contextlib
import functools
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
from ..tensor.lost_writes import warn_user
from .batching.batches import BATCH_BYTES, Batches
from .batching.regions import select
from .batching.rounds import Rounds
from .batching.tiles import whole_box
from .checksums import BLOCK_BYTES
from .filesystem.extents import bytes_of
from .filesystem.paths import PathLike, as_path
from .formats import open_tensor
from .formats.conventions import MissingValues, require_nan, with_nan
from .formats.reader import TensorInfo, TensorReader


def load(
    path: PathLike,
    name: str | Layout | None = None,
    layout: Layout | None = None,
    *,
    region: Any = None,
    dtype: DTypeLike | None = None,
    decode: bool | None = None,
    verify: bool = True,
    group: Group | None = None,
    device: str = "cpu",
    max_buffer: int | None = None,
) -> ShardedTensor:
    """Read a tensor from a file into any layout.

    Collective.

    Parameters
    ----------
    path : str or os.PathLike
        An HDF5, netCDF, .npy or safetensors file, a Zarr store, the folder of a `Series`, or a checkpoint of
        PyTorch's or Hugging Face's.
    name : str, optional
        The tensor. A file with only one needs no name.
    layout : Layout, optional
        The default is the saved layout if it fits the group, and else blocks of dimension 0.
    region : index, optional
        The part to read, as slices and integers: for example, `np.s_[10:20, :, 3]`.
    dtype : dtype, optional
        The dtype to convert the values to.
    decode : bool, optional
        Whether to apply `scale_factor`, `add_offset` and `_Unsigned` as netCDF4 does, and give NaN for fill
        values. Left out, it gives the stored values, with a warning if another writer has packed or filled
        them.
    verify : bool
        Whether to check the data against its checksums, if hpcparallel saved it.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.
    device : str
        Where to put the shards.
    max_buffer : int, optional
        How many bytes a rank may hold beside its shard. The default is 32 MiB. A rank always holds at
        least one checksum block or compressed chunk.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> hp.save("u.npy", np.arange(12).reshape(3, 4))
    >>> columns = hp.Layout(world.mesh("x"), None, "x")
    >>> hp.load("u.npy", layout=columns, region=np.s_[1:]).local.shape
    (2, 2)
    """
    if isinstance(name, Layout) and layout is None:
        name, layout = None, name
    read = functools.partial(
        _load, path, name, layout, region, decode, verify, as_group(group), device, max_buffer
    )
    with contextlib.suppress(MissingValues):
        return read(dtype, False)
    # Integers may be missing with no attribute that says so, and only reading them shows that.
    return read(dtype, True)


def _load(
    path: PathLike,
    name: Any,
    layout: Layout | None,
    region: Any,
    decode: bool | None,
    verify: bool,
    group: Group,
    device: str,
    max_buffer: int | None,
    dtype: DTypeLike | None,
    needs_nan: bool,
) -> ShardedTensor:
    context = group.context
    with contextlib.ExitStack() as stack:
        with propagate_errors(context, "load") as agreement:
            path = as_path(path)
            if not isinstance(decode, bool | np.bool_ | None):
                raise UnsupportedError(f"decode= is True or False, not {decode!r}.")
            reader = stack.enter_context(open_tensor(path, name, verify, context, bool(decode)))
            if decode is None and (ways := reader.encoding()):
                warn_user(
                    f"{reader.info().name!r} of {path} has {' and '.join(ways)}, and load gives the "
                    "values as they are stored.\n"
                    "Pass decode=True for what they mean, or decode=False to keep them."
                )
            if needs_nan:
                reader.dtype = with_nan(reader.dtype)
            selection = select(reader.shape, region)
            reader.selected = selection.indices
            shape, dtype = selection.shape, _conversion(reader, dtype)
            layout = context.check_layout(
                first_that_fits([reader.layout], shape, group) if layout is None else layout
            )
            max_buffer = check_max_buffer(max_buffer, dtype.itemsize)
            shard = blocks.empty_shard(layout.local_shape(shape, context.rank), dtype, blocks.resolve(device))
            if layout.partial:
                blocks.fill(shard, 0)
            agreement.update(path=os.path.normpath(path), name=name, decode=bool(decode))
            agreement.update(shape=reader.shape, stored=reader.dtype, version=reader.identity)
            agreement.update(block=reader.block, region=tuple(selection.indices))
            agreement.update(dtype=dtype, layout=layout, max_buffer=max_buffer)
            # Leave room for two more copies of a batch: a converted one, and one on a device.
            most = min(BATCH_BYTES, max_buffer // 4) // max(reader.dtype.itemsize, dtype.itemsize)
            (first, copying), io_mesh = plan_replication(layout, shape), layout.mesh
            if copying:
                # Few ranks read a small tensor, or its first replicas would get a message from every rank.
                wanted = max(first.mesh.size, math.prod(shape) * dtype.itemsize // BLOCK_BYTES)
                io_mesh = line_of(io_mesh.ranks[:: max(1, io_mesh.size // wanted)])
            batches = batches_of(reader, selection.window, most, io_mesh)
            rounds = Rounds(batches, selection, first, context.rank)
            scratch = np.empty(rounds.largest() * reader.dtype.itemsize, np.uint8)
            is_as_stored = selection.indices == list(map(range, shape)) and dtype == reader.dtype
            is_direct = is_as_stored and reader.order == "C" and isinstance(shard, np.ndarray) and not copying
            rooms = rounds.rooms_in(shard) if is_direct else None
        # Reading straight into the shards saves a copy, which for a large tensor is worth a vote.
        if math.prod(shape) >= most and not allreduce_ints(context, np.array([int(rooms is None)]))[0]:
            with propagate_errors(context, "load"):
                for own, room in rooms or ():
                    reader.read(own, bytes_of(room))
            reader.finish_checks()
            return ShardedTensor(shard, shape, layout, group)
        for_exchange = max(max_buffer // 2, dtype.itemsize)
        for move, box, index in rounds.from_file():
            with propagate_errors(context, "load") as agreement:
                batch = np.empty((0,) * max(1, len(reader.shape)), dtype)
                if box is not None and selection.touches(box):
                    batch = reader.read(box, scratch)
                    if decode and dtype.kind in "biu" and batch.dtype.kind == "f" and np.isnan(batch).any():
                        require_nan(dtype, f"{reader.info().name!r} of {path}")
                    batch = batch.astype(dtype, copy=False)
                if device != "cpu":
                    batch = blocks.copy_to(batch, blocks.device_of(shard))
                agreement.then(prepare(context, move, batch, blocks.view(shard, index), for_exchange).run)
        reader.finish_checks()
    if copying:
        run_move(context, copying, shard, shard, for_exchange)
    return ShardedTensor(shard, shape, layout, group)


def info(path: PathLike, name: str | None = None) -> TensorInfo:
    """Describe a stored tensor, without reading its data.

    Needs no MPI.

    Parameters
    ----------
    path : str or os.PathLike
        An HDF5, netCDF, .npy or safetensors file, a Zarr store, the folder of a `Series`, or a checkpoint of
        PyTorch's or Hugging Face's.
    name : str, optional
        The tensor. A file with only one needs no name.

    Returns
    -------
    TensorInfo
    """
    with open_tensor(as_path(path), name, verify=False) as reader:
        return reader.info()


def check_tensor(path: str, name: str, group: Group) -> Iterator[int]:
    """Read a whole tensor and check any checksums. Yield how many bytes each round read. Collective."""
    context = group.context
    with contextlib.ExitStack() as stack:
        with propagate_errors(context, "verify") as agreement:
            reader = stack.enter_context(open_tensor(path, name, True, context))
            agreement.update(name=name, shape=reader.shape, version=reader.identity)
            most = BATCH_BYTES // reader.dtype.itemsize
            batches = batches_of(reader, whole_box(reader.shape), most, line_of(range(context.size)))
            scratch = np.empty(batches.largest() * reader.dtype.itemsize, np.uint8)
        for io_round in batches.rounds():
            with propagate_errors(context, "verify"):
                box = io_round.box_of(context.rank)
                nbytes = 0 if box is None else reader.read(box, scratch).nbytes
            yield int(allreduce_ints(context, np.array([nbytes]))[0])
        reader.finish_checks()


def batches_of(reader: TensorReader, window: Box, most: int, io_mesh: Mesh) -> Batches:
    bounds = whole_box(reader.shape) if reader.needs_whole_blocks else window
    return Batches(reader.shape, reader.block, window, bounds, most, io_mesh, reader.order)


def first_that_fits(candidates: list[Layout | None], shape: Shape, group: Group) -> Layout:
    """Return the first layout that fits the shape and the group, or else blocks of dimension 0."""
    for layout in filter(None, candidates):
        with contextlib.suppress(LayoutError):
            group.context.check_layout(layout).place(shape)
            return layout
    return slabs(range(group.size), len(shape))


def _conversion(reader: TensorReader, dtype: DTypeLike | None) -> dtypes.DType:
    wanted = reader.dtype if dtype is None else dtypes.movable(dtype)
    # NumPy would try to parse text and raw bytes as numbers, and would drop imaginary parts.
    was_bytes, is_bytes = (issubclass(each.type, np.flexible) for each in (reader.dtype, wanted))
    loses_meaning = (was_bytes and not is_bytes) or (reader.dtype.kind == "c" and wanted.kind not in "cb")
    if loses_meaning or not np.can_cast(reader.dtype, wanted, "unsafe"):
        raise UnsupportedError(f"The stored {reader.dtype} values can't be converted to {wanted}.")
    return wanted
