"""A stage, and the state that stages pass to each other."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import PipelineError
from ..layout import Layout
from ..tensor import HaloTensor, ShardedTensor


class _Drop(enum.Enum):
    DROP = enum.auto()

    def __repr__(self) -> str:
        return "hp.DROP"


DROP = _Drop.DROP
"""A stage returns this for a name to delete it from the state."""


class State(dict[str, Any]):
    """A dict of a pipeline's values by name, which each stage is given.

    Not collective. What a stage returns is merged into it, and returning `hp.DROP` for a name deletes that
    value. A value is a ShardedTensor, or is equal on all ranks.

    Attributes
    ----------
    step : int
        The current step of the stage, counted from 0.
    params : mapping
        The pipeline's params.
    """

    def __init__(self, values: Mapping[str, Any], params: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.params, self.step = params, 0


class Stage(NamedTuple):
    name: str
    function: Callable[[State], Any]
    layouts: Mapping[str, Layout]
    steps: int

    def arrange(self, state: State) -> None:
        """Give tensors the layouts that this stage asks for. Collective if any tensor has to move."""
        for name, layout in self.layouts.items():
            if name not in state:
                continue
            if not isinstance(tensor := state[name], ShardedTensor):
                raise PipelineError(
                    f"Stage {self.name!r} gives {name!r} a layout, but that is a {type(tensor).__name__}."
                )
            if tensor.layout != layout:
                state[name] = moved = tensor.redistribute(layout)
                if isinstance(tensor, HaloTensor):
                    state[name] = moved.with_halo(tensor.halo, boundary=tensor.boundary, cval=tensor._cval)

    def advance(self, state: State) -> None:
        """Run one step, and merge what it returns into the state."""
        result = self.function(state)
        if result is not None and not isinstance(result, Mapping):
            raise PipelineError(
                f"Stage {self.name!r} returned a {type(result).__name__}.\n"
                'Return None, or the values that changed by name, as in {"u": u}.'
            )
        for name, value in list((result or {}).items()):
            if value is DROP:
                state.pop(name, None)
            else:
                state[name] = value
