"""Gradients through a redistribution beside DTensor's, and a model's allreduce beside gloo's.

mpiexec -n 2 python scripts/bench/training.py
"""

import itertools
import math

import torch
import torch.distributed
from gloo_mesh import start_gloo
from timing import MIB, Targets, median_seconds, show_time
from torch.distributed.tensor import DTensor, Shard

import hpcparallel as hp

world = hp.world()
comm, mesh = world.comm, world.mesh("x")
torch_mesh, targets = start_gloo(comm), Targets()


def redistribution(shape, dtype):
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
    x = torch.randn(rows.local_shape(shape, world.rank), dtype=dtype, requires_grad=True)
    gradient = torch.randn(columns.local_shape(shape, world.rank), dtype=dtype)

    def ours():
        return hp.torch.redistribute(x, shape, rows, columns)

    def theirs():
        whole = DTensor.from_local(x, torch_mesh, [Shard(0)], run_check=False)
        return whole.redistribute(placements=[Shard(1)]).to_local()

    def both_passes(forward, seed):
        y = forward()
        return y, *torch.autograd.grad(y, x, seed)

    # The gradient of a sum is one number with strides of 0.
    for kind, seed in {"dense": gradient, "of a sum": gradient[0, 0].expand_as(gradient)}.items():
        torch.testing.assert_close(both_passes(ours, seed), both_passes(theirs, seed), rtol=0, atol=0)
        times = median_seconds(comm, {f: lambda f=f, s=seed: both_passes(f, s) for f in (ours, theirs)})
        size = math.prod(shape) * dtype.itemsize / MIB
        work = f"redistribute, {size:g} MiB of {dtype}, gradient {kind}: speed-up"
        detail = f"{show_time(times[ours])} against {show_time(times[theirs])}"
        targets.at_least(work, times[theirs] / times[ours], 5, detail)


def resnet18_shapes():
    """Yield the shapes of its parameters: each convolution's weight, then its normalisation's two."""
    layers = [(64, 3, 7, 7)]
    for before, width in itertools.pairwise([64, 64, 128, 256, 512]):
        layers += [(width, before, 3, 3), (width, width, 3, 3)]
        layers += [(width, before, 1, 1)] * (before != width) + [(width, width, 3, 3)] * 2
    for shape in layers:
        yield from (shape, shape[:1], shape[:1])
    yield from ((1000, 512), (1000,))


def gradients():
    parameters = [torch.zeros(shape, requires_grad=True) for shape in resnet18_shapes()]
    sizes = [each.numel() for each in parameters]
    assert sum(sizes) == 11_689_512
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    grads, flat = [each.grad for each in parameters], torch.zeros(sum(sizes))
    parts = [part.view_as(grad) for part, grad in zip(flat.split(sizes), grads, strict=True)]

    def refill():
        for number, grad in enumerate(grads):
            grad.fill_(number + world.rank)

    def ours():
        hp.torch.allreduce_gradients(parameters)

    def one_by_one():
        for work in [torch.distributed.all_reduce(grad, async_op=True) for grad in grads]:
            work.wait()

    def in_buckets(nbytes):
        torch._foreach_copy_(parts, grads)
        for work in [torch.distributed.all_reduce(each, async_op=True) for each in flat.split(nbytes // 4)]:
            work.wait()
        torch._foreach_copy_(grads, parts)

    ways = {"ours": ours, "one by one": one_by_one}
    ways |= {f"buckets of {n} MiB": lambda n=n: in_buckets(n * MIB) for n in (4, 25, 64)}
    for way in ways.values():
        refill()
        way()
        totals = (sum(range(number, number + world.size)) for number in range(len(grads)))
        assert all((grad == total).all() for grad, total in zip(grads, totals, strict=True))
    times = median_seconds(comm, ways, prepare=refill)
    own = times.pop("ours")
    best = min(times, key=times.get)
    detail = f"{show_time(own)} against {show_time(times[best])}, {best}"
    targets.at_least("allreduce_gradients of ResNet-18: speed-up over gloo", times[best] / own, 1, detail)


redistribution((4096, 4096), torch.float32)
redistribution((4096, 8192), torch.bfloat16)
gradients()
targets.show(comm)
torch.distributed.destroy_process_group()
