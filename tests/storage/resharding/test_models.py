"""The shipped rules, and the kinds of source and target, against shards that NumPy cuts."""

import json
import resource

import h5py
import numpy as np
import pytest
import safetensors
from checkpoints import (
    DTYPES,
    PACKED,
    assert_model,
    assert_same_tensors,
    contents,
    gpt2,
    llama,
    metadata_of,
    packed_values,
    pattern_in,
    random_bits,
    read,
    save_model,
    shards,
    write,
    write_packed,
)
from files import assert_holds, flip_byte
from jobs import only_exhaustive

import hpcparallel as hp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]

BY_COLUMNS = '[[rule]]\nnames = "*"\nlayout = "-,tp"'


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        (llama(), None, {"pp": 2, "tp": 2}),
        only_exhaustive(llama(), {"tp": 4}, {"tp": 6}),
        only_exhaustive(llama(tied=True), {"tp": 2, "pp": 3}, {"pp": 2, "dp": 2, "tp": 4}),
        (llama(tied=True, kv_heads=1), {"pp": 2, "tp": 3}, None),
        (llama(kv_heads=12, layers=11, vocabulary=2), {"tp": 3}, {"pp": 4}),
        only_exhaustive(gpt2(), None, {"pp": 2, "tp": 3}),
        (gpt2(prefix=""), {"pp": 3, "tp": 2}, {"tp": 3}),
    ],
)
def test_each_file_holds_the_shards_that_numpy_cuts(shared_path, once, model, before, after):
    src, dst = once(save_model, shared_path / "in", *model, before), pattern_in(shared_path / "a/b", after)
    sources, rules = contents(shared_path / "in"), "gpt2" if "n_head" in model[1] else "llama"
    summary = hp.reshard(src, dst, src_mesh=before, dst_mesh=after, rules=rules, max_buffer=400)
    assert_model(dst, *model, after)
    assert contents(shared_path / "in") == sources
    assert {file.path for file in summary.files} == set(map(str, contents(shared_path / "a")))
    assert json.loads((shared_path / "a/b/config.json").read_text()) == model[1]


def test_options_stand_in_for_the_config_and_a_model_without_a_head_is_tied(shared_path, once):
    tensors, config = llama(tied=True)
    src, mesh = shared_path / "one.safetensors", {"pp": 2, "tp": 4}
    once(write, src, tensors, {"format": "pt"})
    dst = shared_path / "stage{pp:02d}/tp{tp}.safetensors"
    hp.reshard(src, dst, dst_mesh=hp.Mesh(mesh), rules="llama", heads=12, kv_heads=2)
    assert_model(dst, tensors, config, mesh)


def test_every_dtype_passes_bit_for_bit_into_the_file_that_the_library_would_write(shared_path, once):
    tensors = {code: random_bits((5, 7), dtype) for code, dtype in DTYPES.items()}
    tensors |= {"empty é": np.zeros((0, 3), "f4"), "deep": random_bits((2, 5, 3, 2), "i2")}
    once(write, shared_path / "one.safetensors", tensors, {"note": 'ü\n"'})
    once((shared_path / "rules.toml").write_text, BY_COLUMNS)
    cut, options = shared_path / "tp{tp}.safetensors", {"rules": shared_path / "rules.toml", "max_buffer": 32}
    hp.reshard(shared_path / "one.safetensors", cut, dst_mesh={"tp": 4}, **options)
    for at in range(4):
        expected = {name: np.array_split(whole, 4, 1)[at] for name, whole in tensors.items()}
        assert_same_tensors(read(shared_path / f"tp{at}.safetensors"), expected)
    hp.reshard(cut, shared_path / "state.h5", src_mesh={"tp": 4}, **options)
    hp.reshard(shared_path / "state.h5", shared_path / "back.safetensors")
    assert (shared_path / "back.safetensors").read_bytes() == (shared_path / "one.safetensors").read_bytes()


@pytest.mark.parametrize("code", PACKED)
def test_values_of_under_a_byte_are_cut_anywhere(shared_path, once, code):
    whole = packed_values((4, 11), code)
    once(write_packed, shared_path / "one.safetensors", code, whole)
    once((shared_path / "rules.toml").write_text, BY_COLUMNS)
    options = {"dst_mesh": {"tp": 3}, "rules": shared_path / "rules.toml", "max_buffer": 28}
    hp.reshard(shared_path / "one.safetensors", shared_path / "tp{tp}.safetensors", **options)
    for at, part in enumerate(np.array_split(whole, 3, 1)):
        once(write_packed, shared_path / "expected", code, part)
        found = safetensors.deserialize((shared_path / f"tp{at}.safetensors").read_bytes())
        assert found == safetensors.deserialize((shared_path / "expected").read_bytes())
    once(write_packed, shared_path / "one.safetensors", code, packed_values((1, 4), code))
    with pytest.raises(hp.UnsupportedError, match="no whole number of bytes"):
        hp.reshard(shared_path / "one.safetensors", shared_path / "tp{tp}.safetensors", **options)


def test_hugging_face_folders_on_both_sides(shared_path, once):
    tensors, config = llama()
    src, folder = once(save_model, shared_path / "in", tensors, config, {"tp": 2}), shared_path / "hf"
    hp.reshard(src, folder, src_mesh={"tp": 2}, rules="llama")
    assert_model(folder / "model.safetensors", tensors, config)
    summary = hp.reshard(src, folder, src_mesh={"tp": 2}, rules="llama", max_file_size=2000)
    assert summary.removed == [str(folder / "model.safetensors")]
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    parts = {path.name: read(path) for path in folder.glob("*.safetensors")}
    assert sorted(parts) == [f"model-{at + 1:05}-of-{len(parts):05}.safetensors" for at in range(len(parts))]
    assert all(sum(array.nbytes for array in part.values()) <= 2000 for part in parts.values())
    assert_same_tensors({name: parts[file][name] for name, file in index["weight_map"].items()}, tensors)
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in tensors.values())
    for given in (folder, folder / "model.safetensors.index.json"):
        dst = pattern_in(shared_path / given.name[:2] / "out", {"pp": 3})
        hp.reshard(given, dst, dst_mesh={"pp": 3}, rules="llama")
        assert_model(dst, tensors, config, {"pp": 3})


def test_hdf5_shards_are_plain_datasets_with_sound_checksums(shared_path, world, once):
    tensors, config = llama(dtype=np.float32, layers=2, vocabulary=200_003)
    mesh, out = {"pp": 2, "tp": 2}, shared_path / "out"
    src, dst = once(save_model, shared_path / "in", tensors, config), pattern_in(out, mesh, ".h5")
    hp.reshard(src, dst, dst_mesh=mesh, rules="llama", max_buffer=12 << 20)
    for path, expected in shards(tensors, config, dst, mesh):
        with h5py.File(path) as file:
            assert_same_tensors({name: file[name][()] for name in file}, expected)
            assert file.attrs["format"] == "pt"
    assert_holds(hp.load(path, "lm_head.weight"), expected["lm_head.weight"])
    options = {"src_mesh": mesh, "rules": "llama", "max_buffer": 3 << 20}
    hp.reshard(dst, shared_path / "back.safetensors", **options)
    assert_model(shared_path / "back.safetensors", tensors, config)
    once(flip_byte, path, 1 << 20)
    with pytest.raises(hp.CorruptionError, match="checksum"):
        hp.reshard(dst, shared_path / "back.safetensors", **options)


def test_an_hdf5_files_attributes_become_metadata(shared_path):
    whole = np.arange(35, dtype=">f4").reshape(5, 7)
    attrs = {"attrs": {"step": 7, "run": "a"}, "dataset_attrs": {"g/u": {"scale": [0.5, 2.0]}}}
    hp.save(shared_path / "a.h5", {"g/u": whole}, compression="gzip", **attrs)
    hp.reshard(shared_path / "a.h5", shared_path / "b.safetensors", max_buffer=64)
    assert_same_tensors(read(shared_path / "b.safetensors"), {"g/u": whole.astype("<f4")})
    assert metadata_of(shared_path / "b.safetensors") == {"step": "7", "run": "a", "g/u:scale": "[0.5, 2.0]"}
    hp.reshard(shared_path / "a.h5", shared_path / "c.h5")
    with h5py.File(shared_path / "c.h5") as file:
        assert (file.attrs["step"], file["g/u"].attrs["scale"].tolist()) == (7, [0.5, 2.0])


def test_a_dry_run_tells_what_a_run_writes_and_writes_nothing(shared_path, once):
    tensors, config = llama()
    src, dst = once(save_model, shared_path / "in", tensors, config), shared_path / "out/{tp}.safetensors"
    summary = hp.reshard(src, dst, dst_mesh={"tp": 2}, rules="llama", dry_run=True)
    assert not once((shared_path / "out").exists)
    expected = [
        (path, len(own), sum(a.nbytes for a in own.values()))
        for path, own in shards(tensors, config, dst, {"tp": 2})
    ]
    assert summary.files[:2] == expected
    assert summary == hp.reshard(src, dst, dst_mesh={"tp": 2}, rules="llama")


def test_more_files_than_a_process_may_have_open(shared_path, once):
    whole = random_bits((3, 101), "u2")
    once(write, shared_path / "one.safetensors", {"w": whole})
    once((shared_path / "rules.toml").write_text, BY_COLUMNS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        dst = shared_path / "{tp}.safetensors"
        hp.reshard(
            shared_path / "one.safetensors", dst, dst_mesh={"tp": 101}, rules=shared_path / "rules.toml"
        )
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same_tensors(read(shared_path / "100.safetensors"), {"w": whole[:, 100:]})


def test_more_hdf5_shards_than_are_kept_open(shared_path, once):
    def save():
        (shared_path / "rules.toml").write_text(BY_COLUMNS)
        for at, column in enumerate(np.split(whole, 35, 1)):
            with h5py.File(shared_path / f"{at}.h5", "w") as file:
                file["w"] = column

    whole, dst = random_bits((2, 35), "u2"), shared_path / "one.safetensors"
    once(save)
    hp.reshard(
        shared_path / "{tp}.h5", dst, src_mesh={"tp": 35}, rules=shared_path / "rules.toml", max_buffer=280
    )
    assert_same_tensors(read(dst), {"w": whole})


def test_a_subgroup_works_alone(shared_path, world, once):
    tensors, config = gpt2()
    src, dst = once(save_model, shared_path / "in", tensors, config), shared_path / "{tp}.safetensors"
    if group := world.subgroup(list(range(world.size))[::-2]):
        hp.reshard(src, dst, dst_mesh={"tp": 2}, rules="gpt2", group=group)
        assert_model(dst, tensors, config, {"tp": 2})
        group.close()
