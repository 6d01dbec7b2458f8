"""The JSON files that come with a checkpoint, and lists of names in messages."""

from collections.abc import Collection
from typing import Any

from ...errors import ArgumentError
from ..json_text import parse_json
from ..paths import explaining

_LARGEST_DOCUMENT = 100_000_000
_MOST_LISTED = 20


def read_bytes(path: str, limit: int = _LARGEST_DOCUMENT) -> bytes:
    with explaining("read", path), open(path, "rb") as file:
        if len(data := file.read(limit + 1)) > limit:
            raise ArgumentError(f"{path} has over {limit:,} bytes, so it can't be the file meant.")
    return data


def read_json(path: str) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        document = parse_json(data)
    except ValueError as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise ArgumentError(f"{path} must hold a JSON object, not a {type(document).__name__}.")
    return document


def listing(items: Collection[object]) -> str:
    """One item a line, each after a line break."""
    lines = "".join(f"\n  {item}" for item in list(items)[:_MOST_LISTED])
    return lines + (f"\n  and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else "")
