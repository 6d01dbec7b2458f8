"""Quantised and fused operators, attention, and exports that people ship."""

import numpy as np
import pytest
from networks import Net, assert_close, assert_same_result, in_columns, noise, one_process, totals, traffic_of

import hpcparallel as hp
from hpcparallel.layout.planner.costs import show_bytes

pytestmark = pytest.mark.mpi

MS = "com.microsoft."
SHAPE = (2, 4, 37, 13)


def scaled(net, scale=0.05, zero=120):
    return net.constant(scale, np.float32), net.constant(zero, np.uint8)


def integers(net, *shape):
    return net.constant(net.rng.integers(-100, 100, shape), np.int8)


def qconv(net, x, group=1, **options):
    scales, bias = (
        net.constant(net.rng.uniform(1, 2, 6) / 500, "f4"),
        net.constant(net.rng.integers(999, size=6), "i4"),
    )
    weight = integers(net, 6, 4 // group, 3, 3), scales, net.constant([0] * 6, np.int8)
    return net.op("QLinearConv", x, *scaled(net), *weight, *scaled(net, 0.1), bias, group=group, **options)


def resized(net, x, **options):
    return net.op("Resize", x, "", net.constant([1, 1, 1.7, 2], "f4"), mode="linear", **options)


def quantised_group_norm(net, x):
    """A quantiser puts its operators between those that PyTorch exports."""
    flat = net.op("DequantizeLinear", net.op("Reshape", x, net.constant([0, 2, -1])), *scaled(net))
    return net.op(
        "Reshape", net.op("QuantizeLinear", net.instance_norm(flat, 2), *scaled(net)), net.constant(SHAPE)
    )


QUANTISED = {
    "conv": lambda net, x: qconv(net, x, pads=[1] * 4),
    "grouped conv": lambda net, x: qconv(net, x, 2, strides=[2, 2], auto_pad="SAME_UPPER"),
    "integer conv": lambda net, x: net.op(
        "ConvInteger",
        x,
        net.constant(net.rng.integers(200, size=(5, 4, 3, 3)), "u1"),
        scaled(net)[1],
        scaled(net)[1],
        pads=[2, 1, 0, 1],
    ),
    "add": lambda net, x: net.op(
        f"{MS}QLinearAdd", x, *scaled(net), x, *scaled(net, 0.02), *scaled(net, 0.13)
    ),
    "leaky": lambda net, x: net.op(f"{MS}QLinearLeakyRelu", x, *scaled(net), *scaled(net, 0.03), alpha=0.1),
    "sigmoid": lambda net, x: net.op(f"{MS}QLinearSigmoid", x, *scaled(net), *scaled(net, 1 / 256, 0)),
    "pool": lambda net, x: net.op(
        f"{MS}QLinearAveragePool",
        x,
        *scaled(net),
        *scaled(net, 0.0313),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    ),
    "excitation": lambda net, x: net.op(
        f"{MS}QLinearMul",
        x,
        *scaled(net),
        net.op(f"{MS}QLinearGlobalAveragePool", x, *scaled(net), *scaled(net, 0.01)),
        *scaled(net, 0.01),
        *scaled(net),
    ),
    "channels joined": lambda net, x: net.op(
        f"{MS}QLinearConcat", *scaled(net, 0.07), x, *scaled(net), x, *scaled(net, 0.02), axis=1
    ),
    "rows joined": lambda net, x: net.op(
        f"{MS}QLinearConcat", *scaled(net, 0.07), x, *scaled(net), x, *scaled(net, 0.02), axis=2
    ),
    "exported group norm": quantised_group_norm,
    "resize": lambda net, x: resized(net, x),
    "resize before a conv": lambda net, x: net.op(
        f"{MS}QLinearConcat",
        *scaled(net),
        y := resized(net, x),
        *scaled(net),
        qconv(net, y, pads=[1] * 4),
        *scaled(net),
        axis=1,
    ),
    "resize after a conv": lambda net, x: resized(
        net, qconv(net, x), coordinate_transformation_mode="align_corners"
    ),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_operator_keeps_the_cut_and_every_bit(world, monkeypatch, name):
    net, x = Net(), np.random.default_rng(0).integers(256, size=SHAPE, dtype="u1")
    proto = net.model(QUANTISED[name](net, net.input(SHAPE, np.uint8)))
    (expected,) = one_process(proto, x)
    in_columns(monkeypatch, (1, 2, 1, 2) if world.size % 2 else ())
    for mode in ("H", ("W", "COUT", "CIN", "N")[world.size % 4]):
        model = hp.SplitModel(proto, mode=mode)
        (y,), received = traffic_of(model, x)
        assert_close(y.gather(), expected, mode)
        assert "layout changes: none" in model.explain(SHAPE)
        if mode == "H" and name != "rows joined":
            assert received <= 6 * x[:, :, 0].nbytes


@pytest.mark.parametrize("scales", [[1, 1, 1, 3], [1, 1, 1.7, 1], [1, 3, 1.7], [3, 1]])
def test_integers_resized_along_another_dimension_than_the_cut(scales):
    net, x = Net(), np.random.default_rng(0).integers(256, size=SHAPE[-len(scales) :], dtype="u1")
    options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    proto = net.model(
        net.op("Resize", net.input(x.shape, np.uint8), "", net.constant(scales, "f4"), **options)
    )
    for mode in "HW":
        assert_same_result(hp.SplitModel(proto, mode=mode, tile=1), one_process(proto, x), x)


@pytest.mark.parametrize("mode", ["N", "COUT"])
@pytest.mark.parametrize("op", ["QLinearMatMul", "MatMulInteger", f"{MS}QGemm"])
def test_a_quantised_product(op, mode):
    net, x = Net(), np.random.default_rng(0).integers(128, size=(11, 5), dtype="u1")
    a, (scale, zero), b = net.input(x.shape, np.uint8), scaled(net), integers(net, 5, 7)
    columns = net.constant(net.rng.uniform(1, 2, 7) / 99, "f4"), net.constant([0] * 7, "i1")
    inputs = {
        "MatMulInteger": (a, b, zero, columns[1]),
        "QLinearMatMul": (a, scale, zero, b, *columns, *scaled(net)),
    }.get(op, (a, scale, zero, b, *columns, net.constant(range(7), "i4"), *scaled(net)))
    model = hp.SplitModel(proto := net.model(net.op(op, *inputs)), mode=mode)
    assert_same_result(model, one_process(proto, x), x)
    assert f"cut along dimension {int(mode == 'COUT')}" in model.explain(x.shape)


@pytest.mark.parametrize("mode", ["H", "CIN"])
@pytest.mark.parametrize("group", [1, 2])
def test_a_fused_convolution_with_an_addend(world, mode, group):
    net, x = Net(), noise(*SHAPE)
    inputs = net.input(SHAPE), net.random(4, 4 // group, 3, 3), net.random(4), "x"
    proto = net.model(net.op(f"{MS}FusedConv", *inputs, activation="Relu", pads=[1] * 4, group=group))
    model = hp.SplitModel(proto, mode=mode, tile=3)
    (y,), received = traffic_of(model, x)
    assert_close(y.gather(), one_process(proto, x)[0])
    assert mode != "H" or received <= 2 * x[:, :, 0].nbytes
    assert "layout changes: none" in model.explain(SHAPE)


def test_an_embedding_is_cut_along_its_indices(world):
    net, x = Net(), np.random.default_rng(0).integers(-9, 9, (23, 5))
    proto = net.model(net.op("Gather", net.random(9, 4), net.input(x.shape, np.int64)))
    (y,), received = traffic_of(hp.SplitModel(proto, mode="N"), x)
    assert_close(y.local, np.array_split(one_process(proto, x)[0], world.size)[world.rank])
    assert received == 0


@pytest.mark.parametrize(("mode", "is_packed"), [("N", False), ("COUT", False), ("N", True), ("W", True)])
@pytest.mark.parametrize("shared_by", [1, 2])
def test_attention_along_its_batch_or_heads(world, mode, is_packed, shared_by):
    net, heads = Net(opset=23), (6, 6 // shared_by, 6 // shared_by)
    shapes = [(5, 7, count * 4) if is_packed else (5, count, 7, 4) for count in heads]
    inputs = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[1]} if is_packed else {}
    mask = net.random(*((5, 1) if shared_by == 1 else (1, 6)), 7, 7)
    proto = net.model(net.op("Attention", *map(net.input, shapes), mask, is_causal=1, **counts))
    model = hp.SplitModel(proto, mode=mode)
    y, dim = model(*inputs), {"N": 0, "COUT": 1, "W": 2}[mode]
    assert_close(y.local, np.array_split(one_process(proto, *inputs)[0], world.size, dim)[world.rank])
    assert "layout changes: none" in model.explain(*shapes)


@pytest.mark.parametrize("mask", [None, "lengths", "flags"])
@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_fused_attention_along_its_batch(world, op, mask):
    net, x = Net(), noise(5, 7, 8)
    source, bias = net.input(x.shape), net.random(5 if mask else 1, 2, 7, 7)
    lengths = np.array([7, 3, 5, 2, 6])
    mask = (
        net.constant(lengths if mask == "lengths" else np.arange(7) < lengths[:, None], "i4") if mask else ""
    )
    if op == "Attention":
        inputs = source, net.random(8, 20, scale=0.3), net.random(20), mask, "", bias
        y = net.op(MS + op, *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    else:
        y = net.op(MS + op, source, net.op("Tanh", source), net.random(5, 7, 4), "", mask, bias, num_heads=2)
    (y,), received = traffic_of(hp.SplitModel(proto := net.model(y), mode="N"), x)
    assert_close(y.local, np.array_split(one_process(proto, x)[0], world.size)[world.rank])
    assert received == 0


def test_the_weights_of_a_qdq_model_are_not_quantised_again():
    """With a scale for each filter, a second quantisation with one scale would lose the small ones."""
    net, x = Net(), noise(*SHAPE)
    scales = net.constant([2**-6, 2**-12], "f4"), net.constant([0, 0], "i1")

    def rounded(name, scale):
        return net.op(
            "DequantizeLinear", net.op("QuantizeLinear", name, *scaled(net, scale)), *scaled(net, scale)
        )

    weight = net.op("DequantizeLinear", integers(net, 2, 4, 3, 3), *scales, axis=0)
    proto = net.model(rounded(net.op("Conv", rounded(net.input(SHAPE), 2**-4), weight), 2**-5))
    assert_same_result(hp.SplitModel(proto), one_process(proto, x, optimised=False), x)


def resize(net, x, *target, **options):
    return net.op("Resize", x, "", *(target and name for name in target), **options)


DEPARTURES = {
    "100 rows by 0.9": (100, lambda net, x: resize(net, x, net.constant([1, 1, 0.9, 1], "f4"))),
    "1080 rows by 0.35": (
        1080,
        lambda net, x: resize(net, x, net.constant([1, 1, 0.35, 1], "f4"), mode="linear"),
    ),
    "back to INT_MAX": (
        9,
        lambda net, x: net.op("Slice", x, *(net.constant([n]) for n in (-1, 2**31 - 1, 2, -1))),
    ),
    **{
        f"aspect of {axes}": (
            10,
            lambda net, x, axes=axes: resize(
                net, x, "", net.constant([7, 9]), axes=axes, keep_aspect_ratio_policy="not_smaller"
            ),
        )
        for axes in ([-2, -1], [2, -1])
    },
    "aspect of a region": (
        10,
        lambda net, x: net.op(
            "Resize",
            x,
            net.constant([0.1, 0.2, 0.9, 0.7], "f4"),
            "",
            net.constant([7, 9]),
            axes=[2, -1],
            keep_aspect_ratio_policy="not_smaller",
            coordinate_transformation_mode="tf_crop_and_resize",
            mode="linear",
        ),
    ),
    "cast like nothing": (9, lambda net, x: net.op("CastLike", x, net.constant([], "f8"))),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_shapes_follow_onnx_runtime_where_it_departs_from_the_standard(name):
    (rows, operator), net = DEPARTURES[name], Net()
    x = noise(1, 2, rows, 6)
    proto = net.model(operator(net, net.input(["n", 2, "h", "w"])))
    for mode in "HW":
        assert_same_result(hp.SplitModel(proto, mode=mode), one_process(proto, x), x)


EXPORTS = (
    "unet_instancenorm unet_groupnorm groupnorm21 zscore unet_ort_optimized unet_qoperator unet_dynamic_int8"
)


@pytest.mark.parametrize("name", EXPORTS.split())
def test_a_real_export_receives_only_halos_and_statistics(world, test_data, name):
    path, x = test_data / f"onnx/{name}.onnx", noise(1, 3 if name == "zscore" else 1, 64 * world.size, 24)
    model = hp.SplitModel(path)
    (y,), received = traffic_of(model, x)
    expected = np.array_split(one_process(path, x)[0], world.size, 2)[world.rank]
    assert_close(y.local, expected, tolerance=2e-2 if name == "unet_qoperator" else 1e-5)
    text = model.explain(x.shape)
    assert "layout changes: none" in text
    if world.size <= 2:  # more ranks on one node read a small sum's addends straight from each other
        assert totals(world, text)[0] == show_bytes(received)
    # On each side, a row or two of each of ten layers. A rank's share of one layer has 64 rows.
    assert received <= 2 * 15 * 16 * x[0, 0, 0].nbytes + world.size * 3 * 8 * 320
