"""The infer command, as a user runs it."""

import h5py
import numpy as np
import onnx
import pytest
from jobs import cli, python_on, script_on, succeeded
from networks import Net, assert_close, chain, noise, one_process, unet

NET, X = chain([3, 8, 2]), noise(1, 3, 37, 11)

# A rank's peak, less what it held before it began.
MEASURED = """
import re, sys
import hpcparallel.split.streaming
from hpcparallel.cli import main
def kib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
hpcparallel.world()
before = kib("VmRSS")
status = main(sys.argv[1:])
sys.stdout.write(f"peak {(kib('VmHWM') - before) >> 10}\\n")
sys.exit(status)
"""


@pytest.fixture
def folder(tmp_path):
    onnx.save(NET, tmp_path / "net.onnx")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = X
        file.create_dataset("huge", (1, 3, 500_000, 200_000), "f4", chunks=(1, 1, 256, 256))
    return tmp_path


def test_it_starts_its_ranks_and_shows_progress(folder):
    options = ("-n", 3, "--rates=1,2.5,1", "--device=cpu,cpu,cpu", "--tile=4")
    job = cli("infer", *options, "net.onnx", "in.h5:x", "out.h5:y", cwd=folder, env={"TTY_COMPATIBLE": 1})
    assert succeeded(job).stdout == "wrote out.h5:y\n"
    assert "100%" in job.stderr
    with h5py.File(folder / "out.h5") as file:
        assert_close(file["y"][()], one_process(NET, X)[0])


def test_a_terabyte_is_planned_in_bands(folder):
    job = cli("infer", "--explain", "--memory=1GiB", "net.onnx", "in.h5:huge", "out.h5:y", cwd=folder)
    assert " bands, one after another" in succeeded(job).stdout
    assert not (folder / "out.h5").exists()


@pytest.mark.exhaustive
def test_a_terabyte_is_refused_once_if_the_model_is_not_local(folder):
    net = Net()
    onnx.save(
        net.model(net.op("CumSum", net.input(["n", 3, "h", "w"]), net.constant(2))), folder / "net.onnx"
    )
    job = cli("infer", "-n", 2, "net.onnx", "in.h5:huge", "out.h5:y", cwd=folder)
    assert (job.returncode, job.stderr.count("won't fit in memory")) == (1, 1)
    assert "CumSum" in job.stderr
    assert "Traceback" not in job.stderr


def test_devices_must_match_the_ranks(folder):
    job = cli("infer", "--device=cpu,cpu", "net.onnx", "in.h5:x", "out.h5:y", cwd=folder)
    assert (job.returncode, "names 2 devices, but the job has 1" in job.stderr) == (1, True)


@pytest.mark.exhaustive
def test_an_input_larger_than_the_memory_of_all_ranks(tmp_path):
    net, rows = chain([1, 1]), noise(1, 1, 1024, 4096)
    onnx.save(net, tmp_path / "net.onnx")
    np.save(tmp_path / "in.npy", np.tile(rows, (1, 1, 16, 1)))  # 256 MiB
    command = ("infer", "--memory=64MiB", "net.onnx", "in.npy", "out.npy")
    lines = succeeded(python_on(2, "-c", MEASURED, *command, cwd=tmp_path)).stdout.splitlines()
    peaks = [int(line.split()[1]) for line in lines if line.startswith("peak")]
    assert len(peaks) == 2
    assert max(peaks) < 100
    found = np.load(tmp_path / "out.npy", mmap_mode="r").reshape(16, 1024, 4096)
    top, middle, bottom = one_process(net, np.tile(rows, (1, 1, 3, 1)))[0].reshape(3, 1024, 4096)
    for part, expected in zip(found, [top, *[middle] * 14, bottom], strict=True):
        assert np.abs(part - expected).max() < 1e-5


@pytest.mark.exhaustive
def test_a_normalised_model_on_tensors_larger_than_the_memory(tmp_path):
    net, x = (
        unet(2, width=32, depth=1, norm=Net.instance_norm),
        noise(1, 1, 1024, 1024),
    )  # a layer has 128 MiB
    onnx.save(net, tmp_path / "net.onnx")
    np.save(tmp_path / "in.npy", x)
    command = ("infer", "--memory=24MiB", "net.onnx", "in.npy", "out.npy")
    lines = succeeded(python_on(2, "-c", MEASURED, *command, cwd=tmp_path)).stdout.splitlines()
    assert [int(line.split()[1]) < 2 * 24 + 64 for line in lines if line.startswith("peak")] == [True] * 2
    assert_close(np.load(tmp_path / "out.npy"), one_process(net, x)[0], tolerance=1e-4)


@pytest.mark.exhaustive
def test_a_killed_run_leaves_no_scratch_files(tmp_path):
    net, x = unet(2, width=16, depth=1, norm=Net.instance_norm), noise(1, 1, 1024, 256)
    onnx.save(net, tmp_path / "net.onnx")
    np.save(tmp_path / "in.npy", x)
    (scratch := tmp_path / "scratch").mkdir()
    command = ("infer", "--memory=2MiB", "--mode=H", "--scratch=scratch", "net.onnx", "in.npy", "out.npy")
    source = """
        from hpcparallel.cli import main
        from hpcparallel.split.runtime.spills import Spill
        Spill.read = lambda *_: (print("spilled", flush=True), os.kill(os.getpid(), 9))
        main(sys.argv[1:])
    """
    assert "spilled" in script_on(1, source, *command, cwd=tmp_path).stdout
    assert not list(scratch.iterdir())
    succeeded(cli(*command, cwd=tmp_path))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in.npy", "net.onnx", "out.npy", "scratch"]
    assert_close(np.load(tmp_path / "out.npy"), one_process(net, x)[0])
