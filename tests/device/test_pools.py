import fake_acl
import pytest

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, Stream, blocks, pool_of

KIB = 1024


def test_buffers_are_aligned_distinct_and_reused(device, pool):
    sizes = [1, 63, 64, 65, 1000, 5000, 100_001]
    tensors = [DeviceTensor.empty(size, "u1", device) for size in sizes]
    addresses = [tensor.address for tensor in tensors]
    assert all(address % 64 == 0 for address in addresses)
    ranges = sorted(zip(addresses, sizes, strict=True))
    assert all(start + size <= ranges[i + 1][0] for i, (start, size) in enumerate(ranges[:-1]))
    del tensors
    tensors = [DeviceTensor.empty(size, "u1", device) for size in sizes]
    assert {tensor.address for tensor in tensors} == set(addresses)


def test_use_and_peak_are_reported(device, pool):
    before = pool.in_use
    first, second = (DeviceTensor.empty(size * KIB, "u1", device) for size in (4, 16))
    second.release()
    assert (pool.in_use - before, pool.cached, pool.peak - before) == (4 * KIB, 16 * KIB, 20 * KIB)
    pool.empty_cache()
    pool.reset_peak()
    assert (pool.cached, pool.peak - before) == (0, first.nbytes)


def test_changing_sizes_do_not_pile_up(device, pool):
    for size in range(1, 200):
        DeviceTensor.empty(size * KIB, "u1", device)
    assert pool.cached <= 2 * pool.peak


def test_the_limit_evicts_the_cache_and_then_raises(device, pool):
    before = pool.in_use
    pool.limit = before + 16 * KIB
    DeviceTensor.empty(12 * KIB, "u1", device)
    kept = DeviceTensor.empty(8 * KIB, "u1", device)
    assert pool.cached == 0
    message = f"9000 bytes were asked for, {before + 8192} are in use.*limit is {pool.limit}"
    with pytest.raises(MemoryError, match=message) as caught:
        DeviceTensor.empty(9000, "u1", device)
    assert isinstance(caught.value, hp.DeviceError)
    kept.release()
    pool.limit = before
    assert pool.cached == 0
    with pytest.raises(hp.ArgumentError, match="whole number"):
        pool.limit = "1 GiB"


def test_more_than_the_device_has(device):
    with pytest.raises(hp.DeviceError, match=f"Out of memory on {device}: {2**60} bytes"):
        DeviceTensor.empty(2**60, "u1", device)


def test_a_full_device_empties_the_cache_and_retries_once():
    with fake_acl.installed(capacity=100 * KIB) as acl:
        DeviceTensor.empty(64 * KIB, "u1", "ascend:0")
        kept = DeviceTensor.empty(48 * KIB, "u1", "ascend:0")
        assert [call for call in acl.calls if call in ("malloc", "free")] == ["malloc"] * 2 + [
            "free",
            "malloc",
        ]
        acl.calls.clear()
        free = 100 * KIB - kept.nbytes - 32
        with pytest.raises(MemoryError, match=f"device has {free} of 102400 free"):
            DeviceTensor.empty(64 * KIB, "u1", "ascend:0")
        assert acl.calls.count("malloc") == 2


def test_a_buffer_changes_streams_only_once_its_work_is_done(acl):
    pool, first, second = pool_of("ascend:0"), Stream("ascend:0"), Stream("ascend:0")
    address = pool.allocate(64, first).address
    acl.launch_fill(address, 64, 7, first.handle)
    assert pool.allocate(64, first).address == address
    assert acl.queues[first.handle], "the same stream needs no wait"
    tensor = DeviceTensor.from_host([1] * 8, "ascend:0", stream=second)
    assert tensor.address == address
    first.synchronize()
    assert tensor.to_host().tolist() == [1] * 8


def test_staging_is_pooled_and_lasts_as_long_as_any_view(accelerator):
    pinned = pool_of(accelerator, pinned=True)
    before = pinned.in_use
    slot = blocks.staging(1000, accelerator)[10:].view("u2")
    address = slot.ctypes.data - 10
    assert blocks.staging(1000, accelerator).ctypes.data != address
    del slot
    assert pinned.in_use == before
    assert blocks.staging(1000, accelerator).ctypes.data == address
    assert blocks.staging(0, accelerator).shape == (0,)
