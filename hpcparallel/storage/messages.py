"""The warnings and errors that several formats give. Lists of names are cut short where they are long."""

import warnings
from collections.abc import Collection

from ..errors import StorageError, UnknownNameError
from ..tensor.lost_writes import user_frame

_MOST_LISTED = 20


def listing(items: Collection[object]) -> str:
    """Return the items one to a line, each after a line break."""
    lines = "".join(f"\n  {item}" for item in list(items)[:_MOST_LISTED])
    return lines + _more(items, "\n  ")


def unknown_name(path: str, problem: str, names: list[str]) -> UnknownNameError:
    return UnknownNameError(f"{path} {problem}.\nIt has {names[:_MOST_LISTED]}{_more(names, ' ')}.")


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed while it was read. Wait for its writer, and run again.")


def warn_user(message: str) -> None:
    """Warn at the line of the user's code that made the call."""
    frame = user_frame()
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    module = frame.f_globals.get("__name__")
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, module, shown)


def _more(items: Collection[object], separator: str) -> str:
    return f"{separator}and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
