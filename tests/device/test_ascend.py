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
from hpcparallel.device.backends import ascend_memory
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
    monkeypatch.setattr(ascend_memory, "WINDOW", 1024)
    # A failure inside a destructor can only be printed. pytest's hook would keep its frames alive.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    with fake_acl.installed() as acl:
        workload([])
        calls = list(acl.calls)
    assert {"init", "malloc", "malloc_host", "memcpy2d", "memcpy_async", "free", "destroy_stream"} <= set(
        calls
    )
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
    acl.copies_rows = False
    tensor = DeviceTensor.empty(((32 << 20) // row, row), "u1", "ascend:0")
    column = np.arange(tensor.shape[0] * 3).astype("u1").reshape(-1, 3)
    blocks.assign(tensor[:, 5:8], column)
    assert np.array_equal(tensor[:, 5:8].to_host(), column)
    expected = np.full(tensor.shape, fake_acl.JUNK, "u1")
    expected[:, 5:8] = column
    assert np.array_equal(acl.peek(tensor.address, tensor.nbytes), expected.ravel())
    assert acl.peak_pinned < 5 << 20
    if row > ascend_memory.WIDEST_GAP:
        assert acl.bytes_copied < 10_000, "wide gaps are not worth copying"


def counted(acl):
    """Start counting anew, and return a function that gives the copy calls and their bytes since."""
    acl.calls.clear()
    acl.bytes_copied = 0
    return lambda: ([call for call in acl.calls if call.startswith("memcpy")], acl.bytes_copied)


@pytest.mark.parametrize(
    ("shape", "index", "calls"),
    [
        ((300, 500), np.s_[:, -2:], 1),
        ((5, 4), np.s_[:, 1:2], 1),
        ((300, 500), np.s_[1:-1:2, 3:400], 1),
        ((40, 30, 200), np.s_[:, 1:2, :], 1),
        ((3, 700, 200), np.s_[::-1, 1:-1, 1:2], 3),
        ((700, 4, 200), np.s_[:, 1:3, 7:9], 2),
    ],
)
def test_a_face_moves_only_its_own_bytes(acl, shape, index, calls):
    array = np.random.default_rng(0).random(shape, "f4")
    tensor = DeviceTensor.from_host(array, "ascend:0")
    since = counted(acl)
    assert np.array_equal(tensor[index].to_host(), array[index])
    assert since() == (["memcpy2d_async"] * calls, array[index].nbytes)
    array[index] *= -1
    since = counted(acl)
    blocks.assign(tensor[index], array[index])
    assert since() == (["memcpy2d_async"] * calls, array[index].nbytes)
    assert acl.peek(tensor.address, tensor.nbytes).tobytes() == array.tobytes()


def test_a_kernel_on_another_stream_may_write_between_the_rows(acl):
    tensor, other = DeviceTensor.from_host(np.zeros((8, 100), "u1"), "ascend:0"), Stream("ascend:0")
    memory, slot = tensor.memory(), blocks.staging(8, "ascend:0")
    slot[...] = 1
    memory.unpack(slot, [Strided(0, (8,), (100,), 1)])
    acl.launch_fill(tensor.address + 1, 99, 2, other.handle)
    other.synchronize()
    memory.synchronize()
    expected = np.zeros((8, 100), "u1")
    expected[:, 0], expected[0, 1:] = 1, 2
    assert np.array_equal(tensor.to_host(), expected)


def test_rows_of_memory_that_is_not_pinned_follow_queued_work(acl):
    tensor = DeviceTensor.from_host(np.zeros((8, 100), "u1"), "ascend:0")
    acl.launch_fill(tensor.address, 800, 5, tensor.stream.handle)
    since, column = counted(acl), np.empty(16, "u1")
    tensor.memory().pack([Strided(3, (8,), (100,), 2)], column)
    assert (set(column), since()) == ({5}, (["memcpy2d"], 16))


def test_a_column_within_the_device_moves_only_its_own_bytes(acl):
    array = np.arange(40 * 20_000, dtype="f4").reshape(40, -1)
    tensor = DeviceTensor.from_host(array, "ascend:0")
    since = counted(acl)
    blocks.assign(tensor[:, :1], tensor[:, -1:])
    assert since() == (["memcpy2d"] * 2, 2 * 40 * 4)
    array[:, :1] = array[:, -1:]
    assert np.array_equal(tensor.to_host(), array)


@pytest.mark.parametrize("index", [np.s_[:, ::2], np.s_[1:-1, 1:-1:3], np.s_[::-1, :1]], ids=str)
def test_dense_or_reversed_runs_take_one_window(acl, index):
    array = np.arange(200 * 200, dtype="i2").reshape(200, 200)
    tensor = DeviceTensor.from_host(array, "ascend:0")
    since = counted(acl)
    assert np.array_equal(tensor[index].to_host(), array[index])
    assert since()[0] == ["memcpy_async"]


def test_rows_past_the_limits_of_one_call(acl, monkeypatch):
    wide = np.random.default_rng(0).integers(0, 256, (2, 5_000_002), "u1")
    assert np.array_equal(DeviceTensor.from_host(wide, "ascend:0")[:, 1:].to_host(), wide[:, 1:])
    monkeypatch.setattr(ascend_memory, "_ROW_COST", 0)  # or it would take gigabytes to have so many rows
    monkeypatch.setattr(ascend_memory, "WIDEST_GAP", 1)
    tall = np.random.default_rng(0).integers(0, 256, ((5 << 20) + 3, 2), "u1")
    tensor = DeviceTensor.from_host(tall, "ascend:0")
    since = counted(acl)
    assert np.array_equal(tensor[:, 1:].to_host(), tall[:, 1:])
    assert since() == (["memcpy2d_async"] * 2, len(tall))


@pytest.mark.parametrize("lack", ["product", "pyACL"])
def test_windows_serve_where_rows_are_not_supported(lack):
    array = np.arange(600).reshape(20, 30)
    with fake_acl.installed(copies_rows=False) as acl:
        if lack == "pyACL":
            del acl.module.rt.memcpy2d, acl.module.rt.memcpy2d_async
        tensor = DeviceTensor.from_host(array, "ascend:0")
        array[:, 4:6] = -1
        blocks.assign(tensor[:, 4:6], array[:, 4:6])
        assert np.array_equal(tensor[:, 3:7].to_host(), array[:, 3:7])
        assert acl.calls.count("memcpy2d_async") == (lack == "product")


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
        (lambda rt, d, h, s: rt.create_context(0) and rt.destroy_stream(s), "current context"),
        (lambda rt, d, h, s: rt.set_device(1) or rt.memcpy(h, 8, d, 8, 2), "current device"),
        (lambda rt, d, h, s: rt.set_device(0) or rt.destroy_context(rt.get_context()[0]), "default context"),
        (lambda rt, d, h, s: rt.set_context(0), "null"),
        (lambda rt, d, h, s: rt.reset_device(0) or rt.reset_device(0), "must be set"),
        (lambda rt, d, h, s: rt.memcpy2d_async(d, 4, h, 8, 8, 2, 1, s), "fit each pitch"),
        (lambda rt, d, h, s: rt.memcpy2d_async(d, 1, h, 1, 1, 5242881, 1, s), "limited"),
        (lambda rt, d, h, s: rt.memcpy2d_async(d, 5000001, h, 5000001, 5000001, 1, 1, s), "limited"),
        (lambda rt, d, h, s: rt.memcpy2d_async(d, 8, 4096, 8, 8, 2, 1, s), "live pinned"),
        (lambda rt, d, h, s: rt.memcpy2d(d, 64, h, 8, 8, 3, 1), "live device"),
        (lambda rt, d, h, s: rt.memcpy2d(d, 8, d + 64, 8, 8, 2, 3), "between host and device"),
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
