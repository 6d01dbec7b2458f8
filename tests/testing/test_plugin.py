"""The pytest plugin, run on small projects as a user would run it."""

import json
import os
import signal
import sys
import textwrap
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from jobs import finish, only_exhaustive, python_on, start, succeeded, wait_for

PLUGIN = ("-m", "pytest", "-p", "hpcparallel.testing")
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "COLUMNS": 200}
WITH_PYTEST_MPI = ("-p", "pytest_mpi")


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        prelude = "import os, sys, time, warnings\nimport pytest\n" if name.endswith(".py") else ""
        (self.folder / name).write_text(prelude + textwrap.dedent(text))

    def start(self, *arguments, env=None):
        command = [sys.executable, *PLUGIN, "--junitxml=out.xml", "--basetemp=tmp", *arguments]
        return start(command, ALONE | (env or {}), self.folder)

    def run(self, *arguments, env=None):
        return finish(self.start(*arguments, env=env), 120)

    def selects(self, *arguments):
        lines = succeeded(self.run("--collect-only", "-q", *arguments)).stdout.splitlines()
        return [line.partition("::")[2] for line in lines if "::" in line]

    def cases(self):
        return {case.get("name"): case for case in ET.parse(self.folder / "out.xml").iter("testcase")}

    def outcomes(self):
        return {name: outcome_of(case) for name, case in self.cases().items()}

    def text_of(self, name):
        case = self.cases()[name]
        return "".join([*case.itertext(), *(child.get("message", "") for child in case)])


def outcome_of(case):
    for child in case:
        if child.tag in ("failure", "error", "skipped"):
            return "xfailed" if child.get("type") == "pytest.xfail" else child.tag
    return "passed"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_ordinary_outcomes_come_from_one_job_for_each_rank_count(project):
    project.write("pytest.ini", "[pytest]\nmpi_ranks = 1,3\naddopts = --colour red\njunit_logging = all")
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            parser.addoption("--colour")
            parser.addoption("--flavour")

        def pytest_collection_modifyitems(items):
            for item in items:
                if "late" in item.name:
                    item.add_marker("mpi")

        @pytest.fixture(scope="module", autouse=True)
        def noted():
            yield
            with open("teardowns", "a") as file:
                print(os.getpid(), file=file)
        """,
    )
    project.write(
        "test_a.py",
        """
        @pytest.mark.mpi
        @pytest.mark.parametrize("word", ["a b", "c]"])
        def test_passes(world, shared_path, tmp_path, request, word, record_property):
            assert (request.config.option.colour, request.config.option.flavour) == ("red", "mint")
            (shared_path / str(world.rank)).touch()
            (tmp_path / "own").touch(exist_ok=False)
            world.barrier()
            assert len(os.listdir(shared_path)) == world.size
            print("hello from", world.rank)
            record_property("size", world.size)
            if world.rank == 2:
                warnings.warn("from the last rank")
                time.sleep(0.2)

        def test_marked_late(world):
            assert world.size in (1, 3)

        def test_unmarked():
            assert "mpi4py" not in sys.modules

        @pytest.mark.mpi(min_size=2)
        def test_needs_two(world):
            assert world.size == 3

        @pytest.mark.mpi
        def test_skips():
            pytest.skip("not today")

        @pytest.mark.mpi
        @pytest.mark.xfail(strict=True)
        def test_xfails():
            assert False
        """,
    )
    job = succeeded(project.run("--flavour", "mint", "--strict-markers"))
    both = {"passes[a b-": "passed", "passes[c]-": "passed", "marked_late[": "passed"}
    both |= {"skips[": "skipped", "xfails[": "xfailed"}
    assert project.outcomes() == {
        "test_unmarked": "passed",
        "test_needs_two[ranks=1]": "skipped",
        "test_needs_two[ranks=3]": "passed",
        **{f"test_{name}ranks={size}]": outcome for name, outcome in both.items() for size in (1, 3)},
    }
    assert "collected 13 items" in job.stdout
    assert "UserWarning: from the last rank" in job.stdout
    name = "test_passes[a b-ranks=3]"
    assert all(f"hello from {rank}" in project.text_of(name) for rank in range(3))
    assert float(project.cases()[name].get("time")) >= 0.2
    assert project.cases()[name].find("properties/property").get("value") == "3"
    pids = (project.folder / "teardowns").read_text().split()
    assert len(pids) == len(set(pids)) == 1 + 1 + 3


TROUBLE = """
    import ctypes, gc, subprocess, threading
    from multiprocessing.connection import Connection
    from mpi4py import MPI
    rank = MPI.COMM_WORLD.rank

    def abort_and_return():  # as MPICH's does, where the launcher is slow to kill the rank
        os.write(2, b"Abort(7) on node 1 (rank 1 in comm 0)")
        threading.Timer(0.5, os._exit, [7]).start()

    def exit_and_close_last():  # a child holds its socket, so the rank that mpiexec kills is noticed first
        sockets = [each.fileno() for each in gc.get_objects() if type(each) is Connection]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.Popen(["sleep", "3"], pass_fds=sockets, start_new_session=True, **quiet)
        os._exit(0)

    @pytest.fixture
    def fixture(action):
        assert rank == 0 or action != "'setup'", "no set-up"
        yield
        assert rank == 0 or action != "'teardown'", "no tear-down"

    @pytest.mark.mpi
    @pytest.mark.parametrize("action", {actions}, ids=str)
    def test_trouble(action, fixture):
        print("last words of", rank)
        if rank == 1:
            exec(action)
        MPI.COMM_WORLD.Barrier()

    @pytest.mark.mpi
    def test_afterwards():
        assert MPI.COMM_WORLD.allreduce(1) == 2
"""

# What rank 1 does while rank 0 waits in a collective, the outcome, and words of the report.
FAILURES = {
    "1 / 0": ("failure", ["[rank 1] ZeroDivisionError", "exec(action)", "last words of 0"]),
    "'teardown'": ("error", ["[rank 1]", "no tear-down"]),
    "ctypes.string_at(0)": ("failure", ["rank 1 crashed", "in test_trouble"]),
    "os._exit(0)": ("failure", ["1 exited", "last words of 1"]),
}
OTHER_ENDS = {
    "'setup'": ("error", ["[rank 1]", "no set-up"]),
    "pytest.exit('enough')": ("failure", ["stopped on rank 1", "Exit: enough"]),
    "MPI.COMM_WORLD.Abort(7)": ("failure", ["rank 1 called MPI_Abort"]),
    "abort_and_return()": ("failure", ["rank 1 called MPI_Abort", "last words of 1"]),
    "exit_and_close_last()": ("failure", ["1 exited", "last words of 1"]),
    "pytest.xfail('known')": ("xfailed", ["known"]),
}
WAITS = {
    "time.sleep(100)": ("failure", ["time limit of 4 s", "On rank 1", "in test_trouble"]),
    "pytest.skip('not ' + 'me')": ("failure", ["Only rank 1 skipped", "not me"]),
}


@pytest.mark.parametrize(
    "cases", [FAILURES, *map(only_exhaustive, (OTHER_ENDS, WAITS))], ids=["failures", "other ends", "waits"]
)
def test_trouble_on_one_rank_is_reported_and_the_next_test_runs(project, cases):
    project.write("test_a.py", TROUBLE.format(actions=list(cases)))
    limit = 4 if cases is WAITS else 60
    job = project.run(*WITH_PYTEST_MPI, f"--mpi-timeout={limit}", "-o", "junit_logging=all")
    assert job.returncode == 1, job.stdout + job.stderr
    outcomes = project.outcomes()
    assert outcomes["test_afterwards[ranks=2]"] == "passed"
    for action, (outcome, words) in cases.items():
        name = f"test_trouble[{action}-ranks=2]"
        assert outcomes[name] == outcome, job.stdout
        assert [word for word in words if word not in project.text_of(name)] == [], job.stdout


def test_ranks_that_collect_different_tests_fail_those_tests(project):
    project.write(
        "test_a.py",
        """
        import hpcparallel as hp
        pytestmark = pytest.mark.mpi

        @pytest.mark.parametrize("rank", [hp.world().rank])
        def test_differs(rank):
            pass

        def test_same(world):
            world.barrier()
        """,
    )
    job = project.run("--ranks=2")
    assert job.returncode == 1
    assert project.outcomes() == {
        "test_differs[0-ranks=2]": "failure",
        "test_differs[1]": "error",
        "test_same[ranks=2]": "passed",
    }
    assert "rank 1 did not collect this one" in job.stdout
    assert "collected on rank 1 of 2, but not outside the job" in job.stdout


@pytest.mark.exhaustive
def test_a_job_that_fails_as_it_starts_or_ends_fails_its_tests(project):
    project.write(
        "test_a.py",
        """
        import atexit
        import hpcparallel as hp
        if hp.world().rank == 1:
            os._exit(3)

        @pytest.mark.mpi
        def test_one():
            atexit.register(os._exit, 4)
        """,
    )
    assert project.run("--ranks=1,2").returncode == 1
    assert "The job failed as it ended" in project.text_of("test_one[ranks=1]")
    assert "The job of 2 ranks did not start" in project.text_of("test_one[ranks=2]")


SOME = """
    @pytest.mark.mpi
    @pytest.mark.parametrize("n", [1, 2])
    def test_a(world, n):
        assert n != world.size

    @pytest.mark.mpi
    def test_b():
        pass

    def test_c(request):
        assert request.config.option.maxfail
"""


@pytest.mark.exhaustive
def test_selection_works_as_usual(project):
    project.write("test_a.py", SOME)
    a1, a2, b = "test_a[1-ranks=2]", "test_a[2-ranks=2]", "test_b[ranks=2]"
    assert project.selects("-m", "mpi", "-k", "not test_b", "--deselect", f"test_a.py::{a1}") == [a2]
    ids = [f"test_a.py::{name}" for name in ("test_a[2]", "test_b[ranks=5]")]
    assert project.selects("--ranks=2,3", *ids) == [a2, "test_a[2-ranks=3]", "test_b[ranks=5]"]

    assert project.run("-x").returncode == 1
    assert project.outcomes() == {"test_c": "passed", a1: "passed", a2: "failure"}
    assert project.run("-k", "test_c").returncode == 1
    assert project.selects("--lf") == ["test_c", a2]
    assert project.selects("--ranks=2", "--only-mpi") == [a1, a2, b]


def test_an_unmarked_test_is_refused_the_fixtures_of_ranks(project):
    project.write("test_a.py", "def test_a(world): pass\ndef test_b(shared_path): pass")
    assert project.run().returncode == 1
    assert project.outcomes() == {"test_a": "error", "test_b": "error"}
    assert "world is for tests on ranks. Add @pytest.mark.mpi" in project.text_of("test_a")


@pytest.mark.exhaustive
def test_pytest_timeout_fails_only_the_slow_test(project):
    project.write(
        "test_a.py",
        """
        pytestmark = pytest.mark.mpi

        @pytest.mark.timeout(0.2)
        def test_slow():
            time.sleep(100)

        def test_afterwards(world):
            world.barrier()
        """,
    )
    assert project.run("-p", "pytest_timeout").returncode == 1
    assert project.outcomes() == {"test_slow[ranks=2]": "failure", "test_afterwards[ranks=2]": "passed"}
    assert "Timeout" in project.text_of("test_slow[ranks=2]")


@pytest.mark.parametrize("arguments", [[], ["-p", "xdist.plugin", "-n", "2"]], ids=["one", "xdist"])
@pytest.mark.exhaustive
def test_pytest_cov_counts_the_lines_of_every_rank_and_job(project, arguments):
    project.write(
        "branches.py",
        """
        def visit(size, rank):
            if size == 1:
                return "the first job"
            if rank == 0:
                return "rank 0"
            if rank == 1:
                return "rank 1"
            return "nobody"
        """,
    )
    project.write(
        "test_a.py",
        """
        import branches

        @pytest.mark.mpi
        def test_visits(world):
            branches.visit(world.size, world.rank)
        """,
    )
    options = "-p", "pytest_cov.plugin", "--cov=branches", "--cov-report=json", "--cov-fail-under=85"
    succeeded(project.run("--ranks=1,2", *options, *arguments))
    report = json.loads((project.folder / "coverage.json").read_text())
    lines = (project.folder / "branches.py").read_text().splitlines()
    assert report["files"]["branches.py"]["missing_lines"] == [lines.index('    return "nobody"') + 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ranks", "2,0"], "whole numbers from 1 up"),
        (["-o", "mpi_ranks=two"], "mpi_ranks: rank counts are"),
        (["--mpi-timeout=-1"], "a number of seconds"),
    ],
)
def test_bad_settings_are_usage_errors(project, arguments, words):
    job = project.run(*arguments)
    assert job.returncode == pytest.ExitCode.USAGE_ERROR
    assert words in job.stderr


def test_a_missing_mpiexec_is_a_usage_error(project):
    project.write("test_a.py", SOME)
    project.write("sitecustomize.py", "import shutil\nshutil.which = lambda *_, **__: None")
    job = project.run(env={"PYTHONPATH": project.folder})
    assert job.returncode == pytest.ExitCode.USAGE_ERROR
    assert "There is no mpiexec" in job.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, only_exhaustive(signal.SIGKILL)], ids=["INT", "KILL"])
def test_no_rank_outlives_pytest(project, number):
    project.write(
        "test_a.py",
        """
        @pytest.mark.mpi
        def test_waits(world):
            open(f"pid{os.getpid()}", "w").close()
            time.sleep(100)
        """,
    )
    process = project.start()
    wait_for(lambda: len(list(project.folder.glob("pid*"))) == 2)
    os.killpg(process.pid, number)
    assert finish(process).returncode == (pytest.ExitCode.INTERRUPTED if number == signal.SIGINT else -number)
    wait_for(lambda: not any(is_alive(path.name[3:]) for path in project.folder.glob("pid*")), 10)


@pytest.mark.parametrize(
    "command",
    [[*PLUGIN, "--with-mpi"], ["-m", "mpi4py", *PLUGIN, *WITH_PYTEST_MPI, "--only-mpi"]],
    ids=["alone", "with mpi4py and pytest-mpi"],
)
def test_under_mpiexec_a_failure_ends_the_job_with_its_report(project, command):
    project.write(
        "test_a.py",
        """
        @pytest.mark.mpi(min_size=4)
        def test_skipped():
            assert False

        @pytest.mark.mpi
        def test_fails(world):
            print("x" * 200_000, "the end of the output")
            assert world.rank != 2, "the cause"
            world.comm.Barrier()
        """,
    )
    job = python_on(3, *command, env=ALONE, cwd=project.folder)
    assert job.returncode
    for words in "FAILED on rank 2 of 3: test_a.py::test_fails", "Error: the cause", "the end of the output":
        assert words in job.stdout


OUT_OF_STEP = """
    from mpi4py import MPI
    world, pytestmark = MPI.COMM_WORLD, pytest.mark.mpi

    def test_all_skip():
        pytest.skip("everyone")

    @pytest.mark.xfail
    def test_one_fails_as_expected_at_the_end():
        assert world.rank == 0

    @pytest.mark.parametrize("n", [{parameter}])
    def test_leaves(n):
        if world.rank == 1:
            {leave}
        {wait}

    def test_would_meet_the_wrong_collective():
        world.Barrier()
"""


@pytest.mark.parametrize(
    ("parameter", "leave", "wait", "words"),
    [
        (0, "pytest.xfail('known')", "world.Barrier()", "the others did not within 3 s"),
        (0, "pytest.skip('not me')", "", "Only rank 1 skipped the test"),
        ("world.rank", "pass", "", "while rank 0 runs test_a.py::test_leaves[0]"),
    ],
    ids=["xfail", "skip", "collection"],
)
def test_under_mpiexec_ranks_that_are_out_of_step_end_the_job(project, parameter, leave, wait, words):
    project.write("test_a.py", OUT_OF_STEP.format(parameter=parameter, leave=leave, wait=wait))
    job = python_on(2, *PLUGIN, "--with-mpi", "--mpi-timeout=6", env=ALONE, cwd=project.folder)
    assert job.returncode
    assert "FAILED on rank 1 of 2: test_a.py::test_leaves" in job.stdout
    assert words in job.stdout
