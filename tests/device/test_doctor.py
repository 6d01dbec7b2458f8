"""What `hpcparallel doctor` says of a GPU."""

import sys
import types

import pytest

from hpcparallel.cli import diagnosis
from hpcparallel.cli.commands import doctor
from hpcparallel.device.backends import cuda_ipc, cuda_kernel, cuda_memory


def test_it_launches_kernels(cupy):
    rows = dict(diagnosis.libraries())
    assert rows["CUDA kernels"] == "ok"
    assert rows["CuPy"].startswith(
        f"{cupy.__version__}, for CUDA {cupy.cuda.runtime.runtimeGetVersion() // 1000}."
    )


def test_it_says_what_to_install_if_no_kernel_compiles(cupy, monkeypatch):
    monkeypatch.setattr(cuda_kernel, "source_code", lambda *_: "#include <absent_header.h>")
    monkeypatch.setattr(cuda_memory, "_compiled", cuda_memory._compiled.__wrapped__)
    found = dict(diagnosis.libraries())["CUDA kernels"]
    assert found.startswith("FAILED")
    assert "absent_header.h" in found
    assert "pip install '.[cuda13]'" in found


@pytest.mark.mpi
def test_a_gpu_that_runs_no_kernel_is_a_failure(world, cupy, monkeypatch):
    arguments = types.SimpleNamespace(ranks=None, path=None)
    assert doctor.run(arguments) == 0
    if world.rank == world.size - 1:
        monkeypatch.setattr(cuda_memory, "_compiled", lambda *_: 1 / 0)
    assert doctor.run(arguments) == 1


@pytest.mark.mpi(min_size=2)
def test_it_says_whether_moves_go_by_ipc(world, cupy, monkeypatch):
    found = diagnosis.libraries()
    assert diagnosis.gpu_trial(world, found) == [("CUDA IPC", "in use")]
    assert diagnosis.gpu_trial(world, found if world.rank else []) == []
    monkeypatch.setattr(cuda_ipc, "open_handle", lambda *_: None)
    assert diagnosis.gpu_trial(world, found)[0][1].startswith(f"not in use on {world.size} of")


def test_it_notices_an_onnx_runtime_for_another_cuda(cupy, monkeypatch):
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    for theirs in (major, major + 1):
        info = types.SimpleNamespace(cuda_version=f"{theirs}.0")
        monkeypatch.setitem(sys.modules, "onnxruntime.capi.build_and_package_info", info)
        assert ("UNLIKE" in dict(diagnosis.libraries())["onnxruntime-gpu"]) == (theirs != major)
