"""The operators and methods that a ShardedTensor shares with a NumPy array."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from .sharded import ShardedTensor

Axis: TypeAlias = int | Sequence[int] | None


@functools.cache
def _module(name: str) -> ModuleType:
    """The operations build on ShardedTensor, so they load on first use."""
    return importlib.import_module(f".{name}", __package__)


def _operators(name: str, ufunc: np.ufunc) -> list[Callable[[Any, Any], Any]]:
    """An operator, its reflection and its in-place form. Each tries the short way before NumPy's dispatch."""
    forward, reflected, in_place = (
        getattr(NDArrayOperatorsMixin, f"__{form}{name}__") for form in ("", "r", "i")
    )

    def apply(self: Any, other: Any) -> Any:
        result = _module("elementwise").on_shards(ufunc, self, other)
        return forward(self, other) if result is None else result

    def apply_reflected(self: Any, other: Any) -> Any:
        result = _module("elementwise").on_shards(ufunc, other, self)
        return reflected(self, other) if result is None else result

    def apply_in_place(self: Any, other: Any) -> Any:
        result = _module("elementwise").on_shards(ufunc, self, other, True)
        return in_place(self, other) if result is None else result

    return [apply, apply_reflected, apply_in_place]


class ArrayMethods(NDArrayOperatorsMixin):
    """All of these are collective, but elementwise work on equal layouts never communicates.

    A reduction gives a NumPy scalar on every rank if it leaves no dimension, and else a ShardedTensor.
    NumPy's further `options`, such as `initial=`, are refused with advice.
    """

    __add__, __radd__, __iadd__ = _operators("add", np.add)
    __sub__, __rsub__, __isub__ = _operators("sub", np.subtract)
    __mul__, __rmul__, __imul__ = _operators("mul", np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv", np.true_divide)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _module("dispatch").call_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, options: Any
    ) -> Any:
        return _module("dispatch").call_function(function, arguments, options)

    def __eq__(self, other: object) -> Any:
        return _module("elementwise").compare(operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        return _module("elementwise").compare(operator.ne, self, other)

    def __pow__(self, exponent: Any) -> Any:
        return _module("elementwise").power(self, exponent)

    def __ipow__(self, exponent: Any) -> Any:
        return _module("elementwise").power(self, exponent, out=self)

    def __getitem__(self, index: Any) -> Any:
        """A copy of what integers, slices, None and `...` select. Collective."""
        return _module("indexing").get_item(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Assign a tensor, an array that all ranks have, or a scalar. Collective."""
        _module("indexing").set_item(self, index, value)

    def __iter__(self) -> NoReturn:
        raise UnsupportedError(
            "A ShardedTensor can't be iterated over, which would gather it piece by piece.\n"
            "Index it as t[i], or iterate over t.local or t.gather()."
        )

    if not TYPE_CHECKING:  # a type checker would take it to supply any name

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(np.ndarray, name) and not hasattr(type(self), name):
                _module("dispatch").refuse_attribute(name)
            return object.__getattribute__(self, name)

    def astype(
        self, dtype: DTypeLike, *, casting: str = "unsafe", copy: bool = True, **options: Any
    ) -> ShardedTensor:
        """The values in another dtype. Collective only if a sum is pending."""
        return self._tensor(np.astype, dtype, casting=casting, copy=copy, **options)

    def copy(self, **options: Any) -> ShardedTensor:
        """A copy in the same layout, without any ghost cells. Not collective."""
        return self._tensor(np.copy, **options)

    def __copy__(self) -> ShardedTensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> ShardedTensor:
        return self.copy()

    @property
    def real(self) -> ShardedTensor:
        """A copy of the real parts. Collective only if a sum is pending."""
        return self._tensor(np.real)

    @property
    def imag(self) -> ShardedTensor:
        """A copy of the imaginary parts. Collective only if a sum is pending."""
        return self._tensor(np.imag)

    def conj(self) -> ShardedTensor:
        """The complex conjugate. Collective only if a sum is pending."""
        result: ShardedTensor = _module("elementwise").conj(self)
        return result

    conjugate = conj

    def clip(self, min: Any = None, max: Any = None, out: ShardedTensor | None = None) -> ShardedTensor:
        """The values, kept between two bounds. Collective unless the layouts are equal."""
        return self._tensor(np.clip, min, max, out)

    def round(self, decimals: int = 0) -> ShardedTensor:
        """The values, rounded. Collective only if a sum is pending."""
        return self._tensor(np.round, decimals)

    def transpose(self, *axes: Any) -> ShardedTensor:
        """A copy with its dimensions and their cuts reordered. Collective only if a sum is pending."""
        return self._tensor(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> ShardedTensor:
        """`transpose()`. Collective only if a sum is pending."""
        return self.transpose()

    def dot(self, other: Any) -> Any:
        """`self @ other`. Collective."""
        return self._call(np.dot, other)

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, **options: Any
    ) -> Any:
        """The sum over `axis`, or over all. Collective. Floats of 16 bits or fewer are added in float32."""
        if axis is dtype is None and keepdims is False and not options:
            return _module("reductions").of_all("sum", self)
        return self._call(np.sum, axis, dtype, keepdims=keepdims, **options)

    def prod(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, **options: Any
    ) -> Any:
        """The product over `axis`, or over all. Collective."""
        return self._call(np.prod, axis, dtype, keepdims=keepdims, **options)

    def min(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The least value over `axis`, or over all. Collective. NaN spreads."""
        if axis is None and keepdims is False and not options:
            return _module("reductions").of_all("min", self)
        return self._call(np.min, axis, keepdims=keepdims, **options)

    def max(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The greatest value over `axis`, or over all. Collective. NaN spreads."""
        if axis is None and keepdims is False and not options:
            return _module("reductions").of_all("max", self)
        return self._call(np.max, axis, keepdims=keepdims, **options)

    def any(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """Whether any value is true, over `axis` or over all. Collective."""
        return self._call(np.any, axis, keepdims=keepdims, **options)

    def all(self, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """Whether every value is true, over `axis` or over all. Collective."""
        return self._call(np.all, axis, keepdims=keepdims, **options)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, **options: Any
    ) -> Any:
        """The mean over `axis`, or over all. Collective."""
        return self._call(np.mean, axis, dtype, keepdims=keepdims, **options)

    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        """The variance over `axis`, or over all. Collective. A rank holds its shard's deviations."""
        return self._call(np.var, axis, dtype, ddof=ddof, keepdims=keepdims, **options)

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        """The square root of `var`. Collective."""
        return self._call(np.std, axis, dtype, ddof=ddof, keepdims=keepdims, **options)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The global index of the first least value along `axis`, or in row-major order. Collective."""
        return self._call(np.argmin, axis, keepdims=keepdims, **options)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The global index of the first greatest value along `axis`, or in row-major order. Collective."""
        return self._call(np.argmax, axis, keepdims=keepdims, **options)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(function, (), (self, *arguments), options)

    def _tensor(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> ShardedTensor:
        result: ShardedTensor = self._call(function, *arguments, **options)
        return result
