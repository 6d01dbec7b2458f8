"""Collectives on plain arrays and values. Each collective on arrays is a move among the whole group."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..device import blocks
from ..device.blocks import Block
from ..device.torch_tensors import is_torch_tensor
from ..errors import ArgumentError
from ..layout import Blocks, Layout, Plan, Shape, plan
from ..layout.mesh import line_of
from ..layout.planner.move import AlltoallvMove, Move
from ..layout.shapes import as_dimension
from .exchange.prepared import prepare, run_move
from .exchange.reductions import reduction
from .messaging import destinations, wire
from .messaging.payloads import Payload
from .runtime import control
from .runtime.agreement import Agreement, check_collective
from .runtime.context import CommContext

_FOLLOWS = 1  # as an envelope's payload tag, this says that its tensors follow it


def broadcast(context: CommContext, value: Any, root: int) -> Any:
    with check_collective(context, "broadcast") as agreement:
        agreement["root"] = root = context.check_rank(root, "root")
        packet = wire.pack(value if context.rank == root else None)
        sealed = _sealed(packet)
        agreement.then(lambda: wire.unseal(control.broadcast_bytes(context, sealed, root)))
    header, inline = agreement.result.header, agreement.result.tensors
    if inline is not None and not header.has_device_data:
        return wire.assemble(header.tree, iter(inline))
    with check_collective(context, "broadcast"):
        tensors = []
        for index, spec in enumerate(header.tensors):
            device = blocks.device_of(packet.tensors[index]) if context.rank == root else None
            if inline is not None:
                tensors.append(destinations.placed(inline[index], spec, device))
                continue
            tensors.append(destinations.allocate(spec, device))
            source = packet.tensors[index] if context.rank == root else tensors[-1]
            run_move(
                context,
                plan(spec.shape, whole_on((root,)), whole_on(range(context.size))),
                source,
                tensors[-1],
            )
        return wire.assemble(header.tree, iter(tensors))


def gather(context: CommContext, array: Any, axis: int, root: int | None) -> Block | None:
    call = "allgather" if root is None else "gather"
    with check_collective(context, call) as agreement:
        block = wire.as_plain_block(array)
        if not block.ndim:
            block = blocks.copy_to(blocks.on_host(block).reshape(1), blocks.device_of(block))
        moved = plan_gather(context, call, block.shape, block.dtype, axis, root)
        result = _into_new_block(context, agreement, call, moved, block)
    return result if context.rank in moved.dst.mesh.ranks else None


def plan_gather(
    context: CommContext, call: str, shape: Shape, dtype: dtypes.DType, axis: int, root: int | None
) -> Plan:
    """Return the plan that joins the ranks' blocks along an axis. Collective.

    Call it within a block that shares errors.
    """
    with check_collective(context, call) as agreement:
        axis = as_dimension(axis, len(shape))
        root = None if root is None else context.check_rank(root, "root")
        agreement.update(shape=_with(shape, axis, "*"), dtype=dtype, root=root)
        agreement.then(lambda: control.allgather_ints(context, shape[axis]))
    sizes, holders = tuple(agreement.result[:, 0].tolist()), range(context.size) if root is None else (root,)
    return plan(_with(shape, axis, sum(sizes)), cut_along(context.size, axis, sizes), whole_on(holders))


def reduce(context: CommContext, array: Any, op: str, root: int | None) -> Any:
    call = "allreduce" if root is None else "reduce"
    with check_collective(context, call) as agreement:
        block = _operand(array, op)
        root = None if root is None else context.check_rank(root, "root")
        holders = range(context.size) if root is None else (root,)
        agreement.update(shape=block.shape, dtype=block.dtype, op=op, root=root)
        moved = plan(block.shape, addends_of(context.size), whole_on(holders))
        result = _into_new_block(context, agreement, call, moved, block, op)
    if context.rank not in holders:
        return None
    is_array = blocks.is_block(array) and not (is_torch_tensor(array) and isinstance(result, np.ndarray))
    return result if block.ndim or is_array else result[()]


def reduce_scatter(
    context: CommContext, array: Any, op: str, axis: int, sizes: Sequence[int] | None
) -> Block:
    with check_collective(context, "reduce_scatter") as agreement:
        block = _operand(array, op)
        target = cut_along(context.size, as_dimension(axis, block.ndim), Blocks("x", sizes=sizes).sizes)
        agreement.update(shape=block.shape, dtype=block.dtype, op=op, layout=target)
        moved = plan(block.shape, addends_of(context.size), target)
        return _into_new_block(context, agreement, "reduce_scatter", moved, block, op)


def scatter(context: CommContext, value: Any, root: int, axis: int, sizes: Sequence[int] | None) -> Any:
    """Scatter an array or a list. For a list, the envelopes go first as bytes, and large tensors follow."""
    packets: list[wire.Packet] = []
    block, description = None, b""
    with check_collective(context, "scatter") as agreement:
        agreement["root"] = root = context.check_rank(root, "root")
        if context.rank == root:
            packets, block, axis, sizes = _cut_up(context, value, axis, sizes)
            kind = blocks.device_of(block).partition(":")[0]
            told = block.shape, dtypes.to_json(block.dtype), kind, axis, sizes, bool(packets)
            description = json.dumps(told).encode()
        agreement.then(lambda: control.broadcast_bytes(context, description, root))
    with check_collective(context, "scatter") as second:
        moved, dtype, kind, is_list = _scattering(bytes(agreement.result), root, context.size)
        if block is None:
            block = blocks.empty((0,) * len(moved.shape), dtype, blocks.resolve(kind))
        piece = _into_new_block(context, second, "scatter", moved, block)
    return _values(context, "scatter", packets, {root: piece})[0] if is_list else piece


def alltoall(context: CommContext, value: Any, axis: int, sizes: Sequence[int] | None) -> Any:
    with check_collective(context, "alltoall") as agreement:
        packets, block, axis, sizes = _cut_up(context, value, axis, sizes)
        if not packets:
            agreement.update(shape=_with(block.shape, axis, "*"), dtype=block.dtype)
        rows = np.empty((context.size, 2), np.int64)
        small, larger = divmod(block.shape[axis], context.size)
        rows[:, 0] = small + (np.arange(context.size) < larger) if sizes is None else sizes
        rows[:, 1] = rows[:, 0].max()
        agreement.then(lambda: control.alltoall_ints(context, rows))
    with check_collective(context, "alltoall") as second:
        received, widest = agreement.result[:, 0], int(agreement.result[:, 1].max())
        move = _counted(context.rank, block.shape, axis, rows[:, 0].tobytes(), received.tobytes(), widest)
        joined = blocks.empty_shard(
            _with(block.shape, axis, int(received.sum())), block.dtype, blocks.device_of(block)
        )
        second.then(prepare(context, move, block, joined, what="the data of alltoall").run)
    if not packets:
        return joined
    return _values(context, "alltoall", packets, dict(enumerate(np.split(joined, received.cumsum()[:-1]))))


def _cut_up(
    context: CommContext, value: Any, axis: int, sizes: Sequence[int] | None
) -> tuple[list[wire.Packet], Block, int, Sequence[int] | None]:
    """Return the packets of a list, a block with a piece for each rank, and that block's axis and sizes.

    For an array there are no packets. For a list, the block holds the envelopes.
    """
    if not isinstance(value, tuple | list):
        block = wire.as_plain_block(value)
        axis, sizes = as_dimension(axis, block.ndim), Blocks("x", sizes=sizes).sizes
        cut_along(context.size, axis, sizes).place(block.shape)
        return [], block, axis, sizes
    if len(value) != context.size or sizes is not None:
        raise ArgumentError(
            f"A list must have one value for each of the {context.size} ranks, and takes no sizes=. "
            f"This has {len(value)}.\nTo have it cut into pieces, pass an array."
        )
    packets = [wire.pack(item) for item in value]
    envelopes = [_sealed(packet) for packet in packets]
    return packets, np.frombuffer(b"".join(envelopes), np.uint8), 0, list(map(len, envelopes))


def _values(
    context: CommContext, call: str, packets: list[wire.Packet], envelopes: dict[int, Block]
) -> list[Any]:
    """Send the large tensors of `packets`, and return the values of the ranks' `envelopes`. Collective."""
    with check_collective(context, call) as agreement:
        payloads = [
            Payload(context, None, peer, packet.tensors, sends=True)
            for peer, packet in enumerate(packets)
            if peer != context.rank and packet.nbytes > wire.MAX_INLINE
        ]
        values = []
        for peer, data in envelopes.items():
            envelope = wire.unseal(bytearray(data))
            header, inline = envelope.header, envelope.tensors
            if inline is not None:
                tensors = list(map(destinations.placed, inline, header.tensors))
            else:
                tensors = list(map(destinations.allocate, header.tensors))
                if peer != context.rank:
                    payloads.append(Payload(context, None, peer, tensors, sends=False))
                else:
                    for target, source in zip(tensors, packets[peer].tensors, strict=True):
                        blocks.assign(target, source)
            values.append((header.tree, tensors))
        agreement.then(lambda: _run_together(payloads))
    return [wire.assemble(tree, iter(tensors)) for tree, tensors in values]


def _run_together(payloads: list[Payload]) -> None:
    for task in [payload.start() for payload in payloads]:
        task.wait()


def _sealed(packet: wire.Packet) -> bytes:
    return wire.seal(packet, payload_tag=_FOLLOWS * (packet.nbytes > wire.MAX_INLINE))


def _operand(array: Any, op: str) -> Block:
    """Return the block to reduce. As in NumPy, booleans are counted and the mean of integers is a float64."""
    block = wire.as_plain_block(array)
    reduction(op, block.dtype)
    if op == "mean" and block.dtype.kind in "biu":
        wider: Any = np.float64
    elif op in ("sum", "prod") and block.dtype.kind == "b":
        wider = np.int64
    else:
        return block
    return blocks.copy_to(blocks.on_host(block).astype(wider), blocks.device_of(block))


def _into_new_block(
    context: CommContext, agreement: Agreement, call: str, moved: Plan, block: Block, op: str = "sum"
) -> Block:
    """Allocate and return the block that `moved` will fill once the ranks agree."""
    shape = moved.steps[-1].target.local_shape(context.rank)
    result = blocks.empty(shape, block.dtype, blocks.device_of(block))
    agreement.then(prepare(context, moved, block, result, op=op, what=f"the data of {call}").run)
    return result


def _with(shape: Shape, axis: int, extent: Any) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


@functools.lru_cache(maxsize=64)
def _scattering(description: bytes, root: int, size: int) -> tuple[Plan, dtypes.DType, str, bool]:
    shape, dtype, kind, axis, sizes, is_list = json.loads(description)
    target = cut_along(size, axis, sizes and tuple(sizes))
    return plan(shape, whole_on((root,)), target), dtypes.from_json(dtype), kind, is_list


@functools.lru_cache(maxsize=64)
def _counted(rank: int, shape: Shape, axis: int, sent: bytes, received: bytes, widest: int) -> Move:
    counts = [np.frombuffer(each, np.int64).tolist() for each in (sent, received)]
    return AlltoallvMove(
        rank, shape, axis, counts[0], counts[1], math.prod(_with(shape, axis, widest * len(counts[0])))
    )


@functools.lru_cache(maxsize=64)
def whole_on(ranks: Sequence[int]) -> Layout:
    return Layout(line_of(ranks))


@functools.lru_cache(maxsize=64)
def addends_of(size: int) -> Layout:
    return Layout(line_of(range(size)), partial="x")


@functools.lru_cache(maxsize=64)
def cut_along(size: int, axis: int, sizes: tuple[int, ...] | None) -> Layout:
    return Layout(line_of(range(size)), *[None] * axis, Blocks("x", sizes=sizes))
