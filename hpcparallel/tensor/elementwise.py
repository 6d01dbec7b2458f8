"""Ufuncs and other elementwise functions. On equal layouts they never communicate."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..comm import check_collective
from ..device import blocks
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Shape
from .lost_writes import instead_of_view, note_write
from .operands import INSTEAD, NumpyErrors, Operand, aligned, as_array_operand, as_operand, home_of, must_move
from .result_layouts import broadcast_layout
from .sharded import ShardedTensor, in_layout, resolved

_NUMBERS = (float, int, complex, bool)


def on_shards(ufunc: np.ufunc, left: Any, right: Any, in_place: bool = False) -> ShardedTensor | None:
    """The short way for an operator on host tensors of one layout, or on one and a Python number.

    It returns None for all else, errors included. The general way then finds the result or the message.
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
        with NumpyErrors(ufunc.__name__):  # it may have written by then, so there is no second try
            ufunc(block, other, block)
        if t._watch:
            note_write(t)
        return t  # type: ignore[no-any-return]
    try:
        result = ufunc(block, other) if is_left else ufunc(other, block)
    except (TypeError, ValueError, OverflowError):
        return None
    return ShardedTensor(result, t.shape, layout, t.group)


def apply_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    outs = options.pop("out", None) or (None,) * ufunc.nout
    masks = [options.pop("where")] if "where" in options else []

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        if masks:
            options["where"] = parts.pop()
        if xp is np:
            return ufunc(*parts, out=into, **options)
        return _on_gpu(ufunc.__name__, xp)(
            *parts, *(into if any(o is not None for o in outs) else ()), **options
        )

    return elementwise(ufunc.__name__, compute, [*inputs, *masks], outs)


def apply_function(name: str, *operands: Any, out: Any = None, **options: Any) -> Any:
    """NumPy's elementwise function `name`, which must return new memory."""

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        return getattr(xp, name)(*parts, **options, **({} if out is None else {"out": into[0]}))

    return elementwise(name, compute, operands, (out,))


def elementwise(
    call: str,
    compute: Callable[[ModuleType, list[Any], tuple[Any, ...]], Any],
    inputs: Sequence[Any],
    outs: Sequence[Any] = (None,),
) -> Any:
    """`compute` gets NumPy or CuPy, this rank's part of each input, and a shard or None for each out."""
    with NumpyErrors(call):
        operands = [as_operand(each) for each in inputs]
    given = [_checked_out(out) for out in outs if out is not None]
    group, device = home_of(call, [*given, *operands])
    xp = blocks.namespace(device)
    shape, layout = _frame(call, given, operands)
    moves = any(out.layout != layout for out in given) or any(
        must_move(each, layout, shape) for each in operands
    )
    # Ranks that move data together also fail together.
    with check_collective(group.context, call) if moves else contextlib.nullcontext():
        parts = [aligned(each, layout, shape, group, device) for each in operands]
        targets = [None if out is None else in_layout(out, layout) for out in outs]
        with NumpyErrors(call):
            computed = compute(xp, parts, tuple(None if each is None else each.local for each in targets))
        blocks.synchronize(device)
        results = []
        for block, target, out in zip(computed if len(outs) > 1 else [computed], targets, outs, strict=True):
            if out is None:
                block = xp.asarray(block)  # NumPy returns a scalar for a 0-d array
                dtypes.movable(block.dtype)
                out = ShardedTensor(block, shape, layout, group)
            elif target is not None and target is not out:
                target.redistribute(out.layout, out=out)
            results.append(out)
    for out in given:
        note_write(out)
    return tuple(results) if len(results) > 1 else results[0]


def _frame(call: str, outs: list[ShardedTensor], operands: list[Operand]) -> tuple[Shape, Layout]:
    """The shape of the result, and the layout to compute it in."""
    shapes = [getattr(each, "shape", ()) for each in (*outs, *operands)]
    distinct = set(shapes) - {()}
    try:
        shape = distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        raise ArgumentError(
            f"The operands of {call} have shapes {', '.join(map(str, shapes))}, which don't broadcast.\n"
            "An array beside a ShardedTensor stands for a whole tensor, not for this rank's shard."
        ) from None
    for out in outs:
        if out.shape != shape:
            raise ArgumentError(
                f"The result of {call} has shape {shape}, and doesn't fit a tensor of shape {out.shape}.\n"
                "Assign it to a new name instead."
            )
    tensors = tuple(
        (each.layout, each.shape) for each in (*outs, *operands) if isinstance(each, ShardedTensor)
    )
    return shape, broadcast_layout(tensors, shape)


def _checked_out(out: Any) -> ShardedTensor:
    if not isinstance(out, ShardedTensor):
        raise UnsupportedError(
            f"A sharded result can't be written into a {type(out).__name__}, as `array += t` or out= asks.\n"
            "Write into a ShardedTensor, or use t.gather()."
        )
    return out


def _on_gpu(name: str, cupy: ModuleType) -> Any:
    found = getattr(cupy, name, None) or getattr(importlib.import_module("cupyx.scipy.special"), name, None)
    if found is None:
        raise UnsupportedError(f"CuPy has no {name}.\nMove the tensor with t.to('cpu').")
    return found


def power(base: ShardedTensor, exponent: Any, out: ShardedTensor | None = None) -> Any:
    """For some exponents `**` is not np.power but a faster ufunc, which rounds and promotes differently."""

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        return parts[0] ** parts[1] if out is None else into[0].__ipow__(parts[1])

    return elementwise("power", compute, [base, exponent], [out])


def compare(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Unlike their ufuncs, `==` and `!=` take structured dtypes, and dtypes that have nothing in common."""
    return elementwise("a comparison", lambda xp, parts, _: relation(*parts), [a, b])


def astype(x: ShardedTensor, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> Any:
    with NumpyErrors("astype"):
        if not np.can_cast(x.dtype, wanted := dtypes.as_dtype(dtype), casting):
            raise UnsupportedError(f"{x.dtype} can't be cast to {wanted} under casting={casting!r}.")
    if not copy and x.dtype == dtype:
        return instead_of_view(resolved(x), x, "the sum of the addends of")
    return elementwise("astype", lambda xp, parts, _: parts[0].astype(dtype), [x])


def copy(a: ShardedTensor) -> ShardedTensor:
    return ShardedTensor(blocks.copy_to(a.local, a.device), a.shape, a.layout, a.group)


def real(val: ShardedTensor) -> Any:
    result = elementwise("real", lambda xp, parts, _: parts[0].real.copy(), [val])
    return instead_of_view(result, val, "the real part of")


def imag(val: ShardedTensor) -> Any:
    result = elementwise("imag", lambda xp, parts, _: parts[0].imag.copy(), [val])
    return instead_of_view(result, val, "the imaginary part of")


def conj(val: ShardedTensor) -> Any:
    """Unlike the ufunc, the method keeps booleans, and NumPy's returns a real array itself."""
    result: Any = copy(val) if val.dtype == bool else np.conjugate(val)
    return result if val.dtype.kind == "c" else instead_of_view(result, val, "the conjugate of")


def angle(z: ShardedTensor, deg: bool = False) -> Any:
    return apply_function("angle", z, deg=deg)


def where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise UnsupportedError(f"np.where on a ShardedTensor takes a condition and two values.\n{INSTEAD}")
    return apply_function("where", as_array_operand(condition), *choices)


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    return apply_function("clip", as_array_operand(a), *bounds, out=out)


def round_to(a: ShardedTensor, decimals: int = 0) -> Any:
    # Some versions of NumPy return an array of integers itself.
    return elementwise("round", lambda xp, parts, _: xp.array(xp.round(parts[0], decimals)), [a])


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return apply_function("isclose", a, b, rtol, atol, equal_nan=equal_nan)


def nan_to_num(x: ShardedTensor, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return apply_function("nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf)


def filled_like(name: str) -> Callable[..., Any]:
    """`np.zeros_like`, `np.ones_like` or `np.empty_like`."""

    def make(a: ShardedTensor, dtype: DTypeLike | None = None) -> Any:
        addend = ShardedTensor(a.local, a.shape, a.layout.resolved(), a.group)  # its values aren't read
        return apply_function(name, addend, dtype=dtype)

    return make


def full_like(a: ShardedTensor, fill_value: Any, dtype: DTypeLike | None = None) -> Any:
    def fill(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> None:
        xp.copyto(into[0], parts[0], casting="unsafe")

    return elementwise("full_like", fill, [fill_value], [filled_like("empty_like")(a, dtype)])
