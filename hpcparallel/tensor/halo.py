"""Tensors whose shards have ghost cells."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..comm import check_collective
from ..comm.exchange.prepared import PreparedMove, add_between_peers
from ..comm.messaging.mailbox import Sending
from ..comm.runtime.metadata import lease_tag
from ..comm.runtime.progress import Task
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import accumulation_dtype
from ..errors import ArgumentError, LayoutError, UnsupportedError
from ..layout import Blocks, Layout, Shape
from ..layout.planner.halo import HaloMove, Mode, Widths, sides_of
from ..layout.propagation import cut_dims
from .boundaries import Boundary, Halo, boundary_modes, constant_edges, fill_values, halo_widths
from .primitives.operands import NumpyErrors
from .registry import operation
from .sharded import ShardedTensor, resolved


class HaloTensor(ShardedTensor):
    """A ShardedTensor whose `.local` is the interior of `.padded`. Made by `with_halo`.

    Attributes
    ----------
    halo : tuple of (int, int)
        How many ghost cells each dimension has, before and after the interior.
    boundary : tuple
        The rule at the edges of each dimension: a name, or `(before, after)` if the two differ.
    """

    halo: Widths
    boundary: tuple[Mode, ...]
    _remedies = ShardedTensor._remedies | dict.fromkeys(
        ("halo", "boundary", "cval"), "Use t = t.with_halo(halo, boundary=boundary, cval=cval)."
    )

    def __init__(self, like: ShardedTensor, halo: Widths, boundary: tuple[Mode, ...], cval: Any) -> None:
        vars(self).update(halo=halo, boundary=boundary)
        self._cval = fill_values(cval, halo, boundary, like.dtype)
        self._moves = _halo_moves(like.layout, like.shape, halo, boundary)
        padded_shape = self._moves[-1].target.local_shape(like.group.rank)
        self._padded = blocks.empty_shard(padded_shape, like.dtype, like.device)
        super().__init__(
            blocks.view(self._padded, interior(halo, like.local.shape)), like.shape, like.layout, like.group
        )
        self._update: Task | None = None
        self._filling = PreparedMove(like.group.context, "a neighbour in update_halo")
        self._summing = PreparedMove(like.group.context, "a neighbour in accumulate_halo")

    @property
    def padded(self) -> Block:
        """This rank's shard with its ghost cells, not a copy."""
        self._touch()
        return self._padded

    @padded.setter
    def padded(self, values: Any) -> None:
        if values is not self._padded:  # `h.padded += 1` has already done its work
            blocks.overwrite(self.padded, values)

    def update_halo(self, *, wait: bool = True) -> Sending:
        """Fill the ghost cells again, corners included.

        Collective, but a rank talks only to its neighbours.

        Parameters
        ----------
        wait : bool
            If false, the call copies what the neighbours need and returns, so you may compute on the
            interior or change it. Read the ghost cells only after `.wait()` on the result.

        Returns
        -------
        Sending
            A handle with `.wait()` and `.test()`.

        Examples
        --------
        >>> h = hp.zeros(4, hp.Layout(world.mesh("x"), "x")).with_halo(1, boundary="wrap")
        >>> h.local += 1
        >>> h.update_halo(wait=False).wait()
        >>> h.padded
        array([1., 1., 1., 1.])
        """
        filling = self._ready(self._filling)
        filling.snapshot = not wait
        if wait:
            filling.run()
        else:
            self._update = filling.start()
        return Sending(self._update)

    def accumulate_halo(self) -> None:
        """Add each ghost cell to the cell that it stands for, and then zero it.

        Collective, but a rank talks only to its neighbours. This is the adjoint of `update_halo`. Values
        beyond a constant edge are dropped.
        """
        if accumulation_dtype(self.dtype).kind not in "biufcm":
            raise UnsupportedError(
                f"Ghost cells of dtype {self.dtype} can't be added up. Use a numeric dtype."
            )
        self._touch()
        self._ready(self._summing).run()

    def _ready(self, move: PreparedMove) -> PreparedMove:
        move.context.require_usable()
        if self._update and self._update.is_current:
            self._update.wait()
        self._update = None
        return move

    def _prepare(self, is_kept: bool) -> None:
        """Prepare the moves. Each one fills more of the padded block, and the adjoints run in reverse."""
        filling, summing, padded = self._filling, self._summing, self._padded
        filling.may_snapshot = is_kept
        region = self.layout.place(self.shape).region_of(self.group.rank)
        for index, value in constant_edges(region, self.shape, self.halo, self.boundary, self._cval):
            filling.add_local(functools.partial(blocks.fill, blocks.view(padded, index), value), padded)
        stages, filled = [], self._block
        for move in self._moves:
            rest = tuple(
                (0, 0) if any(done) else width for done, width in zip(move.widths, self.halo, strict=True)
            )
            part = interior(rest, move.target.local_shape(self.group.rank))
            grown = padded if move is self._moves[-1] else blocks.view(padded, part)
            add_between_peers(filling, move, filled, grown)
            stages.append((move.adjoint, grown, filled))
            filled = grown
        if not is_kept:
            return
        # Filling and summing never run at the same time, so they share a buffer.
        summing.staging = filling.staging
        for stage in reversed(stages):
            add_between_peers(summing, *stage)
        zero = np.zeros((), self.dtype)
        for index in self._ghosts():
            summing.add_local(functools.partial(blocks.fill, blocks.view(padded, index), zero), padded)

    def _connect(self) -> None:
        """Lease a tag, and fill the ghost cells. Collective, once the ranks have agreed."""
        self._filling.lease = self._summing.lease = lease_tag(self.group.context)
        self._filling.run()

    def _ghost_cells(self) -> list[Block]:
        """Wait for any update, and return a view of the ghost cells on each side."""
        self._ready(self._filling)
        return [blocks.view(self._padded, index) for index in self._ghosts()]

    def _ghosts(self) -> Iterator[tuple[slice, ...]]:
        for dim, (before, after) in enumerate(self.halo if self._padded.size else ()):
            sides = [slice(before)] * bool(before) + [slice(-after, None)] * bool(after)
            yield from ((*[slice(None)] * dim, side) for side in sides)


@operation(method="with_halo")
def with_halo(t: ShardedTensor, halo: Halo, *, boundary: Boundary = "reflect", cval: Any = 0) -> HaloTensor:
    """Return a copy whose shards have ghost cells, already filled.

    Parameters
    ----------
    halo : int or sequence
        How many ghost cells each side gets: an int, or for each dimension an int or `(before, after)`.
    boundary : str or sequence
        The rule at the tensor's edges, named as in `scipy.ndimage`: one name, or for each dimension a name
        or `(before, after)`.
    cval : scalar or sequence
        The value beyond a "constant" edge: one, or for each dimension one or `(before, after)`.

    Returns
    -------
    HaloTensor

    Examples
    --------
    >>> h = hp.zeros((4, 3), hp.Layout(world.mesh("x"), "x")).with_halo((1, 0))
    >>> h.local.shape, h.padded.shape
    ((2, 3), (4, 3))
    """
    return add_ghost_cells(t, halo, boundary, cval)


def add_ghost_cells(
    tensor: ShardedTensor, halo: Halo, boundary: Boundary, cval: Any, is_kept: bool = True
) -> HaloTensor:
    """Return a padded copy. Collective. Unless it `is_kept`, it is filled once and needs fewer buffers."""
    tensor, context = resolved(tensor), tensor.group.context
    with check_collective(context, "with_halo") as agreement, NumpyErrors("with_halo"):
        widths, modes = halo_widths(halo, tensor.ndim), boundary_modes(boundary, tensor.ndim)
        if is_kept and any("none" in sides_of(mode) for mode in modes):
            raise ArgumentError(
                'with_halo pads every side, so boundary "none" is only for map.\n'
                'Use "constant", or a halo of 0 on that side.'
            )
        require_contiguous_where_padded(tensor.layout, widths)
        result = HaloTensor(tensor, widths, modes, cval)
        blocks.assign(result.local, tensor.local)
        agreement.update(
            shape=tensor.shape, dtype=tensor.dtype, layout=tensor.layout, halo=widths, boundary=modes
        )
        agreement.update(cval=str(np.array(result._cval).tolist()))
        result._prepare(is_kept)
        agreement.then(result._connect)
    return result


@functools.lru_cache(maxsize=64)
def _halo_moves(
    layout: Layout, shape: Shape, widths: Widths, modes: tuple[Mode, ...]
) -> tuple[HaloMove, ...]:
    """Return the moves that fill the ghost cells.

    Dimensions that are not cut are padded first, which needs no other rank. A face then goes to a neighbour
    in one piece, with those ghost cells. For slabs, that piece is contiguous in memory.
    """
    cut, placement = cut_dims(layout, shape), layout.place(shape)
    own, shared = (
        tuple(width if (dim in cut) == is_cut else (0, 0) for dim, width in enumerate(widths))
        for is_cut in (False, True)
    )
    if not (any(map(any, own)) and any(map(any, shared))):
        return (HaloMove(placement, widths, modes),)
    first = HaloMove(placement, own, modes)
    return first, HaloMove(first.target, shared, modes)


def interior(widths: Widths, local_shape: Shape) -> tuple[slice, ...]:
    return tuple(
        slice(before, before + extent) for (before, _), extent in zip(widths, local_shape, strict=False)
    )


def require_contiguous_where_padded(layout: Layout, widths: Widths) -> None:
    if (suitable := contiguous_where_padded(layout, widths)) != layout:
        raise LayoutError(
            f"Ghost cells need each padded dimension in contiguous blocks, unlike {layout!r}.\n"
            f"Redistribute to {suitable!r}, or use map, which does that itself."
        )


def contiguous_where_padded(layout: Layout, widths: Widths) -> Layout:
    """Return the layout with plain blocks in place of any other cut of a padded dimension."""
    cuts = [
        Blocks(cut.axes) if cut and any(width) and not isinstance(cut, Blocks) else cut
        for cut, width in zip(layout.cuts, widths, strict=False)
    ]
    return layout if tuple(cuts) == layout.cuts else Layout(layout.mesh, *cuts, partial=layout.partial)
