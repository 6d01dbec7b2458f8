"""Sharing a node's cores and memory among its ranks."""

import os

import pytest
from networks import chain

import hpcparallel as hp
from hpcparallel.split.runtime import resources
from hpcparallel.split.runtime.resources import threads_among

NODE = list(range(16))


@pytest.mark.parametrize(
    ("cores", "neighbours", "usable", "ranks", "threads"),
    [
        (NODE, [NODE], 16, 1, 16),
        (NODE, [NODE] * 3, 16, 3, 5),
        (NODE, [NODE] * 20, 16, 20, 1),
        (NODE[:4], [NODE[:4], NODE[4:8]], 16, 2, 4),  # bound to cores
        (NODE[:8], [NODE[:8], NODE[:8], NODE[8:]], 16, 3, 4),  # bound to sockets
        (NODE, [NODE] * 2, 4.5, 2, 2),  # a container's quota
        (NODE, [NODE] * 2, 16, 8, 2),  # a subgroup of a larger job
    ],
)
def test_a_ranks_threads(cores, neighbours, usable, ranks, threads):
    assert threads_among(cores, neighbours, usable, ranks) == threads


def test_the_limits_of_a_control_group_count(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": "9000",
        "memory.stat": "file 5000\nanon 1000",
        "cpu.max": "250 100",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_cgroups", lambda _: [tmp_path])
    assert (min(resources._free_bytes()), list(resources._cpu_quotas())) == (8000, [2.5])


@pytest.mark.mpi
def test_ranks_do_not_oversubscribe_their_node(world, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = set().union(*world.comm.allgather(os.sched_getaffinity(0)))
    assert world.comm.allreduce(hp.SplitModel(chain([1, 1])).threads) <= max(len(cores), world.size)
    assert hp.SplitModel(chain([1, 1]), threads=1 + world.rank % 2).threads == 1 + world.rank % 2
