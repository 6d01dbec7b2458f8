"""What the rules need to know about a model, from its config.json and the caller's options."""

import functools
from collections.abc import Mapping
from typing import Any

from ...errors import ArgumentError
from ...layout.shapes import whole_number
from ..filesystem.json_io import read_json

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

    def count(self, name: str, keys: Mapping[str, str]) -> int | None:
        if name in self._options:
            return self._options[name]
        value = self._document.get(keys[name]) if name in keys else None
        if value is not None and (type(value) is not int or value < 1):
            raise ArgumentError(
                f"{keys[name]} in {self.path} must be a whole number from 1 up, not {value!r}."
            )
        return value

    def heads(self, name: str, keys: Mapping[str, str]) -> int:
        """Return a number of heads. The key-value heads default to the number of query heads."""
        if count := self.count(name, keys) or self.count("heads", keys):
            return count
        lack = f"{self.path} has no {keys.get('heads', 'key that the rules name')}"
        raise ArgumentError(
            "Attention is cut between heads, but their number is unknown: "
            f"{lack if self.path else f'there is no {CONFIG} beside the sources'}.\n"
            "Give config= (--config), or heads= and kv_heads= (--heads, --kv-heads)."
        )

    def head_size(self, keys: Mapping[str, str]) -> int | None:
        """Return the size of a head, or None if the config doesn't give it or `heads=` overrides it."""
        if "heads" in self._options:
            return None
        width = self.count("hidden_size", keys)
        return self.count("head_size", keys) or (width and width // self.heads("heads", keys))

    def is_tied(self, keys: Mapping[str, str]) -> bool | None:
        value = self._document.get(keys["tied"]) if "tied" in keys else None
        if not isinstance(value, bool | None):
            raise ArgumentError(f"{keys['tied']} in {self.path} must be true or false, not {value!r}.")
        return value
