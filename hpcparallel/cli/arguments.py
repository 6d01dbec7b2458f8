"""Arguments that several commands take."""

import os
import re

from ..errors import ArgumentError

_UNITS = {"": 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def tensor_in_file(text: str) -> tuple[str, str | None]:
    """Split FILE:NAME, where NAME may be left out for a file with one tensor.

    Either part may contain colons.
    """
    from ..storage.formats import format_of, is_plain_folder  # These load h5py, which few commands need.

    def holds_tensors(path: str) -> bool:
        return os.path.exists(path) and not is_plain_folder(path)

    text = os.path.expanduser(text)
    if ":" not in text or holds_tensors(text) or not format_of(text).has_names:
        return text, None
    colons = [at for at, letter in enumerate(text) if letter == ":"]
    at = next((at for at in colons if holds_tensors(text[:at])), colons[-1])
    return text[:at], text[at + 1 :] or None


def byte_count(text: str | None, option: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,30})\s*(B|[KMG]iB|)\s*", text)
    if match is None:
        raise ArgumentError(f"{option} takes bytes, KiB, MiB or GiB, as in 16MiB, not {text!r}.")
    return int(match[1]) * _UNITS[match[2]]
