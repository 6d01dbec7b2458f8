"""Inference from file to file, a band of rows at a time."""

import re
from types import SimpleNamespace

import h5py
import numpy as np
import onnx
import pytest
from files import on_first
from networks import Net, assert_close, chain, noise, one_process, unet
from random_networks import LOCAL, NORMALIZED, RandomNet

import hpcparallel as hp
from hpcparallel.split.planning import bands
from hpcparallel.split.planning.costs import ON_DISK
from hpcparallel.split.runtime import spills
from hpcparallel.split.streaming import FileInference

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def thin_bands(monkeypatch, world):
    monkeypatch.setattr(bands, "_FIRST_BYTES", 2000 // world.size)
    monkeypatch.setattr(bands, "_WORTHWHILE", 0)


@pytest.fixture
def always_streams(monkeypatch):
    """Stream a model in passes even though it fits in memory."""
    monkeypatch.setattr("hpcparallel.split.streaming.stream_for", bands._best)


def stream_of(folder, net, *inputs, adapt=False, scratch=None, recompute=False, **options):
    model, names = hp.SplitModel(net, **options), [f"x{place}" for place in range(len(inputs))]
    hp.save(folder / "in.h5", dict(zip(names, inputs, strict=True)))
    targets = [(folder / "out.h5", f"y{place}") for place in range(len(model.output_names))]
    sources = [(folder / "in.h5", name) for name in names]
    return FileInference(model, sources, targets, adapt=adapt, scratch=scratch, recompute=recompute)


def check(folder, stream, expected, note="", tolerance=1e-5):
    stream.run()
    with h5py.File(folder / "out.h5") as file:
        for place, whole in enumerate(expected):
            assert_close(file[f"y{place}"][()], whole, note, tolerance)


@pytest.mark.parametrize(
    "cases", [range(4), pytest.param(range(4, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_graphs_in_bands(world, shared_path, monkeypatch, always_streams, cases):
    sized = bands._sized
    for case in cases:
        kinds, tolerance = (NORMALIZED, 1e-4) if case % 2 else (LOCAL, 1e-5)
        net = RandomNet(seed := 5000 * world.size + case, layers=1 + case % 5, kinds=kinds)

        def in_any_grid(cuts, settings, step, rng=net.rng):
            return bands._measured(
                cuts, settings, step, [1] if step.is_shared else rng.integers(1, 3, 5).tolist()
            )

        monkeypatch.setattr(bands, "_sized", net.pick(sized, in_any_grid))
        monkeypatch.setattr(
            "hpcparallel.split.streaming.ON_DISK", net.pick(ON_DISK, ON_DISK._replace(written=-50))
        )
        options = {"mode": net.pick("H", "W", "N", "auto"), "max_chain": net.pick(None, 1)}
        options["rates"] = net.pick(None, net.rng.integers(1, 5, world.size).tolist())
        stream = stream_of(shared_path, net.onnx, net.x, recompute=net.pick(False, False, True), **options)
        check(shared_path, stream, one_process(net.onnx, net.x), f"seed {seed}, {options}", tolerance)


def test_a_unet_in_bands_from_bytes_without_a_batch(shared_path):
    net, x = unet(2), np.random.default_rng(0).integers(256, size=(61, 13), dtype="u1")
    stream = stream_of(shared_path, net, x, adapt=True)
    assert re.match(r"[5-8] bands", stream.explain())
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


def test_an_embedding_is_streamed_along_its_batch(shared_path, test_data):
    path, x = test_data / "onnx/embedding.onnx", np.random.default_rng(0).integers(100, size=(53, 11))
    stream = stream_of(shared_path, path, x, mode="N")
    assert " bands" in stream.explain()
    check(shared_path, stream, one_process(path, x))


def test_results_whose_shape_depends_on_the_data(shared_path):
    net, x = Net(), noise(1, 2, 9, 7)
    positive = net.op("Relu", net.input(x.shape))
    proto = net.model(positive, net.op("NonZero", positive))
    check(shared_path, stream_of(shared_path, proto, x), one_process(proto, x))


def test_a_model_that_is_not_local_runs_whole_or_is_refused(shared_path):
    builder, x = Net(), noise(1, 3, 64, 40)
    net = builder.model(builder.op("Softmax", builder.conv(builder.input(x.shape), 3, 4), axis=2))
    with pytest.raises(MemoryError, match=r"(?s)won't fit.*not spatially local: Softmax"):
        stream_of(shared_path, net, x, memory=20_000).run()
    assert [path.name for path in shared_path.iterdir()] == ["in.h5"]
    check(shared_path, stream_of(shared_path, net, x), one_process(net, x))


NORMALIZED_UNET, IMAGE = unet(2, width=8, depth=1, norm=Net.instance_norm), noise(1, 1, 61, 23)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_normalised_unet_is_streamed_in_passes(world, shared_path, monkeypatch, always_streams, recompute):
    monkeypatch.setattr(bands, "_FIRST_BYTES", 20_000 // world.size)
    written, write = [], spills.write_at
    monkeypatch.setattr(
        spills, "write_at", lambda *arguments: (written.append(len(arguments[2])), write(*arguments))
    )
    stream = stream_of(shared_path, NORMALIZED_UNET, IMAGE, recompute=recompute)
    text = stream.explain()
    assert text.startswith("4 passes in bands")
    assert ("spills nothing" if recompute else f"to scratch files in {shared_path}") in text
    check(shared_path, stream, one_process(NORMALIZED_UNET, IMAGE))
    # Each element is spilled once, by the rank that computed it.
    spilled = sum(stream._stream.cuts.values[name].nbytes for name in stream._stream.spilled)
    assert world.allreduce(sum(written)) == spilled
    assert bool(spilled) != recompute
    assert sorted(path.name for path in shared_path.iterdir()) == ["in.h5", "out.h5"]


def test_passes_are_streamed_only_if_the_model_does_not_fit(world, shared_path, monkeypatch):
    monkeypatch.setattr(bands, "_FIRST_BYTES", 1 << 20)
    x = noise(1, 1, 600 * world.size, 256)
    assert "4 passes, in memory" in stream_of(shared_path, NORMALIZED_UNET, x).explain()
    assert (
        stream_of(shared_path, NORMALIZED_UNET, x, memory=2 << 20).explain().startswith("4 passes in bands")
    )


def test_statistics_and_spilled_tensors_as_outputs(shared_path, always_streams):
    net, x = Net(), noise(2, 3, 41, 7)
    features = net.conv(net.conv(net.input(x.shape), 3, 32), 32, 4)
    mean = net.op("GlobalAveragePool", features)
    proto = net.model(mean, features, net.op("Sub", features, mean), net.op("Flatten", net.op("Relu", mean)))
    stream = stream_of(shared_path, proto, x)
    assert "spills 1 tensor" in stream.explain()
    check(shared_path, stream, one_process(proto, x))


def test_each_rank_may_have_a_scratch_folder_of_its_own(shared_path, tmp_path, always_streams):
    stream = stream_of(shared_path, NORMALIZED_UNET, IMAGE[:, :, :24], scratch=tmp_path)
    check(shared_path, stream, one_process(NORMALIZED_UNET, IMAGE[:, :, :24]))


@pytest.mark.parametrize("fault", ["fills up", "is too small", "is absent"])
def test_a_scratch_disk_that_fails_keeps_the_old_output(
    world, shared_path, monkeypatch, always_streams, fault
):
    hp.save(shared_path / "out.h5", {"old": np.arange(3)})
    is_hit, scratch = world.rank == world.size - 1, shared_path
    if is_hit and fault == "fills up":
        monkeypatch.setattr(spills.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", 0))  # noqa: SIM115
    if is_hit and fault == "is too small":
        monkeypatch.setattr(spills.shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    if is_hit and fault == "is absent":
        scratch = shared_path / "absent"
    monkeypatch.setattr(bands, "_FIRST_BYTES", 1 << 20)
    cause = {"fills up": "No space left", "is too small": "100 B are free", "is absent": "No such file"}[
        fault
    ]
    with pytest.raises(hp.StorageError, match=f"(?s)scratch file in {shared_path}.*{cause}.*--scratch"):
        stream_of(shared_path, NORMALIZED_UNET, IMAGE, scratch=scratch).run()
    assert hp.load(shared_path / "out.h5", "old").gather().tolist() == [0, 1, 2]
    assert sorted(path.name for path in shared_path.iterdir()) == ["in.h5", "out.h5"]


def test_a_volume_whose_plane_exceeds_the_memory(world, shared_path, monkeypatch):
    monkeypatch.setattr(bands, "_FIRST_BYTES", 1 << 20)
    builder, x = Net(), noise(1, 1, 2 * world.size, 300, 300)
    features = builder.instance_norm(builder.conv(builder.input(x.shape), 1, 2, (3, 3, 3)), 2)
    net = builder.model(builder.conv(features, 2, 1, (1, 3, 3)))
    stream = stream_of(shared_path, net, x, memory=x[0, 0, 0].nbytes - 1)
    assert re.search(r"\n  2 +\d+ x \d+", stream.explain())
    check(
        shared_path, stream, one_process(net, x), tolerance=1e-4
    )  # its float32 sums of a million terms drift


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


@pytest.mark.mpi(min_size=2)
def test_a_band_that_is_too_large_names_the_operator_to_blame(shared_path, always_streams):
    net, x = Net(), noise(2, 2, 300, 100)
    proto = net.model(net.op("Softmax", net.op("Flatten", net.conv(net.input(x.shape), 2, 4))))
    with pytest.raises(MemoryError, match=r'too large: in it, Softmax "softmax2" .* \(1, 120000\)'):
        stream_of(shared_path, proto, x, mode="auto", memory=100_000).run()


def test_outputs_with_few_rows_or_columns_count_in_a_typical_band(shared_path, monkeypatch):
    """The middle band of a fine grid holds a part of neither."""
    net, x = Net(), noise(1, 2, 24, 24)
    y = net.conv(net.input(x.shape), 2, 2)
    row, column = (net.op("Slice", y, *(net.constant([n]) for n in (0, 1, axis))) for axis in (2, 3))
    monkeypatch.setattr(bands, "_sized", lambda *plan: bands._measured(*plan, [4, 1, 1, 1, 4]))
    stream = stream_of(shared_path, proto := net.model(row, column), x)
    assert all(len(each.tiling.middle) == 2 for each in stream._stream.passes)
    check(shared_path, stream, one_process(proto, x))
