"""Each chunk is read once, by a rank whose shard needs it."""

import itertools

import numpy as np
from random_tensors import seeded

from hpcparallel.layout.runs import interval
from hpcparallel.storage.batching.bands import BandBatches


def borders(rng, extent, count):
    return [0, *sorted(rng.randint(0, extent) for _ in range(count - 1)), extent]


def test_random_chunks_and_shards():
    for rng in seeded(300):
        shape = [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]
        edges = [sorted(set(borders(rng, extent, rng.randint(1, 8)))) for extent in shape]
        chunk, dim = tuple(int(np.diff(each).max()) for each in edges), rng.randrange(len(shape))
        cuts = borders(rng, shape[dim], rng.randint(1, 7))
        bands, reads = (
            BandBatches(tuple(shape), edges, chunk, dim, cuts, rng.randint(1, 200)),
            np.zeros(shape, int),
        )
        for placement, rank in itertools.product(list(bands.rounds()), range(len(cuts) - 1)):
            if (box := placement.box_of(rank)) is not None:
                reads[index := tuple(itertools.starmap(slice, box))] += 1
                assert 0 < reads[index].size <= bands.largest()
                assert all(set(ends) <= set(own) for ends, own in zip(box, edges, strict=True))
                for start, stop in itertools.pairwise(edges[dim]):
                    if box[dim][0] <= start < box[dim][1]:
                        assert max(start, cuts[rank]) < min(stop, cuts[rank + 1])
                assert rank in bands.positions_touching(tuple(interval(end - 1, end) for _, end in box))
        assert (reads == 1).all()


def test_ranks_that_need_the_same_chunks_share_them_evenly():
    bands = BandBatches((100, 40), [range(101), [0, 40]], (1, 40), 1, range(0, 41, 10), 40)
    assert [len(bands.numbers(rank)) for rank in range(4)] == [25] * 4
