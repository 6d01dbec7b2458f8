"""Applies rules to one model on one mesh. Heads, layers and experts each go to the positions on an axis."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...errors import ArgumentError, LayoutError
from ...layout import Layout, Mesh, Segments, Shape
from ...layout.cuts import Blocks, Cut
from .chunking import chunked
from .local_numbers import local_number, with_whole_numbers
from .matching import RuleMatcher, TensorRole
from .model_config import ModelConfig
from .rules import NUMBERED, ShardingRule
from .schemes import HeldTensor, Scheme
from .training_names import SHAPED_STATE, state_key

_HEADS = {"heads": "attention heads", "kv_heads": "key-value heads"}
_COPY_AXIS = "copy of a head"


class RuleScheme(Scheme):
    """Rules on a mesh. Submeshes are numbered row-major over the stage axis and the expert axis.

    A tensor without an expert's number counts as lying at 0 on the expert axis, and spans all of it.
    """

    def __init__(self, matcher: RuleMatcher, mesh: Mesh, config: ModelConfig) -> None:
        self.matcher, self.mesh, self._config = matcher, mesh, config
        self.rules = rules = matcher.rules
        self._axis_for = {"layer": rules.stage_axis, "expert": rules.expert_axis or ""}
        self._sizes = {kind: mesh.axes.get(axis, 1) for kind, axis in self._axis_for.items()}
        places = [dict(zip(mesh.names, mesh.coords(at) or (), strict=True)) for at in mesh.ranks]
        self._coords = {kind: [at.get(axis, 0) for at in places] for kind, axis in self._axis_for.items()}
        self._positions: dict[tuple[bool, int], list[int]] = defaultdict(list)
        for position in mesh.ranks:
            for of_an_expert in (False, True):
                self._positions[of_an_expert, self._submesh(of_an_expert, position)].append(position)
        self._axes = {axis: size for axis, size in mesh.axes.items() if axis != rules.stage_axis}
        self._axes |= {axis: 1 for axis in rules.axes if axis not in self._axes}
        self._outlines: dict[tuple[ShardingRule, bool, int], Layout] = {}
        self._head_size: tuple[int, str] | None = None
        self._borders: dict[str, list[int]] = {}

    @property
    def has_stages(self) -> bool:
        return self._sizes["layer"] > 1

    def identify(self, stored: dict[str, HeldTensor]) -> dict[str, HeldTensor]:
        coords = {kind: self._coords[kind] for kind in self.rules.local_numbers if self._sizes[kind] > 1}
        return with_whole_numbers(stored, self.matcher.roles(stored), coords) if coords else stored

    def learn(self, tensors: Mapping[str, HeldTensor], is_source: bool) -> None:
        self.roles, self._is_source = self.matcher.roles(tensors), is_source
        for kind in () if is_source else NUMBERED:
            if self._sizes[kind] > 1:
                self._borders[kind] = self._divide(kind)

    def _divide(self, kind: str) -> list[int]:
        """Return the first layer or expert at each coordinate of its axis."""
        numbered = [
            (n, role.follows) for role in self.roles.values() if (n := role.match.number(kind)) is not None
        ]
        numbers, size = {number for number, _ in numbered}, self._sizes[kind]
        count = max(numbers, default=-1) + 1
        if numbered and all(follows for _, follows in numbered):  # An optimizer's state may lack the last.
            count = max(count, self._config.count(kind + "s", self.rules) or 0)
        _require_enough(count, kind, size, self._axis_for[kind])
        if kind in self.rules.local_numbers and len(numbers) < count:
            missing = next(number for number in range(count) if number not in numbers)
            raise LayoutError(
                f"No source has {kind} {missing}, so numbers from 0 wouldn't tell the {kind}s apart.\n"
                "Write the target by rules without local_numbers."
            )
        blocks = Blocks("axis").apply((count,), 0, (size,))
        return [blocks.runs(at)[0].start for at in range(size)] if count else []

    def _coordinate(self, kind: str, number: int | None) -> int:
        """Return where a target puts a layer or an expert."""
        if number is None or kind not in self._borders:
            return 0
        return bisect.bisect(self._borders[kind], number) - 1

    def stored_name(self, name: str) -> str:
        role = self.roles[name]
        numbers = {
            kind: number - self._borders[kind][self._coordinate(kind, number)]
            for kind in self.rules.local_numbers
            if kind in self._borders and (number := local_number(role, kind)) is not None
        }
        return role.renumbered(name, numbers) if numbers else name

    def submesh_at(self, name: str, position: int) -> int:
        return self._submesh(self.roles[name].match.expert is not None, position)

    def _submesh(self, of_an_expert: bool, position: int) -> int:
        first = self._coords["layer"][position] * self._sizes["expert"]
        return first + of_an_expert * self._coords["expert"][position]

    def submeshes_of(self, name: str) -> Sequence[int]:
        within = self._coordinate("expert", self.roles[name].match.expert)
        return [stage * self._sizes["expert"] + within for stage in self._stages_of(name)]

    def _stages_of(self, name: str) -> Sequence[int]:
        rule, layer, count = self.roles[name].rule, self.roles[name].match.layer, self._sizes["layer"]
        if count == 1 or rule.stage == "all":
            return range(count)
        if rule.stage:
            stage = 0 if rule.stage == "first" else count - 1
        elif layer is not None:
            stage = self._coordinate("layer", layer)
        else:
            raise ArgumentError(
                f"The rule for {name!r} in {self.rules.name} gives it no stage.\n"
                'Put {layer} in its name, or add stage = "first", "last" or "all".'
            )
        return sorted({stage, count - 1}) if self._is_tied(rule) else (stage,)

    def _is_tied(self, rule: ShardingRule) -> bool:
        if rule.tied_to is None:
            return False
        if (said := self._config.is_tied(self.rules)) is not None:
            return said
        return not any(rule.tied_to.fullmatch(role.subject) for role in self.roles.values())

    def outline(self, name: str, submesh: int) -> Layout:
        rule, of_an_expert = self.roles[name].rule, self.roles[name].match.expert is not None
        if (key := (rule, of_an_expert, submesh)) not in self._outlines:
            axes: dict[str, int] = {}
            for axis, size in self._axes.items():
                copies = self._copies_of_a_head(rule) if axis == self.rules.tensor_axis else 1
                axes |= {axis: size // copies} | ({_COPY_AXIS: copies} if copies > 1 else {})
            if of_an_expert:
                del axes[self._axis_for["expert"]]
            # Drop a cut into one part, since its options, such as sizes=, are meant for a larger mesh.
            cuts = [cut if self._parts(cut) > 1 else None for cut in rule.cuts]
            self._outlines[key] = Layout(Mesh(axes, ranks=self._positions[of_an_expert, submesh]), *cuts)
        return self._outlines[key]

    def layout(self, name: str, submesh: int, shape: Shape) -> Layout:
        layout, dim = self._even_layout(name, submesh, shape), self.roles[name].rule.expert_dim
        if dim is not None and dim < len(shape) and not self._is_source:
            _require_enough(shape[dim], "expert", self._parts(layout.cut(dim)), self._axis_for["expert"])
        return chunked(layout, shape) if self.rules.blocks == "chunk" else layout

    def other_layout(self, name: str, submesh: int, shape: Shape) -> Layout | None:
        """Return `torch.chunk`'s blocks, unless the config shows that the last shard has lost rows."""
        if self.rules.blocks:
            return None
        rule = self.roles[name].rule
        stated = self._config.value(rule.extent)
        if stated and rule.dim is not None and shape[rule.dim] != stated * rule.fused:
            return None
        return chunked(self._even_layout(name, submesh, shape), shape)

    def extent_of(self, name: str, shape: Shape) -> tuple[str, int] | None:
        rule = self.roles[name].rule
        if rule.extent is None or rule.dim is None or rule.dim >= len(shape):
            return None
        return rule.extent, shape[rule.dim] // rule.fused

    def counterparts(self, name: str) -> Sequence[str]:
        return [other for other in self._by_template[_template(name, self.roles[name])] if other != name]

    @functools.cached_property
    def _by_template(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name, role in self.roles.items():
            names[_template(name, role)].append(name)
        return names

    def unlike_their_parameters(self) -> list[str]:
        """Return the optimizer's states that a rule replicates, though their parameters are cut."""
        return [
            name
            for name, role in self.roles.items()
            if state_key(name) in SHAPED_STATE and not role.follows and not role.rule.cuts
            if (parameter := self.matcher.parameter_of(name))
            and any(self._parts(cut) > 1 for cut in parameter.rule.cuts)
        ]

    def _even_layout(self, name: str, submesh: int, shape: Shape) -> Layout:
        rule, outline = self.roles[name].rule, self.outline(name, submesh)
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
        return self._config.heads(kind, self.rules)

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
                # Key-value heads that are fused with others can't be copied.
                repeats = not any(
                    "kv_heads" in role.rule.heads and len(role.rule.heads) > 1 for role in self.roles.values()
                ) and (may_repeat or rule.heads == ("heads",))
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
        if "head_size" not in self.rules.config_keys:
            return
        if self._head_size is None:
            self._head_size = self._config.head_size(self.rules) or (size, found)
        if size != self._head_size[0]:
            raise LayoutError(
                f"A head has size {size} {found}, but {self._head_size[0]} {self._head_size[1]}.\n"
                "Check the source's mesh, and config.json or heads= and kv_heads=."
            )


def _template(name: str, role: TensorRole) -> str:
    return role.renumbered(name, {kind: "*" for kind in NUMBERED if role.match.number(kind) is not None})


def _require_enough(count: int, kind: str, size: int, axis: str) -> None:
    if 0 < count < size:
        places = "stages" if kind == "layer" else "positions"
        raise LayoutError(f"{count} {kind}s can't fill {size} {places}. Make {axis} at most {count}.")
