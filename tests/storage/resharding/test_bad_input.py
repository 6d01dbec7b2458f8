"""Each fault is raised on every rank, with the sources as they were and nothing new on disk."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from checkpoints import assert_model, contents, llama, pattern_in, read, save_model, write

import hpcparallel as hp

pytestmark = pytest.mark.mpi

MESH = {"pp": 2, "tp": 4}
MODEL = llama(tied=True, layers=2)
DOWN, KEY = "model.layers.1.mlp.down_proj.weight", "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def refused(shared_path, once):
    src = once(save_model, shared_path / "in", *MODEL, MESH)

    def check(error, message, src=src, dst=shared_path / "out/{tp}.safetensors", **options):
        before = once(contents, shared_path)
        with pytest.raises(error, match=message):
            hp.reshard(src, dst, **{"src_mesh": MESH, "dst_mesh": {"tp": 2}, "rules": "llama"} | options)
        assert once(contents, shared_path) == before

    return check


@pytest.fixture
def last(shared_path):
    return shared_path / "in/model_pp1_tp3.safetensors"


def change(path, name, how):
    tensors = read(path)
    tensors[name] = how(tensors.get(name))
    write(path, {name: array for name, array in tensors.items() if array is not None}, {"format": "pt"})


def one_bit_off(array):
    changed = array.view("u2").copy()
    changed.flat[-1] ^= 1
    return changed.view(array.dtype)


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        (DOWN, lambda a: None, "A shard of .*down_proj.* is missing(.|\n)*none in:\n.*pp1_tp3"),
        ("model.norm.weight", lambda a: None, "A shard of 'model.norm.weight' is missing"),
        (DOWN, lambda a: a[1:], r"down_proj.* disagree in shape.*\n  \(6, 5\) in .*pp1_tp3"),
        (DOWN, lambda a: a[:, 2:], "disagree in shape"),
        (DOWN, lambda a: a[0], "disagree in shape"),
        (KEY, lambda a: a[1:], "disagree in shape"),
        ("model.embed_tokens.weight", lambda a: a[1:], "disagree in shape"),
        (DOWN, lambda a: a.view("f2"), "disagree in dtype: it is bfloat16 in .*, but float16 in .*pp1_tp3"),
        ("model.norm.weight", one_bit_off, r"replicas of 'model.norm.weight' differ.*pp1_tp3.*index \(6,\)"),
        (KEY, one_bit_off, r"replicas of .*k_proj.* differ: .*pp1_tp2.* and .*pp1_tp3.*index \(2, 6\)"),
        ("model.embed_tokens.weight", one_bit_off, "replicas of .* differ: .*pp0_tp3.* and .*pp1_tp3"),
        (
            "vision.weight",
            lambda a: np.ones(2),
            "No rule of llama matches 1 of the tensors:\n  vision.weight",
        ),
    ],
)
def test_shards_that_dont_belong_together(refused, once, last, name, how, message):
    once(change, last, name, how)
    refused(ValueError, message, max_buffer=64)


def test_missing_and_damaged_files(refused, once, last):
    refused(hp.ArgumentError, "but there is also .*pp0_tp2", src_mesh={"pp": 2, "tp": 2})
    once(os.truncate, last, 900)
    refused(hp.CorruptionError, "pp1_tp3.safetensors is truncated")
    once(last.write_text, "version 1 of a text file")
    refused(hp.CorruptionError, "the limit is 100,000,000")
    once(last.unlink)
    refused(FileNotFoundError, "1 of the 8 shards are missing:\n.*pp1_tp3")


def test_a_part_of_a_model_is_not_taken_for_the_whole(refused, once, shared_path):
    def remove(pattern):
        for path in shared_path.glob(pattern):
            path.unlink()

    config = shared_path / "in/config.json"
    once(config.write_text, json.dumps(MODEL[1] | {"num_hidden_layers": 3}))
    refused(hp.StorageError, "has 3 layers, but no source has layer 2")
    once(config.write_text, json.dumps(MODEL[1] | {"head_dim": 3, "num_key_value_heads": 1}))
    once(remove, "in/*tp[23].safetensors")
    refused(hp.LayoutError, "doesn't divide into 12 attention heads", src_mesh={"pp": 2, "tp": 2})
    once(config.write_text, json.dumps(MODEL[1] | {"hidden_size": 36, "num_attention_heads": 6}))
    refused(hp.LayoutError, "A head has size 3 if .*, but 6 by .*config.json", src_mesh={"pp": 2, "tp": 2})


def test_heads_and_layers_that_cant_be_cut_that_way(refused, once, shared_path):
    fitting = r"make tp one of \[1, 2, 4, 6, 12\]"
    refused(hp.LayoutError, f"2 key-value heads can't be cut into 3 .*\n.*{fitting}", dst_mesh={"tp": 3})
    refused(hp.LayoutError, "12 attention heads can't be cut into 8", dst_mesh={"tp": 8})
    refused(hp.LayoutError, "2 layers can't fill 3 stages", dst=shared_path / "{pp}.h5", dst_mesh={"pp": 3})
    refused(hp.LayoutError, "heads must be at least 1", heads=0)
    config = shared_path / "in/config.json"
    once(config.write_text, '{"num_attention_heads": "12"}')
    refused(hp.ArgumentError, "num_attention_heads in .*config.json must be a whole number")
    once(config.write_text, '{"num_attention_heads": 12,}')
    refused(hp.ArgumentError, "config.json is not valid JSON.* line 1")
    once(config.unlink)
    refused(hp.ArgumentError, "there is no config.json beside the sources")
    refused(hp.LayoutError, "A head has size 3 .* 12 attention heads, but 1 .* 12 key-value heads", heads=12)


def test_a_target_that_is_a_source_by_any_name(refused, once, shared_path, last):
    refused(hp.ArgumentError, "is also a source", dst=shared_path / "in/model_pp0_tp{tp}.safetensors")
    refused(hp.ArgumentError, "is also a source", dst=shared_path / "no/../in/model_pp0_tp{tp}.safetensors")
    for link in (os.symlink, os.link):
        once(link, last, shared_path / f"{link.__name__}1.safetensors")
        dst = shared_path / f"{link.__name__}{{tp}}.safetensors"
        refused(hp.ArgumentError, "is also a source, as .*pp1_tp3", dst=dst)


def test_patterns_and_meshes_that_dont_agree(refused, shared_path):
    refused(hp.ArgumentError, "names the axis pp, but src_mesh has no axes", src_mesh=None)
    refused(hp.ArgumentError, "has no {tp}", dst=shared_path / "one.safetensors")
    refused(hp.ArgumentError, "nothing says how the tensors are cut", rules=None)
    refused(hp.ArgumentError, r"no rules 'lama'.\nName one of .*'gpt2', 'llama'", rules="lama")
    refused(hp.ArgumentError, "A target is a .safetensors file", dst=shared_path / "{tp}.bin")
    refused(NotADirectoryError, "config.json is a file", dst=shared_path / "in/config.json/a/{tp}.h5")
    refused(hp.LayoutError, "may have 65,536 positions", dst_mesh={"tp": 10**30})
    refused(hp.LayoutError, "A mesh maps axis names to sizes", dst_mesh=2)
    mesh = {"tp": 12, "dp": 12}
    refused(hp.ArgumentError, "Two targets are the same file", dst=shared_path / "{tp}{dp}.h5", dst_mesh=mesh)


def test_folders_that_are_not_one_whole_checkpoint(refused, once, shared_path):
    folder = shared_path / "hf"
    refused(hp.ArgumentError, "has 8 files that could be meant", src=shared_path / "in", src_mesh=None)
    src = pattern_in(shared_path / "in", MESH)
    hp.reshard(src, folder, src_mesh=MESH, rules="llama", max_file_size=4000)
    index, parts = folder / "model.safetensors.index.json", sorted(folder.glob("*.safetensors"))
    refused(hp.ArgumentError, "is also a source", src=folder, src_mesh=None, dst=folder, dst_mesh=None)
    once(shutil.copy, parts[0], folder / "model.safetensors")
    refused(hp.ArgumentError, "are two checkpoints", src=folder, src_mesh=None)
    once((folder / "model.safetensors").unlink)
    once(change, parts[1], "model.norm.weight", lambda a: None)
    refused(hp.CorruptionError, "lacks .*\n  model.norm.weight", src=folder, src_mesh=None)
    once(parts[1].unlink)
    refused(FileNotFoundError, parts[1].name, src=folder, src_mesh=None)
    once(index.write_text, '{"weight_map": {"w": "../in/model_pp0_tp0.safetensors"}}')
    refused(hp.ArgumentError, "outside its folder", src=folder, src_mesh=None)
    once(index.unlink)
    refused(hp.StorageError, "is one part of a checkpoint", src=folder, src_mesh=None)


@pytest.mark.parametrize("suffix", [".safetensors", ".h5"])
@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_disk_that_fails_on_one_rank_leaves_the_old_targets(
    refused, world, shared_path, monkeypatch, call, suffix
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "")

    dst = shared_path / f"{{tp}}{suffix}"
    if world.rank == 0:
        (shared_path / f"1{suffix}").write_text("old")
    # Files this small have one writer: the rank that writes their headers.
    if world.rank == min(world.size - 1, suffix == ".safetensors"):
        monkeypatch.setattr(os, call, full)
    refused(hp.StorageError, "No space left", dst=dst)


def test_a_failure_between_two_renames_leaves_no_old_shard_among_the_new(
    world, once, shared_path, monkeypatch
):
    def replace(draft, target, real=os.replace):
        if target.endswith("1.safetensors"):
            raise OSError(errno.EIO, "")
        real(draft, target)

    src = once(save_model, shared_path / "in", *MODEL)
    once(save_model, shared_path / "out", *llama(tied=True, layers=2, dtype="f2"), {"tp": 2})
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(hp.StorageError, match="Input/output error"):
        hp.reshard(src, pattern_in(shared_path / "out", {"tp": 2}), dst_mesh={"tp": 2}, rules="llama")
    assert sorted(once(os.listdir, shared_path / "out")) == ["config.json", "model_tp0.safetensors"]


def test_a_source_that_changes_meanwhile_is_noticed(refused, last, monkeypatch):
    def touching(fd, buffers, offset, real=os.preadv):
        os.utime(last, (1, 1))
        return real(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", touching)
    refused(hp.StorageError, "pp1_tp3.safetensors changed while it was read")


@pytest.mark.mpi(min_size=2)
def test_ranks_that_disagree(refused, world):
    refused(hp.MismatchError, "disagree", dst_mesh={"tp": 2 if world.rank else 4})
    refused(hp.MismatchError, "disagree", dry_run=world.rank == 1)


def test_what_is_doubtful_is_said_once(world, once, shared_path, recwarn):
    src, out = once(save_model, shared_path / "in", *MODEL, {"tp": 2}), shared_path / "out"
    second = shared_path / "in/model_tp1.safetensors"
    once(write, second, once(read, second), {"format": "np"})
    once(write, out / "model_x2.safetensors", {})
    once((out / "config.json").write_text, "mine")
    hp.reshard(src, pattern_in(out, {"x": 2}), src_mesh={"tp": 2}, dst_mesh={"x": 2}, rules="llama")
    assert_model(pattern_in(out, {"x": 2}), *MODEL, {"x": 2})
    assert (out / "config.json").read_text() == "mine"
    expected = ["metadata differ in ['format']", "left from a larger mesh", "axes ['x']", "is not the same"]
    for words, warning in zip(expected * (world.rank == 0), recwarn, strict=True):
        assert words in str(warning.message)
