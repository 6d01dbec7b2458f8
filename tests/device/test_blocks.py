import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcparallel as hp
from hpcparallel.device import DeviceTensor, blocks, devices
from hpcparallel.device.backends import ascend_memory, cuda
from hpcparallel.device.memory import Strided, coalesce_views
from hpcparallel.layout.planner.transfer import View

SHAPE = (5, 7, 13)
DTYPES = st.sampled_from(["u1", "i2", "S3", "f8", "c16"])
CUTS = st.tuples(*(st.slices(extent) for extent in SHAPE))


def numbered(shape, dtype):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


def part_of(array, cut):
    """Return the offset and strides of `array[cut]`, as NumPy reports them."""
    view = array[cut]
    return View(view.ctypes.data - array.ctypes.data, view.shape, view.strides)


def host_buffer(kind, nbytes, device):
    if kind == "unpinned":
        return np.zeros(nbytes + 1, np.uint8)[1:]
    return blocks.staging(nbytes + 3, device)[3 if kind == "unaligned" else 0 :][:nbytes]


@pytest.fixture(params=[(4 << 20, 64 << 10), (100, 16)], ids=["whole", "windowed"])
def windows(request, monkeypatch):
    monkeypatch.setattr(ascend_memory, "WINDOW", request.param[0])
    monkeypatch.setattr(ascend_memory, "WIDEST_GAP", request.param[1])


@settings(max_examples=40)
@given(DTYPES, st.lists(CUTS, min_size=1, max_size=3), st.sampled_from(["pinned", "unaligned", "unpinned"]))
def test_pack_and_unpack_agree_with_numpy(device, windows, dtype, cuts, kind):
    array = numbered(SHAPE, dtype)
    cuts = [cut for cut in [np.s_[1:2], *cuts] if array[cut].size]
    parts = [coalesce_views(array.itemsize, part_of(array, cut))[0] for cut in cuts]
    expected = b"".join(array[cut].tobytes() for cut in cuts)
    slot = host_buffer(kind, len(expected) + 5, device)
    slot[...] = 255
    source = blocks.memory_of(blocks.copy_to(array, device))
    source.pack(parts, slot)
    source.synchronize()
    assert slot.tobytes() == expected + b"\xff" * 5

    background = array[::-1, ::-1, ::-1].copy()
    block = blocks.copy_to(background, device)
    target = blocks.memory_of(block)
    target.unpack(slot, parts)
    target.synchronize()
    for cut in cuts:
        background[cut] = array[cut]
    assert np.array_equal(blocks.on_host(block), background)


@settings(max_examples=25)
@given(DTYPES, CUTS)
def test_views_are_filled_copied_and_assigned(device, windows, dtype, cut):
    array = numbered(SHAPE, dtype)
    block = blocks.copy_to(array, device)
    view = blocks.view(block, cut)
    assert blocks.is_contiguous(view) == array[cut].flags.c_contiguous
    copy = blocks.copy_to(view, device)
    assert blocks.is_contiguous(copy)
    assert np.array_equal(blocks.on_host(copy), array[cut])
    blocks.fill(view, 7)
    filled = array.copy()
    filled[cut] = 7
    assert np.array_equal(blocks.on_host(block), filled)
    blocks.assign(view, copy)
    assert np.array_equal(blocks.on_host(block), array)


def test_copies_within_one_block(device, windows):
    array = numbered((6, 16), "f4")
    block = blocks.copy_to(array, device)
    cuts = [(np.s_[4], np.s_[0]), (np.s_[1:4, 5:2:-1], np.s_[1:4, :3]), (np.s_[1:4, 9:10], np.s_[1:4, 13:])]
    pairs = []
    for theirs, ours in cuts:
        source, target = part_of(array, theirs), part_of(array, ours)
        repeated = np.broadcast_to(array[theirs], target.shape).strides
        pairs.append(coalesce_views(4, View(source.offset, target.shape, repeated), target))
        array[ours] = array[theirs]
    memory = blocks.memory_of(block)
    memory.copy_from(blocks.memory_of(block), pairs)
    memory.synchronize()
    assert np.array_equal(blocks.on_host(block), array)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("f4", np.nan), (ml_dtypes.bfloat16, 1.5), ("u1,f4", (1, 2.5)), ("i8", np.arange(3)), ("?", True)],
)
def test_fill_casts_as_numpy_does(device, dtype, value):
    expected = np.empty((2, 3), dtype)
    expected[...] = value
    block = blocks.empty((2, 3), expected.dtype, device)
    blocks.fill(block, value)
    assert blocks.on_host(block).tobytes() == expected.tobytes()


def test_what_a_block_says_of_itself(device):
    for shape in [(), (0, 3), (4, 3)]:
        array = numbered(shape, "f4")
        block = blocks.copy_to(array, device)
        assert blocks.is_block(block)
        assert blocks.as_block(block) is block
        assert blocks.is_writable(block)
        assert (blocks.device_of(block), block.shape, block.nbytes) == (device, shape, array.nbytes)
        assert np.array_equal(blocks.on_host(blocks.view(block, ())), array)
    top, bottom = blocks.view(block, (slice(2),)), blocks.view(block, (slice(None, 1, -1),))
    assert blocks.may_overlap(block, bottom)
    assert not blocks.may_overlap(top, bottom)
    assert not blocks.may_overlap(block, array)
    assert not blocks.is_block([1, 2])


def test_a_device_tensor_is_a_block_without_a_copy(device):
    tensor = DeviceTensor.from_host([1, 2], device)
    block = blocks.as_block(tensor)
    assert isinstance(block, np.ndarray) == (device == "cpu")
    assert blocks.device_of(block) == device
    blocks.fill(block, 5)
    assert tensor.to_host().tolist() == [5, 5]


def test_copies_between_devices(acl, device):
    array = numbered(SHAPE, "f4")
    there = blocks.copy_to(blocks.view(blocks.copy_to(array, "ascend:0"), np.s_[1:, ::2]), device)
    back = blocks.copy_to(there, "ascend:0")
    assert (blocks.device_of(there), blocks.device_of(back)) == (device, "ascend:0")
    assert np.array_equal(blocks.on_host(there), array[1:, ::2])
    assert np.array_equal(back.to_host(), array[1:, ::2])


def test_device_memory_is_hidden_from_mpi(accelerator, monkeypatch):
    monkeypatch.delenv("HPCPARALLEL_CUDA_AWARE_MPI", raising=False)
    memory = blocks.memory_of(blocks.copy_to(np.arange(8, dtype="u1"), accelerator))
    assert memory.exposed(Strided(2, (), (), 3)) is None
    monkeypatch.setenv("HPCPARALLEL_CUDA_AWARE_MPI", "1")
    exposed = memory.exposed(Strided(2, (), (), 3))
    assert exposed is None if accelerator == "ascend" else exposed.get().tolist() == [2, 3, 4]


def test_cupy_is_not_given_a_foreign_byte_order(cupy):
    with pytest.raises(hp.UnsupportedError, match="byte order"):
        blocks.copy_to(np.ones(2, ">f4"), "cuda:0")


@pytest.mark.parametrize("name", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:x", "cpu:1", "", None, 0, []])
def test_unknown_devices_are_named(name):
    with pytest.raises(hp.DeviceError, match="Devices are 'cpu', 'cuda'"):
        blocks.resolve(name)


def test_a_number_past_the_last_device(accelerator):
    with pytest.raises(hp.DeviceError, match=f"no device '{accelerator}:99'"):
        blocks.resolve(f"{accelerator}:99")


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({}, 0),
        ({"SLURM_LOCALID": "3"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, 1),
        ({"MPI_LOCALRANKID": "0", "SLURM_LOCALID": "1"}, 0),
        ({"MPI_LOCALRANKID": "", "SLURM_LOCALID": "1"}, 1),
    ],
)
def test_before_mpi_starts_the_launcher_picks_the_device(acl, monkeypatch, variables, index):
    monkeypatch.setattr(devices, "_place_on_node", None)
    for name in devices._LOCAL_RANKS:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert blocks.resolve("ascend") == f"ascend:{index}"


def test_an_old_cupy_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(__version__="13.6.0"))
    with pytest.raises(hp.DeviceError, match=r"needs CuPy 14 or later, not 13\.6"):
        cuda.library.__wrapped__()


def test_vendor_modules_load_on_first_use_and_their_absence_is_explained():
    script = """
import sys
import hpcparallel as hp
import hpcparallel.device.blocks
hp.DeviceTensor.from_host([1], "cpu").to_host()
assert not {"cupy", "acl", "mpi4py"} & set(sys.modules)
sys.modules.update(cupy=None, acl=None)
for device in ("cuda", "ascend:0"):
    try:
        hp.DeviceTensor.empty(1, "f4", device)
    except hp.DeviceError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "pip install '.[cuda13]'" in done.stdout
    assert "CANN toolkit" in done.stdout
