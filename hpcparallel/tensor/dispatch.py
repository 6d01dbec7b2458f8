"""Which of NumPy's functions work on a ShardedTensor. All others raise, so that nothing gathers silently."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ..comm import check_collective, guard_collective
from ..errors import UnsupportedError, also_a
from ..layout.shapes import as_dimension
from . import arranging, elementwise, matmul, reductions, summaries
from .operands import INSTEAD
from .sharded import ShardedTensor


def _fourier(name: str) -> Callable[..., Any]:
    def transform(a: ShardedTensor, s: Any = None, axes: Any = None, norm: str | None = None) -> Any:
        return getattr(importlib.import_module(".fft", __package__), name)(a, s=s, axes=axes, norm=norm)

    return transform


def _result_type(*values: Any) -> Any:
    return np.result_type(*(each.dtype if isinstance(each, ShardedTensor) else each for each in values))


_LOCAL: dict[Any, Callable[..., Any]] = {
    np.astype: elementwise.astype,
    np.clip: elementwise.clip,
    np.copy: elementwise.copy,
    np.real: elementwise.real,
    np.imag: elementwise.imag,
    np.angle: elementwise.angle,
    np.isclose: elementwise.isclose,
    np.nan_to_num: elementwise.nan_to_num,
    np.round: elementwise.round_to,
    np.around: elementwise.round_to,
    np.where: elementwise.where,
    np.full_like: elementwise.full_like,
    **{
        getattr(np, name): elementwise.filled_like(name) for name in ("empty_like", "ones_like", "zeros_like")
    },
    np.transpose: arranging.transpose,
    np.swapaxes: arranging.swapaxes,
    np.moveaxis: arranging.moveaxis,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[as_dimension(axis, a.ndim)],
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.result_type: _result_type,
}

# These are collective if a sum is pending.
_TRANSPOSES = (np.transpose, np.swapaxes, np.moveaxis)

# These start with an agreement between the ranks.
_COLLECTIVE: dict[Any, Callable[..., Any]] = {
    np.sum: reductions.total,
    np.prod: reductions.product,
    np.min: reductions.least,
    np.amin: reductions.least,
    np.max: reductions.greatest,
    np.amax: reductions.greatest,
    np.any: reductions.any_true,
    np.all: reductions.all_true,
    np.mean: reductions.mean,
    np.var: reductions.var,
    np.std: reductions.std,
    np.argmin: reductions.argmin,
    np.argmax: reductions.argmax,
    np.linalg.norm: summaries.norm,
    np.vdot: summaries.vdot,
    np.allclose: summaries.allclose,
    np.array_equal: summaries.array_equal,
    np.count_nonzero: summaries.count_nonzero,
    np.histogram: summaries.histogram,
    np.bincount: summaries.bincount,
    np.dot: matmul.dot,
    np.reshape: arranging.reshape,
    np.concatenate: arranging.concatenate,
    np.stack: arranging.stack,
    np.roll: arranging.roll,
    **{getattr(np.fft, name): _fourier(name) for name in ("fftn", "ifftn", "rfftn", "irfftn")},
}

_REDUCING: dict[np.ufunc, Callable[..., Any]] = {
    np.add: reductions.total,
    np.multiply: reductions.product,
    np.minimum: reductions.least,
    np.maximum: reductions.greatest,
    np.logical_or: reductions.any_true,
    np.logical_and: reductions.all_true,
}


def call_function(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function in _COLLECTIVE:
        return _call_together(name, _COLLECTIVE[function], arguments, options)
    if function in _TRANSPOSES and any(
        t.layout.partial for t in _tensors_in([*arguments, *options.values()])
    ):
        return _call_together(name, _LOCAL[function], arguments, options)
    if function in _LOCAL:
        return _call(name, _LOCAL[function], arguments, options)
    raise UnsupportedError(_unsupported(name))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if method == "__call__" and ufunc.signature is None:
        return elementwise.apply_ufunc(ufunc, inputs, options)
    if method == "__call__" and ufunc is np.matmul:
        return _call_together(
            "matmul", matmul.matmul, inputs, options | {"out": options.get("out", [None])[0]}
        )
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "reduce" and ufunc in _REDUCING:
        return _call_together(name, _REDUCING[ufunc], inputs, {"axis": 0} | options)
    raise UnsupportedError(_unsupported(name))


def refuse_attribute(name: str) -> NoReturn:
    raise also_a(UnsupportedError, AttributeError, _unsupported(f"numpy.ndarray.{name}"))


def _unsupported(name: str) -> str:
    return f"{name} is not supported on a ShardedTensor.\n{INSTEAD}"


def _call_together(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """A rank that fails anywhere in the call, as by refusing its arguments, tells the others."""
    lead = next(_tensors_in([*arguments, *options.values()]), None)
    if lead is None:
        return _call(name, function, arguments, options)
    with guard_collective(lead.group.context, name):
        result = _call(name, function, arguments, options)
    if not isinstance(result, np.generic | bool):  # it may have been allocated after the last vote
        with check_collective(lead.group.context, f"the end of {name}"):
            pass
    return result


def _tensors_in(values: Sequence[Any]) -> Iterator[ShardedTensor]:
    for value in values:
        if isinstance(value, ShardedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _call(name: str, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    # Callers pass NumPy's defaults along, such as out=None.
    options = {
        key: value for key, value in options.items() if value is not None or key not in ("out", "dtype")
    }
    if not _accepts(function, len(arguments), tuple(options)):
        given = ", ".join(["..."] * len(arguments) + [f"{key}=..." for key in options])
        taken = ", ".join(inspect.signature(function).parameters)
        raise UnsupportedError(f"On a ShardedTensor, {name} takes ({taken}), not ({given}).\n{INSTEAD}")
    return function(*arguments, **options)


@functools.lru_cache(maxsize=1024)
def _accepts(function: Callable[..., Any], count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count, **dict.fromkeys(names))
    except TypeError:
        return False
    return True
