"""The functions that make a ShardedTensor."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..comm import (
    Group,
    allgather_json,
    as_group,
    broadcast_json,
    check_collective,
    guard_collective,
    propagate_errors,
    run_move,
)
from ..comm.messaging.wire import as_plain_block
from ..comm.runtime.agreement import agree_on_detail, fingerprint
from ..device import blocks
from ..device.blocks import Block
from ..errors import LayoutError, MismatchError
from ..layout import Layout, Shape, plan
from ..layout.from_shards import fit_to_shards, shape_contribution, shard_matches
from ..layout.mesh import line_of
from ..layout.shapes import ShapeLike, as_shape
from .lazy import dtype_of_slices, is_lazy, read_region, read_whole
from .primitives.callbacks import compute_shards
from .primitives.operands import NumpyErrors
from .primitives.replicated import shard_of
from .sharded import ShardedTensor

_IS_LAZY = fingerprint("distribute", {})


def distribute(
    array: Any, layout: Layout, root: int | None = None, *, group: Group | None = None
) -> ShardedTensor:
    """Cut an array into shards.

    Collective.

    Parameters
    ----------
    array : array_like
        The whole tensor. Without `root`, every rank passes the same array, and no data moves. Of an array
        that slices lazily, as those of h5py, Zarr and netCDF4 do, each rank then reads only its shard.
    layout : Layout
        How to cut the tensor.
    root : int, optional
        The only rank whose array is read. The other ranks may pass None.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> rows = hp.Layout(world.mesh("x"), "x")
    >>> t = hp.distribute(np.ones((4, 3)) if world.rank == 0 else None, rows, root=0)
    >>> t.local.shape
    (2, 3)
    """
    group = as_group(group)
    context = group.context
    with check_collective(context, "distribute") as agreement:
        agreement.update(
            layout=context.check_layout(layout),
            root=root if root is None else context.check_rank(root, "root"),
        )
        if root == context.rank and is_lazy(array):
            array = read_whole(array)
        if slices_lazily := root is None and is_lazy(array):
            block, shape, dtype, device = array, tuple(map(int, array.shape)), dtype_of_slices(array), "cpu"
        else:
            block = as_plain_block(array if root in (None, context.rank) else ())
            shape, dtype, device = block.shape, block.dtype, blocks.device_of(block)
        if root in (None, context.rank):
            layout.place(shape)
        if root is None:
            agreement.update(shape=shape, dtype=dtype)
    # Some ranks may hold in memory what the others slice lazily.
    if root is None and (not agree_on_detail(context, _IS_LAZY, int(slices_lazily)) or slices_lazily):
        return _read_shards(block, empty(shape, layout, dtype, group=group))
    if root is not None:
        extents, described, kind = broadcast_json(
            context, [shape, dtypes.to_json(dtype), device.partition(":")[0]], root
        )
        shape, dtype, device = (
            tuple(extents),
            dtypes.from_json(described),
            device if context.rank == root else kind,
        )
    result = empty(shape, layout, dtype, group=group, device=device)
    source = block if root in (None, context.rank) else result.local
    run_move(
        context,
        plan(shape, Layout(line_of(range(context.size) if root is None else (root,))), layout),
        source,
        result.local,
    )
    return result


def _read_shards(array: Any, result: ShardedTensor) -> ShardedTensor:
    """Have each rank slice its shard from an array. Collective."""
    group = result.group
    with propagate_errors(group.context, "distribute"):
        if not holds_the_value(result):
            result.local = 0
        elif (region := result.layout.place(result.shape).region_of(group.rank)) is not None:
            read_region(array, region, result.local)
    return result


def from_local(
    block: Any, layout: Layout, *, shape: ShapeLike | None = None, group: Group | None = None
) -> ShardedTensor:
    """Make a tensor from each rank's block, without copying.

    Collective. If the layout has a pending sum, each block is that rank's addend. Replicas are not compared.

    Parameters
    ----------
    block : array or None
        This rank's shard. A rank outside the mesh passes None or an empty block.
    layout : Layout
        How the tensor is cut.
    shape : int or tuple of int, optional
        The shape of the whole tensor. Without it, the sizes of the blocks set the cuts.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> rows = hp.Layout(world.mesh("x"), "x")
    >>> hp.from_local(np.full(world.rank + 1, world.rank), rows).gather()
    array([0, 1, 1])
    """
    group = as_group(group)
    context = group.context
    with check_collective(context, "from_local") as agreement:
        is_member = context.check_layout(layout).mesh.position(context.rank) is not None
        if block is None and is_member:
            raise LayoutError(
                f"rank {context.rank} is in the mesh of {layout!r}, so it must pass a block, not None."
            )
        block = as_plain_block(() if block is None else block)
        agreement.update(layout=layout, shape=None if shape is None else as_shape(shape))
    own = [dtypes.to_json(block.dtype), blocks.device_of(block).partition(":")[0], block.ndim]
    described, kind, ndim = broadcast_json(context, own, layout.mesh.ranks[0])
    if (shape := agreement["shape"]) is None:
        layout, shape = _fitted(layout, block.shape, ndim, group)
    with check_collective(context, "from_local"):
        dtype, expected = dtypes.from_json(described), layout.local_shape(shape, context.rank)
        if not is_member:
            block = blocks.empty(expected, dtype, blocks.resolve(kind))
        _check_block(block, expected, dtype, layout, shape, context.rank)
    return ShardedTensor(block, shape, layout, group)


def _fitted(layout: Layout, own: Shape, ndim: int, group: Group) -> tuple[Layout, Shape]:
    """Return the layout and the shape that the ranks' blocks imply. Collective.

    Every rank learns all the blocks' shapes only for boxes, or if the blocks are not the layout's own.
    """
    context = group.context
    if layout.boxes is None:
        with guard_collective(context, "from_local"):
            shape = tuple(group.allreduce(shape_contribution(layout, own, ndim, group.rank)).tolist())
            is_even = group.allreduce(shard_matches(layout, shape, own, group.rank), op="min")
        if is_even:
            return layout, shape
    return fit_to_shards(layout, [tuple(each) for each in allgather_json(context, own)])


def _check_block(
    block: Block, expected: Shape, dtype: dtypes.DType, layout: Layout, shape: Shape, rank: int
) -> None:
    if block.shape != expected:
        raise LayoutError(
            f"rank {rank} passed a block of shape {block.shape}, but {layout!r} gives it {expected} of "
            f"shape {shape}.\nSize each block with layout.local_shape(shape, rank)."
        )
    if block.dtype != dtype:
        raise MismatchError(
            f"rank {rank} passed a block of dtype {block.dtype}, but rank {layout.mesh.ranks[0]} passed "
            f"{dtype}.\nGive all blocks one dtype."
        )


def empty(
    shape: ShapeLike,
    layout: Layout,
    dtype: DTypeLike = float,
    *,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return a tensor whose values are not set.

    Collective.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the whole tensor.
    layout : Layout
        How to cut the tensor.
    dtype : dtype
        The type of the elements.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor
    """
    return _new("empty", shape, layout, dtype, group, device, lambda tensor: None)


def zeros(
    shape: ShapeLike,
    layout: Layout,
    dtype: DTypeLike = float,
    *,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return a tensor of zeros.

    Collective.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the whole tensor.
    layout : Layout
        How to cut the tensor.
    dtype : dtype
        The type of the elements.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> hp.zeros(3, hp.Layout(world.mesh("x"), "x")).gather()
    array([0., 0., 0.])
    """
    return _new(
        "zeros", shape, layout, dtype, group, device, lambda t: blocks.fill(t.local, np.zeros((), t.dtype))
    )


def ones(
    shape: ShapeLike,
    layout: Layout,
    dtype: DTypeLike = float,
    *,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return a tensor of ones.

    Collective.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the whole tensor.
    layout : Layout
        How to cut the tensor.
    dtype : dtype
        The type of the elements.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor
    """
    return full(shape, 1, layout, float if dtype is None else dtype, group=group, device=device)


def full(
    shape: ShapeLike,
    fill_value: Any,
    layout: Layout,
    dtype: DTypeLike | None = None,
    *,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return a tensor that is filled with a value.

    Collective. `fill_value` and `layout` may be given in either order.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of the whole tensor.
    fill_value : scalar or array_like
        An array must broadcast to `shape`.
    layout : Layout
        How to cut the tensor.
    dtype : dtype, optional
        The default is the dtype of `fill_value`.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor
    """
    if isinstance(fill_value, Layout):
        fill_value, layout = layout, fill_value

    def fill(tensor: ShardedTensor) -> None:
        with NumpyErrors("full"):
            is_plain = type(fill_value) is np.ndarray and not fill_value.dtype.hasobject
            values = fill_value if is_plain else np.full(np.shape(fill_value), fill_value, tensor.dtype)
            if values.ndim:
                np.broadcast_to(values, tensor.shape)  # This raises unless the shapes fit.
                values = shard_of(values, tensor)
            if tensor.local.size:
                blocks.fill(tensor.local, values if holds_the_value(tensor) else 0)

    if dtype is None:
        with check_collective(as_group(group).context, "full"), NumpyErrors("full"):
            dtype = np.asarray(fill_value).dtype
    if type(fill_value) is not np.ndarray:
        return _new("full", shape, layout, dtype, group, device, fill)
    # Each rank converts only its own part, so the conversion can fail on one rank alone.
    return _new("full", shape, layout, dtype, group, device, fill, propagate_errors)


def fromfunction(
    fn: Callable[..., Any],
    shape: ShapeLike,
    layout: Layout,
    dtype: DTypeLike | None = None,
    *,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return the tensor whose element (i, j, ...) is `fn(i, j, ...)`.

    Collective.

    Parameters
    ----------
    fn : callable
        It gets this rank's global indices as integer arrays, which broadcast as those of `np.ix_` do.
    shape : int or tuple of int
        The shape of the whole tensor.
    layout : Layout
        How to cut the tensor.
    dtype : dtype, optional
        If given, the result of `fn` is converted to it.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> rows = hp.Layout(world.mesh("x"), "x")
    >>> hp.fromfunction(lambda i, j: 10 * i + j, (2, 2), rows).gather()
    array([[ 0,  1],
           [10, 11]])
    """
    frame = empty(shape, layout, np.uint8, group=group)  # It is never written, so it takes no memory.

    def compute() -> Block:
        values = np.asarray(fn(*np.ix_(*map(frame.coords, range(frame.ndim)))), dtype)
        block = np.array(np.broadcast_to(values, frame.local.shape), order="C")
        return block if holds_the_value(frame) else np.zeros_like(block)

    result = compute_shards("fromfunction", frame, compute, dtypes.as_dtype(dtype))
    return result if device == "cpu" else result.to(device)


def holds_the_value(tensor: ShardedTensor) -> bool:
    """Return whether this rank stores the value. In a pending sum, only the first addend does."""
    mesh = tensor.layout.mesh
    coords = dict(zip(mesh.names, mesh.coords(tensor.group.rank) or (), strict=False))
    return not any(coords.get(axis) for axis in tensor.layout.partial)


def _new(
    call: str,
    shape: ShapeLike,
    layout: Layout,
    dtype: DTypeLike,
    group: Group | None,
    device: str,
    prepare: Callable[[ShardedTensor], None],
    together: Callable[..., Any] = check_collective,
) -> ShardedTensor:
    group = as_group(group)
    with together(group.context, call) as agreement:
        shape, dtype = as_shape(shape), dtypes.movable(dtype)
        block = blocks.empty(
            group.context.check_layout(layout).local_shape(shape, group.rank), dtype, blocks.resolve(device)
        )
        prepare(tensor := ShardedTensor(block, shape, layout, group))
        agreement.update(shape=shape, dtype=dtype, layout=layout)
    return tensor
