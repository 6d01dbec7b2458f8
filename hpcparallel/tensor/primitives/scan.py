"""Running totals along a dimension: each rank scans its shard, and takes in the total of those before it."""

from typing import Any

import numpy as np

from ...comm import check_collective, propagate_errors
from ...device import blocks
from ...device.backends.cuda_calls import lacking
from ...device.blocks import Block
from ...layout import Blocks, Layout
from ...layout.placement import Grid
from ...layout.propagation import cut_dims, even_blocks
from ...layout.runs import Runs
from ..sharded import ShardedTensor, in_layout
from .lanes import apply_whole, has_room
from .operands import namespace_for, signatures_of
from .slices import allocate, index_along

_ASSOCIATIVE = {
    getattr(np, name)
    for names in (
        "add multiply maximum minimum fmax fmin gcd lcm logaddexp logaddexp2",
        "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
    )
    for name in names.split()
}


def scan(ufunc: np.ufunc, t: ShardedTensor, dim: int, dtype: Any = None) -> ShardedTensor:
    """Return `ufunc.accumulate(t, dim, dtype)` in the layout of `t`. Collective."""
    call, home = f"{ufunc.__name__}.accumulate", t.layout.resolved()
    with check_collective(t.group.context, call) as agreement:
        if namespace_for(call, t.device, t) is not np and ufunc not in _ASSOCIATIVE:
            raise lacking(call)
        result_dtype = ufunc.accumulate(np.empty(0, t.dtype), dtype=dtype).dtype
        agreement.update(tensor=signatures_of([t]), axis=dim, dtype=result_dtype)
    is_cut = dim in cut_dims(home, t.shape) and t.size
    if is_cut and ufunc not in _ASSOCIATIVE and has_room(t, (dim,)):
        return in_layout(apply_whole(call, lambda b: ufunc.accumulate(b, dim, dtype), (dim,), t), home)
    t = in_layout(t, _in_blocks(home, t, dim) if is_cut else home)
    result = allocate(t, t.shape, t.layout, result_dtype)
    if not is_cut or ufunc in _ASSOCIATIVE:
        with propagate_errors(t.group.context, call):
            if t.local.size:
                _accumulate(ufunc, t.local, dim, dtype, result.local)
    if is_cut and not (ufunc in _ASSOCIATIVE and _carry(call, ufunc, result, dim)):
        _scan_in_turn(call, ufunc, t, dim, result)
    blocks.synchronize(t.device)
    return in_layout(result, home)


def _accumulate(ufunc: np.ufunc, block: Block, dim: int, dtype: Any, out: Block = None) -> Block:
    xp = blocks.namespace(blocks.device_of(block))
    return (np.ufunc.accumulate if xp is np else xp.accumulate)(ufunc, block, dim, dtype, out)


def _in_blocks(layout: Layout, t: ShardedTensor, dim: int) -> Layout:
    cut = layout.cut(dim)
    if cut is None:
        return even_blocks(layout.mesh, t.shape, [dim])
    return layout if isinstance(cut, Blocks) else _with_cut(layout, dim, Blocks(cut.axes))


def _with_cut(layout: Layout, dim: int, cut: Blocks) -> Layout:
    return Layout(layout.mesh, *layout.cuts[:dim], cut, *layout.cuts[dim + 1 :])


def _pieces(t: ShardedTensor, dim: int) -> list[Runs]:
    placement = t.layout.place(t.shape)
    assert isinstance(placement, Grid)
    return [placement.pieces[dim].runs(piece) for piece in range(placement.pieces[dim].count)]


def _own_start(t: ShardedTensor, dim: int) -> int | None:
    region = t.layout.place(t.shape).region_of(t.group.rank)
    return region[dim][0].start if region and all(region) else None


def _carry(call: str, ufunc: np.ufunc, scanned: ShardedTensor, dim: int) -> bool:
    """Combine each scanned shard with the totals before it. Return False if that would be wrong."""
    sizes, cut = [len(runs) for runs in _pieces(scanned, dim)], scanned.layout.cut(dim)
    assert cut
    shape = (*scanned.shape[:dim], sum(sizes), *scanned.shape[dim + 1 :])
    layout = _with_cut(scanned.layout, dim, Blocks(cut.axes, sizes=sizes))
    totals: Any = ShardedTensor(
        scanned.local[index_along(dim, slice(-1, None))], shape, layout, scanned.group
    )
    if _has_left_the_range(ufunc, totals):
        return False
    dtype = None if totals.dtype.kind in "mM" else totals.dtype

    def totals_before(block: Block) -> Block:
        return np.roll(_accumulate(ufunc, block, dim, dtype), 1, dim)

    carries = in_layout(apply_whole(call, totals_before, (dim,), totals), layout)
    if _own_start(scanned, dim):
        ufunc(carries.local, scanned.local, out=scanned.local)
    return True


def _has_left_the_range(ufunc: np.ufunc, totals: Any) -> bool:
    """Return whether a shard's own total may have overflowed or vanished, where the running one need not."""
    if totals.dtype.kind not in "fc" or ufunc not in (np.add, np.multiply):
        return False
    if ufunc is np.add:
        return bool(np.isinf(totals).any())
    return not np.all(np.isfinite(totals) & (abs(totals) >= np.finfo(totals.dtype).tiny))


def _scan_in_turn(call: str, ufunc: np.ufunc, t: ShardedTensor, dim: int, result: ShardedTensor) -> None:
    """Scan one piece after another, each from the last values of the one before."""
    dtype = None if result.dtype.kind in "mM" else result.dtype
    for start in (runs[0].start for runs in _pieces(t, dim) if runs):
        last = result[(*index_along(dim, start - 1), ...)].local if start else None
        with propagate_errors(t.group.context, call):
            if start == _own_start(t, dim):
                result.local[...] = t.local
                if last is not None:
                    first = result.local[(*index_along(dim, 0), ...)]
                    ufunc(last, first, out=first)
                _accumulate(ufunc, result.local, dim, dtype, result.local)
