"""What `hpcparallel doctor` says of a GPU."""

import sys
import types

from hpcparallel.cli import diagnosis
from hpcparallel.device.backends import cuda, cuda_kernel


def test_it_launches_kernels(cupy):
    rows = dict(diagnosis.libraries())
    assert rows["CUDA kernels"] == "ok"
    assert rows["CuPy"].startswith(
        f"{cupy.__version__}, for CUDA {cupy.cuda.runtime.runtimeGetVersion() // 1000}."
    )


def test_it_says_what_to_install_if_no_kernel_compiles(cupy, monkeypatch):
    monkeypatch.setattr(cuda_kernel, "source_code", lambda *_: "#include <absent_header.h>")
    monkeypatch.setattr(cuda, "_compiled", cuda._compiled.__wrapped__)
    found = dict(diagnosis.libraries())["CUDA kernels"]
    assert found.startswith("FAILED")
    assert "absent_header.h" in found
    assert "pip install '.[cuda13]'" in found


def test_it_notices_an_onnx_runtime_for_another_cuda(cupy, monkeypatch):
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    for theirs in (major, major + 1):
        info = types.SimpleNamespace(cuda_version=f"{theirs}.0")
        monkeypatch.setitem(sys.modules, "onnxruntime.capi.build_and_package_info", info)
        assert ("UNLIKE" in dict(diagnosis.libraries())["onnxruntime-gpu"]) == (theirs != major)
