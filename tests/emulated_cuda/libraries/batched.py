"""The routines of cupyx.cusolver that cupy.linalg uses for stacks. They take one matrix at a time."""

import cupy


def __getattr__(name):
    """cupyx.cusolver imports all the routines, so the others fail only when they are called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"The emulation of cupyx.cusolver has no {name}.")

    return missing


def check_availability(name):
    return True


def _for_each(function, a, *arguments):
    results = [function(each, *arguments) for each in a.reshape(-1, *a.shape[-2:])]

    def stacked(parts):
        return cupy.stack(parts).reshape(a.shape[:-2] + parts[0].shape)

    if isinstance(results[0], tuple):
        return tuple(map(stacked, zip(*results, strict=True)))
    return stacked(results)


def _geqrf_orgqr_batched(a, mode):
    return _for_each(cupy.linalg.qr, a, mode)


def _gesvdj_batched(a, full_matrices, compute_uv, overwrite_a):
    found = _for_each(cupy.linalg.svd, a, full_matrices, compute_uv)
    return (*found[:2], found[2].swapaxes(-2, -1).conj()) if compute_uv else found


def _gesvd_batched(a, dtype, full_matrices, compute_uv, overwrite_a):
    return _gesvdj_batched(a, full_matrices, compute_uv, overwrite_a)


def syevj(a, UPLO="L", with_eigen_vector=True):
    return _for_each(cupy.linalg.eigh if with_eigen_vector else cupy.linalg.eigvalsh, a, UPLO)
