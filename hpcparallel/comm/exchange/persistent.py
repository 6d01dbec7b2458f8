"""Prepares a move that is run many times, and may be in flight at the same time as any other call."""

from __future__ import annotations

import functools
import math

import numpy as np

from ...device import blocks
from ...device.blocks import Block
from ...layout import Plan
from ...layout.planner.move import Call, Move
from ..runtime import shared_memory
from ..runtime.agreement import check_collective
from ..runtime.context import CommContext
from ..runtime.metadata import lease_tag
from ..runtime.node import new_board, share_memory
from ..runtime.shared_memory import Segment
from . import messages
from .prepared import PreparedMove, strides_for, suits_a_board
from .shared import TARGET_OFFSET, Direct


def prepare_persistent(
    context: CommContext, plan: Plan, source: Block, target: Block | None, max_buffer: int, what: str
) -> tuple[PreparedMove, Block]:
    """Return the move and its target, which is allocated unless one is given. Collective.

    The ranks must have compared their arguments. A target that is given may overlap the source.
    """
    last, dtype, device = plan.steps[-1], source.dtype, blocks.device_of(source)
    shape = plan.dst.local_shape(plan.new_shape, context.rank)
    with check_collective(context, "sharing memory") as agreement:
        prepared = PreparedMove(context, what)
        wants = target is None and _can_be_direct(context, last, dtype.itemsize, max_buffer)
        nbytes = TARGET_OFFSET + math.prod(shape) * dtype.itemsize
        is_able = device == "cpu" and shared_memory.meet is not None
        is_small = suits_a_board(last, dtype.itemsize, max_buffer)
        agreement.then(lambda: _reserve(prepared, wants, nbytes if is_able else None, is_small))
    with check_collective(context, "preparing a move") as preparation:
        segment: Segment | None = agreement.result
        if segment:
            target = np.ndarray(shape, dtype, segment.own, TARGET_OFFSET)
        elif target is None:
            target = blocks.empty_shard(shape, dtype, device)
        elif blocks.may_overlap(source, target):
            copy = blocks.empty_shard(source.shape, dtype, device)
            prepared.add_local(functools.partial(blocks.assign, copy, source), copy)
            source = copy
        source = prepared.add_summation(plan, source, target, max_buffer)
        if segment:
            _add_direct(prepared, last, segment, source, target, max_buffer)
        else:
            prepared.add_move(last, source, target, max_buffer)
        preparation.then(prepared.connect)
    return prepared, target


def _can_be_direct(context: CommContext, move: Move, itemsize: int, max_buffer: int) -> bool:
    """Return whether the ranks of a node may write straight into each other's targets.

    An MPI collective can't be combined with another transport, and in a Bcast the root would do all the work.
    """
    call = move.call(itemsize, max_buffer)
    is_one_node = len(context.node.ranks) == context.size
    return call is None or (is_one_node and (call.is_pairwise or call is Call.Allgather))


def _reserve(
    prepared: PreparedMove, wants_targets: bool, nbytes: int | None, is_small: bool
) -> Segment | None:
    """Lease a tag, and get shared memory for the targets or else for a board. Collective, once agreed."""
    node = prepared.context.node
    prepared.lease = lease_tag(prepared.context)
    segment = share_memory(prepared.context, nbytes) if wants_targets else None
    if not segment and is_small and node.board and node.stages_in_shared_memory:
        prepared.board = new_board(prepared.context)
    return segment


def _add_direct(
    prepared: PreparedMove, move: Move, segment: Segment, source: Block, target: Block, max_buffer: int
) -> None:
    """Add the stages of a direct move.

    Messages to other nodes come first, because they can be posted before this node's peers have started.
    """
    context, itemsize, strides = prepared.context, source.dtype.itemsize, strides_for(move, source, target)
    ends = blocks.memory_of(source), blocks.memory_of(target)
    if len(segment.starts) < context.size:
        prepared.add(
            messages.in_rounds(context, move, strides, itemsize, max_buffer, segment.starts), *ends, "cpu"
        )
    prepared.add(Direct(context, move, segment, strides[0], itemsize), *ends, "cpu")
