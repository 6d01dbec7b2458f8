"""The batch templates, submitted to a real two-node Slurm."""

import csv
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import pytest
import signalled_job
import stencil
from jobs import ROOT, finish, start, succeeded, wait_for

from hpcparallel.comm.runtime.mpi import library_version

pytestmark = pytest.mark.skipif(
    not all(
        shutil.which(name, path="/usr/sbin:/usr/local/sbin") for name in ("slurmctld", "slurmd", "munged")
    ),
    reason="Slurm is not installed (Debian: slurm-wlm and munge)",
)


def mpi_type():
    return "pmix" if "Open MPI" in library_version() else "pmi2"


class Cluster:
    def __init__(self, folder):
        self.settings = {"SLURM_CONF": f"{folder}/slurm.conf"}

    def run(self, *command, cwd=None):
        return finish(start(command, self.settings, cwd))

    def submit(self, template, *arguments, options=(), cwd):
        command = ("sbatch", "--parsable", "--output=log", *options, ROOT / "slurm" / template, *arguments)
        return succeeded(self.run(*command, cwd=cwd)).stdout.strip()

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", succeeded(self.run("scontrol", "show", "job", job)).stdout))

    def wait_until(self, job, state):
        deadline = time.monotonic() + 120
        while (shown := self.show(job))["JobState"] != state:
            assert shown["JobState"] in ("PENDING", "RUNNING", "COMPLETING"), Path(
                shown["StdOut"]
            ).read_text()
            assert time.monotonic() < deadline, shown
            time.sleep(0.2)
        return shown


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket
        succeeded(
            finish(start([ROOT / "slurm/local-cluster", "start", folder], {"SLURM_MPI_TYPE": mpi_type()}))
        )
        yield Cluster(folder)
        succeeded(finish(start([ROOT / "slurm/local-cluster", "stop", folder])))


def assert_undisturbed(folder, steps):
    with h5py.File(folder / "result.h5") as file:
        assert file["u"][...].tobytes() == stencil.on_one_process(steps).tobytes()


@pytest.mark.parametrize(
    ("template", "options"), [("cpu.sbatch", []), ("gpu.sbatch", ["--ntasks-per-node=1"])]
)
def test_a_template_runs_a_script_on_two_nodes(cluster, tmp_path, template, options):
    workdir = tmp_path / "a b; $HOME"
    job = cluster.submit(template, stencil.__file__, workdir, 3, 900, options=options, cwd=tmp_path)
    assert cluster.wait_until(job, "COMPLETED")["NumNodes"] == "2"
    assert_undisturbed(workdir, 3)


def test_a_signalled_job_checkpoints_requeues_itself_and_finishes(cluster, tmp_path):
    job = cluster.submit("requeue.sbatch", stencil.__file__, tmp_path, 40, 900, 0.1, cwd=tmp_path)
    cluster.wait_until(job, "RUNNING")
    wait_for((tmp_path / "checkpoint-000001.h5").exists)
    succeeded(cluster.run("scancel", "--signal=USR1", job))
    cluster.wait_until(job, "PENDING")
    # Slurm delays a requeued job by 2 minutes. With no delay, nodes may mistake its credential for the old.
    succeeded(cluster.run("scontrol", "update", f"jobid={job}", "StartTime=now+5"))
    assert cluster.wait_until(job, "COMPLETED")["Restarts"] == "1"
    assert re.search("stopped after step .*Requeueing.*resuming", (tmp_path / "log").read_text(), re.DOTALL)
    assert_undisturbed(tmp_path, 40)


def test_a_job_that_fails_is_not_requeued(cluster, tmp_path):
    source = "import hpcparallel as hp; world = hp.world(); 1 / (world.rank - 1); world.barrier()"
    job = cluster.submit("requeue.sbatch", "-c", source, options=["--ntasks-per-node=1"], cwd=tmp_path)
    assert cluster.wait_until(job, "FAILED")["Restarts"] == "0"
    assert "uncaught ZeroDivisionError on rank 1" in (tmp_path / "log").read_text()


def test_srun_without_mpi_is_refused_before_anything_is_written(cluster, tmp_path):
    job = cluster.run("srun", "--mpi=none", "-n", 2, sys.executable, stencil.__file__, tmp_path, 1, 900)
    assert job.returncode
    assert f"srun --mpi={mpi_type()}" in job.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("template", ["cpu", "gpu", "requeue", "scaling"])
def test_a_template_leaves_the_kind_of_mpi_to_the_site(template):
    assert not re.search("^[^#]*--mpi", (ROOT / f"slurm/{template}.sbatch").read_text(), re.MULTILINE)


@pytest.mark.parametrize("others", ["world.barrier()", "world.recv(0)"])
def test_a_job_whose_subprocess_dies_of_the_signal_is_requeued(cluster, tmp_path, others):
    work = f"{others} if world.rank else in_subprocess()"
    options = ["--ntasks-per-node=1"]
    job = cluster.submit("requeue.sbatch", signalled_job.__file__, work, options=options, cwd=tmp_path)
    wait_for((tmp_path / "ready0").exists)
    succeeded(cluster.run("scancel", "--signal=USR1", job))
    assert cluster.wait_until(job, "PENDING")["Restarts"] == "1"
    succeeded(cluster.run("scancel", job))


def test_commands_typed_at_the_shell_of_srun_pty(cluster, tmp_path):
    (tmp_path / "x.py").write_text(
        "import hpcparallel as hp\nif not hp.world().rank: print(hp.world().size, file=open('sizes', 'a'))"
    )
    commands = [
        "python x.py",
        "hpcparallel run -n 2 x.py",
        "hpcparallel run -n 4 x.py",
        "srun --overlap -n 3 sh -c 'python x.py; true'",
    ]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{' && '.join(commands)}; exit\n".encode())
    shell = subprocess.Popen(
        ["srun", "-n", "4", "--pty", "bash", "--norc"],
        env=os.environ | cluster.settings,
        cwd=tmp_path,
        stdin=terminal,
        stdout=terminal,
        stderr=subprocess.PIPE,
        text=True,
    )
    with open(keyboard, "rb", buffering=0) as screen, open(terminal):
        assert finish(shell).returncode == 0, screen.read(1 << 16).decode()
    assert (tmp_path / "sizes").read_text().split() == ["1", "2", "4", "3"]


def test_the_scaling_job_measures_each_node_count(cluster, tmp_path):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    options = ["--nodes=2", "--ntasks-per-node=1"]
    job = cluster.submit("scaling.sbatch", "--side=9", "--side-per-rank=8", options=options, cwd=tmp_path)
    cluster.wait_until(job, "COMPLETED")
    with (tmp_path / f"scaling-{job}.csv").open() as file:
        rows = [(row["scaling"], row["ranks"], row["side"]) for row in csv.DictReader(file)]
    assert rows[::3] == [("strong", "1", "9"), ("weak", "1", "8"), ("strong", "2", "9"), ("weak", "2", "10")]
