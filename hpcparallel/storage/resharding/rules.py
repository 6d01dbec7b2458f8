"""Reads a TOML file of rules. docs/resharding.md describes the file."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError, LayoutError
from ...layout.cuts import Cut
from ...layout.propagation import axes_of
from ...layout.text import parse_entries
from ..filesystem.json_io import read_bytes

_SHIPPED = {path.stem: str(path) for path in sorted(Path(__file__).parent.glob("*.toml"))}
_LARGEST_FILE = 1 << 20
_MOST_NAMES, _USUAL_LETTERS = 10_000, 200
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){32}""")
_LAYER = "{layer}"
_STAGES = ("first", "last", "all")
_FILE_KEYS = ("prefixes", "tensor_axis", "stage_axis", "other_axes", "config", "rule")
_CONFIG_KEYS = ("heads", "kv_heads", "head_size", "hidden_size", "layers", "tied")
_RULE_KEYS = ("names", "layout", "heads", "fused", "stage", "tied_to")


class ShardingRule(NamedTuple):
    """How some tensors are cut. `heads` and `fused` describe dimension `dim`, which the tensor axis cuts."""

    patterns: tuple[re.Pattern[str], ...]
    cuts: tuple[Cut | None, ...]
    dim: int | None
    heads: tuple[str, ...]
    fused: int
    stage: str | None
    tied_to: re.Pattern[str] | None


class ShardingRules:
    def __init__(self, given: str) -> None:
        """`given` is the name of shipped rules, or a path."""
        self.name, self._room = given, _MOST_NAMES
        if given not in _SHIPPED and not os.path.isfile(given) and re.fullmatch(r"[\w-]+", given):
            raise ArgumentError(
                f"There are no rules {given!r}.\nName one of {list(_SHIPPED)}, or a TOML file."
            )
        data = read_bytes(_SHIPPED.get(given, given), _LARGEST_FILE)
        try:
            if _DEEP_KEY.search(text := data.decode("utf-8-sig")):
                raise RecursionError
            self._read(tomllib.loads(text))
        except RecursionError:
            raise ArgumentError(f"{given} is nested far deeper than rules are.") from None
        except UnicodeDecodeError as error:
            raise ArgumentError(f"{given} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
        except ArgumentError as error:
            raise ArgumentError(f"In {given}: {error}") from None
        except ValueError as error:
            raise ArgumentError(f"{given} is not valid TOML: {error}") from error

    def _read(self, document: dict[str, Any]) -> None:
        _check_keys(document, _FILE_KEYS, "The file")
        self.tensor_axis = _text(document, "tensor_axis") or "tp"
        self.stage_axis = _text(document, "stage_axis") or "pp"
        self.axes = (self.tensor_axis, *_texts(document, "other_axes"))
        if self.stage_axis in self.axes:
            raise ArgumentError(f"The stage axis, {self.stage_axis}, can't also cut tensors.")
        self._prefixes = _texts(document, "prefixes") or ("",)
        config, tables = document.get("config", {}), document.get("rule")
        _check_keys(config, _CONFIG_KEYS, "[config]")
        self.config_keys = {name: key for name in config if (key := _text(config, name))}
        if not isinstance(tables, list) or not tables:
            raise ArgumentError("There are no rules. Start each with the line [[rule]].")
        self._rules = []
        for number, table in enumerate(tables, 1):
            try:
                self._rules.append(self._read_rule(table))
            except (ArgumentError, LayoutError) as error:
                raise ArgumentError(f"[[rule]] number {number}: {error}") from None

    def _read_rule(self, table: Any) -> ShardingRule:
        _check_keys(table, _RULE_KEYS, "A rule")
        names, heads, fused = _texts(table, "names"), _texts(table, "heads"), table.get("fused", 1)
        stage, tied_to = _text(table, "stage"), _text(table, "tied_to")
        cuts = parse_entries(_text(table, "layout") or "")
        axes = axes_of(*cuts)
        if not names:
            raise ArgumentError('It has no names. Give some, as in names = ["norm.weight"].')
        if stage not in (None, *_STAGES):
            raise ArgumentError(f"stage is one of {list(_STAGES)}, not {stage!r}.")
        if not set(axes) <= set(self.axes) or len(set(axes)) < len(axes) or ("layout" in table and not cuts):
            raise ArgumentError(
                f'A layout is written as in "tp" or "-,tp", not {table["layout"]!r}.\n'
                f"It may name each of {list(self.axes)} once. Declare more in other_axes."
            )
        if not set(heads) <= {"heads", "kv_heads"}:
            raise ArgumentError(f'heads is "heads", "kv_heads" or a list of them, not {table["heads"]!r}.')
        if type(fused) is not int or fused < 1 or (heads and fused > 1):
            raise ArgumentError(
                f"fused counts equal segments, in a rule without heads. It can't be {fused!r}."
            )
        plain = (dim for dim, cut in enumerate(cuts) if cut and cut.is_plain and self.tensor_axis in cut.axes)
        if (dim := next(plain, None)) is None and (heads or fused > 1):
            raise ArgumentError(f"heads and fused need a layout in which {self.tensor_axis} has no options.")
        patterns = tuple(map(self._pattern, names))
        return ShardingRule(
            patterns, cuts, dim, heads, fused, stage, self._pattern(tied_to) if tied_to else None
        )

    def _pattern(self, name: str) -> re.Pattern[str]:
        if re.search("[{}]", name.replace(_LAYER, "", 1)):
            raise ArgumentError(f"A name may have * and one {_LAYER}, but no other braces: {name!r}.")
        layer = "(?<![0-9])([0-9]{1,9})(?![0-9])"
        first, *rest = (layer.join(map(re.escape, part.split(_LAYER))) for part in name.split("*"))
        # Atomic groups take the first match of each part. Backtracking could take exponential time.
        body = "".join(
            [first, *(f"(?>.*?{part})" for part in rest[:-1]), *(f".*?{part}" for part in rest[-1:])]
        )
        source = f"(?:{'|'.join(map(re.escape, self._prefixes))}){body}"
        self._room -= -(-len(source) // _USUAL_LETTERS)
        if self._room < 0:
            raise ArgumentError(f"Rules may have {_MOST_NAMES:,} names, or fewer if those are long. Use *.")
        return re.compile(source, re.DOTALL)

    def match(self, name: str) -> tuple[ShardingRule, int | None] | None:
        """Return the first rule that matches a tensor, and the tensor's layer if it has one."""
        for rule in self._rules:
            for pattern in rule.patterns:
                if found := pattern.fullmatch(name):
                    return rule, int(found[1]) if pattern.groups else None
        return None


def _check_keys(table: Any, known: tuple[str, ...], what: str) -> None:
    if not isinstance(table, dict):
        raise ArgumentError(f"{what} must be a table, not {table!r}.")
    for key in table:
        if key not in known:
            close = "".join(
                f" Did you mean {word}?" for word in difflib.get_close_matches(key.lower(), known, 1)
            )
            raise ArgumentError(f"{what} has no key {key!r}, only {', '.join(known)}.{close}")


def _text(table: Mapping[str, Any], key: str) -> str | None:
    if not isinstance(value := table.get(key), str | None):
        raise ArgumentError(f"{key} must be a string, not {value!r}.")
    return value and value.strip()


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise ArgumentError(f"{key} must be a string or a list of strings, not {value!r}.")
    return tuple(item.strip() for item in listed)
