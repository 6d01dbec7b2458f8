import collections
import contextlib
import errno
import fcntl
import os
import signal
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from files import assert_holds, flip_byte, on_first
from owner_map import numbered
from scipy import ndimage

import hpcparallel as hp
from hpcparallel.storage.filesystem import locks

pytestmark = pytest.mark.mpi

WHOLE = numbered((11, 7)).astype("f8")


def counting(folder, calls, steps=4, stop_at=None, report=True, **options):
    """Return a pipeline in which u starts as WHOLE, and step i adds i + 1."""
    group = options.get("group") or hp.world()
    pipe = hp.Pipeline(folder, **{"quiet": True, "params": {"n": 1}, **options})

    @pipe.stage
    def start(state):
        calls.append("start")
        return {"u": hp.distribute(WHOLE, hp.Layout(group.mesh("x"), None, "x"), group=group), "scratch": 1}

    @pipe.stage(steps=steps)
    def add(state):
        calls.append(state.step)
        if state.step == stop_at and group.rank == group.size - 1:
            pipe.stop()
        return {"u": state["u"] + (state.step + state.params["n"]), "scratch": hp.DROP}

    if report:
        pipe.stage(lambda state: calls.append("total") or {"total": state["u"].sum()}, name="total")
    return pipe


def checkpoints(world, folder):
    return on_first(world, lambda: sorted(folder.glob("checkpoint-*")))


def damage(world, path, name="u"):
    def flip():
        with h5py.File(path) as file:
            offset = file[name].id.get_offset()
        flip_byte(path, offset + 3)

    on_first(world, flip)


@contextlib.contextmanager
def warning_on_first(world, match):
    with pytest.warns(UserWarning, match=match) if world.rank == 0 else contextlib.nullcontext():
        yield


def test_a_finished_run_is_restored_and_not_repeated(world, shared_path):
    calls = []
    for _ in range(2):
        pipe = counting(shared_path / "new" / "work", calls)
        state = pipe.run()
        assert_holds(state["u"], WHOLE + 10)
        assert (list(state), state["total"]) == (["u", "total"], (WHOLE + 10).sum())
        assert [(report.name, report.steps) for report in pipe.reports] == [
            ("start", 1),
            ("add", 4),
            ("total", 1),
        ]
    assert calls == ["start", 0, 1, 2, 3, "total"]


@pytest.mark.parametrize(
    ("every_seconds", "keep", "numbers"), [(None, 9, [1, 2, 3]), (0, 2, [5, 6]), (0, 1, [6])]
)
def test_every_seconds_and_keep(world, shared_path, every_seconds, keep, numbers):
    counting(shared_path, [], every_seconds=every_seconds, keep=keep).run()
    assert [path.name for path in checkpoints(world, shared_path)] == [
        f"checkpoint-{n:06}.h5" for n in numbers
    ]


def test_a_stop_on_one_rank_stops_all_and_another_rank_count_resumes(world, shared_path):
    calls = []
    with pytest.raises(hp.Stopped) as raised:
        counting(shared_path, calls, stop_at=1, compression="gzip").run()
    assert (raised.value.code, calls) == (75, ["start", 0, 1])
    if fewer := world.subgroup(range(-(-world.size // 2))):
        with fewer:
            state = counting(shared_path, calls, group=fewer).run()
            assert_holds(state["u"], WHOLE + 10)
            assert calls == ["start", 0, 1, 2, 3, "total"]
            assert state["u"].layout == hp.Layout(fewer.mesh("x"), *([None] * (world.size == 1)), "x")
    world.barrier()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_signals_stop_a_run_and_their_handlers_are_put_back(world, shared_path, number):
    before, steps, pipe = signal.getsignal(number), [], hp.Pipeline(shared_path, quiet=True)

    @pipe.stage(steps=5)
    def work(state):
        steps.append(state.step)
        if state.step == 2 and world.rank == world.size // 2:
            os.kill(os.getpid(), number)

    with pytest.raises(hp.Stopped):
        pipe.run()
    assert (steps, signal.getsignal(number)) == ([0, 1, 2], before)
    pipe.run()
    assert steps == [0, 1, 2, 3, 4]


def test_a_guest_installs_no_handlers(world, shared_path):
    before, seen = signal.getsignal(signal.SIGUSR1), []
    with hp.Group(world.comm) as guest:
        pipe = hp.Pipeline(shared_path, group=guest, quiet=True)
        pipe.stage(lambda _: seen.append(signal.getsignal(signal.SIGUSR1)), name="look")
        pipe.run()
    assert seen == [before]


def test_values_come_back_exactly(world, shared_path):
    rows = hp.Layout(world.mesh("x"), "x")
    tensor = hp.distribute(WHOLE, rows)
    plain = {
        "json": {"a": [1, 2.5, None, True, "é\udc80"], "nan": float("nan"), "big": 2**80, "zero": -0.0},
        "odd/name.": {3: (1, (2,)), (1, 2): b"\0\xff", "": 1j, ".": [], "tuple": {"dict": 1}},
        "scalars": [np.float32(0.1), np.int8(-3), np.datetime64("2020-01-01"), ml_dtypes.bfloat16(1.5)],
        "arrays": {"small": np.arange(3, dtype=">i2"), "large": np.arange(500.0), "empty": np.zeros((0, 3))},
        "": np.array(2.0),
        "#manifest": np.array(["ab", "c"]),
    }
    tensors = {
        "u": tensor,
        "nested": [{"same": tensor}],
        "pending": tensor.redistribute(hp.Layout(rows.mesh, partial="x")),
        "padded": tensor.with_halo(1, boundary=("constant", "wrap"), cval=7),
    }

    def run(values):
        pipe = hp.Pipeline(shared_path, quiet=True)
        pipe.stage(lambda _: values, name="make")
        return pipe.run()

    run(plain | tensors)
    state = run(None)
    assert repr({name: state[name] for name in plain}) == repr(plain)
    assert state["arrays"]["small"].flags.writeable
    assert_holds(state["u"], WHOLE)
    assert state["nested"][0]["same"] is state["u"]
    assert state["pending"].layout == tensors["pending"].layout
    np.testing.assert_array_equal(state["pending"].gather(), WHOLE)
    padded = np.pad(np.pad(WHOLE, ((0, 0), (1, 1)), "wrap"), ((1, 1), (0, 0)), constant_values=7)
    first = state["u"].coords(0)[0]
    np.testing.assert_array_equal(state["padded"].padded, padded[first : first + len(tensor.local) + 2])


def test_stages_find_tensors_in_their_layouts(world, shared_path):
    cyclic, seen = hp.Layout(world.mesh("x"), None, hp.Cyclic("x")), []

    def run(steps):
        pipe = hp.Pipeline(shared_path, quiet=True)
        pipe.stage(lambda _: {"u": hp.distribute(WHOLE, hp.Layout(world.mesh("x"), "x"))}, name="make")

        @pipe.stage(layouts={"u": cyclic}, steps=steps)
        def smooth(state):
            seen.append(state["u"].layout)
            return {"u": state["u"].map(lambda block: ndimage.median_filter(block, 3), halo=1)}

        return pipe.run()["u"], pipe.reports[1].bytes_moved

    assert (run(1)[1] > 0) == (world.size > 1)
    assert_holds(run(2)[0], ndimage.median_filter(ndimage.median_filter(WHOLE, 3), 3))
    assert seen == [cyclic, cyclic]


def test_more_steps_go_on_and_later_stages_run_again(world, shared_path):
    calls = []
    counting(shared_path, calls, steps=2).run()
    assert counting(shared_path, calls, steps=4).run()["total"] == (WHOLE + 10).sum()
    assert calls == ["start", 0, 1, "total", 2, 3, "total"]


def test_more_steps_start_again_once_the_stages_checkpoint_is_gone(world, shared_path):
    counting(shared_path, [], steps=2, keep=1).run()
    with warning_on_first(world, "starts again"):
        assert counting(shared_path, [], steps=4, keep=1).run()["total"] == (WHOLE + 10).sum()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"n": 2}}, "n was 1 and is now 2"),
        ({"params": {"n": 1, "m": None}}, "m was absent and is now null"),
        ({"report": False}, "other stages"),
        ({"steps": 3}, "add has made 4, and is now to make 3"),
    ],
)
def test_another_run_is_refused_and_loses_nothing(world, shared_path, change, message):
    counting(shared_path, []).run()
    before = checkpoints(world, shared_path)
    with pytest.raises(hp.PipelineError, match=message):
        counting(shared_path, [], **change).run()
    assert checkpoints(world, shared_path) == before


def test_params_are_compared_by_value(shared_path):
    calls = []
    counting(shared_path, calls, params={"n": 1, "size": (2, 3), "in": Path("a"), "x": np.nan}).run()
    counting(shared_path, calls, params={"x": np.nan, "in": "a", "size": np.array([2, 3]), "n": 1.0}).run()
    assert calls.count("start") == 1


@pytest.mark.parametrize("part", ["u", "#manifest", None])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(world, shared_path, part):
    with pytest.raises(hp.Stopped):
        counting(shared_path, [], stop_at=2, every_seconds=0).run()
    newest, calls = checkpoints(world, shared_path)[-1], []
    damage(world, newest, part) if part else on_first(world, lambda: os.truncate(newest, 100))
    with warning_on_first(world, f"{newest.name}.*Falling back"):
        assert_holds(counting(shared_path, calls).run()["u"], WHOLE + 10)
    assert calls == [2, 3, "total"]


@pytest.mark.filterwarnings("ignore:.*Falling back")
def test_a_long_run_with_no_whole_checkpoint_is_not_silently_started_again(world, shared_path):
    counting(shared_path, []).run()
    for path in checkpoints(world, shared_path):
        damage(world, path)
    with pytest.raises(hp.CorruptionError, match="No checkpoint"):
        counting(shared_path, []).run()


@pytest.mark.parametrize("flock", [fcntl.flock, lambda *_: None], ids=["flock", "flock as on GPFS"])
def test_a_second_job_is_refused_while_the_first_runs(world, shared_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_SECONDS_TO_WAIT", 0)
    pipe = hp.Pipeline(shared_path, quiet=True)
    pipe.stage(lambda _: counting(shared_path, []).run(), name="intrude")
    with pytest.raises(hp.PipelineError, match="Another job is running"):
        pipe.run()
    assert counting(shared_path, []).run()["total"] == (WHOLE + 10).sum()


@pytest.mark.mpi(min_size=2)
def test_locks_that_hold_only_within_a_node_give_a_warning(world, shared_path, monkeypatch):
    monkeypatch.setattr(world.context.node, "ranks", (world.rank,))
    counting(shared_path, []).run()
    for name in ("flock", "fcntl"):
        monkeypatch.setattr(fcntl, name, lambda *_: None)
    with warning_on_first(world, "keeps its locks within a node"):
        assert counting(shared_path, []).run()["total"] == (WHOLE + 10).sum()


@pytest.mark.parametrize("code", [errno.ENOLCK, 524])
def test_a_file_system_without_locks_warns_and_works(world, shared_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with warning_on_first(world, "has no locks"):
        assert counting(shared_path, []).run()["total"] == (WHOLE + 10).sum()


def test_a_stage_may_change_the_current_directory(world, shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    pipe = hp.Pipeline("work", quiet=True)
    pipe.stage(lambda _: os.chdir("work"), name="wander")
    pipe.run()
    assert len(checkpoints(world, shared_path / "work")) == 1


@pytest.mark.parametrize("kind", [ZeroDivisionError, FileNotFoundError])
def test_a_failure_on_one_rank_is_raised_on_all_and_the_run_can_resume(world, shared_path, kind):
    pipe, steps = hp.Pipeline(shared_path, every_seconds=0, quiet=True), []

    @pipe.stage(steps=3)
    def work(state):
        steps.append(state.step)
        if steps == [0, 1] and world.rank == world.size - 1:
            raise kind("no luck")
        world.barrier()

    with pytest.raises(kind, match=f"rank {world.size - 1}: .*no luck"):
        pipe.run()
    pipe.run()
    assert steps == [0, 1, 1, 2]


def endless():
    loop = []
    loop.append(loop)
    return {"v": loop}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 3, "returned a int"),
        (lambda: {1: 2}, "names in a state are strings"),
        (lambda: {"v": {1, 2}}, r"state\['v'\]: a set"),
        (lambda: {"v": collections.defaultdict(int)}, "a defaultdict"),
        (lambda: {"v": np.ma.array([1])}, "a MaskedArray"),
        (lambda: {"v": np.array([None])}, "never pickles"),
        (endless, "contains itself"),
    ],
)
def test_what_a_checkpoint_cannot_hold_fails_at_the_first_step(shared_path, result, message):
    pipe, steps = hp.Pipeline(shared_path, quiet=True), []
    pipe.stage(lambda state: steps.append(state.step) or result(), name="bad", steps=9)
    with pytest.raises(hp.PipelineError, match=message):
        pipe.run()
    assert steps == [0]


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "values",
    [lambda r: {"seed": r}, lambda r: {"seed": [np.full(999, r)]}, lambda r: {"seed": 1} if r else {}],
)
def test_a_value_that_differs_between_ranks_is_named(world, shared_path, values):
    pipe = hp.Pipeline(shared_path, quiet=True)
    pipe.stage(
        lambda _: {"same": dict.fromkeys("ab" if world.rank else "ba"), **values(world.rank)}, name="s"
    )
    with pytest.raises(hp.PipelineError, match=r"(^|: )state\['seed'\] differs"):
        pipe.run()
    assert checkpoints(world, shared_path) == []


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("taken", [2, 1])
def test_a_checkpoint_needs_empty_channels(world, shared_path, taken):
    with world.subgroup(range(world.size)) as group:
        pipe, channel = hp.Pipeline(shared_path, quiet=True, group=group), group.channel([0], [1])

        @pipe.stage
        def stream(state):
            for value in (3, 4) if group.rank == 0 else ():
                channel.put(value)
            return {
                "sum": group.broadcast(sum(next(channel) for _ in range(taken * (group.rank == 1))), root=1)
            }

        if taken == 2:
            assert pipe.run()["sum"] == 7
        else:
            with pytest.raises(hp.PipelineError, match="1 undelivered"):
                pipe.run()


def test_bad_declarations(world, shared_path):
    pipe = hp.Pipeline(shared_path)
    for attempt, message in [
        (pipe.run, "no stages"),
        (lambda: hp.Pipeline(shared_path, keep=0), "keep"),
        (lambda: hp.Pipeline(shared_path, every_seconds="9"), "every_seconds"),
        (lambda: hp.Pipeline(shared_path, params={"f": len}), "params are JSON"),
        (lambda: pipe.stage(len, steps=-1), "steps"),
        (lambda: pipe.stage(len, layouts={"u": "x"}), "layouts="),
        (lambda: pipe.stage(pipe.stage(len)), "already a stage named 'len'"),
        (counting(os.devnull, []).run, "work directory /dev/null"),
    ]:
        with pytest.raises(hp.Error, match=message):
            attempt()
