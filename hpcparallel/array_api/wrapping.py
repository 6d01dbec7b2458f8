"""Turns NumPy's functions into the standard's, whose results are always tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..comm import world
from ..layout import Layout
from ..layout.mesh import line_of
from ..numpy.creation import asarray
from ..tensor import ShardedTensor
from ..tensor.primitives.operands import tensors_in
from ..tensor.primitives.replicated import on_device
from .cutting import cut_if_large


def standard(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `function`, and gives a 0-d tensor where that gives a NumPy scalar.

    A large result that has lost its operands' cut, as a sum along that dimension has, is cut again.
    """

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        result = _as_result(function(*arguments, **options), next(tensors_in(given), None))
        return result if any(result is each for each in given) else cut_if_large(result, given)

    return call


def from_numpy(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: standard(getattr(module, name)) for name in names.split()}


def _as_result(value: Any, lead: ShardedTensor | None) -> Any:
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(_as_result(each, lead) for each in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    group, device = (world(), "cpu") if lead is None else (lead._group, lead.device)
    if value.ndim:
        return asarray(value, group=group, device=device)
    return ShardedTensor(on_device(np.array(value), device), (), Layout(line_of(range(group.size))), group)
