"""Computing on sharded tensors, beside NumPy, SciPy, mpi4py-fft and hand-written MPI.

    mpiexec -n 2 python scripts/bench/computing.py [fft] [halo] [elementwise] [matmul] [leak]

Every rank uses one thread. mpi4py-fft is measured if it is installed.
"""

import importlib.util
import sys
import tracemalloc

import numpy as np
import scipy.fft
import scipy.linalg  # its BLAS must be loaded before the threads are limited
from threadpoolctl import threadpool_limits
from timing import MIB, Targets, median_seconds, memory_mib, show_time, without_recycling

import hpcparallel as hp

CUBE = (256, 256, 256)


def random_tensor(shape, layout):
    rank = hp.world().rank
    block = np.random.default_rng(rank).random(layout.local_shape(shape, rank), np.float32)
    return hp.from_local(block, layout, shape=shape)


def on_first_rank(world, action):
    """Run the work in one process, while the other ranks sleep."""

    def run():
        if world.rank == 0:
            action()
        world.barrier()

    return run


def speed_up(targets, work, ours, theirs, bound):
    targets.at_least(work, theirs / ours, bound, f"{show_time(ours)} against {show_time(theirs)}")


def note(targets, work, numerator, denominator):
    """Report a ratio of times that has no target."""
    detail = f"{show_time(numerator)} against {show_time(denominator)}"
    targets.rows.append((work, f"{numerator / denominator:.2f}", "", "", detail))


def fft(world, slabs, targets):
    t = random_tensor(CUBE, slabs)
    whole = t.gather(root=0)
    actions = {
        "ours": lambda: hp.fft.irfftn(hp.fft.rfftn(t)),
        "scipy.fft": on_first_rank(world, lambda: scipy.fft.irfftn(scipy.fft.rfftn(whole))),
        "shares": lambda: scipy.fft.irfftn(scipy.fft.rfftn(t.local)),
    }
    assert np.allclose(actions["ours"](), t, atol=1e-5)
    if importlib.util.find_spec("mpi4py_fft"):
        from mpi4py_fft import PFFT

        # mpi4py-fft is fastest with measured plans, the axes of a slab joined, and its own buffers.
        peer = PFFT(world.comm, CUBE, dtype="f4", grid=(-1,), collapse=True, planner_effort="FFTW_MEASURE")
        peer.forward.input_array[...] = t.local
        actions["mpi4py-fft"] = lambda: (peer.forward(), peer.backward())
    times = median_seconds(world.comm, actions)
    for name, bound in (("scipy.fft", 1.4), ("mpi4py-fft", 1)):
        if name in times:
            speed_up(targets, f"rfftn and irfftn, speed-up over {name}", times["ours"], times[name], bound)
    note(targets, "  scipy.fft on the shards, with no data to move", times["scipy.fft"], times["shares"])


def halo(world, slabs, targets):
    comm = world.comm
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size

    def exchange_planes(padded):
        comm.Sendrecv(padded[1], before, recvbuf=padded[-1], source=after)
        comm.Sendrecv(padded[-2], after, recvbuf=padded[0], source=before)

    def wrap_all_dimensions(padded):
        inner = padded[1:-1]
        inner[:, 1:-1, 0], inner[:, 1:-1, -1] = inner[:, 1:-1, -2], inner[:, 1:-1, 1]
        inner[:, 0], inner[:, -1] = inner[:, -2], inner[:, 1]
        exchange_planes(padded)

    def measure(width, by_hand):
        h = random_tensor(CUBE, slabs).with_halo(width, boundary="wrap")
        h += 1
        expected = h.padded.copy()
        by_hand(expected)
        h.update_halo()
        assert np.array_equal(h.padded, expected)
        actions = {"ours": h.update_halo, "by hand": lambda: by_hand(h.padded)}
        return median_seconds(comm, actions, repeats=31, calls=50).values()

    targets.ratio("update_halo, over Sendrecv", *measure(1, wrap_all_dimensions), 1.2)
    note(targets, "  with ghost cells in the cut dimension only", *measure((1, 0, 0), exchange_planes))


def elementwise(world, slabs, targets):
    t, u = (random_tensor((64, 64), slabs) for _ in range(2))
    own, total = np.empty((), np.float32), np.empty((), np.float32)

    def sum_by_hand():
        own[()] = a.sum()
        world.comm.Allreduce(own, total)
        return total

    a, b = t.local, u.local
    assert np.isclose(t.sum(), sum_by_hand())
    for work, ours, by_hand, bound in (
        ("t + u on 64 x 64, over NumPy on the shard", lambda: t + u, lambda: a + b, 4),
        ("t.sum() on 64 x 64, over NumPy and an Allreduce", t.sum, sum_by_hand, 3),
    ):
        times = median_seconds(world.comm, {"ours": ours, "by hand": by_hand}, repeats=31, calls=200)
        targets.ratio(work, *times.values(), bound)
    t, u = (random_tensor((world.size * 4096, 4096), slabs) for _ in range(2))
    for work, ours, numpys in (
        ("t + u", lambda: t + u, lambda: t.local + u.local),
        ("t.sum()", t.sum, t.local.sum),
    ):
        times = median_seconds(world.comm, {"ours": ours, "NumPy": numpys}, repeats=61)
        targets.ratio(f"{work}, over NumPy on the shard", *times.values(), 1.1)


def matmul(world, slabs, targets):
    a, b = (random_tensor((4096, 4096), slabs) for _ in range(2))
    left, right = a.gather(root=0), b.gather()
    assert np.allclose((a @ b).local, a.local @ right, rtol=1e-4)
    actions = {
        "ours": lambda: a @ b,
        "NumPy": on_first_rank(world, lambda: left @ right),
        "shares": lambda: a.local @ right,
    }
    times = median_seconds(world.comm, actions, repeats=7)
    speed_up(targets, "@, speed-up over NumPy", times["ours"], times["NumPy"], 1.6)
    # This is the limit for `@`. It is below the rank count if the cores share a cache or a clock.
    note(targets, "  its limit, with no data to move", times["NumPy"], times["shares"])
    tracemalloc.start()
    with without_recycling():
        extra = -(a @ b).local.nbytes + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    lacking = (b.nbytes - b.local.nbytes) / MIB
    targets.at_most("@, MiB beside the result", extra / MIB, lacking, "the rest of an operand")


def leak(world, slabs, targets):
    h = random_tensor((32, 32, 32), slabs).with_halo(1, boundary="wrap")

    def steps(count):
        for step in range(count):
            h.update_halo(wait=step % 2).wait()
        return memory_mib()

    start = steps(1000)
    growth = max(world.comm.allgather(steps(100_000) - start))
    targets.at_most("100,000 steps of update_halo, MiB of growth", growth, 1)


def main():
    parts = {part.__name__: part for part in (fft, halo, elementwise, matmul, leak)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part {sorted(unknown)[0]!r}. Choose from {', '.join(parts)}.")
    world, targets = hp.world(), Targets()
    with threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            parts[name](world, hp.Layout(world.mesh("x"), "x"), targets)
    targets.show(world.comm)


if __name__ == "__main__":
    main()
