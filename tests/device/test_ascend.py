import contextlib
import os
import subprocess
import sys
from pathlib import Path

import fake_acl
import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, Stream, blocks, devices, pool_of
from hpcparallel.device.backends import ascend
from hpcparallel.device.memory import Strided


def workload(destroyed):
    array = np.arange(48, dtype="f4").reshape(3, 16)
    with Stream("ascend:0") as stream, DeviceTensor.from_host(array, "ascend:0", stream=stream) as tensor:
        tensor.attach_descriptor(1, destroyed.append)
        destroyed.append("attached")
        tensor.add_workspace(100)
        tensor.add_int_array([1, 2])
        blocks.fill(tensor[:, 1:3], -1)
        array[:, 1:3] = -1
        assert np.array_equal(blocks.copy_to(tensor, "ascend:0").to_host(), array)
    pool_of("ascend:0").empty_cache()


@pytest.mark.parametrize("status", [fake_acl.INTERNAL, fake_acl.OUT_OF_MEMORY])
def test_nothing_leaks_whichever_call_fails(monkeypatch, status):
    monkeypatch.setattr(ascend, "WINDOW", 1024)
    # A failure inside a destructor can only be printed. pytest's hook would keep its frames alive.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    with fake_acl.installed() as acl:
        workload([])
        calls = list(acl.calls)
    assert {"init", "malloc", "malloc_host", "memcpy", "memcpy_async", "free", "destroy_stream"} <= set(calls)
    raised = set()
    for number, call in enumerate(calls):
        destroyed = []
        with fake_acl.installed() as acl:
            acl.fail(after=number, status=status)
            try:
                workload(destroyed)
            except hp.DeviceError:
                raised.add(call)
            assert destroyed in ([], ["attached", 1])
            workload([])  # the device is still usable
        assert acl.state == "finalized"
    retried = {"malloc", "malloc_host"} if status == fake_acl.OUT_OF_MEMORY else set()
    assert raised == set(calls) - retried


def test_a_failure_names_the_call_and_the_status(acl):
    acl.fail("memcpy_async", status=107003)
    with pytest.raises(hp.DeviceError, match=r"acl.rt.memcpy_async failed with status 107003 \(the stream"):
        DeviceTensor.from_host([1], "ascend:0")
    assert pool_of("ascend:0").in_use == 0


def test_queued_kernels_finish_before_a_read_or_a_release(acl):
    tensor = DeviceTensor.from_host(np.zeros(8, "u1"), "ascend:0")
    address, seen = tensor.address, []
    acl.launch_fill(address, 8, 3, tensor.stream.handle)
    assert tensor[1:].to_host().tolist() == [3] * 7
    acl.launch_fill(address, 8, 4, tensor.stream.handle)
    tensor.attach_descriptor(1, lambda _: seen.extend(acl.peek(address, 8)))
    tensor.release()
    assert seen == [4] * 8


def test_an_aligned_run_is_queued_straight_to_pinned_staging(acl):
    memory = blocks.memory_of(DeviceTensor.from_host(np.arange(128, dtype="u1"), "ascend:0"))
    slot = blocks.staging(64, "ascend:0")
    slot[...] = 0
    memory.pack([Strided(64, (), (), 64)], slot)
    assert not slot.any()
    memory.synchronize()
    assert slot.tolist() == list(range(64, 128))


def test_abandoned_staging_is_not_reused_under_a_queued_copy(acl):
    memory = blocks.memory_of(DeviceTensor.from_host(np.ones(64, "u1"), "ascend:0"))
    memory.pack([Strided(0, (), (), 64)], blocks.staging(64, "ascend:0"))
    slot = blocks.staging(64, "ascend:0")
    slot[...] = 9
    memory.synchronize()
    assert set(slot) == {9}


@pytest.mark.parametrize("row", [8 << 10, 1 << 20])
def test_staging_is_bounded_when_runs_are_far_apart(acl, row):
    tensor = DeviceTensor.empty(((32 << 20) // row, row), "u1", "ascend:0")
    column = np.arange(tensor.shape[0] * 3).astype("u1").reshape(-1, 3)
    blocks.assign(tensor[:, 5:8], column)
    assert np.array_equal(tensor[:, 5:8].to_host(), column)
    expected = np.full(tensor.shape, fake_acl.JUNK, "u1")
    expected[:, 5:8] = column
    assert np.array_equal(acl.peek(tensor.address, tensor.nbytes), expected.ravel())
    assert acl.peak_pinned < 5 << 20
    if row > ascend.WIDEST_GAP:
        assert acl.bytes_copied < 10_000, "wide gaps are not worth copying"


def test_a_bare_name_goes_by_the_place_on_the_node(acl, monkeypatch):
    monkeypatch.setattr(devices, "_place_on_node", 0)
    for place, expected in enumerate(["ascend:0", "ascend:1", "ascend:0"]):
        blocks.set_place_on_node(place)
        assert blocks.resolve("ascend") == expected


def test_each_device_works_in_its_own_context(acl):
    first, second = (DeviceTensor.from_host([index], f"ascend:{index}") for index in (0, 1))
    assert [acl.contexts[tensor.context] for tensor in (first, second)] == [0, 1]
    assert [tensor.to_host()[0] for tensor in (first, second, first)] == [0, 1, 0]
    with pytest.raises(hp.ArgumentError, match="can't use a stream of ascend:1"):
        DeviceTensor.empty(1, "u1", "ascend:0", stream=second.stream)


def test_pyacl_that_another_library_started_is_left_running():
    with fake_acl.installed() as acl:
        assert acl.init() == 0
        DeviceTensor.from_host([1], "ascend")
    assert acl.state == "running"


def test_a_host_without_an_npu():
    with fake_acl.installed(device_count=0), pytest.raises(hp.DeviceError, match="Install the NPU driver"):
        blocks.resolve("ascend")


def test_computing_is_refused(acl):
    with pytest.raises(hp.DeviceError, match=r"can't compute on Ascend.\n.*t.to\('cpu'\)"):
        blocks.namespace("ascend:0")


def test_exit_releases_everything_in_order():
    script = """
import atexit, sys
atexit.register(lambda: print(acl.state, acl.leaks(), acl.violations))
import fake_acl, hpcparallel as hp
acl = fake_acl.FakeAcl()
sys.modules["acl"] = acl.module
tensor = hp.DeviceTensor.from_host([1, 2], "ascend")
tensor.attach_descriptor("destroyed", print)
"""
    path = os.pathsep.join([str(Path(fake_acl.__file__).parent), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == ("destroyed\nfinalized {} []\n", "")


@pytest.mark.parametrize(
    ("misuse", "rule"),
    [
        (lambda rt, d, h, s: rt.malloc(0, 0), "positive"),
        (lambda rt, d, h, s: rt.memcpy_async(d + 32, 8, h, 8, 1, s), "aligned"),
        (lambda rt, d, h, s: rt.memcpy_async(d, 8, 4096, 8, 1, s), "live pinned"),
        (lambda rt, d, h, s: rt.memcpy_async(h, 8, h + 64, 8, 0, s), "device at one end"),
        (lambda rt, d, h, s: rt.memcpy(d + 64, 128, h, 128, 1), "live device"),
        (lambda rt, d, h, s: rt.free(d) or rt.free(d), "live allocation"),
        (lambda rt, d, h, s: rt.free(d) or rt.memcpy(h, 8, d, 8, 2), "live device"),
        (lambda rt, d, h, s: rt.memcpy_async(d, 8, h, 8, 1, s) or rt.free_host(h), "queued work"),
        (lambda rt, d, h, s: rt.memcpy_async(d, 8, h, 8, 1, s) or rt.destroy_stream(s), "synchronised"),
        (lambda rt, d, h, s: rt.create_context(0) and rt.synchronize_stream(s), "current context"),
        (lambda rt, d, h, s: rt.create_context(1), "set_device comes before"),
        (lambda rt, d, h, s: rt.reset_device(0), "contexts are destroyed before"),
    ],
)
def test_the_fake_catches_each_broken_rule(misuse, rule):
    acl = fake_acl.FakeAcl()
    rt = acl.module.rt
    assert rt.set_device(0) == fake_acl.UNINITIALISED
    acl.violations.clear()
    assert (acl.init(), rt.set_device(0), rt.create_context(0)[1]) == (0, 0, 0)
    result = misuse(rt, rt.malloc(128, 0)[0], rt.malloc_host(128)[0], rt.create_stream()[0])
    with contextlib.suppress(TypeError):
        result = result[-1]
    assert result != 0
    [violation] = acl.violations
    assert rule in violation
