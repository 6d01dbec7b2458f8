"""Each bad input gives an error that names the offending values."""

import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel import Blocks, Cyclic, Layout, Mesh, Segments

MESH = Mesh({"x": 2, "y": 3})
ROWS = Layout(MESH, "x")


def place(*entries, shape=(10, 6)):
    return hp.plan(shape, ROWS, Layout(MESH, *entries))


def boxes(*listed, shape=(10, 6)):
    return hp.plan(shape, Layout.from_boxes(dict(enumerate(listed))), ROWS)


BAD = [
    (lambda: place(Blocks("x", sizes=[7, 4])), r"covers 11 indices.* has 10\.\nMake the sizes add up to 10"),
    (lambda: place(None, Segments("x", [4, 1])), "covers 5 indices, but dimension 1"),
    (lambda: Layout(Mesh({"x": 1}), Blocks("x", sizes=[9])).index(10, 0), "covers 9"),
    (lambda: place(Blocks("x", sizes=[5, 3, 2])), "3 sizes, but the mesh has 2"),
    (lambda: place(Blocks("y", weights=[1, 1])), "2 weights, but the mesh has 3"),
    (lambda: Blocks("x", sizes=[11, -1]), "at least 0, not -1"),
    (lambda: Blocks("x", sizes={7, 3}), "list of integers"),
    (lambda: Blocks("x", sizes=[5, 5], align=2), "leave nothing"),
    (lambda: Blocks("x", weights=[0, 0]), "not all 0"),
    (lambda: Blocks("x", weights=[1, float("nan")]), "finite"),
    (lambda: Blocks("x", weights=[True, 1]), "numbers"),
    (lambda: Blocks("x", align=0), "align must be at least 1"),
    (lambda: Cyclic("x", block=2.0), "block must be an integer, not 2.0"),
    (lambda: place("z"), r'no axis "z"\.\nUse one of \[.x., .y.\]'),
    (lambda: place(0), "not 0"),
    (lambda: place("x", "x"), '"x" .* used 2 times'),
    (lambda: place(("y", "y")), '"y" .* used 2 times'),
    (lambda: Layout(MESH, "x", partial="x"), "used 2 times"),
    (lambda: Layout(MESH, partial="z"), 'no axis "z"'),
    (lambda: Layout(MESH, partial=0), "not 0"),
    (lambda: Layout("x"), "starts with a mesh"),
    (lambda: place("x", None, "y"), r"3 dimensions, but shape \(10, 6\) has 2"),
    (lambda: Mesh({"x": 3}, ranks=[0, 2, 2]), r"Ranks \[2\] are repeated"),
    (lambda: Mesh({"x": 3}, ranks=[0, 2]), "3 positions, but 2 ranks"),
    (lambda: Mesh({"x": 2}, ranks=range(-1, 1)), "at least 0, not -1"),
    (lambda: Mesh({"x": 2}, ranks=2), "as a list"),
    (lambda: Mesh({"x": 0}), "at least 1"),
    (lambda: Mesh({"x": np.array([2, 2])}), "must be an integer"),
    (lambda: Mesh((2, 3)), "maps axis names"),
    (lambda: boxes(np.s_[:4], np.s_[5:]), r"gap .* index \(4, 0\)"),
    (lambda: boxes(np.s_[:4], np.s_[4:, :5]), r"gap .* index \(4, 5\)"),
    (lambda: boxes(np.s_[:5], np.s_[4:]), r"rank 0 and .* rank 1 partly overlap, at index \(4, 0\)"),
    (lambda: boxes(np.s_[:5], np.s_[4:9]), "partly overlap"),
    (lambda: boxes(np.s_[:], np.s_[2:3, 2:3]), "partly overlap"),
    (lambda: boxes(np.s_[:5], np.s_[5:12]), "reaches outside"),
    (lambda: boxes(np.s_[::2], np.s_[1::2]), "without steps"),
    (lambda: boxes(np.s_[:, :, :]), "3 dimensions"),
    (lambda: Layout.from_boxes({}), "takes a dict"),
    (lambda: hp.plan((10, 6), ROWS, ROWS, new_shape=(7, 9)), r"60 elements, but shape \(7, 9\) has 63"),
    (lambda: hp.plan((10, 6), ROWS, ROWS, new_shape=(7, -1)), "a multiple of 7"),
    (lambda: hp.plan((10, 6), ROWS, ROWS, new_shape=(-1, -1)), "ambiguous"),
    (lambda: hp.plan((10, -1), ROWS, ROWS), "at least 0"),
    (lambda: hp.plan("10", ROWS, ROWS), "must be an integer, not '10'"),
    (lambda: hp.plan(np.array(2.0), ROWS, ROWS), "must be an integer"),
    (lambda: hp.plan((10, 6), ROWS, "x"), "Expected a layout"),
    (lambda: place("y").receives(-1), "at least 0"),
]


@pytest.mark.parametrize(("attempt", "message"), BAD)
def test_bad_layouts_are_refused(attempt, message):
    with pytest.raises(hp.LayoutError, match=message):
        attempt()


def test_a_buffer_must_hold_one_element():
    assert place("y").costs("f8", max_buffer=8).traffic
    with pytest.raises(hp.ArgumentError, match="max_buffer=7 can't hold one element of 8 bytes"):
        place("y").explain("f8", max_buffer=7)


@pytest.mark.parametrize(
    ("attempt", "good", "bad"),
    [
        (lambda n: hp.plan((n, 6), ROWS, ROWS), 1, True),
        (lambda n: hp.plan((n, 6), ROWS, ROWS), 1, np.True_),
        (lambda n: hp.plan((n, 6), ROWS, ROWS), 2, 2.0),
        (lambda n: hp.plan((2, 6), ROWS, ROWS, new_shape=(n, 6)), 2, 2.0),
        (lambda n: ROWS.index((n, 6), 0), 2, 2.0),
        (lambda n: ROWS.local_shape((2, 6), n), 1, True),
        (lambda n: place("y").sends(n), 1, 1.0),
        (lambda n: place("y").costs("u1", max_buffer=n), 1, True),
        (lambda n: place(Cyclic("x", block=n)), 1, True),
        (lambda n: boxes(np.s_[:n], np.s_[2:]), 2, 2.0),
        (lambda n: boxes(np.s_[::n]), 1, 1.0),
    ],
)
def test_no_cache_admits_a_bad_value_that_equals_a_good_one(attempt, good, bad):
    attempt(good)
    with pytest.raises(hp.LayoutError):
        attempt(bad)


def test_equal_layouts_fit_the_same_shapes_and_print_alike():
    for layout in (
        Layout(MESH, "x", None),
        Layout(Mesh({np.str_("x"): 2, "y": 3}), np.str_("x"), None, None),
    ):
        assert (layout, repr(layout)) == (ROWS, repr(ROWS))
        assert layout.index(7, 3) == np.s_[4:7,]
    assert Layout(MESH, None).local_shape((), 0) == ()


def test_values_are_immutable_and_equal_however_they_are_written():
    assert Mesh({"x": 2}, ranks=np.array([0, 1])) == Mesh({"x": np.int8(2)})
    assert (
        len({Layout(MESH, "x", None), Layout(MESH, Blocks("x")), Layout(MESH, ["x"], partial=()), ROWS}) == 1
    )
    assert Mesh({"x": 2, "y": 3}) != Mesh({"y": 3, "x": 2})
    with pytest.raises(AttributeError, match=r"can't be changed.\n.*redistribute"):
        ROWS.partial = ("y",)
    with pytest.raises(hp.Error, match="can't be changed"):
        del MESH.ranks
