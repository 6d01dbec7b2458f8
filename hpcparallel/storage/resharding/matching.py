"""Finds the rule for each of a checkpoint's tensors. An optimizer's state takes that of its parameter."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...errors import ArgumentError
from ...layout import Shape
from ..messages import listing
from .rules import RuleMatch, ShardingRule, ShardingRules
from .schemes import HeldTensor
from .training_names import SHAPED_STATE, OptimizerParameters, is_numbered_state, state_key, unwrapped

_DIGITS = re.compile("[0-9]+")
_RANDOM_STATE = re.compile(r"(?<![^._])(?:rng|random_state)(?![^._])", re.IGNORECASE)
_ANYWHERE = RuleMatch(ShardingRule(stage="all"))


class TensorRole(NamedTuple):
    """What a tensor is in its model.

    `subject` is the name that the rule matched. If `follows`, that is the parameter whose state this is.
    """

    match: RuleMatch
    subject: str
    follows: bool = False

    @property
    def rule(self) -> ShardingRule:
        return self.match.rule

    def renumbered(self, name: str, numbers: Mapping[str, int | str]) -> str:
        """Return the tensor's name with other numbers, or with placeholders, for its layer or expert."""
        found = self.match.found
        if found is None or (self.follows and is_numbered_state(name)):
            return name
        # Wrappers shift the numbers' places, but not their order from the name's end.
        by_order = {len(_DIGITS.findall(found.string, found.start(kind))): n for kind, n in numbers.items()}
        for order, digits in enumerate(reversed(list(_DIGITS.finditer(name))), 1):
            if (number := by_order.get(order)) is not None:
                width = len(digits[0]) if digits[0].startswith("0") and isinstance(number, int) else 0
                name = name[: digits.start()] + str(number).zfill(width) + name[digits.end() :]
        return name


class RuleMatcher:
    """Applies one file of rules to the names of one checkpoint."""

    def __init__(self, rules: ShardingRules, parameters: OptimizerParameters) -> None:
        self.rules, self._parameters = rules, parameters
        self._matches: dict[str, RuleMatch | None] = {}

    def known_roles(self, tensors: Mapping[str, HeldTensor]) -> dict[str, TensorRole]:
        """Return the role of each tensor that has a rule."""
        return {name: role for name, held in tensors.items() if (role := self._role(name, held.shapes[0]))}

    def roles(self, tensors: Mapping[str, HeldTensor]) -> dict[str, TensorRole]:
        """Return the role of every tensor, or raise."""
        roles = self.known_roles(tensors)
        unmatched = [name for name in tensors if name not in roles]
        if nameless := [n for n in unmatched if is_numbered_state(n) and not self._parameters.candidates(n)]:
            raise ArgumentError(
                "The optimizer's state gives its parameters by number, and the sources have no param_names, "
                f"the same in every file, to say which they are:{listing(nameless)}\n"
                "Make the optimizer from model.named_parameters(), or save the state that "
                "torch.distributed.checkpoint.state_dict.get_state_dict gives. To cut the model alone, name "
                "it with select= (--select)."
            )
        if unmatched:
            raise ArgumentError(
                f"No rule of {self.rules.name} matches {len(unmatched)} of the tensors:{listing(unmatched)}\n"
                f"Use other rules, or add rules or prefixes in a file with extends = {self.rules.name!r}. "
                "For one part of a checkpoint, give its key as select= (--select)."
            )
        return roles

    def parameter_of(self, name: str) -> TensorRole | None:
        """Return the role of the parameter whose state a tensor is, if it is such."""
        candidates = self._parameters.candidates(name) if state_key(name) else []
        return next(filter(None, map(self._unwrapping, candidates)), None)

    def _role(self, name: str, shape: Shape) -> TensorRole | None:
        key = state_key(name)
        # A rule that matches the whole name comes first, so that users can cut a state in their own way.
        if match := self._match(name):
            return TensorRole(_as_scalar(match) if key and not shape else match, name)
        if role := self.parameter_of(name):
            if key in SHAPED_STATE:
                return role._replace(follows=True)
            return TensorRole(_as_scalar(role.match), role.subject, True) if shape in ((), (1,)) else None
        if not (key and is_numbered_state(name)) and (role := self._unwrapping(name)):
            return role
        # This is a value such as the loss. With a number outside a file's path, it might belong to a layer.
        is_loose = not shape and not any(map(str.isdigit, name.partition("/")[0].split(".")))
        return TensorRole(_ANYWHERE, name) if is_loose or _RANDOM_STATE.search(name) else None

    def _unwrapping(self, name: str) -> TensorRole | None:
        return next(
            (TensorRole(match, each) for each in unwrapped(name) if (match := self._match(each))), None
        )

    def _match(self, name: str) -> RuleMatch | None:
        if name not in self._matches:
            self._matches[name] = self.rules.match(name)
        return self._matches[name]


def _as_scalar(match: RuleMatch) -> RuleMatch:
    return match._replace(rule=match.rule.for_a_scalar())
