"""The picture that a notebook shows of a layout or a tensor."""

from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr

import hpcparallel as hp
from hpcparallel.layout.text import parse_layout


def patches_of(html):
    """Return the holders of each rectangle, with its top, left, height and width as shares of the whole."""
    rectangles = list(ElementTree.fromstring(html).iter("rect"))
    boxes = np.array(
        [[float(each.get(name)) for name in ("y", "x", "height", "width")] for each in rectangles]
    )
    shares = (boxes / np.tile((boxes[:, :2] + boxes[:, 2:]).max(axis=0), 2)).round(2).tolist()
    return [
        (each.findtext("title").removeprefix("rank "), *box)
        for each, box in zip(rectangles, shares, strict=True)
    ]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("x=2@5,3:x", [("5", 0, 0, 0.5, 1), ("3", 0.5, 0, 0.5, 1)]),
        ("x=2,y=2:-,x/sizes=6+2", [("0, 1", 0, 0, 1, 0.75), ("2, 3", 0, 0.75, 1, 0.25)]),
        ("x=2:x/weights=1+3", [("0", 0, 0, 0.25, 1), ("1", 0.25, 0, 0.75, 1)]),
        ("x=2:x/cyclic=2", [(str(at % 2), round(at / 6, 2), 0, 0.17, 1) for at in range(6)]),
        ("x=3:partial=x", [("0 + 1 + 2", 0, 0, 1, 1)]),
        ("x=1000000", [("0 and 999,999 more", 0, 0, 1, 1)]),
        (
            "boxes/0=:4/1=4:,:2/2=4:,2:",
            [("0", 0, 0, 0.5, 1), ("1", 0.5, 0, 0.5, 0.5), ("2", 0.5, 0.5, 0.5, 0.5)],
        ),
        ("boxes/0=:3/1=3:4", [("0", 0, 0, 0.75, 1), ("1", 0.75, 0, 0.25, 1)]),
    ],
)
def test_a_layout_shows_who_holds_what(layout, expected):
    assert patches_of(parse_layout(layout)._repr_html_()) == expected


def test_a_plane_of_more_cuts_says_so():
    assert "At index 0 of dimension 2" in parse_layout("x=2,y=2,z=2:x,y,z")._repr_html_()
    assert "At index" not in parse_layout("x=2,y=2:-,x,y")._repr_html_()


def test_the_picture_of_a_million_ranks_is_small():
    html = parse_layout("x=1024,y=1024:x,y")._repr_html_()
    assert len(patches_of(html)) == 32 * 32
    assert len(html) < 120_000


def test_a_layout_that_fits_no_shape_shows_its_text():
    layout = parse_layout("boxes/0=:3/1=5:8")
    assert "".join(ElementTree.fromstring(layout._repr_html_()).itertext()) == repr(layout)


def test_an_axis_name_stays_text():
    layout = hp.Layout(hp.Mesh({(name := "</pre><script>&"): 2}), name)
    assert ElementTree.fromstring(layout._repr_html_()).findtext("pre") == repr(layout)


@pytest.mark.mpi
def test_one_rank_alone_can_show_a_tensor(world):
    mesh = world.mesh("x")
    t, others = hp.zeros((5, 2, 10), hp.Layout(mesh, None, None, "x")), [(), (0, 3), (3,)]
    odd = [hp.zeros(shape, hp.Layout(mesh)) for shape in others]
    if world.rank == 0:
        widths = [len(part) / 10 for part in np.array_split(range(10), world.size)]
        assert [(holder, width) for holder, *_, width in patches_of(t._repr_html_())] == [
            (str(rank), width) for rank, width in enumerate(widths)
        ]
        assert "dimension 2: 10" in xr.DataArray(t)._repr_html_()
        assert [each._repr_html_().count("<rect") for each in odd] == [1, 0, 1]
