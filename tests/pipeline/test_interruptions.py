"""Real jobs, killed and signalled."""

import os
import random
import signal
import sys
import time

import h5py
import pytest
import stencil
from jobs import (
    cli,
    descendants,
    finish,
    kill,
    only_exhaustive,
    python_on,
    start,
    start_cli,
    succeeded,
    wait_for,
)

from hpcparallel.comm.runtime.launch import find_mpiexec
from hpcparallel.pipeline.manifests import Manifest
from hpcparallel.pipeline.workdir import checkpoint_numbers, checkpoint_path


def newest(folder):
    return max(checkpoint_numbers(folder), default=0)


def steps_done(folder):
    return Manifest.read(checkpoint_path(folder, newest(folder))).stages[1].steps


def assert_undisturbed(folder, steps):
    with h5py.File(folder / "result.h5") as file:
        assert file["u"][...].tobytes() == stencil.on_one_process(steps).tobytes()


def test_twenty_kills_change_no_bit(tmp_path, exhaustive):
    rng, in_a_save = random.Random(0), 0
    for attempt in range(20):
        if attempt >= 5 and in_a_save and not exhaustive:
            break
        before, ranks = newest(tmp_path), (2, 1, 3, 1, 2, 4, 1, 2, 3, 7)[attempt % 10]
        job = start([find_mpiexec(), "-n", ranks, sys.executable, stencil.__file__, tmp_path, 10**6, 0])
        try:
            wait_for(lambda before=before: newest(tmp_path) > before)
            time.sleep(rng.uniform(0, 0.05))
            if attempt % 2:
                wait_for(lambda: any(tmp_path.glob(".*.partial")))
        finally:
            kill(job)
            finish(job)
        in_a_save += any(tmp_path.glob(".*.partial"))
    steps = steps_done(tmp_path) + 3
    job = succeeded(python_on(2, stencil.__file__, tmp_path, steps, 0))
    assert_undisturbed(tmp_path, steps)
    assert in_a_save
    assert "Falling back" not in job.stderr
    assert not any(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("number", "whom"),
    [
        (signal.SIGUSR1, "run"),
        only_exhaustive(signal.SIGTERM, "group"),
        only_exhaustive(signal.SIGTERM, "rank"),
    ],
)
def test_a_signal_ends_the_job_with_75_and_it_resumes(tmp_path, number, whom):
    job = start_cli("run", "-n", 3, stencil.__file__, tmp_path, 10**6, 900, 0.01)
    try:
        wait_for(lambda: newest(tmp_path))
        os.kill({"group": -job.pid, "run": job.pid, "rank": descendants(job.pid)[-1]}[whom], number)
    finally:
        stopped = finish(job)
    assert stopped.returncode == 75, stopped.stderr
    assert "stopped after step" in stopped.stderr
    assert "abort" not in stopped.stderr.lower()
    steps = steps_done(tmp_path) + 2
    succeeded(cli("run", "-n", 2, stencil.__file__, tmp_path, steps, 900))
    assert_undisturbed(tmp_path, steps)


def test_a_running_job_blocks_a_second_but_a_killed_one_does_not(tmp_path):
    job = start_cli("run", "-n", 2, stencil.__file__, tmp_path, 10**6, 900, 0.01)
    try:
        wait_for(lambda: newest(tmp_path))
        second = cli("run", stencil.__file__, tmp_path, 2, 900)
    finally:
        job.kill()  # the command alone, whose ranks must follow it
        finish(job)
    assert second.returncode
    assert "Another job is running" in second.stderr
    succeeded(cli("run", stencil.__file__, tmp_path, 2, 900))
    assert_undisturbed(tmp_path, 2)
