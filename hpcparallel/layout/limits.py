"""Limits on the size of a layout, and on the work that a query of a plan may take."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from ..errors import LayoutError

T = TypeVar("T")

MAX_INDEX = 2**63 - 1
"""The limit on extents and ranks, because a range or an array can't count further."""
MAX_DIMENSIONS = 64
MAX_LISTED_RANKS = 2**20

MAX_STEPS = 2_700_000
"""A step takes about a microsecond. Steps are counted, not timed, so all machines give one answer."""


@dataclass
class _Budget:
    steps: int


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextlib.contextmanager
def step_budget(steps: int) -> Iterator[None]:
    """Make the planner raise LayoutError after `steps` steps within a `with` block.

    Moves that really run have no such limit.
    """
    token = _budget.set(_Budget(steps))
    try:
        yield
    finally:
        _budget.reset(token)


def spend(steps: int) -> None:
    """Charge `steps` to the current budget, if there is one, and raise once it is used up."""
    if budget := _budget.get():
        budget.steps -= steps
        if budget.steps < 0:
            raise LayoutError(
                "This plan is too intricate to list: a rank has tens of thousands of peers, or of separate "
                "runs of indices to match.\nAsk about fewer ranks or a smaller shape, and scale up."
            )


def counted(items: Iterable[T], steps: int) -> Iterable[T]:
    """Return the same items, and charge `steps` to the budget as each is taken."""

    def spending() -> Iterator[T]:
        for item in items:
            spend(steps)
            yield item

    return spending() if _budget.get() else items


def check_shape(shape: tuple[int, ...]) -> None:
    if (
        len(shape) > MAX_DIMENSIONS
        or max(shape, default=0) > MAX_INDEX
        or abs(math.prod(filter(None, shape))) >= 2**128
    ):
        raise LayoutError(
            f"A shape has at most {MAX_DIMENSIONS} dimensions, extents below 2**63 and fewer than 2**128 "
            f"elements, unlike {shape}."
        )


def check_listing(count: int, what: str) -> None:
    """Raise if `count` ranks are too many to list."""
    if count > MAX_LISTED_RANKS:
        raise LayoutError(
            f"{what} needs a list of its ranks, and has more than the limit of {MAX_LISTED_RANKS:,}.\n"
            "Use fewer ranks."
        )
