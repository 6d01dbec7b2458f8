"""tests/stored/format1 and zarr1 are from 3 ranks, and are never rewritten: all releases open them."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from files import assert_holds, on_first

import hpcparallel as hp

pytestmark = pytest.mark.mpi

FOLDER = Path(__file__).parent.parent / "stored" / "format1"
U = np.arange(35, dtype="f4").reshape(5, 7)


@pytest.mark.parametrize("name", ["plain.h5", "compressed.h5", "../zarr1/state.zarr"])
def test_files(name):
    path = FOLDER / name
    assert_holds(hp.load(path, "fields/u"), U)
    assert_holds(hp.load(path, "weights"), U.astype(ml_dtypes.bfloat16))
    assert_holds(hp.load(path, "times"), np.arange(3).astype("M8[s]"))
    assert_holds(hp.load(path, "step"), np.array(7))
    info = hp.info(path, "fields/u")
    assert (info.has_checksums, info.attrs, info.file_attrs) == (True, {"unit": "K"}, {"dt": 0.5})
    assert info.layout == hp.Layout(hp.Mesh({"x": 3}), None, hp.Cyclic("x", block=2))


def test_a_work_directory_that_was_stopped_after_3_steps(world, shared_path):
    on_first(world, lambda: shutil.copytree(FOLDER / "workdir", shared_path / "w"))
    pipe = hp.Pipeline(shared_path / "w", params={"rate": 2.0, "shape": (5, 7)}, quiet=True)
    pipe.stage(lambda _: pytest.fail("this stage is done"), name="start")
    pipe.stage(lambda state: {"u": state["u"] * 2}, name="evolve", steps=5)
    state = pipe.run()
    assert_holds(state["u"], U * 32)
    assert_holds(state["padded"], U)
    assert (state["padded"].halo, state["padded"].boundary) == (((1, 1), (0, 2)), ("constant", "wrap"))
    assert state["table"].tolist() == [0, 1, 2, 3]
    expected = {"list": [None, True, 1.5, "é"], 2: (1j, b"\x01"), "numpy": [np.float32(0.1), np.arange(2)]}
    assert repr(state["notes"]) == repr(expected)


def test_a_work_directory_with_the_optional_parts(world, shared_path):
    """This work directory was written on 2 ranks, and is never rewritten."""
    on_first(world, lambda: shutil.copytree(FOLDER.with_name("format1-parts") / "workdir", shared_path / "w"))
    pipe = hp.Pipeline(shared_path / "w", quiet=True)
    for name in ("start", "make"):
        pipe.stage(lambda _: pytest.fail("this stage is done"), name=name)
    state = pipe.run()
    assert state["u"] is state["u0"]
    assert state["log"] is state["same"]["log"]
    for name, whole in {"u": U, "fortran": U, "stale": U + 100, "pending": 3 * U}.items():
        np.testing.assert_array_equal(state[name].gather(), whole)
    for array, whole in ((state["table"], U), (state["log"][0], U[:2, :3])):
        assert (array.tolist(), array.flags.f_contiguous) == (whole.tolist(), True)
    if world.size > 1 and world.rank == 1:
        assert state["fortran"].local.flags.f_contiguous
        np.testing.assert_array_equal(state["pending"].local, 2 * U)
        np.testing.assert_array_equal(state["stale"].padded[0], np.pad(U[2], 1, "wrap"))
