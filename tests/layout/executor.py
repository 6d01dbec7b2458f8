"""Runs a plan for all ranks in one process, with NumPy in place of MPI."""

import numpy as np
from hypothesis import strategies as st

from hpcparallel.layout.planner.move import Call, Summation
from hpcparallel.layout.shapes import c_strides

RANDOMS = st.randoms(use_true_random=True)
RANK_COUNTS = st.sampled_from([1, 2, 3, 4, 4, 6, 6, 7, 8, 8, 12, 16, 24, 64])
FEW_RANKS = RANK_COUNTS.filter(lambda ranks: ranks < 64)
UNSET = -(10**9)


def positions(views, size):
    """Return the flat indices that the views cover, in order."""
    parts = [np.empty(0, int)]
    for offset, shape, strides in views:
        places = np.array(offset)
        for extent, stride in zip(shape, strides, strict=True):
            places = np.add.outer(places, stride * np.arange(extent))
        parts.append(places.ravel())
    found = np.concatenate(parts)
    assert ((found >= 0) & (found < size)).all(), "a view reaches outside its shard"
    return found


def pack(move, transfer, shard):
    strides = c_strides(move.index_map.source_shape(shard.shape))
    message = shard.ravel()[positions(transfer.source_views(strides), shard.size)]
    assert message.size == transfer.size
    return message


def unpack(move, transfer, message, shard):
    places = positions(transfer.target_views(c_strides(move.index_map.target_shape(shard.shape))), shard.size)
    flat = shard.reshape(-1)
    assert len(set(places.tolist())) == message.size == transfer.size
    assert (flat[places] == UNSET).all(), "an element arrives twice"
    flat[places] = message


def blank_targets(move):
    return {rank: np.full(move.target.local_shape(rank), UNSET) for rank in move.target.mesh.ranks}


def by_messages(move, shards, ranks):
    """Run a move as messages. Each rank uses only its own transfers, as in a real job."""
    results, in_flight = blank_targets(move), {}
    for rank in ranks:
        for transfer in move.sends(rank):
            assert transfer.size > 0
            assert transfer.peer != rank
            assert (rank, transfer.peer) not in in_flight
            in_flight[rank, transfer.peer] = transfer, pack(move, transfer, shards[rank])
    for rank in ranks:
        if (kept := move.keeps(rank)).size:
            unpack(move, kept, pack(move, kept, shards[rank]), results[rank])
        for transfer in move.receives(rank):
            sent, message = in_flight.pop((transfer.peer, rank))
            assert sent.products == transfer.products
            unpack(move, transfer, message, results[rank])
    assert not in_flight, "a message is never received"
    return results


def by_collective(move, shards):
    """Run a move as its MPI collective along each mesh line, and check that it fits that collective."""
    call, submeshes = move.collective
    results = blank_targets(move)
    assert set(move.source.mesh.ranks) | set(results) == set(submeshes.mesh.ranks)
    for rank, result in results.items():
        line = submeshes.members(rank)
        assert len(line) == submeshes.size > 1
        assert line[submeshes.position(rank)] == rank
        senders = list(move.source.mesh.ranks) if call is Call.Bcast else line
        assert call is not Call.Bcast or len(senders) == 1
        transfers = [move.between(sender, rank, sender) for sender in senders]
        if call in (Call.Bcast, Call.Allgather, Call.Allreduce):
            assert all(transfer.size == shards[transfer.peer].size for transfer in transfers)
        if call in (Call.Alltoall, Call.Reduce_scatter):
            given = [pack(move, move.between(rank, peer, peer), shards[rank]) for peer in line]
            assert sum(part.size for part in given) == shards[rank].size
        messages = [pack(move, transfer, shards[transfer.peer]) for transfer in transfers]
        if isinstance(move, Summation):
            assert all(transfer.products == transfers[0].products for transfer in transfers)
            unpack(move, transfers[0], sum(messages), result)
        else:
            for transfer, message in zip(transfers, messages, strict=True):
                unpack(move, transfer, message, result)
        exchanged = {transfer.peer for transfer in move.receives(rank)}
        assert exchanged <= set(senders), "the plan names a peer that the call doesn't have"
    return results


def execute(plan, shards, ranks):
    """Return the target shards. A collective move is run both as a collective and as messages."""
    for move in plan.steps:
        if isinstance(move, Summation):
            shards = by_collective(move, shards)
            continue
        results = by_messages(move, shards, ranks)
        if move.collective:
            for rank, result in by_collective(move, shards).items():
                np.testing.assert_array_equal(result, results[rank], strict=True)
        shards = results
    return shards


def shards_of(described, whole):
    return {rank: np.array(whole[described.index(rank)]) for rank in described.ranks}


def assert_shards(results, described, whole):
    for rank in described.ranks:
        expected = np.array(whole[described.index(rank)])
        np.testing.assert_array_equal(results[rank], expected, strict=True, err_msg=f"rank {rank}")


def traffic(plan, ranks):
    """Return the element counts from each sender (row) to each receiver (column). Both ends must agree."""
    sent, received = np.zeros((2, ranks, ranks), np.int64)
    for rank in range(ranks):
        for transfer in plan.sends(rank):
            sent[rank, transfer.peer] += transfer.size
        for transfer in plan.receives(rank):
            received[transfer.peer, rank] += transfer.size
    np.testing.assert_array_equal(sent, received)
    return sent


def calls(plan):
    return [move.collective.call.name if move.collective else None for move in plan.steps]
