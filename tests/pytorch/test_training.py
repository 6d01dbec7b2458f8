"""Whole training loops against one process's, ranks that hold nothing, and mistakes."""

import copy
import json
from collections import OrderedDict

import h5py
import numpy as np
import pytest
from jobs import ROOT, python_on, script_on, succeeded

import hpcparallel as hp


def on_rank(rank):
    return hp.Layout(hp.Mesh({"x": 1}, ranks=[rank]))


def train(torch, parameters, loss, after_backward=lambda: None):
    optimizer = torch.optim.Adam(parameters, lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        loss().backward()
        after_backward()
        optimizer.step()


def small_mlp(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 11), torch.nn.GELU(), torch.nn.Linear(11, 3)).double()
    return model, torch.randn(13, 5).double(), torch.randn(13, 3).double()


@pytest.mark.mpi
@pytest.mark.parametrize("is_sequence_parallel", [False, True])
def test_a_tensor_parallel_mlp_learns_as_one_process_does(torch, world, is_sequence_parallel):
    model, x, target = small_mlp(torch)

    def own(tensor, dim=0):
        return tensor.detach().tensor_split(world.size, dim)[world.rank].clone()

    def shards():
        return (
            own(model[0].weight),
            own(model[0].bias),
            own(model[2].weight, 1),
            model[2].bias.detach().clone(),
        )

    up, up_bias, down, bias = parameters = [each.requires_grad_() for each in shards()]

    def loss():
        rows = hp.torch.allgather(own(x)) if is_sequence_parallel else x
        addend = torch.nn.functional.gelu(rows @ up.T + up_bias) @ down.T
        if is_sequence_parallel:
            return (hp.torch.reduce_scatter(addend) + bias - own(target)).square().sum()
        return (hp.torch.allreduce(addend) + bias - target).square().sum() / world.size

    train(torch, parameters, loss, lambda: hp.torch.allreduce_gradients([bias]))
    before = shards()
    train(torch, model.parameters(), lambda: (model(x) - target).square().sum())
    assert not torch.allclose(before[3], model[2].bias, atol=0.01)
    torch.testing.assert_close(parameters, list(shards()), rtol=1e-9, atol=1e-9)


@pytest.mark.mpi
def test_layers_on_different_ranks_learn_as_one_process_does(torch, world):
    """Each rank is outside some mesh, and with 3 ranks one is outside all."""
    reference, x, target = small_mlp(torch)
    model, last = copy.deepcopy(reference), world.size - 1

    def loss():
        hidden = model[:2](x) if world.rank == 0 else None
        hidden = hp.torch.redistribute(hidden, (13, 11), on_rank(0), on_rank(last))
        output = model[2](hidden) if world.rank == last else hidden
        output = hp.torch.redistribute(output, (13, 3), on_rank(last), on_rank(0))
        return (output - target).square().sum() if world.rank == 0 else output.sum()

    train(torch, model.parameters(), loss)
    train(torch, reference.parameters(), lambda: (reference(x) - target).square().sum())
    for layer in [0] * (world.rank == 0) + [2] * (world.rank == last):
        torch.testing.assert_close(model[layer].state_dict(), reference[layer].state_dict())


@pytest.mark.mpi
def test_ranks_whose_input_needs_no_gradient_still_send_theirs(torch, world):
    x = torch.ones(2, requires_grad=world.rank == 0)
    for result in (hp.torch.allreduce(x), hp.torch.broadcast(None if world.rank else x)):
        (result.sum() * (world.rank + 1)).backward()
    if world.rank == 0:
        assert x.grad.tolist() == [world.size * (world.size + 1)] * 2
    with torch.no_grad():
        assert not hp.torch.allreduce(x).requires_grad


@pytest.mark.mpi(min_size=2)
def test_one_calls_gradient_is_never_taken_for_anothers(torch, world):
    x = torch.ones(2, requires_grad=True)
    results = [hp.torch.allreduce(x), hp.torch.allreduce(x)]
    with pytest.raises(hp.MismatchError, match=r"(?s)allreduce.backward\(forward_call.*loss must depend"):
        results[world.rank % 2].sum().backward()
    with pytest.raises(hp.MismatchError, match=r"allreduce\.backward"):
        hp.torch.allreduce(x).sum().backward() if world.rank else (hp.torch.allreduce(x), world.barrier())
    hp.torch.allreduce(x).sum().backward()
    assert x.grad.tolist() == [world.size] * 2


@pytest.mark.mpi(min_size=2)
def test_one_ranks_mistake_is_raised_on_all(torch, world):
    rows, cyclic = (hp.Layout(world.mesh("x"), cut) for cut in ("x", hp.Cyclic("x")))
    good, n = torch.ones(2), 2 * world.size
    weight = torch.nn.Parameter(good)
    (freed := torch.ones(2)).untyped_storage().resize_(0)
    redistribute, pad_halo = hp.torch.redistribute, hp.torch.pad_halo
    for call, bad, error, message in [
        (lambda x: redistribute(x, n, rows, cyclic), torch.ones(3), hp.LayoutError, r"shape \(3,\).*\(2,\)"),
        (lambda x: redistribute(x, n, rows, cyclic), np.ones(2), hp.UnsupportedError, "not a ndarray"),
        (lambda x: redistribute(x, n, rows, cyclic), good.double(), hp.MismatchError, "float64"),
        (lambda x: redistribute(x, n, rows, cyclic), good.to_sparse(), hp.UnsupportedError, "dense"),
        (lambda x: redistribute(x, n, rows, cyclic), good.to("meta"), hp.UnsupportedError, "on meta"),
        (lambda x: redistribute(x, 2, on_rank(0), rows), good, hp.LayoutError, "outside the mesh"),
        (lambda x: pad_halo(x, n, rows, 1), None, hp.UnsupportedError, "not a NoneType"),
        (lambda x: pad_halo(good, n, cyclic, 1), None, hp.LayoutError, "contiguous blocks"),
        (lambda x: pad_halo(good, n, rows, len(x)), [0], hp.MismatchError, "halo"),
        (lambda x: pad_halo(good.long(), n, rows, 1, cval=0.5), None, hp.ArgumentError, "cval=0.5"),
        (lambda x: hp.torch.broadcast(x, 1), None, hp.UnsupportedError, "not a NoneType"),
        (lambda x: hp.torch.broadcast(good, len(x) - 1), [0], hp.MismatchError, "root"),
        (hp.torch.allreduce, torch.ones(3), hp.MismatchError, r"shape=\(3,\)"),
        (hp.torch.allgather, torch.ones(2, 2), hp.MismatchError, "shape"),
        (lambda x: hp.torch.reduce_scatter(x, sizes=[1] * n), good, hp.LayoutError, "sizes"),
        (
            lambda x: hp.torch.allreduce_gradients([torch.nn.Parameter(x)]),
            torch.ones(3),
            hp.MismatchError,
            "shapes",
        ),
        (lambda x: hp.torch.allreduce_gradients([weight, x]), "weight", hp.UnsupportedError, "not a str"),
        (lambda x: hp.torch.allreduce_gradients(iter([])), None, hp.ArgumentError, "no parameters"),
        (lambda x: hp.torch.allreduce_gradients([x]), good, hp.ArgumentError, "not their gradients"),
        (hp.torch.allreduce, freed, hp.ArgumentError, "freed"),
        (
            lambda x: pad_halo(good, n, rows, 1, cval=torch.nn.Parameter(x[0])),
            good,
            hp.UnsupportedError,
            "cval",
        ),
        (lambda x: hp.torch.allreduce_gradients([x], "avg"), good, hp.ArgumentError, "'avg'"),
    ]:
        with pytest.raises(error, match=message):
            call(bad if world.rank == 1 else good)
    assert hp.torch.allreduce(good).tolist() == [world.size] * 2


@pytest.mark.mpi
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_allreduce_gradients_works_in_place_in_few_calls(torch, world, op, monkeypatch):
    from hpcparallel.comm.exchange.prepared import PreparedMove
    from hpcparallel.torch import gradients

    monkeypatch.setattr(gradients, "BUCKET_BYTES", 4000)
    monkeypatch.setattr(gradients, "MIN_LONE_BYTES", 1000)
    shapes = [(), (0, 3), (3, 5), (4, 3, 2, 2), (300, 401), (200, 40, 3, 3)] + [(100,)] * 30
    kinds = [(shape, torch.float32) for shape in shapes] + [((7,), torch.bfloat16), ((999,), torch.bfloat16)]

    def gradient(rank, shape, dtype):
        values = (torch.arange(np.prod(shape, dtype=int)) % 5 + rank).reshape(shape).to(dtype)
        return values.to(memory_format=torch.channels_last) if len(shape) == 4 and rank % 2 else values

    parameters = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape, dtype in kinds]
    for parameter, kind in zip(parameters, kinds, strict=True):
        parameter.grad = gradient(world.rank, *kind)
    held, moves, add_move = [each.grad for each in parameters], [], PreparedMove.add_move
    monkeypatch.setattr(PreparedMove, "add_move", lambda *given: moves.append(add_move(*given)))
    hp.torch.allreduce_gradients(parameters + parameters[4:5], op)
    assert len(moves) == (world.size > 1) * 8  # 3 large ones, 4 buckets of float32, and 1 of bfloat16
    for parameter, before, (shape, dtype) in zip(parameters, held, kinds, strict=True):
        total = sum(gradient(rank, shape, torch.float64) for rank in range(world.size))
        assert parameter.grad is before
        torch.testing.assert_close(before, (total / (world.size if op == "mean" else 1)).to(dtype))


@pytest.mark.mpi
@pytest.mark.parametrize("calls", [["ab"], ["a", "b"], ["a"]])
def test_two_gradients_in_the_same_memory_are_each_summed_once(torch, world, calls):
    a, b = (torch.ones(400, 400, requires_grad=True) for _ in range(2))
    (a.view(-1) + b.view(-1)).backward(torch.ones(400 * 400))
    assert a.grad.data_ptr() == b.grad.data_ptr()
    for names in calls:
        hp.torch.allreduce_gradients([{"a": a, "b": b}[name] for name in names])
    assert a.grad.unique().tolist() == [world.size]
    assert b.grad.unique().tolist() == [1 if calls == ["a"] else world.size]


@pytest.mark.mpi
def test_gradients_stay_in_their_memory(torch, world):
    layer, flat = torch.nn.Linear(400, 400), torch.ones(5)
    layer(torch.ones(400)).sum().backward()
    parts = [torch.zeros(n, requires_grad=True) for n in (2, 3)]
    parts[0].grad, parts[1].grad = flat.split([2, 3])
    addresses = [each.grad.data_ptr() for each in layer.parameters()]
    for _ in range(2):
        hp.torch.allreduce_gradients([*layer.parameters(), *parts])
    assert [each.grad.data_ptr() for each in layer.parameters()] == addresses
    assert flat.unique().tolist() == layer.weight.grad.unique().tolist() == [world.size**2]


@pytest.mark.mpi
def test_gradients_that_have_no_memory_or_are_sparse(torch, world):
    x = torch.ones(4, requires_grad=True)
    (slope,) = torch.autograd.grad(hp.torch.allreduce(x).abs().sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), x)[0].tolist() == [0] * 4
    x.sgn().sum().backward()
    assert world.allreduce(x.grad).tolist() == [0] * 4
    hp.torch.allreduce_gradients([x])
    table = hp.torch.allgather(x[None])
    torch.nn.functional.embedding(torch.tensor([world.rank]), table, sparse=True).sum().backward()
    assert x.grad.tolist() == [1] * 4


@pytest.mark.mpi(min_size=2)
def test_a_call_after_a_recovery_is_not_taken_for_one_before(torch, world):
    group, x = world.subgroup(range(world.size)), torch.ones(1, requires_grad=True)
    before = hp.torch.allreduce(x, group=group)
    group.recover()
    after = hp.torch.allreduce(x, group=group)
    with pytest.raises(hp.MismatchError, match="forward_call"):
        (before if world.rank else after).backward()
    group.close()


@pytest.mark.mpi
def test_gradients_that_some_ranks_lack(torch, world):
    model = torch.nn.ModuleList(torch.nn.Linear(2, 1) for _ in range(3))
    model[0].bias.requires_grad_(False)
    sum(layer(torch.ones(2)) for layer in model[: 1 + (world.rank == 0)]).backward()
    model[0].weight.grad = torch.ones(()).expand(1, 2)
    hp.torch.allreduce_gradients(torch.nn.Sequential(model, torch.nn.LazyLinear(1)))
    found = [each.grad if each.grad is None else each.grad.tolist() for each in model.parameters()]
    assert found == [[[world.size] * 2], None, [[1, 1]], [1], None, None]
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(hp.UnsupportedError, match="sparse_coo"):
        hp.torch.allreduce_gradients(table)


@pytest.mark.mpi(min_size=2)
def test_calls_on_a_group_of_some_ranks(torch, world):
    half = [world.subgroup(range(first, world.size, 2)) for first in (0, 1)][world.rank % 2]
    x = torch.ones(1, requires_grad=True)
    hp.torch.allreduce(hp.torch.allreduce(x, group=half)).backward()
    hp.torch.allreduce_gradients([x], group=half)
    assert x.grad.item() == world.size * half.size**2
    half.close()


@pytest.mark.mpi
def test_a_trace_shows_both_passes(torch, world, shared_path):
    with hp.trace(shared_path / "trace.json"):
        hp.torch.allgather(torch.ones(2, requires_grad=True)).sum().backward()
    events = json.loads((shared_path / "trace.json").read_text())["traceEvents"]
    assert {"torch.allgather", "torch.allgather.backward"} <= {event["name"] for event in events}


@pytest.mark.mpi
def test_a_pipeline_keeps_state_dicts(torch, world, shared_path):
    def state_dicts():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(8, 9, 3), torch.nn.BatchNorm2d(9)).bfloat16()
        optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
        model(torch.randn(2, 8, 4, 4).bfloat16()).square().sum().backward()
        optimizer.step()
        return {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 5]).state_dict(),
            "seed": torch.get_rng_state(),
        }

    def run(folder, make):
        pipe = hp.Pipeline(shared_path / folder, quiet=True)
        pipe.stage(lambda state: make(), name="make")
        return pipe.run()

    run("kept", state_dicts)
    resumed, expected = run("kept", None), state_dicts()
    assert type(resumed["model"]) is OrderedDict
    assert resumed["model"]._metadata == expected["model"]._metadata
    assert repr(resumed.pop("schedule")) == repr(expected.pop("schedule"))
    assert resumed["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    torch.testing.assert_close(dict(resumed), expected, rtol=0, atol=0, check_stride=True)
    with pytest.raises(hp.PipelineError, match="state_dict"):
        run("refused", lambda: {"weight": torch.nn.Parameter(torch.ones(2))})


def test_the_example_resumes_and_learns_as_one_process_does(torch, tmp_path, exhaustive):
    def run(ranks, steps):
        options = [f"--out={tmp_path}", "--size=23", f"--steps={steps}", "--dtype=float64"]
        example = ROOT / "scripts/examples/train_denoiser.py"
        return succeeded(python_on(ranks, example, *options, env={"OMP_NUM_THREADS": 1}, timeout=180))

    run(4 if exhaustive else 2, 8)
    assert "resuming" in run(3 if exhaustive else 1, 20).stderr
    with h5py.File(tmp_path / "denoiser.h5") as file:
        saved = {name: torch.tensor(file[name][...]) for name in file if not name.startswith(("#", "_", "."))}
    torch.manual_seed(0)
    conv, tanh = torch.nn.Conv2d, torch.nn.Tanh()
    model = torch.nn.Sequential(
        conv(1, 8, 5, 1, 2), tanh, conv(8, 8, 3, 1, 1), tanh, conv(8, 1, 3, 1, 1)
    ).double()
    train(torch, model.parameters(), lambda: (model(saved["noisy"]) - saved["clean"]).square().mean())
    weights = dict(model.state_dict())
    torch.testing.assert_close({name: saved[name] for name in weights}, weights, rtol=0, atol=1e-10)
    assert saved["losses"][-1] < saved["losses"][0] / 2


def test_pickle_may_search_our_modules_for_a_name():
    """It does so when torch.save meets a quantized tensor."""
    script = """
        hp.array_api, hp.numpy, hp.random, hp.load, hp.fuse, hp.Pipeline
        for module in [module for name, module in sys.modules.items() if name.startswith("hpcparallel")]:
            assert getattr(module, "per_tensor_affine", None) is None
        assert "cupy" not in sys.modules
    """
    succeeded(script_on(1, script))


def test_only_those_who_use_pytorch_import_it():
    script = """
        hp.world().broadcast([np.ones(2)]), hp.Pipeline, hp.reshard, hp.trace
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        hp.world().broadcast([np.ones(2).view(np.recarray)])
        try:
            hp.torch
        except hp.MissingExtraError as error:
            print(error)
    """
    assert "pip install '.[torch]'" in succeeded(script_on(1, script)).stdout
