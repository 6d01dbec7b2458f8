"""How each library uses the two cores, and how values get into and out of its arrays."""

import contextlib

import numpy as np

import hpcparallel as hp

NUMPY, DASK, HEAT, OURS = LIBRARIES = "NumPy", "Dask", "Heat", "hpcparallel"

# Processes, and the threads of each. One Dask process is its threaded scheduler, and two are `distributed`.
CORES = {NUMPY: ["1x2", "1x1"], DASK: ["1x2", "2x1"], HEAT: ["2x1", "1x2"], OURS: ["2x1"]}


def processes_and_threads(cores):
    return tuple(map(int, cores.split("x")))


@contextlib.contextmanager
def started(library, cores):
    """Start a library's workers, and give its communicator if it has one."""
    processes, threads = processes_and_threads(cores)
    if library == NUMPY:
        import scipy.fft

        with scipy.fft.set_workers(threads):
            yield None
    elif library == DASK:
        import dask
        from distributed import Client

        if processes == 1:
            workers = dask.config.set(scheduler="threads", num_workers=threads)
        else:
            workers = Client(n_workers=processes, threads_per_worker=threads, dashboard_address=None)
        with workers:
            yield None
    elif library == HEAT:
        import torch
        from bare_heat import heat

        torch.set_num_threads(threads)
        yield heat.MPI_WORLD.handle
    else:
        yield hp.world().comm


def persisted(*arrays):
    """Compute Dask's arrays, and leave them in their chunks."""
    import dask
    from distributed import futures_of, wait

    arrays = dask.persist(*arrays)
    if futures := futures_of(arrays):
        wait(futures)
    return arrays


def in_dask(values, chunks):
    import dask.array as da

    return persisted(da.from_array(values, chunks, name=False).map_blocks(np.ascontiguousarray))[0]


def in_heat(values, split):
    from bare_heat import heat

    # On one rank, Heat is fastest with no split.
    return heat.array(values, split=split if heat.MPI_WORLD.size > 1 else None)


def cut_along(dim):
    return hp.Layout(hp.world().mesh("x"), *[None] * dim, "x")


def in_numpy(result):
    """Return all values of any library's array."""
    if isinstance(result, hp.ShardedTensor):
        return result.gather()
    return result.numpy() if hasattr(result, "larray") else np.asarray(result)
