"""Every operation of the registry runs on a GPU and leaves its data there, or refuses by name.

a, b   matrices with ties        n      one with NaN         k   a mask of that shape     c   a complex one
v, w   long vectors              s      a sorted one         i   indices into them        x   a stack
h      a positive matrix         r      a tall one           A, V, H   host arrays of a, v and h
"""

import contextlib
import copy
import operator
import sys

import numpy as np
import pytest
import scipy.fft
from differential import compare, run_line

import hpcparallel as hp
from hpcparallel.device import copies
from hpcparallel.device.backends import cuda
from hpcparallel.tensor import redistribution, registry
from hpcparallel.tensor.primitives import operands

pytestmark = pytest.mark.mpi

RUN = """
    a + b, 1.0 + a, a - b, 1.0 - a, a * b, 2.0 * a, a / 2.0, 2.0 / (a + 0.5), a**2.0, a // 2.0, a % 2.0
    a += b; a -= 1.0; a *= b; a /= 2.0; a **= 2.0; a
    a < b, a <= b, a > b, a >= b, a == b, a != b, divmod(a, 2.0), i << 1, i >> 1, k & k, k | k, k ^ k
    np.exp(-a), np.add(a, V[:80]), np.add.outer(v[:90], w[:90]), np.multiply(a, b, out=n, where=k)
    a.astype("f4"), c.real, c.imag, c.conj(), c.conjugate(), np.angle(c), a.view("i8")
    np.clip(a, -1.0, b), a.clip(0.0), np.round(n, 1), np.nan_to_num(n), np.fix(n), np.real_if_close(c)
    np.i0(a), np.sinc(a), np.isposinf(n), np.isneginf(n), np.isreal(c), np.iscomplex(c)
    np.isclose(a, b), np.allclose(a, a), np.array_equal(a, b), np.array_equiv(a, a)
    k.any(0), k.all(), 1.0 in a, np.polyval([1.0, 2], a)
    a.copy(), copy.copy(a), copy.deepcopy(a), np.empty_like(a).shape, np.zeros_like(a), np.ones_like(a)
    np.full_like(a, 2), np.linspace(v, w, 3), a.to_device(a.device)
    np.shape(a), np.ndim(a), np.size(a), np.iscomplexobj(a), np.isrealobj(a), np.result_type(a, 1j)
    np.can_cast(a, "f4"), np.dtype(np.common_type(a)), a.item(3)
    len(a.__dlpack_device__()), a.__array_namespace__().pi
    z = i[:1].reshape(()); bool(z), int(z), float(z), complex(z), operator.index(z), np.asarray(z), f"{z:3}"
    str(i[0, ...])
    a.sum(), a.sum(0), np.prod(np.sign(a), 1), a.min(0), a.max(), a.mean(0), a.var(), a.std(0), np.ptp(a, 1)
    np.average(a, 0, abs(b) + 1.0), np.cov(r, rowvar=False), np.corrcoef(v, w)
    np.nansum(n, 0), np.nanprod(np.sign(n), 1), np.nanmin(n, 0), np.nanmax(n), np.nanmean(n, 0)
    np.nanvar(n, 0), np.nanstd(n), np.nanargmin(n, 0), np.nanargmax(n), a.argmin(0), a.argmax()
    a.cumsum(0), np.cumprod(np.sign(a), 1), np.nancumsum(n), np.nancumprod(np.sign(n), 1)
    np.cumulative_sum(v, include_initial=True), np.cumulative_prod(np.sign(v)), np.maximum.accumulate(n)
    np.diff(a, axis=0), np.ediff1d(v), np.trapezoid(a, axis=0), np.gradient(v), np.unwrap(v)
    np.median(v), np.median(n, 0), np.quantile(a, [0.1, 0.5], 0), np.percentile(v, 30)
    np.nanmedian(n, 0), np.nanquantile(n, 0.3, 1, method="closest_observation"), np.nanpercentile(n, 9)
    np.histogram(a, 7, weights=b), np.histogram_bin_edges(a), np.histogram2d(v, w), np.bincount(i % 9)
    np.histogramdd(r[:, :2], 3), np.digitize(a, [3, 1, -2]), np.interp(a, [-1, 2], [3, 5]), np.interp(a, s, w)
    np.sort(v), np.sort(a, 0), np.argsort(v, stable=True), np.sort_complex(v), np.lexsort((v, w))
    np.partition(v, 9)[9], v[np.argpartition(v, 9)[9]], np.searchsorted(s, a)
    a.sort(0); v.partition(9); a, v[9]
    np.unique(a, True, True, True), np.sort(np.unique_values(v)), np.unique_counts(v), np.unique_inverse(v)
    np.unique_all(v), np.isin(a, v), np.isin(c, [1, 2]), np.union1d(v, w), np.intersect1d(v, w)
    np.setdiff1d(v, w), np.setxor1d(v, w), np.trim_zeros(v), np.count_nonzero(a)
    np.flatnonzero(k), k.nonzero(), np.argwhere(k), np.unravel_index(i, (90, 90))
    np.ravel_multi_index((i % 9, i % 7), (9, 7)), np.where(k, a, 1), np.select([k, a > b], [a, 2], b)
    a[::-2, 1], a[k], v[i], a[:, [3, 1]], np.take(a, i), np.take_along_axis(v, i, 0), np.choose(k * 1, [a, 2])
    a[1:, ::2] = b[:-1, 1::2]; a[k] = b[k]; b[k] = 1; v[i] = w; a[:, [1, 1]] = b[:, :2]; a, b, v
    np.add.at(v, i, w); np.put(a, i, w); np.put_along_axis(w, i, 1.0, 0); np.place(b, k, v); a, b, v, w
    np.putmask(a, k, b); np.copyto(b, n, where=k); v.fill(2); np.fill_diagonal(h, 1); a, b, v, h
    np.compress(v > 0, w), w.compress(v > 0), np.extract(k, a), np.piecewise(a, [k], [np.negative, 1])
    np.concatenate([a, A]), np.stack([a, b]), np.vstack([a, b]), np.hstack([a, b]), np.dstack([a, b])
    np.column_stack([v, w]), np.block([[a, b]]), np.append(v, w), np.insert(v, 3, 1.0), np.delete(a, 2, 0)
    np.array_split(a, 2), np.split(a, 2), np.vsplit(a, 2), np.hsplit(a, 2), np.dsplit(x, 2), np.unstack(a[:2])
    a.T, a.transpose(), a.swapaxes(0, 1), np.moveaxis(x, 0, 2), np.rollaxis(x, 2), x.mT, np.roll(a, 3, 0)
    np.flip(a), np.flipud(a), np.fliplr(a), np.rot90(a), np.reshape(a, (80, -1)), a.ravel(), a.flatten()
    np.squeeze(a[:1]), np.expand_dims(a, 0), np.atleast_1d(v), np.atleast_2d(v), np.atleast_3d(a)
    np.broadcast_to(v, (2, len(v))), np.broadcast_arrays(a, v[:80]), np.meshgrid(v[:70], w[:70]), np.ix_(i, i)
    np.repeat(a, 2, 0), np.repeat(v, i % 3), np.tile(a, 2), np.resize(v, 5000), np.pad(a, 2, "reflect")
    np.lib.stride_tricks.sliding_window_view(v, 3), np.convolve(v, V[:5]), np.correlate(v, V[:5])
    a.diagonal(), np.linalg.diagonal(x), a.trace(), np.linalg.trace(x), np.diag(v[:70]), np.diagflat(v[:70])
    np.tril(a), np.triu(a), np.tril_indices_from(a), np.triu_indices_from(a), np.diag_indices_from(h)
    np.vander(v, 3), np.apply_along_axis(np.cumsum, 0, a), np.apply_over_axes(np.sum, x, [0, 2])
    a @ b.T, a.dot(V[:80]), np.vdot(v, w), x @ x, np.vecdot(a, b), np.matvec(a, v[:80]), np.vecmat(v[:96], a)
    np.tensordot(a, b), np.inner(a, b), np.outer(v[:70], w[:70]), np.linalg.outer(v[:70], w[:70])
    np.kron(a, A[:2, :2]), np.cross(r[:, :3], r[:, 1:4]), np.linalg.cross(r[:, :3], r[:, 1:4])
    np.einsum("ij,ij->i", a, b), x.astype("c8") @ x.astype("f4")
    np.linalg.multi_dot([h, h, H]), np.linalg.matrix_power(h, 2)
    np.linalg.norm(a), np.linalg.vector_norm(a, ord=1), np.linalg.matrix_norm(r, ord=2)
    np.linalg.cholesky(h), np.linalg.inv(h), np.linalg.det(x), np.linalg.slogdet(h), np.linalg.solve(h, H)
    e, u = np.linalg.eigh(h); e, u * e @ u.T, np.linalg.eigvalsh(h)
    e, u = np.linalg.eig(h); (u * e @ np.linalg.inv(u)).real, np.sort(np.linalg.eigvals(h).real)
    np.linalg.tensorinv(h, 1), np.linalg.tensorsolve(h, h[0]), np.linalg.qr(r), np.linalg.svdvals(r)
    u, e, vh = np.linalg.svd(r, False); e, u * e @ vh, np.linalg.pinv(r), np.linalg.matrix_rank(r)
    np.linalg.lstsq(r, r[:, 0] ** 2.0), np.linalg.cond(h), np.polyfit(s, w, 2)
    np.fft.fft(c), np.fft.ifft(c, axis=0), np.fft.rfft(a), np.fft.irfft(c), np.fft.hfft(c), np.fft.ihfft(a)
    np.fft.fft2(c), np.fft.ifft2(c), np.fft.rfft2(a), np.fft.irfft2(c)
    np.fft.fftn(c), np.fft.ifftn(c), np.fft.rfftn(a), np.fft.irfftn(c), np.fft.fft(v)
    np.fft.fftshift(a), np.fft.ifftshift(a)
"""
# NumPy's arrays lack these, so each has a line for them.
OURS = {
    "a.map(lambda p: p[2:] - p[:-2], halo=(1, 0), boundary='wrap')": "np.roll(a, -1, 0) - np.roll(a, 1, 0)",
    "a.apply(lambda p: p.cumsum(0), 0), a.with_halo(1)": "a.cumsum(0), a",
    "hp.fft.dctn(a), hp.fft.idstn(a, 3), hp.fft.dctn(v, 3)": "fft.dctn(a), fft.idstn(a, 3), fft.dctn(v, 3)",
    "v.layout.owner(v.shape, i)": "np.repeat(range(size), [*map(len, np.array_split(v, size))])[i]",
    "hp.migrate(i % size, v)": "v[np.argsort(i % size, stable=True)]",
    "hp.fuse(lambda p, q: p[1:] * 2.0 + q[:-1])(a, b)": "a[1:] * 2.0 + b[:-1]",
    "xp = a.__array_namespace__(); xp.sum(a), xp.sort(v, descending=True)": "a.sum()[...], np.sort(v)[::-1]",
    "a.device in repr(a), a._repr_inline_(9)[0] != ''": "True, True",
    "a.device in a._repr_html_()": "True",
}
# The user asks for the whole tensor on the host.
GATHERING = ["a.tolist()"]
REFUSED = {
    "np.subtract.accumulate(v)": "subtract.accumulate",
    "np.multiply.at(v, i, 2.0)": "multiply.at",
    "np.maximum.at(v, i, w)": "maximum.at for float64",
    "np.unique(a, axis=0)": "numpy.unique",
    "hp.fft.dctn(a, 4)": "dctn of type 4",
    "np.spacing(a)": "spacing",
    "a.__dlpack__()": "DLPack",
    "a.__dask_tokenize__()": "Dask",
}
LINES = [line.strip() for line in RUN.strip().splitlines()] + list(OURS) + GATHERING
# Results such as counts and samples come to the host, and the shards of the operands are larger than this.
MOST_DOWNLOADED = 4096
IN_FLIGHT = []


def arrays():
    draw = np.random.default_rng(0)
    a, b, v, w = (draw.integers(-5, 6, shape) / 1 for shape in [(96, 80)] * 2 + [4000] * 2)
    square = draw.normal(size=(48, 48))
    made = {"a": a, "b": b, "n": np.where(b > 4, np.nan, a / 4), "k": b > 0, "c": a + 1j * b, "v": v, "w": w}
    made |= {
        "s": np.arange(4000) / 400 - 5,
        "i": draw.integers(0, 4000, 4000),
        "r": draw.normal(size=(900, 5)),
    }
    return made | {"h": square @ square.T / 96 + np.eye(48), "x": draw.normal(size=(150, 4, 4))}


def leave_work_queued(tensors):
    """Clear the shards, restore them on a stream that nothing waits for, and make another GPU current."""
    cupy, shards = cuda.library(), [t.local for t in tensors]
    values = [shard.copy() for shard in shards]
    for shard in shards:
        shard.data.memset(0, shard.nbytes)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for shard, kept in zip(shards, values, strict=True):
            shard.data.copy_from_device_async(kept.data, shard.nbytes)
    IN_FLIGHT[:] = values
    cuda.make_current((shards[0].device.id + 1) % cuda.device_count())


def run(line, world, device=None):
    """Run a line on NumPy's arrays, or on tensors."""
    given = arrays()
    names = {name.upper(): given[name].copy() for name in "avh"}
    if device:
        rows = hp.Layout(world.mesh("x"), "x")
        given = {name: hp.distribute(array, rows).to(device) for name, array in given.items()}
    if device == "cuda":
        leave_work_queued(given.values())
    names |= {"hp": hp, "copy": copy, "operator": operator, "fft": scipy.fft, "size": world.size}
    return run_line(line, names | given, 0)


def to_host(found):
    if isinstance(found, list | tuple):
        return getattr(type(found), "_make", type(found))(map(to_host, found))
    if isinstance(found, hp.ShardedTensor):
        assert found.device.startswith("cuda")
        return found.to("cpu")
    return found


@pytest.fixture(autouse=True)
def no_shortcuts(monkeypatch):
    """Small tensors may become whole, or cross to other ranks in one piece through the host."""
    monkeypatch.setattr(operands, "SMALL_BYTES", 0)
    monkeypatch.setattr(redistribution, "_LARGEST_SHARD_KEPT", 0)


@pytest.mark.parametrize("line", LINES)
def test_it_runs_on_the_gpu(world, cupy, monkeypatch, line):
    downloads, download = [0], copies.download
    with monkeypatch.context() as patch:
        patch.setattr(copies, "download", lambda *each: (downloads.append(each[0].nbytes), download(*each)))
        found = run(line, world, "cuda")
    assert (max(downloads) > MOST_DOWNLOADED) == (line in GATHERING)
    compare(to_host(found), run(OURS.get(line, line), world), [], roundings=2000)


@pytest.mark.parametrize("line", REFUSED)
def test_it_refuses_by_name(world, cupy, line):
    with pytest.raises(hp.UnsupportedError, match=REFUSED[line]):
        run(line, world, "cuda")
    assert world.allreduce(1) == world.size


def test_the_lines_reach_every_operation(world):
    """This needs no GPU, so that an operation without a line fails on every machine."""
    if world.size != 2:
        pytest.skip("one rank count is enough")
    reached, before = set(), sys.gettrace()

    def note(frame, event, _):
        if event == "call" and frame.f_code in codes:
            reached.add((frame.f_code, *(id(frame.f_locals[name]) for name in frame.f_code.co_freevars)))

    def key(function):
        # Functions that one factory makes share their code.
        return function.__code__, *(id(cell.cell_contents) for cell in function.__closure__ or ())

    codes = {each.function.__code__ for each in registry.OPERATIONS}
    sys.settrace(note)
    try:
        for line in LINES:
            run(line, world, "cpu")
        for line in REFUSED:
            with contextlib.suppress(hp.UnsupportedError):
                run(line, world, "cpu")
    finally:
        sys.settrace(before)
    missed = [each for each in registry.OPERATIONS if key(each.function) not in reached]
    assert not [each.method or each.numpy_functions[0].__name__ for each in missed]
