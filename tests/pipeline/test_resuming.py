"""A job that is stopped and resumed gives bit for bit the results of one that never stopped."""

import copy
import random
import warnings

import numpy as np
import pytest
from owner_map import random_layout
from random_tensors import quietly, sampled

import hpcparallel as hp

pytestmark = pytest.mark.mpi

SHAPE, NAMES = (9, 14), "uvw"


def noise(seed, shape=SHAPE):
    """Return random values of many magnitudes, so that a sum depends on its order."""
    draw = np.random.default_rng(seed)
    return draw.normal(size=shape) * 10.0 ** draw.integers(-4, 4, shape)


def some_layouts(rng, group):
    mesh = group.mesh("x")
    return [
        hp.Layout(mesh, "x"),
        hp.Layout(mesh, None, "x"),
        random_layout(rng, SHAPE, group.size, contiguous=True).layout,
    ]


def in_any_order(rng, array):
    return rng.choice((np.asfortranarray(array), np.pad(array, 1)[1:-1, 1:-1], array[::-1].copy()[::-1]))


def act(rng, state, group, layouts):
    """Do one random action of a step. Return the changed values, or change the state in place."""
    a, b, seed = rng.choice(NAMES), rng.choice(NAMES), rng.getrandbits(30)
    action, t = rng.randrange(15), state.get(a)
    if t is None:
        t = hp.distribute(noise(seed), rng.choice(layouts), group=group)
        return {a: t}
    own = random.Random(seed + group.rank)
    if action < 2:
        return {b: t}
    if action == 2:
        return {b: hp.DROP}
    if action < 5:
        t.local[...] = t.local * 1.1 + 1
    elif action == 5:
        return {
            b: t.with_halo(
                rng.choice((1, ((0, 2), (1, 0)))), boundary=rng.choice(("wrap", "constant")), cval=3
            )
        }
    elif action < 9 and isinstance(t, hp.HaloTensor):
        (t.update_halo, t.accumulate_halo, lambda: t.update_halo(wait=False).wait())[action - 6]()
    elif action == 9:
        addend = noise(seed + group.rank)
        return {b: hp.from_local(addend, hp.Layout(group.mesh("x"), partial="x"), shape=SHAPE, group=group)}
    elif action == 10:
        block = in_any_order(own, t.local.copy()) if t.is_member else None
        return {b: hp.from_local(block, t.layout, shape=SHAPE, group=group)}
    elif action == 11:
        state["box"]["tensors"][:] = [t]
    elif action == 12:
        return {"log": copy.copy(state["log"]), "array": in_any_order(rng, noise(seed, (20, 9)))}
    elif action == 13:
        return {"box": {"tensors": [], "": state["log"], (2, "#"): state["array"]}}
    else:
        state["array"] += 1
    return None


def step(state, seed, group, layouts):
    rng = random.Random(f"{seed} {state.step}")
    for _ in range(3):
        for name, value in (act(rng, state, group, layouts) or {}).items():
            if value is hp.DROP:
                state.pop(name, None)
            else:
                state[name] = value
    tensors = [state[name] for name in NAMES if name in state] + state["box"]["tensors"]
    seen = [getattr(t, "padded", t.local).sum() for t in tensors]
    state["log"].append((group.allgather(np.array([sum(seen)])), state["array"].sum()))
    return {"dropped": hp.DROP if state.step % 2 else state.step}


def random_pipeline(seed, folder, group, stops):
    """Return a pipeline that stops after the steps in `stops`, counted over all stages."""
    rng, pipe, count = random.Random(seed), hp.Pipeline(folder, quiet=True, every_seconds=None), 0
    layouts, log = some_layouts(rng, group), []

    @pipe.stage
    def start(state):
        tensors = dict.fromkeys(NAMES, hp.distribute(noise(1), layouts[seed % 3], group=group))
        return {"log": log, "box": {"log": log, "tensors": []}, "array": noise(0), **tensors}

    for number in range(3):

        def run(state, first=count):
            if first + state.step in stops:
                pipe.stop()
            return step(state, seed + first, group, layouts)

        wanted = {name: rng.choice(layouts) for name in NAMES if rng.random() < 0.3}
        pipe.stage(run, name=f"stage {number}", layouts=wanted, steps=(steps := rng.randint(1, 3)))
        count += steps
    return pipe, count


def bits(value, seen):
    """Return all that a later step can observe of a value, in a form that can be compared."""
    if isinstance(value, tuple | np.generic | int):
        return [bits(item, seen) for item in value] if isinstance(value, tuple) else np.array(value).tobytes()
    identity = seen.setdefault(id(value), len(seen))
    if isinstance(value, hp.ShardedTensor):
        return identity, value.layout, getattr(value, "padded", value.local).tobytes()
    if isinstance(value, np.ndarray):
        return identity, value.tobytes()
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return identity, [(key, bits(item, seen)) for key, item in pairs]


def run_to_the_end(seed, folder, group, stops):
    for _ in stops:
        with pytest.raises(hp.Stopped):
            random_pipeline(seed, folder, group, stops)[0].run()
    return bits(random_pipeline(seed, folder, group, stops)[0].run(), {})


def test_random_pipelines_that_stop_after_each_step(world, shared_path, exhaustive):
    for number, rng in enumerate(sampled(24 if exhaustive else 6)):
        seed, folder = rng.getrandbits(30), shared_path / str(number)
        steps = range(random_pipeline(seed, folder, world, ())[1])
        with quietly():  # layouts= may name what has been dropped
            expected = run_to_the_end(seed, folder / "never", world, ())
            for stops in (steps, [rng.choice(steps)]):
                assert run_to_the_end(seed, folder / str(stops), world, stops) == expected, stops


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("idle", [(0, 0), (0, 1), (1, 0)], ids=["same ranks", "fewer", "more"])
def test_two_names_part_just_where_they_would_have(world, shared_path, is_moved, idle):
    def run(group):
        pipe = hp.Pipeline(shared_path, quiet=True, group=group)
        rows, columns = hp.Layout(group.mesh("x"), "x"), hp.Layout(group.mesh("x"), None, "x")

        @pipe.stage
        def start(state):
            pipe.stop()
            return dict.fromkeys(("u", "u0"), hp.zeros(SHAPE, columns if is_moved else rows, group=group))

        @pipe.stage(layouts={"u": rows})
        def add(state):
            state["u"] += 1

        return pipe.run()

    for is_resumed, count in enumerate(idle):
        if group := world.subgroup(range(world.size - count)):
            with group:
                if not is_resumed:
                    with pytest.raises(hp.Stopped):
                        run(group)
                else:
                    assert [t.max() for t in run(group).values()] == [1, 0 if is_moved else 1]
        world.barrier()


def test_an_update_of_ghost_cells_that_is_under_way_is_in_the_checkpoint(world, shared_path):
    def start(state):
        h = hp.zeros((8 * world.size, 3), hp.Layout(world.mesh("x"), "x")).with_halo(1, boundary="wrap")
        h.local[...] = 5
        h.update_halo(wait=False)
        return {"h": h}

    for stage in (start, lambda _: pytest.fail("this stage is done")):
        pipe = hp.Pipeline(shared_path, quiet=True)
        pipe.stage(stage, name="start")
        state = pipe.run()
    assert (state["h"].padded == 5).all()


def test_views_of_one_array_give_a_warning(world, shared_path, recwarn):
    def run(folder, values):
        pipe = hp.Pipeline(shared_path / folder, quiet=True, every_seconds=0)
        pipe.stage(lambda _: values, name="make", steps=2)
        pipe.run()
        return [str(warning.message).partition(" share")[0] for warning in recwarn]

    warnings.simplefilter("always")
    points = noise(0)
    assert run("apart", {"x": points[:, 0], "y": points[:, 1], "same": [points[:, 2]] * 2}) == []
    last = hp.zeros(3, hp.Layout(hp.Mesh({"x": 1}, ranks=[world.size - 1])))
    cases = [
        {"a": points, "b": points[1:]},
        {"other": points[:, 0], "a": points[:-1, 1], "b": points[1:5, 1]},
        {"a": last, "b": hp.from_local(last.local, last.layout)},
    ]
    for number, values in enumerate(cases):
        recwarn.clear()
        assert run(str(number), values) == ["In the state, a and b"] * (world.rank == 0)
