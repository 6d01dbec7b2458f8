"""Reductions: each rank reduces its shard, and a plan combines the ranks' results as a pending sum."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...comm import check_collective, guard_collective, prepare
from ...comm.exchange.reductions import reduction
from ...comm.runtime.agreement import agree, fingerprint
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import DType, accumulation_dtype, as_dtype
from ...errors import ArgumentError, UnsupportedError
from ...layout import Layout, Plan, Shape, plan
from ...layout.mesh import line_of
from ...layout.propagation import axes_of, cut_dims, even_blocks, propagate_layout
from ..sharded import ShardedTensor, in_layout
from .operands import NumpyErrors, as_dimensions, namespace_for
from .tiles import reduce_tiles

UFUNC_OF_OP = {"sum": np.add, "min": np.minimum, "max": np.maximum}
LARGEST_INDEX = np.iinfo(np.intp).max


class _ReductionPlan(NamedTuple):
    """One rank's part in a reduction."""

    layout: Layout
    """The layout to reduce in. It has no sum pending, and has boxes only if that works."""
    elements: int
    contributes: bool
    own_shape: Shape
    combination: Plan | None
    """None if each rank's own result is complete."""


class Reducer:
    """One reduction of a tensor over `dims`, in one pass or several. Its methods are collective.

    The result of a pass keeps the reduced dimensions with extent 1, so it broadcasts against `block`.
    """

    def __init__(
        self, call: str, t: ShardedTensor, axis: Any, keepdims: bool = False, dtype: DTypeLike | None = None
    ) -> None:
        """`call` names the NumPy function that gives the result's dtype."""
        with NumpyErrors(call):
            self.xp = namespace_for(call, t.device, t)
            self.dims = tuple(sorted(as_dimensions(axis, t.ndim)))
            self.dtype = _result_dtype(call, t.dtype, None if dtype is None else as_dtype(dtype))
            self.call, self.keepdims = call, bool(keepdims)
            self.outline = outline = _plan_reduction(
                call, t.layout, t.shape, self.dims, t.group.rank, t.group.size
            )
        self.count, self.is_total = outline.elements, len(self.dims) == t.ndim
        self.tensor = in_layout(t, outline.layout)
        self.block = self.tensor.local

    def over_ranks(self, op: str, dtype: DType, compute: Callable[[], Any]) -> Block:
        """Combine the ranks' results of `compute` by `op`. A rank with nothing to reduce skips `compute`."""
        t, outline = self.tensor, self.outline
        with check_collective(t.group.context, self.call) as agreement:
            if outline.contributes:
                own = self.xp.asarray(compute(), dtype).reshape(outline.own_shape)
            else:
                own = blocks.empty(outline.own_shape, dtype, t.device)
                blocks.fill(own, identity_of(op, dtype))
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
        """Return the "sum", "prod", "min" or "max" of the elements, or of `values`, computed in `dtype`."""

        def compute() -> Block:
            block = values() if values else self.block
            if op == "sum" and block.dtype == bool and self.xp is np:
                return count_true(block, self.dims)
            options = {"dtype": dtype} if op in ("sum", "prod") and dtype.kind != "m" else {}
            return getattr(block, op)(self.dims, keepdims=True, **options)

        return self.over_ranks(op, dtype, compute)

    def reduce_in_tiles(self, op: str, dtype: DType, reduce: Callable[..., Block], *earlier: Block) -> Block:
        """Combine by `op` what `reduce` makes of each tile of the shard, which is all that it holds at once.

        `reduce` keeps `dims` with extent 1. It also gets its part of the `earlier` passes' results.
        """

        def compute() -> Block:
            kept = (each.reshape(_collapsed(self.block.shape, self.dims)) for each in earlier)
            return reduce_tiles(UFUNC_OF_OP[op], self.dims, dtype, reduce, self.block, *kept)

        return self.over_ranks(op, dtype, compute)

    def result(self, values: Block, dtype: DType | None = None) -> Any:
        """Return `values` as a ShardedTensor, or a NumPy scalar if no dimension is left. Not collective."""
        t = self.tensor
        block = self.xp.asarray(values).astype(self.dtype if dtype is None else dtype, copy=False)
        blocks.synchronize(t.device)
        if self.is_total and not (self.keepdims and t.ndim):
            return blocks.on_host(block)[()]
        kept = [None if dim in self.dims else dim for dim in range(t.ndim)]
        origins = tuple(dim for dim in kept if self.keepdims or dim is not None)
        shape = tuple(1 if dim is None else t.shape[dim] for dim in origins)
        layout = propagate_layout(t.layout, t.shape, origins, shape)
        block = block if t.is_member else block.reshape(-1)[:0]
        return ShardedTensor(block.reshape(layout.local_shape(shape, t.group.rank)), shape, layout, t.group)


class _PreparedTotal:
    """A reduction of a host tensor to one number, kept for later tensors of that shape, layout and dtype.

    It communicates exactly as `Reducer` does, so one rank may use it while another uses `Reducer`.
    """

    def __init__(self, job: Reducer) -> None:
        working, outline, context = accumulation_dtype(job.dtype), job.outline, job.tensor.group.context
        assert outline.combination
        self.own, self.total = np.array(identity_of(job.call, working), working), np.empty((), working)
        self.run = prepare(context, outline.combination, self.own, self.total, op=job.call).run
        self.reduce = UFUNC_OF_OP[job.call].reduce if outline.contributes else None
        self.working = working if job.call == "sum" else None
        self.fingerprint, self.dtype = fingerprint(job.call, job.signature()), job.dtype


def reduce_all(call: str, t: ShardedTensor) -> Any:
    """Return the "sum", "min" or "max" of all elements. A repeated call prepares nothing."""
    context, block = t.group.context, t._block
    with guard_collective(context, call):
        key = call, t.layout, t.shape, block.dtype
        if type(block) is not np.ndarray or t.layout.partial or block.dtype.kind not in "biufc":
            return reduce_simply(Reducer(call, t, None))
        if (ready := context.prepared.get(key)) is None:
            context.prepared.add(key, ready := _PreparedTotal(Reducer(call, t, None)), 1)
        if ready.reduce:
            ready.own[()] = ready.reduce(block, None, ready.working)
        agree(context, ready.fingerprint, ready.run, context.checks)
    return ready.total[()] if ready.total.dtype is ready.dtype else ready.total.astype(ready.dtype)[()]


def count_true(mask: Block, dims: tuple[int, ...]) -> Block:
    """Count along `dims`, which stay with extent 1. The narrowest integers that suffice are the fastest."""
    narrow = np.min_scalar_type(math.prod(mask.shape[dim] for dim in dims))
    return mask.sum(dims, narrow, keepdims=True).astype(np.intp)


def squared_magnitude(values: Block) -> Block:
    """Return the squared magnitudes. This may overwrite `values`."""
    if values.dtype.kind == "c":
        return values.real * values.real + values.imag * values.imag
    values *= values
    return values


def degrees_lost(ddof: float, correction: float | None) -> float:
    """Return the argument of a variance that NumPy and the array API standard name differently."""
    if ddof and correction is not None:
        raise ArgumentError("ddof and correction mean the same. Give only one.")
    return ddof if correction is None else correction


def reduce_simply(job: Reducer) -> Any:
    """Run a reduction whose `call` is "sum", "prod", "min" or "max", and return its result."""
    return job.result(job.reduce(job.call, accumulation_dtype(job.dtype)))


@functools.lru_cache(maxsize=256)
def _result_dtype(call: str, dtype: DType, asked: DType | None) -> DType:
    kinds = {"sum": "m", "mean": "m"}.get(call, "" if call in ("prod", "var", "std") else "mM")
    if accumulation_dtype(dtype).kind not in "biufc" + kinds:
        raise UnsupportedError(f"Values of dtype {dtype} have no {call}. Convert them to a numeric dtype.")
    options = {} if asked is None else {"dtype": asked}
    result: DType = getattr(np, call)(np.ones(1, dtype), keepdims=True, **options).dtype
    reduction("max", result)
    return result


@functools.lru_cache(maxsize=256)
def _plan_reduction(
    call: str, layout: Layout, shape: Shape, dims: tuple[int, ...], rank: int, ranks: int
) -> _ReductionPlan:
    count = math.prod(shape[dim] for dim in dims)
    if not count and call in ("min", "max", "argmin", "argmax"):
        raise ArgumentError(f"Axes {dims} of shape {shape} have no elements, and so no {call}.")
    is_total, is_cut = len(dims) == len(shape), bool(cut_dims(layout, shape) & set(dims))
    if layout.boxes is not None and is_cut and not is_total:
        return _plan_reduction(
            call, even_blocks(layout.mesh, shape, range(len(shape))), shape, dims, rank, ranks
        )
    layout = layout.resolved()
    held = layout.local_shape(shape, rank)
    if is_total:  # All ranks take part, but only one replica of each shard may count.
        contributes = 0 not in held and layout.place(shape).copy_of(rank) == 0
        addends = Layout(line_of(range(ranks)), partial="x")
        return _ReductionPlan(layout, count, contributes, (), plan((), addends, addends.resolved()))
    combination = None
    if is_cut:
        cuts = [None if dim in dims else layout.cut(dim) for dim in range(len(shape))]
        addends = Layout(layout.mesh, *cuts, partial=axes_of(*map(layout.cut, dims)))
        combination = plan(_collapsed(shape, dims), addends, addends.resolved())
    return _ReductionPlan(layout, count, 0 not in held, _collapsed(held, dims), combination)


def _collapsed(shape: Shape, dims: tuple[int, ...]) -> Shape:
    return tuple(1 if dim in dims else extent for dim, extent in enumerate(shape))


def identity_of(op: str, dtype: DType) -> Any:
    """Return the identity element of `op`."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind in "fc":
        end = np.inf if op == "min" else -np.inf
        return complex(end, end) if dtype.kind == "c" else end
    if dtype.kind in "mM":  # The lowest integer means NaT, so it is avoided.
        return np.array(LARGEST_INDEX if op == "min" else -LARGEST_INDEX, np.int64).view(dtype)
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
