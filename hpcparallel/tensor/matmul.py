"""Matrix products, in panels.

Of the two operands and the result, the largest stays where it is, and the other two go by in panels along
the one dimension that it lacks. If the result stays, it adds up the panels' products. If an operand stays,
each product is a pending sum over the axes that cut the inner dimension.
"""

import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..comm import check_collective
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import DType
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Mesh, Shape
from ..layout.cuts import Cut
from .indexing import allocate, put, take, with_dims
from .operands import (
    INSTEAD,
    NumpyErrors,
    Operand,
    as_array_operand,
    described,
    home_of,
    is_everywhere,
    own_part,
    widened,
)
from .result_layouts import also_cut_by, axes_of, cut_dims, even_blocks
from .sharded import ShardedTensor, check_out, in_layout, resolved

PANEL_BYTES = 8 << 20
_NARROWEST_PANEL = 128  # below this, BLAS waits for memory
_FEWEST_PANELS = 4

# The three dimensions of the work: result[ROW, COLUMN] adds up a[ROW, INNER] * b[INNER, COLUMN].
_ROW, _INNER, _COLUMN = range(3)
_A, _B, _RESULT = (_ROW, _INNER), (_INNER, _COLUMN), (_ROW, _COLUMN)


class _Work(NamedTuple):
    """How the work is shared out. The `walked` dimension is whole, and is gone through in panels."""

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


def matmul(x1: Any, x2: Any, out: Any = None) -> Any:
    a, b = as_array_operand(x1), as_array_operand(x2)
    lead = next((each for each in (a, b) if isinstance(each, ShardedTensor)), None)
    if lead is None:
        raise UnsupportedError(
            "A product of two arrays can't be written into a ShardedTensor.\nUse t[...] = a @ b."
        )
    with check_collective(lead.group.context, "matmul") as agreement, NumpyErrors("matmul"):
        blocks.namespace(home_of("matmul", [a, b])[1])
        _check_shapes(a.shape, b.shape)
        dtype = np.matmul(np.empty(0, a.dtype), np.empty(0, b.dtype)).dtype
        if out is not None:
            _check_target(out, lead, a.shape[:-1] + b.shape[1:], dtype)
        agreement.update(operands=described([a, b, out]))
    kept = (0,) * (a.ndim - 1) + (1,) * (b.ndim - 1)
    product = _multiply(_as_matrix(a, (None, 0)), _as_matrix(b, (0, None)), lead, widened(dtype))
    result = with_dims(product, kept).astype(dtype, copy=False)
    if out is not None:
        out[...] = result
        return out
    return result if kept else result.gather()[()]


def dot(a: Any, b: Any) -> Any:
    return (
        matmul(a, b) if np.ndim(a) and np.ndim(b) else np.multiply(as_array_operand(a), as_array_operand(b))
    )


def _check_shapes(a: Shape, b: Shape) -> None:
    if len(a) > 2 or len(b) > 2:
        raise UnsupportedError(
            f"@ multiplies matrices and vectors, not stacks: these have shapes {a} and {b}.\n{INSTEAD}"
        )
    if not a or not b or a[-1] != b[0]:
        raise ArgumentError(
            f"@ needs the last extent on its left to be the first on its right, unlike shapes {a} and {b}."
        )


def _check_target(out: Any, lead: ShardedTensor, shape: Shape, dtype: DType) -> None:
    like = ShardedTensor(lead.local, shape, lead.layout, lead.group)
    fits = isinstance(out, ShardedTensor) and np.can_cast(dtype, out.dtype, "same_kind")
    check_out(out, like, getattr(out, "layout", lead.layout), out.dtype if fits else dtype)


def _as_matrix(value: Operand, origins: tuple[int | None, ...]) -> Operand:
    if isinstance(value, ShardedTensor):
        return resolved(value) if value.ndim == 2 else with_dims(resolved(value), origins)
    return value if value.ndim == 2 else value[tuple(None if dim is None else slice(None) for dim in origins)]


def _multiply(a: Operand, b: Operand, lead: ShardedTensor, dtype: DType) -> ShardedTensor:
    work = _share_out((*a.shape, b.shape[1]), getattr(a, "layout", None), getattr(b, "layout", None))
    result = allocate(lead, (a.shape[0], b.shape[1]), work.result, dtype)
    if not math.prod(work.extents):
        blocks.fill(result.local, 0)
        return result
    left, right = _Factor(a, _A, work, result), _Factor(b, _B, work, result)
    is_summed = work.layout(_RESULT) != work.result
    for panel in _panels(work, dtype, needed=left.travels or right.travels or is_summed):
        factors = left.part(panel), right.part(panel)
        if work.walked == _INNER:
            _product_into(result.local, *factors, add=panel.start > 0)
        else:
            _place_product(work, panel, factors, result)
        del factors  # before the next panel arrives
    blocks.synchronize(result.device)
    return result


@functools.lru_cache(maxsize=256)
def _share_out(extents: Shape, a: Layout | None, b: Layout | None) -> _Work:
    """An array has no layout. The result's rows are cut as those of `a`, and its columns as those of `b`."""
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
    return _Work(extents, mesh, cuts, next(dim for dim in range(3) if dim not in staying), result)


def _result_layout(mesh: Mesh, shape: Shape, a: Layout | None, b: Layout | None) -> Layout:
    rows = a.cut(0) if a and shape[0] > 1 else None
    columns = b.cut(1) if b and shape[1] > 1 else None
    cuts = [rows, None if set(axes_of(rows)) & set(axes_of(columns)) else columns]
    # Whatever else cuts an operand goes on to cut the result, which might not fit otherwise.
    used = axes_of(*(a.cuts if a else ()), *(b.cuts if b else ()))
    spare = [axis for axis in mesh.names if axis in used and axis not in axes_of(*cuts)]
    if hosts := [dim for dim in (0, 1) if shape[dim] > 1]:
        parts = math.prod(mesh.axes[axis] for axis in spare)
        host = max(hosts, key=lambda dim: (min(shape[dim], parts), cuts[dim] is None))
        cuts[host] = also_cut_by(cuts[host], spare)
    return Layout(mesh, *cuts)


def _panels(work: _Work, dtype: DType, needed: bool) -> Iterator[range]:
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


class _Factor:
    """An operand, which hands this rank its part of each panel."""

    def __init__(self, value: Operand, dims: tuple[int, int], work: _Work, result: ShardedTensor) -> None:
        self._value, self._dims, self._work, self._dtype = value, dims, work, result.dtype
        self._layout = work.layout(dims)
        self._held: Block | None = None
        if is_everywhere(value, work.mesh):
            self._held = own_part(value, self._layout, value.shape, (0, 1), result.group.rank, result.device)
        elif work.walked not in dims or value.layout == self._layout:
            self._held = in_layout(value, self._layout).local
        if self._held is not None and work.walked not in dims:
            self._held = self._held.astype(self._dtype, copy=False)
        self.travels = self._held is None or self._held.dtype != self._dtype

    def part(self, panel: range) -> Block:
        """Collective."""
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
        if math.prod(mesh.axes[axis] for axis in sharing) <= 2:
            return take(self._value, picks, layout).local
        # A panel has few owners. They scatter it, and an Allgather does the rest.
        cuts = [layout.cut(0), layout.cut(1)]
        host = max((dim for dim in (0, 1) if cuts[dim] is None), key=lambda dim: len(picks[dim]))
        cuts[host] = also_cut_by(None, sharing)
        return take(self._value, picks, Layout(mesh, *cuts)).redistribute(layout).local


def _place_product(work: _Work, panel: range, factors: tuple[Block, Block], result: ShardedTensor) -> None:
    picks = work.picks(_RESULT, panel)
    product = allocate(result, tuple(map(len, picks)), work.layout(_RESULT), result.dtype)
    _product_into(product.local, *factors, add=False)
    if product.layout.partial:
        cuts = [None if dim == work.walked else result.layout.cut(at) for at, dim in enumerate(_RESULT)]
        if spare := [axis for axis in axes_of(*result.layout.cuts) if axis not in axes_of(*cuts)]:
            cuts[_RESULT.index(work.walked)] = also_cut_by(None, spare)
        product = product.redistribute(Layout(work.mesh, *cuts))
    put(result, picks, product)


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
