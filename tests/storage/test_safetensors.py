import numpy as np
import pytest
from checkpoints import DTYPES, PACKED, packed_values, random_bits, write, write_packed, write_raw
from files import assert_holds, on_first

import hpcparallel as hp


@pytest.mark.mpi
def test_load_reads_every_dtype_into_any_layout(world, shared_path):
    path, mesh = shared_path / "model.safetensors", world.mesh("x")
    tensors = {code: random_bits((5, 11), dtype) for code, dtype in DTYPES.items()}
    small = {"step": np.array(7), "empty": np.zeros((0, 3), "f2")}
    on_first(world, lambda: write(path, tensors | small))
    for name, whole in tensors.items():
        assert_holds(hp.load(path, name, hp.Layout(mesh, None, hp.Cyclic("x", block=2))), whole)
    for name, whole in small.items():
        assert_holds(hp.load(path, name), whole)
    assert_holds(
        hp.load(path, "I16", region=np.s_[1:4, ::-3], dtype="f4"), tensors["I16"][1:4, ::-3].astype("f4")
    )


@pytest.mark.mpi
@pytest.mark.parametrize("code", PACKED)
def test_load_gives_values_of_under_a_byte_a_byte_each(world, shared_path, code):
    path, whole = shared_path / "w.safetensors", packed_values((4, 4099), code)
    on_first(world, lambda: write_packed(path, code, whole))
    assert_holds(hp.load(path, hp.Layout(world.mesh("x"), None, "x"), max_buffer=4096), whole)


def test_info_gives_the_shape_the_dtype_and_the_metadata(tmp_path):
    write(
        path := tmp_path / "m.safetensors",
        {"a": np.zeros((2, 3), DTYPES["BF16"]), "b": np.ones(1)},
        {"k": "v"},
    )
    info = hp.info(path, "a")
    assert (info.shape, info.dtype, info.file_attrs) == ((2, 3), DTYPES["BF16"], {"k": "v"})
    with pytest.raises(hp.UnknownNameError, match=r"no tensor 'c'.\nIt has \['a', 'b'\]"):
        hp.info(path, "c")
    with pytest.raises(hp.UnknownNameError, match="has 2 tensors"):
        hp.info(path)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "nbytes", "message"),
    [
        ({"a": entry()}, 7, "truncated"),
        ({"a": entry()}, 9, "its tensors end at"),
        ({"a": entry(offsets=(0, 4))}, 4, "don't fit F32 of shape"),
        ({"a": entry(), "b": entry(offsets=(4, 12))}, 12, "'b' starts at byte"),
        ({"a": entry(offsets=(4, 12))}, 12, "'a' starts at byte"),
        ({"a": entry(shape=(-2, -1))}, 8, "out of range"),
        ({"a": entry(shape=(2.0,))}, 8, "out of range"),
        ({"a": entry(shape=(0, 1 << 62, 4), offsets=(0, 0))}, 0, "out of range"),
        ({"a": entry(shape=(3,), offsets=(0, 1), dtype="F4")}, 1, "don't fit F4"),
        ({"a": {"dtype": "F32"}}, 0, "needs a dtype, a shape and two data_offsets"),
        ({"a": entry(dtype="F128")}, 8, "dtype 'F128'"),
        ({"__metadata__": {"step": 1}, "a": entry()}, 8, "not all strings"),
        (b'{"a": 1, "a": 2}', 0, "names 'a' twice"),
        (b"[]", 0, "not a JSON object"),
        (b'{"a\xff": 1}', 0, "damaged"),
        pytest.param(b"[" * 100_000, 0, "damaged", id="deep"),
    ],
)
def test_a_damaged_header_is_named(tmp_path, header, nbytes, message):
    write_raw(path := tmp_path / "m.safetensors", header, bytes(nbytes))
    with pytest.raises(hp.Error, match=message) as caught:
        hp.info(path, "a")
    assert str(path) in str(caught.value)


def test_a_file_cut_off_anywhere_is_truncated(tmp_path):
    write(path := tmp_path / "m.safetensors", {"a": np.arange(3)})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(hp.CorruptionError, match="truncated"):
            hp.info(path, "a")


def test_an_oversized_header_is_refused_unread(tmp_path):
    with open(path := tmp_path / "m.safetensors", "wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(200_000_000)
    with pytest.raises(hp.CorruptionError, match="100,000,001 bytes, and the limit is 100,000,000"):
        hp.info(path, "a")
