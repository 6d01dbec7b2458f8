"""Each call of hp.torch against NumPy's result, and its backward pass by the adjoint identity."""

import math

import numpy as np
import pytest
from owner_map import random_layout, random_pair, random_shape
from random_tensors import sampled

import hpcparallel as hp

pytestmark = pytest.mark.mpi

PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
DTYPES = ("float64", "float32", "bfloat16", "float16", "complex64")


def numbers(torch, seed, shape, dtype="float64"):
    """Return whole numbers, so small that sums of them are exact in bfloat16."""
    values = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    values = values[0] + 1j * values[1] if "complex" in dtype else values[0]
    return torch.tensor(values).to(getattr(torch, dtype))


def dot(a, b):
    return float((a.detach().cdouble() * b.detach().cdouble().conj()).real.sum())


def assert_adjoint(torch, world, call, x, rng):
    """Check <call(x), y> = <x, backward(y)> over all ranks. Each has its own x and y, replicas too."""
    result = call(x if x is None else x.requires_grad_())
    y = numbers(torch, [rng.getrandbits(32), world.rank], result.shape, str(result.dtype)[6:])
    result.backward(
        y.permute(*range(y.ndim)[::-1]).contiguous().permute(*range(y.ndim)[::-1]) if y.ndim else y
    )
    assert x is None or (x.grad.shape, x.grad.dtype) == (x.shape, x.dtype)
    left, right = world.allreduce([dot(result, y), 0 if x is None else dot(x, x.grad)])
    assert left == right


def own_shard(torch, world, described, seed, dtype):
    if world.rank not in described.ranks:
        return None
    return numbers(torch, [seed, world.rank], [*map(len, described.held[world.rank])], dtype)


def shard_and_whole(torch, world, described, dtype):
    """Return this rank's shard of a tensor whose replicas agree, and the sum of its addends."""
    addends = {at: numbers(torch, [7, *at], described.shape, dtype) for at in set(described.addends.values())}
    whole = sum(addends.values())
    if world.rank not in described.ranks:
        return None, whole
    return addends[described.partial_coords(world.rank)][described.index(world.rank)], whole


def test_redistribute_on_random_layouts(torch, world):
    for rng in sampled(160):
        shape, dtype = random_shape(rng, 600), rng.choice(DTYPES)
        src, dst = random_pair(rng, shape, world.size, partial=(rng.random() < 0.25, rng.random() < 0.15))
        print(src, "to", dst, dtype)

        def call(x, shape=shape, src=src, dst=dst):
            return hp.torch.redistribute(x, shape, src.layout, dst.layout)

        x, whole = shard_and_whole(torch, world, src, dtype)
        result = call(x)
        assert (result.dtype, result.requires_grad) == (whole.dtype, False)
        if world.rank not in dst.ranks:
            assert result.numel() == 0
        elif src.layout == dst.layout:
            assert torch.equal(result, x)
        else:
            assert torch.equal(
                result, whole[dst.index(world.rank)] * (not any(dst.partial_coords(world.rank)))
            )
        assert_adjoint(torch, world, call, own_shard(torch, world, src, 1, dtype), rng)


def test_redistribute_of_shards_that_take_several_rounds(torch, world):
    shape = (1201, 907)
    for rng in sampled(14):
        src, dst = random_pair(rng, shape, world.size, partial=(rng.random() < 0.25, False))
        print(src, "to", dst)

        def call(x, src=src, dst=dst):
            return hp.torch.redistribute(x, shape, src.layout, dst.layout)

        assert_adjoint(torch, world, call, own_shard(torch, world, src, 1, "float32"), rng)


def padded_by_numpy(whole, widths, modes, cval):
    for dim, (width, mode) in enumerate(zip(widths, modes, strict=True)):
        pad = [width if at == dim else (0, 0) for at in range(whole.ndim)]
        options = {"mode": PAD_MODES[mode]} if mode in PAD_MODES else {"constant_values": cval}
        whole = np.pad(whole, pad, **options)
    return whole


def test_pad_halo_on_random_layouts(torch, world):
    for rng in sampled(120):
        shape = tuple(rng.choice((1, 2, 3, 5, 11, 13)) for _ in range(rng.randint(1, 3)))
        widths = [(rng.choice((0, 1, 1, 2, 4)), rng.choice((0, 1, 3))) for _ in shape]
        modes = [rng.choice([*PAD_MODES, "constant", "none"]) for _ in shape]
        described = random_layout(rng, shape, world.size, rng.random() < 0.15, contiguous=True)
        dtype = rng.choice(DTYPES[:4] if len(shape) < 3 else DTYPES[:2])
        print(described, widths, modes, dtype)

        def call(x, cval=0, described=described, widths=widths, modes=modes):
            return hp.torch.pad_halo(x, described.shape, described.layout, widths, modes, cval=cval)

        x, whole = shard_and_whole(torch, world, described, dtype)
        result = call(x, cval=9)
        assert result.dtype == whole.dtype
        if x is None or not x.numel():
            assert result.numel() == 0
        else:
            index = []
            for held, extent, (before, after), mode in zip(
                described.held[world.rank], shape, widths, modes, strict=True
            ):
                low, high = (before, before + extent) if mode == "none" else (0, math.inf)
                index.append(slice(max(held[0], low), min(held[-1] + 1 + before + after, high)))
            expected = padded_by_numpy(whole.double().numpy(), widths, modes, 9)[tuple(index)]
            np.testing.assert_array_equal(result.double().numpy(), expected, strict=True)
        assert_adjoint(torch, world, call, own_shard(torch, world, described, 1, dtype), rng)


def test_pad_halo_with_large_faces(torch, world):
    for rng in sampled(6):
        described = random_layout(rng, (7, 300, 500), world.size, contiguous=True)

        def call(x, described=described):
            return hp.torch.pad_halo(x, described.shape, described.layout, 2, ["wrap", "nearest", "mirror"])

        assert_adjoint(torch, world, call, own_shard(torch, world, described, 1, "float32"), rng)


@pytest.mark.parametrize("name", ["allreduce", "allgather", "reduce_scatter", "broadcast"])
def test_collectives_on_random_shapes(torch, world, name):
    for rng in sampled(30):
        shape, dtype = random_shape(rng, 600), rng.choice(DTYPES)
        shape = (
            (40_000, 3)
            if rng.random() < 0.1
            else shape or (() if name in ("allreduce", "broadcast") else (2,))
        )
        axis, root = rng.randrange(-len(shape), len(shape)) if shape else 0, rng.randrange(world.size)
        shapes = [list(shape) for _ in range(world.size)]
        for each in shapes if name == "allgather" else ():
            each[axis] = rng.choice((0, 1, 2, each[axis]))
        inputs = [numbers(torch, rank, each, dtype) for rank, each in enumerate(shapes)]
        if name == "allreduce":
            options, expected = {}, sum(inputs)
        elif name == "allgather":
            options, expected = {"axis": axis}, torch.cat(inputs, axis)
        elif name == "broadcast":
            options, expected = {"root": root}, inputs[root]
        elif rng.random() < 0.5:
            options, expected = {"axis": axis}, sum(inputs).tensor_split(world.size, axis)[world.rank]
        else:
            ends = sorted(rng.randint(0, shape[axis]) for _ in range(world.size - 1))
            options = {"axis": axis, "sizes": np.diff([0, *ends, shape[axis]]).tolist()}
            expected = sum(inputs).tensor_split(ends, axis)[world.rank]

        def call(x, options=options):
            return getattr(hp.torch, name)(x, **options)

        torch.testing.assert_close(call(inputs[world.rank]), expected, rtol=0, atol=0)
        assert_adjoint(torch, world, call, inputs[world.rank], rng)


def test_means_and_their_gradients(torch, world):
    x = torch.full((world.size, 2), world.rank + 1.0, requires_grad=True)
    for call, shape, gradient in [
        (hp.torch.allreduce, x.shape, 1.0),
        (hp.torch.reduce_scatter, (1, 2), 1 / world.size),
    ]:
        mean = call(x, op="mean")
        torch.testing.assert_close(mean, torch.full(shape, (world.size + 1) / 2))
        torch.testing.assert_close(torch.autograd.grad(mean.sum(), x)[0], torch.full_like(x, gradient))
    large = torch.tensor(60000, dtype=torch.float16)  # The sum would overflow.
    assert torch.equal(hp.torch.allreduce(large, op="mean"), large)


def test_reductions_without_a_gradient(torch, world):
    rank, last = torch.tensor([world.rank]), world.size - 1
    assert hp.torch.allreduce(rank.float(), op="max").tolist() == [last]
    assert hp.torch.allreduce(rank, op="mean").tolist() == [last / 2]
    assert hp.torch.allreduce(rank >= 0).tolist() == [world.size]
    assert hp.torch.allgather(rank[0]).tolist() == list(range(world.size))
    with pytest.raises(hp.UnsupportedError, match=r'no gradient for op="max".*detach'):
        hp.torch.allreduce(rank.float().requires_grad_(), op="max")


def test_bfloat16_gradients_are_added_in_float32(torch, world):
    """Each of the 511 ghost cells adds 1. A sum in bfloat16 would stop at 256."""
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    rows = hp.Layout(world.mesh("x"), "x")
    hp.torch.pad_halo(x, world.size, rows, [(511, 0)], "wrap").sum().backward()
    assert x.grad.item() == 512


def test_second_derivatives_are_those_of_one_process(torch, world):
    shape, mesh = (7, 5), world.mesh("x")
    rows, last = hp.Layout(mesh, "x"), hp.Layout(hp.Mesh({"x": 1}, ranks=[world.size - 1]))

    def curvature(x, padded):
        (slope,) = torch.autograd.grad(padded(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def ours(x):
        return hp.torch.pad_halo(hp.torch.redistribute(x, shape, rows, last), shape, last, 2, cval=3)

    whole, index = numbers(torch, 0, shape), rows.index(shape, world.rank)
    expected = curvature(
        whole.clone().requires_grad_(), lambda x: torch.nn.functional.pad(x, [2] * 4, value=3)
    )
    torch.testing.assert_close(curvature(whole[index].requires_grad_(), ours), expected[index])


def test_functional_gradients_and_recomputation(torch, world):
    from torch.utils.checkpoint import checkpoint

    def loss(x):
        return hp.torch.allgather(x.square()).cos().sum()

    x = torch.tensor([world.rank + 0.5], requires_grad=True)
    expected = -2 * world.size * x * x.square().sin()
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)[0], expected)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_function_may_make_the_calls(torch, world):
    rows = hp.Layout(world.mesh("x"), "x")

    @torch.compile(backend="aot_eager")
    def loss(x):
        return hp.torch.allgather(hp.torch.pad_halo(x.square(), 2 * world.size, rows, 1, "wrap")).sum()

    for scale in (1.0, 2.0):
        x = torch.full((2,), scale, requires_grad=True)
        loss(x).backward()
        assert x.grad.tolist() == [4 * world.size * scale] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_result_is_new_memory_that_may_change_in_place(torch, world, dtype):
    x, whole = numbers(torch, 0, (9,), dtype).requires_grad_(), hp.Layout(world.mesh("x"))
    before = x.detach().clone()
    hp.torch.redistribute(x, 9, whole, whole).relu_().sum().backward()
    assert torch.equal(x, before)
    assert torch.equal(x.grad, (before > 0).to(x.dtype))
