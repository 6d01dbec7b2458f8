"""The folders of torch.distributed.checkpoint, in both forms, as PyTorch saves them from 4 processes."""

import io
import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch_checkpoints
from checkpoints import assert_same_tensors, metadata_of, read, shards
from jobs import cli, finish, script_on, start, succeeded
from torch_checkpoints import CONFIG, as_array, read_all, save_alone, save_in_chunks

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage.resharding.copying import Copier

pytestmark = pytest.mark.filterwarnings("ignore:.* is read as the shards of")


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    succeeded(finish(start([sys.executable, torch_checkpoints.__file__, folder]), timeout=300))
    return folder


@pytest.fixture
def expected(torch, saved):
    return lambda name: {
        key: as_array(whole) for key, whole in torch.load(saved / f"{name}.expected").items()
    }


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / "in")


@pytest.fixture
def alone(torch, tmp_path):
    """A checkpoint of one tensor, in three chunks and files."""
    save_in_chunks(tmp_path / "in", {"w": torch.arange(14.0).reshape(7, 2)}, 3, single_file_per_rank=False)
    return tmp_path / "in"


def refused(src, error, message):
    out = src.parent / "out.safetensors"
    with pytest.raises(error, match=message):
        hp.reshard(src, out, progress=False)
    assert not out.exists()


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata.state_dict_metadata["w"], list(metadata.storage_data.values()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    "name", ["fsdp", "fsdp_over_tp", "hsdp", "dtensor", "sharded", "sharded_in_parts", "consolidated"]
)
def test_a_folder_gives_whole_tensors(saved, expected, tmp_path, name):
    assert_same_tensors(read_all(saved / name), expected(name))
    hp.reshard(saved / name, tmp_path / "out.safetensors", progress=False, max_buffer=160)
    assert_same_tensors(read(tmp_path / "out.safetensors"), expected(name))
    assert not any("DCP" in key for key in metadata_of(tmp_path / "out.safetensors") or ())


def test_other_values_become_attributes(saved, tmp_path, capsys):
    hp.reshard(saved / "fsdp", tmp_path / "out.h5", progress=False)
    for path in (saved / "fsdp", saved / "fsdp/.metadata", tmp_path / "out.h5"):
        attrs = hp.info(path, "optim.state.0.weight.exp_avg").file_attrs
        assert (attrs["epoch"], attrs["optim.param_groups.0.lr"]) == (3, 0.25)
        assert json.loads(attrs["optim.param_groups.0.params"])[0] == "0.weight"
    assert main(["inspect", str(saved / "fsdp")]) == main(["verify", f"{saved}/fsdp:model.0.bias"]) == 0
    assert "model.0.weight (10, 7) float32 280 B chunks (3, 7)" in " ".join(capsys.readouterr().out.split())


def test_tensors_and_streams_within_other_items(torch, tmp_path):
    save_alone(tmp_path, {"pair": (torch.arange(3), 5), "loader": io.BytesIO(b"a")})
    assert read_all(tmp_path)["pair.0"].tolist() == [0, 1, 2]
    assert hp.info(tmp_path).file_attrs == {"pair.1": 5, "loader": "YQ=="}


def test_ranks_cut_it_by_the_config_beside_it(saved, expected, tmp_path):
    dst = tmp_path / "tp{tp}.safetensors"
    succeeded(cli("reshard", "-n", 3, "--rules", "llama", "--dst-mesh", "tp=2", saved / "llama", dst))
    for path, own in shards(expected("llama"), CONFIG, dst, {"tp": 2}):
        assert_same_tensors(read(path), own)
    assert json.loads((tmp_path / "config.json").read_text()) == CONFIG


def test_every_rank_learns_of_a_damaged_chunk(alone):
    last = alone / "__0_2.distcp"
    last.write_bytes(bytes(last.stat().st_size))
    script = """
        import pytest
        sys.modules["torch"] = None
        rows = hp.load("in", "w", hp.Layout(hp.world().mesh("x"), None, "x"), region=np.s_[:6])
        assert (rows.local == np.arange(12).reshape(6, 2)[rows.index]).all()
        for call in (lambda: hp.load("in"), lambda: hp.reshard("in", "out.h5")):
            with pytest.raises(hp.CorruptionError, match="chunk .6:7, 0:2. of 'w' in in/__0_2.distcp"):
                call()
    """
    succeeded(script_on(2, script, cwd=alone.parent))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensor, _: tensor.chunks.pop(1), r"leave a gap in its shape \(7, 2\):\n  \[0:3, 0:2\] in "),
        (lambda tensor, _: tensor.chunks.clear(), "leave a gap"),
        (lambda tensor, _: setattr(tensor.chunks[0], "sizes", (4, 2)), "overlap in"),
        (lambda tensor, _: setattr(tensor, "size", (6, 2)), "reach outside"),
        (lambda tensor, _: setattr(tensor.chunks[0], "offsets", (1, 0)), r"no file for 'w' at \(1, 0\)"),
        (lambda _, items: setattr(items[0], "relative_path", "../x"), "outside its folder"),
        (lambda _, items: setattr(items[0], "relative_path", "/x"), "outside its folder"),
        (lambda _, items: vars(items[0]).update(vars(items[2])), r"is \(3, 2\) float32, but .* \(1, 2\)"),
    ],
)
def test_metadata_that_dont_fit_are_refused(alone, edit, message):
    edit_metadata(alone, edit)
    refused(alone, hp.CorruptionError, message)


def test_a_save_that_is_not_whole_is_refused(alone):
    last = alone / "__0_2.distcp"
    refused(last, hp.ArgumentError, "only some chunks")
    os.utime(last, (0, last.stat().st_mtime + 60))
    with pytest.warns(UserWarning, match="__0_2.distcp is newer than .* interrupted"):
        hp.reshard(alone, alone.parent / "out.h5", dry_run=True)
    os.truncate(last, last.stat().st_size - 1)
    refused(alone, hp.CorruptionError, "__0_2.distcp is truncated")
    last.unlink()
    refused(alone, FileNotFoundError, "1 of the checkpoint's 3 data files are missing:\n.*__0_2.distcp")
    (alone / ".metadata.tmp").touch()
    refused(alone, hp.CorruptionError, "has a .metadata.tmp, so its save was interrupted")
    (alone / ".metadata.tmp").unlink()
    (alone / ".metadata").unlink()
    refused(alone, hp.CorruptionError, "has no .metadata, so its save was interrupted")


def test_what_it_cant_read_is_refused_by_name(saved, alone):
    refused(saved / "each_rank", hp.UnsupportedError, "use_collectives=False")
    refused(saved / "dtensor.pt", hp.UnsupportedError, "DTensor .* .full_tensor")
    edit_metadata(alone, lambda _, items: setattr(items[0], "transform_descriptors", ["stream.zstd/1"]))
    refused(alone, hp.UnsupportedError, "stream transform 'stream.zstd/1'")


def test_a_source_is_neither_a_target_nor_may_it_change(alone, monkeypatch):
    (link := alone.parent / "link.h5").symlink_to(alone / "__0_1.distcp")
    with pytest.raises(hp.ArgumentError, match="is also a source"):
        hp.reshard(alone, link)
    run = Copier.run
    for name in (".metadata", "__0_1.distcp"):
        monkeypatch.setattr(
            Copier, "run", lambda *a, file=alone / name: (run(*a), os.utime(file, (0, 2**31)))
        )
        refused(alone, hp.StorageError, f"{name} changed while it was read")


@pytest.mark.parametrize("name", ["model.safetensors", "weights.safetensors", "weights.h5"])
def test_a_converted_model_comes_before_the_folders_own_checkpoint(alone, tmp_path_factory, name):
    out = tmp_path_factory.mktemp("converted")
    hp.save(out / "other.h5", {"other": np.ones(2)})
    hp.reshard(out / "other.h5", alone / name, progress=False)
    with pytest.warns(UserWarning, match=f"two checkpoints, and .*{name} is read.*metadata"):
        assert [each.name for each in hp.reshard(alone, out / "a", progress=False).tensors] == ["other"]
    assert read_all(alone / ".metadata")["w"].ravel().tolist() == list(range(14))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_safetensors_within_data_files_are_refused_by_name(torch, tmp_path):
    from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat

    writer = FileSystemWriter(tmp_path / "in", serialization_format=SerializationFormat.SAFETENSORS)
    torch.distributed.checkpoint.save({"w": torch.ones(3)}, storage_writer=writer, no_dist=True)
    refused(tmp_path / "in", hp.UnsupportedError, "serialization_format=SAFETENSORS")


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (b"cpathlib\n", b"cpathlib._local\n"),
        (b"distributed.checkpoint", b"distributed._shard.checkpoint"),
        (b"checkpoint.metadata\nTensorProperties", b"_shard.sharded_tensor.metadata\nTensorProperties"),
        (b"checkpoint.metadata\n_MEM_FORMAT", b"_shard.sharded_tensor.metadata\nMEM_FORMAT"),
    ],
)
def test_the_modules_of_other_releases(alone, new, old):
    data = pickle.dumps(pickle.loads((alone / ".metadata").read_bytes()), 3)
    assert new in data
    (alone / ".metadata").write_bytes(data.replace(new, old))
    assert read_all(alone)["w"].ravel().tolist() == list(range(14))


def test_one_ranks_safetensors_file_is_not_a_checkpoint(copy_of):
    first, second, *_ = sorted(copy_of("sharded").iterdir())
    for path in (first, second.rename(second.with_name("model.safetensors"))):
        refused(path, hp.ArgumentError, "has only one rank's chunks")
        with pytest.warns(UserWarning, match="has only one rank's chunks"):
            assert hp.info(path, "uneven").shape == (3, 3)


def test_safetensors_files_that_are_missing_or_left_over(copy_of):
    folder = copy_of("sharded_in_parts")
    files = sorted(folder.iterdir())
    for name, message in [
        ("00005-model-00001-of-00002", "overlap"),
        ("00001-model-00001-of-00001", "2 saves"),
    ]:
        extra = shutil.copy(files[0], folder / f"shard-{name}.safetensors")
        refused(folder, hp.CorruptionError, message)
        extra.unlink()
    files[-2].unlink()
    for file in files[2:4]:
        file.unlink()
    refused(folder, hp.CorruptionError, "leave a gap")
    for file in files[4:6] + files[-1:]:
        file.unlink()
    with pytest.warns(UserWarning, match="is read as the shards of ranks 1 to 1. .* no more ranks"):
        hp.reshard(folder, folder.parent / "out.h5", dry_run=True)


def test_an_unfinished_consolidation_is_refused(copy_of, expected):
    folder = copy_of("consolidated")
    (folder / "model.safetensors.index.json").unlink()
    refused(folder, hp.CorruptionError, "hasn't finished .*\nName .*sharded instead")
    assert_same_tensors(read_all(folder / "sharded"), expected("consolidated"))


@pytest.mark.exhaustive
def test_thousands_of_files_need_few_descriptors(torch, tmp_path):
    whole = torch.arange(4000 * 3).reshape(4000, 3)
    save_in_chunks(tmp_path / "in", {"w": whole}, 1, single_file_per_rank=False)
    script = """
        import resource
        hp.world()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        hp.reshard("in", "out.safetensors")
    """
    succeeded(script_on(2, script, cwd=tmp_path))
    assert np.array_equal(read(tmp_path / "out.safetensors")["w"], whole.numpy())
