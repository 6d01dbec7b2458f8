import pickle
from pathlib import Path

import hpcparallel as hp

MESH = hp.Mesh({"x": 2, "y": 2})
PLANS = [
    hp.plan((8, 6), hp.Layout(MESH, "x", partial="y"), hp.Layout(MESH, None, hp.Cyclic("x"))),
    hp.plan((8, 6), hp.Layout(MESH, "x"), hp.Layout(hp.Mesh({"z": 3}), "z"), new_shape=(6, 8)),
]


def check(loaded):
    assert loaded == PLANS
    for plan, expected in zip(loaded, PLANS, strict=True):
        assert plan.explain() == expected.explain()
        assert plan.sends(2) == expected.sends(2) != []


def test_plans_survive_pickling():
    check(pickle.loads(pickle.dumps(PLANS)))


def test_plans_pickled_with_the_old_module_names_still_load():
    check(pickle.loads(Path(__file__).with_name("old_plans.pickle").read_bytes()))
