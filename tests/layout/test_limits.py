"""Huge plans are answered or refused in a counted number of steps, and damaged layouts get one error."""

import math
import random

import numpy as np
import pytest
from mutations import LAYOUTS, NUMBERS, mutated_json, mutated_text

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.layout.layout import from_json, to_json
from hpcparallel.layout.planner import costs, plans
from hpcparallel.layout.text import parse_layout

SIDE = 10**9


def planned(src, dst, shape=(SIDE, SIDE), **options):
    return hp.plan(shape, parse_layout(src), parse_layout(dst), **options)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(plans, "MAX_STEPS", 20_000)
    monkeypatch.setattr(costs, "_WORK_LIMIT", 100_000)
    monkeypatch.setattr(costs, "_MAX_SAMPLE", 50)


@pytest.mark.parametrize("ranks", [10**6, 10**8])
def test_a_transposition_is_counted_without_listing_peers(ranks):
    plan = planned(f"x={ranks}:x", f"x={ranks}:-,x")
    found = plan.costs("u1")
    assert (found.traffic, found.messages) == (SIDE**2 - SIDE**2 // ranks, ranks * (ranks - 1))
    for listing in (plan.receives, plan.sends):
        with pytest.raises(hp.LayoutError, match="peers"):
            listing(0)


@pytest.mark.parametrize("cut", ["x", "x/cyclic", "x/segments=100+0"])
def test_a_few_ranks_with_elements_are_not_missed_among_many_without(cut):
    found = planned(f"x={10**8}:{cut}", f"x={10**8}:-,{cut}", (100, 100)).costs("u1")
    assert (found.traffic, found.messages, found.exact) == (9900, 9900, True)


def test_sums_over_many_ranks():
    ranks = 10**8
    assert planned(f"x={ranks}:partial=x", f"x={ranks}", 5).costs("u1").traffic == 2 * (ranks - 1) * 5
    assert planned(f"x={ranks}:partial=x", f"x={ranks}:x", 5).costs("u1").messages == (ranks - 1) * 5


def test_cyclic_cuts_without_a_common_factor():
    found = planned("x=1000:x/cyclic=1000", "x=1000:x/cyclic=1001", 10**12).costs("u1")
    assert (found.traffic, found.messages) == (pytest.approx(0.999e12, rel=0.01), 999_000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["8", f"x={10**20}:x", "x=1"], "fewer than 2**63 ranks"),
        (["8", f"x=2@{10**20}-{10**20 + 1}", "x=1"], "below 2**63"),
        (["8", ",".join(f"a{n}=1" for n in range(65)), "x=1"], "64 axes"),
        ([str(10**20), "x=2:x", "x=1"], "extents below 2**63"),
        (["1x" * 64 + "1", "x=2:x", "x=1"], "64 dimensions"),
        (["8", "x=2", "x=1", f"--new-shape={10**4000}x{10**4000}"], "extents below 2**63"),
        (["8", "x=2", "x=1", f"--max-buffer={'9' * 5000}"], "16MiB"),
        (["8", "x=2:x/sizes=" + "1+" * 70_000, "x=1"], "131,072 characters"),
        (["8", f"x=4@0-{10**12},5", "x=1"], "1,048,576"),
        (["8", "x=1", f"x={10**8}@1-{10**8}"], "1,048,576"),
        (["8", "x=1", "x=10000,y=2,z=10000:partial=y"], "1,048,576"),
        (["8", "x=1", f"x={10**8}", "--plot=plan.png"], "1,048,576"),
        ([f"{SIDE}x{SIDE}", f"x={10**8}:-,x", f"x={10**8}:x", "--new-shape=-1"], "peers"),
        (["x".join("4" * 60), "boxes/0=" + ",".join(["1:2"] * 60), "x=1"], "leave a gap"),
        (["8", "x=200000@0-99999,0-99999", "x=1"], "List each rank once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_gets_one_short_error(arguments, words, capsys):
    assert main(["plan", arguments[0], "u1", *arguments[1:]]) == 1
    error = capsys.readouterr().err
    assert words in error
    assert len(error) < 6000


def test_a_fault_of_boxes_is_named_at_its_first_index():
    for seed in range(300):
        rng, shape = random.Random(seed), (3, 2, 3)
        ends = {
            tuple(tuple(sorted(rng.choices(range(n + 1), (3, 1, 1, 3)[-n - 1 :], k=2))) for n in shape)
            for _ in range(5)
        }
        boxes, cover = [tuple(slice(*pair) for pair in box) for box in ends], np.zeros(shape)
        for box in boxes:
            cover[box] += 1
        layout = hp.Layout.from_boxes(dict(enumerate(boxes)))
        if (cover == 1).all():
            assert sum(math.prod(layout.local_shape(shape, rank)) for rank in range(5)) == cover.size
        else:
            with pytest.raises(
                hp.LayoutError, match=rf"index \({str(np.argwhere(cover != 1)[0].tolist())[1:-1]}\)"
            ):
                layout.local_shape(shape, 0)


@pytest.mark.parametrize(
    "description",
    [
        None,
        [],
        {},
        {"ranks": {"range": [-1, 10**18]}, "mesh": [["x", 2]], "cuts": [], "partial": []},
        {"ranks": {"range": [0, 10**20]}, "mesh": [["x", 2]], "cuts": [], "partial": []},
        {"ranks": {"range": [0, 2, 0]}, "boxes": []},
        {"ranks": [0, 0], "boxes": [[[0, 1]], [[0, 2]]]},
        {"ranks": [0], "boxes": [[[4]]]},
        {"ranks": [0], "mesh": [["x", 1]], "cuts": [{"kind": "spiral", "axes": ["x"]}], "partial": []},
    ],
)
def test_json_that_describes_no_layout(description):
    with pytest.raises(hp.LayoutError):
        from_json(description)


def test_a_mutated_layout_is_planned_or_refused():
    answered = 0
    for seed in range(1500):
        rng = random.Random(seed)
        text, other = rng.choice(LAYOUTS), parse_layout(rng.choice(LAYOUTS))
        shape = [12, *rng.choices([12, 5, rng.choice(NUMBERS)], k=2)]
        try:
            if seed % 2:
                layout = parse_layout(mutated_text(rng, text))
            else:
                layout = from_json(mutated_json(rng, to_json(parse_layout(text))))
            assert from_json(to_json(layout)) == layout
            plan = hp.plan(shape, *rng.sample([layout, other], 2), new_shape=rng.choice([None, shape[::-1]]))
            assert plan.costs("u1").traffic >= 0
            answered += all(each.size for each in plan.sends(0) + plan.receives(1))
        except hp.LayoutError:
            continue
    assert answered > 100
