"""A series is whole at every moment of a write, and goes on from there."""

import os
import shutil
import signal
import xml.etree.ElementTree as ET

import h5py
import numpy as np
import pytest
from files import on_first
from jobs import cli, only_exhaustive, script_on, succeeded

import hpcparallel as hp


def by_h5py(folder):
    """Return each frame's time and value."""
    if not (folder / "series.h5").exists():
        return []
    with h5py.File(folder / "series.h5") as file:
        return list(zip(file["#time"][...].tolist(), file["u"][...].ravel().tolist(), strict=True))


def by_xdmf(folder):
    frames = []
    if (folder / "series.xdmf").exists():
        for grid in ET.parse(folder / "series.xdmf").findall("Domain/Grid/Grid"):
            path, name = grid.find("Attribute/DataItem").text.split(":")
            with h5py.File(folder / path) as file:
                frames.append((float(grid.find("Time").get("Value")), file[name][0]))
    return frames


def write(folder, index, time, value):
    hp.Series(folder).write(index, {"u": np.array([value])}, time=time)


BEFORE = [(1, 10), (3, 30)]
CHANGES = {
    "first": ([], lambda folder: write(folder, 1, 1, 10), [(1, 10)]),
    "append": (BEFORE, lambda folder: write(folder, 4, 4, 40), [*BEFORE, (4, 40)]),
    "insert": (BEFORE, lambda folder: write(folder, 2, 2, 20), [(1, 10), (2, 20), (3, 30)]),
    "replace": (BEFORE, lambda folder: write(folder, 1, 1, 11), [(1, 11), (3, 30)]),
    "new time": (BEFORE, lambda folder: write(folder, 1, 1.5, 11), [(1.5, 11), (3, 30)]),
    "truncate": (BEFORE, lambda folder: hp.Series(folder).truncate(2), [(1, 10)]),
}


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name", ["append", "new time", *map(only_exhaustive, ["first", "insert", "replace", "truncate"])]
)
def test_each_state_that_a_kill_could_leave(world, shared_path, monkeypatch, name):
    (before, change, after), folder, copies = CHANGES[name], shared_path / "live", []
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # It is slow, and only a loss of power needs it.
    for time, value in before:
        write(folder, time, time, value)

    def copying_first(call):
        def wrapper(*arguments, **options):
            copies.append(shared_path / str(len(copies)))
            shutil.copytree(folder, copies[-1])
            return call(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        if world.rank == 0:
            folder.mkdir(exist_ok=True)
            for owner, call in [(os, "replace"), (os, "link"), (os, "unlink"), (h5py.Dataset, "resize")]:
                patch.setattr(owner, call, copying_first(getattr(owner, call)))
        change(folder)
    seen = []
    for copy in [*on_first(world, lambda: copies), folder]:
        seen.append(found := by_h5py(copy))
        assert found in (before, after)
        assert by_xdmf(copy) in (before, found)
        write(copy, 9, 9, 90)
        assert by_h5py(copy) == by_xdmf(copy) == [*found, (9, 90)]
    assert (seen[0], seen[-1]) == (before, after)


JOB = """
world = hp.world()
rows, series = hp.Layout(world.mesh("x"), "x"), hp.Series("frames")
pipe = hp.Pipeline("work", every_seconds=None, quiet=True)
pipe.stage(lambda state: {"u": hp.arange(50.0, layout=rows)}, name="start")

@pipe.stage(layouts={"u": rows}, steps=6)
def advance(state):
    if state.step == int(sys.argv[1]):
        os.pwrite = lambda *_: os.kill(os.getpid(), 9)
    series.write(10 * state.step, {"u": state["u"], "ranks": world.size}, time=state.step / 4)
    return {"u": state["u"] + 1}

pipe.run()
"""


@pytest.mark.exhaustive
def test_a_killed_pipeline_resumes_on_another_rank_count(tmp_path):
    whole = np.arange(50.0) + np.arange(6)[:, None]
    for ranks, fatal_step, count in [(2, 4, 4), (1, 2, 4), (3, -1, 6)]:
        job = script_on(ranks, JOB, fatal_step, cwd=tmp_path, env={"HDF5_USE_FILE_LOCKING": "TRUE"})
        assert (job.returncode in (signal.SIGKILL, 128 + signal.SIGKILL)) == (fatal_step > 0), job.stderr
        with h5py.File(tmp_path / "frames" / "series.h5") as file:
            np.testing.assert_array_equal(file["u"], whole[:count])
            np.testing.assert_array_equal(file["#time"], np.arange(count) / 4)
            assert file["ranks"][...].tolist() == ([1, 1, 2, 2] if ranks == 1 else [ranks] * count)
    assert list(tmp_path.rglob("*.partial")) == []
    assert "frames:u" in succeeded(cli("verify", "frames", cwd=tmp_path)).stdout
    (tmp_path / "frames" / "frames" / "000030.h5").unlink()
    listed = succeeded(cli("inspect", "frames:u", cwd=tmp_path, env={"COLUMNS": 300})).stdout
    assert "(6, 50)" in listed
    assert "index 30 is missing" in listed
