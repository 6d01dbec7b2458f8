"""SciPy, scikit-learn and xarray give on tensors what they give on arrays."""

import pytest
import scipy
from jobs import script_on, succeeded

# SciPy reads its switch on import, so this runs as a job of its own.
SCRIPT = """
    import sklearn, xarray
    from scipy import special, stats
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    sklearn.set_config(array_api_dispatch=True)

    def labelled(a):
        return xarray.DataArray(a, dims=("time", "place"), coords={"place": np.arange(5.0)})

    def results(a, b):
        y = b[:, 0] + a[:, 1]
        yield from stats.describe(a)[2:]
        for test in (stats.ttest_ind, stats.ttest_rel, stats.f_oneway, stats.kruskal, stats.bartlett):
            yield from test(a, b)
            yield from test(y, a[:, 0])
        yield from stats.pearsonr(y, a[:, 1])
        yield from stats.normaltest(a)
        yield from (f(a) for f in (stats.zscore, stats.gmean, stats.entropy, stats.rankdata, stats.iqr))
        yield from (special.logsumexp(a), special.logsumexp(a, axis=0, b=b), special.softmax(a, axis=0))
        yield StandardScaler().fit_transform(a)
        for solver in ("auto", "full", "covariance_eigh"):
            pca = PCA(3, svd_solver=solver)
            yield from (pca.fit_transform(a), pca.components_, pca.singular_values_, pca.transform(b))
        for ridge in (Ridge(), Ridge(0.3, solver="svd")):
            yield from (ridge.fit(a, y).coef_, ridge.predict(b), ridge.score(a, y))
        d = labelled(np.where(a < 0.2, np.nan, a))
        made = [d.mean("time"), d.median("time"), d.cumsum("time"), d.rolling(time=3).mean(), d * b, b * d]
        yield from (each.data for each in [*made, d.weighted(d.place + 1).mean("place"), d.sel(place=[3, 1])])

    wholes = np.random.default_rng(0).random((2, 61, 5)) + 0.1
    tensors = [hp.distribute(whole, hp.Layout(hp.world().mesh("x"), "x")) for whole in wholes]
    for number, (found, expected) in enumerate(zip(results(*tensors), results(*wholes), strict=True)):
        assert isinstance(found, hp.ShardedTensor) or not np.ndim(expected), number
        found = found.gather() if isinstance(found, hp.ShardedTensor) else found
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12, err_msg=f"result {number}")
"""


@pytest.mark.skipif(
    scipy.__version__ < "1.17", reason="Older versions of SciPy take only NumPy's arrays here."
)
def test_other_libraries_accept_tensors():
    succeeded(script_on(3, SCRIPT, env={"SCIPY_ARRAY_API": 1, "OMP_NUM_THREADS": 1}, timeout=170))
