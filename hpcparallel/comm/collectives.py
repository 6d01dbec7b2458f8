"""Collectives on plain arrays and values. Those on arrays are plans between layouts of the whole group."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError
from ..layout import Blocks, Layout, Plan, Shape, plan
from ..layout.mesh import line_of
from ..layout.shapes import as_dimension
from . import wire
from .link import Link
from .messages import Mailbox
from .movement import run_plan
from .reductions import reduction
from .tags import COLLECTIVE_TAG


def broadcast(link: Link, value: Any, root: int) -> Any:
    with link.agreeing("broadcast") as facts:
        facts["root"] = root = link.member(root, "root")
        packet = wire.pack(value if link.rank == root else None)
        sealed = wire.seal(packet, payload_tag=int(packet.nbytes > wire.LARGEST_INLINE))
    _, _, _, header, inline = wire.unseal(link.broadcast_bytes(sealed, root))
    tensors = []
    for index, spec in enumerate(header.tensors):
        device = blocks.device_of(packet.tensors[index]) if link.rank == root else blocks.resolve(spec.device)
        if inline:
            tensors.append(inline[index] if device == "cpu" else blocks.copy_to(inline[index], device))
            continue
        tensors.append(blocks.empty(spec.shape, spec.dtype, device))
        source = packet.tensors[index] if link.rank == root else tensors[-1]
        run_plan(link, plan(spec.shape, _whole((root,)), _whole(range(link.size))), source, tensors[-1])
    return wire.assemble(header.tree, iter(tensors))


def gather(link: Link, array: Any, axis: int, root: int | None) -> Block | None:
    with link.agreeing("allgather" if root is None else "gather") as facts:
        block = wire.as_plain_block(array)
        if not block.ndim:
            block = blocks.copy_to(blocks.on_host(block).reshape(1), blocks.device_of(block))
        axis = as_dimension(axis, block.ndim)
        root = None if root is None else link.member(root, "root")
        facts.update(shape=_with(block.shape, axis, "*"), dtype=block.dtype, root=root)
    sizes = link.allgather_numbers(block.shape[axis])[:, 0].tolist()
    holders = range(link.size) if root is None else (root,)
    moved = plan(_with(block.shape, axis, sum(sizes)), _cut(link.size, axis, tuple(sizes)), _whole(holders))
    result = _run(link, moved, block)
    return result if link.rank in holders else None


def reduce(link: Link, array: Any, op: str, root: int | None) -> Any:
    with link.agreeing("allreduce" if root is None else "reduce") as facts:
        block = _operand(array, op)
        root = None if root is None else link.member(root, "root")
        facts.update(shape=block.shape, dtype=block.dtype, op=op, root=root)
    holders = range(link.size) if root is None else (root,)
    result = _run(link, plan(block.shape, _addends(link.size), _whole(holders)), block, op)
    if link.rank not in holders:
        return None
    return result if block.ndim or blocks.is_block(array) else result[()]


def reduce_scatter(link: Link, array: Any, op: str, axis: int, sizes: Sequence[int] | None) -> Block:
    with link.agreeing("reduce_scatter") as facts:
        block = _operand(array, op)
        target = _cut(link.size, as_dimension(axis, block.ndim), Blocks("x", sizes=sizes).sizes)
        moved = plan(block.shape, _addends(link.size), target)
        facts.update(shape=block.shape, dtype=block.dtype, op=op, layout=target)
    return _run(link, moved, block, op)


def scatter(mailbox: Mailbox, value: Any, root: int, axis: int, sizes: Sequence[int] | None) -> Any:
    link = mailbox.link
    with link.agreeing("scatter") as facts:
        facts["root"] = root = link.member(root, "root")
        packets = (
            [wire.pack(piece) for piece in _pieces(link, value, axis, sizes)] if link.rank == root else []
        )
    receiving = mailbox.receive((root,), COLLECTIVE_TAG, "its part of a scatter")
    for rank, packet in enumerate(packets):
        mailbox.send(packet, rank, COLLECTIVE_TAG).wait()
    return receiving.wait()


def alltoall(mailbox: Mailbox, value: Any, axis: int, sizes: Sequence[int] | None) -> Any:
    link, joined = mailbox.link, None
    with link.agreeing("alltoall") as facts:
        pieces = _pieces(link, value, axis, sizes)
        packets = [wire.pack(piece) for piece in pieces]
        if is_array := not isinstance(value, tuple | list):
            axis = as_dimension(axis, pieces[0].ndim)
            facts.update(shape=_with(pieces[0].shape, axis, "*"), dtype=pieces[0].dtype)
    outs: list[Any] = [None] * link.size
    if is_array:
        first, counts = pieces[0], link.alltoall_numbers([piece.shape[axis] for piece in pieces])
        joined = blocks.empty(_with(first.shape, axis, sum(counts)), first.dtype, blocks.device_of(first))
        outs = _slices(joined, axis, counts)
    receivings = [
        mailbox.receive((rank,), COLLECTIVE_TAG, "an alltoall", out) for rank, out in enumerate(outs)
    ]
    for rank in itertools.chain(range(link.rank, link.size), range(link.rank)):
        mailbox.send(packets[rank], rank, COLLECTIVE_TAG).wait()
    received = [receiving.wait() for receiving in receivings]
    return joined if is_array else received


def _pieces(link: Link, value: Any, axis: int, sizes: Sequence[int] | None) -> Sequence[Any]:
    """One value for each rank."""
    if isinstance(value, tuple | list):
        if len(value) != link.size or sizes is not None:
            raise ArgumentError(
                f"A list must have one value for each of the {link.size} ranks, and takes no sizes=. "
                f"This has {len(value)}.\nTo have it cut into pieces, pass an array."
            )
        return value
    block = wire.as_plain_block(value)
    axis = as_dimension(axis, block.ndim)
    layout = _cut(link.size, axis, Blocks("x", sizes=sizes).sizes)
    return _slices(block, axis, [layout.local_shape(block.shape, rank)[axis] for rank in range(link.size)])


def _slices(block: Block, axis: int, sizes: Sequence[int]) -> list[Block]:
    borders = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [blocks.view(block, (*[slice(None)] * axis, slice(*ends))) for ends in borders]


def _operand(array: Any, op: str) -> Block:
    """As in NumPy, booleans are counted and the mean of integers is a float64."""
    block = wire.as_plain_block(array)
    reduction(op, block.dtype)
    if op == "mean" and block.dtype.kind in "biu":
        wider: Any = np.float64
    elif op in ("sum", "prod") and block.dtype.kind == "b":
        wider = np.int64
    else:
        return block
    return blocks.copy_to(blocks.on_host(block).astype(wider), blocks.device_of(block))


def _run(link: Link, moved: Plan, block: Block, op: str = "sum") -> Block:
    result = blocks.empty(moved.steps[-1].target.local_shape(link.rank), block.dtype, blocks.device_of(block))
    run_plan(link, moved, block, result, op=op)
    return result


def _with(shape: Shape, axis: int, extent: Any) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


@functools.lru_cache(maxsize=64)
def _whole(ranks: Sequence[int]) -> Layout:
    return Layout(line_of(ranks))


@functools.lru_cache(maxsize=64)
def _addends(size: int) -> Layout:
    return Layout(line_of(range(size)), partial="x")


@functools.lru_cache(maxsize=64)
def _cut(size: int, axis: int, sizes: tuple[int, ...] | None) -> Layout:
    return Layout(line_of(range(size)), *[None] * axis, Blocks("x", sizes=sizes))
