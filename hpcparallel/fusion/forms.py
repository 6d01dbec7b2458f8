"""The types of deferred operations: the shape, dtype and layout that each would give without `fuse`.

Forms are cached and compared by identity, so that recording an operation costs one lookup. A function here
raises `Unfusable` for what must run as usual.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..dtypes import DType
from ..layout import Blocks, Layout, Shape
from ..layout.propagation import broadcast_layout, cut_dims, propagate_layout
from ..layout.shapes import whole_number
from ..tensor.ops.indexing import select
from ..tensor.ops.manipulation import net_shifts, paired_shifts
from ..tensor.primitives.slices import fitted_shape
from .kernels.numpy_loops import loop_of
from .kernels.text import DTYPES, is_inline

Function = TypeVar("Function", bound=Callable[..., Any])

BAD_ARGUMENTS = (TypeError, ValueError, OverflowError)

THIN = 4
"""A value is thin if what it reads is at least this many times as large."""
_LARGE_SHARD = 512 << 10

# NumPy's other functions of floats, such as `sin`, take longer than a pass over memory.
_CHEAP = "ceil copysign divide fabs floor fmax fmin heaviside reciprocal rint sign trunc"


class Unfusable(Exception):
    """An operation must run as usual. The message says why."""


def _cached(function: Function) -> Function:
    """Cache a function. If it refuses its arguments, the usual operation is left to raise the error."""

    def checked(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BAD_ARGUMENTS as error:
            raise Unfusable(str(error)) from None

    return functools.lru_cache(maxsize=4096)(checked)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class ValueType:
    """The type of a value. An array, which every rank has whole, has no layout."""

    shape: Shape
    dtype: DType
    layout: Layout | None
    is_contiguous: bool
    """Whether every shard is one box."""

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)


OperandType: TypeAlias = Any
"""A `ValueType`, or the class of a scalar."""


@dataclass(frozen=True, eq=False)
class Form:
    """An operation on operands of known types."""

    kind: str
    """A leaf is a "source" or a "scalar". A view is a "slice" or a "roll". Other forms are elementwise:
    a "ufunc", "where", "astype", "real" or "imag"."""
    result: ValueType
    option: Any = None
    """The ufunc, the selection, the shifts, or the strides of a source."""
    inputs: tuple[DType, ...] = ()
    """The dtype that each operand of an elementwise form is converted to."""
    is_collective: bool = False
    """Whether the operation may need other ranks."""
    stretched: tuple[int, ...] = ()
    """The operands that are broadcast to a larger size."""
    scalars: tuple[int, ...] = ()
    """The operands that are scalars."""
    thinning: int = 1
    """How many times as large as the result the operand of a slice is."""

    @functools.cached_property
    def is_thin(self) -> bool:
        return self.thinning >= THIN

    @functools.cached_property
    def weight(self) -> float:
        """How soon its value might keep much memory alive: 1 for a large one, and more for a thin one."""
        result = self.result
        ranks = result.layout.mesh.size if result.layout else 1
        shard_bytes = self.thinning * result.size * result.dtype.itemsize / ranks
        return min(1, shard_bytes / _LARGE_SHARD) * min(self.thinning, THIN)

    @functools.cached_property
    def is_costly(self) -> bool:
        if self.kind != "ufunc" or self.result.dtype.kind not in "fc":
            return False
        return not is_inline(name := self.option.__name__, self.inputs) and name not in _CHEAP.split()

    @functools.cached_property
    def is_view(self) -> bool:
        return self.kind in ("slice", "roll")

    @functools.cached_property
    def text(self) -> str:
        """A description that is the same on all ranks."""
        result, option = self.result, "" if self.kind == "source" else self.option
        return f"{self.kind} {option} {self.inputs} {result.shape} {result.dtype} {result.layout}"


@_cached
def type_of(shape: Shape, dtype: DType, layout: Layout | None) -> ValueType:
    if dtype not in DTYPES:
        raise Unfusable(f"there are no kernels for dtype {dtype}")
    if not shape or 0 in shape:
        raise Unfusable(f"a value has shape {shape}")
    if layout is None:
        return ValueType(shape, dtype, None, True)
    if layout.partial:
        raise Unfusable("a tensor has a sum pending")
    cuts = () if layout.boxes is not None else map(layout.cut, cut_dims(layout, shape))
    return ValueType(shape, dtype, layout, all(isinstance(cut, Blocks) for cut in cuts))


@_cached
def source_form(result: ValueType, strides: tuple[int, ...]) -> Form:
    return Form("source", result, strides)


@_cached
def ufunc_form(ufunc: np.ufunc, *operands: OperandType) -> Form:
    if getattr(np, ufunc.__name__, None) is not ufunc or ufunc.nout != 1 or ufunc.signature:
        raise Unfusable("only NumPy's own elementwise ufuncs with one result are fused")
    *inputs, dtype = ufunc.resolve_dtypes((*map(_dtype_or_weak, operands), None))
    form = _elementwise("ufunc", ufunc, operands, tuple(inputs), dtype)
    if ufunc is np.power and inputs[1].kind == "i" and isinstance(operands[1], ValueType):
        raise Unfusable("an integer exponent that is negative must raise an error")
    if not is_inline(ufunc.__name__, form.inputs) and loop_of(ufunc, form.inputs) is None:
        raise Unfusable(f"NumPy {np.__version__} doesn't lend its loop for {ufunc.__name__}")
    return form


@_cached
def where_form(*operands: OperandType) -> Form:
    choices = map(_dtype_or_weak, operands[1:])
    dtype = np.result_type(*(each if isinstance(each, np.dtype) else each(0) for each in choices))
    return _elementwise("where", None, operands, (np.dtype(bool), dtype, dtype), dtype)


@_cached
def cast_form(operand: ValueType, dtype: DType) -> Form:
    _check_cast(operand.dtype, dtype)
    return _elementwise("astype", None, (operand,), (dtype,), dtype)


@_cached
def part_form(name: str, operand: ValueType) -> Form:
    """Return the form of `.real` or `.imag`."""
    if operand.dtype.kind != "c":
        raise Unfusable("the dtype is not complex")
    return _elementwise(name, None, (operand,), (operand.dtype,), np.finfo(operand.dtype).dtype)


def _check_cast(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "bc":
        raise Unfusable("the cast drops imaginary parts, which NumPy warns of")


def slice_form(operand: ValueType, index: Any) -> Form:
    """Return the form of a basic index."""
    key: list[Any] = []
    try:
        for entry in index if type(index) is tuple else (index,):
            if type(entry) is slice:
                entry.indices(0)  # This refuses floats, which a lookup would take for equal integers.
                key.append((entry.start, entry.stop, entry.step))
            elif type(entry) is int or entry is None or entry is ... or isinstance(entry, np.integer):
                key.append(entry)
            else:
                raise Unfusable("the index has a mask or an array")
        return _slice_form(operand, *key)
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None


@_cached
def _slice_form(operand: ValueType, *key: Any) -> Form:
    if any(type(entry) is tuple and entry[2] not in (None, 1) for entry in key):
        raise Unfusable("a slice has a step other than 1")
    index = tuple(slice(*entry) if type(entry) is tuple else entry for entry in key)
    selection = select(index, shape := operand.shape)
    assert operand.layout
    if selection.shape != shape or None in selection.origins:
        _check_contiguous(operand)
    picked, lengths = selection.picked_layout(operand.layout, shape), tuple(map(len, selection.picks))
    layout = propagate_layout(picked, lengths, selection.origins, selection.shape)
    result = type_of(selection.shape, operand.dtype, layout)
    return Form("slice", result, selection, is_collective=True, thinning=operand.size // result.size)


@_cached
def scalar_form(dtype: DType) -> Form:
    """Return the form of a scalar that is assigned."""
    return Form("scalar", ValueType((), dtype, None, True), inputs=(dtype,))


@_cached
def whole_form(operand: ValueType) -> Form:
    """Return the form of a view that changes nothing."""
    return Form("slice", operand, select(..., operand.shape))


def roll_form(operand: ValueType, shift: Any, axis: Any) -> Form:
    if axis is None and len(operand.shape) != 1:
        raise Unfusable("a roll without an axis flattens the tensor")
    if type(shift) is int and type(axis) is int:
        return _roll_form(operand, (shift, axis))
    try:
        pairs = paired_shifts(shift, 0 if axis is None else axis)
        return _roll_form(operand, *(tuple(whole_number(n, "A roll", None) for n in pair) for pair in pairs))
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None


@_cached
def _roll_form(operand: ValueType, *pairs: tuple[int, ...]) -> Form:
    _check_contiguous(operand)
    return Form("roll", operand, net_shifts(operand.shape, pairs), is_collective=True)


@_cached
def check_assignable(view: Form, value: ValueType) -> None:
    """Raise unless a kernel can assign the value to a view of a tensor."""
    fitted_shape(value.shape, view.result.shape)
    _check_cast(value.dtype, view.result.dtype)
    _check_together([view.result, value])


def _check_together(operands: list[ValueType]) -> None:
    if len({(each.shape, each.layout) for each in operands}) > 1:
        for each in operands:
            _check_contiguous(each)


def _check_contiguous(operand: ValueType) -> None:
    if not operand.is_contiguous:
        raise Unfusable("a layout that is not contiguous is fused only unshifted, and with its like")


def _dtype_or_weak(operand: OperandType) -> Any:
    if isinstance(operand, ValueType):
        return operand.dtype
    return operand if operand in (int, float, complex) else np.dtype(operand)


def _elementwise(
    kind: str, option: Any, operands: tuple[OperandType, ...], inputs: tuple[DType, ...], dtype: DType
) -> Form:
    if others := [each for each in inputs if each not in DTYPES]:
        raise Unfusable(f"there are no kernels for dtype {others[0]}")
    values = [each for each in operands if isinstance(each, ValueType)]
    shape = np.broadcast_shapes(*(each.shape for each in values))
    if not (tensors := tuple((each.layout, each.shape) for each in values if each.layout)):
        raise Unfusable("no operand is a tensor with a dimension")
    _check_together(values)
    stretched = tuple(
        at for at, each in enumerate(operands) if isinstance(each, ValueType) and each.size < math.prod(shape)
    )
    layout = broadcast_layout(tensors, shape)
    is_collective = any(each != (layout, shape) for each in tensors)
    scalars = tuple(at for at, each in enumerate(operands) if not isinstance(each, ValueType))
    return Form(kind, type_of(shape, dtype, layout), option, inputs, is_collective, stretched, scalars)
