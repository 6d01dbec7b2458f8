import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel import Blocks, Cyclic, Layout, Mesh, Segments
from hpcparallel.layout.text import parse_layout, parse_shape

LINE, GRID = Mesh({"x": 2}), Mesh({"x": 2, "y": 4})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=2", Layout(LINE)),
        ("x=2:", Layout(LINE)),
        ("x=2,y=4:x,-,y", Layout(GRID, "x", None, "y")),
        ("x=2,y=4:y+x", Layout(GRID, ("y", "x"))),
        ("x=5@9,0-1,7-6:x", Layout(Mesh({"x": 5}, ranks=[9, 0, 1, 7, 6]), "x")),
        ("x=2@1-0", Layout(Mesh({"x": 2}, ranks=[1, 0]))),
        ("x=2:x/sizes=7+3", Layout(LINE, Blocks("x", sizes=[7, 3]))),
        ("x=2:x/weights=3+0.5/align=8", Layout(LINE, Blocks("x", weights=[3, 0.5], align=8))),
        ("x=2:x/align=64", Layout(LINE, Blocks("x", align=64))),
        ("x=2:x/cyclic", Layout(LINE, Cyclic("x"))),
        ("x=2,y=4:-,x+y/cyclic=64", Layout(GRID, None, Cyclic(("x", "y"), block=64))),
        ("x=2:x/segments=32+8+8/align=4", Layout(LINE, Segments("x", [32, 8, 8], align=4))),
        ("x=2,y=4:x:partial=y", Layout(GRID, "x", partial="y")),
        ("x=2,y=4:partial=x+y", Layout(GRID, partial=("x", "y"))),
        ("boxes=2,partial=1:partial", Layout(Mesh({"boxes": 2, "partial": 1}), "partial")),
        ("boxes/0=:4/5=4:,:-2", Layout.from_boxes({0: np.s_[:4], 5: np.s_[4:, :-2]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_layout_with_and_without_spaces(text, expected):
    spaced = "".join(f" {letter} " if letter in "=,:+/@" else letter for letter in text)
    assert parse_layout(text) == parse_layout(f" {spaced}\r\n") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with a mesh"),
        ("4", "starts with a mesh"),
        ("Layout(mesh, 'x')", "starts with a mesh"),
        ("x=1 0", "must be an integer, not '1 0'"),
        ("x=2,x=2", '"x" is given twice'),
        ("x=2@", "Each rank"),
        ("x=2@0,0", "repeated"),
        ("x=2:z", 'no axis "z"'),
        ("x=2:,x", "Write - for a whole dimension"),
        ("x=2,y=2:x:y", "Only partial="),
        ("x=2:x/block=4", "no option 'block'"),
        ("x=2:x/cyclic=4/align=2", "don't go together"),
        ("x=2:x/sizes=1.5+2", r"as in sizes=7\+3"),
        ("x=2:x/weights=nan+1", "finite"),
        ("boxes", "no boxes"),
        ("boxes/0=:4/0=4:", "one box"),
        ("boxes/0=3", "START:STOP"),
    ],
)
def test_bad_text_is_quoted_and_explained(text, message):
    with pytest.raises(hp.LayoutError, match=message) as caught:
        parse_layout(text)
    assert repr(text) in str(caught.value)


def test_shapes():
    assert {parse_shape(text) for text in ("8x4", "8,4", " (8, 4) ", "8 x 4")} == {(8, 4)}
    assert [parse_shape(text) for text in ("()", "(8,)", "-1x1_000")] == [(), (8,), (-1, 1000)]
    with pytest.raises(hp.LayoutError, match="1024x512"):
        parse_shape("8 4")
