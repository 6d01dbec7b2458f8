"""Rules that users write."""

import json
import os

import numpy as np
import pytest
from checkpoints import assert_model, assert_same_tensors, filled, gpt2, read, save_model, write
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcparallel as hp
from hpcparallel.storage.resharding.rules import ShardingRules

FUSED = """
tensor_axis = "model"
stage_axis = "stage"
other_axes = ["data"]

[[rule]]
names = "*blocks.{layer}.qkv"
layout = "model"
heads = ["heads", "kv_heads", "kv_heads"]

[[rule]]
names = "*blocks.{layer}.gate_up"
layout = "model, data"
fused = 2

[[rule]]
names = "*"
stage = "all"
"""


@pytest.mark.mpi
def test_fused_weights_go_from_8_shards_to_4_with_a_slice_of_every_segment(shared_path, once):
    tensors = filled({"a.blocks.0.qkv": (48, 5), "blocks.11.gate_up": (32, 5), "step": ()}, "f4")
    borders = {"a.blocks.0.qkv": [32, 40], "blocks.11.gate_up": [16]}

    def shard(name, at, count):
        return np.concatenate([np.split(part, count)[at] for part in np.split(tensors[name], borders[name])])

    for at in range(8):
        once(write, shared_path / f"{at}.safetensors", tensors | {n: shard(n, at, 8) for n in borders})
    rules = shared_path / "fused.toml"
    once(rules.write_bytes, FUSED.replace("\n", "\r\n").encode("utf-8-sig"))
    options = {"src_mesh": {"model": 8}, "rules": rules, "heads": 32, "kv_heads": 8, "max_buffer": 256}
    src, dst = shared_path / "{model}.safetensors", shared_path / "{stage}_{model}_{data}.safetensors"
    hp.reshard(src, dst, dst_mesh={"stage": 2, "model": 4, "data": 2}, **options)
    for stage, at, data in np.ndindex(2, 4, 2):
        name = list(borders)[stage]
        own = np.array_split(shard(name, at, 4), 2, 1)[data] if stage else shard(name, at, 4)
        found = read(shared_path / f"{stage}_{at}_{data}.safetensors")
        assert_same_tensors(found, {name: own, "step": tensors["step"]})
    with pytest.raises(hp.LayoutError, match=r"8 key-value heads can't be cut into 16(.|\n)*\[1, 2, 4, 8\]"):
        hp.reshard(src, dst, dst_mesh={"stage": 1, "model": 16, "data": 1}, **options)


CUTS = {
    "-": lambda index, at, count: index,
    "{}": lambda index, at, count: np.array_split(index, count)[at],
    "{}/cyclic=2": lambda index, at, count: index[index // 2 % count == at],
}
SIDES = st.tuples(
    st.permutations("abc"), st.tuples(*[st.sampled_from(list(CUTS))] * 3), st.permutations([1, 2, 3])
)


@pytest.mark.mpi
@settings(max_examples=12, database=None)
@given(shape=st.tuples(*[st.integers(1, 9)] * 3), before=SIDES, after=SIDES, room=st.sampled_from([40, 400]))
def test_any_layout_to_any_other(world, shared_path, once, shape, before, after, room):
    whole, folder = (
        np.arange(np.prod(shape), dtype="i2").reshape(shape),
        shared_path / once(os.urandom, 4).hex(),
    )

    def side(name, axes, cuts, sizes):
        files = {}
        for coords in np.ndindex(*sizes):
            rows = zip(cuts, shape, coords, sizes, strict=True)
            index = np.ix_(*(CUTS[cut](np.arange(extent), at, count) for cut, extent, at, count in rows))
            files[folder / f"{name}{''.join(map(str, coords))}.safetensors"] = {"w": whole[index]}
        layout = ",".join(cut.format(axis) for cut, axis in zip(cuts, axes, strict=True))
        text = f'other_axes = ["a", "b", "c"]\n[[rule]]\nnames = "w"\nlayout = "{layout}"'
        once((folder / f"{name}.toml").write_text, text)
        options = {
            f"{name}_mesh": dict(zip(axes, sizes, strict=True)),
            f"{name}_rules": folder / f"{name}.toml",
        }
        return folder / f"{name}{{{'}{'.join(axes)}}}.safetensors", files, options

    once(folder.mkdir)
    (src, sources, reading), (dst, expected, writing) = side("src", *before), side("dst", *after)
    once(lambda: [write(*item) for item in sources.items()])
    hp.reshard(src, dst, **reading, **writing, max_buffer=room)
    for path, tensors in expected.items():
        assert_same_tensors(read(path), tensors)


@pytest.mark.mpi
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(shared_path, once, encoding):
    tensors, config = gpt2(layers=1)
    src, dst = (
        once(save_model, shared_path / "in", tensors, {"n_head": 1, "n_layer": 1}),
        shared_path / "{tp}.safetensors",
    )
    once((shared_path / "c.json").write_text, json.dumps(config, indent=1), encoding, newline="\r\n")
    hp.reshard(src, dst, dst_mesh={"tp": 2}, rules="gpt2", config=shared_path / "c.json")
    assert_model(dst, tensors, config, {"tp": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[rule]]\nnames = w", "not valid TOML.*line 2"),
        ("[rule]\nnames = 'w'", r"Start each with the line \[\[rule\]\]"),
        ("[[rules]]\nnames = 'w'", "no key 'rules'.*Did you mean rule"),
        ("[config]\nhead = 'n'", "Did you mean heads"),
        ("[[rule]]\nnames = 'w'\n[[rule]]\nName = 'w'", "number 2: .*Did you mean names"),
        ("[[rule]]\nlayout = 'tp'", "has no names"),
        ("[[rule]]\nnames = [1]", "names must be a string or a list of strings"),
        ("[[rule]]\nnames = '{q,k}_proj'", "no other braces"),
        ("[[rule]]\nnames = 'w'\nlayout = ['tp']", "layout must be a string"),
        ("[[rule]]\nnames = 'w'\nlayout = '-;tp'", "A layout is written as in"),
        ("[[rule]]\nnames = 'w'\nlayout = 'tp,tp'", r"each of \['tp'\] once"),
        ("[[rule]]\nnames = 'w'\nlayout = 'TP'", "not 'TP'"),
        ("[[rule]]\nnames = 'w'\nlayout = ''", "A layout is written as in"),
        ("other_axes = ['pp']", "can't also cut tensors"),
        ("[[rule]]\nnames = 'w'\nlayout = 'tp/round=2'", "no option 'round'"),
        ("[[rule]]\nnames = 'w'\nstage = 'middle'", "stage is one of"),
        ("[[rule]]\nnames = 'w'\nheads = 'heads'", "need a layout"),
        ("[[rule]]\nnames = 'w'\nlayout = 'tp'\nheads = 'n_head'", "heads is"),
        ("[[rule]]\nnames = 'w'\nlayout = 'tp'\nfused = 0", "fused counts equal segments"),
        ("# é", "not UTF-8"),
    ],
)
def test_a_faulty_rules_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "rules.toml").write_text(text, "latin-1")
    with pytest.raises(hp.ArgumentError, match=message) as caught:
        ShardingRules(str(path))
    assert str(path) in str(caught.value)
