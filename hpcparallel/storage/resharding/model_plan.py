"""Finds the scheme of each side, makes sure that the source is a whole model, and plans its tensors."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...errors import ArgumentError
from ...layout import Mesh
from ..filesystem.paths import PathLike, as_path, suffix_of
from .completeness import ModelCensus
from .matching import RuleMatcher
from .mindspore_scheme import MindSporeScheme
from .model_config import ModelConfig
from .parameter_order import name_parameters
from .path_patterns import SHARD_SUFFIX, PathPattern, check_size, has_fields, names_a_file, names_a_model
from .rule_scheme import RuleScheme
from .rules import ShardingRules
from .schemes import HeldTensor, Scheme, Unsharded
from .source_files import SourceFiles
from .tensor_plan import TensorPlan, held_tensors, plan_sources, plan_targets
from .training_names import OptimizerParameters

MeshLike = Mapping[str, int] | Mesh


class CheckpointSide(NamedTuple):
    """The source or the target, as the caller describes it."""

    places: PathPattern
    rules: ShardingRules | MindSporeScheme | None


def read_side(path: str, axes: MeshLike | None, rules: PathLike | None, side: str) -> CheckpointSide:
    sizes = axes.axes if isinstance(axes, Mesh) else {} if axes is None else axes
    check_size(sizes.values() if isinstance(sizes, Mapping) else ())
    mesh = Mesh(sizes)
    if rules is None:
        return CheckpointSide(PathPattern(path, mesh, f"{side}_mesh"), None)
    if suffix_of(rules := as_path(rules)) in (".ckpt", ".pb"):
        raise ArgumentError(f"{rules} seems to be a protobuf strategy. Have MindSpore save it as .json.")
    if suffix_of(rules) != ".json":
        return CheckpointSide(rules=ShardingRules(rules), places=PathPattern(path, mesh, f"{side}_mesh"))
    strategy = MindSporeScheme(rules)
    if axes is not None and mesh != strategy.mesh:
        raise ArgumentError(f"{rules} sets the mesh, to {strategy.mesh.axes}. Leave out {side}_mesh.")
    if not has_fields(path) and not names_a_file(path):
        path = os.path.join(path, "rank_{rank}", *["checkpoint_{rank}" + SHARD_SUFFIX] * (side == "dst"))
    return CheckpointSide(PathPattern(path, strategy.mesh, f"the strategy {rules}"), strategy)


class ModelPlan:
    """The `tensors` of a conversion from the scheme `before` to `after`.

    It calls `warn` and `tell` as it goes, since what they say may explain a later error.
    """

    def __init__(
        self,
        sources: SourceFiles,
        old: CheckpointSide,
        new: CheckpointSide,
        config: ModelConfig,
        warn: Callable[[str], None],
        tell: Callable[[str], None],
    ) -> None:
        self._sources, self._target, self._config = sources, new.places, config
        self._parameters = OptimizerParameters(sources.metadata, sources.varying_metadata)
        self._picked: ShardingRules | None = None
        self._warn = warn
        self.before, self.after = self._scheme(old), self._scheme(new)
        if self._picked:
            tell(f"Using the rules {self._picked.name}, by the model_type in {config.path}.")
        if isinstance(self.before, RuleScheme) or isinstance(self.after, RuleScheme):
            for caution in name_parameters(sources, self._parameters):
                warn(caution)
        held = held_tensors(sources, self.before)
        self.before.learn(held, is_source=True)
        tensors = plan_sources(held, sources, self.before)
        self._require_whole(held, tensors)
        self.after.learn(held, is_source=False)
        self.tensors = list(plan_targets(tensors, self.after))

    def _scheme(self, side: CheckpointSide) -> Scheme:
        mesh, rules = side.places.mesh, side.rules
        if rules is None and mesh.size > 1:
            try:
                rules = self._picked = self._picked or self._config.pick_rules()
            except ArgumentError as error:
                raise ArgumentError(
                    f"{side.places.option} has {mesh.axes}, but nothing says how the tensors are cut: {error}"
                ) from None
        if isinstance(rules, ShardingRules):
            return RuleScheme(RuleMatcher(rules, self._parameters), mesh, self._config)
        return rules or Unsharded(mesh)

    def _require_whole(self, held: Mapping[str, HeldTensor], tensors: list[TensorPlan]) -> None:
        """Refuse a tensor shard that would pass for the model. Users convert other parts on purpose."""
        before, lack = self.before, None
        ruled = before if isinstance(before, RuleScheme) else self.after
        if isinstance(ruled, RuleScheme):
            census = ModelCensus(tensors, ruled.matcher.roles(held), ruled.rules, self._config)
            if fault := census.short_heads() or census.missing_expert() or census.misshapen_state():
                raise fault
            in_stages = isinstance(before, RuleScheme) and before.has_stages
            if (lack := census.missing_layer(in_stages)) and in_stages:
                raise lack
        elif isinstance(before, Unsharded):
            with contextlib.suppress(ArgumentError):  # Without a mesh, any config will do, or none.
                rules = self._config.pick_rules()
                roles = RuleMatcher(rules, self._parameters).known_roles(held)
                census = ModelCensus(tensors, roles, rules, self._config)
                if (lack := census.short_heads()) and self._poses_as_whole():
                    raise lack
                lack = lack or census.missing_expert() or census.missing_layer(False)
        if lack:
            self._warn(f"Only a part of the model is converted. {str(lack).splitlines()[0]}")

    def _poses_as_whole(self) -> bool:
        """Return whether the target would pass for the joined model, and is no mere change of format."""
        path = self._target.paths[0]
        changes_format = suffix_of(path) != suffix_of(self._sources.paths[0])
        return self._target.mesh.size == 1 and (names_a_model(path) or not changes_format)
