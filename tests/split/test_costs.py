"""What each rank receives, keeps and computes. An unsplit run would give the right results too."""

import re

import fake_acl
import numpy as np
import onnx
import onnxruntime
import pytest
from networks import (
    Net,
    assert_close,
    assert_same_result,
    chain,
    noise,
    one_process,
    resnet,
    totals,
    traffic_of,
)

import hpcparallel as hp
from hpcparallel.layout.planner.costs import show_bytes

pytestmark = pytest.mark.mpi


@pytest.fixture
def runs(monkeypatch):
    """For each run of ONNX Runtime, the shapes of its largest input and its first output."""
    seen, run = [], onnxruntime.InferenceSession.run

    def watched(session, names, feeds, *options):
        results = run(session, names, feeds, *options)
        if feeds:
            seen.append((max(feeds.values(), key=np.size).shape, results[0].shape))
        return results

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    return seen


def received_by(model, net, x):
    """Run the model, check its result, and return the bytes that this rank received."""
    (y,), received = traffic_of(model, x)
    assert_close(y.gather(), one_process(net, x)[0])
    return received


def neighbours(world):
    return (world.rank > 0) + (world.rank < world.size - 1)


def own(world, count):
    return len(np.array_split(range(count), world.size)[world.rank])


@pytest.mark.parametrize(("mode", "across"), [("H", 43), ("W", 41), ("N", 0)])
def test_a_chain_receives_its_overlap_and_nothing_else(world, mode, across):
    net, x = chain([3, 8, 8, 2]), noise(1, 3, 41, 43)
    model, expected = hp.SplitModel(net, mode=mode), neighbours(world) * 3 * 3 * across * 4
    assert received_by(model, net, x) == expected
    assert totals(world, model.explain(x.shape))[0] == show_bytes(expected)


@pytest.mark.parametrize(("max_chain", "pieces", "rows"), [(1, 4, 3 + 8 + 8 + 8), (2, 2, 2 * 3 + 2 * 8)])
def test_max_chain_exchanges_halos_between_pieces(world, max_chain, pieces, rows):
    net, x = chain([3, 8, 8, 8, 2]), noise(1, 3, 41, 43)
    model = hp.SplitModel(net, max_chain=max_chain)
    assert received_by(model, net, x) == neighbours(world) * rows * 43 * 4
    assert f"in {pieces} pieces" in model.explain(x.shape)


def test_a_piece_ends_where_its_overlap_would_cost_more_than_an_exchange(world):
    model = hp.SplitModel(chain([64] * 13))
    thin, tall = (model.explain((1, 64, rows * world.size, 256)).count("\npiece ") for rows in (4, 64))
    assert thin > tall if world.size > 1 else thin == tall == 1


LAYERS = {
    "dilated": lambda net, x: net.conv(x, 4, 4, dilations=[2, 2], pads=[2] * 4),
    "depthwise": lambda net, x: net.conv(x, 4, 4, group=4, strides=[2, 2], auto_pad="SAME_LOWER"),
    "transposed": lambda net, x: net.conv(x, 4, 4, (4, 4), transposed=True, strides=[2, 2], pads=[1] * 4),
    "max": lambda net, x: net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "mean": lambda net, x: net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "pad": lambda net, x: net.op("Pad", x, net.constant([0, 0, 2, 1] * 2), mode="reflect"),
    "resize": lambda net, x: net.op("Resize", x, "", net.constant([1, 1, 1.7, 2], "f4"), mode="cubic"),
    "shuffled": lambda net, x: net.op("DepthToSpace", x, blocksize=2),
    "residual": lambda net, x: net.op("Add", net.op("Relu", net.batch_norm(net.conv(x, 4, 4), 4)), x),
    "skip": lambda net, x: net.op("Concat", x, net.conv(x, 4, 4), axis=1),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_rank_computes_only_near_its_own_rows(world, runs, layer):
    net, x = Net(), noise(1, 4, 211, 5)
    proto = net.model(LAYERS[layer](net, net.input(x.shape)))
    assert received_by(hp.SplitModel(proto), proto, x) <= neighbours(world) * 4 * x[:, :, 0].nbytes
    (ours, _), _ = runs
    assert ours[2] <= own(world, 211) + 8


@pytest.mark.parametrize("shape", [(1, 2, 23, 2, 3, 2), (1, 2, 46 * 6), (2, 2, 23, 6)])
def test_a_reshape_that_divides_or_merges_rows_keeps_their_cut(world, shape):
    """PyTorch exports such reshapes for a pixel unshuffle and for a detector's head."""
    net, x = Net(), noise(1, 2, 46, 6)
    y = net.op("Reshape", net.conv(net.input(x.shape), 2, 2), net.constant(shape))
    proto = net.model(net.op("Neg", y))
    model = hp.SplitModel(proto, tile=5)
    assert_same_result(model, one_process(proto, x), x)
    assert "layout changes: none" in model.explain(x.shape)


def test_each_rank_runs_on_its_own_device(world, monkeypatch):
    """The CPU stands in for the NPU that the last rank asks for."""
    asked, is_last = [], world.rank == world.size - 1

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **others):
            asked.append(providers[0])
            super().__init__(model, options, ["CPUExecutionProvider"], **others)

        def get_providers(self):
            return [asked[-1][0]]

    net, x = chain([3, 2]), noise(1, 3, 9, 5)
    expected = one_process(net, x)
    with fake_acl.installed(), monkeypatch.context() as patch:
        patch.setattr(onnxruntime, "get_available_providers", lambda: ["CANNExecutionProvider"])
        patch.setattr(onnxruntime, "InferenceSession", Session)
        assert_same_result(hp.SplitModel(net, device="ascend:1" if is_last else "cpu"), expected, x)
    assert asked[-1] == (
        ("CANNExecutionProvider", {"device_id": 1}) if is_last else ("CPUExecutionProvider", {})
    )


def test_rates_give_unequal_shares(world):
    rates, x = [1, 3, 2, 1, 1, 4, 2][: world.size], noise(1, 3, 420, 3)
    y = hp.SplitModel(chain([3, 2]), rates=rates)(x)
    assert y.local.shape[2] == 420 * rates[world.rank] // sum(rates)


@pytest.mark.parametrize(("mode", "dim"), [("H", 2), ("W", 3), ("N", 0), ("COUT", 1)])
def test_tile_bounds_the_rows_that_are_computed_at_once(world, runs, mode, dim):
    y = hp.SplitModel(chain([3, 23]), mode=mode, tile=2)(noise(23, 3, 23, 23))
    rows = [made[dim] for _, made in runs]
    assert max(rows) == 2
    assert sum(rows) == y.local.shape[dim] == own(world, 23)


def test_the_default_tile_follows_the_memory_budget(world, runs):
    net, x = chain([1, 32, 1]), noise(1, 1, 256 * world.size, 64)  # a rank's middle tensor has 2 MiB
    hp.SplitModel(net)(x)
    assert len(runs) == 1
    hp.SplitModel(net, memory=2 << 20)(x)
    assert max(made[2] for _, made in runs[1:]) <= 64


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("mode", ["CIN", "COUT", "H"])
def test_the_channel_modes_keep_a_share_of_the_weights(world, shared_path, mode, is_external):
    net, x = chain([17, 23, 19]), noise(1, 17, 7, 5)
    if world.rank == 0:
        onnx.save(chain([17, 23, 19]), shared_path / "net.onnx", save_as_external_data=is_external)
    world.barrier()
    model = hp.SplitModel(shared_path / "net.onnx", mode=mode)
    received, plane = received_by(model, net, x), 7 * 5 * 4
    weights = {
        "COUT": own(world, 23) * (17 * 9 + 1) + own(world, 19) * (23 * 9 + 1),
        "CIN": own(world, 17) * 23 * 9 + own(world, 23) * 19 * 9 + (23 + 19) * (world.rank == 0),
        "H": 23 * (17 * 9 + 1) + 19 * (23 * 9 + 1),
    }
    assert model.weight_bytes == 4 * weights[mode]
    assert totals(world, model.explain(x.shape))[:2] == [show_bytes(received), show_bytes(4 * weights[mode])]
    if mode == "COUT":  # the input is on every rank, and the middle tensor is gathered
        assert received == (23 - own(world, 23)) * plane
    if mode == "CIN":  # every other rank's addend to this rank's channels
        assert received == (world.size - 1) * (own(world, 23) + own(world, 19)) * plane


@pytest.mark.parametrize("mode", ["CIN", "COUT"])
def test_depthwise_channels_need_no_traffic(world, mode):
    net, x = Net(), noise(1, 14, 5, 5)
    proto = net.model(net.conv(net.conv(net.input(x.shape), 14, 14, group=14), 14, 14, group=14))
    model = hp.SplitModel(proto, mode=mode)
    assert received_by(model, proto, x) == 0
    assert model.weight_bytes == 2 * own(world, 14) * 10 * 4


def test_none_computes_on_one_rank(world, runs):
    net, x = chain([3, 4]), noise(1, 3, 9, 9)
    assert_same_result(hp.SplitModel(net, mode=None), one_process(net, x), x)
    assert len(runs) == 1 + (world.rank == 0)


@pytest.mark.mpi(min_size=2)
def test_auto_picks_by_traffic_and_memory(world):
    def picked(channels, shape):
        return hp.SplitModel(chain(channels), mode="auto").explain(shape).partition(",")[0]

    assert picked([3, 8, 3], (2 * world.size, 3, 64, 64)) == "mode N"
    assert picked([3, 8, 3], (1, 3, 2000, 64)) == "mode H"
    assert picked([3, 8, 3], (1, 3, 64, 2000)) == "mode W"
    assert picked([256] * 3, (1, 256, 14, 14)) in ("mode COUT", "mode CIN")


@pytest.mark.mpi(min_size=2)
def test_auto_pays_much_traffic_for_a_share_of_the_weights_only_if_memory_is_short(world):
    def picked(memory):
        model = hp.SplitModel(net, mode="auto", memory=memory)
        return model.explain((world.size, 224, 4, 4)).partition(",")[0]

    net = chain([224] * 9, kernel=(1, 1))
    assert picked(1 << 30) == "mode N"
    assert picked(3 << 20) in ("mode COUT", "mode CIN")


@pytest.mark.mpi(min_size=2)
def test_auto_takes_no_slower_mode_to_save_a_little_memory(world):
    model = hp.SplitModel(resnet(), mode="auto", memory=400 << 20)
    assert model.explain((32 * world.size, 3, 224, 224)).startswith("mode N")


def test_explain_gives_each_ranks_rows_and_overlap(world):
    text = hp.SplitModel(chain([3, 8, 2])).explain((1, 3, 41, 5))
    rows = np.array_split(range(41), world.size)[world.rank]
    start, stop, overlap = rows[0], rows[-1] + 1, 2 * neighbours(world)
    assert re.search(
        rf"\n  {world.rank} +{start}:{stop} +{max(start - 2, 0)}:{min(stop + 2, 41)} +{overlap} ", text
    )
