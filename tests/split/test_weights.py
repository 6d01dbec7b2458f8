"""Reading a rank's share of the weights from a model's file."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from networks import Net, chain, noise

import hpcparallel as hp
from hpcparallel.split.graph.nodes import Graph


def test_large_weights_stay_in_the_file_until_a_part_is_read(tmp_path):
    model = chain([256, 256, 3])
    whole = onnx.numpy_helper.to_array(model.graph.initializer[0])
    onnx.save(model, tmp_path / "net.onnx")
    weights = Graph(tmp_path / "net.onnx").weights
    assert weights.nbytes == 4 * (256 + 3 * 256 * 9 + 3)
    tracemalloc.start()
    weights.keep({"w0": [box := ((0, 256), (5, 9), (0, 3), (0, 3))]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < whole.nbytes / 8
    np.testing.assert_array_equal(weights.read("w0", box), whole[:, 5:9])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
def test_a_weight_reads_the_same_however_it_is_encoded(tmp_path, dtype, raw):
    net, whole = Net(), (noise(257, 263) * 20).astype(dtype)
    kind = onnx.helper.np_dtype_to_tensor_dtype(whole.dtype)
    tensor = onnx.helper.make_tensor("w", kind, whole.shape, whole.tobytes() if raw else whole, raw)
    net.weights.append(tensor)
    onnx.save(net.model(net.op("Constant", value=tensor), "w"), tmp_path / "net.onnx")
    weights = Graph(tmp_path / "net.onnx").weights
    for name in ("w", "constant0"):
        for rows in ((0, 9), (100, 257)):  # the second is already freed
            weights.keep({name: [box := (rows, (0, 263))]})
            np.testing.assert_array_equal(weights.read(name, box), whole[slice(*rows)])


def test_a_file_that_has_changed_is_not_read(tmp_path):
    onnx.save(chain([64, 64]), path := tmp_path / "net.onnx")
    weights = Graph(path).weights
    os.utime(path, (0, 0))
    with pytest.raises(hp.StorageError, match="has changed since the model was loaded"):
        weights.read("w0")


def test_a_file_cut_short_anywhere_is_damaged(tmp_path):
    data = chain([64, 64, 3]).SerializeToString()
    for size in [*range(0, 400, 7), 100_000, *range(len(data) - 120, len(data), 7)]:
        (tmp_path / "net.onnx").write_bytes(data[:size])
        with pytest.raises(hp.CorruptionError, match="is damaged"):
            Graph(tmp_path / "net.onnx")
