"""The shape and dtype of a tensor of the graph."""

import math
from typing import NamedTuple

from ..dtypes import DType
from ..layout import Shape
from ..layout.intervals import length
from ..layout.placement import Box
from .areas import WHOLE, Area, Spans


class ValueInfo(NamedTuple):
    """The shape and dtype of a tensor of the graph."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def extent(self, dim: int | None) -> int:
        """Return the rows along `dim`. A tensor that isn't cut counts as having one."""
        return 1 if dim is None else self.shape[dim]

    def bytes_of(self, area: Area | None) -> int:
        if area is None:
            return 0
        nbytes = self.nbytes
        for dim, rows in area.items():
            nbytes = nbytes // max(self.shape[dim], 1) * length(rows)
        return nbytes

    def whole(self, dim: int | None) -> Area:
        """Return all of the tensor, as rows along `dim`."""
        return WHOLE if dim is None else {dim: ((0, self.shape[dim]),)}

    def box(self, spans: Spans = WHOLE) -> Box:
        return tuple(spans.get(dim, (0, extent)) for dim, extent in enumerate(self.shape))
