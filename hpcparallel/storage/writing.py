"""The steps that `save` and `create` share: checking the arguments, and writing a tensor in rounds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..comm import Group, as_group, propagate_errors, run_move
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..dtypes import Array
from ..errors import ArgumentError, Error, UnsupportedError
from ..layout import Layout, Shape
from ..layout.mesh import line_of
from ..tensor.sharded import ShardedTensor, resolved
from .batching.batches import BATCH_BYTES, Batches
from .batching.regions import RegionMap
from .batching.rounds import Rounds
from .checksums import digest_of
from .filesystem.extents import array_in
from .formats.base import FileFormat
from .formats.writer import Batch, BatchWriter, TensorEntry


def group_to_write(given: Group | None, tensors: Any) -> Group:
    """Return the group that was given, or else that of the tensors, or else the world."""
    values = tensors.values() if isinstance(tensors, Mapping) else [tensors]
    return as_group(given or next((t.group for t in values if isinstance(t, ShardedTensor)), None))


def named_tensors(file_format: FileFormat, tensors: Any) -> Mapping[str, Any]:
    if not file_format.has_names:
        return (
            {str(name): t for name, t in tensors.items()} if isinstance(tensors, Mapping) else {"": tensors}
        )
    if not isinstance(tensors, Mapping):
        raise UnsupportedError(f'Name the tensors to save, as in {{"u": t}}, not a {type(tensors).__name__}.')
    for name in tensors:
        if not isinstance(name, str) or not name.strip("/.") or "\0" in name:
            raise ArgumentError(f'{name!r} can\'t name a dataset. Use a string such as "u" or "fields/u".')
    return tensors


def as_sharded(name: str, value: Any, group: Group, agreement: dict[str, Any]) -> ShardedTensor:
    """Return a value to save as a ShardedTensor, and add its description to `agreement`."""
    if isinstance(value, ShardedTensor):
        if value.group is not group:
            raise ArgumentError(f"{name!r} belongs to another group than the one that writes the file.")
        agreement[repr(name)] = f"{value.shape} {value.dtype} in {value.layout}"
        return value
    try:
        array = blocks.on_host(as_plain_block(value))
    except (Error, ValueError) as error:
        raise UnsupportedError(f"Can't save {name!r}: {error}") from error
    agreement[repr(name)] = f"an array of {array.shape} {array.dtype} whose values hash to {digest_of(array)}"
    return ShardedTensor(array, array.shape, Layout(line_of(range(group.size))), group)


def as_mapping(given: Any, what: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UnsupportedError(f"{what} must be a dict, not a {type(given).__name__}.")
    return given or {}


def write_tensor(
    writer: BatchWriter,
    entry: TensorEntry,
    tensor: ShardedTensor,
    at: Shape,
    max_buffer: int,
    encode: Callable[[Array], Array] | None = None,
) -> None:
    """Write a tensor into the file, with its first element at `at`. Collective.

    `encode` turns a batch of the tensor's values into those that are stored.
    """
    # Compression needs about four times the memory of a batch.
    nbytes = min(BATCH_BYTES, max_buffer // (8 if encode or writer.compresses(entry.name) else 4))
    for_exchange = max(max_buffer // 2, tensor.dtype.itemsize)
    for batch in move_to_batches(writer, entry, resolved(tensor), at, nbytes, for_exchange, reuse=True):
        with writer.collectively():
            chunks = writer.store(entry.name, (batch[0], encode(batch[1])) if batch and encode else batch)
        writer.end_round(entry.name, chunks)


def move_to_batches(
    writer: BatchWriter,
    entry: TensorEntry,
    tensor: ShardedTensor,
    at: Shape,
    nbytes: int,
    max_buffer: int,
    reuse: bool,
) -> Iterator[Batch | None]:
    """Move a tensor into batches of about `nbytes`, and yield this rank's batch in each round. Collective.

    With `reuse`, each batch overwrites the memory of the one before.
    """
    context, dtype, layout, shape = writer.context, tensor.dtype, tensor.layout, entry.shape
    window = tuple((start, start + extent) for start, extent in zip(at, tensor.shape, strict=True))
    if not tensor.size:
        return
    most, block = nbytes // dtype.itemsize, writer.block_of(entry)
    batches = Batches(shape, block, window, window, most, layout.mesh)
    if not reuse and tensor.device == "cpu" and not writer.compresses(entry.name):
        # All batches are kept anyway, so use fewer rounds, provided that the shares stay even.
        fewest = Batches(shape, block, window, window, tensor.size, layout.mesh)
        batches = fewest if fewest.largest_share() <= tensor.size / layout.mesh.size + most else batches
    writer.expect(entry.name, window)
    with propagate_errors(context, "save"):
        rounds = Rounds(batches, RegionMap([range(*ends) for ends in window]), layout, context.rank)
        scratch = np.empty((rounds.largest() if reuse else rounds.share()) * dtype.itemsize, np.uint8)
        on_device = None
        if tensor.device != "cpu":
            on_device = blocks.empty(rounds.largest_shape(), dtype, tensor.device)
    for move, box, index in rounds.to_file():
        landing = batch = array_in(scratch, move.target.local_shape(context.rank), dtype)
        if on_device is not None:
            landing = tensor.local if box is None else blocks.view(on_device, tuple(map(slice, batch.shape)))
        run_move(context, move, blocks.view(tensor.local, index), landing, max_buffer)
        if on_device is not None and box is not None:
            blocks.assign(batch, landing)
        scratch = scratch if reuse else scratch[batch.nbytes :]
        yield None if box is None else (box, batch)
