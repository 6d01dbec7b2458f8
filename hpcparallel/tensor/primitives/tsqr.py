"""The QR factorisation of a tall matrix, by a tree of Householder factorisations (TSQR).

Each rank factors its rows in blocks that fit the cache, and then the stacked R factors, until one is left.
Pairs of ranks do the same. To form Q, the tree multiplies a small matrix on the way back down.
Without Q, `cholesky_qr` does the first level faster where it can.

The first n rows join only in the last step. Householder's signs depend only on those rows and the inner
products of the others, so R and Q get the signs that LAPACK gives for the whole matrix.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...comm import check_collective, propagate_errors
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import Array, DType
from ...layout import Layout
from ..lost_writes import unwatched
from ..sharded import ShardedTensor, in_layout
from .cholesky_qr import r_by_cholesky
from .operands import signatures_of
from .rows import as_rows, own_rows, row_borders, row_layout
from .stacks import float_dtype, on_one_rank

_BLOCK_ELEMENTS = 1 << 16
_BLOCK_ELEMENTS_ON_GPU = 1 << 26  # cuSOLVER counts in 32 bits
_LEAST_ASPECT = 16  # Each level then has at most a sixteenth of the rows of the one below.
_FEWEST_IN_A_SLAB, _MOST_IN_A_SLAB = 8, 128  # blocks

_Product = Callable[[Block, Block], None]
"""Writes Q times its first argument into its second."""


def _factor_block(block: Block, dtype: DType, room: Array | None = None) -> tuple[Block, _Product]:
    """Factor a copy of `block`, which lies at the start of the vector `room` if that is given."""
    if (xp := blocks.namespace(blocks.device_of(block))) is not np:
        q, r = xp.linalg.qr(block.astype(dtype, copy=False))
        return r, lambda c, out: blocks.overwrite(out, q @ c)
    copy = (np.empty(block.size, dtype) if room is None else room[: block.size]).reshape(
        block.shape, order="F"
    )
    copy[...] = block
    geqrt = importlib.import_module("scipy.linalg.lapack").get_lapack_funcs("geqrt", dtype=dtype)
    k = min(block.shape)
    packed, t, _ = geqrt(k, copy, overwrite_a=True)
    r, v = np.triu(packed[:k]), packed[:, :k]

    def multiply(c: Array, out: Array) -> None:
        v[:k] = np.tril(v[:k], -1) + np.eye(k)
        w = -np.triu(t) @ (v[:k].conj().T @ c)  # Q is I - V T V^H
        np.matmul(v[k:], w, out=out[k:])
        out[:k] = c + v[:k] @ w

    return r, multiply


def _block_height(rows: Block) -> int:
    n, is_on_host = int(rows.shape[1]), isinstance(rows, np.ndarray)
    return max(_LEAST_ASPECT * n, (_BLOCK_ELEMENTS if is_on_host else _BLOCK_ELEMENTS_ON_GPU) // n)


def _condensed(rows: Block, dtype: DType) -> Block:
    """Return rows with the same R, but for its signs. On the host, many rows become the Rs of their slabs."""
    height = _block_height(rows)
    if not isinstance(rows, np.ndarray) or len(rows) < _FEWEST_IN_A_SLAB * height:
        return rows
    factors = []
    for slab in np.array_split(rows, -(-len(rows) // (_MOST_IN_A_SLAB * height))):
        sample = slab[:: len(slab) // height | 1]  # An odd step is less likely to meet a period of the data.
        r = r_by_cholesky(slab, _factor_block(sample, dtype)[0], height)
        factors.append(_factor(slab, dtype, keeps_q=False)[0] if r is None else r)
    return np.concatenate(factors)


def _factor(rows: Block, dtype: DType, keeps_q: bool) -> tuple[Block, _Product]:
    """Factor one rank's rows."""
    n, xp, height = rows.shape[1], blocks.namespace(blocks.device_of(rows)), _block_height(rows)
    if not len(rows):
        return xp.empty((0, n), dtype), lambda c, out: None
    if len(rows) <= height:
        return _factor_block(rows, dtype)
    starts, products = range(0, len(rows), height), []
    stacked = xp.empty(((len(starts) - 1) * n + min(n, len(rows) - starts[-1]), n), dtype)
    # One large allocation gets huge pages, and can be recycled.
    room = blocks.empty_shard(((rows.size if keeps_q else height * n) if xp is np else 0,), dtype, "cpu")
    for at, start in enumerate(starts):
        block, offset = rows[start : start + height], start * n * keeps_q
        stacked[at * n : (at + 1) * n], product = _factor_block(block, dtype, room[offset:])
        products += [product] * keeps_q
    (r, above), count = _factor(stacked, dtype, keeps_q), len(stacked)

    def multiply(c: Block, out: Block) -> None:
        above(c, parts := xp.empty((count, c.shape[1]), dtype))
        for at, product in enumerate(products):
            product(parts[at * n : (at + 1) * n], out[at * height : (at + 1) * height])

    return r, multiply


class _Level(NamedTuple):
    """A step up the tree: how many rows each rank had before and after they moved, and this rank's Q."""

    sent: Array
    received: Array
    multiply: _Product


class TallQR:
    """The factors of a matrix with at least as many rows as columns. All calls are collective.

    As in NumPy, the work is in double precision. `r` lies on one rank.
    """

    def __init__(self, call: str, a: ShardedTensor, keeps_q: bool) -> None:
        with check_collective(a.group.context, call) as agreement:
            blocks.namespace(a.device)
            self._dtype = dtype = np.result_type(float_dtype(a), np.float64)
            agreement.update(matrix=signatures_of([a]), keeps_q=keeps_q)
        rows, n = as_rows(a), a.shape[1]
        self._call, self._group, self._device, self._layout = call, a.group, a.device, rows.layout
        self._levels: list[_Level] = []
        self._shape, ranks = a.shape, np.array(rows.layout.mesh.ranks)
        borders = row_borders(rows.layout, len(a), a.group.size)
        self._in_head = max(0, n - int(borders[a.group.rank]))
        head = in_layout(rows[:n], on_one_rank(rows.layout.mesh)).local
        with propagate_errors(a.group.context, call):
            own = own_rows(rows)[self._in_head :]
            r, self._multiply = _factor(own if keeps_q else _condensed(own, dtype), dtype, keeps_q)
        sent, width = np.minimum(np.diff(np.maximum(borders, n))[ranks], n), 1
        while not self._levels or width < len(ranks):
            width, received = 2 * width, np.zeros_like(sent)
            received[::width] = np.add.reduceat(sent, range(0, len(ranks), width))
            r = self._moved(r, sent, received)
            with propagate_errors(a.group.context, call):
                if width >= len(ranks) and a.group.rank == ranks[0]:
                    r, multiply = _factor_block(np.concatenate([head, r]), dtype)
                else:
                    r, multiply = _factor(r, dtype, keeps_q)
            self._levels.append(_Level(sent, received, multiply))
            sent = np.minimum(received, n)
        self.r = self._on_root(r)

    def q_times(self, c: ShardedTensor | None, dtype: DType) -> ShardedTensor:
        """Return Q times a square matrix that lies where `r` does, or Q itself. It is cut into rows."""
        (m, n), group, mesh = self._shape, self._group, self._layout.mesh
        xp = blocks.namespace(self._device)
        at, head = mesh.position(group.rank), xp.empty((0, n), dtype)
        part = xp.eye(n * (at == 0), n) if c is None else c.local.reshape(-1, n)
        for level in reversed(self._levels):
            extra = n * (at == 0 and level is self._levels[-1])
            out = xp.empty((extra + (0 if at is None else int(level.received[at])), n), self._dtype)
            level.multiply(part, out)
            head = out[:n].astype(dtype) if extra else head
            part = self._moved(out[extra:], level.received, level.sent)
        with propagate_errors(group.context, self._call):
            own = blocks.empty_shard(self._layout.local_shape((m, n), group.rank), dtype, self._device)
            self._multiply(part, own[self._in_head :])
            q = ShardedTensor(own, (m, n), self._layout, group)
        q[:n] = self._on_root(head)
        return unwatched(q)  # type: ignore[no-any-return]

    def _tensor(self, block: Any, length: int, layout: Layout) -> ShardedTensor:
        shape = (length, self._shape[1])
        return ShardedTensor(
            block.reshape(layout.local_shape(shape, self._group.rank)), shape, layout, self._group
        )

    def _on_root(self, block: Any) -> ShardedTensor:
        return self._tensor(block, self._shape[1], on_one_rank(self._layout.mesh))

    def _moved(self, block: Block, before: Array, after: Array) -> Block:
        source, target = (row_layout(self._layout.mesh, sizes.tolist()) for sizes in (before, after))
        return own_rows(in_layout(self._tensor(block, int(before.sum()), source), target))
