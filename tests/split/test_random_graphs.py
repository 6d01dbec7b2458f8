"""Seeded random graphs, in every mode, with random rates, tiles and chain lengths."""

import numpy as np
import pytest
from networks import assert_close, in_columns, one_process, outputs_of
from random_networks import LOCAL, NORMALIZED, RandomNet

import hpcparallel as hp

pytestmark = pytest.mark.mpi

CUT_DIMS = {"N": 0, "H": 2, "W": -1, "CIN": 1, "COUT": 1}


def check(world, monkeypatch, seed, modes, kinds=LOCAL):
    net = RandomNet(seed, layers=2 + seed % 5, kinds=kinds)
    expected = one_process(net.onnx, net.x)
    for mode in modes:
        options = {
            "mode": mode,
            "tile": net.pick(None, None, 1, 2, 5),
            "max_chain": net.pick(None, 1, 2),
            "rates": net.pick(None, net.rng.integers(1, 5, world.size).tolist()),
        }
        in_columns(monkeypatch, columns := net.pick((), tuple(net.rng.integers(1, 4, 4).tolist())))
        options["tile"] = None if columns else options["tile"]
        note, model = f"seed {seed}, {options}, {columns}", hp.SplitModel(net.onnx, **options)
        layout = hp.Layout(world.mesh("x"), *[None] * net.pick(*range(net.x.ndim)), "x")
        results = outputs_of(model, hp.distribute(net.x, net.pick(layout, model.input_layout(net.x.shape))))
        assert "layout changes: none" in model.explain(net.x.shape), note
        for result, whole in zip(results, expected, strict=True):
            assert_close(result.gather(), whole, note, 1e-5 if kinds is LOCAL else 1e-4)
            if kinds is LOCAL and mode in CUT_DIMS and not options["rates"]:
                share = np.array_split(whole, world.size, CUT_DIMS[mode])[world.rank]
                assert result.local.shape == share.shape, note


@pytest.mark.parametrize("case", range(8))
def test_a_random_graph_equals_one_process_and_stays_cut(world, monkeypatch, case):
    others = ("N", "W", "CIN", "COUT", "auto", None)
    kinds = LOCAL if case % 3 else NORMALIZED
    check(world, monkeypatch, 100 * world.size + case, ["H", others[(case + world.size) % 6]], kinds)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [LOCAL, NORMALIZED], ids=["local", "normalized"])
def test_many_random_graphs_in_every_mode(world, monkeypatch, kinds):
    for case in range(60):
        check(world, monkeypatch, 1000 * world.size + case, [*CUT_DIMS, "auto", None], kinds)


@pytest.mark.parametrize("kind", ["convolve", "transpose", "pool", "pad", "resize", "tile", "crop"])
def test_each_kind_of_layer_one_row_at_a_time(world, kind):
    net = RandomNet(world.size, layers=2, kinds=[kind])
    results = outputs_of(hp.SplitModel(net.onnx, tile=1), net.x)
    for result, whole in zip(results, one_process(net.onnx, net.x), strict=True):
        assert_close(result.gather(), whole)
