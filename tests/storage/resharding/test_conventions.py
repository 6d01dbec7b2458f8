"""Other tools' conventions: torch.chunk's blocks, numbers from 0 on each position, and tokenizers."""

import json
import re

import numpy as np
import pytest
from checkpoints import (
    assert_model,
    assert_same_tensors,
    contents,
    filled,
    llama,
    pattern_in,
    read,
    save_model,
    shards,
    write,
)

import hpcparallel as hp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]


@pytest.fixture
def rules(shared_path, once):
    def save(text, name="rules.toml"):
        once((shared_path / name).write_text, text)
        return shared_path / name

    return save


@pytest.mark.parametrize(
    ("rule", "mesh", "rows"),
    [
        ('layout = "tp"', {"tp": 4}, [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]),
        ('layout = "tp"', {"tp": 4}, [[0, 1], [2, 3], [4], []]),
        ('layout = "tp"\nfused = 2', {"tp": 4}, [[0, 1, 5, 6], [2, 3, 7, 8], [4, 9], []]),
        ('layout = "dp+tp"', {"dp": 2, "tp": 3}, [[0, 1], [2, 3], [], [4], [5], [6]]),
    ],
)
def test_blocks_as_torch_chunk_cuts_them(shared_path, once, rules, rule, mesh, rows):
    whole = np.arange(3 * sum(map(len, rows)), dtype="f4").reshape(-1, 3)
    src, dst, joined = pattern_in(shared_path / "in", mesh), pattern_in(shared_path, mesh), shared_path / "hf"
    places = [dict(zip(mesh, coords, strict=True)) for coords in np.ndindex(*mesh.values())]
    for at, own in zip(places, rows, strict=True):
        once(
            write, str(src).format(**at), {"w": whole[own], "flat": whole[own] if own else np.zeros(0, "f4")}
        )
    text = f'other_axes = ["dp"]\n[[rule]]\nnames = "*"\n{rule}'
    hp.reshard(src, joined, src_mesh=mesh, rules=rules(text))
    assert_same_tensors(read(joined / "model.safetensors"), {"w": whole, "flat": whole})
    hp.reshard(joined, dst, dst_mesh=mesh, rules=rules(f'blocks = "chunk"\n{text}'))
    for at, own in zip(places, rows, strict=True):
        assert_same_tensors(read(str(dst).format(**at)), {"w": whole[own], "flat": whole[own]})
    with pytest.raises(hp.CorruptionError, match="disagree in shape"):
        hp.reshard(src, joined, src_mesh=mesh, rules=rules(f'blocks = "array_split"\n{text}'))


def test_a_last_shard_that_lost_rows_is_no_short_chunk(shared_path, once):
    tensors, config = llama(layers=1, vocabulary=32)
    src = once(save_model, shared_path, tensors, config | {"vocab_size": 32}, {"tp": 4})
    last = once(read, path := str(src).format(tp=3))
    once(write, path, last | {"lm_head.weight": last["lm_head.weight"][:5]}, {"format": "pt"})
    with pytest.raises(hp.CorruptionError, match=r"'lm_head.weight' disagree in shape.*\n  \(5, 7\)"):
        hp.reshard(src, shared_path / "joined", src_mesh={"tp": 4}, rules="llama")


def from_zero(tensors, word="layers"):
    number = re.compile(rf"(?<={word}\.)\d+")
    first = min(int(found[0]) for name in tensors if (found := number.search(name)))
    return {number.sub(lambda found: str(int(found[0]) - first), name): a for name, a in tensors.items()}


@pytest.mark.parametrize("suffix", [".safetensors", ".h5"])
def test_stages_that_number_their_layers_from_0(shared_path, once, rules, suffix):
    model, before, after = llama(layers=11, tied=True, dtype="f4"), {"pp": 3, "tp": 2}, {"pp": 2}
    local = rules('extends = "llama"\nlocal_numbers = "layer"')
    src = once(save_model, shared_path / "in", *model, before)
    once(lambda: [write(path, from_zero(own), {"format": "pt"}) for path, own in shards(*model, src, before)])
    with pytest.raises(hp.StorageError, match=r"no source has layer 4.\n.*local_numbers"):
        hp.reshard(src, shared_path / "hf", src_mesh=before, rules="llama")
    middle, dst = pattern_in(shared_path / "middle", after, suffix), pattern_in(shared_path / "out", before)
    hp.reshard(src, middle, src_mesh=before, dst_mesh=after, rules=local)
    for path, own in shards(*model, middle, after) if suffix == ".safetensors" else ():
        assert_same_tensors(read(path), from_zero(own))
    hp.reshard(middle, dst, src_mesh=after, dst_mesh=before, src_rules=local, dst_rules="llama")
    assert_model(dst, *model, before)
    with pytest.raises(hp.CorruptionError, match=r"stage 1 numbers its layers from 0.* but no layer 0"):
        hp.reshard(dst, shared_path / "hf", src_mesh=before, rules=local)


def test_uneven_stages_and_experts_from_0_with_their_state(shared_path, once, rules):
    def names(layer, expert):
        name = f"model.layers.{layer}._orig_mod.block_sparse_moe.experts.{expert}.w2.weight"
        return [name, f"optimizer_states.0.state.{name}.exp_avg", f"optimizer_states.0.state.{name}.step"]

    def held(layers, experts):
        return {
            local: whole[name]
            for (at, layer) in enumerate(layers)
            for (place, expert) in enumerate(experts)
            for local, name in zip(names(at, place), names(layer, expert), strict=True)
        }

    every = [name for layer in range(3) for expert in range(3) for name in names(layer, expert)]
    whole = filled({name: () if name.endswith("step") else (2, 3) for name in every}, "f4")
    for pp, ep in np.ndindex(2, 2):
        once(write, shared_path / f"{pp}_{ep}.safetensors", held([[0], [1, 2]][pp], [[0], [1, 2]][ep]))
    src, mesh = shared_path / "{pp}_{ep}.safetensors", {"pp": 2, "ep": 2}
    local = rules('extends = "mixtral"\nlocal_numbers = ["layer", "expert"]')
    hp.reshard(src, shared_path / "hf", src_mesh=mesh, rules=local)
    assert_same_tensors(read(shared_path / "hf/model.safetensors"), whole)
    hp.reshard(src, shared_path / "{pp}_{ep}", src_mesh=mesh, dst_mesh=mesh, rules=local)
    for pp, ep in np.ndindex(2, 2):
        expected, folder = held([[0, 1], [2]][pp], [[0, 1], [2]][ep]), shared_path / f"{pp}_{ep}"
        assert_same_tensors(read(folder / "model.safetensors"), expected)
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert sorted(index["weight_map"]) == sorted(expected)


TOKENIZER = ["tokenizer.json", "tokenizer.model", "merges.txt", "additional_chat_templates/tools.jinja"]


def test_the_tokenizer_travels_with_the_config_and_is_never_mixed(world, shared_path, once, recwarn):
    def others(folder):
        return {
            str(p.relative_to(folder)): data for p, data in contents(folder).items() if "safet" not in p.name
        }

    src = once(save_model, shared_path / "in", *llama(layers=1))
    once((shared_path / "in/additional_chat_templates").mkdir)
    for name in [*TOKENIZER, "generation_config.json"]:
        once((shared_path / "in" / name).write_text, name)
    expected, cut = once(others, shared_path / "in"), shared_path / "cut/tp{tp}/model.safetensors"
    once((shared_path / "in/training_args.bin").write_text, "")
    hp.reshard(src, cut, dst_mesh={"tp": 2}, rules="llama")
    for _ in range(2):
        hp.reshard(cut, shared_path / "hf", src_mesh={"tp": 2}, rules="llama")
        assert once(others, shared_path / "hf") == expected
    assert not recwarn
    once((shared_path / "hf/merges.txt").write_text, "mine")
    for name in ("tokenizer.json", "generation_config.json"):
        once((shared_path / "hf" / name).unlink)
    summary = hp.reshard(src, shared_path / "hf")
    assert summary.files[-1] == (str(shared_path / "hf/generation_config.json"), 0, 22)
    del expected["tokenizer.json"]
    assert once(others, shared_path / "hf") == expected | {"merges.txt": b"mine"}
    assert ["merges.txt is not the same" in str(each.message) for each in recwarn] == [True] * (
        world.rank == 0
    )
    once(write, shared_path / "other/model.safetensors", {})
    once((shared_path / "other/spiece.model").write_text, "mine")
    hp.reshard(src, shared_path / "other")
    assert set(once(others, shared_path / "other")) == {
        "config.json",
        "generation_config.json",
        "spiece.model",
    }
    hp.reshard(src, shared_path / "lone/weights.safetensors")
    assert set(once(others, shared_path / "lone")) == {"config.json"}
