"""Arguments that several commands take."""

import os


def tensor_in_file(text: str) -> tuple[str, str | None]:
    """FILE:NAME, or FILE alone for one that has a single tensor. Either part may contain colons."""
    text = os.path.expanduser(text)
    if ":" not in text or os.path.isfile(text) or text.lower().endswith(".npy"):
        return text, None
    colons = [at for at, letter in enumerate(text) if letter == ":"]
    at = next((at for at in colons if os.path.isfile(text[:at])), colons[-1])
    return text[:at], text[at + 1 :] or None
