"""Random layouts, each with the owner of every index worked out without the library.

All choices come from a `random.Random`, so ranks that share a seed get the same layouts.
"""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

import hpcparallel as hp

EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 16, 23, 41, 97)


@dataclass
class Described:
    """A layout, with the indices that each rank should own for one shape."""

    layout: hp.Layout
    shape: tuple
    held: dict
    """For each rank of the mesh, the ascending indices of each dimension."""
    addends: dict
    """For each rank of the mesh, its coordinates on the pending axes."""
    grid: tuple | None = None
    """The mesh's axes and ranks, unless the layout is made of boxes."""

    def __repr__(self):
        return f"{self.layout!r} on {self.shape}"

    @property
    def ranks(self):
        return list(self.held)

    def index(self, rank):
        """`whole[index(rank)]` is that rank's shard. None outside the mesh."""
        return np.ix_(*self.held[rank]) if rank in self.held else None

    def partial_coords(self, rank):
        """The rank's coordinates on the pending axes: () without any, None outside the mesh."""
        return self.addends.get(rank)

    def mask(self, rank):
        """Which elements of the whole tensor `rank` holds."""
        mask = np.zeros(self.shape, bool)
        if rank in self.held:
            mask[self.index(rank)] = True
        return mask


def numbered(shape):
    """Return an array whose values are all different, so that a misplaced element shows."""
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def random_shape(rng, most=2000):
    """Return a shape of up to 4 dimensions and `most` elements. Now and then it is 0-d or empty."""
    while True:
        ndim = rng.choices(range(5), (1, 6, 10, 6, 2))[0]
        shape = tuple(0 if rng.random() < 0.02 else rng.choice(EXTENTS) for _ in range(ndim))
        if math.prod(shape) <= most:
            return shape


def random_reshape(rng, shape):
    """Another shape with as many elements."""
    if 0 in shape:
        return tuple(rng.sample([0, 3, 2], 3))
    if math.prod(shape) == 1 and rng.random() < 0.5:
        return ()
    kept = rng.randrange(len(shape)) if shape and rng.random() < 0.4 else 0
    return shape[:kept] + factored(rng, math.prod(shape[kept:]), rng.randint(1, 3))


def random_layout(rng, shape, ranks, partial=False, *, like=None, contiguous=False):
    """Any kind of layout, on some or all of `ranks` (a count or a list), in any order.

    With `partial` it has a pending sum. With `like`, a Described, it shares that one's mesh if it has one.
    With `contiguous`, every shard is a box.
    """
    if like is not None and like.grid is not None:
        return _random_grid(rng, shape, *like.grid, partial, contiguous)
    members = list(range(ranks) if isinstance(ranks, int) else ranks)
    if rng.random() < 0.35:
        members = sorted(rng.sample(members, rng.randint(1, len(members))))
    if rng.random() < 0.35:
        rng.shuffle(members)
    if not partial and rng.random() < 0.15:
        return _random_boxes(rng, shape, members)
    axes = dict(zip("xyzw", factored(rng, len(members), rng.choice((1, 2, 2, 3, 4))), strict=False))
    return _random_grid(rng, shape, axes, members, partial, contiguous)


def random_pair(rng, shape, ranks, *, new_shape=None, partial=(False, False)):
    """A source and a target. Half of the pairs share a mesh, since that is where the collectives are."""
    src = random_layout(rng, shape, ranks, partial[0])
    like = src if rng.random() < 0.5 else None
    return src, random_layout(rng, shape if new_shape is None else new_shape, ranks, partial[1], like=like)


def factored(rng, number, count):
    factors, prime = [1] * count, 2
    while number > 1:
        if number % prime:
            prime += 1
        else:
            factors[rng.randrange(count)] *= prime
            number //= prime
    return tuple(factors)


def _random_grid(rng, shape, axes, members, partial, contiguous):
    free = rng.sample(list(axes), len(axes))
    pending = [free.pop() for _ in range(rng.choice((1, 1, min(2, len(free)))))] if partial else []
    cutting = [[] for _ in shape]
    for name in free:
        if shape and rng.random() < 0.75:
            rng.choice(cutting).append(name)
    plain = rng.random() < 0.4
    kinds = ["plain"] if plain else ["plain", "align", "sizes", "weights"]
    kinds += [] if plain or contiguous else ["cyclic", "cyclic", "segments"]
    cuts = [
        _random_cut(rng, rng.choice(kinds), extent, tuple(names), [axes[name] for name in names])
        for extent, names in zip(shape, cutting, strict=True)
    ]
    held, addends = {}, {}
    for rank, coords in zip(members, itertools.product(*map(range, axes.values())), strict=True):
        at = dict(zip(axes, coords, strict=True))
        held[rank] = [
            np.array([i for i, owner in enumerate(owners) if owner == tuple(at[n] for n in names)], np.intp)
            for (_, owners), names in zip(cuts, cutting, strict=True)
        ]
        addends[rank] = tuple(at[name] for name in axes if name in pending)
    layout = hp.Layout(hp.Mesh(axes, ranks=members), *(entry for entry, _ in cuts), partial=tuple(pending))
    return Described(layout, shape, held, addends, (axes, members))


def _random_cut(rng, kind, extent, names, parts):
    """A layout's entry, and the coordinates on `names` that own each index."""
    if not names:
        return None, [()] * extent
    axis = names[0] if len(names) == 1 else names
    positions = list(itertools.product(*map(range, parts)))
    align = rng.choice((1, 1, 2, 3, 8))
    if kind == "plain":
        return axis, _split_owners(extent, parts, 1)
    if kind == "align":
        return hp.Blocks(axis, align=align + 1), _split_owners(extent, parts, align + 1)
    if kind == "cyclic":
        block = rng.choice((1, 1, 2, 3, 4, 5, 7))
        return hp.Cyclic(axis, block=block), [positions[i // block % len(positions)] for i in range(extent)]
    if kind == "segments":
        sizes = _random_sizes(rng, extent, rng.randint(1, 4))
        owners = [owner for size in sizes for owner in _split_owners(size, parts, align)]
        return hp.Segments(axis, sizes, align=align), owners
    if kind == "sizes":
        sizes = _random_sizes(rng, extent, len(positions))
        entry = hp.Blocks(axis, sizes=sizes)
    else:
        weights = [rng.choice((0, 1, 1, 2, 3, 0.5)) for _ in positions]
        weights[rng.randrange(len(weights))] += 1
        sizes = [units * align for units in _largest_remainders(math.ceil(extent / align), weights)]
        entry = hp.Blocks(axis, weights=weights, align=align)
    return entry, [at for at, size in zip(positions, sizes, strict=True) for _ in range(size)][:extent]


def _split_owners(extent, parts, align):
    groups = {(): np.arange(math.ceil(extent / align))}
    for part in parts:
        groups = {
            (*at, digit): piece
            for at, units in groups.items()
            for digit, piece in enumerate(np.array_split(units, part))
        }
    unit_owners = {unit: at for at, units in groups.items() for unit in units.tolist()}
    return [unit_owners[index // align] for index in range(extent)]


def _largest_remainders(total, weights):
    """Hand out units one at a time, each to whoever is furthest below its share."""
    owed = [Fraction(weight) * total / Fraction(sum(weights)) for weight in weights]
    counts = [0] * len(weights)
    for _ in range(total):
        neediest = owed.index(max(owed))
        owed[neediest] -= 1
        counts[neediest] += 1
    return counts


def _random_sizes(rng, total, count):
    borders = [0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]
    return [stop - start for start, stop in itertools.pairwise(borders)]


def _random_boxes(rng, shape, members):
    """Halve boxes at random places. The ranks that are left over hold replicas."""
    boxes = [[(0, extent) for extent in shape]]
    for _ in range(rng.choice((len(members) - 1, rng.randrange(len(members)))) if shape else 0):
        box, dim = rng.choice(boxes), rng.randrange(len(shape))
        (start, stop), other = box[dim], list(box)
        border = rng.randint(start, stop)
        box[dim], other[dim] = (start, border), (border, stop)
        boxes.append(other)
    boxes += rng.choices(boxes, k=len(members) - len(boxes))

    def spelled(start, stop, extent):
        starts = [start, None if start == 0 else start, start - extent if start < extent else start]
        return slice(rng.choice(starts), rng.choice([stop, None if stop == extent else stop]))

    owned = dict(sorted(zip(members, boxes, strict=True)))
    slices = {
        rank: tuple(spelled(*ends, extent) for ends, extent in zip(box, shape, strict=True))
        for rank, box in owned.items()
    }
    held = {rank: [np.arange(*ends) for ends in box] for rank, box in owned.items()}
    return Described(hp.Layout.from_boxes(slices), shape, held, dict.fromkeys(owned, ()))
