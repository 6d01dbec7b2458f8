"""What `hpcparallel doctor` finds out, as rows of a table."""

import contextlib
import importlib
import os
import time

import h5py
import numpy as np

from ..comm import Group, allgather_json, propagate_errors
from ..comm.exchange.ipc import PeerToPeer
from ..comm.runtime.launch import find_mpiexec, usable_cores
from ..comm.runtime.launchers import launched_by
from ..comm.runtime.mpi import library_version
from ..comm.runtime.node import share_memory
from ..comm.runtime.threads import thread_level
from ..device import blocks, host
from ..device.backends import cuda_calls
from ..device.devices import open_device
from ..errors import Error, LaunchError
from ..layout import Cyclic, Layout
from ..tensor import Redistribution, ShardedTensor, distribute, fromfunction

Rows = list[tuple[str, str]]

_ELEMENTS_A_RANK = 1 << 22
_REPEATS = 5


def libraries() -> Rows:
    is_compiled = host.copy_runs is not host.copy_runs_with_numpy
    rows = [
        ("NumPy", np.__version__),
        (
            "copying loop",
            "compiled" if is_compiled else "NumPy's: reinstall with a C compiler for a faster one",
        ),
        ("HDF5", f"{h5py.version.hdf5_version}, through h5py {h5py.__version__}"),
    ]
    for kind in ("cuda", "ascend"):
        try:
            device = open_device(kind).name
        except Error as error:
            rows.append((f"{kind} devices", f"none: {error}"))
        else:
            rows.append((f"{kind} devices", f"this rank would use {device}"))
            rows += _gpu(device) if kind == "cuda" else []
    return rows


def _gpu(device: str) -> Rows:
    cupy, values = blocks.namespace(device), np.arange(12).reshape(3, 4)
    runtime = cupy.cuda.runtime
    model = runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    built, driver = (
        divmod(each // 10, 100) for each in (runtime.runtimeGetVersion(), runtime.driverGetVersion())
    )
    try:
        # The copy is a kernel of ours, and the sum one of CuPy's, which needs the toolkit's headers too.
        block = blocks.copy_to(blocks.copy_to(values, device).T, device) + 1
        is_right = np.array_equal(blocks.on_host(block), values.T + 1)
        kernels = "ok" if is_right else "FAILED: they give wrong values"
    except Exception as error:  # its class depends on which part of the toolkit is missing
        kernels = f"FAILED: {error if isinstance(error, Error) else cuda_calls.cannot_compile(error)}"
    rows = [
        ("GPU", f"{model}, whose driver has CUDA {driver[0]}.{driver[1]}"),
        ("CuPy", f"{cuda_calls.library().__version__}, for CUDA {built[0]}.{built[1]}"),
        ("CUDA kernels", kernels),
    ]
    with contextlib.suppress(ImportError, AttributeError):  # only onnxruntime-gpu has this
        theirs = importlib.import_module("onnxruntime.capi.build_and_package_info").cuda_version
        remedy = (
            "" if theirs.startswith(f"{built[0]}.") else ", UNLIKE CuPy. Install both for one major version"
        )
        rows.append(("onnxruntime-gpu", f"for CUDA {theirs}{remedy}"))
    return rows


def mpi(group: Group) -> Rows:
    """Return rows on the MPI library, the launcher and the ranks' cores. Collective."""
    try:
        mpiexec = find_mpiexec() if group.rank == 0 else ""
    except LaunchError as error:
        mpiexec = str(error)
    launcher = launched_by()
    threads = os.environ.get("OMP_NUM_THREADS") or "unset, so each rank's BLAS may use all of its cores"
    ranks_on: dict[str, int] = {}
    cores_of: dict[str, set[int]] = {}
    for node, cores in allgather_json(group.context, [os.uname().nodename, sorted(usable_cores())]):
        ranks_on[node] = ranks_on.get(node, 0) + 1
        cores_of.setdefault(node, set()).update(cores)
    worst = max(ranks_on, key=lambda node: ranks_on[node] / len(cores_of[node]))
    verdict = "yes, so waiting ranks slow working ones" if ranks_on[worst] > len(cores_of[worst]) else "no"
    return [
        ("MPI library", library_version()),
        ("thread level", thread_level()),
        ("launcher", f"started by {launcher[0]}" if launcher else "none: a plain process"),
        ("mpiexec for -n", mpiexec),
        ("ranks, hosts", f"{group.size}, {len(ranks_on)}"),
        (
            "oversubscribed",
            f"{verdict} (ranks: {ranks_on[worst]}, cores: {len(cores_of[worst])}, on {worst})",
        ),
        ("OMP_NUM_THREADS", threads),
    ]


def trial(group: Group) -> Rows:
    """Try some moves and collectives, and raise if data arrives wrong. Collective."""
    mesh, side = group.mesh("x"), int((_ELEMENTS_A_RANK * group.size) ** 0.5)

    def numbered(layout: Layout) -> ShardedTensor:
        return fromfunction(lambda i, j: i * side + j, (side, side), layout, np.int64, group=group)

    rows, expected = numbered(Layout(mesh, "x")), numbered(Layout(mesh, None, "x"))
    columns, times = rows.redistribute(expected.layout), []
    for _ in range(_REPEATS):
        group.barrier()
        start = time.perf_counter()
        rows.redistribute(columns.layout, out=columns)
        times.append(time.perf_counter() - start)
    after = group.isend(np.array(group.rank), (group.rank + 1) % group.size)
    outcomes = {
        "redistribute": np.array_equal(columns.local, expected.local),
        "Redistribution": np.array_equal(Redistribution(rows, expected.layout).run().local, expected.local),
        "allreduce": group.allreduce(np.array(group.rank + 1)) == group.size * (group.size + 1) // 2,
        "broadcast": group.broadcast(group.rank, root=group.size - 1) == group.size - 1,
        "send": group.recv((group.rank - 1) % group.size) == (group.rank - 1) % group.size,
    }
    after.wait()
    with propagate_errors(group.context, "doctor"):
        if wrong := [name for name, is_right in outcomes.items() if not is_right]:
            raise LaunchError(f"On rank {group.rank}, {wrong} gave wrong values. Don't trust this MPI setup.")
    seconds = float(np.median(group.allreduce(np.array(times), op="max")))
    return [
        ("correctness", f"ok: {', '.join(outcomes)}"),
        ("bandwidth", f"{rows.nbytes / seconds / 1e9:.1f} GB/s in all, from rows to columns"),
        ("shared memory", _shared_memory(group)),
    ]


def gpu_trial(group: Group, found: Rows) -> Rows:
    """Try a prepared move between GPUs, if `libraries` has `found` that every rank's works. Collective."""
    if not group.allreduce(np.array(dict(found).get("CUDA kernels") == "ok"), op="min"):
        return []
    mesh, whole = group.mesh("x"), np.arange(256 * 256).reshape(256, 256)
    rows = distribute(whole, Layout(mesh, "x"), group=group).to("cuda")
    with Redistribution(rows, Layout(mesh, Cyclic("x"))) as move:
        if not np.array_equal(move.run().gather(), whole):
            raise LaunchError("A move between GPUs gave wrong values. Don't trust this setup.")
        assert move._move
        is_direct = isinstance(move._move.stages[-1][0], PeerToPeer)
    causes = "there is no shared memory or cuda-bindings, or the GPUs of a node can't reach each other"
    return [("CUDA IPC", _use_within_nodes(group, is_direct, causes))]


def _shared_memory(group: Group) -> str:
    """Say whether shared memory is in use, since moves silently fall back to messages. Collective."""
    context = group.context
    with propagate_errors(context, "doctor") as agreement:
        agreement.then(lambda: share_memory(context, 0))
    causes = "HPCPARALLEL_SHARED_MEMORY is 0, or the ranks of a node can't open each other's files in /proc"
    return _use_within_nodes(group, agreement.result is not None, causes)


def _use_within_nodes(group: Group, is_used: bool, causes: str) -> str:
    """Say how many of the ranks that share a node use a transport. Collective."""
    using, could = group.allreduce(np.array([is_used, group.node_size > 1]))
    if not could:
        return "not needed: each rank has a node to itself"
    if using == could:
        return "in use"
    return f"not in use on {could - using} of {could} ranks: {causes}"
