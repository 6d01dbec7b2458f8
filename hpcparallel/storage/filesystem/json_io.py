"""Reads small files and JSON from users, within limits on size."""

import json
from typing import Any, AnyStr

from ...errors import ArgumentError
from .paths import translate_os_errors

# Five bytes of JSON can become 250 bytes of Python objects.
MAX_DELIMITERS = 5_000_000
_LARGEST_DOCUMENT = 100_000_000


def parse_json(text: AnyStr, max_delimiters: int = MAX_DELIMITERS, **options: Any) -> Any:
    """Parse JSON, and raise only ValueError.

    The delimiters are commas, colons and opening brackets. Each value needs one, so they bound the memory.
    """
    if sum(map(text.count, ",:[{" if isinstance(text, str) else b",:[{")) > max_delimiters:
        raise ValueError(f"it has over {max_delimiters:,} commas, colons and brackets")
    try:
        return json.loads(text, **options)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def read_bytes(path: str, limit: int = _LARGEST_DOCUMENT) -> bytes:
    with translate_os_errors("read", path), open(path, "rb") as file:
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
