"""The peak memory that `explain` gives for split models, beside the growth of their processes.

    python scripts/bench/estimates.py [--ranks 2] [--size 1024] [--mode H] [--memory BYTES] [MODEL ...]

The models are by default those in the folder onnx of HPCPARALLEL_TEST_DATA. Each runs twice in a job of its
own. Growth counts from when the model is loaded, and so includes the input.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import memory_mib

import hpcparallel as hp
from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment
from hpcparallel.report import print_table

ALLOWANCE_MIB = 64
UNITS = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


def measure(path, size, mode, memory):
    """Print the largest estimate of a rank and the largest growth, in MiB."""
    import onnx

    world, tensor = hp.world(), onnx.load(path).graph.input[0].type.tensor_type
    shape = [dim.dim_value or size for dim in tensor.shape.dim]
    shape[0] = 1 if len(shape) > 2 else shape[0]
    model = hp.SplitModel(path, mode=mode if len(shape) > 2 else "N", memory=memory)
    sizes = re.findall(r"([\d.,]+) (\w+)$", model.explain(shape).partition("in all:")[2], re.MULTILINE)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib()
    x = hp.full(
        shape, 1, model.input_layout(shape), dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    )
    for _ in range(2):
        model(x)
    growth = world.allreduce(memory_mib("VmHWM") - before, op="max")
    if world.rank == 0:
        print(
            max((float(size.replace(",", "")) * UNITS[unit] for size, unit in sizes), default=np.nan), growth
        )


def compare(arguments):
    rows, options = (
        [],
        [f"--{name}={value}" for name in ("size", "mode", "memory") if (value := vars(arguments)[name])],
    )
    for path in arguments.models or sorted(Path(os.environ["HPCPARALLEL_TEST_DATA"], "onnx").glob("*.onnx")):
        command = [
            find_mpiexec(),
            "-n",
            str(arguments.ranks),
            sys.executable,
            __file__,
            "--rank",
            *options,
            path,
        ]
        printed = subprocess.check_output(command, text=True, env=launch_environment(), timeout=600)
        estimate, growth = map(float, printed.split())
        is_met = growth <= 2 * estimate + ALLOWANCE_MIB and estimate <= 2 * growth + ALLOWANCE_MIB
        verdict = "not known" if np.isnan(estimate) else "met" if is_met else "MISSED"
        rows.append(
            (Path(path).stem, f"{estimate:.0f}", f"{growth:.0f}", f"{growth / estimate:.2f}", verdict)
        )
    columns = (
        "Model",
        "Estimate, MiB",
        "Growth, MiB",
        "Ratio",
        f"Within a factor of 2 and {ALLOWANCE_MIB} MiB",
    )
    print_table(columns, rows, title=f"{arguments.size} x {arguments.size}, {arguments.ranks} ranks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--mode", default="H")
    parser.add_argument("--memory", type=int)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        measure(*arguments.models, arguments.size, arguments.mode, arguments.memory)
    else:
        compare(arguments)
