"""The shipped rules on tiny models that transformers builds, against shards that torch cuts."""

import contextlib
import itertools
import json
import re

import pytest
from checkpoints import pattern_in
from jobs import only_exhaustive

import hpcparallel as hp

pytestmark = pytest.mark.mpi

HEADS, KV_HEADS, HEAD, INNER, LAYERS, EXPERTS = 4, 2, 6, 22, 3, 5
EAGER = {"experts_implementation": "eager"}  # The default needs sizes that are multiples of 4.
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture(scope="session", autouse=True)
def few_ranks(exhaustive):
    """Every rank spends seconds on the imports, so larger jobs run these tests only with --exhaustive."""
    if hp.world().size > 2 and not exhaustive:
        pytest.skip("exhaustive: run with --exhaustive")


@pytest.fixture(scope="module")
def transformers(torch):
    module = pytest.importorskip("transformers")
    module.logging.disable_progress_bar()
    return module


@pytest.fixture(scope="module")
def files(torch):
    return pytest.importorskip("safetensors.torch")


@pytest.fixture
def build(torch, transformers):
    def build(kind):
        """Return a model that is the same on every rank. Even its norms have distinct values."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, num_local_experts=EXPERTS)
        model = transformers.AutoModelForCausalLM.from_config(config, **EAGER).eval()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        return model

    return build


def shard(torch, name, whole, at, mesh, split):
    """Return one position's shard. `split` is like torch.tensor_split."""

    def part(tensor, dim=0, axis="tp"):
        return split(tensor, mesh[axis], dim)[at[axis]]

    if not whole.ndim or re.search(r"norm|\.gate\.", name):
        return whole
    if "experts.gate_up_proj" in name:
        return torch.cat([part(half, 1) for half in part(whole, 0, "ep").split(INNER, 1)], 1)
    if "experts.down_proj" in name:
        return part(part(whole, 0, "ep"), 2)
    if "qkv_proj" in name:
        return torch.cat([part(each) for each in whole.split([HEADS * HEAD, *[KV_HEADS * HEAD] * 2])])
    if "gate_up_proj" in name:
        return torch.cat([part(half) for half in whole.split(INNER)])
    if re.search("[kv]_proj", name) and mesh["tp"] > KV_HEADS:
        return whole.split(HEAD)[at["tp"] * KV_HEADS // mesh["tp"]]
    return part(whole, 1 if re.search("o_proj|down_proj|w2", name) else 0)


def belongs(torch, name, at, mesh, tied):
    for axis, word, count in (("pp", "layers", LAYERS), ("ep", "experts", EXPERTS)):
        number = re.search(rf"{word}\.(\d+)", name)
        if number and int(number[1]) not in torch.arange(count).tensor_split(mesh[axis])[at[axis]]:
            return False
    if "layers" in name or name == "loss":
        return True
    last = mesh["pp"] - 1
    return at["pp"] in ((0, last * tied) if "embed_tokens" in name else (last,))


def shards(torch, tensors, pattern, mesh, tied=False, split=None):
    mesh = {"pp": 1, "ep": 1, "tp": 1} | mesh
    for coords in itertools.product(*map(range, mesh.values())):
        at = dict(zip(mesh, coords, strict=True))
        own = [name for name in tensors if belongs(torch, name, at, mesh, tied)]
        cut = {name: shard(torch, name, tensors[name], at, mesh, split or torch.tensor_split) for name in own}
        yield str(pattern).format(**at), {name: tensor.contiguous().clone() for name, tensor in cut.items()}


def assert_files(torch, files, expected):
    for path, tensors in expected:
        torch.testing.assert_close(files.load_file(path), tensors, rtol=0, atol=0)


def assert_same_logits(torch, transformers, folder, model):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **EAGER
    )
    assert not any(report.values())
    tokens = torch.arange(3, 30).reshape(3, 9)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("kind", "as_state_dict", "first", "second"),
    [
        ("qwen3", False, {"pp": 2, "tp": 4}, {"tp": 2}),
        ("gemma2", True, {"pp": 2, "tp": 2}, {"pp": 3}),
        ("phi3", False, {"tp": 2}, {"pp": 3, "tp": 2}),
        ("mixtral", False, {"pp": 2, "ep": 2, "tp": 2}, {"ep": 3}),
        ("mixtral", True, {"tp": 2, "ep": 2, "pp": 2}, {"ep": 3}),
        only_exhaustive("gemma2", False, {"pp": 3, "tp": 4}, {"pp": 2}),
        only_exhaustive("mistral", False, {"tp": 4}, {"pp": 2}),
        only_exhaustive("qwen2", False, {"tp": 4}, {"pp": 2}),
        *(
            only_exhaustive("mixtral", stacked, first, second)
            for stacked in (False, True)
            for first, second in [({"ep": 5, "pp": 3}, {"tp": 4}), ({"pp": 2, "tp": 4}, {"tp": 2, "ep": 4})]
        ),
    ],
)
def test_to_shards_to_other_shards_and_back_to_the_same_logits(
    torch, transformers, files, build, shared_path, once, kind, as_state_dict, first, second
):
    def save():
        model.save_pretrained(src)
        if as_state_dict:
            state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            files.save_file(state, src / "model.safetensors")
        config = json.loads((src / "config.json").read_text())
        del config["tie_word_embeddings"]
        (src / "config.json").write_text(json.dumps(config))

    model, src, before = build(kind), shared_path / "in", None
    once(save)
    tensors = files.load_file(src / "model.safetensors")
    if kind == "mixtral":
        assert ("model.layers.0.mlp.experts.down_proj" in tensors) == as_state_dict
    for number, mesh in enumerate([first, second]):
        dst = pattern_in(shared_path / str(number), mesh)
        hp.reshard(src, dst, src_mesh=before, dst_mesh=mesh)
        assert_files(torch, files, shards(torch, tensors, dst, mesh, tied=kind == "gemma2"))
        src, before = dst, mesh
    hp.reshard(src, shared_path / "joined", src_mesh=before, max_file_size=20_000)
    assert_same_logits(torch, transformers, shared_path / "joined", model)
    assert (shared_path / "joined/generation_config.json").exists()


@pytest.mark.parametrize(("kind", "mesh"), [("qwen3", {"tp": 4}), ("mixtral", {"ep": 4, "tp": 4})])
def test_shards_that_dtensor_would_hold_are_joined(
    torch, transformers, files, build, shared_path, once, kind, mesh
):
    def split(tensor, count, dim):
        chunks = tensor.chunk(count, dim)
        return [*chunks, *[tensor.narrow(dim, 0, 0)] * (count - len(chunks))]

    def save():
        model.config.save_pretrained(shared_path)
        for path, tensors in shards(torch, model.state_dict(), src, mesh, split=split):
            files.save_file(tensors, path)

    model, src = build(kind), pattern_in(shared_path, mesh)
    once(save)
    hp.reshard(src, shared_path / "joined", src_mesh=mesh)
    assert_same_logits(torch, transformers, shared_path / "joined", model)


def test_fused_key_value_heads_are_not_copied(build, shared_path, once):
    once(build("phi3").save_pretrained, shared_path / "in")
    for tp in (3, 4):
        with pytest.raises(hp.LayoutError, match=r"make tp one of \[1, 2\]"):
            hp.reshard(shared_path / "in", shared_path / "{tp}.safetensors", dst_mesh={"tp": tp})


def trained(torch, model, named):
    optimizer = torch.optim.AdamW(model.named_parameters() if named else model.parameters(), amsgrad=True)
    tokens = torch.arange(3, 30).reshape(3, 9)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
    return optimizer, loss.detach()


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("mixtral", "pt"),
        ("gemma2", "dcp"),
        only_exhaustive("mixtral", "dcp"),
        only_exhaustive("gemma2", "pt"),
        only_exhaustive("phi3", "pt"),
        only_exhaustive("qwen3", "dcp"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_training_runs_checkpoint_is_cut_with_adams_state(
    torch, files, build, shared_path, once, kind, form
):
    def save():
        model.config.save_pretrained(shared_path / "in")
        if form == "pt":
            state = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
            torch.save(state | {"epoch": 1, "loss": loss}, src)
        else:
            from torch.distributed import checkpoint
            from torch.distributed.checkpoint.state_dict import get_state_dict

            state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
            checkpoint.save({"app": state, "loss": loss}, checkpoint_id=src)

    model, src = build(kind), shared_path / ("in/run.pt" if form == "pt" else "in")
    optimizer, loss = trained(torch, model, named=form == "pt")
    once(save)
    # Each tensor is listed by a name that has its parameter's, and stored under another.
    prefix = "model_state_dict" if form == "pt" else "app.model"
    whole = model.state_dict() | {"loss": loss}
    stored = {name: f"{prefix}.{name}" for name in whole} | {"loss": "loss"}
    for number, (name, parameter) in enumerate(model.named_parameters()):
        prefix = f"optimizer_state_dict.state.{number}" if form == "pt" else f"app.optim.state.{name}"
        for key, value in optimizer.state[parameter].items():
            whole[f"{name}.{key}"], stored[f"{name}.{key}"] = value, f"{prefix}.{key}"
    mesh = {"pp": 2, "tp": 2} | ({"ep": 2} if kind == "mixtral" else {})
    for source, before, after in [(src, None, mesh), (pattern_in(shared_path / "out", mesh), mesh, {})]:
        dst = pattern_in(shared_path / "out", after)
        hp.reshard(source, dst, src_mesh=before, dst_mesh=after)
        expected = shards(torch, whole, dst, after, tied=kind == "gemma2")
        assert_files(torch, files, ((path, {stored[n]: own[n] for n in own}) for path, own in expected))


GROUPINGS = {
    "one": lambda every: [every],
    "by weight decay": lambda every: [[each for each in every if each.ndim == ndim] for ndim in (1, 2)],
    "reversed": lambda every: [every[::-1]],
    "all but the embedding": lambda every: [every[1:]],
    "by layer": lambda every: [every[:12], every[12:]],
    "partly frozen": lambda every: [every[12:]],
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.filterwarnings("ignore:.*has no param_names")
def test_an_optimizer_without_names_follows_the_models_order_or_is_refused(
    torch, files, build, shared_path, once, grouping
):
    model, src, mesh = build("gemma2"), shared_path / "run.pt", {"pp": 2, "tp": 2}
    groups = GROUPINGS[grouping](list(model.parameters()))
    optimizer = torch.optim.Adam([{"params": group} for group in groups])
    model(torch.arange(9)[None]).logits.square().sum().backward()
    optimizer.step()
    once(model.config.save_pretrained, shared_path)
    once(torch.save, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, src)
    hp.reshard(src, shared_path / "run.safetensors")
    dst = pattern_in(shared_path / "out", mesh)
    if grouping not in ("one", "by weight decay"):
        with pytest.raises(hp.ArgumentError, match=r"by number(.|\n)*named_parameters(.|\n)*--select"):
            hp.reshard(src, dst, dst_mesh=mesh)
        return
    with pytest.warns(match="model's order") if hp.world().rank == 0 else contextlib.nullcontext():
        hp.reshard(src, dst, dst_mesh=mesh)
    whole, names = model.state_dict(), {each: name for name, each in model.named_parameters()}
    stored = {name: f"model.{name}" for name in whole}
    for number, parameter in enumerate(itertools.chain(*groups)):
        for key, value in optimizer.state[parameter].items():
            name = f"{names[parameter]}.{key}"
            whole[name], stored[name] = value, f"optimizer.state.{number}.{key}"
    hp.reshard(dst, joined := pattern_in(shared_path / "joined", {}), src_mesh=mesh)
    for target, axes in [(dst, mesh), (joined, {})]:
        expected = shards(torch, whole, target, axes, tied=True)
        assert_files(torch, files, ((path, {stored[n]: own[n] for n in own}) for path, own in expected))


@pytest.mark.parametrize("form", ["pt", "distributed", "h5"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_model_that_is_selected_from_a_training_run_loads(
    torch, transformers, build, shared_path, once, form
):
    from torch.distributed import checkpoint

    model, src, tokens = build("qwen3"), shared_path / "run.pt", torch.arange(9)[None]
    optimizer, _ = trained(torch, model, named=False)
    state = {"app": {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "epoch": 3}
    once(model.config.save_pretrained, shared_path)
    if form == "distributed":
        once(lambda: checkpoint.save(state, checkpoint_id=src))
    else:
        once(torch.save, state, src)
    if form == "h5":
        hp.reshard(src, src := shared_path / "run.h5")
    hp.reshard(src, shared_path / "out", select="app.model", config=shared_path / "config.json")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(shared_path / "out")
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
    hp.reshard(src, shared_path / "adam.h5", select="app.optimizer.")
    attrs = hp.info(shared_path / "adam.h5", "state.0.exp_avg").file_attrs
    assert (attrs["epoch"], attrs["param_groups.0.lr"]) == (3, optimizer.param_groups[0]["lr"])
    with pytest.raises(hp.ArgumentError, match=r"starts with 'app.net.'.*\n  app.model\n  app.optimizer"):
        hp.reshard(src, shared_path / "none", select="app.net")
