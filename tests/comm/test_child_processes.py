"""Ranks that fork, use multiprocessing and run other programs."""

import os
import re
import signal
import textwrap
from pathlib import Path

import pytest
import signalled_job
from jobs import PRELUDE, cli, descendants, finish, only_exhaustive, script_on, start_cli, succeeded, wait_for


def write(folder, source):
    (folder / "job.py").write_text(PRELUDE + "import multiprocessing, subprocess\n" + textwrap.dedent(source))
    return "job.py"


@pytest.mark.parametrize(
    ("method", "pools"), [("fork", 20), only_exhaustive("spawn", 2), only_exhaustive("forkserver", 2)]
)
def test_pools_in_a_stage(tmp_path, method, pools):
    source = f"""
        world = hp.world()
        pipe = hp.Pipeline("work")

        def square(number):
            return number * number

        @pipe.stage(steps={pools})
        def work(state):
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                assert pool.map(square, range(4)) == [0, 1, 4, 9]
            if "{method}" == "fork":  # these are told to end before they have begun
                worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
                worker.start(), worker.terminate(), worker.join()
            return {{"total": state.get("total", 0) + world.allreduce(1)}}

        if __name__ == "__main__":
            assert pipe.run()["total"] == 2 * {pools}
    """
    succeeded(cli("run", "-n", 2, write(tmp_path, source), cwd=tmp_path, timeout=60))


@pytest.mark.parametrize("first", ["hpcparallel", only_exhaustive("mpi4py")])
def test_a_forked_child_ends_alone_with_its_own_status(tmp_path, first):
    source = f"""
        if "{first}" == "mpi4py":
            from mpi4py import MPI
        world, pipe = hp.world(), hp.Pipeline("work")
        ends = {{"sys.exit(0)": 0, "sys.exit(3)": 3, "1 / 0": 1, "world.barrier()": 1}}
        if "{first}" == "hpcparallel":
            ends["raise SystemExit(4)"] = 4

        def fork(state):
            for end, status in ends.items():
                if not (child := os.fork()):
                    exec(end)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, end
                assert world.allreduce(1) == 2

        fork(None)
        pipe.stage(fork)
        pipe.run()
    """
    job = succeeded(cli("run", "-n", 2, write(tmp_path, source), cwd=tmp_path, timeout=60))
    assert "forked from a rank" in job.stderr
    assert "ending the job" not in job.stderr


@pytest.mark.exhaustive
def test_a_program_that_a_rank_starts_is_a_job_of_its_own(tmp_path):
    (tmp_path / "size.py").write_text(PRELUDE + "if not hp.world().rank: print(hp.world().size)")
    source = """
        import subprocess
        from hpcparallel.comm.runtime.launch import find_mpiexec
        world, command = hp.world(), [sys.executable, "-m", "hpcparallel", "run"]

        def output(*words, **options):
            return subprocess.check_output(words, stdin=subprocess.DEVNULL, **options).split()[-1]

        assert output(sys.executable, "size.py", env=dict(os.environ)) == b"1"
        if world.rank == 0:
            plain = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
            assert output(sys.executable, "-c", plain, close_fds=False) == b"1"
            assert output(*command, "size.py") == b"1"
            assert [output(*command, "-n", n, "size.py") for n in "23"] == [b"2", b"3"]
            assert output(find_mpiexec(), "-n", "2", sys.executable, "size.py") == b"2"
        assert world.allreduce(1) == 2
    """
    succeeded(script_on(2, source, cwd=tmp_path))


def is_in_a_rank(pid):
    return re.search(rb"\bPMIX?_RANK=", Path(f"/proc/{pid}/environ").read_bytes())


@pytest.mark.parametrize(
    ("work", "steps_kept"),
    [
        only_exhaustive("in_subprocess()", 1),
        only_exhaustive("world.rank or in_subprocess()", 1),
        ("world.recv(0) if world.rank else in_subprocess()", 1),
        ("world.rank or in_pool('fork')", 2),
        only_exhaustive("world.rank or in_pool('spawn')", 2),
    ],
)
def test_usr1_that_reaches_children_too_gives_75(tmp_path, work, steps_kept):
    job = start_cli("run", "-n", 2, signalled_job.__file__, work, cwd=tmp_path)
    try:
        wait_for(lambda: len(list(tmp_path.glob("ready*"))) == (1 if "world.rank" in work else 2))
        for pid in reversed(list(filter(is_in_a_rank, descendants(job.pid)))):
            os.kill(pid, signal.SIGUSR1)
        (tmp_path / "signalled").touch()
    finally:
        stopped = finish(job)
    assert stopped.returncode == 75, stopped.stderr
    assert ("SIGUSR1" in stopped.stderr) == (steps_kept == 1)
    resumed = succeeded(cli("run", "-n", 2, signalled_job.__file__, "pass", cwd=tmp_path))
    assert f"resuming after step {steps_kept} " in resumed.stderr


def test_a_failure_after_a_call_of_stop_is_still_a_failure(tmp_path):
    source = """
        pipe = hp.Pipeline("work")
        pipe.stage(lambda state: pipe.stop() or 1 / 0, name="divide")
        pipe.run()
    """
    assert "uncaught" in script_on(2, source, cwd=tmp_path).stderr
