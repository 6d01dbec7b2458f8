"""The errors that several formats give. Lists of names are cut short where they are long."""

from collections.abc import Collection

from ..errors import StorageError, UnknownNameError

_MOST_LISTED = 20


def listing(items: Collection[object]) -> str:
    """Return the items one to a line, each after a line break."""
    lines = "".join(f"\n  {item}" for item in list(items)[:_MOST_LISTED])
    return lines + _more(items, "\n  ")


def unknown_name(path: str, problem: str, names: list[str]) -> UnknownNameError:
    return UnknownNameError(f"{path} {problem}.\nIt has {names[:_MOST_LISTED]}{_more(names, ' ')}.")


def too_new(what: str, version: int, newest: int) -> StorageError:
    return StorageError(
        f"{what} has format {version}, but this release reads up to {newest}.\nUpgrade hpcparallel."
    )


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed while it was read. Wait for its writer, and run again.")


def _more(items: Collection[object], separator: str) -> str:
    return f"{separator}and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
