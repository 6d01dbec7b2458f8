"""The simulations, run small, and resumed on another rank count."""

import h5py
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jobs import ROOT, python_on, succeeded
from matplotlib.image import imread


def run(example, ranks, folder, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    path = ROOT / "scripts" / "examples" / f"{example}.py"
    return succeeded(
        python_on(ranks, path, f"--out={folder}", *flags, env={"OMP_NUM_THREADS": 1}, timeout=120)
    )


def printed_error(job):
    return float(job.stdout.partition("error is ")[2].partition(". ")[0])


def heat_error(folder):
    with h5py.File(folder / "temperature.h5") as file:
        u, time = file["u"][...], file.attrs["time"]
    assert time == pytest.approx(5 / 8 / 9**2)
    x, y, z = np.pi * (np.indices(u.shape) + 0.5) / len(u)
    decay = np.exp(-(np.pi**2) * time)
    exact = decay * np.cos(x)
    exact += decay**6 * np.cos(x) * np.cos(2 * y) * np.cos(z)
    exact += decay**14 * np.cos(3 * x) * np.cos(y) * np.cos(2 * z)
    return abs(u - exact).max()


def test_heat_diffusion_converges_to_the_analytic_solution(tmp_path, exhaustive):
    coarse, fine = tmp_path / "coarse", tmp_path / "fine"
    run("heat_diffusion", 1, coarse, size=9, steps=5)
    run("heat_diffusion", 4 if exhaustive else 2, fine, size=27, steps=20, every=15)
    job = run("heat_diffusion", 3, fine, size=27, steps=45, every=15)
    assert "resuming" in job.stderr
    assert heat_error(fine) < 2e-3
    assert heat_error(coarse) / heat_error(fine) == pytest.approx(9, rel=0.2)  # second order
    assert printed_error(job) == pytest.approx(heat_error(fine), rel=0.01)
    assert imread(fine / "temperature.png").std() > 0
    with h5py.File(fine / "frames" / "series.h5") as frames, h5py.File(fine / "temperature.h5") as last:
        np.testing.assert_allclose(frames["#time"], np.array([0, 15, 30, 45]) / 8 / 27**2)
        np.testing.assert_array_equal(frames["u"][-1], last["u"])
        assert (np.diff(frames["u"][:, 0, 0, 0]) < 0).all()  # The hottest corner cools.


def test_conjugate_gradients_find_scipys_solution(tmp_path):
    job = run("poisson", 2, tmp_path, size=23)
    with h5py.File(tmp_path / "potential.h5") as file:
        u, charge = file["u"][...], file["charge"][1:-1, 1:-1]
    second = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (21, 21)) * 22**2
    solution = scipy.sparse.linalg.spsolve(scipy.sparse.kronsum(second, second, "csc"), charge.ravel())
    np.testing.assert_allclose(u, np.pad(solution.reshape(21, 21), 1), rtol=0, atol=1e-9)
    assert 1e-3 < printed_error(job) < 4e-3


def test_the_taylor_green_vortex_drifts_and_decays(tmp_path, exhaustive):
    options = {"size": 9, "dt": 0.02, "viscosity": 0.3, "every": 5}
    run("navier_stokes", 4 if exhaustive else 1, tmp_path, steps=6, **options)
    job = run("navier_stokes", 2, tmp_path, steps=15, **options)
    assert "resuming" in job.stderr
    with h5py.File(tmp_path / "velocity.h5") as file:
        u, energy = file["u"][...], file["energy"][...]
    time = 15 * 0.02
    x, y, _ = 2 * np.pi * np.indices((9, 9, 9)) / 9
    x, y, decay = x - time, y - 0.5 * time, np.exp(-2 * 0.3 * time)
    exact = [1 + decay * np.sin(x) * np.cos(y), 0.5 - decay * np.cos(x) * np.sin(y), np.full_like(x, 0.25)]
    np.testing.assert_allclose(u, exact, rtol=0, atol=1e-8)
    np.testing.assert_allclose(energy, np.exp(-4 * 0.3 * 0.02 * np.arange(16)) / 4, rtol=1e-7)
    assert printed_error(job) == pytest.approx(abs(u - exact).max(), rel=0.01)
    assert imread(tmp_path / "vortex.png").std() > 0
    with h5py.File(tmp_path / "frames" / "series.h5") as frames:
        np.testing.assert_allclose(frames["#time"], [0, 0.1, 0.2, 0.3])
        np.testing.assert_allclose(frames["velocity"][-1].T, exact, rtol=0, atol=1e-8)
        np.testing.assert_allclose(frames["velocity"][...].var((1, 2, 3)).sum(1) / 2, energy[::5])


def test_particles_fall_as_they_do_in_one_process(tmp_path, exhaustive):
    job = run("particle_mesh", 4 if exhaustive else 3, tmp_path, size=7, particles=500, steps=4)
    assert float(job.stdout.rpartition("error is ")[2].strip(".\n")) < 1e-12
    with h5py.File(tmp_path / "particles.h5") as file:
        start, velocities = file["start"][...], file["velocities"][...]
    assert abs(velocities.sum(0)).max() < 1e-10  # The method conserves momentum.
    assert ((3.5 - start) * velocities).sum(1).mean() > 0.1  # They fall towards the middle.
    with h5py.File(tmp_path / "frames" / "series.h5") as frames:
        np.testing.assert_allclose(frames["density"][...].mean((1, 2, 3)), [1] * 4)  # It conserves mass.
