"""save and load of 256 MiB beside their floors: mpiexec -n 2 python scripts/bench/storage.py [FOLDER]"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from cases import Case, check
from timing import Targets, extra_peak_mib, median_seconds

import hpcparallel as hp

world = hp.world()
comm, mesh, case = world.comm, world.mesh("x"), Case((8192, 8192))
rows = hp.from_local(case.block(0, comm.rank, comm.size), hp.Layout(mesh, "x"))
columns = rows.redistribute(hp.Layout(mesh, None, "x"))


def raw_write(path):
    """Like save, it makes a new file that replaces the last."""
    draft = path.with_suffix(".draft")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT)
    offset = int(rows.coords(0)[0]) * rows.local.strides[0]
    if os.pwrite(fd, rows.local, offset) != rows.local.nbytes:
        raise OSError("a short write")
    os.fsync(fd)
    os.close(fd)
    comm.Barrier()
    if comm.rank == 0:
        draft.replace(path)


def hyperslab(path):
    with h5py.File(path) as file:
        return file["t"][columns.index]


def blocked_and_copy_seconds(path):
    pairs = []
    for _ in range(8):
        copy = median_seconds(comm, {"": rows.local.copy}, repeats=1)[""]
        start = time.perf_counter()
        saving = hp.save(path, {"t": rows}, wait=False)
        pairs.append((max(comm.allgather(time.perf_counter() - start)), copy))
        saving.wait()
    return [statistics.median(record) for record in zip(*pairs, strict=True)]


def measure(folder):
    targets, path = Targets(), folder / "t.h5"
    actions = {
        "rows": lambda: hp.save(folder / "rows.h5", {"t": rows}),
        "columns": lambda: hp.save(path, {"t": columns}),
        "raw": lambda: raw_write(folder / "raw"),
    }
    targets.at_most("MiB beside the shard in save", extra_peak_mib(comm, actions["columns"]), 32)
    extra = extra_peak_mib(comm, lambda: hp.load(path, "t", columns.layout)) - columns.local.nbytes / 2**20
    targets.at_most("MiB beside the shard in load", extra, 32)
    seconds = median_seconds(comm, actions, repeats=9)
    targets.ratio("save of rows, over pwrite and fsync", seconds["rows"], seconds["raw"], 1.25)
    targets.ratio("save of columns, over the same", seconds["columns"], seconds["raw"], 1.6)
    actions = {"load": lambda: hp.load(path, "t", columns.layout).local, "h5py": lambda: hyperslab(path)}
    for name, action in actions.items():
        check(name, action(), case.block(1, comm.rank, comm.size))
    targets.ratio("load into columns, over an h5py hyperslab", *median_seconds(comm, actions).values(), 2)
    targets.ratio("Time that wait=False blocks, over a copy", *blocked_and_copy_seconds(path), 1.5)
    check("wait=False", np.asarray(hyperslab(path)), columns.local)
    targets.show(comm)


def main(parent="."):
    folder = Path(world.broadcast(tempfile.mkdtemp(dir=parent) if world.rank == 0 else None))
    try:
        measure(folder)
    finally:
        if world.rank == 0:
            shutil.rmtree(folder)


main(*sys.argv[1:])
