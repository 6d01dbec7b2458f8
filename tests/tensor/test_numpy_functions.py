"""NumPy's functions and methods give NumPy's values, shapes and dtypes on any layout."""

import pytest
from differential import assert_like_numpy, lines

pytestmark = pytest.mark.mpi

REAL = ("u1", "i2", "i8", "f4", "f8")


@lines("""
    np.cumsum(a, pick(None, axis, axis)), n.cumsum(axis), a.real.cumsum(axis, "f8")
    np.cumprod(np.sign(n), pick(None, axis)), k.cumprod(axis)
    np.nancumsum(n, pick(None, axis)), np.nancumprod(np.sign(n), axis)
    np.cumulative_sum(a, axis=axis, include_initial=pick(True, False)), \
        np.cumulative_prod(v > 0, include_initial=True)
    pick(np.maximum, np.fmin, np.logical_xor, np.logaddexp).accumulate(n, axis)
    np.subtract.accumulate(a, axis), np.subtract.accumulate(v)
    np.cumsum(a.real.astype("m8[s]"), axis), np.maximum.accumulate(v.real.astype("M8[D]"))
    u = np.zeros_like(n); np.cumsum(N, axis, out=u); u
    u = np.zeros_like(v, float); np.cumsum(np.full_like(v, 2**62, int), 0, None, u); u, \
        np.std(n, 0, None, None, 1)
    np.diff(a, pick(0, 1, 2), axis), np.diff(a, axis=axis, prepend=0, append=B), np.ediff1d(a, a[:1])
    np.trapezoid(n, axis=axis, dx=0.5), np.trapezoid(n, N, axis=axis), np.trapezoid(v * 1, s)
    np.gradient(n, axis=axes, edge_order=pick(1, 2)), np.gradient(v + 0, 0.5)
    np.gradient(v + 0, s + np.arange(len(s)), edge_order=pick(1, 2)), \
        np.gradient(n, np.arange(n.shape[0]), axis=0)
    np.unwrap(np.nan_to_num(n), axis=axis), np.unwrap(v.real.astype(int), period=pick(4, 5))
""")
def test_running_totals_and_differences(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch)


@lines("""
    pick(np.nansum, np.nanmean)(pick(n, n, a), axes, keepdims=pick(True, False)), np.nanprod(np.sign(n), axes)
    np.nanmin(pick(n, n, a), axes), np.nanmax(n, axes, keepdims=True)
    d = n.astype("m8[s]"); np.nanmin(d, axes), np.nanmax(d, axes)
    np.nanvar(pick(n, n, a), axes, ddof=pick(0, 1)), np.nanstd(n, axes, correction=1, keepdims=True)
    np.nanargmin(n, pick(None, axis)), np.nanargmax(n, axis, keepdims=True)
    np.ptp(n, axes), np.var(n, axes, correction=1)
    np.average(a, axes, returned=True), np.average(a, axes, abs(B) + 1, True)
    np.average(a, axis, np.arange(a.shape[axis]) + 1, keepdims=True)
    m.size and np.cov(m, pick(None, M), pick(True, False), pick(True, False)), np.cov(v, W, ddof=0)
    np.cov(v, w, fweights=abs(s * 2) + 1, aweights=pick(None, abs(s) + 1))
    m.size and np.corrcoef(m, rowvar=pick(True, False)), np.corrcoef(v, W)
    np.histogram(v.real * 1, np.unique(s)), np.histogram_bin_edges(s)
    np.histogram2d(v.real * 1, s, \
        pick(3, (2, 4), [-9, 0, 1, 9]), weights=pick(None, s), density=pick(True, False))
    np.histogramdd(np.stack([s, v.real, w.real], 1), 2, pick(None, [(-3, 3), None, (0, 9)]))
""")
def test_statistics(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch)


# Without values, NumPy's nanquantile drops the dimensions of q, and ours keeps them. So q is then a scalar.
@lines("""
    np.median(pick(a, n), axes, keepdims=pick(True, False)), np.median(v)
    np.nanmedian(n, axes, keepdims=pick(True, False))
    np.quantile(pick(a, n), pick(0.3, [0, 0.5, 1], [[0.1], [0.99]]), axes, keepdims=pick(True, False))
    n[(0,) * (axis % n.ndim)] = np.nan; \
        np.nanquantile(n, np.array([0.2, 1]) if n.size else 1, axis, method=pick("linear", "lower"))
    np.nanquantile(n, pick(0.3, [0.25, 0.5] if n.size else 1), axes), np.nanpercentile(n, 90, axes)
    np.percentile(v, [0, 10, 25, 50, 75, 100], method=pick("lower", "higher", "nearest", "midpoint"))
    np.quantile(v, [0, 0.1, 0.25, 0.5, 1], \
        method=pick("inverted_cdf", "averaged_inverted_cdf", "closest_observation"))
    np.quantile(v, np.linspace(0, 1, 101)), tuple(np.percentile(s, [5, 95])), 1 in v
    np.quantile(v, [0, 0.3, 0.5, 1], \
        method=pick("interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased"))
    x = np.union1d(s, [0, 1]); np.interp(n, x, x**2, pick(None, -1), pick(None, 7)), \
        np.interp(0.3, s, np.cos(s))
    np.interp(n, np.unique(s % 7), np.unique(s % 7) * 1j, period=7)
    np.digitize(n, np.unique(s), pick(True, False))
""")
def test_quantiles_and_interpolation(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch, REAL)


@lines("""
    np.sort(pick(a, n), pick(axis, axis, None)), np.sort(v, stable=True), np.sort_complex(v)
    np.argsort(pick(a, n), pick(axis, axis, None), stable=True), v.argsort(kind="stable")
    np.sort(v.astype("U3")), np.sort(v.real.astype("M8[s]")), np.sort(v.astype(">c8"))
    a.sort(axis); a
    np.partition(v, 1)[1], v[np.argpartition(v, -1)[-1]]
    np.lexsort((a, B), axis), np.lexsort(np.stack([v, w, v > 0]))
    np.searchsorted(s, pick(n, 0.5, [1, 2]), \
        pick("left", "right")), v.searchsorted(W, sorter=v.argsort(stable=True))
    np.unique(pick(a, n), pick(True, False), pick(True, False), pick(True, False))
    np.unique(a.real > 0, True, True, True, axis), np.unique(m, axis=pick(0, 1))
    np.unique_all(n), np.unique_counts(a), np.sort(np.unique_values(n)), np.unique_inverse(v)
    np.isin(a, W, invert=pick(True, False)), np.isin(N, n), np.isin(a, [1, 2])
    np.union1d(a, W), np.intersect1d(v, B), np.setdiff1d(v, B), np.setxor1d(a, W)
    np.nonzero(a), np.flatnonzero(n), np.argwhere(k), np.where(k), a.nonzero()
    np.unravel_index(np.flatnonzero(k), k.shape, pick("C", "F"))
    np.ravel_multi_index((i, I), (4, 9), pick("wrap", "clip", "raise"))
    np.trim_zeros(v * (abs(s) < 6), pick("fb", "f", "b"))
""")
def test_sorting_and_searching(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch)


@lines("""
    a[K], a[k], v[v.real > 0], a[k.any(-1)], a[k.any(-1), :], a[..., K.any(0)]
    a[(slice(None),) * (axis % a.ndim) + (pick(i, I, I.tolist()),)], np.take(a, I, axis)
    a[np.nonzero(K)], m[np.ix_(m.any(1), [0, 0])], v[v.argsort(stable=True)[:, None] * [1, 0]]
    np.moveaxis(a, axis, 0)[pick((I, None), (None, i, ...), (i, ..., None), (I, True), (True, i))]
    u = np.stack([m, M, m]); \
        u[pick((1, ..., [0, -1]), ([0, 2], slice(1, None), [0]), ([[0], [1]], ..., 0, [0, 0]))]
    u = np.stack([m, M, m], 1); u[pick((slice(None, None, -2), [0, 2], -1), (0, None, [True, False, True]))]
    a[pick(True, False, np.True_, (..., False))], a[[]], a[np.array(0)]
    v[pick(i, I)]
    a[K] = pick(b[K], np.arange(K.sum()), b[K][:1], 1); a
    a[k.any(-1)] = pick(1, np.arange(a.shape[-1]) if a.ndim > 1 else 0, b[k.any(-1)]); a
    n[k] += 1; n[~np.isnan(n)] *= n[~np.isnan(n)]; n
    key = (slice(None),) * (axis % a.ndim) + (I,); \
        a[key] = pick(b[key] + b[key][::-1], np.arange(b[key].shape[-1]), 1); a
    a[np.nonzero(k)] = b[k][::-1]; a
    m[1:, [0, -1, 0]] = pick(M[1:, [0, 0, -1]], [1, 0, 1]); m[[0], ::2] = M[-1, ::2]; m
    u = np.stack([m, M, m], 1); \
        u[pick(([0], slice(None), [-1]), (..., [0, 0]), (None, 0, [1, 2]))] = [0, 1, 1][0]; u
    key = (slice(None),) * (axis % a.ndim) + (pick(i, I),); \
        pick(np.add, np.maximum).at(a, key, pick(True, b[key])); a
    np.negative.at(s, abs(i) // 3); np.add.at(s, slice(1, None), 2); s
    np.take(a, I * 3, pick(None, axis), mode=pick("wrap", "clip")), a.take(0, axis), v.take([[0], [0]])
    np.take_along_axis(a, np.argsort(B, axis, stable=True), axis), np.take_along_axis(a, i * 0, None)
    np.put_along_axis(a, b.argmax(axis, keepdims=True), 1, axis); a
    a.put(I, W, pick("raise", "wrap", "clip")); a
    np.place(a, K, np.append(W, v.dtype.type(1))); np.putmask(b, K, W); np.copyto(n, N, where=K); a, b, n
    np.compress(np.arange(a.shape[axis] - pick(0, 1)) % 2, a, axis), np.extract(K, a), v.compress(W.real > 0)
    np.choose(k * 2, [a, B, 1]), np.choose(k * 3, [a, b], mode=pick("wrap", "clip"))
    np.where(K, a, pick(B, n, 1, 0.5)), np.where(k.any(0), pick(np.float32(2), 2), N)
    np.select([k, K], [a, N], -1), np.piecewise(n, [n < 0, n > 2], [lambda x: x - x.max(), 7, np.sqrt])
    a.fill(1); np.fill_diagonal(m, pick(1, [1, 0])); a, m
""")
def test_indexing_and_selecting(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch)


@lines("""
    np.ravel(a), a.flatten("F"), a.reshape(a.shape[::-1], order="F"), np.reshape(a, (1, -1), order="C")
    np.squeeze(a), np.expand_dims(a, pick(0, -1, (0, 2))), a[:1].squeeze(0), np.atleast_2d(a, v, 1), \
        np.atleast_3d(a)
    np.broadcast_to(a, (2, *a.shape)), np.broadcast_to(m[:1], (9, m.shape[1])), \
        np.broadcast_arrays(v[:, None], W, 1)
    np.meshgrid(i, I, s[:3], indexing=pick("xy", "ij"), sparse=pick(True, False))
    np.flip(a, axes), np.fliplr(m), np.flipud(a), np.rot90(m, pick(0, 1, 2, -1)), np.rollaxis(a, axis), m.mT
    np.vstack([a, B]), np.hstack([a, B]), np.dstack([a, B]), np.column_stack([v, W]), \
        np.append(a, B, pick(None, axis))
    np.block([[m, M], [M, m]]), np.block([v, 1, W])
    np.insert(a, pick(0, -1, [0], [1, 0, 1], slice(0, 3)), 1, pick(None, axis)), np.insert(v, [0], W)
    np.insert(m, 1, M[:, 0], 1), np.insert(v, np.arange(len(v)), W)
    np.delete(a, pick(0, slice(1, None, 2), i, I), axis), np.delete(v, W.real > 0)
    np.array_split(a, pick(1, 3, [1, 4]), axis), np.split(a, pick(1, [2]), axis), np.unstack(a[:3])
    np.vsplit(m, [1]), np.hsplit(a, [1]), np.dsplit(m[..., None], 1)
    np.repeat(a, pick(0, 2), pick(None, axis)), a.repeat(np.arange(a.shape[axis]) % 3, axis), \
        np.repeat(v, s > 0)
    np.tile(a, pick(1, 2, (2, 1), (2, 0, 1, 3))), np.resize(a, pick(3, (4, 9)))
    np.pad(a, pick(1, (0, 2), (9, 30)), pick("edge", "wrap", "reflect", "symmetric"))
    np.pad(a, pick(0, (2, 1)), constant_values=pick(1, (0, 1))), np.pad(m, ((1, 0), (2, 3)))
    np.pad(n, (2, 1), pick("maximum", "minimum", "mean", "median"), stat_length=pick(None, 2, (1, 3)))
    np.pad(v * 1, pick(1, (9, 30)), pick("reflect", "symmetric"), reflect_type="odd"), np.pad(i, 2, "mean")
    np.pad(n, (2, 3), "linear_ramp", end_values=(5, -1))
    np.lib.stride_tricks.sliding_window_view(a, pick(1, 3), axis), \
        np.lib.stride_tricks.sliding_window_view(m, (2, 3))
    pick(np.convolve, np.correlate)(*pick((v, W[:4]), (W[:3], v), (i[:2], v)), pick("full", "same", "valid"))
    np.diagonal(np.stack([m, M]), pick(0, 1, -2), *pick((0, 1), (2, 1))), np.trace(m, pick(0, 1)), \
        np.linalg.trace(m)
    np.diag(m, pick(0, -1)), np.diag(i, pick(0, 2, -1)), np.diagflat(m[:2, :2]), np.vander(i, pick(None, 3))
    np.tril(a, pick(0, 1, -2)), np.triu(m, pick(0, 1, -2)), np.tril_indices_from(m, 1), \
        np.triu_indices_from(m)
    np.add.outer(m, I), np.multiply.outer(W, i), np.linspace(n, N, 4, pick(True, False), axis=axis)
    np.fix(n), np.i0(n), np.sinc(n), np.isposinf(1 / n), np.isneginf(-1 / n), np.isreal(a), np.iscomplex(a)
    np.real_if_close(a * 0j), np.polyval(i[:4], n), np.array_equiv(a, a[None]), n.view(f"i{n.itemsize}")
    np.apply_along_axis(pick(np.sum, np.sort, lambda x: np.outer(x[:2], x)), axis, a), \
        np.apply_over_axes(np.sum, a, [0, -1])
    a.tolist(), a.item(-1), float(n.ravel()[:1].reshape(())), np.zeros_like(a, shape=(2, 3))
""")
def test_arranging(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch)
