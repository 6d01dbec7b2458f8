"""Split inference against one ONNX Runtime process with a thread for each rank.

    python scripts/bench/inference.py [chain | resnet | instancenorm] [--ranks 2] [--size 2048]

The two take turns, in processes of their own, so that drift falls on both and each peak is its own.
`instancenorm` reads its model from HPCPARALLEL_TEST_DATA. It also times the command `infer` on files, from
launch to exit.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
from timing import Targets, memory_mib, show_time

from hpcparallel.report import print_table

WARM_UPS, REPEATS = 2, 7
STREAM_MEMORY = "150MiB"

Turn = namedtuple("Turn", "seconds peak received checksum")


def image(channels, size, rows=slice(None)):
    """Make rows of the input. Each has its own seed, so that a rank can make only its rows."""
    rows = range(size)[rows]
    block = np.empty((1, channels, len(rows), size), np.float32)
    for place, row in enumerate(rows):
        block[0, :, place] = np.random.default_rng(row).standard_normal((channels, size), np.float32)
    return block


def checksum(y):
    """Return a sum of squares. A plain sum would be the same for every result of a softmax."""
    return sum(np.square(plane).sum(dtype=float) for plane in y[0])


def one_process(path, channels, size, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it idles during the other's turn
    session, x = onnxruntime.InferenceSession(path, options), image(channels, size)
    for _ in sys.stdin:
        start = time.perf_counter()
        (y,) = session.run(None, {"x": x})
        print(time.perf_counter() - start, memory_mib("VmHWM"), 0, checksum(y), flush=True)


def split(path, channels, size):
    import hpcparallel as hp

    world, model, shape = hp.world(), hp.SplitModel(path), (1, channels, size, size)
    layout = model.input_layout(shape)
    x = hp.from_local(image(channels, size, layout.index(shape, world.rank)[2]), layout, shape=shape)
    assert model.threads == 1, "start as many ranks as there are cores"
    while True:
        turn = world.comm.Ibcast(more := np.array(world.rank or len(sys.stdin.readline())))
        while not turn.Test():  # a rank that waited in MPI would spin during the other's turn
            time.sleep(0.02)
        if not more:
            return
        world.barrier()
        start, before = time.perf_counter(), world.bytes_received
        y = model(x)
        own = time.perf_counter() - start, memory_mib("VmHWM"), world.bytes_received - before
        copies = world.size if y.local.shape == y.shape else 1
        figures = world.comm.gather((*own, checksum(y.local) / copies))
        if world.rank == 0:
            *largest, sums = zip(*figures, strict=True)
            print(*map(max, largest), sum(sums), flush=True)


def stream(path):
    """Run `infer`, and print the largest peak of a rank."""
    import hpcparallel as hp
    from hpcparallel.cli import main

    folder = Path(path).parent
    assert not main(["infer", f"--memory={STREAM_MEMORY}", path, f"{folder}/in.h5:x", f"{folder}/out.h5:y"])
    peaks = hp.world().comm.gather(memory_mib("VmHWM"))
    if hp.world().rank == 0:
        print(max(peaks))


def network(work):
    """Return a model, and the channels of its input."""
    import onnx

    if work == "instancenorm":
        return onnx.load(Path(os.environ["HPCPARALLEL_TEST_DATA"], "onnx/unet_instancenorm.onnx")), 1
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    import networks

    return networks.chain([3, *[32] * 5, 3]) if work == "chain" else networks.resnet(), 3


def compare(work, ranks, size):
    import h5py
    import onnx

    from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment

    (model, channels), names = network(work), ["one process", "split"]
    options = {"stdout": subprocess.PIPE, "text": True, "env": launch_environment()}

    def stream_turn():
        start = time.perf_counter()
        peak = subprocess.run(
            [*launcher, *command, "stream"], check=True, timeout=600, **options
        ).stdout.split()[-1]
        seconds = time.perf_counter() - start
        with h5py.File(f"{folder}/out.h5") as file:
            return Turn(seconds, float(peak), 0, checksum(file["y"][()]))

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := f"{folder}/net.onnx")
        launcher = [find_mpiexec(), "-n", str(ranks)]
        sizes = f"--channels={channels}", f"--size={size}", f"--ranks={ranks}"
        command = [sys.executable, __file__, "--model", path, *sizes, "--side"]
        with (
            subprocess.Popen([*command, "one"], stdin=subprocess.PIPE, **options) as one,
            subprocess.Popen([*launcher, *command, "split"], stdin=subprocess.PIPE, **options) as many,
        ):
            sides = [lambda: take_turn(one), lambda: take_turn(many)]
            if work == "instancenorm":
                with h5py.File(f"{folder}/in.h5", "w") as file:
                    file["x"] = image(channels, size)
                sides.append(stream_turn)
                names.append(f"infer --memory {STREAM_MEMORY}")
            turns = [[side() for side in sides] for _ in range(WARM_UPS + REPEATS)]
    first, last = turns[0], turns[-1]
    assert np.allclose([turn.checksum for turn in last], last[0].checksum, rtol=1e-5), "the results differ"
    medians = [
        statistics.median(turn[side].seconds for turn in turns[WARM_UPS:]) for side in range(len(sides))
    ]
    peaks = [max(turn[side].peak for turn in turns) for side in range(len(sides))]
    rows = [
        (name, show_time(median), show_time(turn.seconds), f"{turn.peak:.0f}", f"{peak:.0f}")
        for name, median, turn, peak in zip(names, medians, first, peaks, strict=True)
    ]
    columns = "", "Median", "First call", "Peak MiB a process, after one call", "after all"
    print_table(columns, rows, title=f"{work}, {size} x {size}, {ranks} ranks")
    targets = Targets()
    if work == "chain":
        targets.ratio("time", medians[1], medians[0], 1.1)
        targets.at_most("peak memory of a rank", peaks[1] / peaks[0], 0.25)
    if work == "instancenorm":
        targets.ratio("time in memory", medians[1], medians[0], 1.2)
        targets.at_most("peak memory of a rank, over that of one call", peaks[1] / first[0].peak, 0.4)
        targets.at_most("MiB that a rank receives", last[1].received / 2**20, 1)
        targets.ratio("time of infer", medians[2], medians[0], 4)
        targets.at_most("peak MiB of a rank in infer", peaks[2], 400)
    if targets.rows:
        print_table(("Work", "Figure", "Target", "", ""), targets.rows)


def take_turn(process):
    print("run", file=process.stdin, flush=True)
    return Turn(*map(float, process.stdout.readline().split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", nargs="?", default="chain", choices=["chain", "resnet", "instancenorm"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument("--channels", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side == "one":
        one_process(arguments.model, arguments.channels, arguments.size, arguments.ranks)
    elif arguments.side == "split":
        split(arguments.model, arguments.channels, arguments.size)
    elif arguments.side == "stream":
        stream(arguments.model)
    else:
        compare(arguments.work, arguments.ranks, arguments.size)
