"""Each error is raised on every rank, and leaves the group usable."""

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import Net, assert_same_result, chain, noise, one_process

import hpcparallel as hp

pytestmark = pytest.mark.mpi

NET, X = chain([3, 16, 2]), noise(1, 3, 9, 7)


def edited(change):
    model = onnx.ModelProto.FromString(NET.SerializeToString())
    change(model.graph)
    return model.SerializeToString()


DAMAGED = {
    "empty": b"",
    "text": b"not a model at all",
    "truncated": NET.SerializeToString()[:1000],
    "short weight": edited(lambda graph: setattr(graph.initializer[0], "raw_data", bytes(1600))),
    "no weight": edited(lambda graph: graph.initializer.pop()),
    "unknown operator": edited(lambda graph: setattr(graph.node[1], "op_type", "Rule")),
    "cycle": edited(lambda graph: graph.node[0].input.__setitem__(0, graph.output[0].name)),
    "no stride": edited(lambda g: g.node[0].attribute.append(onnx.helper.make_attribute("strides", [0, 1]))),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_a_model_that_is_damaged_on_one_rank(world, tmp_path, fault):
    path = tmp_path / "net.onnx"
    path.write_bytes(DAMAGED[fault] if world.rank == world.size - 1 else NET.SerializeToString())
    with pytest.raises(hp.CorruptionError, match=r"net\.onnx is damaged"):
        hp.SplitModel(path)


def test_a_missing_model(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Can't read .*absent\.onnx") as caught:
        hp.SplitModel(tmp_path / "absent.onnx")
    assert isinstance(caught.value, hp.Error)


def test_a_short_or_missing_weight_file(tmp_path):
    onnx.save(chain([3, 16, 2]), tmp_path / "net.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").write_bytes(bytes(100))
    with pytest.raises(hp.CorruptionError, match="weights, which has 100"):
        hp.SplitModel(tmp_path / "net.onnx")
    (tmp_path / "weights").unlink()
    with pytest.raises(FileNotFoundError, match=r"Can't read .*weights"):
        hp.SplitModel(tmp_path / "net.onnx")


def test_weights_are_not_read_from_outside_the_models_folder(tmp_path):
    (tmp_path / "model").mkdir()
    onnx.save(
        model := chain([3, 16, 2]), tmp_path / "net.onnx", save_as_external_data=True, location="weights"
    )
    model.graph.initializer[0].external_data[0].value = "../weights"
    (tmp_path / "model/net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hp.CorruptionError, match="outside the model's folder"):
        hp.SplitModel(tmp_path / "model/net.onnx")


@pytest.mark.parametrize(
    ("x", "kind", "words"),
    [
        (X[0], ValueError, r"4 dimensions, but shape \(3, 9, 7\) has 3"),
        (X.astype("f8"), TypeError, "float32 .* but it was given float64"),
        (X[:, :2], ValueError, "has 2 channels.\nGive it 3"),
        ([1, 2], TypeError, "must be a ShardedTensor or an array"),
    ],
)
def test_an_input_that_is_wrong_on_one_rank(world, x, kind, words):
    model = hp.SplitModel(NET)
    with pytest.raises(kind, match=words) as caught:
        model(x if world.rank == world.size - 1 else X)
    assert isinstance(caught.value, hp.Error)
    assert_same_result(model, one_process(NET, X), X)


def test_shapes_that_the_model_does_not_declare_are_checked_at_each_operator():
    net = Net()
    model = hp.SplitModel(net.model(net.conv(net.input(None), 3, 2, (5, 5), pads=[0] * 4)))
    for shape, words in [
        ((1, 4, 9, 9), "takes 3 channels, not 4"),
        ((1, 3, 9), "needs an input of 4 dimensions"),
        ((1, 3, 4, 9), "dimension 2 is too short"),
    ]:
        with pytest.raises(hp.ArgumentError, match=words):
            model(noise(*shape))


def test_a_pool_without_output_rows_is_refused_before_it_crashes_onnx_runtime():
    net = Net()
    y = net.op("MaxPool", net.input(["n", 16, "h", "w"]), kernel_shape=[4, 3], strides=[2, 2])
    with pytest.raises(hp.ArgumentError, match="dimension 2 is too short"):
        hp.SplitModel(net.model(y))(noise(2, 16, 2, 5))


def test_a_fixed_size_and_the_number_of_inputs():
    net = Net()
    model = hp.SplitModel(net.model(net.conv(net.input([1, 3, 8, 7]), 3, 2)))
    with pytest.raises(hp.ArgumentError, match="has 9 in dimension 2"):
        model(X)
    with pytest.raises(hp.ArgumentError, match="was not given"):
        model()
    with pytest.raises(hp.ArgumentError, match="got 2 in order"):
        model(X, X)


def test_rates_must_match_the_ranks(world):
    with pytest.raises(
        hp.ArgumentError, match=f"{world.size + 1} entries, but the group has {world.size} ranks"
    ):
        hp.SplitModel(NET, rates=[1] * (world.size + 1))
    for rate in (0, -1, np.nan, np.inf, "1", True):
        with pytest.raises(hp.ArgumentError, match="positive numbers"):
            hp.SplitModel(NET, rates=[rate] * world.size)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "h"),
        ("tile", 0),
        ("tile", 1.5),
        ("max_chain", -1),
        ("memory", "1G"),
        ("threads", 0),
        ("device", "tpu"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(hp.Error, match=name):
        hp.SplitModel(NET, **{name: value})


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="it has CUDA")
def test_a_device_without_its_provider_on_one_rank(world):
    with pytest.raises(hp.DeviceError, match=r"(?s)CUDAExecutionProvider.*onnxruntime-gpu"):
        hp.SplitModel(NET, device="cuda" if world.rank == world.size - 1 else "cpu")


@pytest.mark.mpi(min_size=2)
def test_ranks_that_disagree(world):
    with pytest.raises(hp.MismatchError, match="model="):
        hp.SplitModel(chain([3, 2], seed=world.rank))
    with pytest.raises(hp.MismatchError, match="mode=W"):
        hp.SplitModel(NET, mode="W" if world.rank else "H")
    with pytest.raises(hp.MismatchError, match="inputs="):
        hp.SplitModel(NET)(X if world.rank else X[..., :3])


def test_a_failure_in_one_ranks_rows():
    net = Net()
    model = hp.SplitModel(net.model(net.op("Div", net.constant([6]), net.input(["n"], np.int64))), mode="N")
    with pytest.raises(hp.ArgumentError, match=r"ONNX Runtime can't run Div"):
        model(np.arange(14)[::-1])
    assert model(np.full(14, 2)).gather().tolist() == [3] * 14
