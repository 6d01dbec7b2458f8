"""Whole jobs that go wrong. Each must end soon, with a failing status and a message that names the cause."""

import re
import signal
import sys

import pytest
from jobs import PRELUDE, finish, only_exhaustive, script_on, start, succeeded

from hpcparallel.comm.runtime.mpi import library_version

START = "world = hp.world()\n"


def failure_of(source, ranks=3, **env):
    job = script_on(ranks, START + source, env=env, timeout=30)
    assert job.returncode, job.stdout + job.stderr
    return job


@pytest.mark.parametrize(
    ("last_rank", "others", "told"),
    [
        ("1 / 0", "world.barrier()", ["ZeroDivisionError", "on rank 2"]),
        ("1 / 0", "world.comm.Barrier()", ["ZeroDivisionError", "on rank 2"]),
        ("sys.exit(1)", "world.allreduce(1)", ["rank 2", "status 1"]),
        ("sys.exit(1)", "time.sleep(100)", ["rank 2 exited with status 1"]),
        ("raise SystemExit(1)", "world.barrier()", ["rank 2 has finished", "barrier"]),
        ("pass", "world.broadcast(1)", ["rank 2 has finished", "broadcast"]),
        ("pass", "world.recv(2)", ["rank 2 finished", "a message with tag 0"]),
        ("pass", "world.send(np.zeros(1 << 20), 2)", ["rank 2 finished"]),
        ("world.barrier()", "world.allreduce(1)", ["rank 2: barrier", "ranks 0, 1: allreduce"]),
    ],
)
def test_one_rank_goes_its_own_way(last_rank, others, told):
    job = failure_of(f"if world.rank == 2:\n    {last_rank}\nelse:\n    {others}")
    assert all(words in job.stderr for words in told), job.stderr


def test_a_rank_that_leaves_a_subgroup_is_noticed():
    job = failure_of("pair = world.subgroup([2, 0])\nif world.rank == 0:\n    pair.barrier()")
    assert "has finished and left" in job.stderr


def test_a_neighbour_that_leaves_a_halo_loop_is_noticed():
    job = failure_of(
        "h = hp.zeros((9, 4), hp.Layout(world.mesh('x'), 'x')).with_halo(1)\n"
        "for _ in range(3 if world.rank == 2 else 9):\n    h.update_halo()"
    )
    assert "rank 2 finished" in job.stderr


def test_a_slow_rank_is_waited_for_until_the_timeout():
    source = "time.sleep({} * world.rank)\nworld.barrier()"
    patient = succeeded(script_on(2, START + source.format(2.2), env={"HPCPARALLEL_TIMEOUT": 3.6}))
    assert "rank 0 has waited 2 s for the other ranks in barrier" in patient.stderr
    job = failure_of(source.format(100), 2, HPCPARALLEL_TIMEOUT=2)
    assert "rank 0 timed out after 2 s waiting for the other ranks in barrier" in job.stderr


def test_ranks_may_finish_at_different_times_with_messages_unread():
    source = "world.send('unread', 0)\nworld.irecv(hp.ANY, 5)\ntime.sleep(world.rank / 2)"
    assert succeeded(script_on(3, START + source)).stderr == ""


def test_a_job_may_finalize_mpi_itself():
    succeeded(script_on(2, START + "world.barrier()\nfrom mpi4py import MPI\nMPI.Finalize()"))


def test_without_checks_results_are_the_same():
    source = (
        "whole = np.arange(35.0).reshape(5, 7)\nmesh = world.mesh('x')\n"
        "t = hp.distribute(whole, hp.Layout(mesh, 'x')).redistribute(hp.Layout(mesh, None, 'x'))\n"
        "assert (t.gather() == whole).all() and t.sum() == whole.sum()"
    )
    succeeded(script_on(3, START + source, env={"HPCPARALLEL_CHECK": 0}))


def test_the_status_of_a_caught_exit_can_be_changed():
    source = "try:\n    sys.exit({})\nexcept SystemExit as end:\n    end.code = {}\n    raise\n"
    succeeded(script_on(2, START + source.format(5, 0)))
    job = failure_of("world.rank or time.sleep(100)\n" + source.format(0, 5), 2)
    assert "rank 1 exited with status 5" in job.stderr


def test_values_left_in_a_channel_fail_the_job():
    job = failure_of(
        "channel = world.channel([0], [1, 2])\n"
        "if world.rank == 0:\n    with channel:\n        for number in range(20): channel.put(number)\n"
        "elif world.rank == 1:\n    next(channel)\n"
        "else:\n    print(len(list(channel)), flush=True)"
    )
    assert re.search(rf"hpcparallel: {19 - int(job.stdout.split()[0])} values? .* never taken", job.stderr)


def test_a_stop_keeps_its_status_with_values_in_a_channel(tmp_path):
    source = f"""channel, pipe = world.channel([0], [1]), hp.Pipeline({str(tmp_path)!r})
world.rank or channel.put("for after the pipeline")
pipe.stage(lambda state: pipe.stop(), name="stop", steps=2)
pipe.run()"""
    assert failure_of(source, 2).returncode == 75


@pytest.mark.skipif("MPICH" not in library_version(), reason="Open MPI has room for too many to try")
@pytest.mark.parametrize("others", [0, only_exhaustive(1), only_exhaustive(2)])
def test_one_subgroup_too_many_is_refused_on_all_ranks(others):
    source = f"""
        from mpi4py import MPI
        world, groups = hp.world(), []
        held = [world.comm.Dup() for _ in range({others})]
        try:
            while True:
                groups.append(world.subgroup([0]))
        except hp.ArgumentError as error:
            assert "Close the groups" in str(error) and isinstance(error, MPI.Exception)
        assert len(set(world.allgather(len(groups)))) == 1
        for group in filter(None, groups[:5]):
            group.close()
        assert world.subgroup([0, 1]).allreduce(1) == 2
    """
    succeeded(script_on(2, source))


def test_a_guest_installs_nothing():
    source = (
        "from mpi4py import MPI\nbefore = sys.excepthook, sys.exit\n"
        "assert hp.Group(MPI.COMM_WORLD).allreduce(1) == 2\nassert before == (sys.excepthook, sys.exit)"
    )
    succeeded(script_on(2, source))


@pytest.mark.parametrize("name", ["HPCPARALLEL_TIMEOUT", "HPCPARALLEL_CHECK"])
def test_a_setting_that_makes_no_sense_is_named(name):
    assert f"{name} must be" in failure_of("", 1, **{name: "soon"}).stderr


def alone(source, **env):
    return finish(start([sys.executable, "-c", PRELUDE + source], env))


def test_a_step_of_lone_ranks_is_refused_but_a_plain_process_in_an_allocation_runs():
    job = alone(START, SLURM_STEP_NUM_TASKS=4)
    assert job.returncode
    assert "srun started 4 tasks, but each is alone" in job.stderr
    assert "srun --mpi=pmi" in job.stderr
    succeeded(alone(START, SLURM_NTASKS=4, SLURM_JOB_ID=1))


def test_usr1_ends_a_job_that_has_no_pipeline():
    job = alone(f"{START}os.kill(os.getpid(), {signal.SIGUSR1:d})\ntime.sleep(1)")
    assert job.returncode == -signal.SIGUSR1


def test_importing_and_planning_start_no_mpi():
    source = "x = hp.Mesh({'x': 4})\nhp.plan((8, 8), hp.Layout(x, 'x'), hp.Layout(x)).explain()\n"
    succeeded(alone(source + "assert 'mpi4py.MPI' not in sys.modules"))


def test_bfloat16_is_loaded_when_a_rank_first_meets_it():
    source = """
        hp.Pipeline, hp.save
        assert "ml_dtypes" not in sys.modules
        world = hp.world()
        if world.rank == 0:
            t = hp.full((2,), 1.5, hp.Layout(hp.Mesh({"x": 1})), group=world.subgroup([0]))
            world.send(t.astype("bfloat16").local, 1)
        else:
            world.subgroup([0])
            got = world.recv(0)
            assert (got.dtype.name, got.tolist()) == ("bfloat16", [1.5, 1.5])
    """
    succeeded(script_on(2, source))
