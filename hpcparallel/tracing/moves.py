"""The moves that a call makes by itself, such as of an operand into the layout of another."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .. import probes
from ..layout import Layout, Shape
from ..tensor import ShardedTensor
from ..tensor.primitives.operands import align_operand, is_small, tensors_in
from ..tensor.primitives.slices import write_slices

Described: TypeAlias = tuple[Any, Callable[[], str]]
"""What is moved, and a function that says how."""

_MAX_LAYOUT = 80


def _redistribute(t: ShardedTensor, layout: Layout, **_: Any) -> Described:
    return t, lambda: f"redistributed {_from(t)} to {_brief(layout)}"


def _gather(t: ShardedTensor, root: int | None = None) -> Described:
    return t, lambda: f"gathered {_from(t)}"


def _align(value: Any, layout: Layout, shape: Shape, group: object, device: str) -> Described:
    return value, lambda: f"realigned {_from(value)} to {_brief(layout)}"


def _assign(t: ShardedTensor, picks: object, value: Any) -> Described:
    return t, lambda: f"realigned {_from(value)} into {_brief(t.layout)}"


DESCRIBERS: dict[Any, Callable[..., Described]] = {
    ShardedTensor.redistribute: _redistribute,
    ShardedTensor.gather: _gather,
    align_operand: _align,
    write_slices: _assign,
}
probes.mark(*DESCRIBERS)


def is_worth_telling(tensor: Any, operands: tuple[Any, ...]) -> bool:
    """Return whether a user could avoid moving it. A call's own partial sums and small values must move."""
    if not isinstance(tensor, ShardedTensor):
        return False
    return any(each is tensor for each in tensors_in(operands)) or not (
        tensor.layout.partial or is_small(tensor)
    )


def _from(t: ShardedTensor) -> str:
    return f"{t.shape} from {_brief(t.layout)}"


def _brief(layout: Layout) -> str:
    """Return a layout's entries, without its mesh."""
    text = repr(layout)
    if layout.boxes is None:
        entries = text.removeprefix(f"Layout({layout.mesh!r}").removesuffix(")").removeprefix(", ")
        text = f"[{entries}]" if entries else "replicas"
    return text if len(text) <= _MAX_LAYOUT else f"{text[:_MAX_LAYOUT]}..."
