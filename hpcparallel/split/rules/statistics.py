"""Statistics across the cut. Each tile gives a partial result, and only those cross ranks.

These operators are the runtime's own: planning/lowering.py writes a model's operators in terms of them. A
tile sums short runs in the tensor's dtype, and everything after that is in float64.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
import onnx

from ...dtypes import Array
from ...layout import Shape
from ...layout.boxes import shape_of
from ...layout.placement import Box
from ..areas import Spans
from ..graph.builder import TileBuilder
from ..graph.nodes import OWN_DOMAIN
from ..value_info import ValueInfo
from .base import Rule, Sources, each

Allreduce: TypeAlias = Callable[[Array, str], Array]

# A tile reduces at least this many elements to one, so that what it returns is small.
_SHORTEST_RUN = 64


class Statistic(Rule):
    """A reduction over `axes` whose work is divided like its input, and whose results every rank holds."""

    messages = 1
    """How many arrays like `total` the ranks combine."""

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.node.get("axes"))

    @property
    def domain(self) -> ValueInfo:
        return self.input(0)

    @cached_property
    def total(self) -> ValueInfo:
        """An array with one number for each set of elements that is reduced."""
        shape = tuple(1 if dim in self.axes else extent for dim, extent in enumerate(self.domain.shape))
        return ValueInfo(shape, np.dtype(np.float64))

    def sources(self, dim: int) -> Sources | None:
        return {0: dim}

    def start(self) -> Array:
        """Return a rank's state before its first tile."""
        raise NotImplementedError

    def add(self, state: Array, box: Box, partial: Array) -> None:
        """Add the result of the tile that read `box`."""
        raise NotImplementedError

    def finish(self, state: Array, allreduce: Allreduce) -> list[Array]:
        """Combine the ranks' states, and return the outputs. Collective."""
        raise NotImplementedError

    def _run_axes(self, box: Box) -> list[int]:
        """Return the axes that a tile reduces: the last ones, as few as make a run."""
        shape, first = shape_of(box), len(self.axes) - 1
        while first and math.prod(shape[axis] for axis in self.axes[first:]) < _SHORTEST_RUN:
            first -= 1
        return list(self.axes[first:])

    def _place(self, box: Box) -> tuple[slice, ...]:
        return tuple(slice(None) if dim in self.axes else slice(*span) for dim, span in enumerate(box))


class Total(Statistic):
    """A sum, mean, minimum or maximum."""

    def infer(self) -> list[ValueInfo] | None:
        self.kind = self.node.get("kind")
        self._combine = {"min": np.minimum, "max": np.maximum}.get(self.kind, np.add)
        return [ValueInfo(tuple(self.node.get("shape")), self.domain.dtype)]

    @cached_property
    def total(self) -> ValueInfo:
        total = super().total
        return total if self._combine is np.add else total._replace(dtype=self.domain.dtype)

    @property
    def scratch(self) -> int:
        return 0 if self.domain.dtype.kind == "f" else 8 * math.prod(self.domain.shape)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        (local,), axes = self.taken(tile, spans), self._run_axes(self.domain.box(spans))
        if self._combine is not np.add:
            return [tile.reduce(f"Reduce{self.kind.title()}", local, axes)]
        if self.domain.dtype.kind != "f":
            local = tile.add("Cast", local, to=onnx.TensorProto.DOUBLE)
        return [tile.reduce("ReduceSum", local, axes)]

    def start(self) -> Array:
        shape, dtype = self.total
        least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.full(shape, {"min": most, "max": least}.get(self.kind, 0), dtype)

    @np.errstate(all="ignore")
    def add(self, state: Array, box: Box, partial: Array) -> None:
        own = state[self._place(box)]
        self._combine(own, self._combine.reduce(partial, self.axes, state.dtype, keepdims=True), out=own)

    @np.errstate(all="ignore")
    def finish(self, state: Array, allreduce: Allreduce) -> list[Array]:
        shape, dtype = self.output
        result = allreduce(state, "sum" if self._combine is np.add else self.kind)
        if self.kind == "mean":
            result = result / math.prod(self.domain.shape[axis] for axis in self.axes)
        if dtype.kind != "f" and self._combine is np.add:  # ONNX Runtime saturates, too
            limits = np.iinfo(dtype)
            result = np.clip(result, limits.min, np.nextafter(limits.max + 1.0, 0))
        return [result.astype(dtype).reshape(shape)]


class Moments(Statistic):
    """The mean and variance, as the numbers with which `(x - centre) * factor + offset` is normalised.

    The offset makes up for the rounding of the centre. With `groups`, neighbouring channels share their
    moments. Only deviations from a mean are ever squared, so a large mean does no harm.
    """

    messages = 3

    def infer(self) -> list[ValueInfo] | None:
        return [ValueInfo(self.total.shape, self.domain.dtype)] * 3

    @property
    def work(self) -> float:
        return 3 * super().work

    @property
    def scratch(self) -> int:
        return 2 * self.domain.nbytes

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        (local,), axes = self.taken(tile, spans), self._run_axes(self.domain.box(spans))
        centre = tile.reduce("ReduceMean", local, axes)
        deviation = tile.add("Sub", local, centre)
        # ReduceSumSquare has no vectorised kernel.
        sums = (
            tile.reduce("ReduceSum", term, axes)
            for term in (deviation, tile.add("Mul", deviation, deviation))
        )
        return [tile.join([centre, *sums], axes[-1])]

    def start(self) -> Array:
        return np.zeros((3, *self.total.shape))

    @np.errstate(all="ignore")
    def add(self, state: Array, box: Box, partial: Array) -> None:
        axes = self._run_axes(box)
        count = math.prod(shape_of(box)[axis] for axis in axes)
        centre, first, second = np.split(partial.astype(np.float64), 3, axes[-1])
        runs = np.full_like(centre, count), centre + first / count, second - first * first / count
        tile = _pooled(np.stack(runs), lambda terms: terms.sum(self.axes, keepdims=True))
        own = state[:, *self._place(box)]
        own[...] = _pooled(np.stack([own, tile], 1), lambda terms: terms.sum(0))

    @np.errstate(all="ignore")
    def finish(self, state: Array, allreduce: Allreduce) -> list[Array]:
        shape, dtype = self.output
        state = _pooled(state, lambda terms: allreduce(terms, "sum"))
        if groups := self.node.get("groups"):
            grouped: Shape = (3, shape[0], groups, -1)
            state = _pooled(state.reshape(grouped), lambda terms: terms.sum(-1, keepdims=True))
            state = state.repeat(shape[1] // groups, -1).reshape(3, *shape)
        count, mean, squares = state
        factor = 1 / np.sqrt(np.maximum(squares, 0) / count + self.node.get("epsilon"))
        centre = mean.astype(dtype)
        return [centre, factor.astype(dtype), ((centre - mean) * factor).astype(dtype)]


def _pooled(parts: Array, total: Callable[[Array], Array]) -> Array:
    """Return the count, mean and sum of squared deviations of a union, given those of its parts.

    `total` sums over the parts.
    """
    counts, means, squares = parts
    count = total(counts)
    mean = total(counts * means) / np.maximum(count, 1)
    return np.stack([count, mean, total(squares + counts * (means - mean) ** 2)])


RULES = each("Total", Total, OWN_DOMAIN) | each("Moments", Moments, OWN_DOMAIN)
