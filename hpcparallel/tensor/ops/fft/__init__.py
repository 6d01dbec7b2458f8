"""Fourier transforms, with the conventions of `scipy.fft`.

`pencils` transforms several dimensions in turn, `four_step` a vector that is cut, and `local` one block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....comm import check_collective
from ....device import blocks
from ....dtypes import DType, accumulation_dtype
from ....errors import ArgumentError, UnsupportedError
from ....layout import Layout, Shape
from ....layout.propagation import cut_dims, have_equal_shards
from ....layout.shapes import is_list, whole_number
from ...primitives.operands import as_dimensions
from ...redistribution import redistribute_often
from ...registry import operation
from ...sharded import ShardedTensor, resolved
from .four_step import transform_vector
from .pencils import FftSpec, transform_pencils

__all__ = ["fftn", "ifftn", "irfftn", "rfftn"]
_Ints = int | Sequence[int] | None
_NORMS = (None, "backward", "ortho", "forward")


def fftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the discrete Fourier transform.

    Collective.

    Parameters
    ----------
    t : ShardedTensor
        The input. Single precision is kept.
    s : int or sequence of int, optional
        The extents that the `axes` are first cropped or padded to.
    axes : int or sequence of int, optional
        The dimensions to transform. The default is all of them, or the last `len(s)`.
    norm : {"backward", "ortho", "forward"}, optional
        The scaling, as in `scipy.fft`.
    layout : Layout, optional
        The layout of the result. By default it stays in the layout of the last step.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> t = hp.full((2, 2), 1.0, hp.Layout(world.mesh("x"), "x"))
    >>> abs(hp.fft.fftn(t)).gather()
    array([[4., 0.],
           [0., 0.]])
    """
    return _transform("fftn", t, s, axes, norm, layout)


def ifftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `fftn`.

    Collective.

    Parameters
    ----------
    t : ShardedTensor
        The input. Single precision is kept.
    s : int or sequence of int, optional
        The extents that the `axes` are first cropped or padded to.
    axes : int or sequence of int, optional
        The dimensions to transform. The default is all of them, or the last `len(s)`.
    norm : {"backward", "ortho", "forward"}, optional
        The scaling, as in `scipy.fft`.
    layout : Layout, optional
        The layout of the result. By default it stays in the layout of the last step.

    Returns
    -------
    ShardedTensor
    """
    return _transform("ifftn", t, s, axes, norm, layout)


def rfftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the Fourier transform of real values.

    Collective. Only the first `n // 2 + 1` entries along the last of `axes` are kept.

    Parameters
    ----------
    t : ShardedTensor
        The input. Single precision is kept.
    s : int or sequence of int, optional
        The extents that the `axes` are first cropped or padded to.
    axes : int or sequence of int, optional
        The dimensions to transform. The default is all of them, or the last `len(s)`.
    norm : {"backward", "ortho", "forward"}, optional
        The scaling, as in `scipy.fft`.
    layout : Layout, optional
        The layout of the result. By default it stays in the layout of the last step.

    Returns
    -------
    ShardedTensor
    """
    return _transform("rfftn", t, s, axes, norm, layout)


def irfftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `rfftn`.

    Collective.

    Parameters
    ----------
    t : ShardedTensor
        The input. Single precision is kept.
    s : int or sequence of int, optional
        The extents of the real result. Give them if the last one is odd.
    axes : int or sequence of int, optional
        The dimensions to transform. The default is all of them, or the last `len(s)`.
    norm : {"backward", "ortho", "forward"}, optional
        The scaling, as in `scipy.fft`.
    layout : Layout, optional
        The layout of the result. By default it stays in the layout of the last step.

    Returns
    -------
    ShardedTensor
    """
    return _transform("irfftn", t, s, axes, norm, layout)


def _transform(
    kind: str, t: ShardedTensor, s: _Ints, axes: _Ints, norm: str | None, layout: Layout | None
) -> ShardedTensor:
    if not isinstance(t, ShardedTensor):
        raise UnsupportedError(
            f"hp.fft.{kind} takes a ShardedTensor, not a {type(t).__name__}.\nUse scipy.fft."
        )
    context = t.group.context
    with check_collective(context, kind) as agreement:
        blocks.namespace(t.device)
        _check_values(kind, t.dtype, norm)
        job = FftSpec(kind, _lengths(kind, t.shape, s, axes), norm, layout)
        if layout is not None:
            context.check_layout(layout).place(job.shape_after(t.shape, list(job.lengths)))
        agreement.update(shape=t.shape, dtype=t.dtype, src=t.layout, dst=layout)
        agreement.update(lengths=tuple(job.lengths.items()), norm=norm)
    with check_collective(context, f"the end of {kind}"):
        return _run(job, t)


def _run(job: FftSpec, t: ShardedTensor) -> ShardedTensor:
    work = resolved(t) if job.lengths else t.astype(t.dtype)
    if t.ndim == 1 and job.lengths and cut_dims(work.layout, work.shape):
        work = transform_vector(job.kind, work, job.lengths[0], job.norm)
    else:
        work = transform_pencils(job, work, may_overwrite=work is not t)
    if job.layout is None or have_equal_shards(work.layout, job.layout, work.shape):
        return ShardedTensor(work.local, work.shape, job.layout or work.layout, t.group)
    return redistribute_often(work, job.layout)


def _check_values(kind: str, dtype: DType, norm: Any) -> None:
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise ArgumentError(f"norm is one of {list(_NORMS)}, not {norm!r}.")
    if accumulation_dtype(dtype).kind not in "biufc":
        raise UnsupportedError(f"{kind} needs numbers, not values of dtype {dtype}.")
    if kind == "rfftn" and dtype.kind == "c":
        raise UnsupportedError(f"rfftn needs real values, not {dtype}.\nUse fftn, or pass t.real.")


def _lengths(kind: str, shape: Shape, s: Any, axes: Any) -> dict[int, int]:
    given = None if s is None else [whole_number(n, "Each of s", -1) for n in (s if is_list(s) else [s])]
    dims = as_dimensions(range(-len(given), 0) if axes is None and given is not None else axes, len(shape))
    if given is not None and len(given) != len(dims):
        raise ArgumentError(f"s={s} and axes={axes} differ in length.\nGive one extent for each axis.")
    if not dims and kind in ("rfftn", "irfftn"):
        raise ArgumentError(f"{kind} needs at least one axis, but got none of shape {shape}.")
    lengths = {
        dim: shape[dim] if n == -1 else n for dim, n in zip(dims, given or [-1] * len(dims), strict=True)
    }
    if kind == "irfftn" and given is None:
        lengths[dims[-1]] = 2 * (shape[dims[-1]] - 1)
    if any(length < 1 for length in lengths.values()):
        raise ArgumentError(
            f"{kind} needs at least one point on each axis, but axes {dims} have {list(lengths.values())}.\n"
            "Give the extents as s=."
        )
    return lengths


def _declare(transform: Callable[..., ShardedTensor]) -> None:
    """Declare the `np.fft` function of the same name, which also takes its options by position."""

    def as_in_numpy(a: ShardedTensor, s: Any = None, axes: Any = None, norm: Any = None) -> ShardedTensor:
        return transform(a, s=s, axes=axes, norm=norm)

    as_in_numpy.__doc__ = f"Call `hp.fft.{transform.__name__}`."
    operation(getattr(np.fft, transform.__name__))(as_in_numpy)


for _each in (fftn, ifftn, rfftn, irfftn):
    _declare(_each)
