"""Fourier transforms of sharded tensors, with the conventions of `scipy.fft`.

A transform works on the dimensions that are whole, moves a cut onto one of them, and goes on. So slabs
take one exchange, and pencils two, each along one mesh axis. A rank holds about two shards beside its input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..comm import check_collective
from ..device import blocks
from ..dtypes import DType
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Shape
from ..layout.shapes import is_list, whole_number
from .local_fft import LocalTransform
from .operands import as_dimensions, widened
from .redistribution import redistribute_often
from .result_layouts import also_cut_by, axes_of, cut_dims, even_blocks, have_equal_shards, resized
from .sharded import ShardedTensor, resolved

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
    """The discrete Fourier transform over `axes`, each first cropped or padded to `s`. Collective.

    The result stays in the layout of the last step, unless `layout` is given. Single precision is kept.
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
    """The inverse of `fftn`. Collective."""
    return _transform("ifftn", t, s, axes, norm, layout)


def rfftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """`fftn` of real values, with only the first `n // 2 + 1` entries of the last of `axes`. Collective."""
    return _transform("rfftn", t, s, axes, norm, layout)


def irfftn(
    t: ShardedTensor,
    *,
    s: _Ints = None,
    axes: _Ints = None,
    norm: str | None = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """The inverse of `rfftn`. Collective. Give the real extents as `s` if the last one is odd."""
    return _transform("irfftn", t, s, axes, norm, layout)


class _Transform(NamedTuple):
    kind: str
    lengths: dict[int, int]
    """How many points each transformed dimension has, in the order of `axes`."""
    norm: str | None
    layout: Layout | None

    @property
    def real_dim(self) -> int | None:
        """It is transformed first on the way from real values, and last on the way back."""
        return list(self.lengths)[-1] if self.kind in ("rfftn", "irfftn") else None

    def ready(self, pending: list[int], cut: frozenset[int]) -> list[int]:
        """Those of the `pending` dimensions that can be transformed now."""
        whole = [dim for dim in pending if dim not in cut]
        if self.kind == "rfftn" and self.real_dim in cut and self.real_dim in pending:
            return []
        if self.kind == "irfftn" and whole != pending:
            return [dim for dim in whole if dim != self.real_dim]
        return whole

    def shape_after(self, shape: Shape, dims: Sequence[int]) -> Shape:
        halved = self.real_dim if self.kind == "rfftn" else None
        extents = {dim: self.lengths[dim] // 2 + 1 if dim == halved else self.lengths[dim] for dim in dims}
        return tuple(extents.get(dim, extent) for dim, extent in enumerate(shape))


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
        job = _Transform(kind, _lengths(kind, t.shape, s, axes), norm, layout)
        if layout is not None:
            context.check_layout(layout).place(job.shape_after(t.shape, list(job.lengths)))
        agreement.update(shape=t.shape, dtype=t.dtype, src=t.layout, dst=layout)
        agreement.update(lengths=tuple(job.lengths.items()), norm=norm)
    with check_collective(context, f"the end of {kind}"):
        return _run(job, t)


def _run(job: _Transform, t: ShardedTensor) -> ShardedTensor:
    pending, layout = list(job.lengths), job.layout
    work = resolved(t) if pending else t.astype(t.dtype)
    if t.ndim == 1 and pending and cut_dims(work.layout, work.shape):
        from .long_fft import transform_line

        work, pending = transform_line(job.kind, work, job.lengths[0], job.norm), []
    while pending:
        if dims := job.ready(pending, cut_dims(work.layout, work.shape)):
            work = _along_whole(job, work, dims, may_overwrite=work is not t)
            pending = [dim for dim in pending if dim not in dims]
        else:
            work = redistribute_often(work, _next_layout(job, work.layout, work.shape, pending))
    if layout is None or have_equal_shards(work.layout, layout, work.shape):
        return ShardedTensor(work.local, work.shape, layout or work.layout, t.group)
    return redistribute_often(work, layout)


def _check_values(kind: str, dtype: DType, norm: Any) -> None:
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise ArgumentError(f"norm is one of {list(_NORMS)}, not {norm!r}.")
    if widened(dtype).kind not in "biufc":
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


def _next_layout(job: _Transform, layout: Layout, shape: Shape, pending: list[int]) -> Layout:
    """Make one more of the `pending` dimensions whole, by handing its cut to another dimension."""
    cut = cut_dims(layout, shape)
    blocked = [dim for dim in pending if dim in cut]
    freed = blocked[0] if job.kind in ("ifftn", "irfftn") else blocked[-1]
    others = [dim for dim in range(len(shape)) if dim != freed]
    hosts = [dim for dim in others if dim not in pending] or others
    if layout.boxes is not None:
        return even_blocks(layout.mesh, shape, hosts)
    axes = axes_of(layout.cut(freed))

    def merit(dim: int) -> tuple[int, ...]:
        parts = math.prod(layout.mesh.axes[axis] for axis in axes)
        already = math.prod(layout.mesh.axes[axis] for axis in axes_of(layout.cut(dim)))
        is_final = job.layout is not None and axes_of(job.layout.cut(dim)) == axes
        # A neighbour among the transformed dimensions, so that the inverse retraces these steps.
        return (
            min(shape[dim] // already, parts),
            dim not in cut,
            is_final,
            dim in job.lengths,
            -abs(dim - freed),
        )

    host = max(hosts, key=merit)
    cuts = [layout.cut(dim) for dim in range(len(shape))]
    if host in cut:
        cuts[freed], cuts[host] = None, also_cut_by(cuts[host], axes)
    else:  # it may be cut by an axis of size 1, which the inverse is to find again
        cuts[freed], cuts[host] = also_cut_by(None, axes_of(cuts[host])), also_cut_by(None, axes)
    return Layout(layout.mesh, *cuts)


def _along_whole(job: _Transform, t: ShardedTensor, dims: list[int], may_overwrite: bool) -> ShardedTensor:
    kind = job.kind if job.real_dim in dims else job.kind.replace("r", "")
    shape = job.shape_after(t.shape, dims)
    layout = resized(t.layout, t.shape, shape)
    step = LocalTransform(kind, [job.lengths[dim] for dim in dims], dims, job.norm)
    block = step.apply(t.local, layout.local_shape(shape, t.group.rank), may_overwrite)
    return ShardedTensor(block, shape, layout, t.group)
