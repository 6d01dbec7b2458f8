"""`hpcparallel run` with --trace and -m, and what a failing job keeps."""

import json
import pstats
import textwrap

import pytest
from jobs import PRELUDE, cli, finish, kill, only_exhaustive, python_on, start_cli, succeeded, wait_for

from hpcparallel.cli import main

START = """
world = hp.world()
t = hp.ones((6, 6), hp.Layout(world.mesh("x"), "x"))
"""


def write_job(folder, source):
    (folder / "job.py").write_text(PRELUDE + START + textwrap.dedent(source))


def calls_in(path):
    lanes = {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event.get("cat") == "call":
            lanes.setdefault(event["pid"], []).append(event["name"] + "..." * ("unfinished" in event["args"]))
    return lanes


@pytest.mark.parametrize("ranks", [only_exhaustive(1), 2])
def test_a_traced_script_runs_as_it_would_without(tmp_path, ranks):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/neighbour.py").write_text("")
    source = """
        import atexit, neighbour
        atexit.register(lambda: sys.modules["__main__"].total)
        os.chdir("src")
        if not os.fork():
            total = t.copy()
            sys.exit()
        os.wait()
        if (total := t.sum()) and world.rank == 0:
            print(total, __name__, sys.argv)
    """
    write_job(tmp_path / "src", source)
    arguments = "--trace", "t.json", "--plot", "t.png", "src/job.py", "-n", "--trace"
    job = succeeded(cli("run", "-n", ranks, *arguments, cwd=tmp_path))
    assert job.stdout == "36.0 __main__ ['src/job.py', '-n', '--trace']\n"
    assert "Traceback" not in job.stderr
    assert job.stderr.count("Traced") == 1
    assert calls_in(tmp_path / "t.json") == {rank: ["mesh", "ones", "sum"] for rank in range(ranks)}
    assert sorted(each.name for each in tmp_path.iterdir()) == ["src", "t.json", "t.png"]


@pytest.mark.parametrize(
    "failure",
    ["1 / 0", "os.kill(os.getpid(), 9)", only_exhaustive("sys.exit(3)"), only_exhaustive("sys.exit(0)")],
)
def test_a_failing_job_keeps_all_ranks_calls(tmp_path, failure):
    source = f"""
        t.sum()
        if world.rank == 1:
            time.sleep(0.5)
            {failure}
        t.gather()
    """
    write_job(tmp_path, source)
    job = cli("run", "-n", 2, "--trace", "t.json", "job.py", cwd=tmp_path)
    assert job.returncode == 3 if "exit(3)" in failure else job.returncode
    assert job.stderr.count("Traced") == 1
    lanes = calls_in(tmp_path / "t.json")
    assert lanes[1] == lanes[0][:3] == ["mesh", "ones", "sum"]
    assert lanes[0][3:] in (["gather..."], ["gather"] * ("exit" in failure))
    assert not (tmp_path / "t.json.parts").exists()


def test_a_rank_that_fails_in_the_block_writes_the_trace_itself(tmp_path):
    source = """
        with hp.trace("t.json"):
            t.sum()
            time.sleep(0.5 * world.rank)
            assert world.rank == 0
            t.gather()
    """
    write_job(tmp_path, source)
    job = python_on(2, "job.py", cwd=tmp_path)
    assert "Unfinished on rank 0: gather, at job.py:" in job.stderr
    assert calls_in(tmp_path / "t.json") == {0: ["sum", "gather..."], 1: ["sum"]}


def test_a_job_that_hangs_and_is_killed_can_be_read(tmp_path, capsys):
    source = """
        t.sum()
        if world.rank == 1:
            time.sleep(0.5)
            open("stuck", "w")
            time.sleep(100)
        world.barrier()
    """
    write_job(tmp_path, source)
    job, path = start_cli("run", "-n", 2, "--trace", "t.json", "job.py", cwd=tmp_path), tmp_path / "t.json"
    try:
        wait_for((tmp_path / "stuck").exists)
        assert "hpcparallel trace FILE" in json.loads(path.read_text())["traceEvents"][0]["name"]
        assert main(["trace", str(path)]) == 0
    finally:
        kill(job)
        finish(job)
    assert "Unfinished on rank 0: barrier" in capsys.readouterr().out
    with (tmp_path / "t.json.parts/1.keys").open("ab") as file:  # as a crash of its node may leave it
        file.write(b'["ca\0\0\xff')
    assert main(["trace", f"{path}.parts/", "--plot", str(tmp_path / "t.png")]) == 0
    assert calls_in(path) == {0: ["mesh", "ones", "sum", "barrier..."], 1: ["mesh", "ones", "sum"]}
    assert (tmp_path / "t.png").exists()


@pytest.mark.parametrize("tracing", [(), only_exhaustive(("--trace", "t.json"))])
def test_a_module_runs_on_every_rank(tmp_path, tracing):
    write_job(tmp_path, "t.sum()")
    profiled = succeeded(
        cli("run", "-n", 2, *tracing, "-m", "cProfile", "-s", "tottime", "job.py", cwd=tmp_path)
    )
    assert profiled.stdout.count("function calls") == 2
    succeeded(cli("run", *tracing, "-m", "cProfile", "-o", "job.prof", "job.py", cwd=tmp_path))
    assert "ones" in pstats.Stats(str(tmp_path / "job.prof")).get_stats_profile().func_profiles
    test = "import hpcparallel as hp\ndef test_sum():\n    assert hp.world().allreduce(1) == 2\n"
    (tmp_path / "test_it.py").write_text(test)
    tested = succeeded(cli("run", "-n", 2, *tracing, "-m", "pytest", "-q", "-k", "sum", cwd=tmp_path))
    assert tested.stdout.count("1 passed") == 2
    if tracing:
        assert calls_in(tmp_path / "t.json") == {0: ["allreduce"], 1: ["allreduce"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 2 -m absent.module", "no module named 'absent.module'"),
        ("run -n 2 -m absent.py", "leave out -m"),
        ("run -n 2 --plot t.png job.py", "Give --trace"),
        ("run -n 2 --trace other.py job.py", "would overwrite other.py"),
        ("trace t.json", "nothing to merge"),
    ],
)
def test_bad_arguments_give_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path, "")
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


def test_a_trace_that_cannot_be_written_stops_the_job_before_it_starts(tmp_path):
    write_job(tmp_path, "print('ran')")
    job = cli("run", "-n", 2, "--trace", "missing/t.json", "job.py", cwd=tmp_path)
    assert job.returncode == 1
    assert "Can't write missing/t.json" in job.stderr
    assert "Traceback" not in job.stderr
    assert "ran" not in job.stdout
