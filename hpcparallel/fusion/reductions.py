"""Reductions of deferred values, and inner products, each in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..comm import Group
from ..tensor import ShardedTensor
from ..tensor.primitives.operands import as_dimensions
from ..tensor.primitives.reduction import Reducer
from . import evaluation
from .deferred import DeferredTensor, next_pass, placeholder
from .forms import BAD_ARGUMENTS, Unfusable, ValueType
from .operations import apply, astype, part

OPS = {"sum": "sum", "mean": "sum", "min": "min", "max": "max", "any": "max", "all": "min"}


def reduce(call: str, a: DeferredTensor, axis: Any = None, *, keepdims: Any = False) -> Any:
    """Return what NumPy's function `call` gives."""
    if not isinstance(keepdims, bool):
        raise Unfusable("keepdims is no boolean")
    job = _reducer(call, a.term.form.result, a._group, axis, keepdims)
    op, dtype = OPS[call], job.dtype
    if op == "sum" and dtype.kind in "fc":
        dtype = np.result_type(dtype, np.float64)  # Values are added one after another, not in pairs.
    total = evaluation.reduce(next_pass(a.term, a._group), job, op, dtype)
    return job.result(total / job.count if call == "mean" else total)


def _reducer(call: str, kind: ValueType, group: Group, axis: Any, keepdims: bool) -> Reducer:
    try:
        dims = as_dimensions(axis, len(kind.shape))
    except BAD_ARGUMENTS as error:
        raise Unfusable(str(error)) from None
    if (job := group.context.fused.get(key := (call, kind, dims, keepdims))) is None:
        assert kind.layout
        if kind.layout.boxes is not None and len(dims) < len(kind.shape):
            raise Unfusable("a layout of boxes is reduced along only some dimensions")
        job = Reducer(call, placeholder(kind, group), dims, keepdims)
        group.context.fused.add(key, job, 8)
    return job  # type: ignore[no-any-return]


def vdot(a: Any, b: Any, /) -> Any:
    _check_pair(a, b)
    return _sum_of(apply(np.multiply, apply(np.conjugate, a) if a.dtype.kind == "c" else a, b))


def dot(a: Any, b: Any, /) -> Any:
    _check_pair(a, b)
    if a.ndim != 1:
        raise Unfusable("it is a product of matrices")
    return _sum_of(apply(np.multiply, a, b))


def norm(x: ShardedTensor) -> Any:
    if x.dtype.kind == "c":
        squares = apply(np.add, *(apply(np.square, part(name, x)) for name in ("real", "imag")))
    else:
        squares = apply(np.square, x if x.dtype.kind == "f" else astype(x, np.float64))
    return np.sqrt(_sum_of(squares))


def _check_pair(a: Any, b: Any) -> None:
    if not (isinstance(a, ShardedTensor) and isinstance(b, ShardedTensor) and a.shape == b.shape):
        raise Unfusable("the operands are not two tensors of one shape")


def _sum_of(products: DeferredTensor) -> Any:
    return reduce("sum", products).astype(products.dtype)
