"""Tells a part of a model from a whole one: a lone tensor shard, or a source that lacks layers or experts.

Each check returns the error that says what is lacking, or None. The caller decides whether to raise it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ...errors import ArgumentError, Error, LayoutError, StorageError
from .matching import TensorRole
from .model_config import ModelConfig
from .rules import ShardingRule, ShardingRules
from .tensor_plan import TensorPlan
from .training_names import SHAPED_STATE, state_key, unwrapped

_GIVE_ALL = "Name all the shards by a pattern, with src_mesh= (--src-mesh)"


class ModelCensus:
    """The whole shapes of the tensors that have a rule, beside what the config says."""

    def __init__(
        self,
        tensors: Sequence[TensorPlan],
        roles: Mapping[str, TensorRole],
        rules: ShardingRules,
        config: ModelConfig,
    ) -> None:
        self._tensors = [(tensor, roles[tensor.name]) for tensor in tensors if tensor.name in roles]
        self._rules, self._config = rules, config

    def short_heads(self) -> Error | None:
        """Look for a rule whose tensors all have a whole fraction of the query heads, as a tensor shard's do.

        A model whose heads were pruned in some layers passes, and so do weights packed into integers.
        """
        by_rule: dict[ShardingRule, list[tuple[str, int]]] = defaultdict(list)
        for tensor, role in self._tensors if "head_size" in self._rules.config_keys else ():
            dim, is_packed = role.rule.dim, np.issubdtype(tensor.dtype, np.integer)
            if "heads" in role.rule.heads and dim is not None and dim < len(tensor.shape) and not is_packed:
                by_rule[role.rule].append((tensor.name, tensor.shape[dim]))
        with contextlib.suppress(ArgumentError):  # Where no head is cut, the config is optional.
            if not by_rule or self._config.is_compressed:
                return None
            for rule, extents in by_rule.items():
                count = sum(self._config.heads(kind, self._rules) for kind in rule.heads)
                size, origin = self._config.head_size(self._rules, of_the_whole=True) or (0, "")
                name, extent = extents[0]
                if size and all(0 < own < size * count and not size * count % own for _, own in extents):
                    found = f"A head has size {extent / count:g} if {name!r} has {count} heads, "
                    found += f"but {size} {origin}"
                elif not size and "kv_heads" not in rule.heads and all(own % count for _, own in extents):
                    found = f"{name!r} has {extent} values for {count} heads, which gives no whole head size"
                else:
                    continue
                return LayoutError(
                    f"{found}. The source seems to be one tensor shard of the model.\n{_GIVE_ALL}. "
                    "To convert a shard alone, give its own heads= and kv_heads= (--heads, --kv-heads)."
                )
        return None

    def missing_layer(self, in_stages: bool) -> Error | None:
        """Look for a layer without tensors. A source that is not in stages is held only to its config."""
        numbered = [role for _, role in self._tensors if role.match.layer is not None]
        layers = {role.match.layer or 0 for role in numbered if not role.follows}
        # An optimizer has no state for frozen layers.
        if not layers and (numbered or not in_stages):
            return None
        count = 0
        with contextlib.nullcontext() if in_stages else contextlib.suppress(ArgumentError):
            count = self._config.count("layers", self._rules) or 0
        if in_stages:
            count = max(count, max(layers, default=-1) + 1)
        if (missing := _first_missing(layers, count)) is None:
            return None
        remedy = 'If each stage numbers its layers from 0, put local_numbers = "layer" in the rules'
        return StorageError(
            f"The model has {count} layers, but no source has layer {missing}.\n"
            f"{remedy if in_stages and not self._rules.local_numbers else _GIVE_ALL}, or correct the config."
        )

    def missing_expert(self) -> Error | None:
        """Look for tensors that disagree with the config, or with each other, on the number of experts."""
        counts: dict[int, str] = {}
        experts: dict[str, set[int]] = defaultdict(set)
        for tensor, role in self._tensors:
            if (dim := role.rule.expert_dim) is not None and not self._config.is_compressed:
                counts.setdefault(tensor.shape[dim] if dim < len(tensor.shape) else 0, repr(tensor.name))
            # An optimizer has no state for an expert that no token has reached.
            if role.match.expert is not None and not role.follows:
                experts[role.renumbered(tensor.name, {"expert": "*"})].add(role.match.expert)
        if not counts and not experts:
            return None
        if stated := self._config.count("experts", self._rules):
            count, witness = stated, self._config.path or self._rules.name
        elif counts:
            count, witness = max(counts.items())
        else:
            count, witness = max((max(own) + 1, repr(name)) for name, own in experts.items())
        found = [f"{name} has {own}" for own, name in counts.items() if own != count]
        for name, own in experts.items():
            if (missing := _first_missing(own, count)) is not None:
                found.append(f"no source has {name!r} for expert {missing}")
            elif len(own) > count:
                found.append(f"there is {name!r} for expert {max(own)}")
        if not found:
            return None
        return StorageError(
            f"By {witness} the model has {count} experts, but {found[0]}.\n{_GIVE_ALL}. If each position "
            'numbers its experts from 0, put local_numbers = "expert" in the rules.'
        )

    def misshapen_state(self) -> Error | None:
        """Look for an optimizer's state that has another shape than its parameter, as a flattened one has."""
        shapes = defaultdict(list)
        for tensor, role in self._tensors:
            if not role.follows:
                shapes[unwrapped(role.subject)[-1]].append(tensor.shape)
        for tensor, role in self._tensors:
            if role.follows and state_key(tensor.name) in SHAPED_STATE:
                expected = shapes.get(unwrapped(role.subject)[-1], [tensor.shape])
                if tensor.shape not in expected:
                    return LayoutError(
                        f"{tensor.name!r} has shape {tensor.shape}, but its parameter {role.subject!r} has "
                        f"{expected[0]}, so they can't be cut alike.\nGive the state a rule of its own."
                    )
        return None


def _first_missing(numbers: set[int], count: int) -> int | None:
    return next((number for number in range(count) if number not in numbers), None)
