import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from jobs import wait_for
from numpy.testing import assert_array_equal

import hpcparallel as hp
from hpcparallel.comm.exchange import messages
from hpcparallel.comm.messaging import matching, wire
from hpcparallel.comm.runtime.liveness import ExitDetector
from hpcparallel.comm.runtime.mpi import MPI

pytestmark = pytest.mark.mpi

MIB = 1 << 20


@pytest.fixture
def ring(world):
    yield (world.rank + 1) % world.size, (world.rank - 1) % world.size
    world.barrier()


def test_values_of_every_size_arrive_in_order(world, ring):
    after, before = ring
    large = np.arange(MIB, dtype="f8")
    values = [np.array(2.5), np.zeros((0, 3), "i1"), large, None, large[::-3], np.ones(3, ml_dtypes.bfloat16)]
    first = world.irecv(before)
    sendings = [world.isend(value, after) for value in values]
    received = [first.wait()] + [world.recv(before) for _ in values[1:]]
    for sending in sendings:
        sending.wait()
    for got, sent in zip(received, values, strict=True):
        assert_array_equal(got, sent, strict=True)
    assert received[0].flags.writeable


def test_both_ranks_may_send_large_values_first(world, ring):
    after, before = ring
    receiving = world.irecv(before)
    world.send(np.full(MIB, world.rank), after)
    assert_array_equal(receiving.wait(), np.full(MIB, before))


def test_a_collective_advances_a_posted_receive(world, ring):
    receiving = world.irecv(0) if world.rank == world.size - 1 else None
    if world.rank == 0:
        world.send(np.ones(MIB), world.size - 1)
    world.barrier()
    assert receiving is None or receiving.wait().sum() == MIB


@pytest.mark.parametrize("length", [3, 50_000])
def test_out_takes_the_data_and_a_mismatch_keeps_the_message(world, ring, length):
    after, before = ring
    sent = {"a": np.arange(length), "b": [np.float32(2), np.ones((2, 2))]}
    sending = world.isend(sent, after, tag=7)
    short = {"a": np.zeros(length - 1, int), "b": [None, np.zeros((2, 2))]}
    with pytest.raises(hp.MismatchError, match=rf"out\['a'\] is a int64 array of shape \({length - 1},\)"):
        world.recv(before, tag=7, out=short)
    assert not short["a"].any()
    out = {"a": np.zeros(2 * length, int)[::2], "b": [None, np.zeros((2, 2))]}
    got = world.recv(before, tag=7, out=out)
    sending.wait()
    assert got["a"] is out["a"]
    assert_array_equal(out["a"], sent["a"])
    assert (got["b"][0], out["b"][1].sum()) == (2, 4)


def test_tags_sort_messages_and_any_takes_every_source(world, ring):
    world.send("low", 0, tag=1)
    world.send(world.rank, 0, tag=2**40)
    if world.rank == 0:
        assert sorted(world.recv(hp.ANY, tag=2**40) for _ in range(world.size)) == list(range(world.size))
        assert [world.recv(rank, tag=1) for rank in range(world.size)] == ["low"] * world.size


def test_a_timed_out_receive_consumes_nothing(world, ring):
    after, before = ring
    with pytest.raises(hp.WaitTimeoutError, match=f"tag 3 .rank {before}"):
        world.recv(before, tag=3, timeout=0.01)
    world.barrier()
    world.send("late", after, tag=3)
    assert world.recv(before, tag=3) == "late"


@pytest.mark.parametrize("nbytes", [63, 64, 65, 200])
def test_a_message_past_the_largest_chunk_is_cut(world, ring, monkeypatch, nbytes):
    monkeypatch.setattr(wire, "MAX_INLINE", 0)
    monkeypatch.setattr(messages, "MAX_CHUNK", 64)
    after, before = ring
    receiving = world.irecv(before)
    world.send(np.arange(nbytes, dtype="u1"), after)
    assert_array_equal(receiving.wait(), np.arange(nbytes, dtype="u1"), strict=True)


def test_bad_values_are_refused_at_the_sender(world):
    cycle = []
    cycle.append(cycle)
    for value, words in [
        (np.array([None]), "pickles"),
        ({1}, "set"),
        (cycle, "nested"),
        (np.ma.zeros(2), "mask"),
    ]:
        with pytest.raises(hp.Error, match=words):
            world.send(value, 0)
    with pytest.raises(hp.ArgumentError, match="dst is -1"):
        world.send(1, -1)
    with pytest.raises(hp.ArgumentError, match="tag"):
        world.send(1, 0, tag=-1)


@pytest.fixture
def callers(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    yield world.size - 1
    world.barrier()


def test_a_server_survives_what_its_handlers_raise(world, callers):
    if world.rank == 0:
        world.serve({"add": lambda a, b: a + b, "divide": lambda n: 1 // n, "odd": object})
        return
    with pytest.raises(ZeroDivisionError, match=r"(?s)failed on rank 0.*Traceback.*1 // n") as caught:
        world.call(0, "divide", 0)
    assert isinstance(caught.value, hp.RemoteError)
    with pytest.raises(hp.UnknownNameError, match=r"\['add', 'divide', 'odd'\]"):
        world.call(0, "subtract")
    with pytest.raises(hp.RemoteError, match="never pickles"):
        world.call(0, "odd")
    futures = [world.icall(0, "add", np.arange(20_000), step) for step in range(3)]
    for step in (2, 0, 1):
        assert_array_equal(futures[step].result(), np.arange(20_000) + step)
    world.disconnect(0)


def test_a_late_reply_is_not_the_next_calls(world, callers):
    if world.rank == 0:
        world.serve({"echo": lambda value, pause: time.sleep(pause) or value}, callers=[1])
    elif world.rank == 1:
        with pytest.raises(hp.WaitTimeoutError, match="reply to 'echo'"):
            world.call(0, "echo", np.zeros(50_000), 0.3, timeout=0.01)
        assert world.call(0, "echo", "second", 0) == "second"
        world.disconnect(0)


def test_an_idle_server_sleeps(world, callers, monkeypatch):
    if world.rank == 0:
        naps, sleep = [], time.sleep
        monkeypatch.setattr(time, "sleep", lambda seconds: naps.append(seconds) or sleep(seconds))
        world.serve({}, callers=[1])
        assert naps
    elif world.rank == 1:
        time.sleep(0.6)
        world.disconnect(0)


def test_a_channel_delivers_each_value_once(world, callers):
    producers, consumers = range(0, world.size, 2), range(1, world.size, 2)
    channel, taken = world.channel(producers, consumers, depth=2), []
    if world.rank in producers:
        reused = np.empty(9000, int)
        with channel:
            for step in range(9):
                reused[:] = 100 * world.rank + step
                channel.put(reused)
    else:
        taken = [int(value.mean()) for value in channel]
    everything = world.allgather(np.array(taken, int)).tolist()
    assert sorted(everything) == [100 * rank + step for rank in producers for step in range(9)]


def test_a_full_channel_holds_its_producer_back(world, callers):
    channel = world.channel([0], [1], depth=2)
    if world.rank == 0:
        channel.put(0)
        channel.put(1)
        with pytest.raises(hp.WaitTimeoutError, match="room in a channel"):
            channel.put(2, timeout=0.05)
    world.barrier()
    if world.rank == 0:
        channel.put(3)
        channel.close()
    elif world.rank == 1:
        assert list(channel) == [0, 1, 3]


def test_a_channel_carries_tensors_between_layouts(world, callers):
    producers, consumers = list(range(world.size // 2)), list(range(world.size // 2, world.size))
    columns = hp.Layout(hp.Mesh({"y": len(consumers)}, ranks=consumers), None, "y")
    channel, whole = (
        world.channel(producers, consumers, layout=columns),
        np.arange(211 * 101).reshape(211, 101),
    )
    if world.rank in producers:
        t = hp.distribute(whole, hp.Layout(channel.group.mesh("x"), "x"), group=channel.group)
        with channel:
            for _ in range(6):
                channel.put(t)
                t.local += 1
    else:
        for step, t in zip(range(6), channel, strict=True):
            assert_array_equal(t.local, np.array_split(whole + step, len(consumers), 1)[channel.group.rank])
            assert_array_equal(t.gather(), whole + step)


def test_closing_an_end_harms_no_other_channel(world, callers):
    def carry(channel):
        if world.rank == 0:
            channel.put(hp.full((3,), 7, hp.Layout(channel.group.mesh("x"), "x"), group=channel.group))
        else:
            assert next(channel).sum() == 21

    first, second = (world.channel([0], range(1, world.size)) for _ in range(2))
    first.group.close()
    carry(second)
    carry(world.channel([0], range(1, world.size)))


def test_closing_a_group_counts_the_values_left_in_its_channels(world, callers):
    group = hp.Group(world.comm)
    channel = group.channel([0], [1])
    for number in range(3) if world.rank == 0 else ():
        channel.put(number)
    if world.rank == 1:
        assert next(channel) == 0
    with pytest.raises(hp.MessageError, match="2 values put into channels were never taken"):
        group.close()
    group.close()


def test_receives_match_in_the_order_they_were_posted(world, ring):
    after, before = ring
    sources = [before, hp.ANY, before, hp.ANY, hp.ANY, before] * 50
    receivings = [world.irecv(source, tag=9) for source in sources]
    assert receivings.pop(2).cancel()
    world.barrier()
    for number in range(len(receivings)):
        world.send(number, after, tag=9)
    assert [receiving.wait() for receiving in receivings[::-1]] == list(range(len(receivings)))[::-1]


def test_a_match_looks_at_few_receives_however_many_are_posted():
    class Sources(list):
        looks = 0

        def __contains__(self, rank):
            Sources.looks += 1
            return True

    class Receive:
        tag, sources = 0, Sources()

    posted, receives = matching.Posted(), [Receive() for _ in range(32_000)]
    for receive in receives:
        posted.add(receive)
    assert [posted.take_first(0, 1) for _ in receives] == receives
    assert Sources.looks == len(receives)


def test_threads_with_groups_of_their_own(world, ring):
    after, before = ring

    def talk(group):
        for step in range(40):
            value = np.full((9000, 2), step)[:, :: 1 + step % 2]
            receiving, sending = group.irecv(before), group.isend(value + world.rank, after)
            assert_array_equal(receiving.wait(), value + before)
            sending.wait()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with hp.Group(world.comm) as first, hp.Group(world.comm) as second, ThreadPoolExecutor(2) as threads:
            list(threads.map(talk, (first, second)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("count", "nbytes"), [(1, 8 << 10), (200, 32 << 10), (1, 3 * MIB)])
def test_a_timeout_holds_while_the_sender_sleeps(world, callers, shared_path, count, nbytes):
    """The sender makes no MPI call until the receiver is back from each of its receives, or has timed out."""
    values = [np.full(2 * nbytes, number, "u1")[::2] for number in range(count)]
    if world.rank == 0:
        sendings = [world.isend(value, 1) for value in values]
        wait_for((shared_path / "back").exists, 20)
        for sending in sendings:
            sending.wait()
    elif world.rank == 1:
        time.sleep(0.1)
        got = []
        with contextlib.suppress(hp.WaitTimeoutError):
            while len(got) < count:
                got.append(world.recv(0, timeout=0.1))
        (shared_path / "back").touch()
        assert_array_equal(got + [world.recv(0) for _ in values[len(got) :]], values)


def test_a_wait_for_anyone_asks_one_rank_at_a_time_whether_it_has_ended(world, callers, monkeypatch):
    if world.rank == 0:
        asked, has_ended = set(), ExitDetector.has_ended
        monkeypatch.setattr(
            ExitDetector, "has_ended", lambda *given: asked.add(given[2]) or has_ended(*given)
        )
        with pytest.raises(hp.WaitTimeoutError):
            world.recv(hp.ANY, tag=77, timeout=0.8)
        assert len(asked) == 1


def test_the_users_own_requests_advance_while_we_wait(world, callers):
    data = np.arange(MIB)
    if world.rank == 0:
        gapped = MPI.INT64_T.Create_vector(MIB // 2, 1, 2).Commit()
        request = world.comm.Isend([data, 1, gapped], 1)
        world.barrier()
        request.Wait()
        gapped.Free()
        return
    if world.rank == 1:
        world.comm.Recv(got := np.empty(MIB // 2, np.int64), 0)
        assert_array_equal(got, data[::2])
    world.barrier()
