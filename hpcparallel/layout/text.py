"""Layouts and shapes as short text that needs no quoting in a shell."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import LayoutError
from .cuts import Blocks, Cut, Cyclic, Segments
from .layout import Layout
from .limits import check_listing
from .mesh import Mesh
from .shapes import Shape

_MAX_LENGTH = 1 << 17  # the longest argument that Linux allows

_OPTIONS = {
    "cyclic": "cyclic=64",
    "segments": "segments=32+8+8",
    "sizes": "sizes=7+3",
    "weights": "weights=3+1",
    "align": "align=64",
}


def parse_layout(text: str) -> Layout:
    """Read a layout from the text that the command line takes.

    Needs no MPI.

    Parameters
    ----------
    text : str
        `MESH[@RANKS][:ENTRIES][:partial=AXES]`, or `boxes/RANK=BOX/...`.

    Returns
    -------
    Layout

    Examples
    --------
    >>> from hpcparallel.layout.text import parse_layout
    >>> parse_layout("x=2,y=4:x,-,y")
    Layout(Mesh({'x': 2, 'y': 4}), 'x', None, 'y')
    """
    try:
        kind, *boxes = _items(text, "/")
        return _read_boxes(boxes) if kind == "boxes" else _read_grid(text)
    except LayoutError as error:
        raise LayoutError(f"In the layout {text[:200]!r}{'...' * (len(text) > 200)}: {error}") from None


def parse_shape(text: str) -> Shape:
    """Read a shape from text.

    Needs no MPI.

    Parameters
    ----------
    text : str
        Such as "8x4", "8,4" or "(8, 4)". "()" is the shape of a 0-d tensor.

    Returns
    -------
    tuple of int
    """
    inner = text.strip().removeprefix("(").removesuffix(")").strip().removesuffix(",")
    what = f"Each extent of the shape {text!r}, written as in 1024x512,"
    return tuple(_integer(extent, what) for extent in re.split("[x,]", inner)) if inner else ()


def parse_mesh(text: str) -> Mesh:
    """Read a mesh from text.

    Needs no MPI.

    Parameters
    ----------
    text : str
        The axes and their sizes, such as "x=2,y=4".

    Returns
    -------
    Mesh
    """
    if not re.fullmatch(r"\s*\w+\s*=[^=,@]+(,\s*\w+\s*=[^=,@]+)*", text):
        raise LayoutError(f"A mesh is written as in pp=2,tp=4, not {text!r}.")
    return _read_mesh(text)


def parse_entries(text: str) -> tuple[Cut | None, ...]:
    """Internal: read the part of a layout that says how each dimension is cut, such as "x,-,y"."""
    return tuple(map(_read_entry, _items(text, ","))) if text else ()


def _read_grid(text: str) -> Layout:
    mesh, *sections = _items(text, ":")
    partial = None
    if sections and _items(sections[-1], "=")[0] == "partial" and "=" in sections[-1]:
        partial = _items(sections.pop().partition("=")[2], "+")
    if len(sections) > 1:
        raise LayoutError("Only partial= can follow the entries, as in x=2,y=4:x:partial=y.")
    return Layout(_read_mesh(mesh), *parse_entries("".join(sections)), partial=partial)


def _read_mesh(text: str) -> Mesh:
    axes, at, ranks = text.partition("@")
    sizes = _pairs(_items(axes, ","), "Axis")
    if not all(re.fullmatch(r"\w+", name) and size for name, size in sizes.items()):
        raise LayoutError(f"A layout starts with a mesh such as x=2,y=4, or with boxes/, not {axes!r}.")
    mesh = {name: _integer(size, f'The size of axis "{name}"') for name, size in sizes.items()}
    return Mesh(mesh, ranks=_read_ranks(ranks) if at else None)


def _read_ranks(text: str) -> Sequence[int]:
    spans, what = [], f"Each rank in {text!r}, as in @0,2,4-7,"
    for item in _items(text, ","):
        ends = [_integer(end, what) for end in item.split("-", 1)]
        step = 1 if ends[0] <= ends[-1] else -1
        spans.append(range(ends[0], ends[-1] + step, step))
    if len(spans) == 1:
        return spans[0]
    check_listing(sum(abs(span.stop - span.start) for span in spans), "A mesh on several ranges")
    return [rank for span in spans for rank in span]


def _read_entry(text: str) -> Cut | None:
    if text == "-":
        return None
    named, *listed = _items(text, "/")
    if not named:
        raise LayoutError("An entry names no axis. Write - for a whole dimension.")
    axes, options = _items(named, "+"), _pairs(listed, "Option")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise LayoutError(f"There is no option {unknown[0]!r}.\nUse one of {', '.join(_OPTIONS.values())}.")
    if len(options.keys() - {"align"}) > 1 or options.keys() == {"cyclic", "align"}:
        raise LayoutError(f"The options of {text!r} don't go together. Keep one of them.")
    if "cyclic" in options:
        return Cyclic(axes, block=_integer(options["cyclic"] or "1", "The block of cyclic="))
    align = _integer(options.pop("align", "1"), "align=")
    lists: dict[str, Any] = {
        name: [_number(item, name) for item in _items(value, "+")] for name, value in options.items()
    }
    if "segments" in lists:
        return Segments(axes, lists["segments"], align=align)
    return Blocks(axes, align=align, **lists)


def _read_boxes(items: Sequence[str]) -> Layout:
    boxes = {}
    for item in items:
        name, equals, box = item.partition("=")
        if not equals or (rank := _integer(name, "The rank before each box")) in boxes:
            raise LayoutError(f"Give each rank one box, as in boxes/0=:4/1=4:, not {item!r}.")
        boxes[rank] = [_read_slice(part) for part in _items(box, ",")] if box.strip() else []
    if not boxes:
        raise LayoutError("There are no boxes. List them, as in boxes/0=:4/1=4:.")
    return Layout.from_boxes(boxes)


def _read_slice(text: str) -> slice:
    ends = _items(text, ":")
    if len(ends) != 2:
        raise LayoutError(f"Each dimension of a box is START:STOP, and either may be left out, not {text!r}.")
    return slice(*(_integer(end, "An end of a box") if end else None for end in ends))


def _items(text: str, separator: str) -> list[str]:
    if len(text) > _MAX_LENGTH:
        raise LayoutError(f"The text of a layout has at most {_MAX_LENGTH:,} characters, not {len(text):,}.")
    return [item.strip() for item in text.split(separator)]


def _pairs(items: Iterable[str], what: str) -> dict[str, str]:
    pairs = {}
    for name, _, value in (item.partition("=") for item in items):
        if name.strip() in pairs:
            raise LayoutError(f'{what} "{name.strip()}" is given twice. Give it once.')
        pairs[name.strip()] = value.strip()
    return pairs


def _integer(text: str, what: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise LayoutError(f"{what} must be an integer, not {text.strip()!r}.") from None


def _number(text: str, option: str) -> float:
    try:
        return float(text) if option == "weights" else int(text)
    except ValueError:
        raise LayoutError(f"{text!r} doesn't fit {option}=. Write it as in {_OPTIONS[option]}.") from None
