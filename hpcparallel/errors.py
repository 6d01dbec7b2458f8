"""The errors of hpcparallel. Each derives from `Error` and from the fitting built-in."""

import functools
import importlib
from types import ModuleType

# A rank that has failed waits only this long to tell the others, because they may have hours of work left.
SECONDS_TO_SHARE_A_FAILURE = 3.0


class Error(Exception):
    """Base of every error that hpcparallel raises."""

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError would rebuild it from errno.
        return str(self.args[0]) if self.args else ""


class ArgumentError(Error, ValueError):
    """An argument or setting has a value that can't work."""


class LayoutError(Error, ValueError):
    """A mesh or layout is malformed, or doesn't fit the shape or the group."""

    def __str__(self) -> str:
        # Shorten long lines, because the message quotes layouts, which may list a million ranks.
        lines = super().__str__().split("\n")
        return "\n".join(line if len(line) <= 1000 else f"{line[:500]} ... {line[-500:]}" for line in lines)


class IndexingError(Error, IndexError, ValueError):
    """An index or axis is out of range."""


class UnsupportedError(Error, TypeError):
    """A type or operation that hpcparallel doesn't handle."""


class MismatchError(Error, ValueError, RuntimeError):
    """Ranks disagree about a collective call, or a message doesn't fit its buffers."""


class RankLeftError(Error, RuntimeError):
    """A rank ended while this one still needed it."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran past its time limit."""


class AbandonedError(ArgumentError, RuntimeError):
    """A rank gave up in the middle of a call, so its group takes no more calls."""


class MessageError(Error, ValueError):
    """A message is damaged or past a limit."""


class RemoteError(Error, RuntimeError):
    """A callback or handler raised. Where it can be, this is also of the type that was raised."""


class UnknownNameError(Error, KeyError):
    """There is no dataset, group or RPC method of that name."""


class LaunchError(Error, RuntimeError):
    """MPI is missing, or doesn't match its launcher."""


class StorageError(Error, OSError):
    """A file can't be read or written. Where it applies, this is also e.g. a FileNotFoundError."""


class CorruptionError(StorageError, ValueError):
    """A file's contents are damaged."""


class PipelineError(Error, ValueError, RuntimeError):
    """A pipeline can't run in its work directory, or can't store its state."""


class DeviceError(Error, RuntimeError):
    """A device is absent, or one of its calls failed."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


class Stopped(Error, SystemExit):
    """A pipeline was told to stop and has checkpointed. Left uncaught, it exits with status 75."""

    STATUS = 75  # EX_TEMPFAIL: try again

    def __init__(self, message: str = "stopped") -> None:
        super().__init__(message)
        self.code = self.STATUS


class LostWriteWarning(UserWarning):
    """A copy that NumPy would have made a view, such as `t[1:]`, was written to and then dropped unread."""


def unchangeable(owner: object, name: str, remedy: str) -> Error:
    """Return the error for assigning to an attribute that says how data is laid out."""
    message = f"The {name} of a {type(owner).__name__} can't be changed.\n{remedy}"
    return also_a(UnsupportedError, AttributeError, message)


def also_a(ours: type[Error], theirs: type[BaseException], message: str) -> Error:
    """Make an error of ours that `except theirs` catches too."""
    error = _blank(_joined(ours, theirs))  # type: ignore[arg-type]
    error.args = (message,)
    return error


def _blank(kind: type[Error]) -> Error:
    """Create an error without calling __init__, whose arguments we don't know for a foreign class."""
    # Only the base class that sets the memory layout may allocate. For OSError and RuntimeError, that is
    # OSError.
    return kind.__base__.__new__(kind)  # type: ignore[call-overload]


@functools.lru_cache(maxsize=256)
def _joined(ours: type[Error], theirs: type[BaseException]) -> type[Error]:
    if issubclass(theirs, Error):
        return theirs
    if issubclass(ours, theirs):
        return ours
    try:
        kind = type(ours.__name__, (ours, theirs), {"__module__": __name__})
        _blank(kind)
    except TypeError:  # the class can't be extended, or made without arguments
        return ours
    return kind


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which can't be imported ({error}).\n"
            f"Install the {extra} extra: in the hpcparallel checkout, pip install '.[{extra}]'"
        ) from error
