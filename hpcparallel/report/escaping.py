"""Escapes control characters. Names come from other people's files, and a terminal would obey any in them."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

# These are control characters other than tab and newline, marks that break or reorder a line, and bytes that
# were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(value: object) -> str:
    """Return a value's text, with its control characters written as Python escapes.

    Needs no MPI. Line breaks and tabs stay as they are.

    Parameters
    ----------
    value : object
        Anything that `str` takes.

    Returns
    -------
    str
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def one_line(value: object) -> str:
    """Return a value's text as `escaped` does, with line breaks and tabs escaped too.

    Needs no MPI. Use it for a name, whose line breaks would look like those of the output around it.

    Parameters
    ----------
    value : object
        Anything that `str` takes.

    Returns
    -------
    str
    """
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
    """Escape all that is printed to standard output or standard error within a `with` block.

    Needs no MPI.

    Returns
    -------
    context manager
    """
    out, err = (cast(TextIO, stream and _Escaping(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def unguarded(stream: TextIO) -> TextIO:
    """Internal: return the stream without its escaping.

    Tables and progress bars are drawn with control characters, and escape their own text.
    """
    return stream.stream if isinstance(stream, _Escaping) else stream
