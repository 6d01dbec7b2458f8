"""Orders a model's work into passes, each of which ends with the statistics that the next one needs.

A tensor that a later pass needs is either stored until then, or computed again from those that are.
"""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..rules import SUM, Rule, Statistic
from .costs import BytePrices
from .cut_dims import CutDims

# What isn't stored is usually computed again in more than one pass, and with a wider overlap.
_REPEATS = 2


class ModelPass(NamedTuple):
    """Operators that run without waiting for a statistic."""

    rules: tuple[Rule, ...]
    inputs: list[str]
    outputs: list[str]
    """The statistics, the model's outputs, and the tensors that are stored for later passes."""
    releases: list[str]
    """The inputs that no later pass reads."""
    is_shared: bool
    """Whether it only works on statistics, so that every rank runs all of it."""


def plan_passes(cuts: CutDims, prices: BytePrices) -> list[ModelPass]:
    """Return the passes. A tensor is stored if, at these prices, that is quicker than computing it again."""
    levels, results = _levels(cuts), [name for name in cuts.trace.graph.outputs if name in cuts.writers]
    statistics = [rule for rule in cuts.rules if isinstance(rule, Statistic)]
    large = [name for name in results if name not in cuts.replicated]
    count = 1 + max(
        (levels[rule] for rule in [*statistics, *map(cuts.writers.__getitem__, large)]), default=0
    )
    goals: list[list[str]] = [[] for _ in range(count)]
    for rule in statistics:
        goals[levels[rule]] += rule.node.writes
    goals[-1] += large
    held = {*cuts.trace.inputs, *(name for rule in cuts.shared for name in rule.node.writes)}
    steps: list[tuple[list[Rule], list[str]]] = []
    for level in range(count):
        rules = _upstream(cuts, goals[level], held)
        own = [name for name in goals[level] if name not in held]
        held.update(own)
        later = [name for names in goals[level + 1 :] for name in names]
        steps.append((rules, own + _stored(cuts, rules, later, held, prices)))
        shared = [rule for rule in cuts.rules if rule in cuts.shared and levels[rule] == level + 1]
        steps.append((shared, [name for rule in shared for name in rule.node.writes]))
    return _linked(cuts, [step for step in steps if step[0]])


def _levels(cuts: CutDims) -> dict[Rule, int]:
    """Return, for each rule, the first pass in which it can run."""
    levels: dict[Rule, int] = {}
    for rule in cuts.rules:
        writers = filter(None, map(cuts.writers.get, rule.node.reads))
        levels[rule] = max((levels[writer] + isinstance(writer, Statistic) for writer in writers), default=0)
    return levels


def _upstream(cuts: CutDims, names: Iterable[str], held: Container[str]) -> list[Rule]:
    """Return, in order, the rules that compute some tensors from those that are held."""
    found, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in held and (rule := cuts.writers.get(name)) and rule not in found:
            found.add(rule)
            pending += (read for read in rule.node.reads if not cuts.values.is_constant(read))
    return [rule for rule in cuts.rules if rule in found]


def _stored(
    cuts: CutDims, rules: Sequence[Rule], later: Sequence[str], held: set[str], prices: BytePrices
) -> list[str]:
    """Return the tensors that a pass stores for the `later` goals, and add them to `held`."""
    computed = [name for rule in rules for name in rule.node.writes if not cuts.values.is_constant(name)]
    readers = _upstream(cuts, later, held.union(computed))
    wanted, stored = {*later, *(name for rule in readers for name in rule.node.reads)} - held, []
    for name in filter(wanted.__contains__, computed):
        again = _upstream(cuts, [name], held)
        sources = held.intersection(read for rule in again for read in rule.node.reads)
        work = _REPEATS * sum(rule.work for rule in again)
        work += prices.read * sum(cuts.values[source].nbytes for source in sources)
        is_dearer = work > (prices.written + prices.read) * cuts.values[name].nbytes
        if is_dearer or not all(_can_repeat(cuts, rule) for rule in again):
            stored.append(name)
            held.add(name)
    return stored


def _can_repeat(cuts: CutDims, rule: Rule) -> bool:
    """Return whether a rule can run again, with the same result and without moving whole tensors."""
    is_cut = cuts.dims[rule] not in (None, SUM) and rule not in cuts.changes
    return is_cut and rule.is_repeatable and len(rule.node.writes) == 1


def _linked(cuts: CutDims, steps: Sequence[tuple[list[Rule], list[str]]]) -> list[ModelPass]:
    passes, read_later = [], set(cuts.trace.graph.outputs)
    for rules, outputs in reversed(steps):
        own = {name for rule in rules for name in rule.node.writes}
        reads = dict.fromkeys(name for rule in rules for name in rule.node.reads)
        inputs = [name for name in reads if name not in own and not cuts.values.is_constant(name)]
        if is_shared := rules[0] in cuts.shared:
            outputs = [name for name in outputs if name in read_later]
        releases = [name for name in inputs if name not in read_later]
        passes.append(ModelPass(tuple(rules), inputs, list(dict.fromkeys(outputs)), releases, is_shared))
        read_later.update(inputs)
    return passes[::-1]
