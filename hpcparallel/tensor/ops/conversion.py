"""Conversions to Python's values."""

from __future__ import annotations

import importlib
import operator
import sys
from typing import Any

import numpy as np

from ...device import blocks
from ...errors import ArgumentError, IndexingError, UnsupportedError, also_a
from ..primitives.operands import NumpyErrors, whole_value
from ..registry import When, operation
from ..sharded import MAKE_IT_A_TENSOR, ShardedTensor
from .labelled import beside_labels, is_xarray


def _only_element(t: ShardedTensor, what: str, remedy: str) -> Any:
    """Return the element as a NumPy scalar. Collective, unless every rank has it."""
    if t.size != 1:
        raise also_a(
            UnsupportedError, ValueError, f"A ShardedTensor of shape {t.shape} has no {what}. {remedy}"
        )
    return whole_value(t).reshape(())[()]


def _as_number(kind: Any, t: ShardedTensor) -> Any:
    value = _only_element(t, "single value", f"Use t.gather() for the whole.\n{MAKE_IT_A_TENSOR}")
    with NumpyErrors(f"{kind.__name__}(t)"):
        return kind(value.item())


@operation(method="__bool__", collective=When.IF_MOVING)
def _truth(t: ShardedTensor) -> bool:
    return bool(_only_element(t, "truth value", "Use t.any(), t.all() or t.gather()."))


@operation(method="__int__", collective=When.IF_MOVING)
def _int(t: ShardedTensor) -> Any:
    return _as_number(int, t)


@operation(method="__float__", collective=When.IF_MOVING)
def _float(t: ShardedTensor) -> Any:
    return _as_number(float, t)


@operation(method="__complex__", collective=When.IF_MOVING)
def _complex(t: ShardedTensor) -> Any:
    return _as_number(complex, t)


@operation(method="__index__", collective=When.IF_MOVING)
def _index(t: ShardedTensor) -> int:
    # With a dimension, it is an index array and no integer.
    if t.ndim or t.dtype.kind not in "iu":
        raise UnsupportedError(f"Only a 0-d tensor of integers is an integer, not {t!r}.")
    return operator.index(whole_value(t))


@operation(method="__array__", collective=When.IF_MOVING)
def _array(t: ShardedTensor, dtype: Any = None, copy: bool | None = None) -> Any:
    if t.ndim:
        raise UnsupportedError(
            "A ShardedTensor never turns into an array by itself, as the whole may not fit on one rank.\n"
            "Use t.gather() for the whole, t.local for this rank's shard, or np.stack to join a list of "
            f"tensors. {MAKE_IT_A_TENSOR}\n"
            "With xarray, write files by hp.save_dataset, and call hp.gather_dataset on a small result "
            "before a method that needs NumPy's arrays, such as plot."
        )
    if copy is False:
        raise ArgumentError("A 0-d ShardedTensor turns into an array only as a copy, so not with copy=False.")
    return np.asarray(whole_value(t), dtype)


@operation(method="__contains__")
def _contains(t: ShardedTensor, value: Any) -> bool:
    return bool((t == value).any())


@operation(method="__repr__", collective=When.NEVER)
def _repr(t: ShardedTensor) -> str:
    if is_xarray(sys._getframe(1)):
        return beside_labels(t)
    return f"<ShardedTensor {t.shape} {t.dtype} on {t.device}, in {t.layout!r}>"


@operation(method="__str__", collective=When.NEVER)
def _str(t: ShardedTensor) -> str:
    # One rank may print alone, so only a value that needs no other rank is shown.
    is_here = not t.ndim and t.is_member and not t.layout.partial
    return str(blocks.on_host(t.local)) if is_here else repr(t)


@operation(method="__format__", collective=When.IF_MOVING)
def _format(t: ShardedTensor, spec: str) -> str:
    if not spec:
        return str(t)
    return format(_only_element(t, "single value to format", "Use t.gather() for the whole."), spec)


@operation(method="item")
def item(t: ShardedTensor, *index: Any) -> Any:
    """Return one element as a Python scalar, on every rank.

    Parameters
    ----------
    *index : int or tuple of int
        Its position in row-major order, or its index. A tensor of one element needs none.
    """
    if not index:
        return _only_element(t, "single value", "Give the index of one.").item()
    key = index[0] if len(index) == 1 else index
    if not isinstance(key, tuple):
        if not -t.size <= key < t.size:
            raise IndexingError(f"Position {key} is out of range for shape {t.shape}.")
        key = np.unravel_index(key % t.size, t.shape)
    return t[key].item()


@operation(method="tolist")
def tolist(t: ShardedTensor) -> Any:
    """Return the whole tensor as nested lists, on every rank."""
    return t.gather().tolist()


@operation(method="__array_namespace__", collective=When.NEVER)
def _array_namespace(t: ShardedTensor, *, api_version: str | None = None) -> Any:
    if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
        raise ArgumentError(f"hp.array_api has the standard up to version 2024.12, not {api_version!r}.")
    return importlib.import_module("hpcparallel.array_api")


@operation(method="to_device")
def to_device(t: ShardedTensor, device: str, *, stream: None = None) -> ShardedTensor:
    """Return `t.to(device)`, under the name that the array API standard has for it.

    Parameters
    ----------
    device : str
        Such as "cpu" or "cuda".
    stream : None
        The copy has finished on return, so it takes no stream.
    """
    if stream is not None:
        raise UnsupportedError("to_device takes no stream: the copy has finished when it returns.")
    return t.to(device)


@operation(method="__dlpack__", collective=When.NEVER)
def _dlpack(
    t: ShardedTensor, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
) -> Any:
    raise also_a(
        UnsupportedError,
        BufferError,
        "DLPack describes the memory of one process, and a ShardedTensor has no such form.\n"
        "Pass t.local for this rank's shard, or t.gather() for the whole.",
    )


@operation(method="__dlpack_device__", collective=When.NEVER)
def _dlpack_device(t: ShardedTensor) -> Any:
    return t.local.__dlpack_device__()
