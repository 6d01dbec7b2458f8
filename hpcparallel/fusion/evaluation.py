"""Runs one pass over a graph: into a new shard, into part of a tensor, or into a reduction."""

import functools
from typing import Any

import numpy as np

from ..comm import Group
from ..comm.runtime.agreement import agree_on_detail, share_failure
from ..device import blocks
from ..device.addresses import address_of
from ..dtypes import Array, DType
from ..layout.shapes import c_strides
from ..tensor import ShardedTensor
from ..tensor.lost_writes import note_write
from ..tensor.primitives.reduction import UFUNC_OF_OP, Reducer, identity_of
from .forms import Form, ValueType, whole_form
from .graph import Flattened, flatten, link_of, replay
from .kernels.text import CHUNK, CHUNKS_IN_A_BANK
from .passes import Destination, Pass
from .scope import current

_MOST_BANKS = 256


def to_shard(graph: Flattened, group: Group, why: str) -> Array:
    """Return this rank's shard of the result."""
    kind = graph.steps[-1][0].result
    shape = kind.layout.local_shape(kind.shape, group.rank)
    with _Together(group, graph.terms[-1].is_collective):
        block: Array = blocks.empty_shard(shape, kind.dtype, "cpu")
    destination = Destination(kind, whole_form(kind), kind.dtype, c_strides(shape, kind.dtype.itemsize))
    if not _run(graph, group, destination, block, address_of(block), f"stored {why}"):
        block[...] = replay(graph, group).local
    return block


def assign(
    graph: Flattened, t: ShardedTensor, view: Form, is_read_later: bool, is_collective: bool, claim: bool
) -> bool:
    """Write the result into part of `t`, whose old values are kept if another graph reads them later.

    Return whether it was fused. If it `is_collective`, all ranks have then made the same `claim`.
    """
    link, block, group = link_of(t), t._shard, t.group
    own = link.source()
    shared = [each for each in graph.sources if each is not own and np.may_share_memory(each.block, block)]
    if own and is_read_later:
        shared.append(own)
    if shared:
        with _Together(group, is_collective):
            for each in shared:
                each.detach()
        graph, own = flatten(graph.terms[-1]), link.source()
    overwritten = graph.sources.index(own) if own and own in graph.sources else None
    destination = Destination(link.form.result, view, block.dtype, block.strides)
    if _run(graph, group, destination, block, link.address, "assigned", overwritten, is_collective, claim):
        note_write(t)
        return True
    if is_collective:
        t[view.option.entries()] = replay(graph, group)
    else:  # Only this rank may be without a kernel.
        t.local = replay(graph, group).local
    return False


def reduce(graph: Flattened, job: Reducer, op: str, dtype: DType) -> Array:
    """Return the "sum", "min" or "max" of the result in `dtype`, as `Reducer.reduce` does. Collective."""
    kind, group, combine = graph.steps[-1][0].result, job.tensor.group, UFUNC_OF_OP[op]
    shape, banks = (1,) if job.is_total else job.outline.own_shape, 0
    if job.is_total and op == "sum" and dtype.kind in "fc":
        banks = min(_MOST_BANKS, 1 + job.tensor.local.size // (CHUNK * CHUNKS_IN_A_BANK))
        shape = (banks * CHUNK,)
    with _Together(group, True):
        own = np.full(shape, identity_of(op, dtype), dtype)
    strides = tuple(0 if dim in job.dims else own.strides[dim] for dim in range(len(kind.shape)))
    destination = Destination(kind, whole_form(kind), dtype, strides, combine, banks)
    if _run(graph, group, destination, own, address_of(own), f"reduced by {job.call}", None, True):
        return job.over_ranks(op, dtype, lambda: combine.reduce(own) if job.is_total else own)  # type: ignore[no-any-return]
    block = replay(graph, group).local
    return job.over_ranks(op, dtype, lambda: combine.reduce(block, job.dims, dtype))  # type: ignore[no-any-return]


class _Together:
    """A `with` block before a pass's vote. If the pass is collective, a failure is raised on all ranks."""

    __slots__ = ("_group", "_is_collective")

    def __init__(self, group: Group, is_collective: bool) -> None:
        self._group, self._is_collective = group, is_collective

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if error is not None and self._is_collective:
            share_failure(self._group.context, "fuse", error, True)


def _run(
    graph: Flattened,
    group: Group,
    destination: Destination,
    block: Array,
    address: int,
    what: str,
    overwritten: int | None = None,
    is_collective: bool = False,
    claim: bool = False,
) -> bool:
    """Run a pass, or return False on every rank if the graph must be replayed instead."""
    context, sources, key = group.context, graph.sources, (graph.steps, destination, overwritten)
    with _Together(group, is_collective or graph.terms[-1].is_collective):
        if (plan := context.fused.get(key)) is None:
            plan = Pass(context, graph, destination, overwritten)
            context.fused.add(key, plan, plan.weight)
        workspace = plan.workspace(sources)
    is_fused = not plan.obstacle
    if is_collective or plan.is_collective:
        exchange = functools.partial(plan.exchange, sources, workspace) if is_fused else None
        is_fused &= agree_on_detail(context, plan.call, plan.detail(graph) ^ claim << 1, exchange)
    if is_fused:
        plan.compute(graph, workspace, block, address)
    if current.notes is not None:
        _describe(plan, graph, destination, what, is_fused)
    return is_fused


def _describe(plan: Pass, graph: Flattened, destination: Destination, what: str, is_fused: bool) -> None:
    if not is_fused:
        differences = "the ranks differ in a scalar, an array, the values they keep or their use of .local"
        current.note(f"not fused: an expression, because {plan.obstacle or differences}")
        return
    operations = sum(each.op not in ("load", "scalar") for each in plan.lowering.program)
    counts = f"{_counted(operations, 'operation')} on {_counted(len(plan.lowering.reads), 'read')}"
    current.note(f"fused {counts}, {what}: {_text_of(destination.view.result)}")
    for each in plan.imports:
        source = graph.sources[each.source]
        name = f"{source.name} {_text_of(source.form.result)}"
        current.note(f"moved {each.length * source.block.itemsize:,} bytes to this rank, of {name}")


def _text_of(kind: ValueType) -> str:
    return f"{kind.shape} {kind.dtype}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
