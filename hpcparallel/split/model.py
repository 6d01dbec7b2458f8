"""SplitModel: an ONNX model that runs on sharded tensors."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from ..comm.groups import Group, as_group
from ..device import blocks
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout
from ..layout.mesh import line_of
from ..layout.shapes import as_shape
from ..tensor import ShardedTensor
from ..tensor.sharded import resolved
from .arguments import by_name, check_input, fixed_shape, require_all
from .choosing import schedule_for
from .explaining import explain
from .graph import Graph
from .resources import share_of_node
from .running import Runner, Stored
from .schedules import Schedule
from .sessions import Engine, check_graph
from .settings import CHANNEL_MODES, Settings, checked_count, checked_mode, checked_rates
from .spans import Value
from .tracing import Trace, shaping_inputs

# An input that decides shapes, such as the pads of a Pad, has at most a few numbers for each dimension.
_LARGEST_SHAPING = 64


class _Given(NamedTuple):
    """An input as far as a plan depends on it."""

    value: Value
    data: bytes | None


_Inputs: TypeAlias = tuple[_Given, ...]


class SplitModel:
    """An ONNX model cut over the ranks of a group, with the result of one process. Making it is collective.

    `mode` is what is cut: "N" the batch, "H" the first spatial dimension, "W" the last, "CIN" and "COUT" each
    convolution's input or output channels with its weights. "auto" picks one for each input shape, and None
    runs the model on one rank. `rates` gives each rank's share.

    `tile` is the most output indices along the cut that a rank computes at once, and `max_chain` the most
    convolutions between two exchanges. `memory` is the bytes that a rank may use, by default most of its
    share of what its node has free. `device` and `threads` may differ between ranks.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto,
        *,
        mode: str | None = "H",
        rates: Sequence[float] | None = None,
        tile: int | None = None,
        device: str = "cpu",
        max_chain: int | None = None,
        memory: int | None = None,
        threads: int | None = None,
        group: Group | None = None,
    ) -> None:
        self.group = as_group(group)
        link = self.group.link
        with link.sharing_errors("SplitModel") as facts:
            facts.update(
                mode=checked_mode(mode),
                rates=checked_rates(rates, link.size),
                tile=checked_count(tile, "tile"),
                max_chain=checked_count(max_chain, "max_chain"),
                memory=checked_count(memory, "memory, in bytes,"),
            )
            self._engine, threads = Engine(device), checked_count(threads, "threads")
            self._graph = Graph(model)
            check_graph(self._graph)
            if mode not in (*CHANNEL_MODES, "auto"):  # then the files are no longer needed
                self._graph.weights.keep_all()
            chosen = dict(facts)
            facts.update(model=self._graph.source.digest)
        share = share_of_node(link)
        self._engine.threads = threads or share.threads
        chosen["memory"] = chosen["memory"] or share.memory
        self._settings = Settings(**chosen)
        self._shaping = shaping_inputs(self._graph)
        self._schedule = functools.lru_cache(maxsize=8)(functools.partial(_plan, self._graph, self._settings))
        self._runners: dict[Schedule, Runner] = {}

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return list(self._graph.outputs)

    @property
    def threads(self) -> int:
        """How many threads this rank computes with. Not collective."""
        return self._engine.threads

    @property
    def weight_bytes(self) -> int:
        """The weights that this rank keeps. In CIN and COUT, a call leaves it its share. Not collective."""
        return self._graph.weights.nbytes

    def input_layout(self, /, *shapes: Any, **named: Any) -> Any:
        """The layout from which least data moves, or a tuple of them for several shapes. Not collective.

        Give a shape or a tensor for each input. Those of fixed shape may be left out.
        """
        given = by_name(self._graph, shapes, named)
        schedule = self._schedule(self._described(given))
        layouts = tuple(map(schedule.layout, given or self.input_names))
        return layouts[0] if len(layouts) == 1 else layouts

    def explain(self, /, *shapes: Any, **named: Any) -> str:
        """Describe the pieces, where and why the layout changes, and each rank's costs. Not collective."""
        return explain(self._schedule(self._described(by_name(self._graph, shapes, named))))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The output as a ShardedTensor, or a tuple of them if the model has several. Collective.

        An input is a ShardedTensor in any layout, or an array that is equal on all ranks. Inputs come in
        the model's order, by name, or as one dict. Results are on the device of the first input.
        """
        link = self.group.link
        with link.agreeing("SplitModel") as facts:
            given = by_name(self._graph, inputs, named)
            require_all(self._graph, given)
            tensors = {name: self._as_tensor(name, tensor) for name, tensor in given.items()}
            for port in self._graph.inputs:
                check_input(port, Value(tensors[port.name].shape, tensors[port.name].dtype))
            described = tuple((tensor.shape, tensor.layout) for tensor in tensors.values())
            facts.update(model=self._graph.source.digest, settings=self._settings, inputs=described)
        results = self._run({name: resolved(tensor) for name, tensor in tensors.items()})
        return results[0] if len(results) == 1 else results

    def _run(
        self, tensors: dict[str, ShardedTensor], progress: Callable[[float], None] | None = None
    ) -> tuple[ShardedTensor, ...]:
        link = self.group.link
        known = {
            name: tensor.gather() if self._shapes_others(name, tensor) else tensor
            for name, tensor in tensors.items()
        }
        with link.sharing_errors("SplitModel") as facts:
            schedule = self._schedule(key := self._described(known))
            runner = self._runner(schedule)
            stored: dict[str, Stored] = {
                name: [(tensor.layout.place(tensor.shape), blocks.on_host(tensor.local))]
                for name, tensor in tensors.items()
            }
            facts.update(parameters=tuple(each.data for each in key))
        runner.run(schedule, stored, progress)
        device = next((tensor.device for tensor in tensors.values()), "cpu")
        return tuple(
            self._result(schedule, place, stored, tensors, device)
            for place in range(len(self._graph.outputs))
        )

    def __repr__(self) -> str:
        return f"<SplitModel {self.input_names} -> {self.output_names}, mode {self._settings.mode}>"

    def _as_tensor(self, name: str, given: Any) -> ShardedTensor:
        if isinstance(given, np.generic) or blocks.is_block(given):
            block = blocks.as_block(given)
            return ShardedTensor(block, block.shape, Layout(line_of(self._settings.ranks)), self.group)
        if not isinstance(given, ShardedTensor):
            raise UnsupportedError(
                f"Input {name!r} must be a ShardedTensor or an array, not a {type(given).__name__}."
            )
        if given.group is not self.group:
            raise ArgumentError(
                f"Input {name!r} is on another group than the model.\nGive both the same group=."
            )
        return given

    def _shapes_others(self, name: str, tensor: Value | ShardedTensor) -> bool:
        return (
            name in self._shaping and len(tensor.shape) <= 2 and math.prod(tensor.shape) <= _LARGEST_SHAPING
        )

    def _described(self, given: Mapping[str, Any]) -> _Inputs:
        """From shapes, tensors and arrays."""
        fixed = {port.name: shape for port in self._graph.inputs if (shape := fixed_shape(port)) is not None}
        require_all(self._graph, given := fixed | dict(given))
        described = []
        for port in self._graph.inputs:
            each: Any = given[port.name]
            is_tensor = hasattr(each, "shape") and hasattr(each, "dtype")
            value = Value(tuple(each.shape), each.dtype) if is_tensor else Value(as_shape(each), port.dtype)
            check_input(port, value)
            if not self._shapes_others(port.name, value):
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
            runner = Runner(self.group.link, self._engine, schedule)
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
        name = self._graph.outputs[place]
        layout, is_new = schedule.layout(name), name not in self._graph.outputs[:place]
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
