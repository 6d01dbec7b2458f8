"""A layout as a small picture for a notebook, in HTML and SVG."""

import html
import itertools
from collections.abc import Iterator

from ..errors import LayoutError
from .planes import LayoutLike, Plane, colour_of, drawn_dims, example_shape
from .shapes import Shape

# These are light, so that black labels can be read on them in any theme.
_PALETTE = "8dd3c7 ffffb3 bebada fb8072 80b1d3 fdb462 b3de69 fccde5 d9d9d9 bc80bd ccebc5 ffed6f"
_WIDTH, _HEIGHT, _HEIGHT_OF_A_ROW, _MARGIN, _FONT = 240, 140, 28, 18, 11
_MOST_CELLS_ALONG_A_SIDE = 32
_MAX_TEXT = 1000


def as_html(text: str, layout: LayoutLike, shape: Shape | None = None) -> str:
    """Return `text` above a picture of who holds what. Without a shape, it shows the layout's pattern."""
    try:
        drawn = example_shape(layout) if shape is None else shape
        picture = "" if 0 in drawn else _svg(Plane(layout, drawn), shape is not None)
        if picture and (hidden := list(dict.fromkeys(drawn_dims(layout)))[2:]):
            dims = " and ".join(map(str, hidden))
            picture += f"<div>At index 0 of dimension {dims}. Other ranks hold the rest.</div>"
    except LayoutError:  # no shape fits these boxes, or it is past a limit
        picture = ""
    shown = text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]} ..."
    return f'<div><pre style="white-space:pre-wrap">{html.escape(shown)}</pre>{picture}</div>'


def _svg(plane: Plane, has_extents: bool) -> str:
    height = _HEIGHT_OF_A_ROW if plane.rows.dim is None else _HEIGHT
    parts = list(_patches(plane, height) if plane.patches else _cells(plane, height))
    places = f"translate({_WIDTH / 2} -6)", f"translate(-6 {height / 2}) rotate(-90)"
    for side, place in zip((plane.columns, plane.rows), places, strict=True):
        if side.dim is not None:
            cropped = f"first {side.shown:,}" if side.shown < side.extent else f"{side.extent:,}"
            label = f"dimension {side.dim}{f': {cropped}' * has_extents}"
            parts.append(f'<text transform="{place}" fill="currentColor">{label}</text>')
    return (
        f'<svg width="{_WIDTH + _MARGIN + 1}" height="{height + _MARGIN + 1}" role="img" '
        f'aria-label="The ranks that hold each part" font-size="{_FONT}" font-family="sans-serif" '
        f'text-anchor="middle"><g transform="translate({_MARGIN} {_MARGIN})">{"".join(parts)}</g></svg>'
    )


def _patches(plane: Plane, height: int) -> Iterator[str]:
    for top, left, bottom, right, rank, label in plane.patches:
        x, y, wide, high = left * _WIDTH, top * height, (right - left) * _WIDTH, (bottom - top) * height
        yield _rectangle(x, y, wide, high, rank, f"rank {label}", ' stroke="#555" stroke-width="0.5"')
        if high >= _FONT and wide >= 0.6 * _FONT * len(label):
            yield f'<text x="{x + wide / 2:.1f}" y="{y + high / 2 + 4:.1f}" fill="black">{label}</text>'


def _cells(plane: Plane, height: int) -> Iterator[str]:
    """Yield a coarse grid, for more shards than can be labelled."""
    down, across = (-(-extent // _MOST_CELLS_ALONG_A_SIDE) for extent in plane.owners.shape)
    owners = plane.owners[::down, ::across]
    high, wide = height / owners.shape[0], _WIDTH / owners.shape[1]
    for row, ranks in enumerate(owners.tolist()):
        column = 0
        for rank, equal in itertools.groupby(ranks):
            count = len(list(equal))
            yield _rectangle(column * wide, row * high, count * wide, high, rank, f"rank {rank}")
            column += count


def _rectangle(x: float, y: float, wide: float, high: float, rank: int, title: str, more: str = "") -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{wide:.1f}" height="{high:.1f}" '
        f'fill="#{_PALETTE.split()[colour_of(rank)]}"{more}><title>{title}</title></rect>'
    )
