"""Operators that take statistics across the cut. Only halos and the statistics may cross ranks."""

import numpy as np
import pytest
from networks import (
    Net,
    assert_close,
    assert_same_result,
    in_columns,
    noise,
    one_process,
    totals,
    traffic_of,
    unet,
)

import hpcparallel as hp
from hpcparallel.layout.planner.costs import show_bytes

pytestmark = pytest.mark.mpi

SHAPE = (2, 6, 53, 29)


def standardised(net, x, shape):
    """A normalisation that is written out on a flattened view, as `x.view(shape).std(-1)` is exported."""
    flat = net.op("Reshape", x, net.constant(shape))
    deviation = net.op("Sub", flat, net.reduce("Mean", flat, [-1]))
    variance = net.reduce("Mean", net.op("Pow", deviation, net.constant(2, "f4")), [-1])
    scaled = net.op("Mul", net.op("Div", deviation, net.op("Sqrt", variance)), net.random(shape[-2], 1))
    return net.op("Reshape", scaled, net.op("Shape", x))


OPERATORS = {
    "written-out group": lambda net, x: standardised(net, x, [2, 3, -1]),
    "written-out group, batch merged": lambda net, x: standardised(net, x, [4, -1]),
    "flattened mean": lambda net, x: net.reduce("Mean", net.op("Flatten", x), [1], keepdims=0),
    "flattened layer": lambda net, x: net.op(
        "Reshape",
        net.op("LayerNormalization", net.op("Flatten", x), net.random(np.prod(SHAPE[1:]))),
        net.constant(SHAPE),
    ),
    "mean and variance": lambda net, x: net.op("MeanVarianceNormalization", x),
    "instance": lambda net, x: net.instance_norm(x, 6),
    "group": lambda net, x: net.op("GroupNormalization", x, net.random(6), net.random(6), num_groups=2),
    "exported group": lambda net, x: net.exported_group_norm(x, 3),
    "exported group, flattened": lambda net, x: net.op(
        "Reshape", net.exported_group_norm(x, 2), net.constant([2, 6, -1])
    ),
    "layer": lambda net, x: net.op(
        "LayerNormalization", x, net.random(*SHAPE[1:]), net.random(29), axis=1, outputs=3
    ),
    "rms": lambda net, x: net.op("RMSNormalization", x, net.random(*SHAPE[2:]), axis=2),
    "excitation": lambda net, x: net.excite(x, 6),
    "global max": lambda net, x: net.op("GlobalMaxPool", x),
    "whole window": lambda net, x: net.op("AveragePool", x, kernel_shape=SHAPE[2:]),
    "spread pool": lambda net, x: net.op(
        "Add", x, net.op("Expand", net.op("GlobalAveragePool", x), net.constant(SHAPE))
    ),
    "dynamic range": lambda net, x: net.op("DynamicQuantizeLinear", x, outputs=3),
    "log sum": lambda net, x: net.reduce("LogSum", net.op("Abs", x), [2, 3]),
    "everything": lambda net, x: net.op("ReduceMax", x, keepdims=0),
    **{
        kind: lambda net, x, kind=kind: net.reduce(kind, x, [0, -2, 3], keepdims=0)
        for kind in ("Mean", "Sum", "Min", "Max", "L1", "L2", "SumSquare")
    },
}


def model_of(operator, dtype=np.float32, opset=23):
    net = Net(opset=opset)
    made = operator(net, net.input(SHAPE, dtype))
    return net.model(*([made] if isinstance(made, str) else made))


@pytest.mark.parametrize("name", OPERATORS)
def test_only_the_statistics_cross_ranks(world, monkeypatch, name):
    proto, x = model_of(OPERATORS[name]), noise(*SHAPE) + 1
    in_columns(monkeypatch, (2, 1, 1, 2) if world.size % 2 else ())
    model = hp.SplitModel(proto, mode="W" if world.size == 3 else "H", tile=11)
    if name.endswith("flattened"):  # the columns are scattered over its result
        model = hp.SplitModel(proto, tile=11)
    results, received = traffic_of(model, x)
    for result, expected in zip(results, one_process(proto, x), strict=True):
        assert_close(result.gather(), expected)
    text = model.explain(SHAPE)
    assert "layout changes: none" in text
    if world.size <= 2:  # more ranks on one node read a small sum's addends straight from each other
        assert totals(world, text)[0] == show_bytes(received)
    # A flattened image is shared out evenly, which moves a part of a row.
    assert received <= world.size * 3 * 8 * 12 + x[:, :, :2].nbytes * name.endswith("flattened")


def test_a_global_lp_pool():
    proto, x = model_of(lambda net, x: net.op("GlobalLpPool", x, p=3), opset=17), noise(*SHAPE)
    model = hp.SplitModel(proto)
    assert_same_result(model, one_process(proto, x), x)
    assert "layout changes: none" in model.explain(SHAPE)


@pytest.mark.parametrize(
    ("opset", "operator"),
    [
        (11, OPERATORS["written-out group"]),
        (13, lambda net, x: net.reduce("Sum", net.op("Flatten", x, axis=2), [-1, 0])),
        (8, lambda net, x: net.op("MeanVarianceNormalization", x, across_channels=1)),
        (8, lambda net, x: net.op("MeanVarianceNormalization", x, normalize_variance=0)),
    ],
)
def test_older_operator_sets(opset, operator):
    proto, x = model_of(operator, opset=opset), noise(*SHAPE) + 1
    model = hp.SplitModel(proto)
    assert_same_result(model, one_process(proto, x), x)
    assert "layout changes: none" in model.explain(SHAPE)


@pytest.mark.parametrize("mode", ["N", "H", "COUT", None])
def test_the_groups_of_a_volume(mode):
    net, x = Net(), noise(3, 4, 9, 5, 6)
    proto = net.model(net.exported_group_norm(net.conv(net.input(x.shape), 4, 6, (3, 3, 3)), 2))
    assert_same_result(hp.SplitModel(proto, mode=mode), one_process(proto, x), x)


def test_normalising_an_empty_image():
    net, x = Net(), noise(1, 4, 0, 5)
    proto = net.model(net.instance_norm(net.input(["n", 4, "h", "w"]), 4))
    assert hp.SplitModel(proto)(x).shape == x.shape


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(("kind", "combine"), [("Min", np.fmin), ("Max", np.fmax)])
def test_extremes_skip_nans_wherever_they_lie(kind, combine, dtype):
    x = noise(*SHAPE).astype(dtype)
    x[0, 0, :, 0], x[0, 1, :, -1], x[0, 2, :40], x[0, 3] = np.nan, np.nan, np.nan, np.nan
    x[0, 4], x[0, 5], x[1, noise(*SHAPE[1:]) > 0] = np.inf, -np.inf, np.nan
    proto = model_of(lambda net, x: net.reduce(kind, x, [2, 3]), dtype)
    expected = combine.reduce(x, (2, 3), keepdims=True)
    np.testing.assert_array_equal(hp.SplitModel(proto, tile=7)(x).gather(), expected, strict=True)


def test_missing_pixels_leave_a_dynamic_scale_alone():
    proto, x = model_of(OPERATORS["dynamic range"]), noise(*SHAPE)
    x[..., 0] = 0
    expected = one_process(proto, x)
    x[..., 0] = np.nan
    y, scale, zero = (result.gather() for result in hp.SplitModel(proto, tile=7)(x))
    assert (scale, zero) == (expected[1], expected[2])
    assert_close(y[..., 1:], expected[0][..., 1:])


@pytest.mark.parametrize("groups", [6, 2])
def test_a_large_mean_does_no_harm(groups):
    """In float32, the mean of squares less the squared mean would have no right digit."""
    x = noise(*SHAPE) + np.float32(3e4)
    ones, zeros = np.ones(6, "f4"), np.zeros(6, "f4")
    proto = model_of(
        lambda net, x: net.op(
            "GroupNormalization", x, net.constant(ones), net.constant(zeros), num_groups=groups
        )
    )
    exact = x.astype(float).reshape(2, groups, -1)
    exact = (exact - exact.mean(2, keepdims=True)) / np.sqrt(exact.var(2, keepdims=True) + 1e-5)
    assert_close(hp.SplitModel(proto, tile=5)(x).gather(), exact.reshape(SHAPE).astype("f4"), tolerance=1e-6)


def test_a_channel_that_is_constant_or_has_a_nan():
    proto, x = model_of(OPERATORS["instance"]), noise(*SHAPE)
    x[0, 1], x[1, 2, -1, -1] = 0, np.nan
    assert_same_result(hp.SplitModel(proto), one_process(proto, x), x)


def test_float16_is_summed_without_overflow():
    proto, x = model_of(OPERATORS["Mean"], np.float16), (noise(*SHAPE) + 3000).astype("f2")
    assert_close(hp.SplitModel(proto)(x).gather(), x.mean((0, 2, 3), float).astype("f2"), tolerance=0)


@pytest.mark.parametrize("kind", ["Mean", "Sum", "Min", "Max"])
def test_integers_with_more_ranks_than_rows(kind):
    net, x = Net(), np.random.default_rng(0).integers(-(2**29), 2**30, (1, 3, 2, 9), "i4")
    x[:, 1] = -abs(x[:, 1]) // 100
    proto = net.model(net.reduce(kind, net.input(x.shape, np.int32), [2, 3]))
    assert_same_result(hp.SplitModel(proto), one_process(proto, x), x)


@pytest.mark.mpi(min_size=2)
def test_a_statistic_that_outweighs_a_share_is_cut_anew(world):
    net = Net()
    proto = net.model(net.reduce("Mean", net.input(["n", 1, "h", "w"]), [0]))
    text = hp.SplitModel(proto, mode="N").explain((world.size, 1, 1024, 1024))
    assert "layout changes:\n  ReduceMean" in text


def test_stored_tensors_keep_their_overlap_where_that_is_small(world):
    net = unet(2, width=16, depth=1, norm=Net.instance_norm)
    model, x = hp.SplitModel(net), noise(1, 1, 300 * world.size, 16)
    (y,), received = traffic_of(model, x)
    assert_close(y.gather(), one_process(net, x)[0])
    statistics = world.size * 3 * 8 * (16 + 32 + 16)
    assert received <= statistics + 2 * 8 * x[:, :, 0].nbytes  # only rows of the input, which has one channel


def test_too_little_memory_stores_less_and_recomputes_more(world):
    net = Net()
    y = net.input(["n", 1, "h", "w"])
    for channels in (1, 32, 32):
        y = net.instance_norm(net.conv(y, channels, 32), 32)
    proto, x = net.model(net.conv(y, 32, 1)), noise(1, 1, 256 * world.size, 64)
    one_tensor = 32 * x.nbytes // world.size
    assert hp.SplitModel(proto)._executor.schedule({"x": x}).peak_memory > 2 * one_tensor
    model = hp.SplitModel(proto, memory=one_tensor * 3 // 2)
    assert model._executor.schedule({"x": x}).peak_memory <= one_tensor * 3 // 2
    assert_same_result(model, one_process(proto, x), x)


def test_random_numbers_are_drawn_once_for_all_passes():
    net = Net()
    drawn = net.op("Relu", net.op("RandomUniformLike", net.input(SHAPE)))
    proto = net.model(net.op("Sub", drawn, net.reduce("Min", drawn, [2, 3])))
    assert not hp.SplitModel(proto)(noise(*SHAPE)).gather().min((2, 3)).any()
