"""One declaration gives an operation its NumPy function, its method and its docs."""

from __future__ import annotations

import inspect
import runpy

import numpy as np
import pytest
from jobs import ROOT

import hpcparallel as hp
from hpcparallel.tensor import registry
from hpcparallel.tensor.methods import ArrayMethods
from hpcparallel.tensor.registry import operation

WHOLE = np.arange(35.0).reshape(7, 5) ** 2


@pytest.fixture
def declared(monkeypatch):
    monkeypatch.setattr(registry, "OPERATIONS", list(registry.OPERATIONS))
    monkeypatch.setattr(registry, "_BY_NUMPY_FUNCTION", dict(registry._BY_NUMPY_FUNCTION))
    del registry._BY_NUMPY_FUNCTION[np.ptp]

    @operation(np.ptp, method="spread")
    def ptp(a: hp.ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> hp.ShardedTensor:
        """Return the range of the values."""
        if axis == "fails":
            raise ValueError("on one rank")
        return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)

    yield
    del ArrayMethods.spread


@pytest.fixture
def t(world):
    return hp.distribute(WHOLE, hp.Layout(world.mesh("x"), "x"))


@pytest.mark.mpi
def test_a_declared_operation_is_a_numpy_function_and_a_method(declared, t):
    assert np.ptp(t) == np.ptp(WHOLE)
    assert np.array_equal(t.spread(0, keepdims=True).gather(), np.ptp(WHOLE, 0, keepdims=True))
    assert np.ptp(t, out=None) == np.ptp(WHOLE)
    with pytest.raises(hp.UnsupportedError, match=r"numpy.ptp takes \(a, axis, keepdims\)"):
        t.spread(initial=1)


@pytest.mark.mpi
def test_its_failure_on_one_rank_is_raised_on_all(declared, world, t):
    with pytest.raises(ValueError, match="on one rank"):
        t.spread("fails" if world.rank == world.size - 1 else 0)
    assert t.sum() == WHOLE.sum()


@pytest.mark.usefixtures("torch")
def test_it_is_documented(declared, monkeypatch):
    method = hp.ShardedTensor.spread
    assert list(inspect.signature(method).parameters) == ["self", "axis", "keepdims"]
    assert method.__doc__.startswith("Return the range of the values.\n\nCollective.\n\nParameters\n")
    made = {path: make() for path, make in runpy.run_path(ROOT / "scripts/api_reference.py")["FILES"].items()}
    assert "| `np.ptp(a, axis=None, *, keepdims=False)` | `t.spread` | yes |" in made["docs/operations.md"]
    assert "ShardedTensor.spread(axis=None, *, keepdims=False)" in made["docs/api.md"]
    assert "def spread(self, axis: int | None = None," in made["hpcparallel/tensor/methods.pyi"]


@pytest.mark.parametrize(("functions", "method"), [([np.sum], None), ([], "mean"), ([], "gather")])
def test_a_second_declaration_is_refused(functions, method):
    with pytest.raises(hp.ArgumentError, match="already declared"):
        operation(*functions, method=method)(lambda a: a)


@pytest.mark.mpi
def test_methods_take_the_argument_names_of_the_first_release(t):
    assert np.array_equal(t.clip(min=9, max=50).gather(), WHOLE.clip(9, 50))
    assert np.array_equal(t.dot(other=np.ones(5)).gather(), WHOLE.sum(1))
    assert np.array_equal(t.round(decimals=-1).gather(), WHOLE.round(-1))
    assert np.array_equal(t.with_halo(halo=1).map(fn=np.sqrt).gather(), np.sqrt(WHOLE))
    assert t.astype("f4").astype(dtype=None).dtype == WHOLE.astype("f4").astype(dtype=None).dtype
    assert t.sum(axis=None, dtype=None, out=None, keepdims=False) == WHOLE.sum()


@pytest.mark.mpi
def test_a_bound_that_is_given_twice_is_refused(t):
    with pytest.raises(TypeError, match=r"ShardedTensor.clip\(\) got multiple values"):
        t.clip(1, min=2)
    with pytest.raises(ValueError, match="a bound twice"):
        np.clip(t, 1, 5, max=2)
