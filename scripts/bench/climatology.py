"""The climatology on 2 ranks, beside xarray alone and with Dask: python scripts/bench/climatology.py

It needs the xarray extra, and dask, distributed and flox. Each contender runs in processes of its own. Its
time is from opening the 24 files to having the results, and leaves out imports and the start of workers.
"""

import contextlib
import itertools
import json
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xarray as xr
from timing import Targets, memory_mib

import hpcparallel as hp
from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment
from hpcparallel.report import print_table

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "climatology.py"))
analyse, REPEATS = EXAMPLE["analyse"], 3
CHUNKS = {
    "a file": {"time": -1, "lat": -1, "lon": -1},
    "half a file": {"time": -1, "lat": 180, "lon": -1},
    "a quarter": {"time": -1, "lat": 180, "lon": 360},
}


def with_ranks(paths):
    world = hp.world()
    world.barrier()
    start = time.perf_counter()
    result = hp.gather_dataset(analyse(hp.open_dataset(paths, split="lat", concat_dim="time").sst), root=0)
    seconds, peak = world.allreduce([time.perf_counter() - start, memory_mib("VmHWM")], op="max")
    return result, seconds, peak


def with_xarray(paths, flox):
    start = time.perf_counter()
    with xr.set_options(use_flox=flox):
        result = analyse(xr.concat([xr.open_dataset(path, cache=False) for path in paths], "time").sst)
    return result, time.perf_counter() - start, memory_mib("VmHWM")


def with_dask(paths, flox, chunks, persists, has_workers):
    from distributed import Client

    workers = Client(n_workers=2, threads_per_worker=1, dashboard_address=None) if has_workers else None
    with workers or contextlib.nullcontext(), xr.set_options(use_flox=flox):
        start = time.perf_counter()
        sst = xr.open_mfdataset(paths, chunks=CHUNKS[chunks], combine="nested", concat_dim="time").sst
        result = analyse(sst.persist() if persists else sst).compute()
        return result, time.perf_counter() - start, None


def run_one(folder, kind, *settings):
    result, *figures = globals()[f"with_{kind}"](sorted(folder.glob("sst_*.nc")), *settings)
    if result is not None:
        result.to_netcdf(folder / "result.nc")
        print(json.dumps(figures))


def measure(folder, contender):
    """Run a contender, and check its result against plain xarray's. Return its time and its peak."""
    launcher = [find_mpiexec(), "-n", "2"] if contender[0] == "ranks" else []
    command = [*launcher, sys.executable, __file__, str(folder), json.dumps(contender)]
    environment = launch_environment() | {"OPENBLAS_NUM_THREADS": "2" if contender[0] == "xarray" else "1"}
    job = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=900)
    if not (expected := folder / "expected.nc").exists():
        (folder / "result.nc").rename(expected)
    else:
        xr.testing.assert_allclose(
            xr.load_dataset(folder / "result.nc"), xr.load_dataset(expected), atol=1e-9
        )
    return json.loads(job.stdout)


def main():
    both = (False, True)
    plain = [("xarray", flox) for flox in both]
    dask = [("dask", *settings) for settings in itertools.product(both, CHUNKS, both, both)]
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        for number in range(24):
            EXAMPLE["write_month"](folder, number, 360)
        trials = {contender: measure(folder, contender)[0] for contender in plain + dask}
        rows = [(*each, *[""] * (5 - len(each)), f"{seconds:.1f}") for each, seconds in trials.items()]
        print_table(("Trial", "flox", "Chunk", "persist", "Workers", "Seconds"), rows)
        records = {each: [] for each in (("ranks",), min(plain, key=trials.get), min(dask, key=trials.get))}
        for seed in range(REPEATS):
            for contender in random.Random(seed).sample(list(records), len(records)):
                records[contender].append(measure(folder, contender))
    ours, alone, dasks = (statistics.median(seconds for seconds, _ in each) for each in records.values())
    our_peak, their_peak = (max(peak for _, peak in each) for each in list(records.values())[:2])
    targets = Targets()
    targets.at_least("Speed-up over one process", alone / ours, 1.3, f"{ours:.2f} s against {alone:.2f} s")
    targets.at_least("Speed-up over Dask at its best", dasks / ours, 1, f"against {dasks:.2f} s")
    detail = f"{our_peak:.0f} MiB against {their_peak:.0f} MiB"
    targets.at_most("A rank's peak over the one process's", our_peak / their_peak, 0.6, detail)
    targets.show()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_one(Path(sys.argv[1]), *json.loads(sys.argv[2]))
    else:
        main()
