"""Train a small convolutional network to denoise one image that is cut over the ranks.

    mpiexec -n 4 python scripts/examples/train_denoiser.py

It needs the torch extra, and writes denoiser.h5. Run it again, on any rank count, to resume or to add steps.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import hpcparallel as hp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=256, help="pixels along each edge")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
parser.add_argument(
    "--out", type=Path, default=Path("denoiser"), help="the folder for results and checkpoints"
)
args = parser.parse_args()

world = hp.world()
tiles = hp.Layout(world.mesh("y", "x"), None, "y", "x")  # channels, rows, columns


class TiledConv2d(torch.nn.Conv2d):
    """A convolution of this rank's tile. The neighbours' pixels take the place of its padding."""

    def forward(self, tile):
        reach, shape = self.kernel_size[0] // 2, (self.in_channels, args.size, args.size)
        return super().forward(hp.torch.pad_halo(tile, shape, tiles, (0, reach, reach)))


torch.manual_seed(0)  # Every rank starts with the same weights.
model = torch.nn.Sequential(
    TiledConv2d(1, 8, 5), torch.nn.Tanh(), TiledConv2d(8, 8, 3), torch.nn.Tanh(), TiledConv2d(8, 1, 3)
).to(getattr(torch, args.dtype))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
pipe = hp.Pipeline(args.out / "checkpoints", params={"size": args.size, "dtype": args.dtype})


def rings(_, row, column):
    return np.sin(40 * np.hypot(row / args.size - 0.4, column / args.size - 0.6)) / 2


def trained():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pipe.stage
def start(state):
    clean = hp.fromfunction(rings, (1, args.size, args.size), tiles, args.dtype)
    noise = hp.random.default_rng(1).normal(0, 0.3, clean.shape, layout=tiles)
    return {"clean": clean, "noisy": clean + noise.astype(args.dtype), "losses": [], **trained()}


@pipe.stage(layouts={"clean": tiles, "noisy": tiles}, steps=args.steps)
def train(state):
    model.load_state_dict(state["model"])  # After a restart, these come from the checkpoint.
    optimizer.load_state_dict(state["optimizer"])
    clean, noisy = hp.torch.as_tensor(state["clean"]), hp.torch.as_tensor(state["noisy"])
    loss = (model(noisy) - clean).square().sum() / args.size**2  # The ranks' losses add up to the mean.
    optimizer.zero_grad()
    loss.backward()
    hp.torch.allreduce_gradients(model)
    optimizer.step()
    return {"losses": [*state["losses"], world.allreduce(loss.item())], **trained()}


state = pipe.run()
images = {name: state[name] for name in ("clean", "noisy")}
hp.save(args.out / "denoiser.h5", {**state["model"], **images, "losses": np.array(state["losses"])})
if world.rank == 0:
    first, last = state["losses"][0], state["losses"][-1]
    print(f"The mean squared error fell from {first:.4f} to {last:.4f}. The weights are in {args.out}.")
