"""Deferred tensors, and how one becomes a plain tensor."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import numpy as np

from ..comm import Group
from ..dtypes import DType
from ..errors import UnsupportedError
from ..tensor import ShardedTensor
from ..tensor.lost_writes import WriteWatch, is_user_code
from . import evaluation
from .forms import ValueType
from .graph import Flattened, Term, flatten, source_of
from .scope import Scope, current

MOST_PASSES = 2
"""How often an operation is computed before its result is stored."""


def _once_computed(name: str) -> Any:
    def get(value: DeferredTensor) -> Any:
        compute(value, f"for {_running_call()}" if current.notes is not None else "")
        return getattr(value, name)

    return property(get)


class DeferredTensor(ShardedTensor):
    """A tensor whose values are still an expression. Once they are computed, it is a plain ShardedTensor."""

    _term: Term | None
    _scope: Scope
    _serial: int
    """Its number among the scope's collective values, or 0 if a rank can compute it alone."""

    # Every collective call starts by asking for the group, so all ranks compute the value at the same point.
    group, _shard, _block = map(_once_computed, ("group", "_shard", "_block"))

    @property
    def term(self) -> Term:
        if self._term is None:
            raise UnsupportedError(
                "This expression was taken for a temporary, and what it read has since been overwritten.\n"
                "Give it a name before you assign it."
            )
        return self._term

    @property
    def dtype(self) -> DType:
        return self.term.form.result.dtype

    @property
    def device(self) -> str:
        return "cpu"


def defer(term: Term, group: Group, scope: Scope, serial: int, watch: WriteWatch | None) -> DeferredTensor:
    """Return a tensor for a term."""
    value, kind = object.__new__(DeferredTensor), term.form.result
    attributes = {
        "shape": kind.shape,
        "layout": kind.layout,
        "_watch": watch,
        "_term": term,
        "_group": group,
        "_scope": scope,
        "_serial": serial,
    }
    object.__setattr__(value, "__dict__", attributes)
    (known := scope.deferred).append(weakref.ref(value))
    if not len(known) % 256:
        pending()
    return value


def placeholder(kind: ValueType, group: Group) -> ShardedTensor:
    """Return a tensor of a type, for a call that reads no values. It takes no memory."""
    assert kind.layout
    block = np.broadcast_to(np.zeros((), kind.dtype), kind.layout.local_shape(kind.shape, group.rank))
    return ShardedTensor(block, kind.shape, kind.layout, group)


def pending() -> list[DeferredTensor]:
    """Return the values that are still referred to and not computed, oldest first."""
    values = [each for ref in current.deferred if type(each := ref()) is DeferredTensor and each._term]
    current.deferred[:] = map(weakref.ref, values)
    return values


def next_pass(root: Term, group: Group, stores_root: bool = False) -> Flattened:
    """Return the graph for a pass. This first stores any term that has been computed too often."""
    while True:
        graph, worn = flatten(root), None
        for term in graph.terms:
            if term.passes >= MOST_PASSES and term.form.inputs:
                worn = term
        if worn is None or (worn is root and stores_root):
            break
        store(worn, group, f"as it has been computed {MOST_PASSES} times")
    for term in graph.terms:
        term.passes += 1
    return graph


def compute(value: DeferredTensor, why: str) -> None:
    """Turn a deferred tensor into a plain one. Collective if any of its operations is."""
    group = value._group
    block = evaluation.to_shard(next_pass(value.term, group, stores_root=True), group, why)
    own = value.__dict__
    for name in ("_term", "_scope", "_serial"):
        del own[name]
    own["_shard"], own["group"] = block, group
    object.__setattr__(value, "__class__", ShardedTensor)


def store(term: Term, group: Group, why: str) -> None:
    """Compute a term, and let every graph that has it read the result."""
    value: ShardedTensor
    if owners := [each for each in pending() if each._term is term]:
        compute(value := owners[0], why)
    else:
        kind = term.form.result
        block = evaluation.to_shard(next_pass(term, group, stores_root=True), group, why)
        assert kind.layout
        value = ShardedTensor(block, kind.shape, kind.layout, group)
    term.become(source_of(value))


def _running_call() -> str:
    """Return the name of the function of ours that the user's code has called."""
    frame, name = sys._getframe(), ""
    while frame.f_back and not is_user_code(frame):
        name = frame.f_code.co_name if frame.f_code.co_name not in ("call", "method", "get") else name
        frame = frame.f_back
    return "a call that is not fused" if name.startswith("_") else name
