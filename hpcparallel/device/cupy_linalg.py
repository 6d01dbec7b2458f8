"""NumPy's factorisations for CuPy arrays. Like NumPy's, they use double precision and raise on failure."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .backends.cuda_calls import lacking, library

_FAILURES = {
    "inv": "Singular matrix",
    "solve": "Singular matrix",
    "cholesky": "Matrix is not positive definite",
}


def _like_numpy(name: str, compute: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def call(*arrays: Any, **options: Any) -> Any:
        cupy, numpys = library(), getattr(np.linalg, name)
        if not all(each.size for each in arrays):
            return _each(
                cupy.asarray, numpys(*(np.ones(each.shape, each.dtype) for each in arrays), **options)
            )
        if not hasattr(cupy.linalg, name):
            raise lacking(f"linalg.{name}")
        # NumPy checks the dtypes and the options on small matrices, and shows the precision of the results.
        rows, columns = (min(n, 1) + (n != min(arrays[0].shape[-2:])) for n in arrays[0].shape[-2:])
        trial = numpys(*(np.eye(rows, columns, dtype=each.dtype) for each in arrays), **options)
        is_single = np.finfo((trial[0] if isinstance(trial, tuple) else trial).dtype).bits == 32
        if name in ("svd", "eig", "eigvals") and not cupy.isfinite(arrays[0]).all():
            raise np.linalg.LinAlgError("Array must not contain infs or NaNs")
        if "UPLO" in options:
            options["UPLO"] = options["UPLO"].upper()
        dtype = np.result_type(*(each.dtype for each in arrays), np.float64)
        wide = [each.astype(dtype, copy=False) for each in arrays]  # CuPy factors a copy of its own
        try:
            with importlib.import_module("cupyx").errstate(linalg="raise"):
                found = (compute or getattr(cupy.linalg, name))(*wide, **options)
        except np.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(_FAILURES.get(name, str(error))) from error
        return _each(lambda x: x.astype("F" if x.dtype.kind == "c" else "f"), found) if is_single else found

    return call


def _each(function: Callable[[Any], Any], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _cholesky(a: Any, upper: bool = False) -> Any:
    if upper:
        return _cholesky(a.swapaxes(-1, -2).conj()).swapaxes(-1, -2).conj()
    return library().linalg.cholesky(a)


def _svd(a: Any, hermitian: bool = False, **options: Any) -> Any:
    cupy = library()
    if hermitian:  # NumPy reads only the lower triangle
        a = cupy.tril(a) + cupy.tril(a, -1).swapaxes(-1, -2).conj()
    return cupy.linalg.svd(a, **options)


def _cond(x: Any, p: Any) -> Any:
    return library().linalg.cond(x, p).real


def _solve(a: Any, b: Any) -> Any:
    cupy, stack = library(), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return cupy.linalg.solve(*(cupy.broadcast_to(each, stack + each.shape[-2:]) for each in (a, b)))


cholesky, svd, solve = (
    _like_numpy("cholesky", _cholesky),
    _like_numpy("svd", _svd),
    _like_numpy("solve", _solve),
)
cond = _like_numpy("cond", _cond)
det, slogdet, inv, qr = map(_like_numpy, ("det", "slogdet", "inv", "qr"))
eig, eigh, eigvals, eigvalsh = map(_like_numpy, ("eig", "eigh", "eigvals", "eigvalsh"))
