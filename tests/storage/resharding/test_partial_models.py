"""A part of a model doesn't pass for the whole, but can still change its format."""

import json

import pytest
from checkpoints import assert_same_tensors, contents, filled, llama, read, save_model, write

import hpcparallel as hp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]

TENSORS, BARE = llama(layers=2, dtype="f4")
CONFIG = BARE | {"model_type": "llama", "hidden_size": 7, "head_dim": 3}


@pytest.mark.parametrize("rules", ["llama", None])
@pytest.mark.parametrize(
    ("config", "mesh", "message"),
    [
        (
            CONFIG,
            {"tp": 2},
            "A head has size 1.5 if .* has 12 heads, but 3 by .*config.json(.|\n)*--src-mesh",
        ),
        (CONFIG, {"tp": 3, "dp": 1}, None),
        (BARE | {"model_type": "qwen2"}, {"tp": 4}, "no whole head size"),
    ],
)
def test_a_lone_shard_is_not_joined(shared_path, once, rules, config, mesh, message):
    model = llama(layers=2, kv_heads=12) if mesh.get("tp") == 3 else (TENSORS, BARE)
    src = str(once(save_model, shared_path, model[0], config | model[1], mesh)).format(pp=0, tp=0, dp=0)
    before = once(contents, shared_path)
    for dst in ("joined", "joined.safetensors"):
        with pytest.raises(hp.Error, match=message or "A head has size 1 if"):
            hp.reshard(src, shared_path / dst, rules=rules)
    if "head_dim" in config:  # Repeating the config's count overrides nothing.
        with pytest.raises(hp.LayoutError, match="one tensor shard"):
            hp.reshard(src, shared_path / "joined", rules=rules, heads=12)
    assert once(contents, shared_path) == before


def test_one_tensor_shard_of_every_stage_is_not_joined(shared_path, once):
    src = str(once(save_model, shared_path, TENSORS, CONFIG, {"pp": 2, "tp": 2})).replace("{tp}", "1")
    with pytest.raises(hp.LayoutError, match="seems to be one tensor shard"):
        hp.reshard(src, shared_path / "joined", src_mesh={"pp": 2})


def test_a_shard_changes_its_format_with_a_warning_or_with_its_own_heads(world, shared_path, once, recwarn):
    src = str(once(save_model, shared_path, TENSORS, CONFIG, {"tp": 2})).format(tp=1)
    hp.reshard(src, shared_path / "one.h5")
    assert ["one tensor shard" in str(each.message) for each in recwarn] == [True] * (world.rank == 0)
    with pytest.raises(hp.LayoutError, match="one tensor shard"):
        hp.reshard(shared_path / "one.h5", shared_path / "model.safetensors")
    hp.reshard(shared_path / "one.h5", shared_path / "back", rules="llama", heads=6, kv_heads=1)
    assert_same_tensors(read(shared_path / "back/model.safetensors"), read(src))


@pytest.mark.parametrize(
    ("dst", "mesh"), [("{tp}.safetensors", {"tp": 2}), ("stage", None), ("stage.safetensors", None)]
)
def test_one_stage_is_converted_with_a_warning(world, shared_path, once, recwarn, dst, mesh):
    src = str(once(save_model, shared_path, TENSORS, CONFIG, {"pp": 2})).format(pp=1)
    summary = hp.reshard(src, shared_path / "out" / dst, dst_mesh=mesh)
    assert {each.name for each in summary.tensors} == set(read(src))
    assert ["no source has layer 0" in str(each.message) for each in recwarn] == [True] * (world.rank == 0)


@pytest.mark.parametrize("key", ["quantization_config", "pruned_heads"])
def test_a_compressed_models_shapes_are_not_held_to_its_config(shared_path, once, key):
    halves = {name: a[:18] for name, a in TENSORS.items() if "q_proj" in name}
    src = once(save_model, shared_path, TENSORS | halves, CONFIG | {key: {"0": [1]}})
    hp.reshard(src, shared_path / "out")
    assert_same_tensors(read(shared_path / "out/model.safetensors"), TENSORS | halves)


def test_a_head_that_lost_rows_is_not_taken_for_torch_chunks(shared_path, once):
    rows = {"model.embed_tokens.weight": [16] * 4, "lm_head.weight": [16, 16, 16, 13]}
    for at in range(4):
        once(write, shared_path / f"{at}.safetensors", filled({n: (rows[n][at], 3) for n in rows}, "f4"))
    with pytest.raises(hp.CorruptionError, match="another tensor's vocab_size is 64"):
        hp.reshard(shared_path / "{tp}.safetensors", shared_path / "out", src_mesh={"tp": 4}, rules="llama")


def test_values_beside_the_model_are_replicated(shared_path, once):
    loose = filled({"rng_state": (5,), "cuda_rng.0": (2,), "best_k_models./a/loss=0.51.ckpt": ()}, "u1")
    once(write, src := once(save_model, shared_path, TENSORS, CONFIG), TENSORS | loose)
    hp.reshard(src, shared_path / "{pp}", dst_mesh={"pp": 2})
    for at in range(2):
        found = read(shared_path / f"{at}/model.safetensors")
        assert_same_tensors({name: found[name] for name in loose}, loose)


@pytest.mark.parametrize("config", ["{", '{"model_type": "bert"}', json.dumps(CONFIG | {"head_dim": "3"})])
@pytest.mark.parametrize("rules", ["llama", None])
def test_where_nothing_is_cut_any_config_will_do(shared_path, once, config, rules):
    src = once(save_model, shared_path, TENSORS, CONFIG)
    once((shared_path / "config.json").write_text, config)
    hp.reshard(src, shared_path / "out", rules=rules)
    assert_same_tensors(read(shared_path / "out/model.safetensors"), TENSORS)


def test_pruned_heads_and_packed_weights_are_no_shards(shared_path, once):
    pruned = {name: a[:30] for name, a in TENSORS.items() if "0.self_attn.q_proj" in name}
    packed = {name: a.view("u1")[:, :18] for name, a in TENSORS.items() if "o_proj" in name}
    src = once(save_model, shared_path, TENSORS | pruned | packed, CONFIG)
    hp.reshard(src, shared_path / "{pp}.safetensors", dst_mesh={"pp": 2})


def experts(numbers, count=4):
    shapes = {f"layers.{at}.block_sparse_moe.gate.weight": (count, 3) for at in range(2)}
    name = "layers.{}.block_sparse_moe.experts.{}.w1.weight"
    return shapes | {name.format(at, number): (5, 3) for at in range(2) for number in numbers[at]}


@pytest.mark.parametrize(
    ("shapes", "stated", "message"),
    [
        (
            experts([range(4), [0, 1, 3]]),
            4,
            r"4 experts, but no source has 'layers.1.*\*.w1.weight' for expert 2",
        ),
        (experts([range(3)] * 2), None, "By '.*gate.weight' the model has 4 experts.* for expert 3"),
        (experts([range(5)] * 2), 4, "there is .* for expert 4"),
        ({"layers.0.mlp.experts.down_proj": (2, 3, 5)}, 4, "4 experts, but '.*down_proj' has 2"),
        (experts([(), ()]) | {"layers.0.mlp.experts.down_proj": (2, 3, 5)}, None, "down_proj' has 2"),
    ],
)
@pytest.mark.parametrize(("dst", "mesh"), [("joined", None), ("{ep}.safetensors", {"ep": 2})])
def test_a_missing_expert_is_an_error(shared_path, once, shapes, stated, message, dst, mesh):
    once(write, shared_path / "in/model.safetensors", filled(shapes, "f4"))
    config = {"model_type": "mixtral", "num_local_experts": stated}
    once((shared_path / "in/config.json").write_text, json.dumps(config))
    with pytest.raises(hp.StorageError, match=message):
        hp.reshard(shared_path / "in", shared_path / dst, dst_mesh=mesh, rules="mixtral")


@pytest.mark.parametrize("shapes", [experts([range(4)] * 2), {"layers.0.mlp.experts.down_proj": (4, 3, 5)}])
def test_every_position_on_the_expert_axis_needs_an_expert(shared_path, once, shapes):
    once(write, src := shared_path / "model.safetensors", filled(shapes, "f4"))
    with pytest.raises(hp.LayoutError, match=r"4 experts can't fill 5 positions. Make ep at most 4"):
        hp.reshard(src, shared_path / "{ep}.safetensors", dst_mesh={"ep": 5}, rules="mixtral")
