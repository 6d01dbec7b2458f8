"""Functions under hp.fuse, beside one NumPy process, hand-written Numba loops and jax.jit.

    mpiexec -n 2 python scripts/bench/fusion.py [first] [small] [speed] [others] [memory]

The data is float64, cut by rows. The Numba loops run on each rank's shard, with its ghost cells already in
place. JAX is left out unless it is installed. It runs on one device, with its result donated, and may use all
cores.
"""

import importlib.util
import sys
import time
import tracemalloc

import numpy as np
from computing import on_first_rank, speed_up
from timing import MIB, Targets, extra_peak_mib, median_seconds

import hpcparallel as hp

INNER = slice(1, -1)


def jacobi_of(a):
    return 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])


def heat_of(a):
    return a[1:-1, 1:-1, 1:-1] + 0.1 * (
        a[2:, 1:-1, 1:-1]
        + a[:-2, 1:-1, 1:-1]
        + a[1:-1, 2:, 1:-1]
        + a[1:-1, :-2, 1:-1]
        + a[1:-1, 1:-1, 2:]
        + a[1:-1, 1:-1, :-2]
        - 6 * a[1:-1, 1:-1, 1:-1]
    )


def jacobi(a, b):
    b[1:-1, 1:-1] = jacobi_of(a)


def heat(a, b):
    b[1:-1, 1:-1, 1:-1] = heat_of(a)


def chain(a, b):
    b[...] = np.sqrt(a * a + 1) * 0.5 - abs(a - 0.25) / (a + 2) + 3 * a


def jacobi_loops(a, b):
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            b[i, j] = 0.25 * (a[i + 1, j] + a[i - 1, j] + a[i, j + 1] + a[i, j - 1])


def heat_loops(a, b):
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            for k in range(1, a.shape[2] - 1):
                around = a[i + 1, j, k] + a[i - 1, j, k] + a[i, j + 1, k] + a[i, j - 1, k]
                b[i, j, k] = a[i, j, k] + 0.1 * (around + a[i, j, k + 1] + a[i, j, k - 1] - 6 * a[i, j, k])


def chain_loops(a, b):
    for i in range(len(a)):
        b[i] = np.sqrt(a[i] * a[i] + 1) * 0.5 - abs(a[i] - 0.25) / (a[i] + 2) + 3 * a[i]


def box(a, b):
    ends = [slice(-2), INNER, slice(2, None)]
    b[1:-1, 1:-1, 1:-1] = sum(a[i, j, k] for i in ends for j in ends for k in ends) / 27


def wave(a, b):
    inner = (slice(4, -4),) * 3
    laplacian = -205 / 24 * a[inner]
    for dim in range(3):
        for by, weight in enumerate([8 / 5, -1 / 5, 8 / 315, -1 / 560], 1):
            ends = [(*inner[:dim], slice(4 + to, to - 4 or None), *inner[dim + 1 :]) for to in (by, -by)]
            laplacian += weight * (a[ends[0]] + a[ends[1]])
    b[inner] = 2 * a[inner] - b[inner] + 0.01 * laplacian


def periodic(a, b):
    b[...] = a + 0.1 * (sum(np.roll(a, by, dim) for by in (1, -1) for dim in range(3)) - 6 * a)


def in_place(a, b):
    a[1:-1, 1:-1] = jacobi_of(a)


def upwind(a, b):
    flux = np.where(a[1:] + a[:-1] > 1, a[:-1], a[1:]) ** 2 / 2
    b[1:-1] = a[1:-1] - 0.1 * (flux[1:] - flux[:-1])


def reaction(a, b):
    b[1:-1, 1:-1] = jacobi_of(a) + 0.1 * np.exp(-1 / (1 + a[1:-1, 1:-1]))


def residual(a, b):
    return ((jacobi_of(a) - b[1:-1, 1:-1]) ** 2).sum()


SQUARE, CUBE = (4096, 4096), (256, 256, 256)

# Each work has its shape, its target speed-up, its loops, and its expression for JAX.
WORKS = {
    "5-point Jacobi": (jacobi, SQUARE, 7, jacobi_loops, jacobi_of),
    "7-point heat": (heat, CUBE, 12, heat_loops, heat_of),
    "11 elementwise operations": (chain, (2**24,), 5, chain_loops, None),
}
OTHERS = {
    "27-point box": (box, CUBE),
    "25-point wave": (wave, CUBE),
    "7-point heat by roll": (periodic, CUBE),
    "Jacobi in place": (in_place, SQUARE),
    "Upwind fluxes": (upwind, SQUARE),
    "Jacobi with exp": (reaction, SQUARE),
    "Residual of Jacobi": (residual, SQUARE),
}


def operands(shape):
    rng = hp.random.default_rng(0)
    return rng.random(shape), rng.random(shape)


def ours_and_numpys(world, step, shape):
    """Return the two as actions, having checked that their results agree."""
    tensors, fused = operands(shape), hp.fuse(step)
    arrays = [t.gather(root=0) for t in tensors]
    found = [fused(*tensors) or 0, *(t.gather(root=0) for t in tensors)]
    if world.rank == 0:
        for ours, numpys in zip(found, [step(*arrays) or 0, *arrays], strict=True):
            np.testing.assert_allclose(ours, numpys, rtol=1e-12, atol=1e-12)
    return {"ours": lambda: fused(*tensors), "NumPy": on_first_rank(world, lambda: step(*arrays))}


def with_jax(world, expression, shape):
    import jax

    jax.config.update("jax_enable_x64", True)
    step = jax.jit(lambda a, b: b.at[(INNER,) * len(shape)].set(expression(a)), donate_argnums=1)
    state = [jax.numpy.array(each) for each in np.random.default_rng(0).random((2, *shape))]

    def run():
        state[1] = step(*state).block_until_ready()

    return on_first_rank(world, run)


def first(world, targets):
    tensors, start = operands((64, 64)), time.perf_counter()
    hp.fuse(jacobi)(*tensors)
    targets.at_most("A first call, s", max(world.comm.allgather(time.perf_counter() - start)), 3)


def small(world, targets):
    actions = ours_and_numpys(world, jacobi, (64, 64))
    whole = np.random.default_rng(0).random((2, 64, 64))
    actions["NumPy"] = lambda a=whole[0], b=whole[1]: jacobi(a, b)
    times = median_seconds(world.comm, actions, calls=500)
    targets.ratio("Jacobi on 64 x 64, over NumPy", times["ours"], times["NumPy"], 6)


def speed(world, targets):
    import numba

    for name, (step, shape, bound, loops, expression) in WORKS.items():
        actions, compiled = ours_and_numpys(world, step, shape), numba.njit(loops, error_model="numpy")
        rows = shape[0] // world.size + (len(shape) > 1)
        shards = [np.random.default_rng(seed).random((rows, *shape[1:])) for seed in range(2)]
        actions["Numba"] = lambda compiled=compiled, shards=shards: compiled(*shards)
        if expression and importlib.util.find_spec("jax"):
            actions["JAX"] = with_jax(world, expression, shape)
        times = median_seconds(world.comm, actions)
        speed_up(targets, f"{name}, speed-up over NumPy", times["ours"], times["NumPy"], bound)
        targets.ratio(f"{name}, over Numba loops", times["ours"], times["Numba"], 1.4)
        if "JAX" in times:
            targets.ratio(f"{name}, over jax.jit", times["ours"], times["JAX"], 1)


def others(world, targets):
    for name, (step, shape) in OTHERS.items():
        times = median_seconds(world.comm, ours_and_numpys(world, step, shape), repeats=7)
        speed_up(targets, f"{name}, speed-up over NumPy", times["ours"], times["NumPy"], 7)


def memory(world, targets):
    for name, (step, shape, *_) in (WORKS | OTHERS).items():
        tensors, fused = operands(shape), hp.fuse(step)
        fused(*operands(tuple(n // 8 for n in shape)))  # This compiles the kernel, but plans another pass.
        tracemalloc.start()
        resident = extra_peak_mib(world.comm, lambda fused=fused, tensors=tensors: fused(*tensors))
        traced = max(world.comm.allgather(tracemalloc.get_traced_memory()[1])) / MIB
        tracemalloc.stop()
        targets.at_most(f"{name}, MiB beside its tensors", max(resident, traced), 8)


def main():
    parts = {part.__name__: part for part in (first, small, speed, others, memory)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part {sorted(unknown)[0]!r}. Choose from {', '.join(parts)}.")
    world, targets = hp.world(), Targets()
    for part in sys.argv[1:] or parts:
        parts[part](world, targets)
    targets.show(world.comm)


if __name__ == "__main__":
    main()
