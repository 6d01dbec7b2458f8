"""Lets a trace see the public calls, at no cost while there is none.

A wrapper would slow a tiny call by several percent for good, and replacing names would miss a function or
bound method that the user took earlier. So while a trace runs, each marked function has its code replaced by
a jump to the handler, and it gets its own code back afterwards.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Name: TypeAlias = str | Callable[..., str]
"""What a trace calls a function, or a function that gives that from its positional arguments."""


@dataclass(frozen=True, slots=True)
class Probe:
    function: Any
    name: Name
    is_phase: bool
    """Whether it is a part of a long call of ours, and is shown although the user didn't call it."""


Handler: TypeAlias = Callable[[Probe, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets a probe, a function that does the real work, and the arguments."""

_SPECIAL_METHODS = ("__call__", "__next__")

_probes: dict[FunctionType, Probe] = {}
_own_code: dict[FunctionType, tuple[CodeType, Any]] = {}
_handler: Handler | None = None


def mark(*things: Any, name: Name | None = None, is_phase: bool = False) -> None:
    """Mark functions, and the public methods that classes define. A function keeps its first mark."""
    for thing in things:
        if isinstance(thing, type):
            named = vars(thing).items()
            mark(*(each for key, each in named if not key.startswith("_") or key in _SPECIAL_METHODS))
        elif isinstance(function := getattr(thing, "__func__", thing), FunctionType):
            probe = _probes.setdefault(function, Probe(function, name or _bare_name(function), is_phase))
            if _handler and function not in _own_code:
                _arm(probe, _handler)


def arm(handler: Handler) -> None:
    """Send all calls of marked functions to `handler`, also of those that are marked later."""
    global _handler
    _handler = handler
    for probe in _probes.values():
        _arm(probe, handler)


def disarm() -> None:
    global _handler
    _handler = None
    while _own_code:
        function, (code, wrapped) = _own_code.popitem()
        function.__code__ = code
        del vars(function)["__wrapped__"]
        if wrapped:
            vars(function)["__wrapped__"] = wrapped


def _bare_name(function: FunctionType) -> str:
    if function.__name__ in ("__init__", "__call__"):
        return function.__qualname__.partition(".")[0]
    return function.__name__.strip("_")


def _arm(probe: Probe, handler: Handler) -> None:
    function, code = probe.function, probe.function.__code__
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    twin.__annotations__ = function.__annotations__
    _own_code[function] = code, vars(function).get("__wrapped__")
    vars(function).setdefault("__wrapped__", twin)  # from which `inspect` takes the signature
    jump, target = _jump(len(code.co_freevars)), functools.partial(handler, probe, twin)
    function.__code__ = jump.replace(
        co_consts=tuple(target if each == "target" else each for each in jump.co_consts),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
    )


@functools.cache
def _jump(cells: int) -> CodeType:
    """Return code that passes its arguments to the constant "target".

    It must have as many free variables as the code that it replaces.
    """
    names = "".join(f"cell{number}, " for number in range(cells))
    text = f"""
        def enclosing({names}):
            def jump(*arguments, **options):
                {f"nonlocal {names[:-2]}" if cells else ""}
                target = "target"
                return target(arguments, options)
            return jump
    """
    scope: dict[str, Any] = {}
    exec(compile(inspect.cleandoc(text), "<traced>", "exec"), scope)
    code: CodeType = scope["enclosing"](*[None] * cells).__code__
    return code
