"""The XDMF file that shows a series in ParaView. Its records have one size, so each can be edited alone."""

import math
import re
from collections.abc import Iterable
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import xxhash

from ...dtypes import DType
from ...errors import ArgumentError
from ...layout import Shape
from ..formats.series.catalog import CatalogEdit, CatalogRow, FrameContents, Geometry

NAME = "series.xdmf"

_HEAD = """<?xml version="1.0" encoding="UTF-8"?>
<!-- Written by hpcparallel. Revision {revision}, form {form}. -->
<Xdmf Version="2.0">
<Domain>
<Grid Name="series" GridType="Collection" CollectionType="Temporal">
"""
_TAIL = b"</Grid>\n</Domain>\n</Xdmf>\n"
# No frame's text is longer than this one's.
_LONGEST = CatalogRow(0, -2.2250738585072014e-308, "x" * 32)
# VTK's reader splits a path at colons, strips it, and crashes on what isn't ASCII.
_PLAIN_PATH = re.compile(r"[ -9;-~]*[!-9;-~]")


class XdmfForm:
    """How the frames of a series are described: one regular grid, with the tensors that fit it."""

    def __init__(self, tensors: FrameContents, geometry: Geometry) -> None:
        shown = {name: shape for name, (shape, dtype) in tensors.items() if _number_type(dtype)}
        self._tensors, self._grid = tensors, _main_grid(list(shown.values()))
        self._paths = {
            name: name if _PLAIN_PATH.fullmatch(name) else f"#xdmf/{at}"
            for at, (name, shape) in enumerate(shown.items())
            if _fits(shape, self._grid)
        }
        self._origin = self._per_axis(geometry, "origin", 0.0)
        self._spacing = self._per_axis(geometry, "spacing", 1.0)
        longest = self._text(_LONGEST)
        self._record_bytes, self._digest = len(longest) + 1, xxhash.xxh3_64_hexdigest(longest)

    @property
    def aliases(self) -> dict[str, str]:
        """A second path that each frame needs for a tensor, by its name, where XDMF can't spell that."""
        return {name: path for name, path in self._paths.items() if path != name}

    def describes(self, path: str, revision: str, length: int) -> bool:
        """Return whether a file has this form, and is up to date with a catalog."""
        head = self._head(revision)
        try:
            with open(path, "rb") as file:
                size = len(head) + length * self._record_bytes + len(_TAIL)
                return file.read(len(head)) == head and file.seek(0, 2) == size
        except FileNotFoundError:
            return False

    def apply(self, path: str, edit: CatalogEdit) -> None:
        """Edit a file in place. An edit that has all the frames may start from an empty one."""
        with open(path, "r+b") as file:
            start = file.write(self._head(edit.revision))
            file.seek(start + edit.start * self._record_bytes)
            file.writelines(self._text(frame).ljust(self._record_bytes - 1) + b"\n" for frame in edit.frames)
            file.seek(start + edit.length * self._record_bytes)
            file.write(_TAIL)
            file.truncate()

    def _head(self, revision: str) -> bytes:
        return _HEAD.format(revision=revision, form=self._digest).encode()

    def _per_axis(self, geometry: Geometry, key: str, default: float) -> list[float]:
        values, ndim = list(geometry.get(key, [default])), len(self._grid)
        if len(values) not in (1, ndim):
            raise ArgumentError(
                f"{key}= has {len(values)} numbers, but the frames' grid has shape {self._grid}.\n"
                "Give one number, or one for each of its dimensions."
            )
        return [default] * (3 - ndim) + values * (ndim // len(values))

    def _text(self, frame: CatalogRow) -> bytes:
        # VTK reads fewer dimensions wrongly, so every grid has three.
        grid = (1,) * (3 - len(self._grid)) + self._grid
        vector = '    <DataItem Format="XML" NumberType="Float" Precision="8" Dimensions="3">{}</DataItem>'
        lines = [
            '<Grid Name="frame" GridType="Uniform">',
            f'  <Time Value="{frame.time!r}"/>',
            f'  <Topology TopologyType="3DCoRectMesh" Dimensions="{_spaced(grid)}"/>',
            '  <Geometry GeometryType="ORIGIN_DXDYDZ">',
            vector.format(_spaced(self._origin)),
            vector.format(_spaced(self._spacing)),
            "  </Geometry>",
        ]
        for name, path in self._paths.items():
            shape, dtype = self._tensors[name]
            kind, extents = ("Scalar", grid) if shape == self._grid else ("Vector", (*grid, 3))
            label = "".join(letter if letter.isprintable() else "_" for letter in name)
            lines += [
                f'  <Attribute Name={quoteattr(label)} AttributeType="{kind}" Center="Node">',
                f'    <DataItem Format="HDF" {_number_type(dtype)} Dimensions="{_spaced(extents)}">'
                f"{frame.file}:/{escape(path)}</DataItem>",
                "  </Attribute>",
            ]
        return "\n".join([*lines, "</Grid>"]).encode()


def _fits(shape: Shape, grid: Shape) -> bool:
    return shape in (grid, (*grid, 3))


def _main_grid(shapes: list[Shape]) -> Shape:
    """Return the grid that shows the most values. With nothing to show, it is one point."""
    grids = [shape[:3] for shape in shapes if shape and 0 not in shape and _fits(shape, shape[:3])]
    return max(grids, key=lambda grid: sum(math.prod(s) for s in shapes if _fits(s, grid)), default=(1,))


def _number_type(dtype: DType) -> str | None:
    """Return the XDMF type that HDF5 is to convert the values to, or None if there is none."""
    size = dtype.itemsize
    # VTK would cut a uint64 to 32 bits.
    if issubclass(dtype.type, np.floating) or dtype.name in ("bfloat16", "uint64"):
        kind, size = "Float", 4 if size <= 4 else 8
    elif dtype.kind in "biu":
        kind = ("" if dtype.kind == "i" else "U") + ("Char" if size == 1 else "Int")
    else:
        return None
    return f'NumberType="{kind}" Precision="{size}"'


def _spaced(numbers: Iterable[float]) -> str:
    return " ".join(map(repr, numbers))
