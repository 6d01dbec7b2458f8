"""Reads the names in a training checkpoint, which wraps a model's tensors and adds an optimizer's state."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ..filesystem.json_io import parse_json

SHAPED_STATE = frozenset(
    {
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"),  # Adam and its kin
        *("momentum_buffer", "square_avg", "grad_avg", "acc_delta"),  # SGD, Muon, RMSprop and Adadelta
        *("sum", "ax", "prev", "step_size", "variance"),  # Adagrad, ASGD, Rprop and Adafactor's vectors
    }
)
"""The keys of an optimizer's state that have a value for each element of the parameter."""

_SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})  # These have one value for the parameter.

# Only known words count. Any other prefix may be another network, whose heads and layers differ.
_WORD = "(?:app|checkpoint|ckpt|dict|ema|model|module|net|network|sd|state|train|trainer|weights)"
_OUTER_WRAPPER = re.compile(rf"{_WORD}(?:_{_WORD})*\.", re.IGNORECASE)
# torch.compile, activation checkpointing and FSDP can wrap any submodule.
_INNER_WRAPPER = re.compile(r"(?<![^.])_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
_BEFORE_PARAMETER = re.compile(r"(?<![^.])(?:state|opt(?:im|imizer)?(?:_state)?)\.", re.IGNORECASE)
NUMBERED_STATE = re.compile(r"(.*\.|)state\.([0-9]{1,9})\.[^.]+", re.DOTALL)
_MOST_WRAPPERS = 16


def unwrapped(name: str) -> list[str]:
    """Return a name as it is, and then with ever fewer of its wrappers."""
    names = [name, _INNER_WRAPPER.sub("", name)]
    while len(names) < _MOST_WRAPPERS and (wrapper := _OUTER_WRAPPER.match(names[-1])):
        names.append(names[-1][wrapper.end() :])
    return list(dict.fromkeys(names))


def state_key(name: str) -> str | None:
    """Return the last part of a name, if that is a key of an optimizer's state."""
    _, dot, key = name.rpartition(".")
    return key if dot and (key in SHAPED_STATE or key in _SCALAR_STATE) else None


def is_numbered_state(name: str) -> bool:
    """Return whether an optimizer's state gives its parameter by number, as `optimizer.state_dict()` does."""
    return bool(NUMBERED_STATE.fullmatch(name))


class OptimizerParameters:
    """Tells which parameter a tensor of an optimizer's state belongs to.

    `varying` has the keys of `metadata` whose values differ between the sources.
    """

    def __init__(self, metadata: Mapping[str, Any], varying: Collection[str]) -> None:
        self._metadata, self._varying = metadata, varying
        self._names: dict[str, dict[int, str]] = {}

    def candidates(self, name: str) -> list[str]:
        """Return what the parameter may be called, with its wrappers. There is nothing if it is unknown."""
        if numbered := NUMBERED_STATE.fullmatch(name):
            if (optimizer := numbered[1]) not in self._names:
                self._names[optimizer] = self._names_by_number(optimizer + "param_groups")
            parameter = self._names[optimizer].get(int(numbered[2]))
            return [] if parameter is None else [parameter]
        path = name.rpartition(".")[0]
        starts = [found.end() for found in _BEFORE_PARAMETER.finditer(path)][:_MOST_WRAPPERS]
        return [path[start:] for start in (*starts, 0)]

    def unnamed_groups(self, key: str) -> dict[str, list[int]]:
        """Return the numbers in each of an optimizer's flattened groups, by its key, unless any has names."""
        groups = {}
        for group in self._flattened_groups(key):
            groups[group] = numbers = self._value(f"{group}.params")
            if f"{group}.param_names" in self._metadata or not _is_list_of(numbers, int):
                return {}
        return groups

    def _names_by_number(self, key: str) -> dict[int, str]:
        """Return the names that an optimizer's groups give their parameters, unless anything is in doubt."""
        pairs: list[tuple[int, str]] = []
        for numbers, names in self._groups(key):
            if not (_is_list_of(numbers, int) and _is_list_of(names, str) and len(numbers) == len(names)):
                return {}
            pairs += zip(numbers, names, strict=True)
        return dict(pairs) if len(dict(pairs)) == len(pairs) else {}

    def _groups(self, key: str) -> Iterator[tuple[Any, Any]]:
        """Yield `params` and `param_names` of each group, whether the list of groups is flattened or not."""
        if _is_list_of(groups := self._value(key), dict):
            yield from ((group.get("params"), group.get("param_names")) for group in groups)
        for group in self._flattened_groups(key):
            yield self._value(f"{group}.params"), self._value(f"{group}.param_names")

    def _flattened_groups(self, key: str) -> list[str]:
        keys = (own for own in self._metadata if own.startswith(key + ".") and own.endswith(".params"))
        return [own.removesuffix(".params") for own in keys]

    def _value(self, key: str) -> Any:
        value = None if key in self._varying else self._metadata.get(key)
        try:  # safetensors keeps lists as JSON, and HDF5 as arrays.
            value = parse_json(value) if isinstance(value, str) else value
        except ValueError:
            return None
        return value.tolist() if isinstance(value, np.ndarray) else value


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is kind for item in value)
