"""Check and measure a real GPU: mpiexec -n 2 python scripts/bench/gpu.py [--mib 256]

Every result is first compared with NumPy's. Exits with 1 if a target is missed, and with 2 without a GPU.
"""

import argparse
import sys

import numpy as np
from timing import Targets, median_seconds, show_time

import hpcparallel as hp
from hpcparallel.device import blocks

COLUMNS = 8192


def finished(device, action):
    """Return a function that runs `action`, and waits for what it queued."""
    return lambda: (action(), blocks.synchronize(device))


def numbered(rows, columns):
    """Return part of a tensor in which each value names its own place."""
    return np.add.outer(np.asarray(rows, "u4") * np.uint32(COLUMNS), np.asarray(columns, "u4"))


def check(what, got, expected):
    if not np.array_equal(got, expected):
        raise AssertionError(f"{what} gave wrong values")


def copies(cupy, device, host):
    tensor, array = hp.DeviceTensor.from_host(host, device), cupy.asarray(host)
    check("from_host", cupy.asarray(tensor).get(), host)
    check("to_host", hp.DeviceTensor.from_dlpack(array).to_host(), host)
    ours = lambda: hp.DeviceTensor.from_host(host, device)  # noqa: E731
    yield "from_host, over cupy.asarray", ours, lambda: cupy.asarray(host), 1
    yield "to_host, over ndarray.get", tensor.to_host, array.get, 1


def moves(world, cupy, host):
    mesh = world.mesh("x")
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
    shape = (len(host) * world.size, COLUMNS)
    tensor = hp.from_local(cupy.asarray(host), rows, shape=shape)
    move = hp.Redistribution(tensor, columns)

    def staged():
        return tensor.redistribute(columns).local

    def by_hand():
        moved = hp.from_local(tensor.local.get(), rows, shape=shape).redistribute(columns).local
        result = cupy.empty(moved.shape, moved.dtype)
        result.set(moved)  # asarray would pin it
        return result

    expected = numbered(np.arange(shape[0]), np.array_split(np.arange(COLUMNS), world.size)[world.rank])
    check("redistribute", staged().get(), expected)
    check("the baseline", by_hand().get(), expected)
    check("Redistribution", move.run().local.get(), expected)
    yield "redistribute, over copying down, moving and copying up", staged, by_hand, 2
    yield "Redistribution.run, over redistribute", move.run, staged, 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="MiB a rank (default: 256)")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    world = hp.world()
    say = print if world.rank == 0 else lambda *_: None
    try:
        device = blocks.resolve("cuda")
    except hp.DeviceError as error:
        say(f"Nothing was measured. {error}")
        return 2
    cupy = blocks.namespace(device)
    model = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    say(f"{world.comm.allgather(device)}, {model}, {options.mib} MiB a rank. Figures are times as fast.")
    count = (options.mib << 20) // (4 * COLUMNS)
    host, targets = numbered(world.rank * count + np.arange(count), np.arange(COLUMNS)), Targets()
    for work, ours, theirs, target in [*copies(cupy, device, host), *moves(world, cupy, host)]:
        actions = {"ours": finished(device, ours), "theirs": finished(device, theirs)}
        our_time, their_time = median_seconds(world.comm, actions, options.repeats).values()
        detail = f"{show_time(our_time)} against {show_time(their_time)}"
        targets.at_least(work, their_time / our_time, target, detail)
    targets.show(world.comm)
    return int(any("MISSED" in row for row in targets.rows))


if __name__ == "__main__":
    sys.exit(main())
