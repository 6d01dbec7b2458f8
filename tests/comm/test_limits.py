"""Sizes past 32 bits, and runs long enough to show a leak."""

import gc
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcparallel as hp

pytestmark = pytest.mark.mpi

PATTERN = np.arange(251, dtype="u1")  # a prime period, so that a shift by a power of two shows


def patterned(length, start=0):
    return np.tile(np.roll(PATTERN, -start % 251), length // 251 + 1)[:length]


def assert_patterned(array, length):
    assert array.shape == (length,)
    for at in range(0, length, 1 << 26):
        assert np.array_equal(array[at : at + (1 << 26)], patterned(min(1 << 26, length - at), at))


def on(world, ranks):
    if world.size != ranks:
        pytest.skip(f"runs on {ranks} ranks")


@pytest.mark.slow
def test_more_than_2_gib_is_sent_broadcast_saved_and_loaded(world, shared_path):
    on(world, 2)
    length = 2**31 + 1
    data = patterned(length) if world.rank == 0 else None
    if world.rank == 0:
        world.send(data, 1)
    else:
        assert_patterned(world.recv(0), length)
    assert_patterned(world.broadcast(data), length)
    first, second = (hp.Layout(hp.Mesh({"x": 1}, ranks=[rank])) for rank in range(2))
    t = hp.from_local(data if world.rank == 0 else np.empty(0, "u1"), first, shape=(length,))
    hp.save(shared_path / "big.h5", {"t": t})
    del t, data
    loaded = hp.load(shared_path / "big.h5", "t", second)
    if world.rank == 1:
        assert_patterned(loaded.local, length)
        with h5py.File(shared_path / "big.h5") as file:
            assert_patterned(file["t"], length)
        (shared_path / "big.h5").unlink()


@pytest.mark.slow
def test_only_the_last_offset_of_a_gather_overflows(world):
    on(world, 3)
    length = int(1.1 * 2**30)
    piece = patterned(length, world.rank * length)
    gathered = world.gather(piece, root=1)
    if world.rank == 1:
        assert_patterned(gathered, 3 * length)
    del gathered
    assert_patterned(world.allgather(piece), 3 * length)


def resources():
    gc.collect()
    resident = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resident / 1024, len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("steps", [2_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_run_leaks_nothing(world, steps):
    """MPICH would run out of communicators in this run, unless they are freed."""
    on(world, 2)
    mesh = world.mesh("x")
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
    t = hp.zeros((6, 6), rows)

    def run(count):
        for step in range(count):
            t.redistribute(columns)
            if step % 50 == 0:
                with world.subgroup([1, 0]) as group:
                    hp.zeros((300, 300), rows, group=group).redistribute(columns)
                    group.allreduce(np.ones(3, "f2"))

    run(steps // 2)
    memory, files = resources()
    run(steps)
    memory_after, files_after = resources()
    assert memory_after < memory + 4
    assert files_after <= files  # What earlier tests left may be closed meanwhile.
