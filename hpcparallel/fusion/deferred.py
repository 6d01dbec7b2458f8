"""Deferred tensors, and the rules for when one is computed.

A deferred value costs no memory, but each use computes it again. So it is stored once that would take too
much time, too large a kernel, or too many old shards. Ranks that run the same code store the same values.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from ..comm import Group
from ..comm.runtime.agreement import agree_on_detail, fingerprint
from ..comm.runtime.failures import mark_shared
from ..dtypes import DType
from ..errors import MismatchError, UnsupportedError
from ..tensor import ShardedTensor
from ..tensor.lost_writes import WriteWatch, is_user_code
from . import evaluation
from .forms import Form
from .graph import Flattened, Source, Term, flatten, link_of, source_of
from .lowering import reads_part
from .scope import Scope, current

MOST_OPERATIONS = 160
"""In one kernel, with views counted."""
MOST_REPEATED = 32
"""Operations that are repeated because a value is read at several offsets."""
MOST_PASSES = 2
"""Over one operation."""
MOST_ORPHANS = 2
"""Shards that only an expression keeps in memory."""

_RETURN = fingerprint("the return of a fused function", {})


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

    @property
    def is_member(self) -> bool:
        return self.layout.mesh.position(self._group.rank) is not None


def defer(term: Term, group: Group, watch: WriteWatch | None = None) -> DeferredTensor:
    """Return a tensor for a term."""
    value, kind, scope = object.__new__(DeferredTensor), term.form.result, current.scope or Scope()
    attributes = {
        "shape": kind.shape,
        "layout": kind.layout,
        "_watch": watch,
        "_term": term,
        "_group": group,
        "_scope": scope,
        "_serial": term.is_collective and scope.number(group),
    }
    object.__setattr__(value, "__dict__", attributes)
    (known := current.deferred).append(weakref.ref(value))
    if not len(known) % 256:
        pending()
    return value


def redefine(value: DeferredTensor, term: Term) -> None:
    """Give a tensor new values, as an in-place operator does."""
    vars(value).update(_term=term, _serial=term.is_collective and value._scope.number(value._group))


def pending() -> list[DeferredTensor]:
    """Return the values that are still referred to and not computed, oldest first."""
    values = [each for ref in current.deferred if type(each := ref()) is DeferredTensor and each._term]
    current.deferred[:] = map(weakref.ref, values)
    return values


def record(form: Form, operands: tuple[Any, ...], group: Group) -> Term:
    """Return the term of an operation. This first stores the operands that are better not computed again."""
    for at in form.stretched:
        if _computes(operands[at]):
            _store(operands[at], group, "before it is broadcast")
    for each in operands:
        if type(each) is Term and each.stamp != Source.orphanings:
            each.stamp = Source.orphanings
            if sum(source.is_orphan for source in each.sources()) > MOST_ORPHANS:
                _store(each, group, "to free the old shards that it reads")
    if form.is_view and type(viewed := operands[0]) is Term:
        repeats, viewed.views = viewed.views, viewed.views + 1
        if repeats * (viewed.size - 1) > MOST_REPEATED and repeats * (viewed.recount() - 1) > MOST_REPEATED:
            _store(viewed, group, "as it is read at several offsets")
    term = Term(form, operands)
    if term.size > MOST_OPERATIONS:
        for each in sorted((each for each in operands if type(each) is Term), key=Term.recount, reverse=True):
            if term.recount() > MOST_OPERATIONS:
                _store(each, group, "to keep the kernel small")
    return term


def _computes(term: Term) -> bool:
    return any(each.operands and not each.form.is_view for each in term.walk(set()))


def next_pass(root: Term, group: Group, stores_root: bool = False) -> Flattened:
    """Return the graph for a pass. This first stores any term that has been computed too often."""
    while True:
        graph, worn = flatten(root), None
        for term in graph.terms:
            if term.passes >= MOST_PASSES and term.form.inputs:
                worn = term
        if worn is None or (worn is root and stores_root):
            break
        _store(worn, group, f"as it has been computed {MOST_PASSES} times")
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


def _store(term: Term, group: Group, why: str) -> None:
    """Compute a term, and let every graph that has it read the result."""
    value = next((each for each in pending() if each._term is term), None)
    value = defer(term, group) if value is None else value
    compute(value, why)
    term.become(source_of(value))


def assign(
    t: ShardedTensor, view: Form, term: Term, spent: Sequence[DeferredTensor], is_collective: bool
) -> None:
    """Write a term into part of `t`. `spent` are temporaries, which nothing can use afterwards."""
    graph = next_pass(term, t.group)
    own = link_of(t).source()
    is_read_later = own is not None and any(
        reads_part(each.term, own, view) for each in pending() if id(each) not in map(id, spent)
    )
    evaluation.assign(graph, t, view, is_read_later, is_collective)
    for each in spent if own else ():
        if type(each) is DeferredTensor:
            each.__dict__["_term"] = None


def finish(scope: Scope) -> None:
    """Compute the values that outlive a call. Collective over the groups that it used."""
    scope.has_returned = True
    kept = _kept_by(scope)
    for group in scope.groups:
        if group.context.checks and not _are_the_same(kept, group):
            del kept
            gc.collect()  # Garbage may refer to a value, and only some ranks may have collected it.
            if not _are_the_same(kept := _kept_by(scope), group):
                message = (
                    "The ranks keep different values of a fused function, but computing one takes them all.\n"
                    "Return or store the same tensors on every rank."
                )
                raise mark_shared(MismatchError(message), group.context)
    # Values that one rank can compute alone come last, as they may exist on only some ranks.
    for value in sorted(kept, key=lambda each: not each._serial):
        if type(value) is DeferredTensor:
            _store(value.term, value._group, "as it outlives the call")


def _kept_by(scope: Scope) -> list[DeferredTensor]:
    return [each for each in pending() if each._scope is scope]


def _are_the_same(values: list[DeferredTensor], group: Group) -> bool:
    serials = [each._serial for each in values if each._serial and each._group is group]
    return agree_on_detail(group.context, _RETURN, hash(tuple(serials)) % (1 << 62))


def _running_call() -> str:
    """Return the name of the function of ours that the user's code has called."""
    frame, name = sys._getframe(), ""
    while frame.f_back and not is_user_code(frame):
        name = frame.f_code.co_name if frame.f_code.co_name not in ("call", "method", "get") else name
        frame = frame.f_back
    return "a call that is not fused" if name.startswith("_") else name
