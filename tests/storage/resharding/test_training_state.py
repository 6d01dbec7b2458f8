"""Checkpoints of a training run: wrapped names, and an optimizer's state that follows its parameters."""

import json

import numpy as np
import pytest
from checkpoints import assert_same_tensors, llama, pattern_in, random_bits, read, shards, write

import hpcparallel as hp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]

TENSORS, CONFIG = llama(tied=True, layers=2)
MESH, LOSS = {"pp": 2, "tp": 4}, np.array(0.25, "f4")
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def convert(shared_path, once):
    def convert(tensors, metadata=None, mesh=MESH, **options):
        once(write, shared_path / "in/all.safetensors", tensors, metadata)
        once((shared_path / "in/config.json").write_text, json.dumps(CONFIG | {"model_type": "llama"}))
        dst = pattern_in(shared_path / "out", mesh)
        hp.reshard(shared_path / "in", dst, dst_mesh=mesh, **options)
        return dst

    return convert


def training_state(parameters, model_name, state_name, keys=("exp_avg", "exp_avg_sq", "max_exp_avg_sq")):
    """Return the parameters, or shards of them, with a state whose values derive from theirs."""
    tensors = {"loss": LOSS}
    for name, values in parameters.items():
        tensors[model_name(name)] = values
        tensors[f"{state_name(name)}.step"] = np.array(len(name), "f4")
        for at, key in enumerate(keys):
            tensors[f"{state_name(name)}.{key}"] = values.view("u2").astype("f4") + at
    return tensors


def assert_state(dst, *naming):
    for path, own in shards(TENSORS, CONFIG, dst, MESH):
        assert_same_tensors(read(path), training_state(own, *naming))


def compiled_by_layer(name):
    return name.replace(".mlp", "._orig_mod.mlp").replace(".self", "._checkpoint_wrapped_module.self")


@pytest.mark.parametrize(
    "naming",
    [
        ("model.{}".format, "optimizer.state.{}".format),
        ("app.model.{}".format, "app.optim.state.{}".format, ["momentum_buffer"]),
        ("state_dict.module._orig_mod.{}".format, "optimizer_states.0.state.module.{}".format, ["sum"]),
        ("MODEL_STATE.{}".format, "OPTIMIZER_STATE.state.{}".format, ["square_avg"]),
        (compiled_by_layer, lambda name: f"optim.{compiled_by_layer(name)}", ["exp_avg"]),
    ],
)
def test_the_state_goes_where_its_parameter_goes_and_comes_back(convert, shared_path, naming):
    whole = training_state(TENSORS, *naming)
    assert_state(dst := convert(whole), *naming)
    hp.reshard(dst, shared_path / "back.safetensors", src_mesh=MESH)
    assert_same_tensors(read(shared_path / "back.safetensors"), whole)


NAMES = list(TENSORS)[::-1]
GROUPS = [
    {"params": list(range(5)), "param_names": NAMES[:5]},
    {"params": list(range(5, len(NAMES))), "param_names": NAMES[5:]},
]
BY_NUMBER = ("model_state_dict.{}".format, lambda name: f"opt.state.{NAMES.index(name)}", ["exp_avg"])


def flattened(groups):
    return {
        f"opt.param_groups.{at}.{key}": json.dumps(value)
        for at, group in enumerate(groups)
        for key, value in group.items()
    }


@pytest.mark.parametrize("metadata", [flattened(GROUPS), {"opt.param_groups": json.dumps(GROUPS)}])
def test_numbered_state_follows_the_names_in_its_groups(convert, shared_path, metadata):
    whole = training_state(TENSORS, *BY_NUMBER)
    assert_state(dst := convert(whole, metadata), *BY_NUMBER)
    hp.reshard(dst, shared_path / "back.safetensors", src_mesh=MESH)
    assert_same_tensors(read(shared_path / "back.safetensors"), whole)


@pytest.mark.parametrize(
    "metadata",
    [
        None,
        flattened([{"params": group["params"]} for group in GROUPS]),
        flattened([GROUPS[0] | {"param_names": NAMES[:4]}, GROUPS[1]]),
        flattened([GROUPS[0], GROUPS[0], GROUPS[1]]),
        {"opt.param_groups": "[{"},
    ],
)
def test_numbered_state_is_never_guessed(convert, metadata):
    with pytest.raises(hp.ArgumentError, match=r"by number(.|\n)*opt.state.0.exp_avg(.|\n)*named_parameters"):
        convert(training_state(TENSORS, *BY_NUMBER), metadata)


def test_names_that_differ_between_stages_are_not_trusted(once, shared_path):
    for at, (path, own) in enumerate(shards(TENSORS, CONFIG, pattern_in(shared_path, {"pp": 2}), {"pp": 2})):
        name = UP.replace("1", str(at))
        groups = flattened([{"params": [0], "param_names": [name]}])
        once(write, path, own | {"opt.state.0.exp_avg": own[name]}, groups)
    with pytest.raises(hp.ArgumentError, match="the same in every file"):
        hp.reshard(pattern_in(shared_path, {"pp": 2}), shared_path / "out", src_mesh={"pp": 2}, rules="llama")


def test_state_without_the_model_goes_to_the_stages_of_the_whole_model(convert):
    name = "state.model.layers.0.mlp.up_proj.weight.exp_avg"
    dst = convert({name: TENSORS[UP]}, mesh={"pp": 2})
    assert [list(read(str(dst).format(pp=at))) for at in range(2)] == [[name], []]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"optimizer.state.{UP}.exp_avg", (23 * 7,), r"has shape \(161,\), but its parameter"),
        (f"optimizer.state.{UP}.row_var", (23, 1), "No rule of llama matches"),
        (f"optimizer.state.{UP}.mu", (23, 7), "No rule of llama matches"),
        (f"teacher.{UP}", (23, 7), "No rule of llama matches"),
        ("model.layers.1.mlp.scale", (), "No rule of llama matches"),
    ],
)
def test_what_may_not_be_cut_like_the_parameter_is_refused(convert, name, shape, message):
    with pytest.raises(hp.Error, match=message):
        convert(TENSORS | {name: random_bits(shape, "f4")})


def test_a_rule_for_the_state_itself_comes_first(convert, world, once, shared_path, recwarn):
    rules, whole = shared_path / "rules.toml", random_bits((4, 6), "f4")
    text = '[[rule]]\nnames = "*.exp_avg"\nlayout = "-,tp"\n[[rule]]\nnames = "*_sq"\n'
    once(rules.write_text, text + '[[rule]]\nnames = ["w", "*.step"]\nlayout = "tp"')
    tensors = dict.fromkeys(["w", "state.w.exp_avg", "state.w.exp_avg_sq"], whole) | {"state.w.step": LOSS}
    dst = convert(tensors, mesh={"tp": 2}, rules=rules)
    assert_same_tensors(
        read(str(dst).format(tp=1)), tensors | {"w": whole[2:], "state.w.exp_avg": whole[:, 3:]}
    )
    assert [str(each.message).split()[-1] for each in recwarn] == ["state.w.exp_avg_sq"] * (world.rank == 0)
