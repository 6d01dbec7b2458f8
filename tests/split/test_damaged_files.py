"""The scanner reads what protobuf reads, and a small file can't take much time or memory."""

import random

import numpy as np
import onnx
import pytest
from mutations import mutated_bytes
from networks import chain
from onnx import helper, numpy_helper

import hpcparallel as hp
from hpcparallel.split.graph import lazy_onnx
from hpcparallel.split.graph.nodes import Graph

NET = chain([1, 2, 1])


def field(number, content):
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([8 * number + 2]) + length + bytes([size]) + content


def with_functions(count, callee):
    """The graph calls f0, and function n calls `callee(n)` twice."""

    def call(number, *names):
        return helper.make_node(f"f{number}", names[:1], names[1:], domain="own")

    model = onnx.ModelProto.FromString(NET.SerializeToString())
    model.opset_import.add(domain="own", version=1)
    model.graph.node.append(call(0, model.graph.input[0].name, "unused"))
    for number in range(count):
        body = [call(callee(number), "a", "b"), call(callee(number), "b", "c")]
        model.functions.append(
            helper.make_function("own", f"f{number}", ["a"], ["c"], body, model.opset_import)
        )
    return model.SerializeToString()


def in_graph(content):
    """protobuf merges a second graph into the first."""
    return NET.SerializeToString() + field(7, content)


def nested(depth):
    return field(1, field(5, field(6, nested(depth - 1)))) if depth else b""


def sparse(*dims):
    parts = numpy_helper.from_array(np.ones(1, "f4"), "s"), numpy_helper.from_array(np.zeros(1, "i8"))
    return field(15, helper.make_sparse_tensor(*parts, dims).SerializeToString())


BOMBS = {
    "20,000 parts": lambda: in_graph(field(1, field(5, b"") * 20_001)),
    "than 20,000 parts": lambda: in_graph(field(1, field(1, b"") * 110_000)),
    "100,000 nodes": lambda: with_functions(40, lambda number: number + 1),
    "without end": lambda: with_functions(1, lambda number: number),
    "100 deep": lambda: in_graph(nested(40)),
    "256 MiB": lambda: in_graph(sparse(2**17, 2**17)),
    "100,000 dimensions": lambda: in_graph(
        field(5, b"\x08\x7f" * 100_000 + b"\x10\x01" + field(9, bytes(1 << 16)))
    ),
    "no field starts at byte 0": lambda: bytes(1 << 20),
}


@pytest.mark.parametrize("words", BOMBS)
def test_a_file_past_a_limit_is_refused(words, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_onnx, "MAX_PARTS", 20_000)
    (path := tmp_path / "net.onnx").write_bytes(data := BOMBS[words]())
    for model in (path, data):
        with pytest.raises(hp.CorruptionError, match=words):
            Graph(model)


def test_numbers_and_short_strings_are_not_parts(monkeypatch):
    monkeypatch.setattr(lazy_onnx, "MAX_PARTS", 400)
    node = helper.make_node("Forest", [], [], ids=range(50_000), cuts=[0.5] * 50_000, modes=["LEAF"] * 50_000)
    assert Graph(in_graph(field(1, node.SerializeToString()))).outputs == [NET.graph.output[0].name]


def test_a_mutated_file_is_read_as_protobuf_reads_it_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_onnx, "_MIN_LAZY_BYTES", 16)
    loaded = 0
    for seed in range(1500):
        data = mutated_bytes(random.Random(seed), NET.SerializeToString())
        (path := tmp_path / f"{seed}.onnx").write_bytes(data)
        try:
            graph = Graph(path)
        except hp.Error:
            continue
        for tensor in onnx.load_model_from_string(data).graph.initializer:
            expected = numpy_helper.to_array(tensor)
            np.testing.assert_array_equal(graph.weights.read(tensor.name), expected, strict=True)
        loaded += 1
    assert 100 < loaded < 1400
