"""How values of each dtype are combined across ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import Array, DType, is_extended
from ...errors import ArgumentError, UnsupportedError
from ..runtime.mpi import MPI

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
}


class Reduction(NamedTuple):
    """A way to combine values.

    They travel and are combined as `working`, and are rounded to `dtype` once, at the end.
    """

    op: str
    dtype: DType
    working: DType

    @property
    def converts(self) -> bool:
        return self.working != self.dtype

    @np.errstate(all="ignore")
    def combine_rows(self, rows: Array, out: Array) -> None:
        """Combine the rows into `out`. This is only for reductions that neither convert nor divide."""
        _UFUNCS[self.op].reduce(rows, 0, None, out)

    @contextlib.contextmanager
    def in_mpi(self) -> Iterator[tuple[MPI.Datatype, MPI.Op]]:
        working, ufunc = self.working, _UFUNCS[self.op]
        # MPI's own minimum and maximum lose NaN, and some libraries saturate sums of short integers.
        if working.char in "iIlLqQfdFD" and ufunc in (np.add, np.multiply):
            yield MPI.Datatype.fromcode(working.char), MPI.SUM if ufunc is np.add else MPI.PROD
            return

        def combine(theirs: Any, ours: Any, _: MPI.Datatype) -> None:
            result = np.frombuffer(ours, working)
            with np.errstate(all="ignore"):  # an exception in here would abort the job
                ufunc(np.frombuffer(theirs, working), result, out=result)

        datatype, op = (
            MPI.BYTE.Create_contiguous(working.itemsize).Commit(),
            MPI.Op.Create(combine, commute=True),
        )
        yield datatype, op
        datatype.Free()  # this is skipped after an error, when MPI may still be using them
        op.Free()


def reduction(op: str, dtype: DType) -> Reduction:
    if not isinstance(op, str) or op not in _UFUNCS:
        raise ArgumentError(f"op must be one of {list(_UFUNCS)}, not {op!r}.")
    return _reduction(op, dtype)


@functools.lru_cache(maxsize=256)
def _reduction(op: str, dtype: DType) -> Reduction:
    narrow = is_extended(dtype) or dtype.char == "e"
    working = np.dtype(np.float32) if narrow else dtype.newbyteorder("=")
    if working.kind not in "biufc" + {"sum": "m", "min": "mM", "max": "mM"}.get(op, ""):
        raise UnsupportedError(f"Values of dtype {dtype} have no {op}. Convert them to a numeric dtype.")
    return Reduction(op, dtype, working)
