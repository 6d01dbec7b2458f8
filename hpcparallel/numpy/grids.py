"""NumPy's coordinate grids, as tensors. Each call is collective."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import UnsupportedError
from ..layout.shapes import as_shape
from ..tensor.primitives.operands import whole_value
from ..tensor.unpacking import unpackable
from .creation import arange, array, asarray

__all__ = ["c_", "fromfunction", "indices", "meshgrid", "mgrid", "ogrid", "r_"]


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    """Call `np.meshgrid`, with arrays taken as tensors."""
    return np.meshgrid(*map(asarray, xi), copy=copy, sparse=sparse, indexing=indexing)


def _grids(vectors: Sequence[Any], sparse: bool) -> Any:
    grids = np.meshgrid(*vectors, copy=sparse, sparse=sparse, indexing="ij")
    return grids if sparse else unpackable(np.stack(grids))


def indices(dimensions: Any, dtype: DTypeLike = int, sparse: bool = False, **placing: Any) -> Any:
    """Return the index of each element along each dimension."""
    return _grids([arange(n, **placing).astype(dtype) for n in as_shape(whole_value(dimensions))], sparse)


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: DTypeLike = float, **kwargs: Any) -> Any:
    """Call a function with tensors of indices."""
    return function(*indices(shape, dtype), **kwargs)


def _steps(entry: slice, dtype: Any) -> Any:
    """Return the values of a slice. An imaginary step counts them, and includes the stop."""
    start, stop, step = whole_value([entry.start or 0, entry.stop, 1 if entry.step is None else entry.step])
    if np.iscomplexobj(step):
        count = int(abs(step))
        step = (stop - start) / (count - 1) if count != 1 else 1
    else:
        count = math.ceil((stop - start) / step)
    return (arange(count, dtype=dtype) * step + start).astype(dtype, copy=False)


class _GridMaker:
    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and not np.iscomplexobj(key.step):
            return arange(key.start, key.stop, key.step)
        entries = [key] if isinstance(key, slice) else key
        ends = (end for entry in entries for end in (entry.start, entry.stop, entry.step) if end is not None)
        dtype = np.result_type(0, *(abs(end) for end in ends))
        vectors = [_steps(entry, dtype) for entry in entries]
        return vectors[0] if isinstance(key, slice) else _grids(vectors, self.sparse)


mgrid, ogrid = _GridMaker(False), _GridMaker(True)


class _Joiner:
    def __init__(self, join: Callable[[list[Any]], Any]) -> None:
        self.join = join

    def __getitem__(self, key: Any) -> Any:
        entries = key if isinstance(key, tuple) else (key,)
        if isinstance(entries[0], str):
            raise UnsupportedError(
                f"r_ and c_ take no directive such as {entries[0]!r}.\nUse np.concatenate."
            )
        # Python's numbers adapt to the dtype of the arrays, as in NumPy.
        parts = [
            mgrid[each] if isinstance(each, slice) else each if np.isscalar(each) else asarray(each)
            for each in entries
        ]
        dtype = np.result_type(*parts)
        return self.join([array(part, dtype, copy=None, ndmin=1) for part in parts])


r_, c_ = _Joiner(np.concatenate), _Joiner(np.column_stack)
