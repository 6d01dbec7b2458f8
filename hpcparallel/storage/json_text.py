"""Parsing JSON that a user's file holds, within bounds."""

import json
from typing import Any, AnyStr

# Python takes up to 250 bytes for a value that the text gives in five.
MOST_MARKS = 5_000_000


def parse_json(text: AnyStr, most_marks: int = MOST_MARKS, **options: Any) -> Any:
    """Raises only ValueError. Marks are commas, colons and opening brackets: each value needs one."""
    if sum(map(text.count, ",:[{" if isinstance(text, str) else b",:[{")) > most_marks:
        raise ValueError(f"it has over {most_marks:,} commas, colons and brackets")
    try:
        return json.loads(text, **options)
    except RecursionError:
        raise ValueError("it is nested too deep") from None
