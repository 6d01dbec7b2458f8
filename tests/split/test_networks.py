"""Whole networks, split over ranks and compared with ONNX Runtime in one process."""

import shutil

import h5py
import numpy as np
import onnx
import pytest
from networks import Net, assert_close, assert_same_result, chain, noise, one_process, resnet, unet

import hpcparallel as hp

pytestmark = pytest.mark.mpi


def on_rank_0(world, make):
    return world.broadcast(make() if world.rank == 0 else None)


@pytest.mark.parametrize("mode", ["N", "H", "W"])
def test_a_wide_strided_kernel_on_prime_sizes(mode):
    net, x = Net(), noise(5, 3, 17, 19)
    model = net.model(net.conv(net.input(x.shape), 3, 8, (7, 7), strides=[2, 2]))
    assert_same_result(hp.SplitModel(model, mode=mode), one_process(model, x), x)


def test_a_dilated_chain_reaches_past_its_neighbours():
    net, x = Net(), noise(1, 2, 5, 11)
    y = net.input(x.shape)
    for dilation in (1, 2, 4):
        y = net.conv(y, 2, 2, dilations=[dilation] * 2, pads=[dilation] * 4)
    for max_chain in (None, 1):
        assert_same_result(hp.SplitModel(net.model(y), max_chain=max_chain), one_process(net.model(y), x), x)


def test_one_model_takes_many_shapes_and_fewer_rows_than_ranks():
    net = unet(2)
    model = hp.SplitModel(net)
    for shape in [(1, 1, 1, 9), (2, 1, 37, 5), (1, 1, 3, 4), (1, 1, 1, 9)]:
        assert_same_result(model, one_process(net, noise(*shape)), noise(*shape))


def test_an_empty_batch_gives_an_empty_result():
    assert hp.SplitModel(chain([3, 4, 2]))(noise(0, 3, 9, 5)).gather().shape == (0, 2, 9, 5)


@pytest.mark.parametrize(
    "region", [np.s_[:, 90:131, 70:107], pytest.param(..., marks=pytest.mark.slow)], ids=["core", "whole"]
)
def test_a_3d_unet_on_an_mri_volume(world, test_data, region):
    with h5py.File(path := test_data / "mni152_t1.h5") as file:
        whole = file["t1"][region][None, None] / np.float32(255)
    net, shape = unet(3), whole.shape
    expected = on_rank_0(world, lambda: one_process(net, whole))
    model = hp.SplitModel(net)
    volume = hp.load(path, "t1", hp.Layout(world.mesh("x"), "x"), region=region, dtype="f4")
    x, before = volume.reshape(shape, layout=model.input_layout(shape)) / 255, world.bytes_received
    y = model(x)
    assert world.bytes_received - before < 40 * whole[:, :, 0].nbytes  # only halos: few of the 197 slices
    assert_close(y.local, np.array_split(expected[0], world.size, 2)[world.rank])
    assert "layout changes: none" in model.explain(shape)


@pytest.mark.parametrize("mode", ["H", "COUT", "CIN"])
def test_a_resnet_keeps_its_cut_through_its_head(mode):
    net, x = resnet(width=4, classes=11), noise(1, 3, 97, 45)
    model = hp.SplitModel(net, mode=mode)
    assert_same_result(model, one_process(net, x), x)
    changes = model.explain(x.shape).partition("layout changes:")[2].partition("\n\n")[0]
    assert changes == " none"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["N", "H", "W", "CIN", "COUT", "auto"])
def test_the_pretrained_resnet18(world, mode):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    path = on_rank_0(world, lambda: hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net, x = resnet(weights=load_file(path)), noise(2, 3, 449, 227)
    model = hp.SplitModel(net, mode=mode)
    assert_same_result(model, one_process(net, x), x)
    if mode in ("CIN", "COUT"):
        assert model.weight_bytes < 1.05 * 11_700_000 * 4 / world.size


@pytest.mark.parametrize("mode", ["H", "CIN"])
def test_several_inputs_and_outputs(world, mode):
    net, a, b = Net(), noise(1, 3, 23, 7), noise(1, 2, 23, 7, seed=1)
    joined = net.conv(net.op("Concat", net.input(a.shape), net.input(b.shape), axis=1), 5, 4)
    small = net.op("AveragePool", joined, kernel_shape=[2, 2], strides=[2, 2])
    nothing, _ = net.op("Split", joined, net.constant([0, 4]), outputs=2, axis=1)
    proto = net.model(joined, small, "x1", nothing, net.random(2), joined)
    model, expected = hp.SplitModel(proto, mode=mode), one_process(proto, a, b)
    assert (model.input_names, model.output_names[:3]) == (["x", "x1"], [joined, small, "x1"])
    cyclic = hp.distribute(b, hp.Layout(world.mesh("x"), None, None, hp.Cyclic("x", block=2)))
    for results in (model(a, cyclic), model(x1=cyclic, x=a), model({"x": a, "x1": b})):
        for result, whole in zip(results, expected, strict=True):
            assert_close(result.gather(), whole)
        assert not np.shares_memory(results[0].local, results[-1].local)
        assert not any(np.shares_memory(results[2].local, given) for given in (b, cyclic.local))


def test_an_input_may_be_a_pending_sum_or_on_one_rank(world):
    net, x = chain([3, 4, 2]), noise(1, 3, 13, 5)
    model, expected = hp.SplitModel(net), one_process(net, x)
    for layout in (
        hp.Layout(world.mesh("x"), partial="x"),
        hp.Layout(hp.Mesh({"x": 1}, ranks=[world.size - 1])),
    ):
        assert_same_result(model, expected, hp.distribute(x, layout))


def test_a_model_runs_on_a_subgroup_alone(world):
    net, x = chain([3, 4, 2]), noise(1, 3, 13, 5)
    if group := world.subgroup(range(world.size)[::-2]):
        assert_same_result(hp.SplitModel(net, group=group), one_process(net, x), x)
        group.close()


@pytest.mark.parametrize("op", ["Softmax", "NonZero", "CumSum"])
def test_an_operator_that_cannot_keep_the_cut_is_named_and_gives_the_right_result(op):
    net, x = Net(), noise(1, 3, 13, 5)
    y = net.op("Relu", net.conv(net.input(x.shape), 3, 4))
    others = {"CumSum": [net.constant(2)]}
    y = name = net.op(op, y, *others.get(op, ()), **{"axis": 2} if op == "Softmax" else {})
    proto = net.model(y if op == "NonZero" else net.conv(y, 4, 2))
    model = hp.SplitModel(proto)
    assert_same_result(model, one_process(proto, x), x)
    assert f'layout changes:\n  {op} "{name}" can\'t' in model.explain(x.shape)


def test_a_model_that_keeps_all_its_weights_outlives_its_files(tmp_path):
    onnx.save(chain([64, 64]), tmp_path / "net.onnx", save_as_external_data=True, location="weights")
    model, x = hp.SplitModel(tmp_path / "net.onnx"), noise(1, 64, 9, 3)
    shutil.rmtree(tmp_path)
    assert_same_result(model, one_process(chain([64, 64]), x), x)
