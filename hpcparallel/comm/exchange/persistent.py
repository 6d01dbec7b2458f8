"""Prepares a move that is run many times, and may be in flight at the same time as any other call."""

from __future__ import annotations

import functools
import math

import numpy as np

from ...device import blocks
from ...device.blocks import Block
from ...layout import Plan
from ...layout.planner.move import Call, Move, Summation
from ..runtime import shared_memory
from ..runtime.agreement import check_collective
from ..runtime.context import CommContext
from ..runtime.metadata import lease_tag
from ..runtime.node import new_board, share_memory
from ..runtime.shared_memory import Segment
from . import ipc, messages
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
        on_host, on_gpus = _may_push(context, last, dtype.itemsize, max_buffer)
        on_host &= target is None
        is_able = device == "cpu" and shared_memory.meet is not None
        nbytes = TARGET_OFFSET + math.prod(shape) * dtype.itemsize if is_able else None
        if target is None and device != "cpu":
            target = blocks.empty(shape, dtype, device)
        export = ipc.export(context, target, len(plan.new_shape)) if on_gpus and device != "cpu" else None

        def reserve() -> Segment | ipc.PeerTargets | None:
            prepared.lease = lease_tag(context)
            if on_host and (segment := share_memory(context, nbytes)):
                return segment
            if on_gpus and (targets := ipc.share_targets(context, last, export)):
                return targets
            has_board = context.node.board and context.node.stages_in_shared_memory
            if has_board and suits_a_board(last, dtype.itemsize, max_buffer):
                prepared.board = new_board(context)
            return None

        agreement.then(reserve)
    with check_collective(context, "preparing a move") as preparation:
        if isinstance(shared := agreement.result, Segment):
            target = np.ndarray(shape, dtype, shared.own, TARGET_OFFSET)
        elif target is None:
            target = blocks.empty_shard(shape, dtype, device)
        elif blocks.may_overlap(source, target):
            copy = blocks.empty_shard(source.shape, dtype, device)
            prepared.add_local(functools.partial(blocks.assign, copy, source), copy)
            source = copy
        source = prepared.add_summation(plan, source, target, max_buffer)
        if shared:
            _add_push(prepared, last, shared, source, target, max_buffer)
        else:
            prepared.add_move(last, source, target, max_buffer)
        preparation.then(prepared.connect)
    return prepared, target


def _may_push(context: CommContext, move: Move, itemsize: int, max_buffer: int) -> tuple[bool, bool]:
    """Return whether the ranks of a node may write into each other's targets, on the host and on GPUs.

    An MPI collective can't be combined with another transport. In a Bcast the root would do all the work,
    which pays only on a GPU.
    """
    if (call := move.call(itemsize, max_buffer)) is None:
        return True, True
    if len(context.node.ranks) < context.size or isinstance(move, Summation):
        return False, False
    return call is not Call.Bcast, True


def _add_push(
    prepared: PreparedMove,
    move: Move,
    shared: Segment | ipc.PeerTargets,
    source: Block,
    target: Block,
    max_buffer: int,
) -> None:
    """Add the stages of a move whose targets the ranks of this node share.

    Messages to other nodes come first, because they can be posted before this node's peers have started.
    """
    context, itemsize, strides = prepared.context, source.dtype.itemsize, strides_for(move, source, target)
    ends = blocks.memory_of(source), blocks.memory_of(target), blocks.device_of(target)
    if len(context.node.ranks) < context.size:
        elsewhere = frozenset(context.node.ranks)
        prepared.add(messages.in_rounds(context, move, strides, source.dtype, max_buffer, elsewhere), *ends)
    if isinstance(shared, Segment):
        prepared.add(Direct(context, move, shared, strides[0], itemsize), *ends)
    else:
        prepared.add(ipc.PeerToPeer(context, move, shared, strides[0], itemsize), *ends)
