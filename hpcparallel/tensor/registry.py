"""The registry of array operations.

`@operation` declares one. From that it gets its NumPy functions, its method and its place in the docs.
A NumPy function that is not declared raises, so that nothing gathers silently.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .. import probes
from ..comm import check_collective, guard_collective
from ..device import blocks
from ..device.torch_tensors import array_of, is_torch_tensor
from ..errors import ArgumentError, UnsupportedError
from .docstrings import complete_docstring
from .methods import ArrayMethods
from .primitives.operands import NumpyErrors, tensors_in
from .sharded import MAKE_IT_A_TENSOR, USE_APPLY_OR_GATHER, ShardedTensor, not_supported

Function = TypeVar("Function", bound=Callable[..., Any])

NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default
"""NumPy's mark for an argument that was not given."""

_INERT_OPTIONS = dict.fromkeys(("out", "dtype", "device", "like", "shape", "weights"), (None,)) | {
    "order": (None, "C", "K"),
    "where": (True,),
    "subok": (False, True),
    "overwrite_input": (False, True),
}


class When(enum.Enum):
    """When all ranks must make a call together. Each value is the sentence that the docs print."""

    ALWAYS = "Collective."
    IF_MOVING = "Collective only if an operand must be redistributed, or has a sum pending."
    IF_PENDING = "Collective only if a sum is pending."
    NEVER = "Not collective."


@dataclass(frozen=True, eq=False)
class Operation:
    """A declared operation. `operation` describes the fields."""

    function: Callable[..., Any]
    numpy_functions: tuple[Callable[..., Any], ...]
    method: str | None
    is_property: bool
    collective: When

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def call(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Run the operation. `name` is what the user called, for messages and for the ranks to compare."""
        if (lead := self._collective_operand(arguments, options)) is None:
            return self._call_checked(name, arguments, options)
        # A rank that fails anywhere in the call, even on its arguments, tells the other ranks.
        with guard_collective(lead.group.context, name):
            result = self._call_checked(name, arguments, options)
        if not isinstance(result, np.generic | bool):
            # The result was allocated after the last agreement, and that may have failed on another rank.
            with check_collective(lead.group.context, f"the end of {name}"):
                pass
        return result

    def _collective_operand(self, arguments: Sequence[Any], options: dict[str, Any]) -> ShardedTensor | None:
        """Return a tensor whose whole group makes this call, if the call is known to be collective.

        With `IF_MOVING`, only the function can tell, so it guards its own moves.
        """
        if self.collective is When.ALWAYS:
            return next(tensors_in([*arguments, *options.values()]), None)
        if self.collective is When.IF_PENDING:
            return next((t for t in tensors_in([*arguments, *options.values()]) if t.layout.partial), None)
        return None

    def _call_checked(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        taken, out = self.signature.parameters, None
        if "torch" in sys.modules:  # Its tensors have a dtype and a shape, but not NumPy's.
            arguments = [array_of(each) if is_torch_tensor(each) else each for each in arguments]
            options = {
                key: array_of(each) if is_torch_tensor(each) else each for key, each in options.items()
            }
        if len(arguments) > self._most_positional:
            arguments, options = self._named_as_in_numpy(arguments, options)
        if options and "kwargs" not in taken:
            options = {
                key: value
                for key, value in options.items()
                if value is not NO_VALUE and (key in taken or not _is_inert(key, value))
            }
            out = None if "out" in taken else options.pop("out", None)
        if not accepts(self.function, len(arguments), tuple(options)):
            given = ", ".join(["..."] * len(arguments) + [f"{key}=..." for key in options])
            raise UnsupportedError(
                f"On a ShardedTensor, {name} takes ({', '.join(taken)}), not ({given}).\n"
                + USE_APPLY_OR_GATHER
            )
        gpu = self._gpu_of(arguments, options) if blocks.may_be_on_gpu() else None
        with NumpyErrors(name):
            if gpu:
                blocks.namespace(gpu)
            result = (
                self.function(*arguments, **options)
                if out is None
                else self._into(out, name, arguments, options)
            )
            if gpu:
                blocks.synchronize(gpu)
        return result

    def _gpu_of(self, arguments: Sequence[Any], options: dict[str, Any]) -> str | None:
        """Return the GPU that must be current for the call, and idle before and after it."""
        if self.collective is When.NEVER:  # These read no values, or wait by themselves.
            return None
        devices = (t.device for t in tensors_in([*arguments, *options.values()]))
        return next((device for device in devices if device.startswith("cuda")), None)

    @functools.cached_property
    def _most_positional(self) -> float:
        kinds = [each.kind for each in self.signature.parameters.values()]
        return (
            math.inf
            if inspect.Parameter.VAR_POSITIONAL in kinds
            else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
        )

    def _named_as_in_numpy(
        self, arguments: Sequence[Any], options: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Turn the arguments that only NumPy takes by position, such as `out`, into keywords."""
        count = int(self._most_positional)
        with contextlib.suppress(ValueError):  # Before NumPy 2.4, compiled functions have no signature.
            names = list(inspect.signature(self.numpy_functions[0]).parameters)
            named = dict(zip(names[count:], arguments[count:], strict=False))
            if count + len(named) == len(arguments) and named.keys().isdisjoint(options):
                return arguments[:count], named | options
        return arguments, options

    def _into(self, out: Any, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> ShardedTensor:
        """Run a function that takes no `out`, and assign its result."""
        if not isinstance(out, ShardedTensor):
            raise UnsupportedError(
                f"out= takes a ShardedTensor, not a {type(out).__name__}.\n{MAKE_IT_A_TENSOR}"
            )
        bound, tensors = (
            self.signature.bind(*arguments, **options),
            list(tensors_in([*arguments, *options.values()])),
        )
        # NumPy adds up in the dtype of `out`, so a wider one must not overflow.
        is_wider = all(np.can_cast(t.dtype, out.dtype) for t in tensors)
        if is_wider and "dtype" in self.signature.parameters and bound.arguments.get("dtype") is None:
            bound.arguments["dtype"] = out.dtype
        result = (self.function if tensors else self.numpy_functions[0])(*bound.args, **bound.kwargs)
        if out.shape != result.shape:
            raise ArgumentError(f"out= has shape {out.shape}, but the result of {name} has {result.shape}.")
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            raise UnsupportedError(
                f"out= has dtype {out.dtype}, which can't take the {result.dtype} of {name}."
            )
        out[...] = result
        return out


OPERATIONS: list[Operation] = []
_BY_NUMPY_FUNCTION: dict[Callable[..., Any], Operation] = {}
# A trace shows NumPy's dispatch under the name that the user called.
_DISPATCHED_NAMES: dict[str, probes.Name] = {
    "__array_function__": lambda t, function, *_: function.__name__,
    "__array_ufunc__": lambda t, ufunc, method, *_: f"{ufunc.__name__}.{method}".removesuffix(".__call__"),
}


def operation(
    *numpy_functions: Callable[..., Any],
    method: str | None = None,
    is_property: bool = False,
    collective: When = When.ALWAYS,
    shortcut: Callable[[ShardedTensor], Any] | None = None,
) -> Callable[[Function], Function]:
    """Declare the decorated function as an array operation.

    Parameters
    ----------
    *numpy_functions : callable
        The NumPy functions that it implements, with their argument names. A ufunc's method, such as
        `np.add.reduce`, counts as one, and `np.ufunc.outer` stands for every ufunc's. Unless the function
        takes `out`, the registry assigns the result to it. Without any, the function becomes the method as
        it is, and must guard its own collective steps.
    method : str, optional
        The name of the ShardedTensor method that calls it, with the tensor as its first argument.
    is_property : bool
        Whether that method is a property.
    collective : When
        When it is collective. A failure on one rank is then raised on all.
    shortcut : callable, optional
        A faster way to the same result, for a call of the method that leaves all its defaults.
    """

    def declare(function: Function) -> Function:
        declared = Operation(function, numpy_functions, method, is_property, collective)
        taken = [numpy_name(each) for each in numpy_functions if each in _BY_NUMPY_FUNCTION]
        if method in vars(ArrayMethods) or method in vars(ShardedTensor):
            taken.append(f"ShardedTensor.{method}")
        if taken:
            raise ArgumentError(f"{taken[0]} is already declared. Declare an operation once.")
        OPERATIONS.append(declared)
        _BY_NUMPY_FUNCTION.update(dict.fromkeys(numpy_functions, declared))
        if method:
            made = _make_method(declared, method, shortcut)
            setattr(ArrayMethods, method, property(made) if is_property else made)
            if not (collective is When.NEVER and method.startswith("_")):  # such as __repr__
                probes.mark(made, name=_DISPATCHED_NAMES.get(method))
        return function

    return declare


def call_numpy_function(
    function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Run the operation that was declared for a NumPy function, or raise if there is none."""
    if (declared := _BY_NUMPY_FUNCTION.get(function)) is None:
        raise UnsupportedError(not_supported(numpy_name(function)))
    return declared.call(numpy_name(function), arguments, options)


def is_declared(function: Callable[..., Any]) -> bool:
    return function in _BY_NUMPY_FUNCTION


def numpy_name(function: Callable[..., Any]) -> str:
    """Return a name such as "numpy.linalg.norm" or, for ufuncs, "matmul" and "add.reduce"."""
    if isinstance(function, np.ufunc):
        return function.__name__
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{ufunc.__name__}.{function.__name__}"
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"ufunc.{function.__name__}"
    return f"{function.__module__}.{function.__name__}"


def _make_method(
    declared: Operation, method: str, shortcut: Callable[[ShardedTensor], Any] | None
) -> Callable[..., Any]:
    first, *parameters = declared.signature.parameters.values()
    name = numpy_name(declared.numpy_functions[0]) if declared.numpy_functions else ""
    defaults = {each.name: each.default for each in parameters}
    positional = [each.default for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def are_defaults(arguments: Sequence[Any], options: dict[str, Any]) -> bool:
        if len(arguments) > len(positional) or not all(map(operator.is_, arguments, positional)):
            return False
        return all(key in defaults and defaults[key] is value for key, value in options.items())

    def call(self: ShardedTensor, /, *arguments: Any, **options: Any) -> Any:
        if shortcut and (not (arguments or options) or are_defaults(arguments, options)):
            return shortcut(self)
        return declared.call(name, (self, *arguments), options)

    made: Any = call if name else declared.function
    made.__doc__ = complete_docstring(declared.function, parameters, declared.collective.value, name)
    made.__name__, made.__qualname__ = method, f"ShardedTensor.{method}"
    made.__signature__ = declared.signature.replace(parameters=[first.replace(name="self"), *parameters])
    return made  # type: ignore[no-any-return]


def _is_inert(key: str, value: Any) -> bool:
    """Return whether one of NumPy's options asks for nothing. Other libraries pass its defaults along."""
    return isinstance(value, str | bool | None) and value in _INERT_OPTIONS.get(key, ())


@functools.lru_cache(maxsize=1024)
def accepts(function: Callable[..., Any], count: int, names: tuple[str, ...]) -> bool:
    """Return whether a function takes `count` arguments by position, and these by name."""
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


@operation(method="__array_function__")
def _array_function(t: ShardedTensor, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    is_known = (
        issubclass(kind, ShardedTensor | np.ndarray) or hasattr(kind, "__cuda_array_interface__")
        for kind in types
    )
    return call_numpy_function(function, arguments, options) if all(is_known) else NotImplemented
