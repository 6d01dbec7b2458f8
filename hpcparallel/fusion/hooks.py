"""Diverts the operations that user code makes in a fused function to their deferred forms.

Tensors reach such a function through attributes and closures too, so it is their class that is changed, at
the first fused call. Calls from within hpcparallel are never diverted, so they give no deferred results.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from ..tensor import ShardedTensor
from ..tensor.lost_writes import is_user_code, note_read
from ..tensor.methods import ArrayMethods
from ..tensor.primitives.reduction import UFUNC_OF_OP
from ..tensor.registry import accepts, numpy_name
from . import operations, reductions
from .deferred import DeferredTensor, placeholder
from .forms import Unfusable
from .operations import apply, write
from .scope import current
from .temporaries import temporaries

Diverted = Callable[..., Any]

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_WITHOUT_OTHER_FORMS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_REDUCTIONS = tuple(reductions.OPS)
_REDUCING_UFUNCS = {ufunc: op for op, ufunc in UFUNC_OF_OP.items()}

# These only pass on their caller's call.
_WRAPPERS = ("hpcparallel.array_api.wrapping", "hpcparallel.numpy.adapting")
_users_modules: set[object] = set()


def _reading(function: Callable[..., Any], deferred: Diverted | None = None) -> Diverted:
    """Return a form of a NumPy function that only reads its tensor, so that it causes no copy of a shard."""

    def call(a: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(a, ShardedTensor):
            raise Unfusable("its first argument is no tensor")
        note_read(a)
        if type(a) is not DeferredTensor:
            return function(ShardedTensor(a._shard, a.shape, a.layout, a.group), *arguments, **options)
        if deferred:
            return _checked_call(deferred, (a, *arguments), options)
        return function(placeholder(a.term.form.result, a._group), *arguments, **options)

    return call


def _method(name: str) -> Callable[..., Any]:
    return lambda t, *arguments, **options: getattr(t, name)(*arguments, **options)


_FUNCTIONS: dict[Any, Diverted] = {
    np.where: operations.where,
    np.roll: operations.roll,
    np.diff: operations.diff,
    np.clip: operations.clip,
    np.astype: operations.astype,
    np.copyto: operations.copyto,
    np.real: functools.partial(operations.part, "real"),
    np.imag: functools.partial(operations.part, "imag"),
    np.vdot: reductions.vdot,
    np.dot: reductions.dot,
    np.linalg.norm: reductions.norm,
    np.copy: _reading(np.copy, operations.copy),
    **{each: _reading(each) for each in (np.empty_like, np.zeros_like, np.ones_like, np.full_like)},
    **{
        getattr(np, name): _reading(_method(call), functools.partial(reductions.reduce, call))
        for name, call in [*zip(_REDUCTIONS, _REDUCTIONS, strict=True), ("amin", "min"), ("amax", "max")]
    },
}
_ATTRIBUTES = (np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)


def _checked_call(function: Diverted, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not accepts(function, len(arguments), tuple(options)):
        raise Unfusable("there is no kernel for these arguments")
    return function(*arguments, **options)


def _array_function(t: ShardedTensor, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    if function in _ATTRIBUTES:
        return function(*arguments, **options)
    if function not in _FUNCTIONS or not arguments:
        raise Unfusable("there is no kernel for it")
    if not all(issubclass(kind, ShardedTensor) or kind is np.ndarray for kind in types):
        raise Unfusable("an operand is of another library")
    return _checked_call(_FUNCTIONS[function], arguments, options)


def _array_ufunc(t: ShardedTensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "reduce" and ufunc in _REDUCING_UFUNCS and options.keys() <= {"axis", "keepdims"}:
        return _FUNCTIONS[getattr(np, _REDUCING_UFUNCS[ufunc])](*inputs, **{"axis": 0} | options)
    if method != "__call__" or options.keys() - {"out"}:
        raise Unfusable("there is no kernel for these arguments")
    if ufunc is np.matmul and not options:
        return reductions.dot(*inputs)
    result = apply(ufunc, *inputs)
    return write(options["out"][0], result) if options else result


def _get_item(t: ShardedTensor, index: Any) -> Any:
    try:
        return operations.get_item(t, index)
    except Unfusable as error:
        if type(t) is DeferredTensor or "_block" in vars(t):
            raise
        _note("getitem", (), error)
    # Through a second tensor, the read causes no copy of the shard.
    twin = ShardedTensor(t._shard, t.shape, t.layout, t.group)
    twin.__dict__["_watch"] = t._watch
    return twin[index]


def _is_from_user(frame: FrameType) -> bool:
    if (name := frame.f_globals.get("__name__")) in _users_modules:
        return True
    if name in _WRAPPERS and frame.f_back:
        return _is_from_user(frame.f_back)
    if is_user := is_user_code(frame):
        _users_modules.add(name)
    return is_user


def _divert(name: str, deferred: Diverted) -> None:
    """Replace a method with one that tries `deferred` first."""
    found = inspect.getattr_static(ArrayMethods, name)
    usual = found.fget if isinstance(found, property) else found
    assert usual

    @functools.wraps(usual)
    def method(*arguments: Any, **options: Any) -> Any:
        if current.scope is not None and _is_from_user(sys._getframe(1)):
            try:
                return deferred(*arguments, **options)
            except Unfusable as error:
                _note(name, arguments, error)
        return usual(*arguments, **options)

    setattr(ArrayMethods, name, method if usual is found else property(method))


def _divert_assignment(name: str, deferred: Diverted) -> None:
    """Replace a method that writes its tensor. `deferred` also gets the arguments that are temporaries.

    Nothing can use those afterwards, so what they read needs no copy before it is overwritten.
    """
    usual = getattr(ArrayMethods, name)

    def method(*arguments: Any) -> Any:
        if current.scope is not None and _is_from_user(frame := sys._getframe(1)):
            try:
                return deferred(temporaries(arguments, frame), *arguments)
            except Unfusable as error:
                _note(name, arguments, error)
        return usual(*arguments)

    setattr(ArrayMethods, name, functools.wraps(usual)(method))


def _note(name: str, arguments: tuple[Any, ...], error: Unfusable) -> None:
    if current.notes is not None:
        name = numpy_name(arguments[1]) if name.startswith("__array_") else name.strip("_")
        current.note(f"not fused: {name}, because {error}")


def _divert_operator(name: str, forward: Diverted) -> None:
    _divert(f"__{name}__", forward)
    _divert(f"__r{name}__", lambda t, other: forward(other, t))
    _divert_assignment(f"__i{name}__", lambda spent, t, other: write(t, forward(t, other), spent))


def _as_method(function: Diverted) -> Diverted:
    return lambda *arguments, **options: _checked_call(function, arguments, options)


@functools.cache
def install() -> None:
    for name, ufunc in _BINARY.items():
        _divert_operator(name, functools.partial(apply, ufunc))
    _divert_operator("pow", operations.power)
    for name, other in _WITHOUT_OTHER_FORMS.items():
        _divert(f"__{name}__", functools.partial(apply, other))
    for name in (*_REDUCTIONS, "astype", "clip", "copy", "dot", "real", "imag"):
        _divert(name, _as_method(_FUNCTIONS[getattr(np, name)]))
    for name in ("conj", "conjugate"):
        _divert(name, operations.conjugate)
    _divert("__matmul__", reductions.dot)
    _divert("__getitem__", _get_item)
    _divert_assignment("__setitem__", operations.set_item)
    _divert("__array_ufunc__", _array_ufunc)
    _divert("__array_function__", _array_function)
