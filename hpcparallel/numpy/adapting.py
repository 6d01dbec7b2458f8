"""Wrappers that decide whether a call of `hpcparallel.numpy` is for tensors or for NumPy."""

import functools
from collections.abc import Callable
from typing import Any

from ..tensor import ShardedTensor
from ..tensor.primitives.callbacks import is_in_callback
from ..tensor.primitives.operands import tensors_in
from .creation import asarray


def outside_callbacks(ours: Any, numpys: Any) -> Any:
    """Return `ours`, made to give way to NumPy within a function that `map` or `apply` calls on a shard."""
    if not callable(ours):
        return _Indexable(ours, numpys)

    @functools.wraps(ours)
    def create(*arguments: Any, **options: Any) -> Any:
        return (numpys if is_in_callback.get() else ours)(*arguments, **options)

    return create


class _Indexable:
    def __init__(self, ours: Any, numpys: Any) -> None:
        self._ours, self._numpys = ours, numpys

    def __getitem__(self, key: Any) -> Any:
        return (self._numpys if is_in_callback.get() else self._ours)[key]


def with_first_as_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that also takes a list of tensors, or an array that a tensor indexes.

    NumPy looks only at the type of its first argument, so it would never dispatch those.
    """

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        lead = next(tensors_in([*arguments, *options.values()]), None)
        if lead is not None and arguments and not isinstance(arguments[0], ShardedTensor):
            arguments = (asarray(arguments[0], group=lead.group, device=lead.device), *arguments[1:])
        return function(*arguments, **options)

    return call
