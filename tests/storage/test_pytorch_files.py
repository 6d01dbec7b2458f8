"""What torch.save writes: state dicts in both forms, views, dtypes, and Hugging Face's folders of them."""

import base64
import collections
import importlib
import json
import os
import pathlib
import zipfile

import numpy as np
import pytest
from checkpoints import assert_same_tensors, llama, metadata_of, read, shards, write
from files import assert_same_bits, random_region
from jobs import only_exhaustive, script_on, succeeded
from memory_use import peak_bytes
from random_tensors import seeded
from torch_checkpoints import as_array, flattened, read_all

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage.filesystem import strided
from hpcparallel.storage.formats import open_tensor

DTYPES = """
bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
"""
FORMS = {
    "zip": {},
    "protocol_5": {"pickle_protocol": 5},
    "legacy": {"_use_new_zipfile_serialization": False},
    "legacy_protocol_4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


@pytest.fixture(params=FORMS)
def save(request, torch, tmp_path):
    def save_as_file(state):
        torch.save(state, tmp_path / "a.pt", **FORMS[request.param])
        return tmp_path / "a.pt"

    return save_as_file


def arrays(tensors):
    return {name: as_array(tensor) for name, tensor in tensors.items()}


def converted(src, folder, **options):
    hp.reshard(src, folder / "out.safetensors", progress=False, **options)
    return read(folder / "out.safetensors")


def test_a_training_state_keeps_its_tensors_and_values(torch, save, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.BatchNorm1d(5))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.randn(3, 7)).sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    state |= {"schedule": schedule.state_dict(), "history": [{"loss": torch.ones(2)}, [torch.zeros(3)]]}
    path = save(state)
    assert "optimizer.state.0.exp_avg" in flattened(state)
    assert_same_tensors(converted(path, tmp_path), arrays(flattened(state)))
    hp.reshard(path, tmp_path / "out.h5", progress=False)
    values = {"epoch": 3, "optimizer.param_groups.0.lr": 0.25, "schedule.milestones.5": 1}
    values |= {"optimizer.param_groups.0.betas": "[0.9, 0.999]", "optimizer.param_groups.0.fused": "null"}
    for file in (path, tmp_path / "out.h5"):
        assert values.items() <= hp.info(file, "model.0.bias").file_attrs.items()
    texts = {key: str(value) for key, value in values.items()} | {"format": "pt"}
    assert texts.items() <= metadata_of(tmp_path / "out.safetensors").items()


def test_plain_values_become_attributes(torch, save):
    cases = {
        "text": ("\u00e9\n", "\u00e9\n"),
        "huge": (2**70, str(2**70)),
        "mixed": ([1, "a", None, (2.5,)], '[1, "a", null, [2.5]]'),
        "empty": ({}, "{}"),
        "bytes": (b"\0\xff", base64.b64encode(b"\0\xff").decode()),
        "bytearray": (bytearray(b"a"), "YQ=="),
        "no_bytes": (b"", ""),
        "set": ({3}, "[3]"),
        "frozen": (frozenset([3]), "[3]"),
        "complex": (1 + 2j, "[1.0, 2.0]"),
        "size": (torch.Size([2, 3]), "[2, 3]"),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "device": (torch.device("cuda", 1), "cuda:1"),
        "path": (pathlib.Path("/a/b"), "/a/b"),
        "accuracy": (np.float64(0.5), 0.5),
        "table": (np.arange(4, dtype=">i2").reshape(2, 2).T, "[[0, 2], [1, 3]]"),
    }
    path = save({"w": torch.ones(1)} | {name: value for name, (value, _) in cases.items()})
    assert hp.info(path).file_attrs == {name: stored for name, (_, stored) in cases.items()}


def test_tuples_lone_tensors_and_parameters(torch, save):
    one, tagged, parameter = torch.arange(3.0), torch.ones(2), torch.nn.Parameter(torch.ones(2, 2))
    assert_same_tensors(read_all(save(one)), arrays({"tensor": one}))
    assert_same_tensors(read_all(save(parameter)), arrays({"tensor": parameter}))
    tagged.note = parameter.note = "kept apart from the values"
    found = read_all(save((one, {7: (tagged, parameter)})))
    assert_same_tensors(found, arrays({"0": one, "1.7.0": tagged, "1.7.1": parameter}))


def test_every_dtype_passes_bit_for_bit(torch, save):
    def noise(name):
        return torch.randint(2 if name == "bool" else 256, (3, 80), dtype=torch.uint8)

    tensors = {name: noise(name).view(getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {f"{name}.T": tensor[1:, 2:].T for name, tensor in tensors.items()}
    assert_same_tensors(read_all(save(tensors)), arrays(tensors))


def test_views_of_one_storage(torch, save, tmp_path):
    base, waves = torch.arange(210.0).reshape(5, 6, 7), torch.randn(3, 5, dtype=torch.complex64)
    views = {"base": base, "tied": base, "row": base[2], "one": base[1, 2, 3], "none": base[:, :0]}
    views |= {"turned": base.permute(2, 0, 1), "steps": base[::2, 1:, ::3], "diagonal": base[0].diagonal()}
    views |= {"expanded": base[0, :, :1].expand(4, 6, 3), "windows": base[0, 0].unfold(0, 3, 1)}
    views |= {"conjugate": waves.conj(), "adjoint": waves.mH, "negated": waves.clone().conj().imag}
    assert views["negated"].is_neg()
    assert_same_tensors(converted(save(views), tmp_path, max_buffer=256), arrays(views))


@pytest.mark.parametrize(("window", "gap"), [(64, 0), (300, 24), (1 << 18, 8192)])
def test_any_box_of_any_view(torch, tmp_path, monkeypatch, window, gap):
    monkeypatch.setattr(strided, "_WINDOW_BYTES", window)
    monkeypatch.setattr(strided, "_LONGEST_GAP", gap)
    for rng in seeded(60):
        shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 4))]
        strides = [rng.choice((0, 1, 1, 2, 7, 49, 343)) for _ in shape]
        view = torch.arange(9000, dtype=torch.int16).as_strided(shape, strides, rng.randrange(9))
        torch.save(view, tmp_path / "a.pt")
        box = tuple(tuple(sorted(rng.sample(range(extent + 1), 2))) for extent in shape)
        with open_tensor(str(tmp_path / "a.pt"), None) as stored:
            found = stored.read(box, np.empty(view.numel() * 2, np.uint8))
        assert_same_bits(found, view.numpy()[tuple(slice(*ends) for ends in box)])


def test_load_takes_regions(torch, tmp_path):
    view = torch.arange(1001.0).reshape(7, 11, 13).permute(1, 2, 0)
    torch.save({"a": {"w": view}}, tmp_path / "a.pth")
    for rng in seeded(20):
        region = random_region(rng, view.shape)
        assert np.array_equal(
            hp.load(tmp_path / "a.pth", "a.w", region=region).gather(), view.numpy()[region]
        )


def test_a_file_saved_from_a_gpu_without_checksums(torch, save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    with importlib.import_module("torch.utils.serialization").config.patch({"save.compute_crc32": False}):
        path = save({"w": torch.arange(5.0)})
    assert b"cuda:3" in path.read_bytes()
    assert read_all(path)["w"].tolist() == [0, 1, 2, 3, 4]


def test_an_ordered_dict_as_python_2_pickled_it(torch, save):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["w", torch.ones(2)]],)

    assert read_all(save(Old()))["w"].tolist() == [1, 1]


def test_offsets_past_4_gib(torch, tmp_path):
    """skip_data leaves holes for the values, so the file takes no room."""
    with torch.serialization.skip_data():
        torch.save(
            {"large": torch.empty(2**32 + 5, dtype=torch.uint8), "w": torch.ones(3)}, tmp_path / "a.pt"
        )
    start = torch.load(tmp_path / "a.pt", "meta")["w"].untyped_storage()._checkpoint_offset
    with open(tmp_path / "a.pt", "r+b") as file:
        os.pwrite(file.fileno(), np.float32([7, 8, 9]).tobytes(), start)
    assert start > 2**32
    assert hp.load(tmp_path / "a.pt", "w").gather().tolist() == [7, 8, 9]
    assert hp.load(tmp_path / "a.pt", "large", region=np.s_[-3:]).shape == (3,)


def test_a_file_that_is_saved_again_is_read_again(torch, save):
    for step in range(5):
        os.utime(path := save({"w": torch.ones(2), "step": step}), (0, 0))
        assert hp.info(path, "w").file_attrs == {"step": step}


def test_the_contents_name_the_format(torch, tmp_path):
    for name in ("model", "lightning.ckpt", "a.pth.tar"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
        assert converted(tmp_path / name, tmp_path)["w"].tolist() == [1, 1]
    for name in ("ours.pt", "ours.bin"):
        with pytest.warns(UserWarning, match="is written as HDF5"):
            hp.save(tmp_path / name, {"u": np.arange(3)})
        assert hp.load(tmp_path / name).gather().tolist() == [0, 1, 2]
        assert converted(tmp_path / name, tmp_path)["u"].tolist() == [0, 1, 2]


def test_shards_that_a_pattern_names(torch, tmp_path):
    tensors, config = llama(dtype="f4")
    for path, own in shards(tensors, config, tmp_path / "tp{tp}.pt", {"tp": 4}):
        torch.save({name: torch.from_numpy(shard) for name, shard in own.items()}, path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_tensors(
        converted(tmp_path / "tp{tp}.pt", tmp_path, src_mesh={"tp": 4}, rules="llama"), tensors
    )


def test_hugging_face_folders(torch, tmp_path, capsys):
    tensors, folder = {"a": torch.arange(3), "b": torch.ones(2, 3).T}, tmp_path / "hf"
    folder.mkdir()
    files = {name: f"pytorch_model-0000{at}-of-00002.bin" for at, name in enumerate(tensors, 1)}
    for name, file in files.items():
        torch.save({name: tensors[name]}, folder / file)
    (index := folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_tensors(converted(folder, tmp_path), arrays(tensors))
    assert_same_tensors(read_all(index), arrays(tensors))
    assert main(["inspect", str(folder)]) == main(["verify", str(folder)]) == 0
    assert "b (3, 2) float32" in " ".join(capsys.readouterr().out.split())
    index.write_text(json.dumps({"weight_map": files | {"c": files["a"]}}))
    with pytest.raises(hp.CorruptionError, match=r"lacks tensors .*\n  c"):
        read_all(folder)
    index.unlink()
    (folder / files["b"]).unlink()
    with pytest.raises(hp.StorageError, match="is one part of a checkpoint"):
        converted(folder, tmp_path)
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same_tensors(converted(folder, tmp_path), arrays(tensors))
    write(folder / "model.safetensors", {"preferred": np.ones(1)})
    assert list(converted(folder, tmp_path)) == list(read_all(folder)) == ["preferred"]


def test_a_folders_hdf5_file_comes_before_its_state_dict(torch, tmp_path):
    (folder := tmp_path / "both").mkdir()
    torch.save({"w": torch.ones(1), "version": torch.__version__}, folder / "pytorch_model.bin")
    assert hp.info(folder).file_attrs == {"version": str(torch.__version__)}
    hp.save(folder / "m.h5", {"u": np.ones(1)})
    assert list(converted(folder, tmp_path)) == ["u"]


def test_a_work_directory_with_a_model_in_it_stays_one(torch, tmp_path, capsys):
    torch.save({"w": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    hp.save(tmp_path / "checkpoint-000001.h5", {"u": np.ones(1)})
    assert main(["inspect", str(tmp_path)]) == main(["verify", str(tmp_path)]) == 0
    listed, verified = capsys.readouterr().out.split("\nok ")
    assert all("checkpoint-000001.h5" in text for text in (listed, verified))


@pytest.mark.parametrize("state", [{"a.b": 1, "a": {"b": 2}}, {"a": {1: 1, "1": 2}}, {"a": [{}], "a.0": 1}])
def test_names_that_collide_are_refused(save, state):
    with pytest.raises(hp.UnsupportedError, match=r"both get the name '(a\.b|1|a\.0)'"):
        read_all(save(state))


def test_truncated_and_compressed_files_are_refused(torch, save):
    path = save({"w": torch.ones(500)})
    data = path.read_bytes()
    for size in (40, 200, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(hp.CorruptionError, match=r"truncated|damaged"):
            hp.info(path, "w")
    path.write_bytes(data)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, member in members.items():
                new.writestr(name, member)
        with pytest.raises(hp.UnsupportedError, match="has been compressed"):
            hp.info(path, "w")


@pytest.mark.parametrize("view", [lambda t: t.T, only_exhaustive(lambda t: t[:, ::2])])
def test_a_view_needs_no_more_memory(torch, tmp_path, view):
    tensor = view(torch.arange(3001 * 4001, dtype=torch.int32).reshape(3001, 4001))
    torch.save(tensor, tmp_path / "a.pt")
    _, peak = peak_bytes(lambda: hp.reshard(tmp_path / "a.pt", tmp_path / "b.safetensors", progress=False))
    assert peak < 25 << 20
    assert np.array_equal(read(tmp_path / "b.safetensors")["tensor"], tensor.numpy())


def test_ranks_read_it_where_pytorch_is_not_installed(torch, tmp_path):
    torch.save({"w": torch.arange(77.0).reshape(7, 11).bfloat16().T}, tmp_path / "a.pt")
    script = """
        sys.modules["torch"] = None
        found = hp.load("a.pt", "w", hp.Layout(hp.world().mesh("x"), None, "x"))
        assert (found.local == np.arange(77).reshape(7, 11).T[found.index]).all()
    """
    succeeded(script_on(2, script, cwd=tmp_path))
