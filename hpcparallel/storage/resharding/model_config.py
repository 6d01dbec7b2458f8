"""What the rules need to know about a model, from its config.json and the caller's options."""

import functools
from typing import Any

from ...errors import ArgumentError
from ...layout.shapes import whole_number
from ..filesystem.json_io import read_json
from .rules import MODEL_TYPES, ShardingRules

CONFIG = "config.json"


class ModelConfig:
    """A model's settings. Its file is read only if a value in it is needed."""

    def __init__(self, path: str | None, heads: int | None, kv_heads: int | None) -> None:
        self.path = path
        options = {"heads": heads, "kv_heads": kv_heads}
        self._options = {name: whole_number(n, name, 1) for name, n in options.items() if n is not None}

    @functools.cached_property
    def _document(self) -> dict[str, Any]:
        return read_json(self.path) if self.path else {}

    def pick_rules(self) -> ShardingRules:
        """Return the shipped rules for the config's `model_type`."""
        kind = self._document.get("model_type")
        if isinstance(kind, str) and (name := MODEL_TYPES.get(kind.strip().lower())):
            return ShardingRules(name, shipped=True)
        lack = "no model_type" if kind is None else f"the model_type {kind!r}, for which no rules are shipped"
        raise ArgumentError(
            f"{self._describe(lack)}.\nGive rules= (--rules), as a TOML file or one of "
            f"{sorted(MODEL_TYPES)}, or give config= (--config) with one of those as its model_type."
        )

    def count(self, name: str, rules: ShardingRules) -> int | None:
        if name in self._options:
            return self._options[name]
        return self.value(rules.config_keys.get(name)) or rules.defaults.get(name)

    def value(self, key: str | None) -> int | None:
        """Return the count that the file has under a key."""
        value = None if key is None else self._document.get(key)
        if value is not None and (type(value) is not int or value < 1):
            raise ArgumentError(f"{key} in {self.path} must be a whole number from 1 up, not {value!r}.")
        return value

    def heads(self, name: str, rules: ShardingRules) -> int:
        """Return a number of heads. The key-value heads default to the number of query heads."""
        if count := self.count(name, rules) or self.count("heads", rules):
            return count
        lack = self._describe(f"no {rules.config_keys.get('heads', 'key that the rules name')}")
        raise ArgumentError(
            f"Attention is cut between heads, but their number is unknown: {lack}.\n"
            "Give config= (--config), or heads= and kv_heads= (--heads, --kv-heads)."
        )

    @property
    def is_compressed(self) -> bool:
        """Whether the model is quantized or pruned, so that its shapes needn't be those of its settings."""
        return bool(self._document.get("quantization_config") or self._document.get("pruned_heads"))

    def head_size(self, rules: ShardingRules, of_the_whole: bool = False) -> tuple[int, str] | None:
        """Return the size of a head and what says so, or None if nothing does or `heads=` overrides it.

        With `of_the_whole`, a count that only repeats the file's overrides nothing.
        """
        if (given := self._options.get("heads")) and not (
            of_the_whole and given == self.value(rules.config_keys.get("heads"))
        ):
            return None
        if stated := self.value(key := rules.config_keys.get("head_size")):
            return stated, f"by {self.path}"
        if default := rules.defaults.get("head_size"):
            return default, f"by the default of {rules.name}, as {self._describe(f'no {key}')}"
        width = self.count("hidden_size", rules)
        return (size, f"by {self.path}") if (size := width and width // self.heads("heads", rules)) else None

    def is_tied(self, rules: ShardingRules) -> bool | None:
        key = rules.config_keys.get("tied")
        if key is None or (value := self._document.get(key)) is None:
            return rules.defaults.get("tied")
        if not isinstance(value, bool):
            raise ArgumentError(f"{key} in {self.path} must be true or false, not {value!r}.")
        return value

    def _describe(self, contents: str) -> str:
        return f"{self.path} has {contents}" if self.path else f"there is no {CONFIG} beside the sources"
