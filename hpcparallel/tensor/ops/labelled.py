"""What xarray looks for on the data that it labels."""

from __future__ import annotations

import importlib
import sys
import textwrap
from types import FrameType
from typing import Any

import numpy as np

from ...device import blocks
from ...errors import UnsupportedError
from ...layout.notebook import as_html
from ...layout.propagation import cut_dims
from ..methods import ArrayMethods
from ..primitives.operands import is_small
from ..primitives.replicated import is_replicated
from ..registry import When, operation
from ..sharded import ShardedTensor


def is_xarray(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("xarray.")


def beside_labels(t: ShardedTensor) -> str:
    """Return the text that stands for the data of a DataArray."""
    text = f"ShardedTensor<shape={t.shape}, dtype={t.dtype}, {_placement(t)}>"
    return f"{text}\n{blocks.on_host(t.local)!r}" if _shows_values(t) else text


@operation(method="_repr_html_", collective=When.NEVER)
def _in_a_notebook(t: ShardedTensor) -> str:
    text = beside_labels(t) if is_xarray(sys._getframe(1)) else repr(t)
    return as_html(text, t.layout, t.shape)


@operation(method="_repr_inline_", collective=When.NEVER)
def _in_one_line(t: ShardedTensor, max_width: int) -> str:
    if _shows_values(t):
        values = blocks.on_host(t.local).ravel()[:max_width]
        words = [f"{value:.4g}" if t.dtype.kind in "fc" else str(value) for value in values]
        text = " ".join(np.datetime_as_string(values, "auto") if t.dtype.kind == "M" else words)
    else:
        text = f"<{_placement(t)}>"
    return textwrap.shorten(text, max(max_width, 4), placeholder=" ...")


def _shows_values(t: ShardedTensor) -> bool:
    # One rank may print alone, so only values that need no other rank are shown.
    return t.is_member and is_small(t) and is_replicated(t, t.layout.mesh)


def _placement(t: ShardedTensor) -> str:
    ranks = f"{t.layout.mesh.size} rank{'s' * (t.layout.mesh.size != 1)}"
    if dims := sorted(cut_dims(t.layout, t.shape)):
        return f"{'axes' if dims[1:] else 'axis'} {', '.join(map(str, dims))} cut over {ranks}"
    return f"a sum over {ranks}" if t.layout.partial else f"whole on {ranks}"


@operation(method="__dask_tokenize__", collective=When.NEVER)
def _refuse_dask(t: ShardedTensor) -> Any:
    raise UnsupportedError(
        "Dask can't take a ShardedTensor, as its tasks would make collective calls in any order.\n"
        "The tensor is already shared among the ranks, so leave out chunk(), and load() the other operands."
    )


class _NoticingXarray:
    """Stands for `__array_function__`, which xarray looks up on all data that it takes in."""

    def __get__(self, t: ShardedTensor | None, owner: type | None = None) -> Any:
        if t is None:
            return ArrayMethods.__array_function__
        if is_xarray(sys._getframe(1)):
            importlib.import_module("hpcparallel.array_api.xarray_patches").install()
        return super(ShardedTensor, t).__array_function__


setattr(ShardedTensor, "__array_function__", _NoticingXarray())  # noqa: B010

# xarray takes any operand that has `coords` for labelled data. These tell it that a tensor has no labels.
vars(ShardedTensor.coords).update(variables={}, xindexes={})
