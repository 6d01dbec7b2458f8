"""Transforms the dimensions that are whole, moves a cut onto one of them, and repeats.

Slabs take one exchange. Pencils take two, each along one mesh axis. A rank holds about two shards beside
its input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....layout import Layout, Shape
from ....layout.propagation import also_cut_by, axes_of, cut_dims, even_blocks, resized
from ...redistribution import redistribute_often
from ...sharded import ShardedTensor
from .local import LocalFft


class FftSpec(NamedTuple):
    """The checked arguments of a transform."""

    kind: str
    lengths: dict[int, int]
    """How many points each transformed dimension has, in the order of `axes`."""
    norm: str | None
    layout: Layout | None
    type: int | None = None
    """The type of a cosine or sine transform."""

    @property
    def is_inverse(self) -> bool:
        return self.kind.startswith("i")

    @property
    def real_dim(self) -> int | None:
        """The dimension that is halved. `rfftn` must transform it first, and `irfftn` last."""
        return list(self.lengths)[-1] if self.kind in ("rfftn", "irfftn") else None

    def along(self, dims: Sequence[int]) -> "FftSpec":
        """Return the part of the transform that works on `dims`."""
        kind = self.kind if self.real_dim in dims else self.kind.replace("r", "")
        return self._replace(kind=kind, lengths={dim: self.lengths[dim] for dim in dims})

    def divisor(self, points: Any) -> Any:
        """Return what the norm divides a plain sum over `points` points by."""
        if self.norm == "ortho":
            return np.sqrt(points)
        return points if self.is_inverse != (self.norm == "forward") else 1

    def ready(self, pending: list[int], cut: frozenset[int]) -> list[int]:
        """Return the `pending` dimensions that can be transformed now."""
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


def transform_pencils(job: FftSpec, t: ShardedTensor, may_overwrite: bool) -> ShardedTensor:
    """Transform a tensor with no sum pending. Collective, once the ranks have agreed."""
    pending, work = list(job.lengths), t
    while pending:
        if dims := job.ready(pending, cut_dims(work.layout, work.shape)):
            work = _along_whole(job, work, dims, may_overwrite or work is not t)
            pending = [dim for dim in pending if dim not in dims]
        else:
            work = redistribute_often(work, _next_layout(job, work.layout, work.shape, pending))
    return work


def _next_layout(job: FftSpec, layout: Layout, shape: Shape, pending: list[int]) -> Layout:
    """Make one more of the `pending` dimensions whole, by handing its cut to another dimension."""
    cut = cut_dims(layout, shape)
    blocked = [dim for dim in pending if dim in cut]
    freed = blocked[0] if job.is_inverse else blocked[-1]
    others = [dim for dim in range(len(shape)) if dim != freed]
    hosts = [dim for dim in others if dim not in pending] or others
    if layout.boxes is not None:
        return even_blocks(layout.mesh, shape, hosts)
    axes = axes_of(layout.cut(freed))

    def merit(dim: int) -> tuple[int, ...]:
        parts = layout.mesh.size_along(axes)
        already = layout.mesh.size_along(axes_of(layout.cut(dim)))
        is_final = job.layout is not None and axes_of(job.layout.cut(dim)) == axes
        # On a tie, prefer the nearest transformed dimension, so that the inverse retraces these steps.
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
    else:  # The host may be cut by an axis of size 1. Swap the cuts, so that the inverse restores it.
        cuts[freed], cuts[host] = also_cut_by(None, axes_of(cuts[host])), also_cut_by(None, axes)
    return Layout(layout.mesh, *cuts)


def _along_whole(job: FftSpec, t: ShardedTensor, dims: list[int], may_overwrite: bool) -> ShardedTensor:
    shape = job.shape_after(t.shape, dims)
    layout = resized(t.layout, t.shape, shape)
    step = LocalFft(job.along(dims).kind, [job.lengths[dim] for dim in dims], dims, job.norm, job.type)
    block = step.apply(t.local, layout.local_shape(shape, t.group.rank), may_overwrite)
    return ShardedTensor(block, shape, layout, t.group)
