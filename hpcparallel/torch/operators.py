"""Linear operators from all ranks' shards to all ranks' shards, each with its transpose."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..comm import CommContext, check_collective, prepare
from ..comm.exchange.prepared import PreparedMove
from ..device import blocks
from ..device.blocks import Block
from ..device.torch_tensors import array_of
from ..errors import LayoutError
from ..layout import Layout, Plan, Shape
from ..layout.planner.halo import HaloMove, Mode, Widths
from ..layout.planner.transpose import TransposedMove
from ..tensor.boundaries import constant_edges, fill_values
from ..tensor.halo import interior
from . import shards


@dataclass(frozen=True)
class ShardOperator(ABC):
    context: CommContext
    call: str

    @property
    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """The arguments that must be the same on all ranks."""

    @property
    @abstractmethod
    def shapes(self) -> tuple[Shape, Shape]:
        """The shapes of this rank's input and output."""

    @property
    @abstractmethod
    def adds(self) -> bool:
        """Whether values are added in their own dtype. MPI's reductions widen the narrow ones themselves."""

    @abstractmethod
    def transposed(self) -> ShardOperator: ...

    @abstractmethod
    def _prepare(self, source: Block, target: Block) -> PreparedMove: ...

    def run(self, x: torch.Tensor) -> torch.Tensor:
        """Return this rank's output, in new memory. Collective."""
        with check_collective(self.context, self.call) as agreement:
            expected, shape = self.shapes
            if x.shape != expected:
                raise LayoutError(
                    f"rank {self.context.rank} passed a tensor of shape {tuple(x.shape)} to {self.call}, but "
                    f"its shard has shape {expected}.\nSize each with layout.local_shape(shape, rank)."
                )
            operand = shards.widened(x) if self.adds else x
            source, result = array_of(operand), shards.empty(shape, operand)
            agreement.update(dtype=x.dtype)
            agreement.then(self._prepare(source, array_of(result)).run)
        return result.to(x.dtype)


@dataclass(frozen=True)
class PlanOperator(ShardOperator):
    plan: Plan
    op: str = "sum"
    """How the addends of a pending sum are combined. The transpose is that of the sum."""

    @property
    def signature(self) -> dict[str, Any]:
        return {"shape": self.plan.shape, "src": self.plan.src, "dst": self.plan.dst, "op": self.op}

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        plan, rank = self.plan, self.context.rank
        return plan.src.place(plan.shape).local_shape(rank), plan.dst.place(plan.new_shape).local_shape(rank)

    @property
    def adds(self) -> bool:
        return any(step.adds for step in self.plan.steps)

    def transposed(self) -> PlanOperator:
        return replace(self, call=_backward(self.call), plan=self.plan.transposed())

    def _prepare(self, source: Block, target: Block) -> PreparedMove:
        op = "sum" if self.op == "mean" else self.op  # The caller divides, so that autograd sees it.
        return prepare(self.context, self.plan, source, target, op=op, what=f"the data of {self.call}")


@dataclass(frozen=True)
class HaloOperator(ShardOperator):
    """Pads shards with ghost cells. Its transpose adds them to the cells that they stand for."""

    layout: Layout
    shape: Shape
    widths: Widths
    modes: tuple[Mode, ...]
    cval: Any
    is_transposed: bool = False

    @property
    def signature(self) -> dict[str, Any]:
        edges = {"halo": self.widths, "boundary": self.modes, "cval": str(self.cval)}
        return {"shape": self.shape, "layout": self.layout, **edges}

    @property
    def _move(self) -> HaloMove | TransposedMove:
        return _halo_move(self.layout, self.shape, self.widths, self.modes)[self.is_transposed]

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        move, rank = self._move, self.context.rank
        return move.source.local_shape(rank), move.target.local_shape(rank)

    @property
    def adds(self) -> bool:
        return self.is_transposed

    def transposed(self) -> HaloOperator:
        return replace(self, call=_backward(self.call), cval=0, is_transposed=not self.is_transposed)

    def _prepare(self, source: Block, target: Block) -> PreparedMove:
        if self.is_transposed:
            blocks.assign(target, blocks.view(source, interior(self.widths, target.shape)))
        else:
            blocks.assign(blocks.view(target, interior(self.widths, source.shape)), source)
            values = fill_values(self.cval, self.widths, self.modes, source.dtype)
            region = self._move.source.region_of(self.context.rank)
            for index, value in constant_edges(region, self.shape, self.widths, self.modes, values):
                blocks.fill(blocks.view(target, index), value)
        return prepare(self.context, self._move, source, target, what=f"a neighbour in {self.call}")


@functools.lru_cache(maxsize=256)
def _halo_move(
    layout: Layout, shape: Shape, widths: Widths, modes: tuple[Mode, ...]
) -> tuple[HaloMove, TransposedMove]:
    move = HaloMove(layout.place(shape), widths, modes)
    return move, TransposedMove(move, adds=True, clears=False)


def _backward(call: str) -> str:
    return f"{call}.backward"
