"""Zarr save and load of 256 MiB beside zarr-python: mpiexec -n 2 python scripts/bench/zarr_stores.py [FOLDER]

zarr-python runs in one process, with threads on both cores. It has our chunks and codecs, and like `save` it
writes a new store, syncs it, and replaces the last.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from cases import check
from timing import Targets, median_seconds

import hpcparallel as hp

world = hp.world()
comm, rows = world.comm, hp.Layout(world.mesh("x"), "x")
whole = np.random.default_rng(0).normal(280, 9, (8192, 8192)).round(1).astype("f4")
tensor = hp.distribute(whole, rows)


def alone(action):
    """Run `action` on rank 0 with both cores. The other rank sleeps, as in a barrier it would spin."""
    if comm.rank == 0:
        action()
    done = comm.Ibarrier()
    while not done.Test():
        time.sleep(0.001)


def sync(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def zarr_save(path, like):
    draft, old = path.with_suffix(".draft"), path.with_suffix(".old")
    settings = {
        "chunks": like.chunks,
        "compressors": like.compressors,
        "config": {"write_empty_chunks": True},
    }
    zarr.create_array(draft, name="t", shape=whole.shape, dtype=whole.dtype, **settings)[...] = whole
    for each in [*draft.rglob("*"), draft]:
        sync(each)
    if path.exists():
        path.rename(old)
    draft.rename(path)
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def measure(folder, compression, targets):
    ours, theirs, name = folder / "ours.zarr", folder / "theirs.zarr", compression or "no compression"

    def save():
        hp.save(ours, {"t": tensor}, compression=compression)

    save()
    like = zarr.open_array(ours / "t")
    actions = {"ours": save, "theirs": lambda: alone(lambda: zarr_save(theirs, like))}
    targets.ratio(f"save, {name}", *median_seconds(comm, actions, repeats=9).values(), 1)
    check("save", like[tensor.index], tensor.local)
    check("load", hp.load(theirs, "t", rows).local, tensor.local)
    actions = {
        "ours": lambda: hp.load(ours, "t", rows),
        "theirs": lambda: alone(lambda: zarr.open_array(ours / "t", mode="r")[...]),
    }
    targets.ratio(f"load, {name}", *median_seconds(comm, actions).values(), 1)


def main(parent="."):
    folder, targets = (
        Path(world.broadcast(tempfile.mkdtemp(dir=parent) if world.rank == 0 else None)),
        Targets(),
    )
    try:
        for compression in (None, "zstd"):
            measure(folder, compression, targets)
    finally:
        if world.rank == 0:
            shutil.rmtree(folder)
    targets.show(comm)


main(*sys.argv[1:])
