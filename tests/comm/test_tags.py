"""With few tags, each is soon reused. A message must still match only its own receive."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from owner_map import numbered

import hpcparallel as hp
from hpcparallel.comm.runtime import tags

pytestmark = pytest.mark.mpi


@pytest.fixture
def group(world, monkeypatch):
    """A group with 4 tags for halos, channels and prepared moves, and 10 for messages."""
    if world.size == 1:
        pytest.skip("needs two ranks")
    monkeypatch.setattr(tags, "MAX_TAGS", 20)
    with hp.Group(world.comm) as made:
        yield made


def slabs(group):
    return hp.Layout(group.mesh("x"), "x")


def test_a_channel_keeps_its_tag_while_halos_come_and_go(group):
    channel, whole = group.channel([0], [1]), numbered((4 * group.size, 3))
    t = hp.distribute(whole, slabs(group), group=group)
    for step in range(11):
        if group.rank == 0:
            channel.put(hp.full((1, 3), -step, slabs(channel.group), whole.dtype, group=channel.group))
        assert_array_equal(
            t.map(lambda block: block[:-2, 1:-1], halo=1, boundary="wrap").gather(), np.roll(whole, 1, 0)
        )
        if group.rank == 1:
            assert_array_equal(next(channel).local, np.full((1, 3), -step))


def test_a_tag_that_one_rank_still_holds_is_skipped_by_all(group):
    whole = numbered((4 * group.size, 3))
    t = hp.distribute(whole, slabs(group), group=group)
    early = (t + 1000).with_halo((1, 0), boundary="wrap")
    update = None if group.rank == 0 else early.update_halo(wait=False)
    early = early if group.rank == 0 else None
    for _ in range(9):
        h = t.with_halo((1, 0), boundary="wrap")
        assert_array_equal(h.padded[0], whole[4 * group.rank - 1])
    (update or early.update_halo()).wait()


def test_too_many_open_at_once_are_refused_on_all_ranks(group):
    t = hp.zeros((9, 3), slabs(group), group=group)
    held = [hp.Redistribution(t, t.layout) for _ in range(4)]
    with pytest.raises(hp.ArgumentError, match="has 4 halos, channels and prepared moves"):
        t.with_halo(1)
    held.pop().close()
    assert t.with_halo(1).sum() == 0


@pytest.mark.parametrize("eager", [False, True])
def test_a_pending_message_keeps_its_tag_while_others_pass(group, eager):
    """MPI may finish sending a small tensor long before it is received."""

    def value(number):
        return [np.full(500, number)] * 10 if eager else np.full(5000, number)

    if group.rank == 0:
        pending = group.isend(value(-1), 1, tag=1)
        for number in range(25):
            group.send(value(number), 1)
        pending.wait()
    elif group.rank == 1:
        for number in range(25):
            assert_array_equal(group.recv(0), value(number))
        assert_array_equal(group.recv(0, tag=1), value(-1))


def test_a_sender_that_has_no_tag_left_waits_for_one(group):
    if group.rank == 0:
        for sending in [group.isend(np.full(5000, number), 1) for number in range(25)]:
            sending.wait()
    elif group.rank == 1:
        for number in range(25):
            assert_array_equal(group.recv(0), np.full(5000, number))
