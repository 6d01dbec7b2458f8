"""The emulation of CUDA is strict. These tests make mistakes on purpose, so they skip on a real GPU."""

import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(os.environ.get("CUDA") != "emulated", reason="run with CUDA=emulated")

STORE = 'extern "C" __global__ void store(long long address) { *(int *)address = 1; }'


@pytest.fixture
def runtime(cupy):
    with cupy.cuda.Device(0):
        yield cupy.cuda.runtime
        cupy.cuda.runtime.deviceSynchronize()


@pytest.fixture
def pinned(cupy):
    array = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.uint8, 4)
    array[:] = 0
    return array


@pytest.fixture
def zeros(cupy, runtime):
    array = cupy.zeros(4, np.uint8)
    runtime.deviceSynchronize()
    return array


def copy(runtime, target, source, stream):
    to, origin = (
        each.ctypes.data if isinstance(each, np.ndarray) else each.data.ptr for each in (target, source)
    )
    runtime.memcpyAsync(to, origin, source.nbytes, runtime.memcpyDefault, stream.ptr)


def peek(cupy, array):
    """Return the first element as it is now, through a stream that waits for nothing."""
    return array.get(stream=cupy.cuda.Stream(non_blocking=True)).flat[0]


def test_a_kernel_runs_only_at_a_wait(cupy, zeros):
    zeros += 1
    assert peek(cupy, zeros) == 0
    cupy.cuda.Stream.null.synchronize()
    assert peek(cupy, zeros) == 1


def test_a_library_runs_only_at_a_wait(cupy, runtime):
    array = cupy.array([2, 1])
    runtime.deviceSynchronize()
    array.sort()
    assert peek(cupy, array) == 2
    assert array.get()[0] == 1


@pytest.mark.parametrize(("non_blocking", "seen"), [(False, 1), (True, 0)])
def test_only_blocking_streams_keep_their_order_with_the_default_one(cupy, zeros, non_blocking, seen):
    stream = cupy.cuda.Stream(non_blocking=non_blocking)
    first, second = zeros[:2], zeros[2:]
    with stream:
        first += 1
    assert first.get()[0] == seen
    second += 1
    assert second.get(stream=stream)[0] == seen


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, 0)])
@pytest.mark.parametrize("writer_is_older", [True, False])
def test_waiting_for_the_device_does_not_order_two_streams(
    cupy, runtime, zeros, writer_is_older, waits, seen
):
    writer, reader = [cupy.cuda.Stream(), cupy.cuda.Stream()][:: 1 if writer_is_older else -1]
    with writer:
        zeros += 1
    if waits:
        reader.wait_event(writer.record())
    with reader:
        read = zeros.copy()
    with writer:
        writer.record()
    runtime.deviceSynchronize()
    assert read.get()[0] == seen


def test_an_event_covers_only_the_work_before_it(cupy, zeros):
    zeros += 1
    event = cupy.cuda.Stream.null.record()
    zeros += 1
    event.synchronize()
    assert peek(cupy, zeros) == 1


def test_an_event_is_not_done_at_once_but_polling_ends(cupy, zeros):
    zeros += 1
    event = cupy.cuda.Stream.null.record()
    assert not event.done
    assert any(event.done for _ in range(100))
    assert peek(cupy, zeros) == 1


def test_a_wait_covers_only_its_own_device(cupy, runtime, zeros):
    zeros += 1
    cupy.cuda.Device(1).synchronize()
    assert peek(cupy, zeros) == 0


def test_a_copy_to_pinned_memory_needs_a_wait(cupy, runtime, zeros, pinned):
    zeros += 7
    copy(runtime, pinned, zeros, cupy.cuda.Stream.null)
    assert pinned[0] == 0
    cupy.cuda.Stream.null.synchronize()
    assert pinned[0] == 7


@pytest.mark.parametrize(("registered", "seen"), [(False, 1), (True, 2)])
def test_only_a_pageable_source_may_change_after_the_call(cupy, runtime, zeros, registered, seen):
    host = np.ones(4, np.uint8)
    if registered:
        runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
    copy(runtime, zeros, host, cupy.cuda.Stream.null)
    host[:] = 2
    assert peek(cupy, zeros) == 0
    assert zeros.get()[0] == seen
    if registered:
        runtime.hostUnregister(host.ctypes.data)


def test_memory_must_stay_registered_until_its_copy_ends(cupy, runtime, zeros):
    host = np.ones(4, np.uint8)
    runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
    with pytest.raises(runtime.CUDARuntimeError, match="AlreadyRegistered"):
        runtime.hostRegister(host.ctypes.data + 1, 1, 0)
    copy(runtime, zeros, host, cupy.cuda.Stream.null)
    runtime.hostUnregister(host.ctypes.data)
    with pytest.raises(runtime.CUDARuntimeError, match="went while a copy was queued"):
        runtime.deviceSynchronize()


def test_freeing_waits_for_the_device(cupy, runtime, zeros):
    address = runtime.malloc(1)
    zeros += 1
    runtime.free(address)
    assert peek(cupy, zeros) == 1


def test_new_memory_holds_junk_and_copies_stay_within_it(runtime):
    address, host = runtime.malloc(8), np.zeros(9, np.uint8)
    runtime.memcpy(host.ctypes.data, address, 8, runtime.memcpyDefault)
    assert host[:8].all()
    with pytest.raises(runtime.CUDARuntimeError, match="end 1 past"):
        runtime.memcpy(host.ctypes.data, address, 9, runtime.memcpyDefault)
    runtime.free(address)
    with pytest.raises(runtime.CUDARuntimeError, match="no live allocation"):
        runtime.memcpy(host.ctypes.data, address, 8, runtime.memcpyDefault)
    with pytest.raises(runtime.CUDARuntimeError, match="not the start of live memory"):
        runtime.free(address)


def test_rows_are_copied_at_their_pitches(runtime, zeros):
    host = np.arange(1, 7, dtype=np.uint8)
    runtime.memcpy2DAsync(zeros.data.ptr, 2, host.ctypes.data, 3, 1, 2, runtime.memcpyDefault, 0)
    assert zeros.get().tolist() == [1, 0, 4, 0]
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidPitch"):
        runtime.memcpy2DAsync(zeros.data.ptr, 1, host.ctypes.data, 3, 2, 2, runtime.memcpyDefault, 0)


def test_errors_pass_through_the_compiled_code_of_cupy(cupy):
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, np.uint8)
    with pytest.raises(cupy.cuda.compiler.CompileException, match="nonsense"):
        cupy.RawKernel(STORE.replace("= 1", "= nonsense"), "store").compile()


def test_the_host_cannot_read_device_memory(cupy):
    code = "import ctypes, cupy; a = cupy.zeros(1); print(a, flush=True); ctypes.string_at(a.data.ptr, 1)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == ("[0.]\n", -signal.SIGSEGV)


def test_a_kernel_faults_on_a_misaligned_address(cupy, runtime, zeros):
    cupy.RawKernel(STORE, "store")((1,), (1,), (zeros.data.ptr + 1,))
    with pytest.raises(runtime.CUDARuntimeError, match="misaligned"):
        runtime.deviceSynchronize()


def test_a_kernel_needs_peer_access_to_reach_another_device(cupy, runtime, zeros):
    kernel = cupy.RawKernel(STORE, "store")
    with cupy.cuda.Device(1):
        runtime.deviceDisablePeerAccess(0)
        kernel((1,), (1,), (zeros.data.ptr,))
        with pytest.raises(runtime.CUDARuntimeError, match="IllegalAddress"):
            runtime.deviceSynchronize()
        runtime.deviceEnablePeerAccess(0)
        kernel((1,), (1,), (zeros.data.ptr,))
        runtime.deviceSynchronize()
        runtime.deviceDisablePeerAccess(0)
    assert zeros.view(np.int32).get()[0] == 1


def test_a_launch_is_checked(cupy, runtime, zeros):
    kernel, stream = cupy.RawKernel(STORE, "store"), cupy.cuda.Stream()
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidConfiguration"):
        kernel((1,), (1025,), (zeros.data.ptr,))
    with cupy.cuda.Device(1), pytest.raises(runtime.CUDARuntimeError, match="a stream of device 0"):
        kernel((1,), (1,), (zeros.data.ptr,), stream=stream)


@pytest.mark.mpi(min_size=2)
def test_another_process_sees_memory_only_after_its_owner_waits(world, cupy, runtime):
    from mpi4py.MPI import COMM_WORLD as everyone

    def first_byte(address):
        host = np.empty(1, np.uint8)
        runtime.memcpy(host.ctypes.data, address, 1, runtime.memcpyDefault)
        return host[0]

    ours = runtime.malloc(16)
    runtime.memset(ours, 1, 16)
    runtime.deviceSynchronize()
    handles = everyone.allgather(runtime.ipcGetMemHandle(ours))
    assert len(handles[0]) == 64
    with pytest.raises(runtime.CUDARuntimeError, match="not the start"):
        runtime.ipcGetMemHandle(ours + 1)
    with pytest.raises(runtime.CUDARuntimeError, match="its own handle"):
        runtime.ipcOpenMemHandle(handles[world.rank])
    theirs = runtime.ipcOpenMemHandle(handles[world.rank - 1])

    stream = cupy.cuda.Stream(non_blocking=True)
    runtime.memsetAsync(ours, 2 + world.rank, 16, stream.ptr)
    everyone.barrier()
    assert first_byte(theirs) == 1
    everyone.barrier()
    stream.synchronize()
    everyone.barrier()
    assert first_byte(theirs) == 2 + (world.rank - 1) % world.size

    runtime.ipcCloseMemHandle(theirs)
    with pytest.raises(runtime.CUDARuntimeError, match="no live allocation"):
        first_byte(theirs)
    everyone.barrier()
    runtime.free(ours)
    everyone.barrier()
    with pytest.raises(runtime.CUDARuntimeError, match="was freed"):
        runtime.ipcOpenMemHandle(handles[world.rank - 1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_floats_of_16_bits_round_as_on_the_host(cupy, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = exact[:-1] / 2 + exact[1:] / 2
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), exact * np.float32(1.0003)])
        expected = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(cupy.asarray(values).astype(dtype).astype(np.float32).get(), expected)


def test_the_threads_of_a_block_meet_at_barriers_and_shuffles(cupy):
    values = np.random.default_rng(0).integers(0, 9, 3000)
    array = cupy.asarray(values)
    assert array.sum() == values.sum()
    assert np.array_equal(array.cumsum().get(), values.cumsum())
    assert np.array_equal(array[array > 4].get(), values[values > 4])
