"""The few results that scripts unpack, as in `x, y = np.mgrid[...]` or `low, high = np.percentile(...)`."""

from collections.abc import Iterator
from typing import Any

from ..layout.propagation import cut_dims
from .sharded import ShardedTensor


class UnpackableTensor(ShardedTensor):
    """A tensor whose first dimension is short and whole, so that iterating over it gathers nothing."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[at] for at in range(len(self)))


def unpackable(t: Any) -> Any:
    """Return a new result as an `UnpackableTensor`, unless its first dimension is cut."""
    is_whole = t.ndim and 0 not in cut_dims(t.layout, t.shape)
    return UnpackableTensor(t.local, t.shape, t.layout, t.group) if is_whole else t
