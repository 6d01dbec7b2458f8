"""ONNX models for the tests, and their outputs from ONNX Runtime in one process."""

import itertools
import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import hpcparallel as hp
from hpcparallel.split.planning.costs import CostEstimate


class Net:
    """Builds a graph. Methods take and return the names of tensors."""

    def __init__(self, seed=0, opset=19):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.weights = [], [], []

    def input(self, shape, dtype=np.float32):
        name = f"x{len(self.inputs)}" if self.inputs else "x"
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, values, dtype=None):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def op(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op.lower()}{len(self.nodes)}{'_' * each}" for each in range(outputs)]
        domain, _, op = op.rpartition(".")
        self.nodes.append(helper.make_node(op, inputs, names, name=names[0], domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def conv(self, x, channels, filters, kernel=(3, 3), *, bias=True, transposed=False, **attributes):
        group = attributes.get("group", 1)
        shape = (channels, filters // group) if transposed else (filters, channels // group)
        if not transposed and "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        weight = self.random(*shape, *kernel, scale=(channels // group * np.prod(kernel)) ** -0.5)
        inputs = [x, weight, self.random(filters, scale=0.3)] if bias else [x, weight]
        return self.op("ConvTranspose" if transposed else "Conv", *inputs, **attributes)

    def batch_norm(self, x, channels):
        spread = [self.constant(self.rng.uniform(0.5, 1.5, channels), np.float32) for _ in range(2)]
        return self.op(
            "BatchNormalization", x, spread[0], self.random(channels), self.random(channels), spread[1]
        )

    def instance_norm(self, x, channels):
        return self.op("InstanceNormalization", x, self.random(channels), self.random(channels))

    def exported_group_norm(self, x, groups):
        """Group normalisation as PyTorch exports it, without the scale and bias for each channel."""
        flat = self.op("Reshape", x, self.constant([0, groups, -1]))
        return self.op("Reshape", self.instance_norm(flat, groups), self.op("Shape", x))

    def reduce(self, kind, x, axes, **attributes):
        if self.opset < (13 if kind == "Sum" else 18):
            return self.op(f"Reduce{kind}", x, axes=axes, **attributes)
        return self.op(f"Reduce{kind}", x, self.constant(axes), **attributes)

    def excite(self, x, channels, dims=2):
        """A squeeze-and-excitation block."""
        squeezed = self.conv(self.op("GlobalAveragePool", x), channels, 2, (1,) * dims)
        gate = self.conv(self.op("Relu", squeezed), 2, channels, (1,) * dims)
        return self.op("Mul", x, self.op("Sigmoid", gate))

    def model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, declared, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def chain(channels, kernel=(3, 3), seed=0):
    """Convolutions that keep the size, with a Relu between each two."""
    net = Net(seed)
    x = net.input(["n", channels[0], *"dhw"[-len(kernel) :]])
    for place, (before, after) in enumerate(itertools.pairwise(channels)):
        x = net.conv(net.op("Relu", x) if place else x, before, after, kernel)
    return net.model(x)


def unet(dims, width=4, depth=2, channels=1, norm=Net.batch_norm):
    """Return a U-Net for any input size. The graph pads or crops each level to fit its skip connection."""
    net, cube, pair = Net(1), (3,) * dims, (2,) * dims
    x = net.input(["n", channels, *"dhw"[-dims:]])

    def block(x, before, after):
        return net.op("Relu", norm(net, net.conv(x, before, after, cube), after))

    skips = [x := block(x, channels, width)]
    for level in range(depth):
        pooled = net.op("MaxPool", x, kernel_shape=pair, strides=pair, ceil_mode=1)
        skips.append(x := block(pooled, width << level, width << level + 1))
    for level in reversed(range(depth)):
        x = net.conv(x, width << level + 1, width << level, pair, transposed=True, strides=pair)
        x = net.op("Slice", x, net.constant([0] * (dims + 2)), net.op("Shape", skips[level]))
        x = block(net.op("Concat", x, skips[level], axis=1), width << level + 1, width << level)
    return net.model(net.op("Sigmoid", net.conv(x, width, 2, (1,) * dims)))


def resnet(width=64, classes=1000, weights=None):
    """ResNet-18, with random weights or else those of a timm checkpoint."""
    net = Net(2)

    def layer(x, conv, norm, before, after, size, stride):
        options = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        if weights is None:
            return net.batch_norm(net.conv(x, before, after, (size, size), bias=False, **options), after)
        x = net.op("Conv", x, net.constant(weights[f"{conv}.weight"]), **options)
        parts = ("weight", "bias", "running_mean", "running_var")
        return net.op("BatchNormalization", x, *(net.constant(weights[f"{norm}.{part}"]) for part in parts))

    x = net.op("Relu", layer(net.input(["n", 3, "h", "w"]), "conv1", "bn1", 3, width, 7, 2))
    x, before = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage in range(4):
        for block in range(2):
            name, after, stride = f"layer{stage + 1}.{block}", width << stage, 2 if stage and not block else 1
            y = net.op("Relu", layer(x, f"{name}.conv1", f"{name}.bn1", before, after, 3, stride))
            y = layer(y, f"{name}.conv2", f"{name}.bn2", after, after, 3, 1)
            if stride == 2:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", before, after, 1, 2)
            x, before = net.op("Relu", net.op("Add", y, x)), after
    head = [net.random(classes, before, scale=0.05), net.random(classes)]
    if weights is not None:
        del net.weights[-2:]
        head = [net.constant(weights["fc.weight"]), net.constant(weights["fc.bias"])]
    return net.model(net.op("Gemm", net.op("Flatten", net.op("GlobalAveragePool", x)), *head, transB=1))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def one_process(model, *inputs, optimised=True):
    """The outputs of ONNX Runtime, given a model or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, enable_fallback=False)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_close(found, expected, note="", tolerance=1e-5):
    """Equal within the rounding of float32 sums."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, note)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=note)


def outputs_of(split, *inputs):
    results = split(*inputs)
    return results if isinstance(results, tuple) else [results]


def traffic_of(split, x):
    """Return the outputs for an input in its best layout, and the bytes that this rank received."""
    tensor = hp.distribute(x, split.input_layout(x.shape))
    before = split.group.bytes_received
    return outputs_of(split, tensor), split.group.bytes_received - before


def totals(world, explanation):
    """Return this rank's traffic, weights and peak memory, from the text of `explain`."""
    return re.split(r"\s{2,}", explanation.partition("in all:\n")[2].splitlines()[1 + world.rank])[2:]


def in_columns(monkeypatch, columns):
    """Have every rank divide its share across the cut too, as it does by itself only for large planes."""
    monkeypatch.setattr(CostEstimate, "divide", lambda estimate: setattr(estimate, "columns", columns))


def assert_same_result(split, expected, *inputs, note=""):
    for result, each in zip(outputs_of(split, *inputs), expected, strict=True):
        assert_close(result.gather(), each, note)
