"""A tensor's shape, dtype and layout are read-only, and equal dtypes behave alike."""

import numpy as np
import pytest

import hpcparallel as hp

pytestmark = pytest.mark.mpi

WHOLE = np.arange(42.0).reshape(7, 6)
FIELDS = [("a", "u1"), ("b", "f8"), ("c", np.dtype([("d", "u1"), ("e", "i4")]), 2)]


@pytest.mark.parametrize(
    ("name", "remedy"),
    {
        "layout": "redistribute",
        "shape": "reshape.*redistribute",
        "group": "redistribute",
        "dtype": "astype",
        "device": r"t\.to",
        "flat": r"t\[...\]",
        "imag": r"t\[...\]",
        "halo": "with_halo",
        "boundary": "with_halo",
    }.items(),
)
def test_assignment_is_refused_with_the_right_call(world, name, remedy):
    t = hp.distribute(WHOLE, hp.Layout(world.mesh("x"), "x"))
    for each in [t.with_halo(1)] + [t] * (remedy != "with_halo"):
        with pytest.raises(AttributeError, match=remedy):
            setattr(each, name, 1)
        with pytest.raises(AttributeError, match=remedy):
            delattr(each, name)
        np.testing.assert_array_equal(each.gather(), WHOLE)


def test_values_and_a_programs_own_names_can_be_assigned(world):
    h = hp.distribute(WHOLE, hp.Layout(world.mesh("x"), "x")).with_halo(1)
    h.padded += 1
    h.label = "heat"
    assert h.label == "heat"
    np.testing.assert_array_equal(h.gather(), WHOLE + 1)


@pytest.mark.parametrize("name", ["shape", "dtype", "strides"])
def test_a_device_tensor_keeps_its_form(name):
    with pytest.raises(AttributeError, match="from_address"):
        setattr(hp.DeviceTensor.from_host(WHOLE, "cpu"), name, (700, 6))


@pytest.mark.parametrize("kind", [np.void, np.record])
def test_an_aligned_structure_reaches_ranks_that_passed_no_block(world, kind):
    whole = np.zeros(5, np.dtype((kind, np.dtype(FIELDS, align=True))))
    whole["b"] = range(5)
    first, rows = hp.Layout(hp.Mesh({"x": 1}), "x"), hp.Layout(world.mesh("x"), "x")
    block = whole if world.rank == 0 else None
    for t in (hp.from_local(block, first), hp.distribute(block, first, root=0)):
        assert t.dtype.isalignedstruct
        np.testing.assert_array_equal(t.redistribute(rows).gather(), whole, strict=True)
        assert np.concatenate([t, t]).gather()["b"].tolist() == [*range(5)] * 2


def test_ranks_may_declare_one_structure_in_different_ways(world):
    aligned = np.dtype([("p", "u1"), ("q", "f4")], align=True)
    spelled = np.dtype({"names": ["p", "q"], "formats": ["u1", "f4"], "offsets": [0, 4]})
    t = hp.distribute(np.ones(9, spelled if world.rank else aligned), hp.Layout(world.mesh("x"), "x"))
    assert t[1:].gather().tolist() == [(1, 1.0)] * 8
