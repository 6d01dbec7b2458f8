import copy
import gc
import threading

import ml_dtypes
import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, Stream, copies

DTYPES = ["?", "u1", "f2", ml_dtypes.bfloat16, ">i4", "f8", "c16", "M8[s]", "S3", [("a", "u1"), ("b", "f4")]]


def random_bits(shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, np.random.default_rng(0).integers(0, 256, nbytes, np.uint8))


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


def test_a_copy_keeps_shape_and_bits_and_frees_nothing(device):
    for dtype in DTYPES:
        for shape in [(), (0,), (3, 0, 2), (1, 7, 1), (5, 13)]:
            array = random_bits(shape, dtype)
            with DeviceTensor.from_host(array, device) as tensor:
                assert (tensor.shape, tensor.dtype, tensor.device) == (shape, array.dtype, device)
                assert (tensor.ndim, tensor.size, tensor.nbytes) == (array.ndim, array.size, array.nbytes)
                assert_same_bits(tensor.to_host(), array)
                assert_same_bits(tensor.to_host(), array)


def test_copies_share_nothing_with_the_host(device):
    array = np.arange(5)
    tensor = hp.DeviceTensor.from_host(array, device)
    array[:] = 0
    tensor.to_host()[:] = 0
    assert tensor.to_host().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("slot", [3, 64, 1000])
def test_any_host_order_passes_through_small_slots(device, monkeypatch, slot):
    monkeypatch.setattr(copies, "SLOT", slot)
    monkeypatch.setattr(copies, "_MIN_BYTES_PER_THREAD", 100)
    whole = np.arange(3 * 7 * 11, dtype="f4").reshape(3, 7, 11)
    for array in [whole, whole.T, whole[::-1, 1::2, ::-3], np.broadcast_to(whole[0, 0], (4, 11))]:
        assert_same_bits(DeviceTensor.from_host(array, device).to_host(), array)


def test_a_copy_of_several_whole_slots(device):
    array = np.arange(2 * copies.SLOT // 8 + 1001)
    assert np.array_equal(DeviceTensor.from_host(array, device).to_host(), array)


def test_slices_are_views_that_outlive_their_base(device):
    array = np.arange(7 * 11).reshape(7, 11)
    tensor = DeviceTensor.from_host(array, device)
    cuts = [np.s_[2:5], np.s_[1:-1, 3:], np.s_[::-2, ::3], np.s_[5:2], np.s_[...]]
    views = [tensor[cut] for cut in cuts]
    assert views[1].address == tensor.address + (11 + 3) * 8
    tensor.release()
    DeviceTensor.from_host(-array, device)
    for cut, view in zip(cuts, views, strict=True):
        assert_same_bits(view.to_host(), array[cut])
        assert view.is_contiguous == array[cut].flags.c_contiguous
    with pytest.raises(hp.UnsupportedError, match="slices"):
        views[0][1]
    with pytest.raises(hp.IndexingError):
        views[0][:, :, :]


def test_wrapped_memory_is_shared_and_never_freed(device, pool):
    owner = DeviceTensor.from_host(np.arange(10, dtype="i2"), device)
    held = pool.in_use
    with DeviceTensor.from_address(owner.address + 6, (2, 3), "i2", device) as wrapped:
        assert wrapped.to_host().tolist() == [[3, 4, 5], [6, 7, 8]]
    assert (pool.in_use, pool.cached) == (held, 0)
    wrapped = DeviceTensor.from_address(owner.address, 2, "i2", device, owner=owner)
    del owner
    assert pool.in_use == held
    assert wrapped.to_host().tolist() == [0, 1]
    with pytest.raises(ValueError, match="address of 8 bytes must be at least 1"):
        DeviceTensor.from_address(0, 2, "f4", device)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((9,), {}, (9,)),
        ((9,), {"is_hwc": False}, (9,)),
        ((5, 7), {}, (1, 5, 7, 1)),
        ((5, 7), {"is_hwc": False}, (1, 1, 5, 7)),
        ((5, 7, 3), {}, (1, 5, 7, 3)),
        ((3, 5, 7), {"is_hwc": False}, (1, 3, 5, 7)),
        ((1, 5, 1, 1), {}, (1, 5, 1, 1)),
        ((5, 7, 4), {"channels": [4]}, (1, 5, 7, 4)),
        ((1, 4, 5, 7), {"is_hwc": False, "channels": (4,)}, (1, 4, 5, 7)),
    ],
)
def test_an_image_becomes_a_batch_of_one(device, shape, options, expected):
    image = random_bits(shape, "u1")
    assert_same_bits(DeviceTensor.from_image(image, device, **options).to_host(), image.reshape(expected))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((), {}, "1 to 4 dimensions"),
        ((1, 1, 5, 7, 3), {}, "1 to 4 dimensions"),
        ((2, 5, 7, 3), {}, "batch of 2"),
        ((3, 5, 4), {}, "HWC, has 4 channels"),
        ((4, 5, 3), {"is_hwc": False}, "CHW, has 4 channels"),
        ((1, 3, 5, 7), {"is_hwc": False, "channels": (4,)}, "has 3 channels"),
    ],
)
def test_other_images_are_refused(shape, options, message):
    with pytest.raises(hp.ArgumentError, match=message):
        DeviceTensor.from_image(np.zeros(shape), "cpu", **options)


@pytest.mark.parametrize("ending", ["release", "with", "del", "cycle"])
def test_all_that_it_owns_goes_with_it(device, pool, ending):
    gc.collect()  # Earlier tests' garbage may hold some of the pool.
    before, destroyed = pool.in_use, []
    tensor = DeviceTensor.empty((3, 5), "f4", device)
    assert tensor.add_workspace(1000).nbytes == tensor.workspace.nbytes == 1000
    tensor.add_float_array([0.5, 2])
    tensor.add_int_array([2**40, -1])
    tensor.attach_descriptor(77, destroyed.append)
    assert_same_bits(tensor.float_arrays[0].to_host(), np.array([0.5, 2], "f4"))
    assert_same_bits(tensor.int_arrays[0].to_host(), np.array([2**40, -1], "i8"))
    assert tensor.descriptor == 77
    assert pool.in_use >= before + 60 + 1000 + 8 + 16
    if ending == "release":
        tensor.release()
        tensor.release()
    elif ending == "with":
        with pytest.raises(KeyError), tensor:
            raise KeyError
    elif ending == "del":
        del tensor
    else:
        tensor.itself = tensor
        del tensor
        gc.collect()
    assert (pool.in_use, destroyed) == (before, [77])


def test_a_failing_destructor_stops_nothing_else(device, pool):
    before = pool.in_use
    tensor = DeviceTensor.empty(4, "f4", device)
    workspace = tensor.add_workspace(10)
    tensor.attach_descriptor(0, lambda handle: 1 / handle)
    with pytest.raises(ZeroDivisionError):
        tensor.release()
    tensor.release()
    assert workspace.released
    assert pool.in_use == before


def test_use_after_release_raises(device):
    tensor = DeviceTensor.empty(4, "f4", device)
    tensor.release()
    uses = [
        *(tensor.to_host, tensor.as_array, tensor.synchronize, tensor.__enter__, tensor.__dlpack__),
        lambda: tensor.address,
        lambda: tensor.workspace,
        lambda: tensor[1:],
        lambda: tensor.add_workspace(1),
        lambda: tensor.add_float_array([1]),
        lambda: tensor.add_int_array([1]),
        lambda: tensor.attach_descriptor(1, print),
    ]
    for use in uses:
        with pytest.raises(hp.DeviceError, match="released"):
            use()


def test_bad_extras_are_refused():
    tensor = DeviceTensor.empty(4, "f4", "cpu")
    for nbytes in (0, -1, None, 1.5):
        with pytest.raises(ValueError, match="workspace's size"):
            tensor.add_workspace(nbytes)
    for values in (None, [], ["a"], [1j]):
        with pytest.raises(hp.ArgumentError, match="real numbers"):
            tensor.add_float_array(values)
    for values in ([1.5], [2**63], [2**70]):
        with pytest.raises(hp.ArgumentError, match="integers"):
            tensor.add_int_array(values)
    with pytest.raises(hp.ArgumentError, match="function that destroys"):
        tensor.attach_descriptor(1, None)
    tensor.add_workspace(8)
    tensor.attach_descriptor(1, id)
    with pytest.raises(hp.ArgumentError, match="one workspace"):
        tensor.add_workspace(8)
    with pytest.raises(hp.ArgumentError, match="one descriptor"):
        tensor.attach_descriptor(2, id)
    with pytest.raises(hp.UnsupportedError, match="to_host"):
        copy.copy(tensor)  # two owners would destroy one descriptor twice
    with pytest.raises(hp.UnsupportedError, match="never pickles"):
        DeviceTensor.from_host([None], "cpu")


def test_streams(device):
    default = DeviceTensor.empty(1, "u1", device).stream
    with Stream(device) as stream:
        tensor = DeviceTensor.from_host([1, 2], device, stream=stream)
        assert tensor.stream is tensor.add_workspace(1).stream is stream
        assert stream.handle != default.handle
        assert (tensor.context is None) == (device == "cpu")
        borrower = DeviceTensor.from_host([3], device, stream=stream.native)
        assert borrower.stream.handle == stream.handle
        borrower.stream.close()
        assert tensor.to_host().tolist() == [1, 2]
    stream.close()
    tensor.release()
    with pytest.raises(hp.DeviceError, match="closed"):
        _ = stream.handle
    with pytest.raises(hp.ArgumentError, match="not a stream"):
        DeviceTensor.empty(1, "u1", device, stream="fast")


def test_threads_share_a_device(device, pool):
    before, results = pool.in_use, {}

    def work(number):
        with Stream(device) as stream:
            tensors = (DeviceTensor.from_host(np.full(50, number), device, stream=stream) for _ in range(30))
            results[number] = {int(value) for tensor in tensors for value in tensor.to_host()}

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: {0}, 1: {1}, 2: {2}}
    assert pool.in_use == before
