"""The programs that are timed beside other libraries are right, and their check can fail."""

import importlib

import numpy as np
import pytest
from jobs import ROOT
from sklearn.decomposition import PCA


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    importlib.import_module("programs.trial")
    return importlib.import_module("programs")


def test_the_spectral_solver_follows_a_drifting_vortex(programs, tmp_path):
    spectral, drift = programs.spectral, np.array([1.0, 0.5, 0.25])[:, None, None, None]

    def exact(time):
        x, y, z = 2 * np.pi * np.indices((12, 12, 12)) / 12 - drift * time
        vortex = np.stack([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y), 0 * z])
        return drift + np.exp(-2 * spectral.VISCOSITY * time) * vortex

    np.save(tmp_path / "u.npy", exact(0))
    found = list(spectral.with_numpy(tmp_path, "SciPy")().values())
    np.testing.assert_allclose(found, exact(spectral.STEPS * spectral.DT), atol=1e-11)


def test_the_quantiles_and_components_are_the_usual_ones(programs, tmp_path):
    programs.sort.write_inputs(tmp_path, is_small=True)
    expected = np.percentile(np.load(tmp_path / "x.npy"), range(1, 100))
    np.testing.assert_allclose(programs.sort.with_numpy(tmp_path)()["quantiles"], expected)

    programs.pca.write_inputs(tmp_path, is_small=True)
    found, reference = programs.pca.with_numpy(tmp_path, "qr")(), PCA(svd_solver="full")
    scores = reference.fit_transform(np.load(tmp_path / "x.npy"))[:, : programs.pca.KEPT]
    np.testing.assert_allclose(found["variances"], reference.explained_variance_)
    np.testing.assert_allclose(abs(found["scores"]), abs(scores), atol=1e-10)


def test_the_check_sees_a_wrong_value_gap_shape_or_dtype(programs):
    expected, error_of = np.array([1, 4, np.nan]), programs.trial.error_of
    assert error_of(expected.copy(), expected) == 0
    assert error_of(np.array([2, 4, np.nan]), expected) == 0.25
    for wrong in ([1.0, 4, 0], [np.nan, 4, np.nan], [1, np.inf, np.nan], [expected], expected.astype("f4")):
        assert error_of(np.array(wrong), expected) == np.inf
