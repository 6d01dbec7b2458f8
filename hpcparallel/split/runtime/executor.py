"""The state behind a `SplitModel`: a schedule for each input shape, and runners for the latest shapes."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...comm import Group, propagate_errors
from ...device import blocks
from ...errors import ArgumentError
from ...layout.planner.costs import show_bytes
from ...layout.shapes import as_shape
from ...tensor import ShardedTensor
from ...tensor.lost_writes import warn_user
from ..graph.nodes import Graph
from ..graph.sessions import SessionConfig
from ..planning.auto_mode import schedule_for
from ..planning.explain import describe_unknown
from ..planning.schedule import Schedule
from ..planning.settings import Settings
from ..planning.tracing import Trace, shaping_inputs
from ..value_info import ValueInfo
from .arguments import check_input, fixed_shape, require_all
from .runner import LocalBlocks, Runner

# An input that decides shapes, such as the pads of a Pad, has at most a few numbers for each dimension.
_MAX_SHAPING_SIZE = 64


class _InputKey(NamedTuple):
    """All that a plan depends on of one input: its shape and dtype, and its data if that decides shapes."""

    value: ValueInfo
    data: bytes | None


_Inputs: TypeAlias = tuple[_InputKey, ...]


class Executor:
    """`has_budget` says whether the user set `settings.memory`."""

    def __init__(
        self, group: Group, graph: Graph, settings: Settings, config: SessionConfig, has_budget: bool
    ) -> None:
        self.group, self.graph, self.settings, self.config = group, graph, settings, config
        self._has_budget = has_budget
        self._shaping = shaping_inputs(graph)
        self._planned = functools.lru_cache(maxsize=8)(functools.partial(_plan, graph, settings))
        self._runners: dict[Schedule, Runner] = {}

    def schedule(self, given: Mapping[str, Any]) -> Schedule:
        """Return the schedule, given a shape, tensor or array for each input's name. Not collective."""
        return self._planned(self._described(given))

    def run(
        self, tensors: dict[str, ShardedTensor], progress: Callable[[float], None] | None = None
    ) -> tuple[ShardedTensor, ...]:
        """Run the model on inputs that have been checked.

        Collective. `progress` is called with each further fraction of the work that is done.
        """
        context = self.group.context
        known = {
            name: tensor.gather() if self.decides_shapes(name, tensor) else tensor
            for name, tensor in tensors.items()
        }
        with propagate_errors(context, "SplitModel") as agreement:
            schedule = self._planned(key := self._described(known))
            runner = self._runner(schedule)
            stored: dict[str, LocalBlocks] = {
                name: [(tensor.layout.place(tensor.shape), blocks.on_host(tensor.local))]
                for name, tensor in tensors.items()
            }
            agreement.update(parameters=tuple(each.data for each in key))
        runner.run(schedule, stored, progress)
        device = next((tensor.device for tensor in tensors.values()), "cpu")
        return tuple(
            self._result(schedule, place, stored, tensors, device) for place in range(len(self.graph.outputs))
        )

    def decides_shapes(self, name: str, tensor: ValueInfo | ShardedTensor) -> bool:
        """Return whether a plan needs the values of this input."""
        return (
            name in self._shaping and len(tensor.shape) <= 2 and math.prod(tensor.shape) <= _MAX_SHAPING_SIZE
        )

    def _described(self, given: Mapping[str, Any]) -> _Inputs:
        fixed = {spec.name: shape for spec in self.graph.inputs if (shape := fixed_shape(spec)) is not None}
        require_all(self.graph, given := fixed | dict(given))
        described = []
        for spec in self.graph.inputs:
            each: Any = given[spec.name]
            is_tensor = hasattr(each, "shape") and hasattr(each, "dtype")
            value = (
                ValueInfo(tuple(each.shape), each.dtype)
                if is_tensor
                else ValueInfo(as_shape(each), spec.dtype)
            )
            check_input(spec, value)
            if not self.decides_shapes(spec.name, value):
                described.append(_InputKey(value, None))
            elif isinstance(each, np.ndarray | np.generic):
                described.append(_InputKey(value, each.tobytes()))
            else:
                raise ArgumentError(
                    f"The values of input {spec.name!r} decide the model's shapes.\n"
                    "Give it as a NumPy array, in place of its shape."
                )
        return tuple(described)

    def _runner(self, schedule: Schedule) -> Runner:
        """Return the runner of a schedule.

        Only the last two are kept, because their sessions hold weights.
        """
        if not (runner := self._runners.pop(schedule, None)):
            self._warn_of_memory(schedule)
            runner = Runner(self.group, self.config, schedule)
            runner.keep_weights()
        self._runners = dict(list(self._runners.items())[-1:]) | {schedule: runner}
        return runner

    def _warn_of_memory(self, schedule: Schedule) -> None:
        budget = show_bytes(self.settings.memory)
        if schedule.peak_memory > self.settings.memory:
            warn_user(
                f"A rank will need about {show_bytes(schedule.peak_memory)} for this input, "
                f"but may use {budget}.\n"
                "Use more ranks or another mode, or stream it from a file with `hpcparallel infer`."
            )
        elif schedule.unknown and self._has_budget:
            warn_user(f"{describe_unknown(schedule.unknown)}\nSo a rank may use more than its {budget}.")

    def _result(
        self,
        schedule: Schedule,
        place: int,
        stored: dict[str, LocalBlocks],
        inputs: dict[str, ShardedTensor],
        device: str,
    ) -> ShardedTensor:
        name = self.graph.outputs[place]
        layout, is_new = schedule.layout(name), name not in self.graph.outputs[:place]
        if name in inputs:
            return inputs[name].redistribute(layout)
        if schedule.values.is_constant(name):
            shape, block, is_new = schedule.values[name].shape, schedule.values.constant(name), False
        else:
            ((placement, block),) = stored[name]
            shape = placement.shape
        return ShardedTensor(
            block if is_new and device == "cpu" else blocks.copy_to(block, device), shape, layout, self.group
        )


def _plan(graph: Graph, settings: Settings, inputs: _Inputs) -> Schedule:
    known = {
        spec.name: value if data is None else np.frombuffer(data, value.dtype).reshape(value.shape)
        for spec, (value, data) in zip(graph.inputs, inputs, strict=True)
    }
    return schedule_for(Trace(graph, known), settings)
