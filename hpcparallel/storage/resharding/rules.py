"""Reads a TOML file of rules. docs/resharding.md describes the file."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError, LayoutError
from ...layout.cuts import Cut
from ...layout.propagation import axes_of
from ...layout.text import parse_entries
from ..filesystem.json_io import read_bytes

_SHIPPED = {path.stem: str(path) for path in sorted(Path(__file__).parent.glob("*.toml"))}
MODEL_TYPES = {name: name for name in _SHIPPED} | dict.fromkeys(["mistral", "qwen2", "smollm3"], "llama")
"""The shipped rules for each `model_type` of a config."""

NUMBERED = ("layer", "expert")
"""What a number in a tensor's name can count."""

_RESERVED_NAMES = ("gpt2", "llama")  # The names of other shipped rules give way to a user's file.
_LARGEST_FILE = 1 << 20
_MOST_NAMES, _USUAL_LETTERS = 10_000, 200
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){32}""")
_STAGES = ("first", "last", "all")
_BLOCKS = ("array_split", "chunk")
_FILE_KEYS = (
    *("extends", "prefixes", "tensor_axis", "stage_axis", "expert_axis", "other_axes"),
    *("local_numbers", "blocks", "config", "defaults", "rule"),
)
_CONFIG_KEYS = ("heads", "kv_heads", "head_size", "hidden_size", "layers", "experts", "tied")
_RULE_KEYS = ("names", "layout", "heads", "fused", "stage", "tied_to", "expert_dim", "extent")


class ShardingRule(NamedTuple):
    """How some tensors are cut. `heads`, `fused` and `extent` describe `dim`, which the tensor axis cuts."""

    patterns: tuple[re.Pattern[str], ...] = ()
    cuts: tuple[Cut | None, ...] = ()
    dim: int | None = None
    heads: tuple[str, ...] = ()
    fused: int = 1
    stage: str | None = None
    tied_to: re.Pattern[str] | None = None
    expert_dim: int | None = None
    extent: str | None = None

    def for_a_scalar(self) -> "ShardingRule":
        """Return a rule that replicates a tensor on the positions that this one gives a shard."""
        return ShardingRule(stage=self.stage, tied_to=self.tied_to)


class RuleMatch(NamedTuple):
    """The rule that a name matches, and the numbers in that name."""

    rule: ShardingRule
    layer: int | None = None
    expert: int | None = None
    found: re.Match[str] | None = None

    def number(self, kind: str) -> int | None:
        return self.layer if kind == "layer" else self.expert


class ShardingRules:
    def __init__(self, given: str, shipped: bool = False) -> None:
        """`given` is the name of shipped rules, or a path. With `shipped`, it is never a path."""
        self.name, self._room = given, _MOST_NAMES
        is_path = not shipped and given not in _RESERVED_NAMES and os.path.isfile(given)
        files = _read_with_bases(given, given if is_path else _locate(given, ""))
        with _errors_in(given):
            self._read_settings(_merged([document for _, document in files]))
        self.rules: list[ShardingRule] = []
        for name, document in files:
            for number, table in enumerate(document.get("rule", []), 1):
                with _errors_in(f"{name}: [[rule]] number {number}"):
                    self.rules.append(self._read_rule(table))
        if not self.rules:
            raise ArgumentError(f"In {given}: There are no rules. Start each with the line [[rule]].")

    def _read_settings(self, document: dict[str, Any]) -> None:
        self.tensor_axis = _text(document, "tensor_axis") or "tp"
        self.stage_axis = _text(document, "stage_axis") or "pp"
        self.expert_axis = _text(document, "expert_axis") or None
        if self.expert_axis == self.tensor_axis:
            raise ArgumentError(f"The tensor axis, {self.tensor_axis}, can't also be the expert axis.")
        axes = (self.tensor_axis, *filter(None, [self.expert_axis]), *document["other_axes"])
        self.axes: tuple[str, ...] = tuple(dict.fromkeys(axes))
        if self.stage_axis in self.axes:
            raise ArgumentError(f"The stage axis, {self.stage_axis}, can't also cut tensors.")
        self._prefixes: list[str] = document["prefixes"]
        self.local_numbers = _texts(document, "local_numbers")
        if not set(self.local_numbers) <= set(NUMBERED):
            raise ArgumentError(
                f'local_numbers is "layer", "expert" or a list of them, not {document["local_numbers"]!r}.'
            )
        self.blocks = _text(document, "blocks")
        if self.blocks not in (None, *_BLOCKS):
            raise ArgumentError(f"blocks is one of {list(_BLOCKS)}, not {self.blocks!r}.")
        config = document["config"]
        self.config_keys = {name: key for name in config if (key := _text(config, name))}
        self.defaults: dict[str, Any] = document["defaults"]
        for name, value in self.defaults.items():
            if name == "tied" and type(value) is not bool:
                raise ArgumentError(f"tied in [defaults] must be true or false, not {value!r}.")
            if name != "tied" and (type(value) is not int or value < 1):
                raise ArgumentError(f"{name} in [defaults] must be a whole number from 1 up, not {value!r}.")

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
        if any("{expert}" in name for name in names) and self.expert_axis in (None, *axes):
            raise ArgumentError(
                "A name with {expert} needs an axis that no dimension of its tensor is cut over.\n"
                'Put expert_axis = "ep" at the top of the file, and leave that axis out of the layout.'
            )
        expert_dim = table.get("expert_dim")
        if expert_dim is not None and (type(expert_dim) is not int or expert_dim < 0):
            raise ArgumentError(f"expert_dim is a dimension's number, from 0 up, not {expert_dim!r}.")
        patterns, head = tuple(map(self._pattern, names)), self._pattern(tied_to) if tied_to else None
        return ShardingRule(
            patterns, cuts, dim, heads, fused, stage, head, expert_dim, _text(table, "extent")
        )

    def _pattern(self, name: str) -> re.Pattern[str]:
        if re.search("[{}]", name.replace("{layer}", "", 1).replace("{expert}", "", 1)):
            raise ArgumentError(
                f"A name may have *, one {{layer}} and one {{expert}}, but no other braces: {name!r}."
            )
        first, *rest = map(_with_numbers, name.split("*"))
        # Atomic groups take the first match of each part. Backtracking could take exponential time.
        body = "".join(
            [first, *(f"(?>.*?{part})" for part in rest[:-1]), *(f".*?{part}" for part in rest[-1:])]
        )
        source = f"(?:{'|'.join(map(re.escape, self._prefixes))}){body}"
        self._room -= -(-len(source) // _USUAL_LETTERS)
        if self._room < 0:
            raise ArgumentError(f"Rules may have {_MOST_NAMES:,} names, or fewer if those are long. Use *.")
        return re.compile(source, re.DOTALL)

    def match(self, name: str) -> RuleMatch | None:
        """Return the first rule that matches the whole name."""
        for rule in self.rules:
            for pattern in rule.patterns:
                if found := pattern.fullmatch(name):
                    numbers = {kind: int(digits) for kind, digits in found.groupdict().items()}
                    return RuleMatch(rule, numbers.get("layer"), numbers.get("expert"), found)
        return None


def _with_numbers(text: str) -> str:
    """Return a regular expression for text, with a named group for {layer} and for {expert}."""
    source = re.escape(text)
    for kind in NUMBERED:
        source = source.replace(re.escape(f"{{{kind}}}"), f"(?<![0-9])(?P<{kind}>[0-9]{{1,9}})(?![0-9])")
    return source


def _locate(given: str, folder: str) -> str:
    """Return the path of shipped rules, or of a file relative to a folder."""
    if given in MODEL_TYPES:
        return _SHIPPED[MODEL_TYPES[given]]
    if not os.path.isfile(path := os.path.join(folder, given)) and re.fullmatch(r"[\w-]+", given):
        raise ArgumentError(f"There are no rules {given!r}.\nName one of {list(_SHIPPED)}, or a TOML file.")
    return path


def _read_with_bases(name: str, path: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the contents of a file, then of the one that it extends, and so on."""
    files: dict[str, tuple[str, dict[str, Any]]] = {}
    while (real := os.path.realpath(path)) not in files:
        files[real] = name, (document := _read_toml(name, path))
        with _errors_in(name):
            _check_outline(document)
            if not (base := _text(document, "extends")):
                return list(files.values())
            if "\0" in base:
                raise ArgumentError(f"extends names shipped rules or a file, not {base!r}.")
            path = _locate(os.path.expanduser(base), os.path.dirname(path))
        name = base if base in MODEL_TYPES else path
    circle = " extends ".join([*(each for each, _ in files.values()), name])
    raise ArgumentError(f"Rules can't build on themselves, but {circle}.")


def _read_toml(name: str, path: str) -> dict[str, Any]:
    data = read_bytes(path, _LARGEST_FILE)
    try:
        if _DEEP_KEY.search(text := data.decode("utf-8-sig")):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise ArgumentError(f"{name} is nested far deeper than rules are.") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except ValueError as error:
        raise ArgumentError(f"{name} is not valid TOML: {error}") from error


def _check_outline(document: dict[str, Any]) -> None:
    _check_keys(document, _FILE_KEYS, "The file")
    for table in ("config", "defaults"):
        _check_keys(document.get(table, {}), _CONFIG_KEYS, f"[{table}]")
    if not isinstance(document.get("rule", []), list):
        raise ArgumentError("There are no rules. Start each with the line [[rule]].")


def _merged(documents: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the settings of a file and its bases. Its values replace theirs, and its lists add to them."""
    merged: dict[str, Any] = {"config": {}, "defaults": {}, "other_axes": []}
    merged["prefixes"] = [] if _texts(documents[-1], "prefixes") else [""]
    for document in reversed(documents):
        tables = {key: merged[key] | document.get(key, {}) for key in ("config", "defaults")}
        lists = {key: [*_texts(document, key), *merged[key]] for key in ("prefixes", "other_axes")}
        merged |= document | tables | lists
    return merged


@contextlib.contextmanager
def _errors_in(place: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, LayoutError) as error:
        raise ArgumentError(f"In {place}: {error}") from None
    except RecursionError:  # A message shows a value, which may be nested too deep for that.
        raise ArgumentError(f"{place} is nested far deeper than rules are.") from None


def _check_keys(table: Any, known: tuple[str, ...], what: str) -> None:
    if not isinstance(table, dict):
        raise ArgumentError(f"{what} must be a table, not {table!r}.")
    for key in table:
        if key not in known:
            close = "".join(
                f" Did you mean {word}?" for word in difflib.get_close_matches(key.lower(), known, 1)
            )
            if key in _FILE_KEYS:  # TOML puts a key in the table above it.
                close = " Move it to the top of the file, above every line in brackets."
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
