"""One redistribution in each library, set up at its best.

Each function takes a case and this rank's block, and gives ways to run it by (library, kind of output).
A way returns this rank's result as a NumPy array.
"""

import numpy as np
import torch
from bare_heat import heat
from gloo_mesh import start_gloo
from mpi4py_fft import DistArray
from torch.distributed.tensor import DTensor, Replicate, Shard

import hpcparallel as hp

REUSED, NEW = "reused", "new"
OURS, PREPARED, FLOOR, UNPREPARED = "hpcparallel", "Redistribution", "floor", "DistArray"

world = hp.world()
comm = world.comm
torch_mesh = start_gloo(comm)


def target_dim(case):
    return None if case.dst is None else case.dst % len(case.shape)


def ours(case, block):
    def cut(dim):
        return hp.Layout(world.mesh("x"), *([] if dim is None else [*[None] * dim, "x"]))

    t, layout = hp.from_local(block, cut(case.src), shape=case.shape), cut(target_dim(case))
    out, move = hp.empty(case.shape, layout, case.dtype), hp.Redistribution(t, layout)
    return {
        (PREPARED, REUSED): lambda: move.run().local,
        (OURS, REUSED): lambda: t.redistribute(layout, out=out).local,
        (OURS, NEW): lambda: t.redistribute(layout).local,
    }


def floor(case, block):
    """Move the same bytes in one contiguous call. The result is not the redistribution."""
    sent = np.ones(case.nbytes // comm.size**2 * comm.size, "u1")
    call, count = (comm.Allgather, comm.size) if case.dst is None else (comm.Alltoall, 1)
    out = np.empty(len(sent) * count, "u1")
    return {(FLOOR, REUSED): lambda: call(sent, out), (FLOOR, NEW): lambda: call(sent, np.empty_like(out))}


def with_mpi4py_fft(case, block):
    """Build mpi4py-fft's Transfer once. Its usual call, DistArray.redistribute, builds one each time."""
    if case.dst is None:
        return {}
    cuts = [0 if dim == case.src else 1 for dim in range(len(case.shape))]
    source = DistArray(case.shape, cuts, dtype=case.dtype, alignment=target_dim(case))
    source[...] = block
    target = source.redistribute(case.src)
    _, transfer = source.get_pencil_and_transfer(case.src)
    out = np.empty(target.shape, case.dtype)

    def into(result):
        transfer.forward(block, result)
        return result

    return {
        ("mpi4py-fft", REUSED): lambda: into(out),
        ("mpi4py-fft", NEW): lambda: into(np.empty_like(out)),
        (UNPREPARED, REUSED): lambda: source.redistribute(out=target),
    }


def with_heat(case, block):
    source = heat.array(torch.from_numpy(block), is_split=case.src)
    return {("Heat", NEW): lambda: heat.resplit(source, target_dim(case)).larray.numpy()}


def with_dtensor(case, block):
    whole = torch.empty(case.shape, device="meta")
    source = DTensor.from_local(
        torch.from_numpy(block), torch_mesh, [Shard(case.src)], shape=whole.shape, stride=whole.stride()
    )
    placements = [Replicate() if case.dst is None else Shard(target_dim(case))]
    return {("DTensor", NEW): lambda: source.redistribute(placements=placements).to_local().numpy()}


CONTENDERS = (ours, floor, with_mpi4py_fft, with_heat, with_dtensor)
