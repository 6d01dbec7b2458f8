"""A pipeline whose second step runs the Python text in its argument. Rank N's child makes a file readyN."""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import hpcparallel as hp


def outlast_a_signal():
    Path("ready0").touch()
    while not Path("signalled").exists():
        time.sleep(0.01)


def in_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.apply(outlast_a_signal)


def in_subprocess():
    source = f"import time; open('ready{hp.world().rank}', 'w'); time.sleep(100)"
    subprocess.run([sys.executable, "-c", source], check=True)


def count(state):
    if state.step == 1:
        exec(sys.argv[1], globals() | {"world": hp.world()})
    return {"steps": [*state.get("steps", []), state.step]}


if __name__ == "__main__":
    pipe = hp.Pipeline("work", every_seconds=0)
    pipe.stage(count, steps=3)
    assert pipe.run()["steps"] == [0, 1, 2]
