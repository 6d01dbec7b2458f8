"""Jobs on two network namespaces, so that the path between nodes runs for real."""

import os
import re
import signal
import sys

import h5py
import numpy as np
import pytest
import stencil
from jobs import PRELUDE, ROOT, descendants, finish, start, succeeded, wait_for
from scipy import ndimage

from hpcparallel import demo
from hpcparallel.comm.runtime.mpi import library_version

pytestmark = pytest.mark.slow

NO_NAMESPACES = 77


def start_on_two_nodes(ranks, *arguments):
    return start([ROOT / "scripts/two-nodes", ranks, sys.executable, *arguments])


def on_two_nodes(ranks, *arguments):
    return finish(start_on_two_nodes(ranks, *arguments), timeout=120)


@pytest.fixture(scope="module", autouse=True)
def _nodes_can_be_made():
    if "MPICH" not in library_version():
        pytest.skip("scripts/two-nodes needs MPICH")
    if (job := on_two_nodes(2, "-c", "")).returncode == NO_NAMESPACES:
        pytest.skip(job.stderr)


def test_each_node_has_its_own_name_memory_and_network():
    source = """
world = hp.world()
assert (os.uname().nodename, world.node_size) == (f"node{world.rank // 2 + 1}", 2)
memory = world.allgather(os.stat("/dev/shm").st_dev)
assert memory[0] == memory[1] != memory[2] == memory[3]
assert world.broadcast(np.ones(1 << 20)).sum() == 1 << 20
(received,) = [int(line.split()[1]) for line in open("/proc/net/dev") if "eth0" in line]
assert world.rank < 2 or received >= 8 << 20
"""
    succeeded(on_two_nodes(4, "-c", PRELUDE + source))


def test_the_demo(tmp_path):
    succeeded(on_two_nodes(4, "-m", "hpcparallel", "demo", "--workdir", tmp_path))
    volume = np.fromfunction(demo.shells, demo.BUILT_IN_SHAPE).astype("f4")
    with h5py.File(tmp_path / "result.h5") as file:
        np.testing.assert_array_equal(file["smoothed"][...], ndimage.gaussian_filter(volume, 2))


def test_doctor_tells_a_shared_folder_from_one_that_each_node_has(tmp_path):
    doctor = ("-m", "hpcparallel", "doctor", "--path")
    assert f"Checkpoints are safe in {tmp_path}.\n" in succeeded(on_two_nodes(4, *doctor, tmp_path)).stdout
    job = on_two_nodes(2, *doctor, "/dev/shm")
    assert (job.returncode, "Checkpoints are NOT safe" in job.stdout) == (1, True)


def test_a_stopped_pipeline_resumes_on_other_ranks(tmp_path):
    job = start_on_two_nodes(4, stencil.__file__, tmp_path, 10**6, 900, 0.01)
    try:
        wait_for((tmp_path / "checkpoint-000001.h5").exists)
        os.kill(descendants(job.pid)[-1], signal.SIGUSR1)
    finally:
        stopped = finish(job)
    assert stopped.returncode == 75, stopped.stderr
    steps = int(re.search(r"stopped after step (\d+)", stopped.stderr)[1]) + 5
    assert "resuming" in succeeded(on_two_nodes(3, stencil.__file__, tmp_path, steps, 900)).stderr
    with h5py.File(tmp_path / "result.h5") as file:
        assert file["u"][...].tobytes() == stencil.on_one_process(steps).tobytes()
