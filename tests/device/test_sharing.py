import ml_dtypes
import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, blocks, pool_of


class Interface:
    """Exposes just one of a tensor's array protocols, like an array from another library."""

    def __init__(self, tensor, name):
        self.tensor = tensor
        setattr(self, name, getattr(tensor, name))


def through_torch(tensor):
    return pytest.importorskip("torch").from_dlpack(tensor).numpy()


def through_interface(tensor):
    return np.asarray(Interface(tensor, "__array_interface__"))


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, through_interface, through_torch])
def test_a_host_view_is_shared_and_keeps_its_memory_from_reuse(export):
    pool = pool_of("cpu")
    before = pool.in_use
    tensor = DeviceTensor.from_host(np.arange(6.0).reshape(2, 3), "cpu")
    view = export(tensor)
    assert view.ctypes.data == tensor.address
    view[0, 0] = 9
    assert tensor.to_host()[0, 0] == 9
    tensor.release()
    DeviceTensor.from_host(np.zeros((2, 3)), "cpu")
    assert view.tolist() == [[9, 1, 2], [3, 4, 5]]
    del view
    if export is through_interface:
        del tensor
    assert pool.in_use == before


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ">f4", "M8[s]", "U2", [("a", "u1"), ("b", "f4")]])
def test_numpy_views_keep_their_dtype_and_strides(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    view = np.asarray(DeviceTensor.from_host(array, "cpu")[::-1, 1::2])
    assert view.dtype == array.dtype
    assert np.array_equal(view, array[::-1, 1::2])


def test_numpy_memory_is_imported_in_place():
    array = np.arange(12).reshape(3, 4)
    tensor = DeviceTensor.from_dlpack(array.T[::-1])
    array += 1
    assert np.array_equal(tensor.to_host(), array.T[::-1])
    array.flags.writeable = False
    assert not np.asarray(DeviceTensor.from_dlpack(array)[1:]).flags.writeable
    with pytest.raises(hp.UnsupportedError, match="from_host"):
        DeviceTensor.from_dlpack([1, 2])


def test_torch_memory_is_imported_in_place():
    torch = pytest.importorskip("torch")
    theirs = torch.arange(6).reshape(2, 3).T
    tensor = DeviceTensor.from_dlpack(theirs)
    assert tensor.address == theirs.data_ptr()
    theirs += 1
    del theirs
    assert tensor.to_host().tolist() == [[1, 4], [2, 5], [3, 6]]
    with pytest.raises(hp.UnsupportedError, match="gradient"):
        DeviceTensor.from_dlpack(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("export", ["asarray", "from_dlpack"])
def test_a_cupy_view_is_shared_and_keeps_its_memory_from_reuse(cupy, export):
    pool = pool_of("cuda:0")
    before = pool.in_use
    tensor = DeviceTensor.from_host(np.arange(6.0), "cuda:0")
    view = getattr(cupy, export)(tensor)
    assert view.data.ptr == tensor.address
    with cupy.cuda.Stream(non_blocking=True):
        view += 1
        assert tensor.to_host().tolist() == [1, 2, 3, 4, 5, 6]
    tensor.release()
    DeviceTensor.from_host(np.zeros(6), "cuda:0")
    assert view.get().tolist() == [1, 2, 3, 4, 5, 6]
    del view, tensor
    assert pool.in_use == before


def test_cuda_memory_is_imported_in_place(cupy):
    array = cupy.arange(12).reshape(3, 4)[:, 1::2]
    tensor = DeviceTensor.from_dlpack(array)
    assert (tensor.device, tensor.address) == ("cuda:0", array.data.ptr)
    assert tensor.to_host().tolist() == [[1, 3], [5, 7], [9, 11]]
    for value in (tensor, Interface(array, "__cuda_array_interface__")):
        assert blocks.is_block(value)
        block = blocks.as_block(value)
        assert isinstance(block, cupy.ndarray)
        assert (block.data.ptr, block.strides) == (array.data.ptr, array.strides)


def test_a_copy_within_a_gpu_has_finished_on_return(cupy):
    copy = blocks.copy_to(cupy.arange(6).reshape(2, 3).T, "cuda:0")
    with cupy.cuda.Stream(non_blocking=True):
        assert copy.get().tolist() == [[0, 3], [1, 4], [2, 5]]


class BothProtocols(Interface):
    """Like a PyTorch tensor on a GPU, it has DLPack too."""

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.mark.parametrize("library", ["other", "torch"])
def test_bfloat16_on_a_gpu_keeps_its_dtype(cupy, library):
    values = np.array([1.5, -2, 3], ml_dtypes.bfloat16)
    array = blocks.copy_to(values, "cuda:0")
    if library == "torch":
        if not (torch := pytest.importorskip("torch")).cuda.is_available():
            pytest.skip("PyTorch has no GPU")
        given = torch.from_dlpack(array)
    else:
        given = BothProtocols(array, "__cuda_array_interface__")
    block = blocks.as_block(given)
    assert (block.dtype, block.data.ptr) == (values.dtype, array.data.ptr)
    assert np.array_equal(blocks.on_host(block), values)


def test_numpy_never_copies_from_a_device_silently(accelerator):
    tensor = DeviceTensor.empty(3, "f4", accelerator)
    assert not hasattr(tensor, "__array_interface__")
    with pytest.raises(hp.UnsupportedError, match="to_host"):
        np.asarray(tensor)


def test_ascend_has_no_exchange_protocol(acl):
    tensor = DeviceTensor.empty(3, "f4", "ascend")
    assert not hasattr(tensor, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="to_host"):
        np.from_dlpack(tensor)
