"""Users' functions along dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...layout.shapes import as_dimension, is_list
from ..primitives.lanes import apply_whole
from ..registry import operation
from ..sharded import ShardedTensor


@operation(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ShardedTensor, *args: Any, **kwargs: Any
) -> Any:
    """Call a function with each lane as a NumPy vector. A rank holds whole lanes."""
    dim = as_dimension(axis, arr.ndim)
    return apply_whole(
        "apply_along_axis",
        lambda block: np.apply_along_axis(func1d, dim, block, *args, **kwargs),
        (dim,),
        arr,
    )


@operation(np.apply_over_axes)
def apply_over_axes(func: Callable[[Any, int], Any], a: Any, axes: Any) -> Any:
    """Reduce each of some dimensions in turn with `func(t, axis)`, and keep it with extent 1."""
    result = a
    for axis in axes if is_list(axes) else [axes]:
        dim = as_dimension(axis, a.ndim)
        result = func(result, dim)
        result = result if np.ndim(result) == a.ndim else np.expand_dims(result, dim)
        if result.ndim != a.ndim:
            raise ArgumentError(
                f"The function must keep or drop dimension {dim}, but gave shape {result.shape}."
            )
    return result
