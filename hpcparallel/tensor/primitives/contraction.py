"""Sums of products over labelled dimensions, as in einsum.

A "frame" cuts each label in one way, in all operands and in the result. A rank then contracts its shards, and
a cut label that the result lacks leaves a pending sum. If every frame would give a rank too much, the
operands become matrices, which are multiplied in panels.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...comm import check_collective
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import DType, accumulation_dtype
from ...errors import ArgumentError
from ...layout import Layout, Mesh, Shape
from ...layout.cuts import Cut
from ...layout.planner.reshape import layout_after_reshape
from ...layout.propagation import axes_of, cut_dims, even_blocks
from ..lost_writes import unwatched
from ..sharded import ShardedTensor, in_layout, resolved
from . import operands
from .matmul import multiply_in_panels
from .operands import align_operand, as_tensor, signatures_of
from .replicated import is_replicated
from .slices import allocate, with_extents

Labels: TypeAlias = tuple[Hashable, ...]
Extents: TypeAlias = dict[Hashable, int]

_MOST_IMBALANCE = 1.5
_MINOR_SHARE = 0.25  # A rank may hold any part that is this small beside a shard of the largest tensor.


class _Factor(NamedTuple):
    tensor: Any
    labels: Labels


class _Frame(NamedTuple):
    mesh: Mesh
    cuts: dict[Hashable, Cut | None]

    def layout(self, labels: Labels, is_result: bool = False) -> Layout:
        summed = [cut for label, cut in self.cuts.items() if is_result and label not in labels]
        return Layout(self.mesh, *map(self.cuts.get, labels), partial=axes_of(*summed))


def contract(
    call: str,
    tensors: Sequence[ShardedTensor],
    labels: Sequence[Sequence[Any]],
    output: Sequence[Any],
    dtype: DType,
) -> Any:
    """Sum the product over the labels that `output` lacks. Collective. Extents of 1 broadcast."""
    terms, kept = [_Factor(t, tuple(own)) for t, own in zip(tensors, labels, strict=True)], tuple(output)
    with check_collective(tensors[0].group.context, call) as agreement:
        blocks.namespace(tensors[0].device)
        extents = _extents(call, terms)
        agreement.update(operands=signatures_of(tensors), labels=(*map(tuple, labels), kept), dtype=dtype)
    working = accumulation_dtype(dtype)
    terms = [_without_repeats(term, extents) for term in terms]
    terms = [_summed(term, _needed(terms, [at], kept), working) for at, term in enumerate(terms)]
    if len(terms) == 1:
        t, own = terms[0]
        return np.transpose(t, [own.index(label) for label in kept]).astype(dtype, copy=False)
    while (result := _on_shards(terms, kept, extents, working)) is None and len(terms) > 2:
        pair = min(
            itertools.combinations(range(len(terms)), 2),
            key=lambda pair: _size(_needed(terms, pair, kept), extents),
        )
        a, b, needed = terms[pair[0]], terms[pair[1]], _needed(terms, pair, kept)
        product = contract(call, [a.tensor, b.tensor], [a.labels, b.labels], needed, working)
        terms = [term for at, term in enumerate(terms) if at not in pair] + [_Factor(product, needed)]
    if result is None:
        result = _as_matrices(terms[0], terms[1], kept, extents, working)
    return unwatched(result).astype(dtype, copy=False)


def reshaped_evenly(t: ShardedTensor, shape: Shape) -> ShardedTensor:
    """Return `t` under `shape`. Its cuts stay with their data, unless a few ranks would then get most."""
    if shape == t.shape:
        return t
    layout = layout_after_reshape(t.layout, t.shape, shape)
    if layout.place(shape).largest() > _MOST_IMBALANCE * t.layout.place(t.shape).largest():
        layout = even_blocks(layout.mesh, shape, range(len(shape)))
    return unwatched(t.reshape(shape, layout=layout))  # type: ignore[no-any-return]


def each_matrix(stack: ShardedTensor) -> Iterator[ShardedTensor]:
    """Yield the matrices of a stack in order, each cut over all its ranks. Collective."""
    stack = in_layout(stack, even_blocks(stack.layout.mesh, stack.shape, [stack.ndim - 2, stack.ndim - 1]))
    return (stack[index] for index in np.ndindex(stack.shape[:-2]))


def _extents(call: str, terms: list[_Factor]) -> Extents:
    extents: Extents = {}
    for t, labels in terms:
        for label, n in zip(labels, t.shape, strict=True):
            known = extents.get(label, 1)
            if n != t.shape[labels.index(label)] or (n != known and 1 not in (n, known)):
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                raise ArgumentError(f"In {call}, shapes {shapes} differ in extents that must match.")
            extents[label] = known if n == 1 else n
    return extents


def _size(labels: Sequence[Hashable], extents: Extents) -> int:
    return math.prod(extents[label] for label in labels)


def _needed(terms: list[_Factor], chosen: Sequence[int], kept: Labels) -> Labels:
    """Return the labels of the chosen terms that the result or another term has too."""
    elsewhere = set(kept).union(*(term.labels for at, term in enumerate(terms) if at not in chosen))
    return tuple(dict.fromkeys(label for at in chosen for label in terms[at].labels if label in elsewhere))


def _without_repeats(term: _Factor, extents: Extents) -> _Factor:
    """Drop the dimensions that broadcast, and take the diagonal where a label is repeated."""
    labels = [label for label, n in zip(term.labels, term.tensor.shape, strict=True) if n == extents[label]]
    t = with_extents(resolved(term.tensor), tuple(extents[label] for label in labels))
    while repeated := [dim for dim, label in enumerate(labels) if labels.index(label) != dim]:
        dims = labels.index(labels[repeated[0]]), repeated[0]
        t = t.diagonal(0, *dims)
        labels = [label for dim, label in enumerate(labels) if dim not in dims] + [labels[dims[0]]]
    return _Factor(t, tuple(labels))


def _summed(term: _Factor, needed: Labels, dtype: DType) -> _Factor:
    t, dims = term.tensor, tuple(dim for dim, label in enumerate(term.labels) if label not in needed)
    return _Factor(as_tensor(t.sum(dims, dtype), t), needed) if dims else term


def _frames(terms: list[_Factor], kept: Labels) -> Iterator[_Frame]:
    """Yield the operands' own frames, which move the least, and then those that cut one label."""
    ranked = sorted(terms, key=lambda term: (not _is_cut(term.tensor), -term.tensor.size))
    for t, labels in ranked:
        if t.layout.boxes is None:
            yield _Frame(t.layout.mesh, {label: t.layout.cut(dim) for dim, label in enumerate(labels)})
    line = even_blocks(ranked[0].tensor.layout.mesh, (1,), [0])
    for label in dict.fromkeys([*kept, *(label for term in terms for label in term.labels)]):
        yield _Frame(line.mesh, {label: line.cut(0)})
    yield _Frame(line.mesh, {})


def _is_cut(t: ShardedTensor) -> bool:
    return bool(cut_dims(t.layout, t.shape))


def _on_shards(terms: list[_Factor], kept: Labels, extents: Extents, dtype: DType) -> ShardedTensor | None:
    """Contract in the first frame that gives no rank too much, or return None if there is none."""
    tensors, shape = [term.tensor for term in terms], tuple(extents[label] for label in kept)
    size, largest = math.prod(shape), max(t.size for t in tensors)
    # A result that outgrows the operands is shared among all ranks, even if they are replicated.
    shares = max(
        t.layout.mesh.size if size > largest else t.layout.place(t.shape).cell_count for t in tensors
    )
    minor = max(operands.SMALL_BYTES / dtype.itemsize, _MINOR_SHARE * max(size, largest) / shares, 1)

    def fits(layout: Layout, shape: Shape) -> bool:
        return layout.place(shape).largest() <= max(minor, _MOST_IMBALANCE * math.prod(shape) / shares)

    def has_room(frame: _Frame) -> bool:
        return fits(frame.layout(kept), shape) and all(
            t.layout == frame.layout(own) or is_replicated(t, frame.mesh) or fits(frame.layout(own), t.shape)
            for t, own in terms
        )

    if (frame := next(filter(has_room, _frames(terms, kept)), None)) is None:
        return None
    lead, layout = tensors[0], frame.layout(kept, is_result=True)
    parts = [align_operand(t, frame.layout(own), t.shape, lead.group, lead.device) for t, own in terms]
    if all(part.size for part in parts):
        block = _contract_blocks(parts, [term.labels for term in terms], kept, dtype)
        result = ShardedTensor(block, shape, layout, lead.group)
    else:
        result = allocate(lead, shape, layout, dtype)
        blocks.fill(result.local, 0)
    blocks.synchronize(lead.device)
    return resolved(result)


def _roles(a: Labels, b: Labels, kept: Labels) -> tuple[Labels, Labels, Labels, Labels]:
    """Return the labels of the stack, the rows, the inner dimension and the columns of a matrix product."""
    return (
        tuple(label for label in kept if label in a and label in b),
        tuple(label for label in kept if label not in b),
        tuple(label for label in a if label not in kept),
        tuple(label for label in kept if label not in a),
    )


def _contract_blocks(parts: list[Block], labels: list[Labels], kept: Labels, dtype: DType) -> Block:
    xp = blocks.namespace(blocks.device_of(parts[0]))
    extents = {
        label: n
        for own, part in zip(labels, parts, strict=True)
        for label, n in zip(own, part.shape, strict=True)
    }
    stack, rows, inner, columns = _roles(labels[0], labels[1], kept)
    # If each element is used once, einsum converts a few at a time, and no converted shard is held.
    converts_in_passing = xp is np and len(parts) == 2 and dtype == np.float64
    converts_in_passing &= any(
        part.dtype != dtype and len(own) == len(extents) for part, own in zip(parts, labels, strict=True)
    )
    parts = parts if converts_in_passing else [part.astype(dtype, copy=False) for part in parts]
    # BLAS is faster than einsum at a matrix product.
    if len(parts) == 2 and inner and (rows or columns or not stack) and not converts_in_passing:
        left, right = (
            part.transpose([own.index(label) for role in roles for label in role]).reshape(
                [_size(role, extents) for role in roles]
            )
            for part, own, roles in zip(
                parts, labels, [(stack, rows, inner), (stack, inner, columns)], strict=True
            )
        )
        order = stack + rows + columns
        block = (left @ right).reshape([extents[label] for label in order])
        block = block.transpose([order.index(label) for label in kept])
    else:
        numbers = [[list(extents).index(label) for label in own] for own in (*labels, kept)]
        pairs = itertools.chain(*zip(parts, numbers, strict=False))
        options = {"dtype": dtype, "casting": "unsafe"} if converts_in_passing else {}
        block = xp.einsum(*pairs, numbers[-1], optimize=len(parts) > 2, **options)
    return xp.asarray(block, order="C")


def _as_matrices(a: _Factor, b: _Factor, kept: Labels, extents: Extents, dtype: DType) -> Any:
    stack, rows, _, columns = roles = _roles(a.labels, b.labels, kept)
    merged: Extents = {at: _size(role, extents) for at, role in enumerate(roles)}
    first = (0,) if stack else ()

    def arranged(term: _Factor, dims: tuple[int, ...]) -> _Factor:
        order = [term.labels.index(label) for dim in dims for label in roles[dim]]
        t = term.tensor if order == sorted(order) else term.tensor.transpose(order)
        return _Factor(reshaped_evenly(t, tuple(merged[dim] for dim in dims)), dims)

    a, b = arranged(a, (*first, 1, 2)), arranged(b, (*first, 2, 3))
    product: Any = _on_shards([a, b], (*first, 1, 3), merged, dtype)
    if product is None and stack:  # There are too few matrices to share, so all ranks work on each.
        pairs = zip(each_matrix(a.tensor), each_matrix(b.tensor), strict=True)
        product = np.stack([multiply_in_panels(left, right, left, dtype) for left, right in pairs])
    elif product is None:
        product = multiply_in_panels(a.tensor, b.tensor, a.tensor, dtype)
    labels = stack + rows + columns
    product = reshaped_evenly(product, tuple(extents[label] for label in labels))
    return product if labels == kept else product.transpose([labels.index(label) for label in kept])
