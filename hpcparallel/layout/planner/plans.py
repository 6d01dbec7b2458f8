"""Plan: everything that moves between two layouts."""

import functools
from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from ...dtypes import movable
from ..layout import Layout, as_layout
from ..limits import MAX_STEPS, step_budget
from ..mesh import Immutable
from ..shapes import Shape, ShapeLike, as_shape, reshaped, whole_number
from .costs import Costs, check_max_buffer, costs_of
from .move import Move
from .steps import steps_between
from .transfer import Transfer


class Plan(Immutable):
    """How a tensor gets from one layout to another. Made by `plan`; needs no MPI."""

    shape: Shape
    src: Layout
    dst: Layout
    new_shape: Shape
    steps: tuple[Move, ...]

    def __init__(self, shape: Shape, src: Layout, dst: Layout, new_shape: Shape) -> None:
        self._freeze(shape=shape, src=src, dst=dst, new_shape=new_shape)
        # First, so that an error quotes these, and no layout in between.
        src.place(shape)
        dst.place(new_shape)
        self.__dict__["steps"] = steps_between(shape, src, dst, new_shape)

    def receives(self, rank: int) -> list[Transfer]:
        """What `rank` gets from other ranks: transfers, each with `.peer` and `.size` in elements."""
        rank = whole_number(rank, "A rank")
        with step_budget(MAX_STEPS):
            return [transfer for step in self.steps for transfer in _by_peer(step.receives(rank))]

    def sends(self, rank: int) -> list[Transfer]:
        """What `rank` gives to other ranks: transfers, each with `.peer` and `.size` in elements."""
        rank = whole_number(rank, "A rank")
        with step_budget(MAX_STEPS):
            return [transfer for step in self.steps for transfer in _by_peer(step.sends(rank))]

    def costs(self, dtype: DTypeLike, *, max_buffer: int | None = None) -> Costs:
        """The figures behind `explain`."""
        itemsize = movable(dtype).itemsize
        return costs_of(
            self.steps, self.dst.place(self.new_shape), itemsize, check_max_buffer(max_buffer, itemsize)
        )

    def explain(self, dtype: DTypeLike = "float32", *, max_buffer: int | None = None) -> str:
        """Describe the traffic, messages, peak memory of a rank and MPI calls."""
        becomes = "" if self.shape == self.new_shape else f", as shape {self.new_shape}"
        heading = (
            f"{movable(dtype)} tensor of shape {self.shape}\nfrom  {self.src!r}\nto    {self.dst!r}{becomes}"
        )
        return f"{heading}\n\n{self.costs(dtype, max_buffer=max_buffer)}"

    def __getstate__(self) -> dict[str, Any]:
        # The moves are left out, so that a pickle doesn't depend on how the planner works.
        return {"_key": self._key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Plan.__init__(self, *state["_key"])

    def __repr__(self) -> str:
        return f"plan({self.shape}, {self.src!r}, {self.dst!r}, new_shape={self.new_shape})"


def plan(shape: ShapeLike, src: Layout, dst: Layout, *, new_shape: ShapeLike | None = None) -> Plan:
    """Plan the movement of a tensor from `src` to `dst`, reshaped if `new_shape` is given. Needs no MPI."""
    shape = as_shape(shape)
    new_shape = shape if new_shape is None else reshaped(shape, new_shape)
    return cached_plan(shape, as_layout(src), as_layout(dst), new_shape)


cached_plan = functools.lru_cache(maxsize=256)(Plan)
"""For arguments that are already of the right types."""


def _by_peer(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: transfer.peer)
