"""SplitModel: an ONNX model that runs on sharded tensors."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..comm import Group, as_group, check_collective, propagate_errors
from ..device import blocks
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout
from ..layout.mesh import line_of
from ..tensor import ShardedTensor
from ..tensor.sharded import resolved
from .graph.nodes import Graph
from .graph.sessions import SessionConfig, check_graph
from .intervals import ValueInfo
from .planning.explain import explain
from .planning.settings import CHANNEL_MODES, Settings, checked_count, checked_mode, checked_rates
from .runtime.arguments import by_name, check_input, require_all
from .runtime.executor import Executor
from .runtime.resources import share_of_node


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
        context = self.group.context
        with propagate_errors(context, "SplitModel") as agreement:
            agreement.update(
                mode=checked_mode(mode),
                rates=checked_rates(rates, context.size),
                tile=checked_count(tile, "tile"),
                max_chain=checked_count(max_chain, "max_chain"),
                memory=checked_count(memory, "memory, in bytes,"),
            )
            config, threads = SessionConfig(device), checked_count(threads, "threads")
            graph = Graph(model)
            check_graph(graph)
            if mode not in (*CHANNEL_MODES, "auto"):  # then the files are no longer needed
                graph.weights.keep_all()
            chosen = dict(agreement)
            agreement.update(model=graph.source.digest)
        share = share_of_node(context)
        config.threads = threads or share.threads
        chosen["memory"] = chosen["memory"] or share.memory
        self._executor = Executor(self.group, graph, Settings(**chosen), config)

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self._executor.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return list(self._executor.graph.outputs)

    @property
    def threads(self) -> int:
        """How many threads this rank computes with. Not collective."""
        return self._executor.config.threads

    @property
    def weight_bytes(self) -> int:
        """The weights that this rank keeps. In CIN and COUT, a call leaves it its share. Not collective."""
        return self._executor.graph.weights.nbytes

    def input_layout(self, /, *shapes: Any, **named: Any) -> Any:
        """The layout from which least data moves, or a tuple of them for several shapes. Not collective.

        Give a shape or a tensor for each input. Those of fixed shape may be left out.
        """
        given = by_name(self._executor.graph, shapes, named)
        schedule = self._executor.schedule(given)
        layouts = tuple(map(schedule.layout, given or self.input_names))
        return layouts[0] if len(layouts) == 1 else layouts

    def explain(self, /, *shapes: Any, **named: Any) -> str:
        """Describe the pieces, where and why the layout changes, and each rank's costs. Not collective."""
        return explain(self._executor.schedule(by_name(self._executor.graph, shapes, named)))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The output as a ShardedTensor, or a tuple of them if the model has several. Collective.

        An input is a ShardedTensor in any layout, or an array that is equal on all ranks. Inputs come in
        the model's order, by name, or as one dict. Results are on the device of the first input.
        """
        graph = self._executor.graph
        with check_collective(self.group.context, "SplitModel") as agreement:
            given = by_name(graph, inputs, named)
            require_all(graph, given)
            tensors = {name: self._as_tensor(name, tensor) for name, tensor in given.items()}
            for spec in graph.inputs:
                check_input(spec, ValueInfo(tensors[spec.name].shape, tensors[spec.name].dtype))
            described = tuple((tensor.shape, tensor.layout) for tensor in tensors.values())
            agreement.update(model=graph.source.digest, settings=self._executor.settings, inputs=described)
        with check_collective(self.group.context, "the end of SplitModel"):
            results = self._executor.run({name: resolved(tensor) for name, tensor in tensors.items()})
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<SplitModel {self.input_names} -> {self.output_names}, mode {self._executor.settings.mode}>"

    def _as_tensor(self, name: str, given: Any) -> ShardedTensor:
        if isinstance(given, np.generic) or blocks.is_block(given):
            block = blocks.as_block(given)
            return ShardedTensor(
                block, block.shape, Layout(line_of(self._executor.settings.ranks)), self.group
            )
        if not isinstance(given, ShardedTensor):
            raise UnsupportedError(
                f"Input {name!r} must be a ShardedTensor or an array, not a {type(given).__name__}."
            )
        if given.group is not self.group:
            raise ArgumentError(
                f"Input {name!r} is on another group than the model.\nGive both the same group=."
            )
        return given
