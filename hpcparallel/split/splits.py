"""The inside of a SplitModel: a schedule for each input shape, and the runners of the latest."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..comm import Group, propagate_errors
from ..device import blocks
from ..errors import ArgumentError
from ..layout.shapes import as_shape
from ..tensor import ShardedTensor
from .arguments import check_input, fixed_shape, require_all
from .choosing import schedule_for
from .graph import Graph
from .running import Runner, Stored
from .schedules import Schedule
from .sessions import Engine
from .settings import Settings
from .spans import Value
from .tracing import Trace, shaping_inputs

# An input that decides shapes, such as the pads of a Pad, has at most a few numbers for each dimension.
_LARGEST_SHAPING = 64


class _Given(NamedTuple):
    """An input as far as a plan depends on it."""

    value: Value
    data: bytes | None


_Inputs: TypeAlias = tuple[_Given, ...]


class Split:
    def __init__(self, group: Group, graph: Graph, settings: Settings, engine: Engine) -> None:
        self.group, self.graph, self.settings, self.engine = group, graph, settings, engine
        self._shaping = shaping_inputs(graph)
        self._planned = functools.lru_cache(maxsize=8)(functools.partial(_plan, graph, settings))
        self._runners: dict[Schedule, Runner] = {}

    def schedule(self, given: Mapping[str, Any]) -> Schedule:
        """For a shape, tensor or array by the name of each input. Not collective."""
        return self._planned(self._described(given))

    def run(
        self, tensors: dict[str, ShardedTensor], progress: Callable[[float], None] | None = None
    ) -> tuple[ShardedTensor, ...]:
        """Collective. The inputs have been checked. `progress` is told each fraction of the work done."""
        context = self.group.context
        known = {
            name: tensor.gather() if self.shapes_others(name, tensor) else tensor
            for name, tensor in tensors.items()
        }
        with propagate_errors(context, "SplitModel") as agreement:
            schedule = self._planned(key := self._described(known))
            runner = self._runner(schedule)
            stored: dict[str, Stored] = {
                name: [(tensor.layout.place(tensor.shape), blocks.on_host(tensor.local))]
                for name, tensor in tensors.items()
            }
            agreement.update(parameters=tuple(each.data for each in key))
        runner.run(schedule, stored, progress)
        device = next((tensor.device for tensor in tensors.values()), "cpu")
        return tuple(
            self._result(schedule, place, stored, tensors, device) for place in range(len(self.graph.outputs))
        )

    def shapes_others(self, name: str, tensor: Value | ShardedTensor) -> bool:
        """Whether a plan needs the values of this input."""
        return (
            name in self._shaping and len(tensor.shape) <= 2 and math.prod(tensor.shape) <= _LARGEST_SHAPING
        )

    def _described(self, given: Mapping[str, Any]) -> _Inputs:
        fixed = {port.name: shape for port in self.graph.inputs if (shape := fixed_shape(port)) is not None}
        require_all(self.graph, given := fixed | dict(given))
        described = []
        for port in self.graph.inputs:
            each: Any = given[port.name]
            is_tensor = hasattr(each, "shape") and hasattr(each, "dtype")
            value = Value(tuple(each.shape), each.dtype) if is_tensor else Value(as_shape(each), port.dtype)
            check_input(port, value)
            if not self.shapes_others(port.name, value):
                described.append(_Given(value, None))
            elif isinstance(each, np.ndarray | np.generic):
                described.append(_Given(value, each.tobytes()))
            else:
                raise ArgumentError(
                    f"The values of input {port.name!r} decide the model's shapes.\n"
                    "Give it as a NumPy array, in place of its shape."
                )
        return tuple(described)

    def _runner(self, schedule: Schedule) -> Runner:
        """Sessions hold weights, so only those of the last two shapes are kept."""
        if not (runner := self._runners.pop(schedule, None)):
            runner = Runner(self.group.context, self.engine, schedule)
            runner.keep_weights()
        self._runners = dict(list(self._runners.items())[-1:]) | {schedule: runner}
        return runner

    def _result(
        self,
        schedule: Schedule,
        place: int,
        stored: dict[str, Stored],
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
        port.name: value if data is None else np.frombuffer(data, value.dtype).reshape(value.shape)
        for port, (value, data) in zip(graph.inputs, inputs, strict=True)
    }
    return schedule_for(Trace(graph, known), settings)
