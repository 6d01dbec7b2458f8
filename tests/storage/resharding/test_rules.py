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


@pytest.mark.mpi
def test_a_file_builds_on_another_that_builds_on_shipped_rules(shared_path, once):
    def save():
        (shared_path / "bases").mkdir()
        base = 'extends = "llama"\n[config]\nheads = "h"\n[[rule]]\nnames = "*.extra"\nlayout = "tp"'
        (shared_path / "bases/base.toml").write_text(base)
        own = (
            'extends = "bases/base.toml"\nprefixes = "text."\n[[rule]]\nnames = "norm.weight"\nlayout = "tp"'
        )
        (shared_path / "own.toml").write_text(own)
        (shared_path / "config.json").write_text('{"h": 2}')
        write(shared_path / "one.safetensors", tensors)

    names = ["text.layers.0.self_attn.q_proj.weight", "a.extra", "model.norm.weight"]
    tensors, dst = filled(dict.fromkeys(names, (4, 3)), "f4"), shared_path / "{tp}.safetensors"
    once(save)
    hp.reshard(shared_path / "one.safetensors", dst, dst_mesh={"tp": 2}, rules=shared_path / "own.toml")
    assert_same_tensors(read(shared_path / "1.safetensors"), {name: a[2:] for name, a in tensors.items()})


def test_a_fault_in_a_base_names_the_base(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "base.toml"')
    (tmp_path / "base.toml").write_text("[[rule]]\nstage = 'last'")
    with pytest.raises(hp.ArgumentError, match=r"base.toml: \[\[rule\]\] number 1: It has no names"):
        ShardingRules(str(tmp_path / "own.toml"))


def test_a_users_file_may_be_named_like_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mixtral").write_text("[[rule]]\nnames = 'w'")
    assert ShardingRules("mixtral").match("w")
    assert not ShardingRules("mixtral", shipped=True).match("w")


@pytest.mark.mpi
def test_rules_are_picked_by_the_model_type(world, shared_path, once, capsys):
    tensors, config = gpt2(layers=1)
    src, dst = once(save_model, shared_path / "in", tensors, config), shared_path / "{tp}.safetensors"
    for kind, lack in [(None, "no model_type"), ("bert", "the model_type 'bert'"), ([], "the model_type")]:
        once((shared_path / "in/config.json").write_text, json.dumps(config | {"model_type": kind}))
        with pytest.raises(hp.ArgumentError, match=f"config.json has {lack}.*\n.*'gemma2', .*'mistral'"):
            hp.reshard(src, dst, dst_mesh={"tp": 2})
    once((shared_path / "in/config.json").unlink)
    with pytest.raises(hp.ArgumentError, match=r"there is no config.json.*\n.*'gemma2', .*'mistral'"):
        hp.reshard(src, dst, dst_mesh={"tp": 2})
    once((shared_path / "c.json").write_text, json.dumps(config | {"model_type": "gpt2"}))
    hp.reshard(src, dst, dst_mesh={"tp": 2}, config=shared_path / "c.json")
    assert_model(dst, tensors, config, {"tp": 2})
    assert capsys.readouterr().err.count("Using the rules gpt2") == (world.rank == 0)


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
        ("", "There are no rules"),
        ("extends = 'lama'", "no rules 'lama'"),
        ("extends = ['llama']", "extends must be a string"),
        ("extends = 'rules.toml'", "can't build on themselves"),
        ("[[rule]]\nnames = 'w'\nextends = 'llama'", "Move it to the top"),
        ("extends = 'llama'\nlocal_numbers = true", "local_numbers must be a string"),
        ("extends = 'llama'\nlocal_numbers = 'layers'", 'local_numbers is "layer"'),
        ("extends = 'llama'\nblocks = 'torch'", "blocks is one of"),
        ("extends = 'llama'\nexpert_axis = 'tp'", "can't also be the expert axis"),
        ("extends = 'llama'\n[defaults]\ntied = 'yes'", "must be true or false"),
        ("extends = 'llama'\n[defaults]\nheads = 0", "whole number from 1 up"),
        ("[[rule]]\nnames = '{expert}.w'", 'Put expert_axis = "ep"'),
        ("expert_axis = 'ep'\n[[rule]]\nnames = '{expert}.w'\nlayout = 'ep'", "out of the layout"),
        ("[[rule]]\nnames = 'w'\nexpert_dim = -1", "expert_dim is a dimension's number"),
    ],
)
def test_a_faulty_rules_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "rules.toml").write_text(text, "latin-1")
    with pytest.raises(hp.ArgumentError, match=message) as caught:
        ShardingRules(str(path))
    assert str(path) in str(caught.value)
