"""Tensors whose shards have ghost cells."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..comm import check_collective
from ..comm.exchange.prepared import PreparedMove, add_between_peers
from ..comm.messaging.mailbox import Sending
from ..comm.runtime.metadata import lease_tag
from ..comm.runtime.progress import Task
from ..device import blocks
from ..device.blocks import Block
from ..errors import ArgumentError, LayoutError, UnsupportedError
from ..layout import Blocks, Layout, Shape
from ..layout.planner.halo import BOUNDARIES, HaloMove, Widths
from ..layout.shapes import is_list, whole_number
from .constants import held_as
from .operands import NumpyErrors, widened
from .result_layouts import cut_dims
from .sharded import ShardedTensor, resolved

Halo: TypeAlias = int | Sequence[int | Sequence[int]]
Boundary: TypeAlias = str | Sequence[str]


class HaloTensor(ShardedTensor):
    """A ShardedTensor whose `.local` is the interior of `.padded`. Made by `with_halo`."""

    halo: Widths
    boundary: tuple[str, ...]
    _remedies = ShardedTensor._remedies | dict.fromkeys(
        ("halo", "boundary", "cval"), "Use t = t.with_halo(halo, boundary=boundary, cval=cval)."
    )

    def __init__(self, like: ShardedTensor, halo: Widths, boundary: tuple[str, ...], cval: Any) -> None:
        vars(self).update(halo=halo, boundary=boundary)
        is_used = any(mode == "constant" and any(width) for mode, width in zip(boundary, halo, strict=True))
        self._cval = held_as(cval if is_used else 0, like.dtype) if "constant" in boundary else None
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
        return self._padded

    @padded.setter
    def padded(self, values: Any) -> None:
        if values is not self._padded:  # `h.padded += 1` has already done its work
            self._padded[...] = values

    def update_halo(self, *, wait: bool = True) -> Sending:
        """Fill the ghost cells again, corners included. Collective, but a rank talks only to its neighbours.

        With `wait=False` it copies what the neighbours need and returns, so you may compute on the interior
        or change it. Read the ghost cells only after `.wait()` on the result.
        """
        filling = self._ready(self._filling)
        filling.snapshot = not wait
        if wait:
            filling.run()
        else:
            self._update = filling.start()
        return Sending(self._update)

    def accumulate_halo(self) -> None:
        """Add each ghost cell to the cell that it stands for, then zero it: the adjoint of `update_halo`.

        Collective, but a rank talks only to its neighbours. Values beyond a constant edge are dropped.
        """
        if widened(self.dtype).kind not in "biufcm":
            raise UnsupportedError(
                f"Ghost cells of dtype {self.dtype} can't be added up. Use a numeric dtype."
            )
        self._ready(self._summing).run()

    def _ready(self, move: PreparedMove) -> PreparedMove:
        move.context.require_usable()
        if self._update:
            self._update.wait()
            self._update = None
        return move

    def _prepare(self, is_kept: bool) -> None:
        """Each move grows the part of the padded block that is filled. The adjoints shrink it again."""
        filling, summing, padded = self._filling, self._summing, self._padded
        filling.may_snapshot = is_kept
        for index in self._beyond_constant_edges():
            filling.add_local(functools.partial(blocks.fill, blocks.view(padded, index), self._cval), padded)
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
        summing.staging = filling.staging  # they never run together
        for stage in reversed(stages):
            add_between_peers(summing, *stage, adds=True)
        zero = np.zeros((), self.dtype)
        for index in self._ghosts():
            summing.add_local(functools.partial(blocks.fill, blocks.view(padded, index), zero), padded)

    def _connect(self) -> None:
        """Collective, once agreed."""
        self._filling.lease = self._summing.lease = lease_tag(self.group.context)
        self._filling.run()

    def _ghost_cells(self) -> list[Block]:
        """Views of each side's, once any update has arrived."""
        self._ready(self._filling)
        return [blocks.view(self._padded, index) for index in self._ghosts()]

    def _ghosts(self) -> Iterator[tuple[slice, ...]]:
        for dim, (before, after) in enumerate(self.halo if self._padded.size else ()):
            sides = [slice(before)] * bool(before) + [slice(-after, None)] * bool(after)
            yield from ((*[slice(None)] * dim, side) for side in sides)

    def _beyond_constant_edges(self) -> Iterator[tuple[slice, ...]]:
        region = self.layout.place(self.shape).region_of(self.group.rank)
        if not region or not all(region):
            return
        for dim, (runs, (before, after), mode) in enumerate(
            zip(region, self.halo, self.boundary, strict=True)
        ):
            whole = (slice(None),) * dim
            if mode == "constant" and (outside := before - runs[0].start) > 0:
                yield (*whole, slice(outside))
            if mode == "constant" and (outside := runs[-1].stop + after - self.shape[dim]) > 0:
                yield (*whole, slice(-outside, None))


def with_halo(
    tensor: ShardedTensor, halo: Halo, boundary: Boundary, cval: Any, is_kept: bool = True
) -> HaloTensor:
    """Collective. A tensor that isn't kept has its ghost cells filled just once, and needs fewer buffers."""
    tensor, context = resolved(tensor), tensor.group.context
    with check_collective(context, "with_halo") as agreement, NumpyErrors("with_halo"):
        widths, modes = halo_widths(halo, tensor.ndim), boundary_modes(boundary, tensor.ndim)
        if (suitable := contiguous_where_padded(tensor.layout, widths)) != tensor.layout:
            raise LayoutError(
                f"Ghost cells need each padded dimension in contiguous blocks, unlike {tensor.layout!r}.\n"
                f"Redistribute to {suitable!r}, or use map, which does that itself."
            )
        result = HaloTensor(tensor, widths, modes, cval)
        blocks.assign(result.local, tensor.local)
        agreement.update(
            shape=tensor.shape, dtype=tensor.dtype, layout=tensor.layout, halo=widths, boundary=modes
        )
        agreement.update(cval=str(result._cval))
        result._prepare(is_kept)
        agreement.then(result._connect)
    return result


@functools.lru_cache(maxsize=64)
def _halo_moves(layout: Layout, shape: Shape, widths: Widths, modes: tuple[str, ...]) -> tuple[HaloMove, ...]:
    """Whole dimensions are padded first, which needs no other rank.

    A face then goes to a neighbour with those ghost cells, as one piece: for slabs, a run of memory.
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


def contiguous_where_padded(layout: Layout, widths: Widths) -> Layout:
    cuts = [
        Blocks(cut.axes) if cut and any(width) and not isinstance(cut, Blocks) else cut
        for cut, width in zip(layout.cuts, widths, strict=False)
    ]
    return layout if tuple(cuts) == layout.cuts else Layout(layout.mesh, *cuts, partial=layout.partial)


def halo_widths(halo: Any, ndim: int) -> Widths:
    widths = []
    for width in _one_each(halo, ndim, "halo"):
        pair = tuple(width) if is_list(width) else (width, width)
        if len(pair) != 2:
            raise ArgumentError(f"A dimension's halo is an int or (before, after), not {width!r}.")
        widths.append((whole_number(pair[0], "A halo"), whole_number(pair[1], "A halo")))
    return tuple(widths)


def boundary_modes(boundary: Any, ndim: int) -> tuple[str, ...]:
    names = _one_each(boundary, ndim, "boundary")
    if unknown := [name for name in names if not isinstance(name, str) or name not in BOUNDARIES]:
        raise ArgumentError(f"A boundary is one of {list(BOUNDARIES)}, not {unknown[0]!r}.")
    return tuple(BOUNDARIES[name] for name in names)


def _one_each(given: Any, ndim: int, name: str) -> list[Any]:
    entries = list(given) if is_list(given) else [given] * ndim
    if len(entries) != ndim:
        raise ArgumentError(
            f"{name}={given!r} has {len(entries)} entries, but the tensor has {ndim} dimensions.\n"
            "Give one value for all dimensions, or one for each."
        )
    return entries
