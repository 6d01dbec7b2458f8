"""Multiplies two matrices in panels.

The largest of the two operands and the result stays where it is. The other two move in panels, along the
dimension that the largest lacks. If the result stays, it adds up the products of the panels. If an operand
stays, each product is a pending sum over the mesh axes that cut the inner dimension.
"""

import functools
import importlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...device import blocks
from ...device.blocks import Block
from ...dtypes import DType
from ...layout import Layout, Mesh, Shape
from ...layout.cuts import Cut
from ...layout.propagation import also_cut_by, axes_of, cut_dims, even_blocks
from ..sharded import ShardedTensor, in_layout
from .operands import Operand
from .replicated import is_replicated, own_part
from .slices import allocate, read_slices, write_slices

PANEL_BYTES = 8 << 20
_NARROWEST_PANEL = 128  # With narrower panels, memory bandwidth limits BLAS.
_FEWEST_PANELS = 4

# The three dimensions of the work: result[ROW, COLUMN] adds up a[ROW, INNER] * b[INNER, COLUMN].
_ROW, _INNER, _COLUMN = range(3)
_A, _B, _RESULT = (_ROW, _INNER), (_INNER, _COLUMN), (_ROW, _COLUMN)


class _PanelPlan(NamedTuple):
    """How the product is shared among ranks. The `walked` dimension is not cut, but split into panels."""

    extents: Shape
    mesh: Mesh
    cuts: tuple[Cut | None, ...]
    walked: int
    result: Layout

    def layout(self, dims: tuple[int, int]) -> Layout:
        pending = axes_of(self.cuts[_INNER]) if dims == _RESULT else ()
        return Layout(self.mesh, *(self.cuts[dim] for dim in dims), partial=pending)

    def picks(self, dims: tuple[int, int], panel: range) -> tuple[range, ...]:
        return tuple(panel if dim == self.walked else range(self.extents[dim]) for dim in dims)


def multiply_in_panels(a: Operand, b: Operand, lead: ShardedTensor, dtype: DType) -> ShardedTensor:
    """Return `a @ b` in `dtype`, with the group and device of `lead`. Collective."""
    work = _plan_panels((*a.shape, b.shape[1]), getattr(a, "layout", None), getattr(b, "layout", None))
    result = allocate(lead, (a.shape[0], b.shape[1]), work.result, dtype)
    if not math.prod(work.extents):
        blocks.fill(result.local, 0)
        return result
    left, right = _PanelSource(a, _A, work, result), _PanelSource(b, _B, work, result)
    is_summed = work.layout(_RESULT) != work.result
    for panel in _panels(work, dtype, needed=left.travels or right.travels or is_summed):
        factors = left.part(panel), right.part(panel)
        if work.walked == _INNER:
            _product_into(result.local, *factors, add=panel.start > 0)
        else:
            _place_product(work, panel, factors, result)
        del factors  # Free this panel before the next one arrives.
    blocks.synchronize(result.device)
    return result


@functools.lru_cache(maxsize=256)
def _plan_panels(extents: Shape, a: Layout | None, b: Layout | None) -> _PanelPlan:
    """Plan a product.

    An array has no layout. The result's rows are cut like `a`, and its columns like `b`.
    """
    shapes = {dims: tuple(extents[dim] for dim in dims) for dims in (_RESULT, _A, _B)}
    grids = {
        dims: layout
        if layout.boxes is None
        else even_blocks(layout.mesh, shapes[dims], cut_dims(layout, shapes[dims]))
        for dims, layout in ((_A, a), (_B, b))
        if layout is not None
    }
    sizes = {dims: math.prod(shape) for dims, shape in shapes.items()}
    sharded = {dims: layout for dims, layout in grids.items() if cut_dims(layout, shapes[dims])}
    mesh = grids[max(sharded or grids, key=sizes.__getitem__)].mesh
    sharded = {dims: layout for dims, layout in sharded.items() if layout.mesh == mesh}
    result = _result_layout(mesh, shapes[_RESULT], sharded.get(_A), sharded.get(_B))
    layouts = {_RESULT: result} | sharded
    staying = max(layouts, key=sizes.__getitem__)
    cuts = tuple(layouts[staying].cut(staying.index(dim)) if dim in staying else None for dim in range(3))
    return _PanelPlan(extents, mesh, cuts, next(dim for dim in range(3) if dim not in staying), result)


def _result_layout(mesh: Mesh, shape: Shape, a: Layout | None, b: Layout | None) -> Layout:
    rows = a.cut(0) if a and shape[0] > 1 else None
    columns = b.cut(1) if b and shape[1] > 1 else None
    cuts = [rows, None if set(axes_of(rows)) & set(axes_of(columns)) else columns]
    # The other axes that cut an operand also cut the result, or the result might not fit in memory.
    used = axes_of(*(a.cuts if a else ()), *(b.cuts if b else ()))
    spare = [axis for axis in mesh.names if axis in used and axis not in axes_of(*cuts)]
    if hosts := [dim for dim in (0, 1) if shape[dim] > 1]:
        parts = mesh.size_along(spare)
        host = max(hosts, key=lambda dim: (min(shape[dim], parts), cuts[dim] is None))
        cuts[host] = also_cut_by(cuts[host], spare)
    return Layout(mesh, *cuts)


def _panels(work: _PanelPlan, dtype: DType, needed: bool) -> Iterator[range]:
    extent = width = work.extents[work.walked]
    if needed:
        per_index = sum(
            Layout(work.mesh, work.cuts[dim]).place((work.extents[dim],)).largest()
            for dim in range(3)
            if dim != work.walked
        )
        width = max(_NARROWEST_PANEL, PANEL_BYTES // (per_index * dtype.itemsize))
        width = -(-extent // max(_FEWEST_PANELS, -(-extent // width)))
    return (range(start, min(start + width, extent)) for start in range(0, extent, width))


class _PanelSource:
    """An operand, which gives this rank its part of each panel."""

    def __init__(
        self, value: Operand, dims: tuple[int, int], work: _PanelPlan, result: ShardedTensor
    ) -> None:
        self._value, self._dims, self._work, self._dtype = value, dims, work, result.dtype
        self._layout = work.layout(dims)
        self._held: Block | None = None
        if is_replicated(value, work.mesh):
            self._held = own_part(value, self._layout, value.shape, (0, 1), result.group.rank, result.device)
        elif work.walked not in dims or value.layout == self._layout:
            self._held = in_layout(value, self._layout).local
        if self._held is not None and work.walked not in dims:
            self._held = self._held.astype(self._dtype, copy=False)
        self.travels = self._held is None or self._held.dtype != self._dtype

    def part(self, panel: range) -> Block:
        """Return this rank's part of a panel. Collective."""
        if self._held is None:
            block = self._fetched(panel)
        else:
            along = slice(panel.start, panel.stop)
            block = self._held[
                tuple(along if dim == self._work.walked else slice(None) for dim in self._dims)
            ]
        return block.astype(self._dtype, copy=False)

    def _fetched(self, panel: range) -> Block:
        picks, layout, mesh = self._work.picks(self._dims, panel), self._layout, self._work.mesh
        sharing = [axis for axis in mesh.names if axis not in axes_of(*layout.cuts)]
        if mesh.size_along(sharing) <= 2:
            return read_slices(self._value, picks, layout).local
        # Few ranks own a panel. They scatter it, and then an Allgather gives it to all that need it.
        cuts = [layout.cut(0), layout.cut(1)]
        host = max((dim for dim in (0, 1) if cuts[dim] is None), key=lambda dim: len(picks[dim]))
        cuts[host] = also_cut_by(None, sharing)
        return read_slices(self._value, picks, Layout(mesh, *cuts)).redistribute(layout).local


def _place_product(
    work: _PanelPlan, panel: range, factors: tuple[Block, Block], result: ShardedTensor
) -> None:
    picks = work.picks(_RESULT, panel)
    product = allocate(result, tuple(map(len, picks)), work.layout(_RESULT), result.dtype)
    _product_into(product.local, *factors, add=False)
    if product.layout.partial:
        cuts = [None if dim == work.walked else result.layout.cut(at) for at, dim in enumerate(_RESULT)]
        if spare := [axis for axis in axes_of(*result.layout.cuts) if axis not in axes_of(*cuts)]:
            cuts[_RESULT.index(work.walked)] = also_cut_by(None, spare)
        product = product.redistribute(Layout(work.mesh, *cuts))
    write_slices(result, picks, product)


def _product_into(target: Block, left: Block, right: Block, add: bool) -> None:
    if not target.size:
        return
    if not add:
        blocks.namespace(blocks.device_of(target)).matmul(left, right, out=target)
    elif isinstance(target, np.ndarray) and target.dtype.char in "fdFD":
        # NumPy can't add a product in place. To BLAS, a row-major matrix is the transpose.
        gemm = importlib.import_module("scipy.linalg.blas").get_blas_funcs("gemm", dtype=target.dtype)
        gemm(1, right.T, left.T, beta=1, c=target.T, overwrite_c=True)
    else:
        target += left @ right
