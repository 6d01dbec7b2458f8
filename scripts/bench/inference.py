"""Split inference against one ONNX Runtime process with a thread for each rank.

    python scripts/bench/inference.py [chain | resnet] [--ranks 2] [--size 2048]

The two take turns, in processes of their own, so that drift falls on both and each peak is its own.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import Targets, memory_mib, show_time

from hpcparallel.report import print_table

WARM_UPS, REPEATS = 2, 7


def image(size, rows=slice(None)):
    """Make rows of the input. Each has its own seed, so that a rank can make only its rows."""
    rows = range(size)[rows]
    block = np.empty((1, 3, len(rows), size), np.float32)
    for place, row in enumerate(rows):
        block[0, :, place] = np.random.default_rng(row).standard_normal((3, size), np.float32)
    return block


def one_process(path, size, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it idles during the other's turn
    session, x = onnxruntime.InferenceSession(path, options), image(size)
    for _ in sys.stdin:
        start = time.perf_counter()
        (y,) = session.run(None, {"x": x})
        print(time.perf_counter() - start, memory_mib("VmHWM"), np.abs(y).sum(dtype=float), flush=True)


def split(path, size):
    import hpcparallel as hp

    world, model, shape = hp.world(), hp.SplitModel(path), (1, 3, size, size)
    layout = model.input_layout(shape)
    x = hp.from_local(image(size, layout.index(shape, world.rank)[2]), layout, shape=shape)
    assert model.threads == 1, "start as many ranks as there are cores"
    while True:
        turn = world.comm.Ibcast(more := np.array(world.rank or len(sys.stdin.readline())))
        while not turn.Test():  # a rank that waited in MPI would spin during the other's turn
            time.sleep(0.02)
        if not more:
            return
        world.barrier()
        start = time.perf_counter()
        y = model(x)
        figures = world.comm.gather(
            (time.perf_counter() - start, memory_mib("VmHWM"), np.abs(y.local).sum(dtype=float))
        )
        if world.rank == 0:
            seconds, peaks, sums = zip(*figures, strict=True)
            print(max(seconds), max(peaks), sum(sums), flush=True)


def compare(work, ranks, size):
    import onnx

    from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment

    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    import networks

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/net.onnx"
        onnx.save(networks.chain([3, *[32] * 5, 3]) if work == "chain" else networks.resnet(), path)
        command = [sys.executable, __file__, "--model", path, f"--size={size}", f"--ranks={ranks}", "--side"]
        commands = [[*command, "one"], [find_mpiexec(), "-n", str(ranks), *command, "split"]]
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "env": launch_environment(),
        }
        with subprocess.Popen(commands[0], **pipes) as one, subprocess.Popen(commands[1], **pipes) as many:
            turns = [[take_turn(one), take_turn(many)] for _ in range(WARM_UPS + REPEATS)]
    (first_theirs, first_ours), (last_theirs, last_ours) = turns[0], turns[-1]
    assert np.isclose(last_ours[2], last_theirs[2], rtol=1e-4), "the results differ"
    theirs, ours = (statistics.median(turn[side][0] for turn in turns[WARM_UPS:]) for side in (0, 1))
    title = f"{work}, {size} x {size}, {ranks} ranks"
    rows = [
        ("one process", show_time(theirs), show_time(first_theirs[0]), f"{last_theirs[1]:.0f}"),
        ("split", show_time(ours), show_time(first_ours[0]), f"{last_ours[1]:.0f}"),
    ]
    print_table(("", "Median", "First call", "Peak MiB a process"), rows, title=title)
    if work == "chain":
        targets = Targets()
        targets.ratio("time", ours, theirs, 1.1)
        targets.at_most("peak memory of a rank", last_ours[1] / last_theirs[1], 0.25)
        print_table(("Work", "Figure", "Target", "", ""), targets.rows)


def take_turn(process):
    """Return the seconds of one run, the peak memory so far, and a sum of the result."""
    print("run", file=process.stdin, flush=True)
    return [float(figure) for figure in process.stdout.readline().split()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", nargs="?", default="chain", choices=["chain", "resnet"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side == "one":
        one_process(arguments.model, arguments.size, arguments.ranks)
    elif arguments.side == "split":
        split(arguments.model, arguments.size)
    else:
        compare(arguments.work, arguments.ranks, arguments.size)
