"""`fuse` and `explain`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from ..device import blocks
from ..errors import MissingExtraError, UnsupportedError, import_extra
from ..report import one_line
from ..tensor import HaloTensor, ShardedTensor
from . import hooks
from .forms import Unfusable
from .graph import link_of
from .scope import Scope, current
from .storing import finish

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_QUIET_MODES = frozenset({"ignore", "warn", "print"})


class FusedFunction(Generic[Arguments, Result]):
    """A function whose slices and elementwise operations run as compiled loops. Made by `fuse`."""

    __wrapped__: Callable[Arguments, Result]
    __qualname__: str

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if current.scope is not None or not _can_fuse():
            return self.__wrapped__(*arguments, **options)
        try:
            scope = current.scope = Scope()
            result = self.__wrapped__(*arguments, **options)
            finish(scope)
        finally:
            current.scope = None
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Bind as the function does, so that a method can be explained too."""
        if instance is None or not hasattr(self.__wrapped__, "__get__"):
            return self
        bound = object.__new__(FusedFunction)
        vars(bound).update(vars(self), __wrapped__=self.__wrapped__.__get__(instance, owner))
        return bound

    def __reduce__(self) -> str:
        return self.__qualname__

    def explain(self, *arguments: Any, **options: Any) -> str:
        """Call the function, and say what was fused, what moved, and why anything ran as usual.

        Collective, as the function is. Tensors among the arguments then get their old values back. Any
        other side effects stay.

        Parameters
        ----------
        *arguments, **options
            The function's arguments.

        Returns
        -------
        str
            The events on this rank, under the lines of the function that caused them.
        """
        given = inspect.signature(self.__wrapped__).bind(*arguments, **options).arguments
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, ShardedTensor)]
        saved = [(t, blocks.copy_to(_memory_of(t), t.device)) for t in tensors if blocks.is_writable(t.local)]
        outer, notes = (current.notes, current.names), Counter[tuple[str, str]]()
        current.notes, current.names = notes, []
        try:
            for name, value in given.items():
                with contextlib.suppress(Unfusable):
                    current.names += [(name, link_of(value))] if isinstance(value, ShardedTensor) else []
            self(*arguments, **options)
        finally:
            current.notes, current.names = outer
            for t, values in saved:
                blocks.assign(_memory_of(t), values)
        lines = [
            f"{place}: {text}{f' ({count} times)' * (count > 1)}" for (place, text), count in notes.items()
        ]
        return "\n".join(map(one_line, lines or ["The call made no operation that could be fused."]))


def fuse(function: Callable[Arguments, Result]) -> FusedFunction[Arguments, Result]:
    """Make a function's slices and elementwise operations run as compiled loops over the shards.

    Not collective, but a call of the result is, unless it only combines tensors of one shape and layout. The
    function gives the results and side effects that it gives without this, within rounding. It needs the
    `fuse` extra, and without that runs as usual.

    Parameters
    ----------
    function : callable
        A function or method. Its Python runs at every call.

    Returns
    -------
    FusedFunction

    Examples
    --------
    >>> @hp.fuse
    ... def smooth(a, b):
    ...     b[1:-1] = (a[2:] + a[:-2]) / 2
    >>> a = hp.distribute(np.arange(6.0) ** 2, hp.Layout(world.mesh("x"), "x"))
    >>> smooth(a, b := np.zeros_like(a))
    >>> b.gather()
    array([ 0.,  2.,  5., 10., 17.,  0.])
    """
    if not callable(function):
        raise UnsupportedError(f"fuse takes a function, not a {type(function).__name__}.\nWrite @hp.fuse.")
    return FusedFunction(function)


def _memory_of(t: ShardedTensor) -> Any:
    return t.padded if isinstance(t, HaloTensor) else t.local


def _can_fuse() -> bool:
    if reason := _missing_compiler():
        current.note(f"not fused: anything, because {reason}")
    elif not _QUIET_MODES.issuperset(np.geterr().values()):
        current.note("not fused: anything, because np.errstate asks to hear of floating-point errors")
    else:
        return True
    return False


@functools.cache
def _missing_compiler() -> str | None:
    """Get ready to fuse, or warn once and return why that is not possible."""
    try:
        import_extra("numba", "fuse", "hp.fuse")
    except MissingExtraError as error:
        warnings.warn(f"{error}\nUntil then, fused functions run as usual.", RuntimeWarning, stacklevel=4)
        return " ".join(str(error).split("\n"))
    hooks.install()
    return None
