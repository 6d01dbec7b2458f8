"""Applies rules to one model on one mesh. Heads go to tensor shards, and layers go to stages."""

import math
from collections.abc import Collection, Sequence

from ...errors import ArgumentError, LayoutError, StorageError
from ...layout import Layout, Mesh, Segments, Shape
from ...layout.cuts import Blocks, Cut
from ..messages import listing
from .model_config import ModelConfig
from .rules import ShardingRule, ShardingRules
from .schemes import Scheme

_HEADS = {"heads": "attention heads", "kv_heads": "key-value heads"}
_COPY_AXIS = "copy of a head"


class RuleScheme(Scheme):
    def __init__(self, rules: ShardingRules, mesh: Mesh, config: ModelConfig) -> None:
        self.rules, self.mesh, self._config = rules, mesh, config
        self._stage_count = mesh.axes.get(rules.stage_axis, 1)
        self._positions: list[list[int]] = [[] for _ in range(self._stage_count)]
        for position in mesh.ranks:
            self._positions[self.stage_at(position)].append(position)
        self._axes = {axis: size for axis, size in mesh.axes.items() if axis != rules.stage_axis}
        self._axes |= {axis: 1 for axis in rules.axes if axis not in self._axes}
        self._outlines: dict[tuple[ShardingRule, int], Layout] = {}
        self._head_size: tuple[int, str] | None = None

    def learn(self, names: Collection[str], is_source: bool) -> None:
        self._matches = {name: match for name in names if (match := self.rules.match(name))}
        if unmatched := [name for name in names if name not in self._matches]:
            raise ArgumentError(
                f"No rule of {self.rules.name} matches {len(unmatched)} of the tensors:{listing(unmatched)}\n"
                "Use other rules, or add to a copy of these."
            )
        layers = {layer for _, layer in self._matches.values() if layer is not None}
        self._layer_count = max(layers, default=-1) + 1
        if self._stage_count == 1:
            return
        if is_source:
            count = max(self._config.count("layers", self.rules.config_keys) or 0, self._layer_count)
            if len(layers) < count:
                missing = next(layer for layer in range(count) if layer not in layers)
                raise StorageError(f"The model has {count} layers, but no source has layer {missing}.")
        elif 0 < self._layer_count < self._stage_count:
            raise LayoutError(
                f"{self._layer_count} layers can't fill {self._stage_count} stages. "
                f"Make {self.rules.stage_axis} at most {self._layer_count}."
            )

    def stage_at(self, position: int) -> int:
        coords = dict(zip(self.mesh.names, self.mesh.coords(position) or (), strict=True))
        return coords.get(self.rules.stage_axis, 0)

    def stages_of(self, name: str) -> Sequence[int]:
        (rule, layer), count = self._matches[name], self._stage_count
        if count == 1 or rule.stage == "all":
            return range(count)
        if rule.stage:
            stage = 0 if rule.stage == "first" else count - 1
        elif layer is not None:
            blocks = Blocks("stage").apply((self._layer_count,), 0, (count,))
            stage = next(at for at in range(count) if layer < blocks.runs(at)[0].stop)
        else:
            raise ArgumentError(
                f"The rule for {name!r} in {self.rules.name} gives it no stage.\n"
                'Put {layer} in its name, or add stage = "first", "last" or "all".'
            )
        return sorted({stage, count - 1}) if self._is_tied(rule) else (stage,)

    def _is_tied(self, rule: ShardingRule) -> bool:
        if rule.tied_to is None:
            return False
        said = self._config.is_tied(self.rules.config_keys)
        return not any(map(rule.tied_to.fullmatch, self._matches)) if said is None else said

    def outline(self, name: str, stage: int) -> Layout:
        rule = self._matches[name][0]
        if (rule, stage) not in self._outlines:
            axes: dict[str, int] = {}
            for axis, size in self._axes.items():
                copies = self._copies_of_a_head(rule) if axis == self.rules.tensor_axis else 1
                axes |= {axis: size // copies} | ({_COPY_AXIS: copies} if copies > 1 else {})
            # Drop a cut into one part, since its options, such as sizes=, are meant for a larger mesh.
            cuts = [cut if self._parts(cut) > 1 else None for cut in rule.cuts]
            self._outlines[rule, stage] = Layout(Mesh(axes, ranks=self._positions[stage]), *cuts)
        return self._outlines[rule, stage]

    def layout(self, name: str, stage: int, shape: Shape) -> Layout:
        rule, outline = self._matches[name][0], self.outline(name, stage)
        if rule.dim is None or (cut := outline.cut(rule.dim)) is None or rule.dim >= len(shape):
            return outline
        counts = [self._count(kind) for kind in rule.heads] or [1] * rule.fused
        size, rest = divmod(shape[rule.dim], sum(counts))
        heads = " + ".join(f"{self._count(kind)} {_HEADS[kind]}" for kind in rule.heads)
        if rest:
            raise LayoutError(
                f"Dimension {rule.dim} of shape {shape} doesn't divide into {heads or f'{rule.fused} parts'}."
                + "\nCheck config.json, or heads= and kv_heads=." * bool(heads)
            )
        if heads:
            self._check_head_size(size, f"if {name!r} has {heads}")
        if len(counts) == 1:
            return outline
        cuts = list(outline.cuts)
        cuts[rule.dim] = Segments(cut.axes, [count * size for count in counts])
        return Layout(outline.mesh, *cuts)

    def _parts(self, cut: Cut | None) -> int:
        return math.prod(self._axes[axis] for axis in cut.axes) if cut else 1

    def _count(self, kind: str) -> int:
        return self._config.heads(kind, self.rules.config_keys)

    def _copies_of_a_head(self, rule: ShardingRule) -> int:
        """Return how many shards share each head.

        Raise unless all shards get equally many heads, with each query head beside its key-value head.
        """
        cut = None if rule.dim is None else rule.cuts[rule.dim]
        if cut is None or (parts := self._parts(cut)) == 1:
            return 1
        may_repeat = rule.heads == ("kv_heads",) and len(cut.axes) == 1
        for kind in rule.heads:
            if (count := self._count(kind)) % parts and not (may_repeat and parts % count == 0):
                heads, kv_heads = self._count("heads"), self._count("kv_heads")
                repeats = may_repeat or rule.heads == ("heads",)
                fitting = [
                    n
                    for n in range(1, min(heads, 4096) + 1)
                    if heads % n == 0 and (kv_heads % n == 0 or (repeats and n % kv_heads == 0))
                ]
                raise LayoutError(
                    f"{count} {_HEADS[kind]} can't be cut into {parts} equal shards of whole heads.\n"
                    f"With {heads} heads and {kv_heads} key-value heads, make {'+'.join(cut.axes)} "
                    f"one of {fitting}."
                )
        return max(1, parts // self._count("kv_heads")) if may_repeat else 1

    def _check_head_size(self, size: int, found: str) -> None:
        """Raise unless all heads have one size. A wrong count would otherwise cut through heads unnoticed."""
        if "head_size" not in (keys := self.rules.config_keys):
            return
        if self._head_size is None:
            stated = self._config.head_size(keys)
            self._head_size = (stated, f"by {self._config.path}") if stated else (size, found)
        if size != self._head_size[0]:
            raise LayoutError(
                f"A head has size {size} {found}, but {self._head_size[0]} {self._head_size[1]}.\n"
                "Check the source's mesh, and config.json or heads= and kv_heads=."
            )
