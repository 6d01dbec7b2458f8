"""One of each kind of collective call, for tests that inject failures.

Each entry takes a group, a folder and a matrix that all ranks have. It makes its operands, and returns the
call and NumPy's result.
"""

import contextlib

import h5py
import numpy as np
import scipy.ndimage
from networks import chain, one_process

import hpcparallel as hp
from hpcparallel.comm.runtime.observers import Observer


class Interrupter(Observer):
    def __init__(self, error):
        self.error, self.countdown, self.has_struck = error, None, False

    @contextlib.contextmanager
    def at(self, number, is_victim):
        """Raise the error at the n-th wait within the block."""
        self.countdown, self.has_struck = number if is_victim else None, False
        try:
            yield
        finally:
            self.countdown = None

    def waiting(self, context, what, latecomer):
        if self.countdown is not None:
            self.countdown -= 1
            if self.countdown == -1:
                self.has_struck = True
                raise self.error("injected")
        return contextlib.nullcontext()


def rows(group):
    return hp.Layout(group.mesh("x"), "x")


def columns(group):
    return hp.Layout(group.mesh("x"), None, "x")


def piece(group, whole, axis=0):
    return np.array_split(whole, group.size, axis)[group.rank]


def on_tensor(ours, numpys=None):
    def make(group, folder, whole):
        t = hp.distribute(whole, rows(group), group=group)
        return lambda: ours(t), (numpys or ours)(whole.copy())

    return make


def assigned(t):
    t[:4] = t[-4:]
    return t


def prepared(t, out=None):
    with hp.Redistribution(t, columns(t.group), out) as move:
        move.start()
        move.wait()
        return move.run()


def addends(group, whole):
    return hp.from_local(whole, hp.Layout(group.mesh("x"), partial="x"), shape=whole.shape, group=group)


def with_ghosts(t):
    h = t.with_halo(1, boundary="wrap")
    h.update_halo()
    h.padded[...] = 0
    h.local = t.local
    h.accumulate_halo()
    return h


def saved(group, folder, whole, **options):
    t, path = hp.distribute(whole, columns(group), group=group), folder / "saved.h5"

    def call():
        if pending := hp.save(path, {"t": t}, **options):
            pending.wait()
        with h5py.File(path) as file:
            return file["t"][...]

    return call, whole


def loaded(group, folder, whole):
    hp.save(folder / "loaded.h5", {"t": whole}, group=group)
    return lambda: hp.load(folder / "loaded.h5", "t", columns(group), group=group), whole


def recorded(group, folder, whole):
    t, series = hp.distribute(whole, columns(group), group=group), hp.Series(folder / "series", group=group)

    def call():
        series.write(0, {"t": t})
        with h5py.File(folder / "series" / "series.h5") as file:
            return file["t"][0]

    return call, whole


def inferred(group, folder, whole):
    net, image = chain([1, 2, 1]), whole[None, None, :24, :8].astype("f4") / whole.max().astype("f4")
    model = hp.SplitModel(net, group=group)
    return lambda: model(image), one_process(net, image)[0]


def in_subgroup(group, folder, whole):
    def call():
        made = group.subgroup(range(group.size)[::-1])
        return np.array(made.rank)

    return call, np.array(group.size - 1 - group.rank)


CALLS = {
    "redistribute": on_tensor(lambda t: t.redistribute(columns(t.group)), np.copy),
    "Redistribution": on_tensor(prepared, np.copy),
    "Redistribution, out": on_tensor(
        lambda t: prepared(t, hp.empty(t.shape, columns(t.group), group=t.group)), np.copy
    ),
    "reshape": on_tensor(lambda t: t.reshape(t.shape[::-1])),
    "gather": on_tensor(lambda t: t.gather(), np.copy),
    "slice": on_tensor(lambda t: t[1:]),
    "fuse": on_tensor(hp.fuse(lambda t: t[1:] - t[:-1])),
    "element": on_tensor(lambda t: t[2, 3]),
    "assignment": on_tensor(assigned),
    "roll": on_tensor(lambda t: np.roll(t, 2, 0)),
    "concatenate": on_tensor(lambda t: np.concatenate([t, t[1:]])),
    "sum": on_tensor(lambda t: t.sum()),
    "std": on_tensor(lambda t: t.std(axis=0)),
    "argmax": on_tensor(lambda t: t.argmax(axis=0)),
    "histogram": on_tensor(lambda t: np.histogram(t, 5)[0]),
    "realigning": on_tensor(lambda t: t + t.redistribute(columns(t.group)), lambda a: a + a),
    "matmul": on_tensor(lambda t: t[:9, :9] @ t[:9]),
    "fft": on_tensor(np.fft.fftn),
    "halo": on_tensor(with_ghosts, np.copy),
    "map": on_tensor(
        lambda t: t.map(lambda block: scipy.ndimage.uniform_filter(block, 3), halo=1),
        lambda a: scipy.ndimage.uniform_filter(a, 3),
    ),
    "pending sum": lambda g, _, a: (
        lambda: addends(g, a).redistribute(hp.Layout(g.mesh("x"), hp.Cyclic("x"))),
        a * g.size,
    ),
    "distribute": lambda g, _, a: (lambda: hp.distribute(a, columns(g), root=0, group=g), a),
    "fromfunction": lambda g, _, a: (
        lambda: hp.fromfunction(lambda i, j: a[i, j], a.shape, rows(g), group=g),
        a,
    ),
    "broadcast": lambda g, _, a: (lambda: g.broadcast({"a": a.T, "b": a})["a"], a.T),
    "allgather": lambda g, _, a: (lambda: g.allgather(piece(g, a, 1), axis=1), a),
    "allreduce": lambda g, _, a: (lambda: g.allreduce((a % 9).astype("f2")), a % 9 * g.size),
    "reduce_scatter": lambda g, _, a: (lambda: g.reduce_scatter(a, 1), piece(g, a, 1) * g.size),
    "scatter": lambda g, _, a: (lambda: g.scatter(a, axis=1), piece(g, a, 1)),
    "scatter of a list": lambda g, _, a: (
        lambda: g.scatter([a.T + rank for rank in range(g.size)]),
        a.T + g.rank,
    ),
    "alltoall": lambda g, _, a: (lambda: g.alltoall(a, 1), np.tile(piece(g, a, 1), g.size)),
    "alltoall of a list": lambda g, _, a: (lambda: g.alltoall([a.T + g.rank] * g.size)[-1], a.T + g.size - 1),
    "subgroup": in_subgroup,
    "save": saved,
    "save later": lambda *given: saved(*given, wait=False, compression="lzf"),
    "load": loaded,
    "Series.write": recorded,
    "SplitModel": inferred,
}


def check(result, expected):
    if isinstance(result, hp.ShardedTensor):
        assert result.shape == expected.shape
        result, expected = result.local, expected[result.index]
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-4)


def matrix(side):
    return np.arange(side * (side - 4.0)).reshape(side, -1) % 1009
