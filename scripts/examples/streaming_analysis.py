"""A simulation on some ranks streams its frames to analysis on the others, and both work at once.

    mpiexec -n 6 python scripts/examples/streaming_analysis.py

It writes analysis.h5. Run it again, on any rank count from 2 up, to resume or to add steps.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

import hpcparallel as hp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=512, help="cells along each edge")
parser.add_argument("--steps", type=int, default=10, help="each streams 8 frames")
parser.add_argument(
    "--out", type=Path, default=Path("streaming"), help="the folder for results and checkpoints"
)
args = parser.parse_args()

FRAMES_IN_STEP = 8

world = hp.world()
if world.size < 2:
    parser.error("it needs a rank to simulate and one to analyse: start at least 2 ranks")
simulators, analysts = range(world.size * 2 // 3), range(world.size * 2 // 3, world.size)
rows = hp.Layout(hp.Mesh({"x": len(simulators)}), "x")
columns = hp.Layout(hp.Mesh({"x": len(analysts)}, ranks=analysts), None, "x")

pipe = hp.Pipeline(args.out / "checkpoints", params={"size": args.size})


@pipe.stage
def start(state):
    u = hp.fromfunction(lambda i, j: (i * j % 7).astype(float), (args.size, args.size), rows)
    return {"u": u, "contrast": []}


@pipe.stage(layouts={"u": rows}, steps=args.steps)
def simulate(state):
    u, measured = state["u"], None
    frames = world.channel(simulators, analysts, depth=2, layout=columns)
    if world.rank in simulators:
        # The same shard, as a tensor of the simulators alone: its calls don't wait for the analysts.
        field = hp.from_local(u.local, rows, shape=u.shape, group=frames.group)
        with frames:
            for _ in range(FRAMES_IN_STEP):
                field.map(lambda block: ndimage.uniform_filter(block, 3), halo=1, boundary="wrap", out=field)
                frames.put(field)
    else:
        measured = [float(frame.std()) for frame in frames]
    return {"u": u, "contrast": state["contrast"] + world.broadcast(measured, root=analysts[0])}


contrast = np.array(pipe.run()["contrast"])
hp.save(args.out / "analysis.h5", {"contrast": contrast})
if world.rank == 0:
    print(f"Over {len(contrast)} frames the contrast fell from {contrast[0]:.4f} to {contrast[-1]:.4f}.")
