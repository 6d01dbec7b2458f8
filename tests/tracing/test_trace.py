"""`hp.trace` within a job."""

import inspect
import json
import runpy
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from collective_calls import CALLS, check, columns, matrix, rows
from jobs import ROOT
from matplotlib.image import imread

import hpcparallel as hp
from hpcparallel import probes, save
from hpcparallel.tracing import clock, merging, recorder

pytestmark = pytest.mark.mpi


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def events_in(path, rank, kind="call"):
    events = json.loads(Path(path).read_text())["traceEvents"]
    own = (each for each in events if each["ph"] == "X" and each["cat"] == kind and each["pid"] == rank)
    return sorted(own, key=lambda each: each["ts"])


def names_in(path, rank):
    return [each["name"] for each in events_in(path, rank)]


@pytest.fixture
def path(shared_path):
    return shared_path / "trace.json"


@pytest.fixture
def summaries(monkeypatch):
    """Rank 0 gets the summary of each trace that ends."""
    made, usual = [], merging.TraceSummary
    monkeypatch.setattr(merging, "TraceSummary", lambda *given: made.append(usual(*given)) or made[-1])
    return made


@pytest.mark.parametrize("side", [13, 307])
def test_a_call_has_its_name_line_and_bytes(world, path, side):
    whole, target = matrix(side), columns(world)
    t = hp.distribute(whole, rows(world))
    with hp.trace(path, quiet=True):
        moved, line = t.redistribute(target), here()
    check(moved, whole)
    bands = np.array_split(whole, world.size)
    sizes = np.array([[part.nbytes for part in np.array_split(band, world.size, 1)] for band in bands])
    np.fill_diagonal(sizes, 0)
    for rank in range(world.size):
        (event,) = events_in(path, rank)
        assert (event["name"], event["args"]["line"]) == ("redistribute", line)
        assert event["args"]["bytes_sent"] == sizes[rank].sum()
        assert event["args"]["bytes_received"] == sizes[:, rank].sum()
    assert [each.name for each in path.parent.iterdir()] == ["trace.json"]


def test_only_the_users_calls_are_shown_however_they_were_reached(world, path, shared_path):
    t = hp.distribute(matrix(13), rows(world))
    run, labelled = hp.Redistribution(t, columns(world)).run, xr.DataArray(t)
    fused = hp.fuse(lambda a: np.sort(a[1:] + a[:-1]))
    dropped = hp.DeviceTensor.empty(3, "f4", "cpu")
    with hp.trace(path, quiet=True):
        del dropped
        run()
        save(shared_path / "a.h5", {"t": t})
        np.linalg.norm(np.add.reduce(-t - 1) @ t.T)
        hp.fft.fft2(t).std()
        hp.numpy.eye(3)
        fused(t)
    expected = "run save negative sub add.reduce T matmul norm fft2 std eye <lambda> sort"
    assert names_in(path, world.rank) == expected.split()
    with hp.trace(path, quiet=True):
        _, line = labelled.mean("dim_0"), here()
    assert {each["args"]["line"] for each in events_in(path, world.rank)} == {line}


@pytest.mark.parametrize("name", CALLS)
def test_a_traced_call_gives_its_result_and_accounts_for_its_bytes(world, path, shared_path, summaries, name):
    call, expected = CALLS[name](world, shared_path, matrix(307))
    with hp.trace(path, quiet=True):
        before = world.bytes_received
        result = call()
        received = world.bytes_received - before
    check(result, expected)
    assert sum(each["args"]["bytes_received"] for each in events_in(path, world.rank)) == received
    totals = world.allgather(received)
    for summary in summaries:
        np.testing.assert_allclose(summary.traffic.sum(axis=0), totals, atol=8)
        assert not summary.traffic.trace()


def test_the_traffic_of_a_subgroups_broadcast_has_the_traces_ranks(world, path, summaries):
    data, last = np.ones(1 << 16), world.size - 1
    with world.subgroup(range(world.size)[::-1]) as backwards, hp.trace(path, quiet=True):
        backwards.broadcast(data)
    for summary in summaries:
        expected = np.zeros((world.size, world.size))
        expected[last, :last] = data.nbytes
        np.testing.assert_array_equal(summary.traffic, expected)


@pytest.mark.parametrize("shares", ["0", "1"])
def test_the_late_rank_is_named_on_one_clock(world, path, capsys, monkeypatch, shares):
    monkeypatch.setenv("HPCPARALLEL_SHARED_MEMORY", shares)
    late, usual = world.size // 2, time.monotonic_ns
    monkeypatch.setattr(time, "monotonic_ns", lambda: usual() + world.rank * 10**12)  # as on other nodes
    with hp.Group(world.comm) as group, hp.trace(path, group=group):
        time.sleep(0.5 * (world.rank == late))
        group.barrier()
    (arrival,) = events_in(path, late)
    for rank in set(range(world.size)) - {late}:
        (call,), (wait,) = events_in(path, rank), events_in(path, rank, "wait")
        assert wait["args"]["for_rank"] == late
        assert call["args"]["waited_us"] == wait["dur"]
        assert call["ts"] + 1e5 < arrival["ts"] < call["ts"] + call["dur"] + 1e5
    if world.rank == 0 and world.size > 1:
        row = capsys.readouterr().err.partition("waited for")[2].splitlines()[2].split()
        assert row[:2] == ["rank", str(late)]
        assert "barrier" in row


def test_ranks_on_one_node_keep_its_clock(world):
    assert len(set(world.allgather(clock.shared_origin(world)).tolist())) == 1


def test_moves_that_nobody_asked_for_are_listed(world, path, capsys):
    a, b = (hp.distribute(matrix(13), layout) for layout in (rows(world), columns(world)))
    with hp.trace(path):
        for _ in range(7):
            _, line = a + b, here()
        a[...] = b
        (a + a).sum(axis=0)
        b.redistribute(a.layout).gather()
    moves = events_in(path, world.rank, "move")
    assert len(moves) == 8 * (world.size > 1)
    if world.rank == 0 and world.size > 1:
        table = capsys.readouterr().err.partition("moves not asked for")[2].splitlines()[2:]
        assert sorted(row.split()[0] for row in table) == ["add", "setitem"]
        (row,) = (row for row in table if " add " in row)
        assert row.split()[1:3] == [Path(line).name, "7"]
        assert "realigned (13, 9) from [None, 'x'] to ['x']" in row


def test_a_long_trace_keeps_its_ends_counts_all_and_takes_no_more_room(world, path, summaries):
    t = hp.zeros(8, rows(world))
    with hp.trace(path, max_events=20, quiet=True):
        t.copy()
        tracemalloc.start()
        for _ in range(3000):
            t + t
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        size = Path(f"{path}.parts/{world.rank}.bin").stat().st_size
        t.round()
    assert names_in(path, world.rank) == ["copy", *["add"] * 18, "round"]
    assert grown < 100_000
    assert size < 400_000
    for summary in summaries:
        assert {key.name: each.count for key, each in summary.of_kind("call")}["add"] == 3000
        assert summary.dropped == 2982 * world.size


def test_a_call_that_outlives_its_place_in_the_timeline_is_kept(world, path, shared_path):
    pipeline, t = hp.Pipeline(shared_path / "work", quiet=True), hp.zeros(8, rows(world))
    pipeline.stage(steps=30)(lambda state: {"sum": t + t})
    with hp.trace(path, max_events=20, quiet=True):
        for _ in range(20):
            t + t
        pipeline.run()
    assert "run" in names_in(path, world.rank)


def test_a_pipeline_shows_its_stages_and_checkpoints(world, path, shared_path, summaries):
    pipeline = hp.Pipeline(shared_path / "work", quiet=True)

    @pipeline.stage
    def fill(state):
        return {"u": hp.numpy.ones(8)}

    with hp.trace(path, quiet=True):
        pipeline.run()
    run, *others = events_in(path, world.rank)
    assert [each["name"] for each in others] == ["resume", "stage fill", "ones", "checkpoint"]
    assert all(run["ts"] < each["ts"] < each["ts"] + each["dur"] < run["ts"] + run["dur"] for each in others)
    for summary in summaries:  # no time is counted twice
        runs = sum(events_in(path, rank)[0]["dur"] for rank in range(world.size))
        assert sum(each.time for _, each in summary.of_kind("call")) == pytest.approx(1000 * runs)


def test_a_running_call_counts_without_the_calls_within_it(world, path):
    seen, t = [], hp.zeros(8, rows(world))

    @hp.fuse
    def outer():
        for _ in range(30):
            hp.fuse(time.sleep)(0.001)
        world.comm.Barrier()
        seen.append(merging.TraceSummary(merging.TraceSettings.read(str(path)), 10**12))
        world.comm.Barrier()

    with hp.trace(path, max_events=20, quiet=True):
        for _ in range(20):
            t + t
        outer()
    times = {key.name: each.time for key, each in seen[0].of_kind("call")}
    since_start = sum(
        10**12 - 1000 * each["ts"]
        for rank in range(world.size)
        for each in events_in(path, rank)
        if each["name"] == "outer"
    )
    assert times["outer"] + times["sleep"] == pytest.approx(since_start, abs=100)


def test_lines_past_the_limit_share_a_row(world, path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_KEYS", 3)
    code = compile("t + t\n" * 10, "made.py", "exec")
    t = hp.zeros(8, rows(world))
    with hp.trace(path, quiet=True):
        exec(code, {"t": t})
    assert names_in(path, world.rank) == ["add"] * 3 + ["others"] * 7


def test_threads_get_lanes_of_their_own(world, path):
    t = hp.zeros(8, rows(world))
    with hp.trace(path, quiet=True):
        (thread := threading.Thread(target=lambda: t + t)).start()
        thread.join()
        t + t
    assert (
        len({each["tid"] for rank in range(world.size) for each in events_in(path, rank)}) == 2 * world.size
    )


@pytest.mark.parametrize("fail", [lambda t: t[99], lambda t: (t.sum(), 1 / 0)], ids=["ours", "the user's"])
def test_an_error_that_is_caught_outside_leaves_the_trace_and_the_group(world, path, fail):
    t = hp.ones(8, rows(world))
    with pytest.raises((IndexError, ZeroDivisionError)) as caught, hp.trace(path, quiet=True):
        fail(t)
    assert t.sum() == 8
    for rank in range(world.size):
        (event,) = events_in(path, rank)
        assert event["args"].get("failed", False) == isinstance(caught.value, IndexError)
    assert not Path(f"{path}.parts").exists()


def test_traces_nest_and_leave_no_mark(world, path, shared_path):
    t, code, signature = hp.zeros(8, rows(world)), hp.save.__code__, inspect.signature(hp.save)
    with hp.trace(path, quiet=True):
        with hp.trace(shared_path / "inner.json", quiet=True):
            t.copy()
            assert inspect.signature(hp.save) == signature
        with pytest.raises(hp.StorageError, match="Another trace"), hp.trace(path):
            pass
        t.round()
    assert names_in(shared_path / "inner.json", world.rank) == ["copy"]
    assert names_in(path, world.rank) == ["trace", "copy", "trace", "trace", "round"]
    assert hp.save.__code__ is code
    assert not hasattr(hp.save, "__wrapped__")


@pytest.mark.parametrize("shortest_event", [10**5, 10**10])
def test_the_picture_shows_the_waiting_where_it_was(world, path, shared_path, monkeypatch, shortest_event):
    monkeypatch.setattr(recorder, "_SHORTEST_WAIT", shortest_event)
    with hp.trace(path, plot=shared_path / "trace.png", quiet=True):
        time.sleep(0.4 * (world.rank == world.size - 1))
        world.barrier()
    image = imread(shared_path / "trace.png")
    is_red = np.isclose(image[..., :3], np.array([0xDD, 0x22, 0x22]) / 255, atol=0.01).all(axis=2)
    long_rows = np.flatnonzero(is_red.mean(axis=1) > 0.25)
    lanes = 1 + np.count_nonzero(np.diff(long_rows) > 1) if long_rows.size else 0
    assert lanes == world.size - 1


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("missing/t.json", {}, FileNotFoundError, "Can't write"),
        (".", {}, IsADirectoryError, "Can't write"),
        ("mine", {}, hp.StorageError, "not from a trace"),
        ("t.json", {"plot": "t.txt"}, hp.ArgumentError, "names no format"),
        ("t.json", {"plot": "missing/t.png"}, hp.StorageError, "Can't write"),
        ("t.png", {"plot": "t.png"}, hp.ArgumentError, "both"),
        ("t.json", {"max_events": 0}, ValueError, "max_events"),
    ],
)
def test_bad_arguments_are_refused_at_the_start(
    world, shared_path, monkeypatch, name, options, error, message
):
    monkeypatch.chdir(shared_path)
    Path("mine.parts/notes").mkdir(parents=True, exist_ok=True)
    with pytest.raises(error, match=message), hp.trace(name, **options):
        pytest.fail("the block ran")
    assert sorted(map(str, Path().rglob("*"))) == ["mine.parts", "mine.parts/notes"]


def test_a_full_disk_ends_the_trace_but_not_the_job(world, path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    t = hp.ones(8, rows(world))
    with hp.trace(path, quiet=True):
        t.copy()
        monkeypatch.setattr("os.pwrite", refuse)
        assert t.sum() == 8
    assert capsys.readouterr().err.count("No space left") == 1
    assert names_in(path, world.rank) == ["copy"]


def test_names_from_the_user_stay_text(world, path, shared_path, capsys):
    odd = '$\\bad$ "[red]\x1b[2J\n'
    fused = hp.fuse(lambda: time.sleep(0.01))
    fused.__name__ = odd
    with hp.trace(path, plot=shared_path / "trace.svg"):
        exec(compile("fused()", odd, "exec"))
    (event,) = events_in(path, world.rank)
    assert (event["name"], event["args"]["line"]) == (odd, f"{odd}:1")
    assert "\x1b" not in capsys.readouterr().err


@pytest.mark.usefixtures("torch")
def test_every_collective_call_in_the_reference_is_marked():
    reference = runpy.run_path(ROOT / "scripts/api_reference.py")
    things = dict(each for title in reference["SECTIONS"] for each in reference["public_objects"](title))
    for name, kind in list(things.items()):
        if inspect.isclass(kind):
            things |= {f"{name}.{inner}": member for inner, member in reference["members"](kind)}
    unmarked = [
        name
        for name, thing in things.items()
        if callable(thing)
        and (reference["parse"](thing).long_description or "").startswith("Collective")
        and inspect.unwrap(thing.__init__ if inspect.isclass(thing) else thing) not in probes._probes
    ]
    assert unmarked == ["hp.world", "hp.trace"]
