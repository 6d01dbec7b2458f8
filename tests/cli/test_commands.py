import os
import re
import shutil
import signal
import sys
from pathlib import Path

import h5py
import pytest
from files import flip_byte
from jobs import cli, finish, python_on, start, succeeded, wait_for

from hpcparallel.cli import main
from hpcparallel.cli.arguments import tensor_in_file

FORMAT_1 = Path(__file__).parent.parent / "stored" / "format1"


def test_run_passes_arguments_as_they_are_and_returns_the_status(tmp_path):
    (tmp_path / "a b.py").write_text(
        "import sys, hpcparallel as hp\n"
        "if hp.world().rank == 0: print(hp.world().size, sys.argv[1:])\n"
        "sys.exit(3)"
    )
    job = cli("run", "-n", 2, "a b.py", "-n", "5", "$HOME x", "--help", "--", ":", "", cwd=tmp_path)
    assert job.returncode == 3
    assert "2 ['-n', '5', '$HOME x', '--help', '--', ':', '']" in job.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "status"), [(["env", "--default-signal=HUP"], -signal.SIGHUP), (["nohup"], 0)]
)
def test_a_hangup_ends_run_unless_it_is_under_nohup(tmp_path, prefix, status):
    (tmp_path / "a.py").write_text("import time\nopen('started', 'w').close()\ntime.sleep(1)")
    job = start([*prefix, sys.executable, "-m", "hpcparallel", "run", "-n", 2, "a.py"], cwd=tmp_path)
    wait_for((tmp_path / "started").exists)
    os.killpg(job.pid, signal.SIGHUP)
    assert finish(job).returncode == status


def test_run_refuses_a_missing_script_and_a_bad_count(capsys):
    assert main(["run", "-n", "2", "absent.py"]) == 1
    assert "Can't run absent.py: No such file" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["run", "-n", "0", "absent.py"])
    assert "from 1 up" in capsys.readouterr().err


def test_n_must_agree_with_a_job_that_is_already_running():
    job = python_on(2, "-m", "hpcparallel", "doctor", "-n", 3)
    assert job.returncode
    assert "Leave out -n" in job.stderr


def test_doctor():
    report = succeeded(cli("doctor", "-n", 3)).stdout
    for words in (
        "MPI library",
        "THREAD_",
        h5py.version.hdf5_version,
        "cuda",
        "ranks: 3",
        "ok: redis",
        "GB/s",
    ):
        assert words in report
    assert re.search("shared memory +in use", report)
    private = succeeded(cli("doctor", "-n", 2, env={"HPCPARALLEL_SHARED_MEMORY": 0})).stdout
    assert "not in use on 2 of 2 ranks" in private
    assert "GB/s" not in succeeded(cli("doctor")).stdout


def test_inspect(capsys, tmp_path):
    assert main(["inspect", str(FORMAT_1 / "plain.h5")]) == 0
    assert main(["inspect", str(FORMAT_1 / "workdir")]) == 0
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["[red]words"] = ["a", "bc"]
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0
    shown = capsys.readouterr().out
    for words in (
        "fields/u",
        "(5, 7)",
        "float32",
        "after step 3 of evolve",
        "[red]words",
        "variable length",
    ):
        assert words in shown
    assert main(["inspect", str(tmp_path / "absent.h5")]) == 1


def test_verify_names_each_damaged_tensor(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    places = (folder / "plain.h5", folder / "compressed.h5", folder / "workdir")
    assert "FAILED" not in succeeded(cli("verify", *places)).stdout
    with h5py.File(places[0]) as file:
        offset = file["fields/u"].id.get_offset()
    flip_byte(places[0], offset)
    flip_byte(places[2] / "checkpoint-000002.h5", 60)
    job = cli("verify", "-n", 2, *places)
    failed = [line for line in job.stdout.splitlines() if line.startswith("FAILED")]
    assert (job.returncode, len(failed)) == (1, 2)
    assert "'fields/u'" in failed[0]
    assert "checkpoint-000002.h5" in failed[1]


def test_colons_in_files_and_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("12:30.h5").touch()
    assert tensor_in_file("12:30.h5") == ("12:30.h5", None)
    assert tensor_in_file("12:30.h5:w:0") == ("12:30.h5", "w:0")
    assert tensor_in_file("1:2/new.h5:g/u") == ("1:2/new.h5", "g/u")
    assert tensor_in_file("1:2/new.npy") == ("1:2/new.npy", None)
