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
from .base import Rule, Sources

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
    """A sum or a mean."""

    def infer(self) -> list[ValueInfo] | None:
        return [ValueInfo(tuple(self.node.get("shape")), self.domain.dtype)]

    @property
    def scratch(self) -> int:
        return 0 if self.domain.dtype.kind == "f" else 8 * math.prod(self.domain.shape)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        (local,), axes = self.taken(tile, spans), self._run_axes(self.domain.box(spans))
        if self.domain.dtype.kind != "f":
            local = tile.add("Cast", local, to=onnx.TensorProto.DOUBLE)
        return [tile.reduce("ReduceSum", local, axes)]

    def start(self) -> Array:
        return np.zeros(self.total.shape)

    @np.errstate(all="ignore")
    def add(self, state: Array, box: Box, partial: Array) -> None:
        state[self._place(box)] += partial.sum(self.axes, state.dtype, keepdims=True)

    @np.errstate(all="ignore")
    def finish(self, state: Array, allreduce: Allreduce) -> list[Array]:
        (shape, dtype), result = self.output, allreduce(state, "sum")
        if self.node.get("kind") == "mean":
            result = result / math.prod(self.domain.shape[axis] for axis in self.axes)
        if dtype.kind != "f":  # ONNX Runtime saturates, too
            limits = np.iinfo(dtype)
            result = np.clip(result, limits.min, np.nextafter(limits.max + 1.0, 0))
        return [result.astype(dtype).reshape(shape)]


class Extreme(Statistic):
    """A minimum or a maximum, which skips NaNs unless there is nothing else.

    ONNX Runtime's kernels skip most NaNs, but which ones depends on where a tile starts. So they are masked.
    """

    def infer(self) -> list[ValueInfo] | None:
        dtype, self._kind = self.domain.dtype, self.node.get("kind")
        self._has_nans = dtype.kind == "f"
        least, most = (-np.inf, np.inf) if self._has_nans else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        self._combine: np.ufunc = np.fmin if self._kind == "min" else np.fmax
        self._neutral: float = most if self._kind == "min" else least
        self.messages = 1 + self._has_nans
        return [ValueInfo(tuple(self.node.get("shape")), dtype)]

    @cached_property
    def total(self) -> ValueInfo:
        return super().total._replace(dtype=self.domain.dtype)

    @property
    def scratch(self) -> int:
        return 3 * self.domain.nbytes * self._has_nans

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        (local,), axes = self.taken(tile, spans), self._run_axes(self.domain.box(spans))
        terms = [local]
        if self._has_nans:
            neutral = tile.literal(self._neutral, self.domain.dtype)
            terms.insert(0, tile.add("Where", tile.add("IsNaN", local), neutral, local))
        op = f"Reduce{self._kind.title()}"
        return [tile.join([tile.reduce(op, term, axes) for term in terms], axes[-1])]

    def start(self) -> Array:
        return np.full(self.total.shape, np.nan if self._has_nans else self._neutral, self.total.dtype)

    def add(self, state: Array, box: Box, partial: Array) -> None:
        if self._has_nans:
            masked, plain = np.split(partial, 2, self.axes[-1])
            partial = np.where(masked == self._neutral, plain, masked)
        own = state[self._place(box)]
        self._combine(own, self._combine.reduce(partial, self.axes, keepdims=True), out=own)

    def finish(self, state: Array, allreduce: Allreduce) -> list[Array]:
        is_empty = np.isnan(state)
        result = allreduce(np.where(is_empty, self._neutral, state).astype(state.dtype), self._kind)
        if self._has_nans:
            result = np.where(allreduce(is_empty.astype(state.dtype), "min"), np.nan, result)
        return [result.reshape(self.output.shape)]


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


RULES: dict[str, type[Rule]] = {f"{OWN_DOMAIN}.{rule.__name__}": rule for rule in (Total, Extreme, Moments)}
