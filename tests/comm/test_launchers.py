"""Starting a job: interactive shells, vendors, thread levels and Open MPI's slots."""

import os
import sys

import pytest
from jobs import PRELUDE, cli, finish, script_on, start, succeeded

from hpcparallel.comm.runtime import launch
from hpcparallel.comm.runtime.mpi import MPI

SHELL = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 40000}
SIZE = PRELUDE + "if not hp.world().rank: print(hp.world().size)"


def test_the_shell_of_srun_pty_is_no_launcher(tmp_path):
    (tmp_path / "x.py").write_text(SIZE)
    assert succeeded(finish(start([sys.executable, tmp_path / "x.py"], SHELL))).stdout == "1\n"
    assert succeeded(cli("run", "-n", 2, tmp_path / "x.py", env=SHELL)).stdout == "2\n"
    assert succeeded(script_on(2, SIZE, env=SHELL)).stdout == "2\n"


@pytest.mark.parametrize("task", ["SLURM_PROCID=1", "SLURM_PROCID=0 SLURM_TASK_PID=$$"])
def test_lone_tasks_that_such_a_shell_starts_are_still_refused(task):
    job = finish(start(["sh", "-c", f'exec env {task} "$0" -c "$1"', sys.executable, SIZE], SHELL))
    assert "srun started 4 tasks, but each is alone" in job.stderr


@pytest.mark.parametrize(
    ("library", "advice"),
    [
        ("MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)", "--mpi=cray_shasta"),
        ("Intel(R) MPI Library 2021.10 for Linux* OS", "I_MPI_PMI_LIBRARY"),
        ("Open MPI v4.1.4, package: Debian OpenMPI", "--mpi=pmix"),
        ("MPICH Version: 4.0.2\nMPICH CC: icx -I/opt/Intel/include", "--mpi=pmi2."),
    ],
)
def test_the_advice_fits_the_vendor(monkeypatch, library, advice):
    monkeypatch.setattr(MPI, "Get_library_version", lambda: library)
    assert advice in str(launch._mismatch("each task is alone"))


@pytest.mark.parametrize(
    ("ranks", "allocation", "policy"),
    [
        (8, {}, None),
        (9, {}, ":oversubscribe"),
        (2, {}, "none"),
        (2, {"OMP_NUM_THREADS": "1"}, None),
        (20, {"SLURM_TASKS_PER_NODE": "8(x2),4"}, None),
        (16, {"SLURM_TASKS_PER_NODE": "16"}, ":oversubscribe"),
        (2, {"SLURM_TASKS_PER_NODE": "1"}, ":oversubscribe"),
    ],
)
def test_open_mpi_oversubscribes_only_where_it_must(monkeypatch, ranks, allocation, policy):
    monkeypatch.setattr(launch, "_is_open_mpi", lambda: True)
    monkeypatch.setattr(launch, "_physical_cores", lambda: 8)
    monkeypatch.setattr(os, "environ", allocation)
    settings = launch.launch_environment(ranks)
    assert [value for name, value in settings.items() if name.startswith("PRTE")] == [policy] * bool(policy)


@pytest.mark.parametrize(
    ("setting", "env", "level"),
    [
        ("", {}, "MULTIPLE"),
        ("", {"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "FUNNELED"),
        ("thread_level='serialized'", {}, "SERIALIZED"),
        ("threads=False", {}, "SINGLE"),
    ],
)
def test_the_thread_level_is_mpi4pys(tmp_path, setting, env, level):
    source = f"""
        import mpi4py
        mpi4py.rc({setting})
        world = hp.world()
        from mpi4py import MPI
        assert MPI.Query_thread() == MPI.THREAD_{level}
        hp.save("a.h5", {{"u": hp.full((5,), 3, hp.Layout(world.mesh("x"), "x"))}}, wait=False).wait()
        assert hp.load("a.h5", "u").sum() == 15
    """
    succeeded(script_on(2, source, env=env, cwd=tmp_path))


@pytest.mark.parametrize("level", ["funneled", "serialized"])
def test_a_thread_that_the_level_forbids_is_refused(tmp_path, level):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from hpcparallel.comm.runtime.threads import waiting
        world = hp.world()
        other = hp.Group(world.comm)

        def intrude():
            while not waiting:
                time.sleep(0.01)
            try:
                other.send(None, 0)
            finally:
                open(sys.argv[1], "w").close()

        if world.rank == 0:
            with ThreadPoolExecutor() as threads:
                intrusion = threads.submit(intrude)
                world.recv(1)
            print(intrusion.exception())
        else:
            while not os.path.exists(sys.argv[1]):
                time.sleep(0.01)
            world.send(None, 0)
    """
    job = succeeded(script_on(2, source, tmp_path / "tried", env={"MPI4PY_RC_THREAD_LEVEL": level}))
    assert f"MPI runs at THREAD_{level.upper()}" in job.stdout
