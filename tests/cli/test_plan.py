import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.image import imread

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.layout.text import parse_layout
from hpcparallel.report.pictures import new_figure
from hpcparallel.report.plan_picture import draw_layout, traffic_between_groups

ROWS_TO_COLUMNS = ["plan", "64x64", "float32", "x=4:x", "x=4:-,x"]


def test_prints_the_costs_without_loading_mpi():
    check = "import sys; from hpcparallel.cli import main; main(); assert 'mpi4py' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", check, *ROWS_TO_COLUMNS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected in ("12 KiB (gather-then-slice: 48 KiB)", "messages     12", "peak memory", "Alltoall"):
        assert expected in done.stdout


def test_json(capsys):
    arguments = ["64x64", "bfloat16", "x=2:x", "x=4@2-5:x", "--new-shape=-1", "--max-buffer", "1 KiB"]
    assert main(["plan", *arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["new_shape"], result["dtype"], result["exact"]) == ([4096], "bfloat16", True)
    assert (result["traffic"], result["messages"], result["gathered_traffic"]) == (8192, 4, 4 * 8192)
    assert result["peak_memory"] == 4096 + 2048 + 1024
    assert result["calls"] == ["Isend and Irecv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["10", "f4", "x=2:x/sizes=7+4", "x=2"], "covers 11 indices"),
        (["10", "f4", "x=2:y", "x=2"], "In the layout 'x=2:y'"),
        (["ten", "f4", "x=2", "x=2"], "not 'ten'"),
        (["10", "real", "x=2", "x=2"], "not a dtype"),
        (["10", "f8", "x=2", "x=2", "--max-buffer=4"], "can't hold one element"),
        (["10", "f8", "x=2", "x=2", "--max-buffer=lots"], "16MiB"),
        (["10", "f8", "x=2", "x=2", "--plot=missing/plan.png"], "Can't write missing/plan.png"),
    ],
)
def test_bad_arguments_give_a_message(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", *arguments]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["9x40x7", "f4", "x=2,y=2:x,y/cyclic", "boxes/0=:4/6=4:"],
        ["()", "f4", "x=3:partial=x", "x=3"],
        ["0x4", "f4", "x=3:x", "x=2:x", "--new-shape=0"],
    ],
)
def test_plot_writes_a_picture(arguments, tmp_path):
    assert main(["plan", *arguments, "--plot", str(tmp_path / "plan.png")]) == 0
    assert imread(tmp_path / "plan.png").std() > 0


def test_the_picture_labels_each_shard_with_its_holders():
    axes = new_figure(3, 3).subplots()
    draw_layout(axes, parse_layout("x=2,y=2,z=2:x/sizes=6+2,y"), (8, 4), "")
    labels = {text.get_text(): text.get_position() for text in axes.texts}
    assert labels == {"0, 1": (1, 3), "2, 3": (3, 3), "4, 5": (1, 7), "6, 7": (3, 7)}


def test_the_picture_groups_the_traffic_of_many_ranks():
    plan = hp.plan(1280, parse_layout("x=128:x"), parse_layout("x=128@127-0:x"))
    matrix, width, exact = traffic_between_groups(plan)
    assert (width, exact) == (2, True)
    np.testing.assert_array_equal(matrix, 20 * np.eye(64)[::-1])
