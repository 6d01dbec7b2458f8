"""Arguments that several commands take."""

import os
import re
from fractions import Fraction

from ..errors import ArgumentError

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:((?a:[KMGT]))(iB|B|)|B|)\s*", re.IGNORECASE)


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
    """Read a size. As elsewhere, MB is a power of 1000, and both MiB and a bare M are powers of 1024."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text)
    if match is None or ("." in match[1] and not match[2]):
        raise ArgumentError(f"{option} takes bytes or a size such as 16MiB, 100MB or 1.5GB, not {text!r}.")
    number, prefix, unit = match.groups("")
    scale: int = (1000 if unit.upper() == "B" else 1024) ** ["", *"KMGT"].index(prefix.upper())
    return int(Fraction(number) * scale)
