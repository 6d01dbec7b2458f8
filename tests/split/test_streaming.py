"""Inference from file to file, a band of rows at a time."""

import re

import h5py
import numpy as np
import onnx
import pytest
from files import on_first
from networks import Net, assert_close, chain, noise, one_process, resnet, unet
from random_networks import RandomNet

import hpcparallel as hp
from hpcparallel.split.planning import bands
from hpcparallel.split.streaming import FileInference

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def thin_bands(monkeypatch, world):
    monkeypatch.setattr(bands, "_FIRST_BYTES", 2000 // world.size)
    monkeypatch.setattr(bands, "_WORTHWHILE", 0)


def stream_of(folder, net, *inputs, adapt=False, **options):
    model, names = hp.SplitModel(net, **options), [f"x{place}" for place in range(len(inputs))]
    hp.save(folder / "in.h5", dict(zip(names, inputs, strict=True)))
    targets = [(folder / "out.h5", f"y{place}") for place in range(len(model.output_names))]
    return FileInference(model, [(folder / "in.h5", name) for name in names], targets, adapt=adapt)


def check(folder, stream, expected, note=""):
    stream.run()
    with h5py.File(folder / "out.h5") as file:
        for place, whole in enumerate(expected):
            assert_close(file[f"y{place}"][()], whole, note)


@pytest.mark.parametrize(
    "cases", [range(4), pytest.param(range(4, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_graphs_in_bands(world, shared_path, cases):
    for case in cases:
        net = RandomNet(seed := 5000 * world.size + case, layers=1 + case % 5)
        options = {"mode": net.pick("H", "W", "N", "auto"), "max_chain": net.pick(None, 1)}
        options["rates"] = net.pick(None, net.rng.integers(1, 5, world.size).tolist())
        stream = stream_of(shared_path, net.onnx, net.x, **options)
        check(shared_path, stream, one_process(net.onnx, net.x), f"seed {seed}, {options}")


def test_a_unet_in_bands_from_bytes_without_a_batch(shared_path):
    net, x = unet(2), np.random.default_rng(0).integers(256, size=(61, 13), dtype="u1")
    stream = stream_of(shared_path, net, x, adapt=True)
    assert stream.explain().startswith("5 bands")
    check(shared_path, stream, one_process(net, x[None, None].astype("f4")))


def test_the_overlap_of_a_band_is_counted_from_the_rows_that_a_rank_reads_of_it(world, shared_path):
    net = Net()
    proto = net.model(net.conv(net.input([1, 1, 210, 7]), 1, 1, (1, 1)))
    text = stream_of(shared_path, proto, noise(1, 1, 210, 7)).explain()
    assert " bands" in text
    assert re.findall(r"\n  \d +\d+:\d+ +\d+:\d+ +(\d+)", text) == ["0"] * world.size


def test_several_inputs_and_outputs_and_a_wrapped_edge(shared_path):
    net, inputs = Net(), [noise(1, 2, 41, 7), noise(1, 2, 1, 7), np.float32([1, 1, 1.5, 1])]
    x, row, scales = (net.input(each.shape) for each in inputs)
    wrapped = net.op("Pad", net.op("Add", x, row), net.constant([0, 0, 2, 0] * 2), mode="wrap")
    proto = net.model(net.conv(wrapped, 2, 3), net.op("Resize", wrapped, "", scales, mode="linear"))
    stream = stream_of(shared_path, proto, *inputs)
    assert " bands" in stream.explain()
    check(shared_path, stream, one_process(proto, *inputs))


def test_results_whose_shape_depends_on_the_data(shared_path):
    net, x = Net(), noise(1, 2, 9, 7)
    positive = net.op("Relu", net.input(x.shape))
    proto = net.model(positive, net.op("NonZero", positive))
    check(shared_path, stream_of(shared_path, proto, x), one_process(proto, x))


def test_a_model_that_is_not_local_runs_whole_or_is_refused(shared_path):
    net, x = resnet(width=2, classes=5), noise(1, 3, 64, 40)
    with pytest.raises(MemoryError, match=r"(?s)won't fit.*not spatially local: GlobalAveragePool"):
        stream_of(shared_path, net, x, memory=20_000).run()
    assert [path.name for path in shared_path.iterdir()] == ["in.h5"]
    check(shared_path, stream_of(shared_path, net, x), one_process(net, x))


@pytest.mark.mpi(min_size=2)
def test_auto_streams_a_classifier_by_its_batch_unless_that_leaves_ranks_idle(world, shared_path):
    builder = Net()
    features = builder.conv(builder.conv(builder.input(["n", 3, "h", "w"]), 3, 16), 16, 16)
    net = builder.model(builder.op("GlobalAveragePool", features))
    stream = stream_of(shared_path, net, noise(1, 3, 1024, 256), mode="auto")
    assert stream.explain().startswith(("mode H", "mode W"))
    stream = stream_of(shared_path, net, noise(8 * world.size, 3, 8, 8), mode="auto")
    assert "The middle one:\nmode N" in stream.explain()


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ([("out.h5", "y")], "the command names 2"),
        ([("out.h5", "y"), ("in.h5", "z")], "also holds an input"),
        ([("out.h5", "y"), ("out.h5", "/y")], "a name of its own"),
        ([("out.npy", None), ("out.npy", None)], "can hold one tensor"),
        ([("out.h5", "y"), ("absent/out.h5", "z")], "absent"),
    ],
)
def test_outputs_that_cannot_be_written(shared_path, targets, words):
    net = Net()
    model = hp.SplitModel(net.model(y := net.op("Relu", net.input([5])), net.op("Neg", y)))
    hp.save(shared_path / "in.h5", {"x": noise(5)})
    with pytest.raises(hp.Error, match=words):
        FileInference(model, [(shared_path / "in.h5", "x")], [(shared_path / a, b) for a, b in targets]).run()
    model.group.barrier()
    assert [path.name for path in shared_path.iterdir()] == ["in.h5"]


@pytest.mark.parametrize("target", ["net.onnx", "weights"])
def test_an_output_never_replaces_the_model(world, shared_path, target):
    path, options = shared_path / "net.onnx", {"location": "weights", "size_threshold": 0}
    on_first(world, lambda: onnx.save(chain([3, 2]), path, save_as_external_data=True, **options))
    with pytest.raises(hp.ArgumentError, match=f"{target} also holds the model"):
        FileInference(hp.SplitModel(path), [(shared_path / "in.h5", "x")], [(shared_path / target, "y")])


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (noise(3, 9, 7), "has 3.*--adapt"),
        (np.ones((1, 3, 9, 7)), "float64.*--adapt"),
        (noise(1, 2, 9, 7), "2 channels"),
    ],
)
def test_a_file_that_does_not_fit_the_model(shared_path, x, words):
    with pytest.raises(hp.ArgumentError, match=rf"(?s)in\.h5 can't be used.*{words}"):
        stream_of(shared_path, chain([3, 2]), x)
