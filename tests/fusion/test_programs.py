"""Random programs under `fuse`, against NumPy on one process."""

import numpy as np
import pytest
from fused_programs import RandomProgram, interpret_kernels
from random_tensors import assert_matches, quietly, random_values, sampled, spread

import hpcparallel as hp
from hpcparallel.fusion import storing, tiling

pytestmark = pytest.mark.mpi


def check_program(rng, world, statements):
    shape = rng.choice([(13,), (5, 7), (7, 4), (1, 6), (3, 5, 4)])
    arrays = [random_values(rng, shape, rng.choice(["f8", "f8", "i8", "f4"])) for _ in range(3)]
    is_contiguous, is_alike = rng.random() < 0.8, rng.random() < 0.6
    tensors = [spread(rng, each, world, is_contiguous) for each in arrays]
    if is_alike:
        tensors = [t.redistribute(tensors[0].layout.resolved()) for t in tensors]
    copies, program = [t.copy() for t in tensors], RandomProgram(rng.getrandbits(32), statements)
    with quietly():
        (values, totals), (expected, expected_totals) = hp.fuse(program)(*tensors), program(*arrays)
        usual, _ = program(*copies)
        for each in (*values, *usual):
            each.local  # noqa: B018 (this counts as reading what was written to a slice)
    for value, wanted, unfused in zip(values, expected, usual, strict=True):
        assert (type(value), value.layout) == (hp.ShardedTensor, unfused.layout)
        assert_matches(value, wanted)
    for total, wanted in zip(totals, expected_totals, strict=True):
        assert_matches(total, wanted, 1e-5 if wanted.dtype.kind == "f" else 0)


def test_random_programs_with_interpreted_kernels(world, monkeypatch, exhaustive):
    interpret_kernels(monkeypatch)
    for rng in sampled(100 if exhaustive else 40):
        monkeypatch.setattr(tiling, "_SLAB_BYTES", rng.choice([1, 64, 1 << 18]))
        monkeypatch.setattr(tiling, "_MOST_TILES", rng.choice([2, 8192, 8192, 8192]))
        monkeypatch.setattr(storing, "MOST_OPERATIONS", rng.choice([3, 160, 160]))
        monkeypatch.setattr(storing, "MOST_PENDING", rng.choice([1, 32]))
        monkeypatch.setattr(storing, "_WEIGHT_BETWEEN_VOTES", rng.choice([0, 8]))
        check_program(rng, world, 7)


def test_random_programs_with_compiled_kernels(world, pytestconfig):
    if world.size != 2 and not pytestconfig.getoption("slow"):
        pytest.skip("every rank compiles every kernel: run with --slow")
    for rng in sampled(8):
        check_program(rng, world, 4)


@pytest.mark.parametrize("axes", [("x",), ("x", "y"), (None, "y", "x")])
def test_the_usual_stencils_never_fall_back(world, axes, monkeypatch):
    def heat(a, b):
        inner = a[1:-1, 1:-1, 1:-1]
        around = a[2:, 1:-1, 1:-1] + a[:-2, 1:-1, 1:-1] + a[1:-1, 2:, 1:-1] + a[1:-1, :-2, 1:-1]
        b[1:-1, 1:-1, 1:-1] = inner + 0.1 * (around + a[1:-1, 1:-1, 2:] + a[1:-1, 1:-1, :-2] - 6 * inner)

    def box(a, b):
        ends = [slice(-2), slice(1, -1), slice(2, None)]
        b[1:-1, 1:-1, 1:-1] = sum(a[i, j, k] for i in ends for j in ends for k in ends) / 27

    def periodic(a, b):
        a += 0.1 * (sum(np.roll(a, by, axis) for by in (1, -1) for axis in range(3)) - 6 * a)

    def wave(a, b):
        b[2:-2] = 2 * a[2:-2] - b[2:-2] + (16 * (a[3:-1] + a[1:-3]) - a[4:] - a[:-4] - 30 * a[2:-2]) / 48

    def staggered(a, b):
        b[:, :-1] -= 0.5 * np.diff(a, axis=1)
        a[:, 1:] -= 0.5 * (b[:, 1:] - b[:, :-1])

    def upwind(a, b):
        flux = np.where(a[1:] + a[:-1] > 0, a[:-1], a[1:]) ** 2 / 2
        b[1:-1] = a[1:-1] - 0.1 * (flux[1:] - flux[:-1])
        b[0], b[-1] = b[-2], b[1]
        b[:, 0] = 0
        b[b < -1] = -1

    def reaction(a, b):
        b[1:-1] = a[1:-1] + 0.1 * (a[2:] + a[:-2] - a[1:-1] ** 3 + np.exp(-abs(a[1:-1])))
        return abs(b - a).max(), np.linalg.norm(b - a), np.vdot(a, b), (a * b).mean()

    interpret_kernels(monkeypatch)
    layout = hp.Layout(world.mesh("x", "y") if len(axes) > 1 else world.mesh("x"), *axes)
    for step in (heat, box, periodic, wave, staggered, upwind, reaction):
        arrays = list(np.random.default_rng(0).normal(size=(2, 8, 5, 4)))
        tensors = [hp.distribute(each, layout) for each in arrays]
        report = hp.fuse(step).explain(*tensors)
        assert {line.split()[1] for line in report.splitlines()} - {"moved"} == {"fused"}, report
        assert "stored" not in report
        np.testing.assert_allclose(hp.fuse(step)(*tensors) or (), step(*arrays) or ())
        for t, expected in zip(tensors, arrays, strict=True):
            assert_matches(t, expected, 1e-14)
