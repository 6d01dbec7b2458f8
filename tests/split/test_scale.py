"""Large planes, large jobs and small budgets."""

import numpy as np
import onnxruntime
import pytest
from memory_use import peak_bytes
from networks import Net, assert_close, assert_same_result, chain, noise, one_process, totals, unet

import hpcparallel as hp
from hpcparallel.split.graph.nodes import Graph
from hpcparallel.split.planning.auto_mode import schedule_for
from hpcparallel.split.planning.receptive_field import ReceptiveField
from hpcparallel.split.planning.settings import Settings
from hpcparallel.split.planning.tracing import Trace
from hpcparallel.split.value_info import ValueInfo


@pytest.mark.parametrize("norm", [Net.batch_norm, Net.instance_norm])
def test_a_rank_plans_only_its_own_part(monkeypatch, norm):
    graph, steps, step = Graph(unet(2, norm=norm)), [], ReceptiveField.step
    monkeypatch.setattr(ReceptiveField, "step", lambda *arguments: steps.append(step(*arguments)))

    def planning(ranks):
        steps.clear()
        trace = Trace(graph, {"x": ValueInfo((1, 1, 64 * ranks, 64), np.dtype("f4"))})
        schedule = schedule_for(trace, Settings("H", (1,) * ranks, None, None, 1 << 30))
        rank, peers = ranks // 3, set()
        for piece in range(len(schedule.pieces)):
            for name, dim in schedule.fetches(piece):
                halo = schedule.halo(piece, name, dim, schedule.placements(name))
                for move in halo.moves if halo else ():
                    peers.update(each.peer - rank for each in (*move.sends(rank), *move.receives(rank)))
        assert peers == {-1, 1}
        return len(steps)

    assert planning(2**16) < 3 * planning(2**6)


@pytest.mark.mpi
def test_a_plane_that_exceeds_the_memory_is_computed_in_tiles(world, monkeypatch):
    net, x = chain([1, 32, 1], (3, 3, 3)), noise(1, 1, 2 * world.size, 96, 96)
    (expected,), budget, fed = one_process(net, x), 1 << 20, []
    assert 32 * x[0, 0, 0].nbytes > budget
    run = onnxruntime.InferenceSession.run

    def watched(session, names, feeds, *options):
        fed.extend(feeds.values())
        return run(session, names, feeds, *options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    assert_close(hp.SplitModel(net, memory=budget)(x).gather(), expected)
    assert 32 * max(array.nbytes for array in fed) < budget
    assert max(array.shape[3] for array in fed) < 96


@pytest.mark.mpi
def test_a_normalised_model_holds_little_more_than_its_estimate(world):
    """This counts the tensors between pieces. Those within a piece are ONNX Runtime's."""
    model, shape = (
        hp.SplitModel(unet(2, width=16, norm=Net.instance_norm), memory=12 << 20),
        (1, 1, 128 * world.size, 256),
    )
    x = hp.full(shape, 1, model.input_layout(shape), dtype="f4")
    model(x)
    _, peak = peak_bytes(lambda: model(x))
    assert peak < float(totals(world, model.explain(shape))[2].removesuffix(" MiB")) * 2**20 <= 12 << 20


@pytest.mark.mpi
def test_an_estimate_above_the_memory_warns():
    net, x = chain([3, 4]), noise(1, 3, 64, 64)
    with pytest.warns(
        UserWarning, match=r"need about [\d.]+ KiB for this input, but may use 1000 B"
    ) as caught:
        assert_same_result(hp.SplitModel(net, memory=1000), one_process(net, x), x)
    assert [each.filename.endswith("networks.py") for each in caught] == [True]


@pytest.mark.mpi
@pytest.mark.parametrize("op", ["NonZero", "Det"])
def test_an_estimate_that_is_not_known_is_not_given(world, op):
    net, x = Net(), noise(1, 3, 5, 5)
    proto = net.model(net.op(op, net.input(x.shape)))
    text = hp.SplitModel(proto).explain(x.shape)
    assert totals(world, text)[2] == "unknown"
    assert f'The memory that {op} "' in text
    with pytest.warns(UserWarning, match=f"(?s){op}.* is not known.*more than its 1 GiB"):
        hp.SplitModel(proto, memory=1 << 30)(x)
