"""The climatology, beside the same sums in NumPy."""

import netCDF4
import numpy as np
from jobs import ROOT, python_on, succeeded


def test_the_results_are_numpys(tmp_path):
    succeeded(python_on(2, ROOT / "scripts/examples/climatology.py", "--size=21", f"--out={tmp_path}"))
    months = []
    for path in sorted(tmp_path.glob("sst_*.nc")):
        with netCDF4.Dataset(path) as file:
            months.append(file["sst"][:].filled(np.nan))
    means = np.array([np.nanmean(np.concatenate(months[at::12]), 0) for at in range(12)])
    anomaly = np.concatenate([values - means[at % 12] for at, values in enumerate(months)])
    with netCDF4.Dataset(tmp_path / "climatology.nc") as file:
        weights = np.cos(np.deg2rad(file["lat"][:].data))[:, None] * np.isfinite(anomaly)
        np.testing.assert_allclose(file["climatology"][:], means)
        np.testing.assert_allclose(file["variability"][:], np.nanstd(anomaly, 0))
        weighted = np.nansum(weights * anomaly, (1, 2)) / weights.sum((1, 2))
        np.testing.assert_allclose(file["global_anomaly"][:], weighted, atol=1e-12)
    assert (tmp_path / "climatology.png").stat().st_size
