"""The rules for when a deferred value is stored as a tensor.

It costs no memory of its own, but each use computes it again, and it keeps alive the shards that it reads.
Storing a collective value takes all ranks. So that follows either from the code that has run, which they
share, or from a vote: what is still referred to, and whose `.local` was used, may differ between them.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..comm import Group
from ..comm.runtime.agreement import Fingerprint, agree_on_detail, fingerprint
from ..comm.runtime.failures import mark_shared
from ..errors import MismatchError
from ..tensor import ShardedTensor
from ..tensor.lost_writes import WriteWatch
from . import evaluation
from .deferred import DeferredTensor, defer, next_pass, pending, store
from .forms import THIN, Form
from .graph import Source, Term, link_of
from .lowering import reads_part
from .scope import Scope, current

MOST_OPERATIONS = 160
"""In one kernel, with views counted."""
MOST_REPEATED = 32
"""Operations that are repeated because a value is read at several offsets."""
MOST_ORPHANS = 2.5
"""The size of the old shards that a value keeps alive, over its own."""
MOST_PENDING = 32
"""With more values than this, none may keep an old shard alive, as each assignment looks through them all."""

_WEIGHT_BETWEEN_VOTES = 8
"""After operations of this weight, the ranks look for values that keep too much alive."""

_TIDYING = fingerprint("a fused function, to store values", {})
_RETURN = fingerprint("the return of a fused function", {})
_TO_FREE = "to free the old shards that it reads"


def record(
    form: Form, operands: tuple[Any, ...], group: Group, watch: WriteWatch | None = None
) -> DeferredTensor:
    """Return the result of an operation. This first stores the values that are better not left deferred.

    On small tensors, most of a fused call's time is spent here and in the callers.
    """
    for at in form.stretched:
        before_broadcast(operands[at], group)
    size, is_collective = 1, form.is_collective
    for each in operands:
        if type(each) is Term:
            if each.stamp != Source.orphanings or form.is_view:
                _before_reuse(each, form, group)
            size += each.size
            is_collective |= each.is_collective
    term = Term(form, operands, size, is_collective)
    if size > MOST_OPERATIONS:
        for each in sorted((each for each in operands if type(each) is Term), key=Term.recount, reverse=True):
            if term.recount() > MOST_OPERATIONS:
                store(each, group, "to keep the kernel small")
    scope, serial = current.scope, 0
    assert scope
    if is_collective:
        activity = scope.groups[group]
        serial = activity.values = activity.values + 1
        activity.has_thin_values |= form.is_thin
        activity.since_vote += form.weight
        if activity.since_vote >= _WEIGHT_BETWEEN_VOTES:
            _tidy(group, lambda value: False)
    return defer(term, group, scope, serial, watch)


def _before_reuse(term: Term, form: Form, group: Group) -> None:
    term.stamp = Source.orphanings
    if not term.is_collective and _keeps_too_much(term):
        store(term, group, _TO_FREE)
    if form.is_view:
        repeats, term.views = term.views, term.views + 1
        if repeats and (repeats * (term.recount() - 1) > MOST_REPEATED or _is_costly(term)):
            store(term, group, "as it is read at several offsets")


def before_broadcast(term: Term, group: Group) -> None:
    if any(each.form.inputs for each in term.walk(set())):
        store(term, group, "before it is broadcast")


def assign(
    t: ShardedTensor, view: Form, term: Term, spent: Sequence[DeferredTensor], is_collective: bool
) -> None:
    """Write a term into part of `t`. `spent` are temporaries, which nothing can use afterwards."""
    is_collective |= term.is_collective
    link, group, scope, used = link_of(t), t.group, current.scope, list(map(id, spent))
    assert scope

    def is_reader(value: DeferredTensor) -> bool:
        own = link.source()
        return own is not None and id(value) not in used and reads_part(value.term, own, view)

    if is_collective and scope.groups[group].has_thin_values:
        # Storing a small value is cheaper than copying the shard that it reads.
        _tidy(group, lambda value: value.size * THIN <= t.size and is_reader(value))
    elif len(scope.deferred) > MOST_PENDING:
        _tidy_alone(pending())
    graph, has_source = next_pass(term, group), link.source() is not None
    others = [each for each in pending() if id(each) not in used]
    is_last = not any(each._serial and each._scope is scope for each in others)
    is_read_later = has_source and any(map(is_reader, others))
    if evaluation.assign(graph, t, view, is_read_later, is_collective, is_last) and is_collective and is_last:
        scope.groups[group].used_up = scope.groups[group].values
    for each in spent if has_source else ():
        if type(each) is DeferredTensor:
            each.__dict__["_term"] = None


def finish(scope: Scope) -> None:
    """Compute the values that outlive a call. Collective over the groups that it used."""
    scope.has_returned = True
    kept = _kept_by(scope)
    for group, activity in scope.groups.items():
        if (
            activity.used_up < activity.values
            and group.context.checks
            and not _are_the_same(kept, group, _RETURN)
        ):
            del kept
            gc.collect()  # Garbage may refer to a value, and only some ranks may have collected it.
            if not _are_the_same(kept := _kept_by(scope), group, _RETURN):
                message = (
                    "The ranks keep different values of a fused function, but computing one takes them all.\n"
                    "Return or store the same tensors on every rank."
                )
                raise mark_shared(MismatchError(message), group.context)
    # Values that one rank can compute alone come last, as they may exist on only some ranks.
    for is_collective in (True, False) if kept else ():
        values = [
            each for each in kept if type(each) is DeferredTensor and bool(each._serial) == is_collective
        ]
        uses = Counter(term for each in values for term in each.term.walk(set()))
        for value in values:
            for term in value.term.walk(set()) if type(value) is DeferredTensor else ():
                if uses[term] > 1 and term.is_collective == is_collective and _is_costly(term):
                    store(term, value._group, "as several results need it")
            _store_values([value], "as it outlives the call")


def _tidy(group: Group, is_wanted: Callable[[DeferredTensor], bool]) -> None:
    """Store the values that keep too much memory alive, and any others that are wanted. Collective."""
    assert current.scope
    current.scope.groups[group].since_vote = 0
    values = [each for each in _kept_by(current.scope) if each._serial and each._group is group]
    is_crowded = len(values) > MOST_PENDING
    chosen = [each for each in values if is_wanted(each) or _keeps_too_much(each.term, is_crowded)]
    if not _are_the_same(chosen, group, _TIDYING):
        chosen = values if _are_the_same(values, group, _TIDYING) else []
    _store_values(chosen, _TO_FREE)


def _tidy_alone(values: list[DeferredTensor]) -> None:
    if len(values) > MOST_PENDING:
        _store_values(
            [each for each in values if not each._serial and _keeps_too_much(each.term, True)], _TO_FREE
        )


def _store_values(values: list[DeferredTensor], why: str) -> None:
    for value in values:
        if type(value) is DeferredTensor:  # An earlier one may have needed it.
            store(value.term, value._group, why)


def _keeps_too_much(term: Term, is_crowded: bool = False) -> bool:
    kept = sum(each.form.result.size for each in term.sources() if each.is_orphan)
    return kept > (0 if is_crowded else MOST_ORPHANS * term.form.result.size)


def _is_costly(term: Term) -> bool:
    return any(each.form.is_costly for each in term.walk(set()))


def _kept_by(scope: Scope) -> list[DeferredTensor]:
    return [each for each in pending() if each._scope is scope]


def _are_the_same(values: list[DeferredTensor], group: Group, call: Fingerprint) -> bool:
    """Return whether all ranks have the same collective values among these. Collective."""
    serials = [each._serial for each in values if each._serial and each._group is group]
    return agree_on_detail(group.context, call, hash(tuple(serials)) % (1 << 62))
