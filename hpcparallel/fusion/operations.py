"""The operations that are deferred, and those that compute deferred values in their own pass.

Each has NumPy's arguments, and raises `Unfusable` before it has changed anything if it must run as usual.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..comm import Group
from ..dtypes import as_dtype
from ..layout.mesh import line_of
from ..layout.shapes import as_dimension, whole_number
from ..tensor import ShardedTensor
from ..tensor.lost_writes import WriteWatch, note_read, note_write
from ..tensor.primitives.replicated import is_replicated
from . import forms
from .deferred import DeferredTensor, compute
from .forms import BAD_ARGUMENTS, Form, Unfusable
from .graph import Term, array_source, link_of, source_of
from .kernels.text import DTYPES
from .storing import assign, before_broadcast, record

LARGEST_ARRAY = 1 << 20
"""An array operand is copied when it is used, so a larger one is not worth deferring."""

_NUMBERS = frozenset({bool, int, float, complex, *(each.type for each in DTYPES)})
_FLOAT64 = np.dtype(np.float64)
# Before NumPy 2.3, `**` takes its shortcuts for NumPy's scalars too, and then ignores their dtype.
_SHORTENS_ANY_POWER = (np.ones(1, np.float32) ** np.float64(2)).dtype == np.float32


def term_of(t: ShardedTensor) -> tuple[Term, Group]:
    """Return the term for a tensor's present values, and its group."""
    if t._watch:
        note_read(t)
    if type(t) is DeferredTensor:
        return t._term or t.term, t._group
    return source_of(t), t.group


def _operands(values: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
    """Return a term or a scalar for each value, their types, and their group."""
    operands, types, group = [], [], None
    kind: Any
    for value in values:
        if (kind := type(value)) in _NUMBERS:
            pass
        elif kind is DeferredTensor or (isinstance(value, ShardedTensor) and value.shape):
            value, own = term_of(value)
            if own is not group and group is not None:
                raise Unfusable("the tensors are of different groups")
            group, kind = own, value.form.result
        else:
            value = _whole_operand(value)
            kind = value.form.result if isinstance(value, Term) else type(value)
        operands.append(value)
        types.append(kind)
    return operands, types, group


def _whole_operand(value: Any) -> Any:
    if isinstance(value, ShardedTensor) and is_replicated(value, line_of(range(value.group.size))):
        value = value.local
    if type(value) is not np.ndarray:
        raise Unfusable(f"an operand is a {type(value).__name__}")
    if value.nbytes > LARGEST_ARRAY:
        raise Unfusable(f"a NumPy array has more than {LARGEST_ARRAY:,} bytes")
    return value[()] if not value.ndim and value.dtype in DTYPES else array_source(value)


def _elementwise(form: Form, operands: list[Any], group: Group) -> DeferredTensor:
    for at in form.scalars:
        if type(operands[at]) is not float or form.inputs[at] is not _FLOAT64:
            try:
                operands[at] = form.inputs[at].type(operands[at])
            except BAD_ARGUMENTS as error:
                raise Unfusable(str(error)) from None
    return record(form, tuple(operands), group)


def apply(ufunc: np.ufunc, *values: Any) -> DeferredTensor:
    operands, types, group = _operands(values)
    form = forms.ufunc_form(ufunc, *types)
    if ufunc is np.power and form.inputs[1].kind == "i" and operands[1] < 0:
        raise Unfusable("an integer exponent is negative")
    return _elementwise(form, operands, group)


def power(base: Any, exponent: Any) -> DeferredTensor:
    """Defer `**`, which for some exponents is another ufunc, as in NumPy."""
    kind = base.dtype.kind if isinstance(base, ShardedTensor) else ""
    is_typed = isinstance(exponent, np.generic | np.ndarray) and not exponent.ndim
    if kind == "b" or (is_typed and _SHORTENS_ANY_POWER and exponent in (-1, 0, 0.5, 1, 2)):
        raise Unfusable("NumPy's versions differ on this power")
    if kind and (type(exponent) is int or (type(exponent) is float and kind in "fc")):
        if exponent == 2:
            return apply(np.square, base)
        if exponent == 0.5:
            return apply(np.sqrt, base)
        if exponent in (3, 4) and kind != "c":
            square = apply(np.square, base)
            return apply(np.multiply, square, base if exponent == 3 else square)
        if exponent == -1 and (kind == "f" or (kind == "c" and type(exponent) is int)):
            return apply(np.reciprocal, base)
    return apply(np.power, base, exponent)


def where(condition: Any, x: Any, y: Any, /) -> DeferredTensor:
    operands, types, group = _operands((condition, x, y))
    return _elementwise(forms.where_form(*types), operands, group)


def clip(a: Any, min: Any = None, max: Any = None) -> Any:
    if not isinstance(a, ShardedTensor) or a.dtype.kind not in "iuf":
        raise Unfusable("it clips no tensor of real numbers")
    result = copy(a)
    for ufunc, bound in ((np.maximum, min), (np.minimum, max)):
        result = result if bound is None else apply(ufunc, result, bound)
        if result.dtype != a.dtype:
            raise Unfusable("a bound changes the dtype")
    return result


def astype(x: ShardedTensor, dtype: Any, *, copy: bool = True) -> Any:
    term, group = term_of(x)
    try:
        form = forms.cast_form(term.form.result, as_dtype(dtype))
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None
    return record(form, (term,), group) if copy or form.result.dtype != x.dtype else x


def copy(a: ShardedTensor) -> Any:
    return astype(a, a.dtype)


def part(name: str, t: ShardedTensor) -> DeferredTensor:
    """Defer `.real` or `.imag`."""
    term, group = term_of(t)
    watch = _watch(t, "the real part of" if name == "real" else "the imaginary part of")
    return record(forms.part_form(name, term.form.result), (term,), group, watch)


def roll(a: Any, shift: Any, axis: Any = None) -> DeferredTensor:
    if not isinstance(a, ShardedTensor):
        raise Unfusable("it rolls no tensor")
    term, group = term_of(a)
    return record(forms.roll_form(term.form.result, shift, axis), (term,), group)


def diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    try:
        before, n = (slice(None),) * as_dimension(axis, a.ndim), whole_number(n, "The order", 1)
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None
    for _ in range(n):
        ends = get_item(a, (*before, slice(1, None))), get_item(a, (*before, slice(-1)))
        a = apply(np.not_equal if a.dtype == bool else np.subtract, *ends)
    return a


def get_item(t: ShardedTensor, index: Any) -> DeferredTensor:
    term, group = term_of(t)
    return record(forms.slice_form(term.form.result, index), (term,), group, _watch(t, "a slice of"))


def _watch(original: ShardedTensor, what: str) -> WriteWatch:
    """Return the watch for lost writes to a copy, as `watch_copy` makes it."""
    originals = [weakref.ref(original if type(original) is DeferredTensor else original._shard)]
    if original._watch:
        originals += (each for each in original._watch.originals if each() is not None)
    return WriteWatch(what, originals)


def set_item(spent: Sequence[DeferredTensor], t: ShardedTensor, index: Any, value: Any) -> None:
    is_mask = isinstance(index, ShardedTensor) and index.dtype == bool and index.shape == t.shape
    if is_mask and type(value) in _NUMBERS:
        write(t, where(index, _assignable(value, t), t), spent)
        return
    view = forms.slice_form(_target_type(t), index)
    if type(value) in _NUMBERS or (type(value) is np.ndarray and not value.ndim):
        term = Term(forms.scalar_form(t.dtype), (_assignable(value, t),), 1, False)
    else:
        (term,), _, group = _operands([value])
        if not isinstance(term, Term) or group not in (None, t.group):
            raise Unfusable("the value has no dimensions, or is of another group")
        forms.check_assignable(view, term.form.result)
        if term.form.result.size < view.result.size:
            before_broadcast(term, t.group)
    assign(t, view, term, spent, True)


def _assignable(value: Any, t: ShardedTensor) -> Any:
    try:
        return np.asarray(value, t.dtype)[()]
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None


def _target_type(t: ShardedTensor) -> forms.ValueType:
    if type(t) is DeferredTensor:
        compute(t, "as part of it is assigned to")
    kind = link_of(t).form.result
    if not t._shard.flags.writeable:
        raise Unfusable("the shard is read-only")
    return kind


def write(out: Any, result: DeferredTensor, spent: Sequence[DeferredTensor] = ()) -> Any:
    """Put a new result into the whole of `out`, as `out=` and the in-place operators do. Return `out`."""
    if not isinstance(out, ShardedTensor) or out.shape != result.shape:
        raise Unfusable("out= is no tensor of the result's shape")
    if result.dtype != out.dtype and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise Unfusable("the result doesn't fit the dtype of out=")
    if type(out) is DeferredTensor and out._group is result._group and out.layout == result.layout:
        result = astype(result, out.dtype, copy=False)
        if type(out) is type(result) is DeferredTensor:  # Neither has been stored meanwhile.
            vars(out).update(_term=result.term, _serial=result._serial, _scope=result._scope)
            note_write(out)
            return out
    term, group = term_of(result)
    kind = _target_type(out)
    if out.group is not group:
        raise Unfusable("the tensors are of different groups")
    forms.check_assignable(view := forms.whole_form(kind), term.form.result)
    assign(out, view, term, [*spent, result], out.layout != result.layout)
    return out


def copyto(dst: Any, src: Any) -> None:
    if not isinstance(src, ShardedTensor):
        raise Unfusable("it copies no tensor")
    write(dst, copy(src))


def conjugate(t: ShardedTensor) -> DeferredTensor:
    if t.dtype.kind != "c":
        raise Unfusable("the dtype is not complex")
    return apply(np.conjugate, t)
