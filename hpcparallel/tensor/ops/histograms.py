"""Histograms and counts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import xxhash

from ...comm import check_collective, propagate_errors
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import Array
from ...errors import ArgumentError, UnsupportedError
from ...layout.shapes import whole_number
from ..primitives.operands import (
    NumpyErrors,
    align_operand,
    as_array_operand,
    as_tensor,
    common_group_and_device,
    first_tensor,
    signatures_of,
    whole_value,
)
from ..primitives.rows import as_rows, own_rows
from ..registry import operation
from ..sharded import ShardedTensor, in_layout, resolved

_COUNTED_AT_ONCE = 1 << 18  # bincount makes an index of 8 bytes from each value


@operation(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """Return the counts and the bin edges, as NumPy arrays on every rank."""
    if isinstance(bins, str):
        raise UnsupportedError(
            f"bins={bins!r} needs all the values at once.\nGive a number of bins, or their edges."
        )
    lead, bins, range = first_tensor([a, bins, weights]), whole_value(bins), whole_value(range)
    t, own, own_weights = _samples("histogram", as_tensor(a, lead), weights)
    if t.dtype == bool:
        t, own = t.astype(np.uint8), own.astype(np.uint8)
    if range is None and not np.ndim(bins) and t.size:
        range = t.min(), t.max()
    with check_collective(t.group.context, "histogram") as agreement, NumpyErrors("histogram"):
        no_weights = None if own_weights is None else np.empty(0, own_weights.dtype)
        zeros, edges = np.histogram(np.empty(0, t.dtype), bins, range, weights=no_weights)
        if t.device == "cpu":  # NumPy is faster with a number of bins than with their edges.
            counts, _ = np.histogram(own, bins, range, weights=own_weights)
        else:
            counts = blocks.namespace(t.device).count_in_bins([own], [edges], own_weights)
        # Signatures are cached, so compare a hash of the edges, which may be many.
        agreement.update(
            bins=zeros.size, edges=xxhash.xxh3_64_hexdigest(edges.astype(float).data), density=bool(density)
        )
    counts = t.group.allreduce(blocks.on_host(counts).astype(zeros.dtype, copy=False))
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@operation(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    """Return the bin edges that `np.histogram` uses, as a NumPy array on every rank."""
    return histogram(a, bins, range, weights=weights)[1]


@operation(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Any]:
    """Return the counts of points and the bin edges, as NumPy arrays on every rank."""
    lead, bins = first_tensor([sample, bins, weights]), whole_value(bins)
    points = as_tensor(sample if hasattr(sample, "shape") else np.stack(sample, 1), lead)
    rows = as_rows(points if points.ndim == 2 else points.reshape(-1, 1))
    limits: list[Any] = list(whole_value(range) if range is not None else [None] * rows.shape[1])
    if len(rows) and any(each is None for each in limits):
        found = zip(limits, whole_value(rows.min(0)), whole_value(rows.max(0)), strict=True)
        limits = [(low, high) if given is None else given for given, low, high in found]
    if weights is not None:
        if np.shape(weights) != rows.shape[:1]:
            raise ArgumentError(
                f"There are {len(rows)} points, but the weights have shape {np.shape(weights)}."
            )
        weights = in_layout(as_tensor(weights, rows), rows.layout).local
    with propagate_errors(lead.group.context, "histogramdd") as agreement:
        if (xp := blocks.namespace(rows.device)) is np:
            counts, edges = np.histogramdd(own_rows(rows), bins, limits, weights=weights)
        else:
            _, edges = np.histogramdd(np.empty((0, rows.shape[1]), rows.dtype), bins, limits)
            counts = blocks.on_host(xp.count_in_bins(own_rows(rows).T, edges, weights)).astype(float)
        agreement.update(
            edges=xxhash.xxh3_64_hexdigest(np.concatenate(edges, dtype=float).data), density=bool(density)
        )
    counts = lead.group.allreduce(counts)
    return counts / math.prod(np.ix_(*map(np.diff, edges))) / counts.sum() if density else counts, edges


@operation(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, ...]:
    """Return the counts of pairs and the bin edges, as NumPy arrays on every rank."""
    lead, bins = first_tensor([x, y, bins, weights]), whole_value(bins)
    bins = [bins, bins] if hasattr(bins, "__len__") and len(bins) > 2 else bins
    counts, edges = histogramdd(np.stack([as_tensor(x, lead), y], 1), bins, range, density, weights)
    return counts, *edges


@operation(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """Count each integer, in a NumPy array on every rank."""
    t, own, own_weights = _samples("bincount", as_tensor(x, first_tensor([x, weights])), weights)
    if t.ndim != 1:
        raise ArgumentError(f"bincount takes a vector, not shape {t.shape}.\nUse t.reshape(-1).")
    if t.dtype.kind not in "biu":
        raise UnsupportedError(f"bincount takes integers, not {t.dtype}.\nUse np.histogram.")
    needed = int(t.max()) + 1 if t.size else 0
    with propagate_errors(t.group.context, "bincount"), NumpyErrors("bincount"):
        length = max(needed, whole_number(minlength, "minlength"))
        counts = np.zeros(length, np.intp if weights is None else np.float64)
        step = max(length, _COUNTED_AT_ONCE, 0 if t.device == "cpu" else own.size)
        for part in (slice(at, at + step) for at in range(0, own.size, step)):
            shares = None if own_weights is None else own_weights[part]
            counts += blocks.on_host(blocks.namespace(t.device).bincount(own[part], shares, length))
    total: Array = t.group.allreduce(counts)
    return total


def _samples(call: str, values: Any, weights: Any) -> tuple[ShardedTensor, Block, Block | None]:
    """Return the tensor, and the values and weights that this rank counts. Only one replica counts."""
    with check_collective(values.group.context, call) as agreement:
        operands = [values] if weights is None else [values, as_array_operand(weights)]
        group, device = common_group_and_device(call, operands)
        blocks.namespace(device)
        if operands[-1].shape != values.shape:
            raise ArgumentError(
                f"The weights have shape {operands[-1].shape}, but the values {values.shape}."
            )
        agreement.update(operands=signatures_of(operands))
    t = resolved(values)
    parts = [t.local, *(align_operand(each, t.layout, t.shape, group, device) for each in operands[1:])]
    if t.is_member and t.layout.place(t.shape).copy_of(group.rank):
        parts = [blocks.empty((0,), part.dtype, device) for part in parts]
    return t, parts[0], None if weights is None else parts[1]
