"""NumPy's functions for CuPy arrays.

They are CuPy's own, except where CuPy lacks one, takes fewer arguments, or gives other results.
"""

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import cupy_linalg as linalg  # noqa: F401
from .backends.cuda_calls import computes_with, lacking, library

# CuPy rounds a quotient of floats before it takes the floor, so that 1 // 0.1 is 10, and 1e20 % 3 is 0.
_DIVMOD = """
T rest = fmod(a, b), whole = b == 0 ? a / b : (a - rest) / b;
if (b != 0 && rest != 0 && (b < 0) != (rest < 0)) { rest += b; whole -= 1; }
quotient = whole == 0 ? copysign(T(0), a / b) : rint(whole);
remainder = rest == 0 ? copysign(T(0), b) : rest;
"""
_PARTS_OF_DIVMOD = {"floor_divide": 0, "remainder": 1, "divmod": slice(None)}


def __getattr__(name: str) -> Any:
    # Tools that search all modules for a name, as pickle does, must not import CuPy.
    if name.startswith("__") or "cupy" not in sys.modules:
        raise AttributeError(name)
    return getattr(library(), name)


def _without_values(value: Any) -> Any:
    """Return a stand-in on which NumPy checks a call and finds its dtypes."""
    return np.empty(0, value.dtype) if isinstance(value, library().ndarray) else value


def call_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], **options: Any) -> Any:
    """Call a ufunc of NumPy or SciPy. `outs` has an array or None for each result."""
    cupy, mask = library(), options.pop("where", True)
    trial = ufunc(*map(_without_values, inputs), out=tuple(map(_without_values, outs)), **options)
    if (dtype := options.get("dtype")) is not None or "signature" in options:
        inputs = _cast_for_loop(
            ufunc, inputs, options.get("signature") or (None,) * ufunc.nin + (dtype,) * ufunc.nout
        )
    if ufunc is np.power:
        check_power(*inputs)
    function = _twin(ufunc.__name__, inputs)
    if mask is True and ufunc.nout == 1 and outs[0] is not None and isinstance(function, cupy.ufunc):
        return function(*inputs, outs[0], casting="unsafe")  # NumPy has checked the cast

    def place(found: Any, like: Any, out: Any) -> Any:
        if out is None and not np.ndim(mask):
            return found.astype(like.dtype, copy=False)
        out = cupy.empty(np.broadcast_shapes(found.shape, mask.shape), like.dtype) if out is None else out
        copyto(out, found, "unsafe", mask)
        return out

    found = function(*inputs)
    return tuple(map(place, found, trial, outs)) if ufunc.nout > 1 else place(found, trial, outs[0])


def _cast_for_loop(ufunc: np.ufunc, inputs: Sequence[Any], signature: Any) -> list[Any]:
    """Give the inputs the dtypes of the loop that NumPy picks. CuPy would give them that of the result."""
    given = [type(each) if type(each) in (int, float, complex) else np.result_type(each) for each in inputs]
    loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature, casting="unsafe")
    return [library().asarray(each, dtype) for each, dtype in zip(inputs, loop, strict=False)]


def check_power(base: Any, exponent: Any) -> None:
    """Raise as NumPy does, where CuPy would give 0."""
    if np.result_type(base, exponent).kind == "i" and np.size(base) and np.any(exponent < 0):
        raise ValueError("Integers to negative integer powers are not allowed.")


def _twin(name: str, inputs: Sequence[Any]) -> Any:
    """Return the function that does what a ufunc does for these inputs."""
    cupy = library()
    function = getattr(cupy, name, None) or getattr(_special(), name, None)
    if function is None:
        raise lacking(name)
    if name.startswith("logical_"):  # CuPy's take no complex values
        return lambda *values: function(*(cupy.asarray(each).astype(bool, copy=False) for each in values))
    if name in _PARTS_OF_DIVMOD and (dtype := np.result_type(*inputs)).kind == "f":
        return functools.partial(_divide_floats, name, dtype)
    return function


def _special() -> Any:
    return importlib.import_module("cupyx.scipy.special")


@functools.cache
def _divmod_kernel() -> Any:
    return library().ElementwiseKernel("T a, T b", "T quotient, T remainder", _DIVMOD, "divmod_of_floats")


def _divide_floats(name: str, dtype: Any, *inputs: Any) -> Any:
    wide = np.result_type(dtype, np.float32)
    operands = (library().asarray(each, dtype).astype(wide, copy=False) for each in inputs)
    return _divmod_kernel()(*operands)[_PARTS_OF_DIVMOD[name]]


def clip(a: Any, low: Any, high: Any, out: Any = None) -> Any:
    """Limit the values. CuPy's own ignores a bound that is NaN."""
    cupy, dtype = library(), np.clip(_without_values(a), _without_values(low), _without_values(high)).dtype
    result = a.astype(dtype)
    for bound, limit in ((low, cupy.maximum), (high, cupy.minimum)):
        if type(bound) is int and dtype.kind in "iu":
            bound = min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max)
        if bound is not None:
            result = limit(result, cupy.asarray(bound, dtype))
    if out is not None:
        copyto(out, result)
    return result if out is None else out


def _arg_extreme(name: str, a: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """Find the first extreme. Of several NaNs, CuPy's own takes any."""
    found = getattr(a, name)(axis, keepdims=keepdims)
    if a.dtype.kind in "biu":
        return found
    is_nan = a != a
    return library().where(is_nan.any(axis, keepdims=keepdims), is_nan.argmax(axis, keepdims=keepdims), found)


argmin, argmax = (functools.partial(_arg_extreme, name) for name in ("argmin", "argmax"))


def sinc(x: Any) -> Any:
    found = library().where(x == x, library().sinc(x), x)  # CuPy's is 1 at NaN
    return found.astype(np.sinc(_without_values(x)).dtype, copy=False)


def round(a: Any, decimals: int) -> Any:
    return library().round(a, decimals).astype(np.round(_without_values(a), decimals).dtype, copy=False)


def take(a: Any, indices: Any, axis: int) -> Any:
    """Take along a dimension that counts from the front. Values of a dtype that CuPy lacks go as bytes."""
    cupy = library()
    if computes_with(a.dtype):
        return a.take(indices, axis)
    taken = cupy.ndarray((*a.shape, a.itemsize), np.uint8, a.data, (*a.strides, 1)).take(indices, axis)
    return cupy.ndarray(taken.shape[:-1], a.dtype, taken.data)


def accumulate(ufunc: np.ufunc, array: Any, axis: int, dtype: Any = None, out: Any = None) -> Any:
    """Do what `ufunc.accumulate` does. The ufunc must be associative."""
    cupy, dtype = library(), ufunc.accumulate(_without_values(array), dtype=dtype).dtype
    if dtype.kind in "iufc" and ufunc in (np.add, np.multiply):
        result = (cupy.cumsum if ufunc is np.add else cupy.cumprod)(array, axis, dtype)
    else:  # Each pass doubles the number of values that a total covers.
        result = array.astype(dtype)
        lanes = cupy.moveaxis(result, axis, 0)
        for reach in (1 << step for step in range(max(0, len(lanes) - 1).bit_length())):
            lanes[reach:] = call_ufunc(ufunc, [lanes[:-reach], lanes[reach:]], [None])
    if out is not None:
        out[...] = result
    return result if out is None else out


def setitem(array: Any, key: Any, values: Any) -> None:
    """Assign at slices and arrays of indices from 0. Where one repeats, the last value stays.

    CuPy would keep any one of them.
    """
    cupy, key = library(), key if isinstance(key, tuple) else (key,)
    dims = [dim for dim, entry in enumerate(key) if not isinstance(entry, slice)]
    indices = cupy.broadcast_arrays(*(key[dim] for dim in dims))
    shape = indices[0].shape
    if not np.ndim(values) or math.prod(shape) < 2:
        array[key] = values
        return
    indices = [each.ravel() for each in indices]
    places = cupy.ravel_multi_index(indices, tuple(array.shape[dim] for dim in dims))
    order = places.argsort()
    ordered = places[order]
    last = cupy.concatenate([order[:-1][ordered[1:] != ordered[:-1]], order[-1:]])
    # NumPy puts the dimensions of adjacent arrays in their place, and those of others first.
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    target = cupy.moveaxis(array, dims, range(len(dims)))
    rest = target.shape[len(dims) :]
    values = cupy.broadcast_to(values, (*rest[:at], *shape, *rest[at:]))
    values = cupy.moveaxis(values, range(at, at + len(shape)), range(len(shape))).reshape(len(places), *rest)
    target[tuple(each[last] for each in indices)] = values[last]


def at(ufunc: np.ufunc, array: Any, key: Any, *values: Any) -> None:
    """Do what `ufunc.at` does, where the GPU has an atomic operation for it."""
    cupy, dtype = library(), array.dtype
    # A GPU's atomic minimum and maximum of floats drop NaN.
    kinds = {"add": "iufc", "subtract": "iufc", "maximum": "iu", "minimum": "iu"}.get(ufunc.__name__, "")
    if dtype.kind not in kinds or dtype.itemsize < 4:
        raise lacking(f"{ufunc.__name__}.at for {dtype}")
    (value,) = values
    operand = cupy.asarray(value, np.result_type(dtype, _without_values(value)))
    if not np.can_cast(operand.dtype, dtype, "same_kind"):  # NumPy would round after each step
        raise lacking(f"{ufunc.__name__}.at of {operand.dtype} values into {dtype}")
    operand = operand.astype(dtype)
    if ufunc is np.subtract:
        ufunc, operand = np.add, -operand
    if dtype.kind == "c":
        cupy.add.at(array.real, key, operand.real)
        cupy.add.at(array.imag, key, operand.imag)
    else:
        getattr(cupy, ufunc.__name__).at(array, key, operand)


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    cupy = library()
    np.copyto(np.empty(0, dst.dtype), _without_values(src), casting, _without_values(where))
    if not isinstance(src, cupy.ndarray):
        src = cupy.asarray(np.asarray(src).astype(dst.dtype))
    if isinstance(where, cupy.ndarray):
        cupy.copyto(dst, src, "unsafe", where)
    elif where:
        cupy.copyto(dst, src, "unsafe")


def where(condition: Any, *choices: Any) -> Any:
    cupy, dtype = library(), np.where(True, *map(_without_values, choices)).dtype
    typed = (cupy.asarray(each).astype(dtype, copy=False) for each in choices)
    return cupy.where(cupy.asarray(condition), *typed).astype(dtype, copy=False)  # it widens bfloat16


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any) -> Any:
    cupy, (conditions, choices) = library(), (list(map(_without_values, x)) for x in (condlist, choicelist))
    result = cupy.asarray(default).astype(np.select(conditions, choices, _without_values(default)).dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = where(condition, cupy.asarray(choice).astype(result.dtype, copy=False), result)
    return result


def choose(a: Any, choices: Sequence[Any], mode: Any) -> Any:
    cupy, count = library(), len(choices)
    a = cupy.asarray(a)
    dtype = np.choose(_without_values(a), list(map(_without_values, choices)), mode=mode).dtype
    a = a.astype(np.intp, copy=False)
    if mode == "raise" and ((a < 0) | (a >= count)).any():
        raise ValueError("invalid entry in choice array")
    a = a % count if mode == "wrap" else a.clip(0, count - 1)
    typed = [cupy.asarray(each).astype(dtype, copy=False) for each in choices]
    return select([a == index for index in range(count)], typed, typed[0])


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if x.size and (lowest := int(x.min())) < 0:
        raise ValueError(f"The values to count must not be negative, as {lowest} is.")
    length = max(minlength, int(x.max()) + 1 if x.size else 0)
    if weights is not None and weights.dtype.kind == "c":
        raise TypeError("The weights of bincount must be real.")
    return _totals(x.astype(np.intp, copy=False), None if weights is None else weights.astype(float), length)


def count_in_bins(columns: Sequence[Any], edges: Sequence[Any], weights: Any) -> Any:
    """Return the histogram of points, given a column and the host's bin edges for each dimension.

    CuPy's own misplaces values at the last edge.
    """
    cupy, places = library(), 0
    for column, borders in zip(columns, edges, strict=True):
        dtype = np.result_type(column.dtype, borders.dtype)
        values, borders = column.ravel().astype(dtype, copy=False), borders.astype(dtype)
        found = cupy.searchsorted(cupy.asarray(borders), values, "right")
        if len(borders):
            found -= values == borders[-1]
        places = places * (len(borders) + 1) + found
    shape = [len(borders) + 1 for borders in edges]  # with a bin on each side for what lies outside
    totals = _totals(places, None if weights is None else weights.ravel(), math.prod(shape))
    return totals.reshape(shape)[(slice(1, -1),) * len(shape)]


def _totals(places: Any, weights: Any, length: int) -> Any:
    weights = np.intp(1) if weights is None else weights
    widest = {"b": np.int64, "i": np.int64, "u": np.uint64, "c": complex}.get(weights.dtype.kind, float)
    totals = library().zeros(length, widest)
    if places.size:
        at(np.add, totals, places, weights)
    return totals


def digitize(x: Any, edges: Any, right: bool) -> Any:
    """Return the bin of each value, given the host's edges. CuPy's own takes all edges to be rising."""
    cupy = library()
    np.digitize(_without_values(x), edges)
    is_falling = len(edges) > 1 and edges[0] > edges[-1]
    found = searchsorted(cupy.asarray(edges[::-1] if is_falling else edges), x, "left" if right else "right")
    return len(edges) - found if is_falling else found


def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    dtype = np.result_type(a.dtype, v.dtype)
    return library().searchsorted(a.astype(dtype, copy=False), v.astype(dtype, copy=False), side)


def isin(element: Any, test_elements: Any, invert: bool) -> Any:
    dtype = np.result_type(element.dtype, test_elements.dtype)
    return library().isin(element.astype(dtype, copy=False), test_elements.astype(dtype), invert=invert)


def convolve(a: Any, v: Any, mode: str) -> Any:
    """Return the "valid" convolution of `a` with a shorter `v`.

    CuPy's own may use an FFT, which spreads NaN everywhere and rounds large integers.
    """
    assert mode == "valid"
    cupy, dtype = library(), np.result_type(a.dtype, v.dtype)
    windows = cupy.lib.stride_tricks.sliding_window_view(a.astype(dtype, copy=False), len(v))
    dot = cupy.ReductionKernel("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "windowed_dot")
    return dot(windows, v[::-1].astype(dtype), axis=1)
