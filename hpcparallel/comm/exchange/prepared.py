"""Prepared moves.

Each rank plans and allocates on its own, so that the ranks can vote on any failure first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from ...device import blocks
from ...device.blocks import Block
from ...device.host import HostMemory
from ...device.memory import Memory
from ...dtypes import Array, DType
from ...layout import Plan
from ...layout.planner.move import DEFAULT_MAX_BUFFER, AlltoallvMove, Call, Move, Summation
from ...layout.shapes import c_strides
from ..runtime.agreement import check_collective
from ..runtime.cache import BYTES_IN_A_WEIGHT
from ..runtime.context import CommContext
from ..runtime.progress import Steps, Task, run_to_completion
from ..runtime.shared_memory import BOARD_SLOT_BYTES
from ..runtime.tags import Lease
from . import messages
from .native import Native
from .reductions import reduction
from .schedule import Strides
from .shared import AcrossBoard, BoardAllreduce
from .transport import Route, Transport

Stage: TypeAlias = tuple[Transport, Memory, Memory]


class PreparedMove(Route):
    """Stages that run one after another, and share one staging buffer.

    The move can run again once it has ended.

    The ranks must have agreed to run it. The functions of this module make one.
    """

    is_collective = True

    def __init__(self, context: CommContext, what: str, lease: Lease | None = None) -> None:
        self.context, self.what, self.lease = context, what, lease
        self.stages: list[Stage] = []

    def add(self, transport: Transport, source: Memory, target: Memory, device: str) -> None:
        self.stages.append((transport, source, target))
        if (nbytes := transport.staging_bytes(self, source, target)) > len(self.staging):
            self.staging = Route.staging  # free the old buffer first
            self.staging = blocks.staging(nbytes, device)

    def add_move(self, move: Move, source: Block, target: Block, max_buffer: int, op: str = "sum") -> None:
        """Add a stage that fills the part of `target` that `move` covers.

        `op` combines the addends of a pending sum.

        Both blocks have one dtype and device, and any strides, except that a reshape needs them row-major.
        For an Allreduce, they may be the same block, if they are on all ranks.
        """
        held, context = blocks.memory_of(source), self.context
        wanted = held if target is source else blocks.memory_of(target)
        forms = source.shape, held.strides, target.shape, wanted.strides
        key = move, forms, source.dtype, max_buffer, op, not self.board
        if (transport := context.prepared.get(key)) is None:
            strides = strides_for(move, source, target)
            transport = _choose(self, move, strides, source.dtype, max_buffer, op)
            context.prepared.add(key, transport, transport.weight)
        if move.clears:
            self.add_local(functools.partial(blocks.fill, target, 0), target)
        self.add(transport, held, wanted, blocks.device_of(target))

    def add_summation(
        self, plan: Plan, source: Block, target: Block, max_buffer: int, op: str = "sum"
    ) -> Block:
        """Add all stages of a plan but its last move, and return the block from which that move starts."""
        if plan.dst.partial and plan.steps[-1].target.cell(self.context.rank) is None:
            self.add_local(lambda: blocks.fill(target, 0), target)
        for move in plan.steps[:-1]:
            shape = move.target.local_shape(self.context.rank)
            summed = blocks.empty_shard(shape, source.dtype, blocks.device_of(source))
            self.add_move(move, source, summed, max_buffer, op)
            source = summed
        return source

    def add_local(self, action: Callable[[], object], target: Block) -> None:
        """Add a stage that writes `target` without any other rank."""
        self.stages.append((_Local(action), memory := blocks.memory_of(target), memory))

    def connect(self) -> None:
        """Get the resources that a move of the whole group needs if it has a lease.

        Call this once. Collective, once agreed.
        """
        for transport, _, _ in self.stages:
            transport.connect(self)

    def run(self) -> None:
        """Start and wait. If that is interrupted or times out, the group is abandoned."""
        run_to_completion(self.context, self.steps(), self.what)

    def start(self) -> Task:
        """Start the move in the background. It advances whenever this rank waits for anything."""
        return Task(self.context, self.steps(), self.what, self.is_collective)

    def steps(self) -> Steps:
        if len(self.stages) == 1:
            transport, source, target = self.stages[0]
            return transport.steps(self, source, target)
        return (step for transport, *ends in self.stages for step in transport.steps(self, *ends))


class UnboundMove(Route):
    """A one-stage move from `prepare`, without its blocks.

    It can be bound to other host blocks of the same shapes and strides.
    """

    def __init__(self, prepared: PreparedMove) -> None:
        self.context, self.what = prepared.context, prepared.what
        self.board, self.staging = prepared.board, prepared.staging
        ((self._transport, _, _),) = prepared.stages
        self.weight = self._transport.weight + len(self.staging) // BYTES_IN_A_WEIGHT

    def bind(self, source: Array, target: Array) -> Callable[[], None]:
        """Return a function that runs the move between these blocks."""
        ends = HostMemory(source), HostMemory(target)
        return lambda: run_to_completion(self.context, self._transport.steps(self, *ends), self.what)


class _Local(Transport):
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        self._action()
        yield from ()


def in_step(context: CommContext, what: str) -> PreparedMove:
    """Return a move without stages, for all ranks to run together. It may borrow the group's board."""
    prepared = PreparedMove(context, what)
    if context.node.stages_in_shared_memory:
        prepared.board = context.node.board
    return prepared


def prepare(
    context: CommContext,
    move: Plan | Move,
    source: Block,
    target: Block,
    max_buffer: int = DEFAULT_MAX_BUFFER,
    op: str = "sum",
    what: str = "a shard's data",
) -> PreparedMove:
    """Prepare a move that all ranks then `run` together. The blocks must not overlap."""
    prepared = in_step(context, what)
    if isinstance(move, Plan):
        source, move = prepared.add_summation(move, source, target, max_buffer, op), move.steps[-1]
    prepared.add_move(move, source, target, max_buffer, op)
    return prepared


def run_move(
    context: CommContext,
    move: Plan | Move,
    source: Block,
    target: Block,
    max_buffer: int = DEFAULT_MAX_BUFFER,
    op: str = "sum",
) -> None:
    """Prepare a move, vote, and run it.

    Collective. This is for use within a call whose arguments the ranks have already compared.
    """
    with check_collective(context, "a move") as agreement:
        agreement.then(prepare(context, move, source, target, max_buffer, op).run)


def add_between_peers(prepared: PreparedMove, move: Move, source: Block, target: Block) -> None:
    """Add a stage in which only the ranks with transfers take part.

    All data that can't be used in place is staged at once.
    """
    held, wanted, context = blocks.memory_of(source), blocks.memory_of(target), prepared.context
    key = move, held.strides, wanted.strides, source.dtype
    if (transport := context.prepared.get(key)) is None:
        transport = messages.at_once(context, move, (held.strides, wanted.strides), source.dtype)
        context.prepared.add(key, transport, transport.weight)
    prepared.add(transport, held, wanted, blocks.device_of(target))


def strides_for(move: Move, source: Block, target: Block) -> tuple[Strides, Strides]:
    """Return the strides by which `move` addresses its blocks. A reshape views them under other shapes."""
    shapes = move.index_map.source_shape(source.shape), move.index_map.target_shape(target.shape)
    held, wanted = (
        blocks.memory_of(block).strides if shape == block.shape else c_strides(shape, block.dtype.itemsize)
        for block, shape in zip((source, target), shapes, strict=True)
    )
    return held, wanted


def suits_a_board(move: Move, itemsize: int, max_buffer: int) -> bool:
    call = move.call(itemsize, max_buffer)
    if isinstance(move, AlltoallvMove) or move.adds or not (call is None or call.is_pairwise):
        return False
    return move.source.largest() * itemsize <= min(BOARD_SLOT_BYTES, max_buffer // 2)


def _choose(
    route: Route,
    move: Move,
    strides: tuple[Strides, Strides],
    dtype: DType,
    max_buffer: int,
    op: str,
) -> Transport:
    """Pick the transport for a move. The choice depends only on values that all ranks share."""
    context, itemsize = route.context, dtype.itemsize
    if route.board and suits_a_board(move, itemsize, max_buffer):
        return AcrossBoard(context, move, route.board, strides, itemsize)
    if not (call := move.call(itemsize, max_buffer)):
        return messages.in_rounds(context, move, strides, dtype, max_buffer)
    if not isinstance(move, Summation):
        return Native(context, move, call, strides, itemsize, max_buffer, None)
    how, is_among_all = reduction(op, dtype), move.collective.submeshes.size == context.size
    is_small = 0 < move.largest * itemsize * context.size <= BOARD_SLOT_BYTES
    if (
        route.board
        and call is Call.Allreduce
        and is_among_all
        and is_small
        and op != "mean"
        and not how.converts
    ):
        return BoardAllreduce(context, move, strides, how)
    return Native(context, move, call, strides, itemsize, max_buffer, how)
