"""Turns an exception into plain values and back, so that another rank can raise it without pickle."""

import sys
import traceback
from typing import Any, TypeVar

from ... import errors
from ...errors import Error, RemoteError, also_a
from .mpi import MPI, exception_with_message

E = TypeVar("E", bound=BaseException)

_MAX_TEXT = 20_000


def describe(error: BaseException) -> dict[str, Any]:
    kinds = type(error).__mro__
    ours = [kind.__name__ for kind in kinds if getattr(errors, kind.__name__, None) is kind]
    return {
        "ours": ours[0] if ours else None,
        "theirs": [[kind.__module__, kind.__qualname__] for kind in kinds if not issubclass(kind, Error)],
        "text": (str(error) if ours else f"{type(error).__name__}: {error}")[:_MAX_TEXT],
        "traceback": "".join(traceback.format_exception(error))[-_MAX_TEXT:],
        "errno": error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None,
    }


def rebuild(
    description: dict[str, Any],
    message: str,
    ours: type[Error] | None = None,
    theirs: type[Exception] | None = None,
) -> Error:
    """Return an error of ours that is also an instance of the original's class.

    That class is `theirs`, or else the original's nearest base class that this process has imported.
    """
    named = getattr(errors, description["ours"] or "", None)
    ours = ours or named or RemoteError
    known = filter(None, (theirs, *(_loaded_class(*name) for name in description["theirs"])))
    base = next((kind for kind in known if not issubclass(ours, kind)), Exception)
    error = also_a(ours, exception_with_message() if base is MPI.Exception else base, message)
    if isinstance(error, OSError):
        error.errno = description["errno"]
    return error


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def mark_shared(error: E, context: object) -> E:
    """Note that every rank of a group raises this error at the same point."""
    error.__dict__.setdefault("_shared_by", set()).add(id(context))
    return error


def is_shared(error: BaseException, context: object) -> bool:
    return id(context) in getattr(error, "_shared_by", ())


def as_echo(error: E, is_echo: bool = True) -> E:
    """Note that another rank raised the same error, and is the one to report it."""
    error.__dict__["_is_echo"] = is_echo
    return error


def is_echo(error: BaseException) -> bool:
    return bool(getattr(error, "_is_echo", False))
