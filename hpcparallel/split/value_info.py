"""The shape and dtype of a tensor of the graph."""

import math
from typing import NamedTuple

from ..dtypes import DType
from ..layout import Shape
from ..layout.intervals import Interval, Intervals, length
from ..layout.placement import Box


class ValueInfo(NamedTuple):
    """The shape and dtype of a tensor of the graph.

    The dimension None means that the tensor isn't cut. It then counts as having a single row.
    """

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def extent(self, dim: int | None) -> int:
        return 1 if dim is None else self.shape[dim]

    def bytes_of(self, dim: int | None, spans: Intervals) -> int:
        return self.nbytes // max(self.extent(dim), 1) * length(spans)

    def box(self, dim: int | None = None, span: Interval = (0, 1)) -> Box:
        return tuple(span if each == dim else (0, extent) for each, extent in enumerate(self.shape))
