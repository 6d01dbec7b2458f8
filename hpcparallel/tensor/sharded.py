"""ShardedTensor: its attributes, and the methods that move it."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from ..comm import Group, check_collective, guard_collective, prepare
from ..comm.exchange.prepared import UnboundMove
from ..comm.exchange.reductions import reduction
from ..comm.runtime.agreement import Fingerprint, agree, fingerprint
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import Array, DType
from ..errors import ArgumentError, UnsupportedError, also_a, unchangeable
from ..layout import Layout, Plan, Shape
from ..layout.mesh import line_of
from ..layout.planner.costs import check_max_buffer
from ..layout.planner.plans import cached_plan
from ..layout.planner.reshape import layout_after_reshape
from ..layout.runs import indices_of
from ..layout.shapes import ShapeLike, as_dimension, as_shape, reshaped
from .lost_writes import WriteWatch, is_user_code, note_read, note_write, stop_watching, watch_copy
from .methods import ArrayMethods

# This must hold for any function. `t.map(fn)` would be wrong for one that looks beyond a shard.
USE_APPLY_OR_GATHER = (
    "Use t.apply(fn, axes), with every dimension that the function works along, or t.gather() for the whole "
    "as a NumPy array. Neither changes or stores t: for that, assign to it or use hp.save."
)
MAKE_IT_A_TENSOR = (
    "To assign into a NumPy array, or to index one by a tensor, make that array a tensor: with "
    "hp.distribute(array, layout), or with np.asarray(array) after `import hpcparallel.numpy as np`."
)

_LARGEST_MOVE_KEPT = 256 << 10

# These attributes can't be assigned. The error tells the user what to do instead.
_REMEDIES = {
    name: remedy
    for names, remedy in {
        "layout index is_member strides": "To move the data, use t = t.redistribute(layout).",
        "shape ndim size nbytes": "Use t = t.reshape(shape), or t.redistribute(layout) for another layout.",
        "group": "Use t.redistribute(layout) to move it within its group, or a channel to reach another.",
        "dtype itemsize": "Use t = t.astype(dtype).",
        "device": "Use t = t.to(device).",
        "real imag T flat data": "Assign to the tensor itself, as in t[...] = values, or to t.local.",
    }.items()
    for name in names.split()
}


class _SmallMove(NamedTuple):
    """A small redistribution into `out=`. It is kept, since preparing it costs more than running it."""

    layout: Layout
    # With a strong reference, the first tensor of a loop would keep all later ones alive.
    out: weakref.ref[ShardedTensor]
    max_buffer: int | None
    fingerprint: Fingerprint
    run: Callable[[], None]
    recoveries: int

    def is_for(self, layout: Layout, out: ShardedTensor, max_buffer: int | None) -> bool:
        is_same = layout is self.layout and out is self.out() and max_buffer is self.max_buffer
        return is_same and out._block.flags.writeable


class ShardedTensor(ArrayMethods):
    """A tensor whose elements lie on the ranks of `group` as `layout` says.

    Make one with `distribute`, `from_local`, `zeros` or `load`. Its attributes need no other rank. Every
    rank of `group` calls its collective methods, even a rank outside the mesh.

    Attributes
    ----------
    shape : tuple of int
        The shape of the whole tensor.
    layout : Layout
        Which indices each rank holds.
    group : Group
        The ranks that take part in its collective calls.

    Examples
    --------
    >>> t = hp.distribute(np.arange(6).reshape(2, 3), hp.Layout(world.mesh("x"), "x"))
    >>> t.shape, t.local.shape
    ((2, 3), (1, 3))
    >>> (t - t.mean(axis=0)).gather()
    array([[-1.5, -1.5, -1.5],
           [ 1.5,  1.5,  1.5]])
    """

    shape: Shape
    layout: Layout
    group: Group
    _shard: Block
    """The same array as `_block`. Using it does not count as reading the values: see `lost_writes`."""
    _group: Group
    """The same as `group`, but asking for it doesn't compute a value that `fuse` has deferred."""
    _remedies = _REMEDIES
    _watch: WriteWatch | None = None
    _last_small_move: _SmallMove | None = None
    _before_use: Callable[[], None] | None = None
    """Called before the shard may be written, by whoever has removed the cached `_block` to hear of that."""

    def __init__(self, block: Block, shape: Shape, layout: Layout, group: Group) -> None:
        own = self.__dict__
        own["_block"] = own["_shard"] = block
        own["shape"], own["layout"] = shape, layout
        own["group"] = own["_group"] = group

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_changeable(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._check_changeable(name)
        object.__delattr__(self, name)

    def _check_changeable(self, name: str) -> None:
        if name in self._remedies:
            raise unchangeable(self, name, self._remedies[name])

    @functools.cached_property
    def _block(self) -> Block:
        """The shard. This runs only after the cached value was removed, as `note_write` does."""
        shard = self._shard
        note_read(self)
        self._touch()
        return shard

    def _touch(self) -> None:
        """Announce a possible write. Code that writes through an older reference calls this itself."""
        if self._before_use:
            self._before_use()

    @property
    def local(self) -> Block:
        """This rank's shard, not a copy. It has no elements outside the mesh."""
        if self._watch and is_user_code(sys._getframe(1)):
            stop_watching(self)
        return self._block

    @local.setter
    def local(self, values: Any) -> None:
        if values is not self._block:  # `t.local += 1` has already done its work
            blocks.overwrite(self._block, values)
            note_write(self)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        dtype: DType = self._shard.dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many elements the whole tensor has."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor in bytes, with replicas counted once."""
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """Where this rank's shard is, such as "cpu" or "cuda:0"."""
        return blocks.device_of(self._shard)

    @property
    def is_member(self) -> bool:
        """Whether this rank is in the layout's mesh."""
        return self.layout.mesh.position(self._group.rank) is not None

    @property
    def index(self) -> tuple[Any, ...]:
        """The index of this rank's shard: `whole[t.index]` equals `t.local`."""
        return self.layout.index(self.shape, self._group.rank)

    def coords(self, dim: int) -> Array:
        """Return the global indices that this rank holds along a dimension.

        Not collective.

        Parameters
        ----------
        dim : int
            The dimension.

        Returns
        -------
        numpy.ndarray
        """
        dim = as_dimension(dim, self.ndim)
        region = self.layout.place(self.shape).region_of(self._group.rank)
        return indices_of(region[dim] if region else ())

    def redistribute(
        self, layout: Layout, *, out: ShardedTensor | None = None, max_buffer: int | None = None
    ) -> ShardedTensor:
        """Return the same tensor in another layout.

        Collective. With a pending sum, a rank may also hold its part of the total.

        Parameters
        ----------
        layout : Layout
            The new layout.
        out : ShardedTensor, optional
            A tensor in that layout to write the result into.
        max_buffer : int, optional
            How many bytes a rank may hold beside the two shards. The default is 32 MiB.

        Returns
        -------
        ShardedTensor
            `out`, or else a new tensor.

        Examples
        --------
        >>> mesh = world.mesh("x")
        >>> t = hp.zeros((4, 6), hp.Layout(mesh, "x"))
        >>> t.local.shape, t.redistribute(hp.Layout(mesh, None, "x")).local.shape
        ((2, 6), (4, 3))
        """
        context, source = self.group.context, self._block
        last = self._last_small_move
        if (
            last
            and out is not None
            and last.recoveries == context.recoveries
            and last.is_for(layout, out, max_buffer)
        ):
            agree(context, last.fingerprint, last.run, context.checks)
            note_write(out)
            return out
        given_out, given_limit, kind = out, max_buffer, None
        if out is None and max_buffer is None and type(source) is np.ndarray and type(layout) is Layout:
            kind = self.shape, source.dtype, source.strides, self.layout, layout
            if known := context.prepared.get(kind):
                return self._move_again(layout, *known)
        with check_collective(context, "redistribute") as agreement:
            moved, max_buffer = check_redistribution(self, layout, max_buffer)
            if out is None:
                out = self._allocate(moved)
            else:
                check_out(out, self, layout, source.dtype)
                if blocks.may_overlap(source, out._block):
                    source = blocks.copy_to(source, self.device)
            agreement.update(
                shape=self.shape, dtype=source.dtype, src=self.layout, dst=layout, max_buffer=max_buffer
            )
            prepared = prepare(context, moved, source, out._block, max_buffer)
            agreement.then(prepared.run)
        if type(source) is np.ndarray and source.nbytes + out._block.nbytes <= _LARGEST_MOVE_KEPT:
            call = fingerprint("redistribute", agreement)
            if kind and len(prepared.stages) == 1:
                context.prepared.add(kind, (call, move := UnboundMove(prepared)), move.weight)
            elif out is given_out and source is self._block:
                self._last_small_move = _SmallMove(
                    layout, weakref.ref(out), given_limit, call, prepared.run, context.recoveries
                )
        note_write(out)
        return out

    def _move_again(self, layout: Layout, call: Fingerprint, move: UnboundMove) -> ShardedTensor:
        """Run a small redistribution into a new tensor, of a kind that this rank has prepared before."""
        context, source = self.group.context, self._block
        with guard_collective(context, "redistribute"):
            block = np.empty(layout.place(self.shape).local_shape(context.rank), source.dtype)
            out, run = ShardedTensor(block, self.shape, layout, self.group), move.bind(source, block)
        agree(context, call, run, context.checks)
        return out

    def reshape(
        self,
        shape: ShapeLike,
        *more: int,
        order: str = "C",
        layout: Layout | None = None,
        max_buffer: int | None = None,
    ) -> ShardedTensor:
        """Return a copy with the same elements, in row-major order, under another shape.

        Collective. A shard that is not contiguous in memory is copied first.

        Parameters
        ----------
        shape, *more : int or tuple of int
            The new shape, as a tuple or as separate extents. One extent may be -1.
        order : str
            "F" reads and writes the elements in column-major order instead.
        layout : Layout, optional
            The layout of the result. By default, each cut stays with its data where it can.
        max_buffer : int, optional
            How many bytes a rank may hold beside the two shards. The default is 32 MiB.

        Returns
        -------
        ShardedTensor

        Examples
        --------
        >>> t = hp.distribute(np.arange(6).reshape(2, 3), hp.Layout(world.mesh("x"), "x"))
        >>> t.reshape(3, -1).shape
        (3, 2)
        """
        context = self.group.context
        shape = shape.tolist() if isinstance(shape, ShardedTensor) else shape
        if order == "F":
            backwards = as_shape((shape, *more) if more else shape, -1)[::-1]  # type: ignore[arg-type]
            result = self.T.reshape(backwards, max_buffer=max_buffer).T
            return result if layout is None else watch_copy(in_layout(result, layout), self, "a reshape of")
        with check_collective(context, "reshape") as agreement:
            if order not in ("C", "A", None):
                raise ArgumentError(f'The order of a reshape is "C" or "F", not {order!r}.')
            new_shape = reshaped(self.shape, (shape, *more) if more else shape)  # type: ignore[arg-type]
            if layout is None:
                layout = layout_after_reshape(self.layout, self.shape, new_shape)
            moved = cached_plan(self.shape, self.layout, context.check_layout(layout), new_shape)
            max_buffer = check_max_buffer(max_buffer, self.dtype.itemsize)
            source = (
                self._block if blocks.is_contiguous(self._block) else blocks.copy_to(self._block, self.device)
            )
            out = self._allocate(moved)
            agreement.update(plan=moved, dtype=self.dtype, max_buffer=max_buffer)
            agreement.then(prepare(context, moved, source, out._block, max_buffer).run)
        return watch_copy(out, self, "a reshape of")

    def gather(self, root: int | None = None) -> Any:
        """Return the whole tensor as a NumPy array.

        Collective.

        Parameters
        ----------
        root : int, optional
            The only rank that gets the array. By default every rank gets it.

        Returns
        -------
        numpy.ndarray or None
            None on the ranks other than `root`.

        Examples
        --------
        >>> t = hp.distribute(np.arange(4), hp.Layout(world.mesh("x"), "x"))
        >>> t.gather()
        array([0, 1, 2, 3])
        """
        context = self.group.context
        with check_collective(context, "gather") as agreement:
            holders = range(context.size) if root is None else (context.check_rank(root, "root"),)
            moved = cached_plan(self.shape, self.layout, Layout(line_of(holders)), self.shape)
            source = blocks.on_host(self._block)
            whole = np.empty(moved.dst.local_shape(self.shape, context.rank), self.dtype)
            agreement.update(shape=self.shape, dtype=self.dtype, layout=self.layout, root=root)
            agreement.then(prepare(context, moved, source, whole, what="the data of gather").run)
        return whole if context.rank in holders else None

    def to(self, device: str) -> ShardedTensor:
        """Return a copy on a device.

        Collective.

        Parameters
        ----------
        device : str
            It may differ between ranks. "cuda" or "ascend" without a number picks the device by the
            rank's position on its node.

        Returns
        -------
        ShardedTensor
        """
        with check_collective(self.group.context, "to"):
            block = blocks.copy_to(self._block, blocks.resolve(device))
        return ShardedTensor(block, self.shape, self.layout, self.group)

    def _allocate(self, moved: Plan) -> ShardedTensor:
        local_shape = moved.dst.place(moved.new_shape).local_shape(self.group.rank)
        return ShardedTensor(
            blocks.empty_shard(local_shape, self.dtype, self.device), moved.new_shape, moved.dst, self.group
        )

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError("A 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise UnsupportedError(
            "A ShardedTensor can't be iterated over, which would gather it piece by piece.\n"
            "Index it as t[i], or iterate over np.unstack(t), or over t.gather() for the whole."
        )

    if not TYPE_CHECKING:  # A type checker would conclude that a tensor has every attribute.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(np.ndarray, name) and not hasattr(type(self), name):
                raise also_a(UnsupportedError, AttributeError, not_supported(f"numpy.ndarray.{name}"))
            return object.__getattribute__(self, name)


def not_supported(name: str) -> str:
    """Return the message for a NumPy function or attribute that has no operation."""
    return f"{name} is not supported on a ShardedTensor.\n{USE_APPLY_OR_GATHER}"


def in_layout(tensor: ShardedTensor, layout: Layout) -> ShardedTensor:
    """Return the tensor if it has this layout, or else a redistributed copy. Collective only then."""
    return tensor if tensor.layout == layout else tensor.redistribute(layout)


def resolved(tensor: ShardedTensor) -> ShardedTensor:
    """Return the tensor with its pending sum taken. Collective only if there is one."""
    return in_layout(tensor, tensor.layout.resolved())


def check_redistribution(tensor: ShardedTensor, layout: Layout, max_buffer: int | None) -> tuple[Plan, int]:
    """Check the arguments of a redistribution. Return its plan and the limit on its buffers."""
    dtype = tensor._block.dtype
    moved = cached_plan(tensor.shape, tensor.layout, tensor.group.context.check_layout(layout), tensor.shape)
    if tensor.layout.partial or layout.partial:
        reduction("sum", dtype)
    return moved, check_max_buffer(max_buffer, dtype.itemsize)


def check_out(out: Any, like: ShardedTensor, layout: Layout, dtype: DType) -> None:
    """Raise unless `out` can take a result with the shape, group and device of `like`."""
    if not isinstance(out, ShardedTensor):
        raise UnsupportedError(f"out= takes a ShardedTensor, not a {type(out).__name__}.")
    block = out._block
    found = (out.shape, block.dtype, out.layout, out.group, blocks.device_of(block))
    needed = (like.shape, dtype, layout, like.group, blocks.device_of(like._block))
    if found != needed:
        names = ("shape", "dtype", "layout", "group", "device")
        name, has, needs = next(row for row in zip(names, found, needed, strict=True) if row[1] != row[2])
        raise ArgumentError(
            f"out= has {name} {has}, but the result has {needs}.\n"
            "Make it with hp.empty(shape, layout, dtype)."
        )
    if not blocks.is_writable(block):
        raise ArgumentError("The shard of out= is read-only.")
