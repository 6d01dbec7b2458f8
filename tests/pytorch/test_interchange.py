"""Torch tensors given to the calls that take arrays."""

import h5py
import ml_dtypes
import numpy as np
import pytest

import hpcparallel as hp
import hpcparallel.numpy as hnp
from hpcparallel.testing import assert_allclose

pytestmark = pytest.mark.mpi


def every_bfloat16(torch):
    """Return all bit patterns, NaNs too, as a transposed tensor and as an array."""
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    return torch.tensor(bits.view(np.int16)).view(torch.bfloat16).T, bits.view(ml_dtypes.bfloat16).T


def assert_same_bits(found, expected):
    assert (type(found), found.dtype, found.shape) == (np.ndarray, expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_bfloat16_crosses_bit_for_bit(torch, world, shared_path):
    tensor, array = every_bfloat16(torch)
    rows = hp.Layout(world.mesh("x"), "x")
    assert_same_bits(world.broadcast({"weights": [tensor]})["weights"][0], array)
    assert_same_bits(world.broadcast(tensor[:2, :3]), array[:2, :3])
    assert_same_bits(world.allgather(tensor), np.concatenate([array] * world.size))
    assert_same_bits(hp.distribute(tensor, rows).gather(), array)
    assert_same_bits(hnp.asarray(tensor).gather(), array)
    assert_same_bits(hp.array_api.from_dlpack(tensor).gather(), array)
    assert_same_bits(hp.DeviceTensor.from_dlpack(tensor).to_host(), array)
    t = hp.zeros(array.shape, rows, array.dtype)
    assert_same_bits(t.map(lambda block: tensor[t.index]).gather(), array)
    assert_same_bits(t.apply(lambda block: tensor[t.index], axes=1).gather(), array)
    t[...] = tensor
    assert_same_bits(t.gather(), array)
    hp.save(shared_path / "w.h5", {"w": tensor, "small": torch.arange(3)})
    assert_same_bits(hp.load(shared_path / "w.h5", "w").gather(), array)
    with h5py.File(shared_path / "w.h5") as file:
        assert file["small"][...].tolist() == [0, 1, 2]


def test_a_message_goes_from_a_tensor_into_a_tensor(torch, world):
    tensor, array = every_bfloat16(torch)
    out, before, after = (
        torch.zeros_like(tensor),
        (world.rank - 1) % world.size,
        (world.rank + 1) % world.size,
    )
    sending = [world.isend(tensor, after) for _ in range(2)]
    assert_same_bits(world.recv(before), array)
    world.recv(before, out=out)
    for each in sending:
        each.wait()
    assert torch.equal(out.view(torch.int16), tensor.view(torch.int16))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool", "complex64"])
def test_from_local_shares_a_tensors_memory(torch, world, name):
    tensor = torch.zeros(2, 6, dtype=getattr(torch, name))[:, ::2]
    t = hp.from_local(tensor, hp.Layout(world.mesh("x"), "x"))
    t.local[...] = 1
    assert (t.dtype.name, tensor.tolist()) == (name, [[1] * 3] * 2)


def test_views_that_pytorch_only_marks_keep_their_values(torch, world):
    z = torch.tensor([1 + 2j, 3 - 4j], requires_grad=True)
    assert world.broadcast(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert world.broadcast(z.conj().imag).tolist() == [-2, 4]
    for tensor in (z, z.detach().conj(), torch.ones(1).expand(2)):
        assert not hp.from_local(tensor, hp.Layout(world.mesh("x"), "x")).local.flags.writeable


def test_as_tensor_is_the_way_back(torch, world):
    tensor, array = every_bfloat16(torch)
    t = hp.distribute(array, hp.Layout(world.mesh("x"), "x"))
    own = hp.torch.as_tensor(t)
    assert (own.dtype, own.data_ptr()) == (torch.bfloat16, t.local.ctypes.data)
    assert torch.equal(own.view(torch.int16), tensor[t.index].view(torch.int16))
    values = np.arange(4)
    for odd in (values[::-1], values.astype(">i4"), np.broadcast_to(values, (2, 4)), values[1]):
        assert hp.torch.as_tensor(odd).tolist() == odd.tolist()
    with pytest.raises(hp.UnsupportedError, match="no dtype like datetime64"):
        hp.torch.as_tensor(values.astype("M8[s]"))


def test_numpys_functions_take_torch_indices(torch, world):
    whole, index = np.arange(6).reshape(3, 2), torch.tensor([[2, 0]])
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for function in (np.take, np.take_along_axis):
        assert_same_bits(function(t, index, axis=0).gather(), function(whole, index.numpy(), axis=0))


def test_collectives_still_return_what_numpy_would(torch, world):
    total = world.allreduce(torch.tensor(1.5))
    assert (type(total), total) == (np.float32, 1.5 * world.size)
    ones = torch.ones(3, dtype=torch.bfloat16)
    assert_same_bits(world.allreduce([ones, ones]), np.full((2, 3), world.size, ml_dtypes.bfloat16))
    t = hp.ones(3, hp.Layout(world.mesh("x"), "x"), ml_dtypes.bfloat16)
    assert_allclose(t + ones, 2 * ones)
