"""Arithmetic on boxes, and on the blocks that tile a tensor."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...layout import Shape
from ...layout.placement import Box


def tile_shape(shape: Shape, most: int) -> Shape:
    """Return the shape of near-equal tiles of at most `most` elements, contiguous in row-major order."""
    tile = []
    for extent in reversed(shape):
        parts = -(-max(extent, 1) // max(most, 1))
        tile.append(-(-max(extent, 1) // parts))
        most = most // tile[-1] if parts == 1 else 1
    return tuple(reversed(tile))


def whole_box(shape: Shape) -> Box:
    return tuple((0, extent) for extent in shape)


def blocks_touching(box: Box, block: Shape) -> Box:
    """Return the blocks that overlap `box`, as a box in units of blocks."""
    return tuple(
        (start // size, -(-stop // size) if stop > start else start // size)
        for (start, stop), size in zip(box, block, strict=True)
    )


def blocks_within(box: Box, block: Shape, shape: Shape) -> Box:
    """Return the blocks that `box` covers whole, in units of blocks. The tensor's last ones may be short."""
    return tuple(
        (first := -(-start // size), max(first, -(-stop // size) if stop == extent else stop // size))
        for (start, stop), size, extent in zip(box, block, shape, strict=True)
    )


def each_block(box: Box, block: Shape, shape: Shape) -> Iterator[tuple[Shape, Any]]:
    """Yield the coordinates of each block that `box` covers whole, and its index within the box."""
    for coords in itertools.product(*itertools.starmap(range, blocks_within(box, block, shape))):
        starts = [at * size - start for at, size, (start, _) in zip(coords, block, box, strict=True)]
        yield coords, tuple(slice(start, start + size) for start, size in zip(starts, block, strict=True))
