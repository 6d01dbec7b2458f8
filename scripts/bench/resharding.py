"""Resharding a Llama checkpoint of 2 GiB, beside copying it and a script on the safetensors library.

    mpiexec -n 2 python scripts/bench/resharding.py [FOLDER] [CASE ...]

FOLDER is on the file system to measure, and needs 7 GiB. The sources are in the page cache, and every
contender ends with its files on disk. The ranks share out the files to copy. The script is one process.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import MIB, Targets, median_seconds, memory_mib

import hpcparallel as hp

HIDDEN, INNER, VOCABULARY, LAYERS, HEADS, KV_HEADS = 4096, 11008, 49152, 4, 32, 8

CASES = {
    "split": ({}, {"pp": 2, "tp": 4}),
    "reshard": ({"tp": 8}, {"pp": 2, "tp": 4}),
    "join": ({"tp": 8}, {}),
}


def shapes():
    kv_rows = HIDDEN // HEADS * KV_HEADS
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (kv_rows, HIDDEN) for name in "kv"}
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN)}
    layer |= {"mlp.down_proj": (HIDDEN, INNER), "input_layernorm": (HIDDEN,)}
    layer |= {"post_attention_layernorm": (HIDDEN,)}
    named = {f"model.layers.{at}.{name}": shape for at in range(LAYERS) for name, shape in layer.items()}
    named |= {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN)}
    return {f"{name}.weight": shape for name, shape in (named | {"model.norm": (HIDDEN,)}).items()}


def pattern(folder, mesh):
    return str(folder / "_".join(["model", *(f"{axis}{{{axis}}}" for axis in mesh)])) + ".safetensors"


def cut_axis(name):
    return None if "norm" in name else 1 if "o_proj" in name or "down_proj" in name else 0


def stage_of(name, stages):
    if ".layers." in name:
        return int(name.split(".")[2]) * stages // LAYERS
    return 0 if "embed" in name else stages - 1


def sync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def split_and_save(tensors, folder, mesh):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    stages, shards = mesh.get("pp", 1), mesh.get("tp", 1)
    for pp, tp in np.ndindex(stages, shards):
        own = {
            name: np.ascontiguousarray(whole if axis is None else np.split(whole, shards, axis)[tp])
            for name, whole in tensors.items()
            for axis in [cut_axis(name)]
            if stage_of(name, stages) == pp
        }
        save_file(own, path := pattern(folder, mesh).format(pp=pp, tp=tp))
        sync(path)


def load_and_join(folder, mesh):
    from safetensors.numpy import load_file

    files = [load_file(pattern(folder, mesh).format(tp=tp)) for tp in range(mesh.get("tp", 1))]
    return {
        name: first if axis is None or not mesh else np.concatenate([file[name] for file in files], axis)
        for name, first in files[0].items()
        for axis in [cut_axis(name)]
    }


def convert(src, before, out, after):
    split_and_save(load_and_join(src, before), out, after)


def make_sources(folder, mesh):
    random = np.random.default_rng(0)
    tensors = {n: random.integers(1 << 16, size=s, dtype="u2").view("f2") for n, s in shapes().items()}
    split_and_save(tensors, folder, mesh)
    config = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "hidden_size": HIDDEN}
    (folder / "config.json").write_text(json.dumps(config))


def measure(world, helper, folder, case, targets):
    (before, after), src, out = CASES[case], folder / "in", folder / "out"
    peaks = []

    def on_first(action):
        if world.rank == 0:
            action()
        world.barrier()

    def ours():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        hp.reshard(pattern(src, before), pattern(out, after), src_mesh=before, dst_mesh=after, rules="llama")
        peaks.append(memory_mib("VmHWM"))

    def copy():
        for path in sorted(src.glob("*.safetensors"))[world.rank :: world.size]:
            sync(shutil.copyfile(path, out / path.name))
        world.barrier()

    def script():
        on_first(lambda: helper.submit(convert, src, before, out, after).result())

    def empty():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    on_first(lambda: helper.submit(make_sources, src, before).result())
    size = sum(path.stat().st_size for path in src.iterdir())
    actions = {"ours": ours, "copy": copy, "script": script}
    seconds = median_seconds(world.comm, actions, repeats=3, prepare=lambda: on_first(empty))
    work = f"{case} {size / MIB / 1024:.2f} GiB, {before or 'one file'} to {after or 'one file'}"
    targets.ratio(f"{work}: time / copy with fsync", seconds["ours"], seconds["copy"], 1.5)
    targets.ratio(f"{work}: time / script", seconds["ours"], seconds["script"], 1)
    targets.at_most(f"{work}: a rank's peak MiB", max(world.comm.allgather(max(peaks))), 256, "whole process")
    on_first(lambda: shutil.rmtree(src))


def main():
    world, targets = hp.world(), Targets()
    cases = [word for word in sys.argv[1:] if word in CASES]
    parent = next((word for word in sys.argv[1:] if word not in CASES), None)
    folder = Path(world.broadcast(tempfile.mkdtemp(dir=parent) if world.rank == 0 else None))
    try:
        # Whole models are held in another process, whose heap doesn't count towards a rank's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as helper:
            for case in cases or CASES:
                measure(world, helper, folder, case, targets)
    finally:
        if world.rank == 0:
            shutil.rmtree(folder)
    targets.show(world.comm)


if __name__ == "__main__":
    main()
