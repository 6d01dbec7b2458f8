"""Gives layers and experts their numbers in the whole model, where each position counts its own from 0."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...errors import CorruptionError
from .matching import TensorRole
from .schemes import HeldTensor


def local_number(role: TensorRole, kind: str) -> int | None:
    """Return a tensor's layer or expert, if that number alone decides where it goes."""
    is_pinned = kind == "layer" and (role.rule.stage or role.rule.tied_to)
    return None if is_pinned else role.match.number(kind)


def with_whole_numbers(
    stored: Mapping[str, HeldTensor], roles: Mapping[str, TensorRole], coords: Mapping[str, Sequence[int]]
) -> dict[str, HeldTensor]:
    """Return the tensors by their names in the whole model.

    For each kind of number that is local, `coords` has every position's coordinate on the axis for it.
    """
    starts = {kind: _starts(kind, stored, roles, along) for kind, along in coords.items()}
    shards: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name, held in stored.items():
        own = _own_numbers(name, roles[name], list(coords))
        for at, position in enumerate(held.positions):
            numbers = {kind: starts[kind][coords[kind][position]] + number for kind, number in own.items()}
            shards[roles[name].renumbered(name, numbers), name].append(at)
    tensors: dict[str, HeldTensor] = {}
    for (whole_name, name), places in sorted(shards.items()):
        if whole_name in tensors:
            raise CorruptionError(
                f"{tensors[whole_name].stored_name!r} and {name!r} would both be {whole_name!r} in the whole "
                "model.\nGive all tensors of a layer the same stage in the rules."
            )
        _, positions, shapes = stored[name]
        tensors[whole_name] = HeldTensor(
            name, [positions[at] for at in places], [shapes[at] for at in places]
        )
    return tensors


def _own_numbers(name: str, role: TensorRole, kinds: list[str]) -> dict[str, int]:
    """Return the local numbers in a name. An optimizer's numbered state has none."""
    numbers = {kind: number for kind in kinds if (number := local_number(role, kind)) is not None}
    return {} if role.renumbered(name, dict.fromkeys(numbers, "?")) == name else numbers


def _starts(
    kind: str, stored: Mapping[str, HeldTensor], roles: Mapping[str, TensorRole], coords: Sequence[int]
) -> list[int]:
    """Return the whole model's number for the first layer or expert at each coordinate."""
    numbers: list[set[int]] = [set() for _ in range(max(coords) + 1)]
    for name, held in stored.items():
        for number in _own_numbers(name, roles[name], [kind]).values():
            for position in held.positions:
                numbers[coords[position]].add(number)
    for at, own in enumerate(numbers):
        if missing := set(range(len(own))) - own:
            place = f"stage {at}" if kind == "layer" else f"position {at} on the expert axis"
            raise CorruptionError(
                f"By local_numbers in the rules, {place} numbers its {kind}s from 0. It has {kind} "
                f"{max(own)}, but no {kind} {min(missing)}.\n"
                "If the files have the whole model's numbers, read them by rules without local_numbers."
            )
    return list(itertools.accumulate(map(len, numbers), initial=0))
