"""Reductions: each rank reduces its shard, and a plan combines the ranks' results as a pending sum."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..comm import check_collective, guard_collective, prepare
from ..comm.exchange.reductions import reduction
from ..comm.runtime.agreement import agree, fingerprint
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import DType, as_dtype
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Plan, Shape, plan
from ..layout.mesh import line_of
from ..layout.runs import indices_at
from ..layout.shapes import as_dimension, flat_index
from .operands import NumpyErrors, as_dimensions, widened
from .result_layouts import axes_of, carried, cut_dims, even_blocks
from .sharded import ShardedTensor, in_layout

_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_NO_INDEX = np.iinfo(np.intp).max


class _Outline(NamedTuple):
    """A rank's part in a reduction."""

    layout: Layout
    """Where the tensor must be: with no sum pending, and in boxes only if those can be combined."""
    elements: int
    contributes: bool
    own_shape: Shape
    combination: Plan | None
    """None if each rank's own result is complete."""


class Reducer:
    """One reduction of a tensor over `dims`, in as many passes as it takes. Its methods are collective.

    Between passes, values broadcast against `block`: the reduced dimensions are there with extent 1.
    """

    def __init__(
        self, call: str, t: ShardedTensor, axis: Any, keepdims: bool = False, dtype: DTypeLike | None = None
    ) -> None:
        """`call` is the NumPy function that tells the result's dtype."""
        with NumpyErrors(call):
            self.xp = blocks.namespace(t.device)
            self.dims = tuple(sorted(as_dimensions(axis, t.ndim)))
            self.dtype = _result_dtype(call, t.dtype, None if dtype is None else as_dtype(dtype))
            self.call, self.keepdims = call, bool(keepdims)
            self.outline = outline = _outline(call, t.layout, t.shape, self.dims, t.group.rank, t.group.size)
        self.count, self.is_total = outline.elements, len(self.dims) == t.ndim
        self.tensor = in_layout(t, outline.layout)
        self.block = self.tensor.local

    def over_ranks(self, op: str, dtype: DType, compute: Callable[[], Any]) -> Block:
        """Combine what `compute` gives. A rank with nothing to reduce skips it."""
        t, outline = self.tensor, self.outline
        with check_collective(t.group.context, self.call) as agreement:
            if outline.contributes:
                own = self.xp.asarray(compute(), dtype).reshape(outline.own_shape)
            else:
                own = blocks.empty(outline.own_shape, dtype, t.device)
                blocks.fill(own, _identity(op, dtype))
            agreement.update(self.signature())
            if outline.combination is None:
                return own
            combined = blocks.empty(own.shape, dtype, t.device)
            agreement.then(prepare(t.group.context, outline.combination, own, combined, op=op).run)
        return combined

    def signature(self) -> dict[str, Any]:
        t = self.tensor
        operand = {"shape": t.shape, "dtype": t.dtype, "layout": t.layout}
        return operand | {"axes": self.dims, "keepdims": self.keepdims, "result": self.dtype}

    def reduce(self, op: str, dtype: DType, values: Callable[[], Block] | None = None) -> Block:
        """The "sum", "prod", "min" or "max" of the elements, or of `values`, worked out in `dtype`."""

        def compute() -> Block:
            options = {"dtype": dtype} if op in ("sum", "prod") and dtype.kind != "m" else {}
            return getattr(values() if values else self.block, op)(self.dims, keepdims=True, **options)

        return self.over_ranks(op, dtype, compute)

    def result(self, values: Block, dtype: DType | None = None) -> Any:
        """A NumPy scalar if no dimension is left, else a ShardedTensor. Not collective."""
        t = self.tensor
        block = self.xp.asarray(values).astype(self.dtype if dtype is None else dtype, copy=False)
        blocks.synchronize(t.device)
        if self.is_total and not (self.keepdims and t.ndim):
            return blocks.on_host(block)[()]
        kept = [None if dim in self.dims else dim for dim in range(t.ndim)]
        origins = tuple(dim for dim in kept if self.keepdims or dim is not None)
        shape = tuple(1 if dim is None else t.shape[dim] for dim in origins)
        layout = carried(t.layout, t.shape, origins, shape)
        block = block if t.is_member else block.reshape(-1)[:0]
        return ShardedTensor(block.reshape(layout.local_shape(shape, t.group.rank)), shape, layout, t.group)


class _PreparedTotal:
    """A reduction of a host tensor to one number, kept for the next tensor of that form.

    It votes and moves exactly as `Reducer` does, so ranks may take either way.
    """

    def __init__(self, job: Reducer) -> None:
        working, outline, context = widened(job.dtype), job.outline, job.tensor.group.context
        assert outline.combination
        self.own, self.total = np.array(_identity(job.call, working), working), np.empty((), working)
        self.run = prepare(context, outline.combination, self.own, self.total, op=job.call).run
        self.reduce = _UFUNCS[job.call].reduce if outline.contributes else None
        self.working = working if job.call == "sum" else None
        self.fingerprint, self.dtype = fingerprint(job.call, job.signature()), job.dtype


def of_all(call: str, t: ShardedTensor) -> Any:
    """The "sum", "min" or "max" of all elements. A repeated call prepares nothing."""
    context, block = t.group.context, t._block
    with guard_collective(context, call):
        key = call, t.layout, t.shape, block.dtype
        if type(block) is not np.ndarray or t.layout.partial or block.dtype.kind not in "biufc":
            return _simple(Reducer(call, t, None))
        if (ready := context.prepared.get(key)) is None:
            context.prepared.add(key, ready := _PreparedTotal(Reducer(call, t, None)), 1)
        if ready.reduce:
            ready.own[()] = ready.reduce(block, None, ready.working)
        agree(context, ready.fingerprint, ready.run, context.checks)
    return ready.total[()] if ready.total.dtype is ready.dtype else ready.total.astype(ready.dtype)[()]


def total(
    a: ShardedTensor, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Any:
    return _simple(Reducer("sum", a, axis, keepdims, dtype))


def product(
    a: ShardedTensor, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Any:
    return _simple(Reducer("prod", a, axis, keepdims, dtype))


def least(a: ShardedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _simple(Reducer("min", a, axis, keepdims))


def greatest(a: ShardedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _simple(Reducer("max", a, axis, keepdims))


def any_true(a: ShardedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    job = Reducer("any", a, axis, keepdims)
    return job.result(job.over_ranks("max", job.dtype, lambda: job.block.any(job.dims)))


def all_true(a: ShardedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    job = Reducer("all", a, axis, keepdims)
    return job.result(job.over_ranks("min", job.dtype, lambda: job.block.all(job.dims)))


def mean(
    a: ShardedTensor, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Any:
    job = Reducer("mean", a, axis, keepdims, dtype)
    return job.result(_divided(job.reduce("sum", widened(job.dtype)), job.count))


def var(
    a: ShardedTensor,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    job = Reducer("var", a, axis, keepdims, dtype)
    return job.result(_variance(job, ddof))


def std(
    a: ShardedTensor,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    job = Reducer("std", a, axis, keepdims, dtype)
    return job.result(job.xp.sqrt(_variance(job, ddof)))


def argmin(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return _place_of("min", a, axis, keepdims)


def argmax(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return _place_of("max", a, axis, keepdims)


def squared_magnitude(values: Block) -> Block:
    """It may overwrite `values`."""
    if values.dtype.kind == "c":
        return values.real * values.real + values.imag * values.imag
    values *= values
    return values


def _simple(job: Reducer) -> Any:
    return job.result(job.reduce(job.call, widened(job.dtype)))


def _variance(job: Reducer, ddof: float) -> Block:
    """Two passes, summed in double precision. What rounding the mean added is taken off again."""
    dtype = job.block.dtype
    working = np.result_type(
        widened(dtype) if widened(dtype).kind in "fc" else np.float64, widened(job.dtype)
    )
    precise = np.result_type(working, np.float64)
    exact_mean = job.xp.asarray(_divided(job.reduce("sum", precise), job.count))
    centre = exact_mean.astype(working)
    squares = job.reduce("sum", np.finfo(precise).dtype, lambda: squared_magnitude(job.block - centre))
    squares = job.xp.maximum(squares - job.count * squared_magnitude(exact_mean - centre), 0)
    with NumpyErrors(job.call):
        return _divided(squares, max(job.count - ddof, 0))


def _divided(values: Block, count: float) -> Block:
    if count:
        return values / count
    warnings.warn("Too few elements to divide by: the result is not finite.", RuntimeWarning, stacklevel=2)
    with np.errstate(all="ignore"):
        return values / count


def _place_of(op: str, t: ShardedTensor, axis: int | None, keepdims: bool) -> Any:
    """The extreme first, then the lowest index among the ranks that have it. NaN beats any number."""
    job = Reducer(f"arg{op}", t, None if axis is None else as_dimension(axis, t.ndim), keepdims)
    t, block, xp = job.tensor, job.block, job.xp
    dtype = widened(block.dtype).newbyteorder("=")

    @functools.cache
    def candidates() -> tuple[Block, Any]:
        region = t.layout.place(t.shape).region_of(t.group.rank) or ()
        if job.is_total:
            place = np.unravel_index(int(getattr(block, job.call)()), block.shape)
            return block[place], flat_index(map(int, map(indices_at, region, place)), t.shape)
        (dim,) = job.dims
        places = getattr(block, job.call)(dim, keepdims=True)
        return xp.take_along_axis(block, places, dim), indices_at(region[dim], places)

    def winners() -> Block:
        values, indices = candidates()
        return xp.where((values == extreme) | (values != values), indices, _NO_INDEX)

    extreme = job.over_ranks(op, dtype, lambda: candidates()[0])
    return job.result(job.over_ranks("min", job.dtype, winners))


@functools.lru_cache(maxsize=256)
def _result_dtype(call: str, dtype: DType, asked: DType | None) -> DType:
    kinds = {"sum": "m", "mean": "m"}.get(call, "" if call in ("prod", "var", "std") else "mM")
    if widened(dtype).kind not in "biufc" + kinds:
        raise UnsupportedError(f"Values of dtype {dtype} have no {call}. Convert them to a numeric dtype.")
    options = {} if asked is None else {"dtype": asked}
    result: DType = getattr(np, call)(np.ones(1, dtype), keepdims=True, **options).dtype
    reduction("max", result)
    return result


@functools.lru_cache(maxsize=256)
def _outline(
    call: str, layout: Layout, shape: Shape, dims: tuple[int, ...], rank: int, ranks: int
) -> _Outline:
    count = math.prod(shape[dim] for dim in dims)
    if not count and call in ("min", "max", "argmin", "argmax"):
        raise ArgumentError(f"Axes {dims} of shape {shape} have no elements, and so no {call}.")
    is_total, is_cut = len(dims) == len(shape), bool(cut_dims(layout, shape) & set(dims))
    if layout.boxes is not None and is_cut and not is_total:
        return _outline(call, even_blocks(layout.mesh, shape, range(len(shape))), shape, dims, rank, ranks)
    layout = layout.resolved()
    held = layout.local_shape(shape, rank)
    if is_total:  # all ranks take part, but of several replicas only one may count
        contributes = 0 not in held and layout.place(shape).copy_of(rank) == 0
        addends = Layout(line_of(range(ranks)), partial="x")
        return _Outline(layout, count, contributes, (), plan((), addends, addends.resolved()))
    combination = None
    if is_cut:
        cuts = [None if dim in dims else layout.cut(dim) for dim in range(len(shape))]
        addends = Layout(layout.mesh, *cuts, partial=axes_of(*map(layout.cut, dims)))
        combination = plan(_collapsed(shape, dims), addends, addends.resolved())
    return _Outline(layout, count, 0 not in held, _collapsed(held, dims), combination)


def _collapsed(shape: Shape, dims: tuple[int, ...]) -> Shape:
    return tuple(1 if dim in dims else extent for dim, extent in enumerate(shape))


def _identity(op: str, dtype: DType) -> Any:
    """The value that changes nothing."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind in "fc":
        end = np.inf if op == "min" else -np.inf
        return complex(end, end) if dtype.kind == "c" else end
    if dtype.kind in "mM":  # the lowest integer is NaT
        return np.array(_NO_INDEX if op == "min" else -_NO_INDEX, np.int64).view(dtype)
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
