"""Names come from other people's files, and a terminal obeys the control characters in them."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

# Controls but tab and newline, marks that break or reorder a line, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(value: object) -> str:
    """Its text, with control characters written as in Python. Lines and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def one_line(value: object) -> str:
    """Like `escaped`, for a name, whose own line breaks would pass for ours."""
    return escaped(value).replace("\n", "\\n").replace("\t", "\\t")


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def escaping_output() -> Iterator[None]:
    """Within it, all that is printed to standard output or error is `escaped`."""
    out, err = (cast(TextIO, stream and _Escaping(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def unguarded(stream: TextIO) -> TextIO:
    """For tables and bars, which are drawn with control characters, and escape their own text."""
    return stream.stream if isinstance(stream, _Escaping) else stream
