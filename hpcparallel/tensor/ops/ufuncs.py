"""Ufuncs, and the operators that call them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...layout.propagation import broadcast_layout
from ..lost_writes import note_write
from ..primitives.elementwise import compare, elementwise, elementwise_outputs
from ..primitives.operands import NumpyErrors, align_operand, as_tensors, is_foreign, spread
from ..primitives.slices import with_dims
from ..registry import When, call_numpy_function, operation
from ..sharded import ShardedTensor, resolved

_NUMBERS = (float, int, complex, bool)


@operation(method="__array_ufunc__")
def _array_ufunc(t: ShardedTensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    operands = [*inputs[: 1 if method == "at" else None], *options.get("out", ())]
    if any(map(is_foreign, operands)):
        return NotImplemented
    if method == "__call__" and ufunc.signature is None:
        return _apply_ufunc(ufunc, inputs, options)
    if "out" in options:
        options["out"] = options["out"][0]
    if method == "__call__":  # It is not elementwise, like np.matmul.
        return call_numpy_function(ufunc, inputs, options)
    if method in ("accumulate", "at", "outer"):
        return call_numpy_function(getattr(np.ufunc, method), (ufunc, *inputs), options)
    # Unlike np.sum and its kin, a ufunc reduces the first dimension by default.
    return call_numpy_function(getattr(ufunc, method), inputs, {"axis": 0} | options)


@operation(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, **kwargs: Any) -> Any:
    """Apply a ufunc to all pairs. A rank holds all of the smaller operand."""
    a, b = (resolved(each) for each in as_tensors(f"{ufunc.__name__}.outer", a, b))
    shape = a.shape + b.shape
    a = with_dims(a, (*range(a.ndim), *[None] * b.ndim))
    larger = spread(max(a, b, key=lambda each: each.size))
    layout = broadcast_layout(((larger.layout, larger.shape),), shape)
    parts = [align_operand(each, layout, shape, a.group, a.device) for each in (a, b)]
    held = layout.local_shape(shape, a.group.rank)
    return ufunc(
        *(ShardedTensor(np.broadcast_to(part, held), shape, layout, a.group) for part in parts), **kwargs
    )


def _apply_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    outs = options.pop("out", None) or (None,) * ufunc.nout
    masks = [options.pop("where")] if "where" in options else []

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        if masks:
            options["where"] = parts.pop()
        if xp is np:
            return ufunc(*parts, out=into, **options)
        return xp.call_ufunc(ufunc, parts, into, **options)

    results = elementwise_outputs(ufunc.__name__, compute, [*inputs, *masks], outs, overwrites=not masks)
    return tuple(results) if len(results) > 1 else results[0]


def _apply_directly(ufunc: np.ufunc, left: Any, right: Any, in_place: bool = False) -> ShardedTensor | None:
    """Take the fast path, for host tensors in one layout, or for one tensor and a Python number.

    Return None for any other operands, and for errors. The general path then handles them.
    """
    is_left = isinstance(left, ShardedTensor)
    t, other = (left, right) if is_left else (right, left)
    block, layout = t._block, t.layout
    if type(block) is not np.ndarray or layout.partial or not t.shape:
        return None
    if isinstance(other, ShardedTensor):
        is_alike = other.group is t.group and other.shape == t.shape
        if not (is_alike and (other.layout is layout or other.layout == layout)):
            return None
        if type(other := other._block) is not np.ndarray:
            return None
    elif type(other) not in _NUMBERS:
        return None
    if in_place:
        with NumpyErrors(ufunc.__name__):  # It may have written already, so it is not tried again.
            ufunc(block, other, block)
        if t._watch:
            note_write(t)
        return t  # type: ignore[no-any-return]
    try:
        result = ufunc(block, other) if is_left else ufunc(other, block)
    except (TypeError, ValueError, OverflowError):
        return None
    return ShardedTensor(result, t.shape, layout, t.group)


def _unless_unknown(method: Callable[[Any, Any], Any], t: ShardedTensor, other: Any) -> Any:
    """Call a binary operator, or let Python try the reflected one of a type that NumPy can't ask."""
    return NotImplemented if is_foreign(other) and not hasattr(other, "__array_ufunc__") else method(t, other)


def _declare_operator(name: str) -> None:
    forward = getattr(NDArrayOperatorsMixin, f"__{name}__")

    def apply(t: ShardedTensor, other: Any) -> Any:
        return _unless_unknown(forward, t, other)

    operation(method=f"__{name}__", collective=When.IF_MOVING)(apply)


def _declare_fast_operator(name: str, ufunc: np.ufunc) -> None:
    """Declare an operator, its reflection and its in-place form. Each tries to avoid NumPy's dispatch."""
    forward, reflected, in_place = (
        getattr(NDArrayOperatorsMixin, f"__{form}{name}__") for form in ("", "r", "i")
    )

    def apply(t: ShardedTensor, other: Any) -> Any:
        result = _apply_directly(ufunc, t, other)
        return _unless_unknown(forward, t, other) if result is None else result

    def apply_reflected(t: ShardedTensor, other: Any) -> Any:
        result = _apply_directly(ufunc, other, t)
        return reflected(t, other) if result is None else result

    def apply_in_place(t: ShardedTensor, other: Any) -> Any:
        result = _apply_directly(ufunc, t, other, True)
        return in_place(t, other) if result is None else result

    for form, function in (("", apply), ("r", apply_reflected), ("i", apply_in_place)):
        operation(method=f"__{form}{name}__", collective=When.IF_MOVING)(function)


_declare_fast_operator("add", np.add)
_declare_fast_operator("sub", np.subtract)
_declare_fast_operator("mul", np.multiply)
_declare_fast_operator("truediv", np.true_divide)
for _name in (
    "lt",
    "le",
    "gt",
    "ge",
    "matmul",
    "floordiv",
    "mod",
    "divmod",
    "lshift",
    "rshift",
    "and",
    "xor",
    "or",
):
    _declare_operator(_name)


# Unlike their ufuncs, == and != take structured dtypes, and dtypes that have no common type.
@operation(method="__eq__", collective=When.IF_MOVING)
def _equal(t: ShardedTensor, other: object) -> Any:
    if hasattr(other, "__array_ufunc__") and is_foreign(other):
        return NDArrayOperatorsMixin.__eq__(t, other)
    return compare(operator.eq, t, other)


@operation(method="__ne__", collective=When.IF_MOVING)
def _not_equal(t: ShardedTensor, other: object) -> Any:
    if hasattr(other, "__array_ufunc__") and is_foreign(other):
        return NDArrayOperatorsMixin.__ne__(t, other)
    return compare(operator.ne, t, other)


# For some exponents, ** calls a faster ufunc than np.power, which rounds and promotes differently.
@operation(method="__pow__", collective=When.IF_MOVING)
def _power(t: ShardedTensor, other: Any) -> Any:
    if is_foreign(other):
        return _unless_unknown(NDArrayOperatorsMixin.__pow__, t, other)

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        return parts[0] ** _exponent(xp, *parts)

    return elementwise("power", compute, [t, other])


def _exponent(xp: ModuleType, base: Any, exponent: Any) -> Any:
    if xp is not np:
        xp.check_power(base, exponent)
    return exponent


@operation(method="__ipow__", collective=When.IF_MOVING)
def _power_in_place(t: ShardedTensor, other: Any) -> Any:
    return elementwise(
        "power", lambda xp, parts, into: into[0].__ipow__(_exponent(xp, *parts)), [t, other], t
    )
