"""`SplitModel`, an ONNX model that runs on sharded tensors."""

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
from .planning.explain import explain
from .planning.settings import CHANNEL_MODES, Settings, checked_count, checked_mode, checked_rates
from .runtime.arguments import by_name, check_input, require_all
from .runtime.executor import Executor
from .runtime.resources import share_of_node
from .value_info import ValueInfo


class SplitModel:
    """An ONNX model that is cut over the ranks of a group, and gives the result of one process.

    Collective. It needs the `onnx` extra. Every rank reads the model, and the weight files beside it.

    Parameters
    ----------
    model : str, os.PathLike, bytes or onnx.ModelProto
        The model, or its file.
    mode : {"H", "W", "N", "CIN", "COUT", "auto", None}, default "H"
        What is cut. "H" is the first spatial dimension, "W" the last, and "N" the batch. "CIN" and "COUT"
        are each convolution's input or output channels, with its weights. "auto" picks one of these for
        each input shape. None runs the model on one rank.
    rates : sequence of float, optional
        Each rank's relative share of the work. The shares are equal by default.
    tile : int, optional
        The most output indices along the cut that a rank computes at once. By default it follows from
        `memory`.
    device : str, default "cpu"
        Where this rank computes. It may differ between ranks.
    max_chain : int, optional
        The most convolutions between two exchanges. By default a cost estimate decides.
    memory : int, optional
        The bytes that a rank may use. The default is 3/4 of its share of the node's free memory. A call
        that is estimated to need more gives a warning.
    threads : int, optional
        The threads that this rank computes with. The default is its share of the node's cores. It may
        differ between ranks.
    group : Group, optional
        The ranks that run the model. The default is `world()`.

    Attributes
    ----------
    group : Group
        The ranks that run the model.

    Examples
    --------
    >>> import onnx.parser
    >>> net = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 19]>
    ...     pool (float[1, 1, h, w] x) => (float[1, 1, m, n] y) { y = MaxPool <kernel_shape = [2, 2]> (x) }
    ... ''')
    >>> model = hp.SplitModel(net, mode="H")
    >>> model(np.arange(12, dtype="f4").reshape(1, 1, 4, 3)).gather()[0, 0].tolist()
    [[4.0, 5.0], [7.0, 8.0], [10.0, 11.0]]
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
            config.require_support(graph)
            # Keep every weight, so that the files are no longer needed.
            if mode not in (*CHANNEL_MODES, "auto"):
                graph.weights.keep_all()
            chosen = dict(agreement)
            agreement.update(model=graph.source.digest)
        share = share_of_node(context)
        config.threads = threads or share.threads
        has_budget, chosen["memory"] = memory is not None, chosen["memory"] or share.memory
        self._executor = Executor(self.group, graph, Settings(**chosen), config, has_budget)

    @property
    def input_names(self) -> list[str]:
        """The names of the model's inputs, in its order."""
        return [spec.name for spec in self._executor.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the model's outputs, in its order."""
        return list(self._executor.graph.outputs)

    @property
    def threads(self) -> int:
        """The number of threads that this rank computes with."""
        return self._executor.config.threads

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that this rank keeps: in CIN and COUT, only its share after a call."""
        return self._executor.graph.weights.nbytes

    def input_layout(self, /, *shapes: Any, **named: Any) -> Any:
        """Return the layout of the inputs from which the least data moves.

        Not collective.

        Parameters
        ----------
        *shapes : sequence of int, ShardedTensor or array
            A shape or a tensor for each input, in the model's order. Inputs of fixed shape may be left out.
        **named : sequence of int, ShardedTensor or array
            The same, by the input's name.

        Returns
        -------
        Layout or tuple of Layout
            One for each input that is given, or for every input if none is.
        """
        given = by_name(self._executor.graph, shapes, named)
        schedule = self._executor.schedule(given)
        layouts = tuple(map(schedule.layout, given or self.input_names))
        return layouts[0] if len(layouts) == 1 else layouts

    def explain(self, /, *shapes: Any, **named: Any) -> str:
        """Describe the pieces, where and why the layout changes, and each rank's costs.

        Not collective.

        Parameters
        ----------
        *shapes, **named : sequence of int, ShardedTensor or array
            As in `input_layout`.

        Returns
        -------
        str
        """
        return explain(self._executor.schedule(by_name(self._executor.graph, shapes, named)))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the model.

        Collective.

        Parameters
        ----------
        *inputs : ShardedTensor or array
            The inputs in the model's order, or one dict of them by name. A tensor may have any layout. An
            array must be equal on all ranks.
        **named : ShardedTensor or array
            Inputs by name.

        Returns
        -------
        ShardedTensor or tuple of ShardedTensor
            A tuple if the model has several outputs. They are on the device of the first input.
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
