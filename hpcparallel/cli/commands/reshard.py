"""Cut a model's checkpoint for another mesh, in bounded memory.

  hpcparallel reshard -n 4 --rules llama --src-mesh tp=8 --dst-mesh pp=2,tp=4 \\
      'in/tp{tp}.safetensors' 'out/pp{pp}_tp{tp}.safetensors'

SRC and DST are each a safetensors or HDF5 file, a Hugging Face folder, or a pattern that names
one for each position of its mesh. A side without a mesh is unsharded. SRC may also be a PyTorch
state dict (.pt or .bin) or a torch.distributed.checkpoint folder, which needs no mesh: see
docs/pytorch-checkpoints.md. With a MindSpore strategy file as its rules, a side is a folder of
rank_N folders, and needs no mesh.
"""

import argparse

from ...comm import world
from ...layout.planner.costs import show_bytes
from ...layout.text import parse_mesh
from ...report import print_table
from ..arguments import byte_count

USES_RANKS = True


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="the checkpoint, which is never changed")
    add("dst", metavar="DST", help="where the new one goes")
    add("--src-mesh", metavar="AXES", help="such as tp=8")
    add("--dst-mesh", metavar="AXES", help="such as pp=2,tp=4")
    add(
        "--rules",
        help="llama, qwen3, gemma2, phi3, mixtral, gpt2 or a TOML file (default: by the config's model_type)",
    )
    for side in ("src", "dst"):
        options = f"--{side}-rules", f"--{side}-strategy"
        add(
            *options, metavar="FILE", help=f"rules, or a MindSpore strategy (.json), for {side.upper()} alone"
        )
    add("--select", metavar="KEY", help="only this part of a nested checkpoint, such as model")
    add("--config", metavar="FILE", help="the model's config.json (default: the one beside the sources)")
    add("--heads", type=int, metavar="N", help="attention heads (default: from the config)")
    add("--kv-heads", type=int, metavar="N", help="key-value heads (default: from the config)")
    add(
        "--max-file-size",
        metavar="SIZE",
        help="of the files in a target folder, such as 100MB (default: 5GiB)",
    )
    add("--max-buffer", metavar="SIZE", help="each rank's buffer (default: 32MiB)")
    add("--dry-run", action="store_true", help="check the headers, and print what would be written")
    add("--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> None:
    from ...storage.resharding import reshard

    summary = reshard(
        arguments.src,
        arguments.dst,
        src_mesh=None if arguments.src_mesh is None else parse_mesh(arguments.src_mesh),
        dst_mesh=None if arguments.dst_mesh is None else parse_mesh(arguments.dst_mesh),
        rules=arguments.rules,
        src_rules=arguments.src_rules,
        dst_rules=arguments.dst_rules,
        select=arguments.select,
        config=arguments.config,
        heads=arguments.heads,
        kv_heads=arguments.kv_heads,
        max_file_size=byte_count(arguments.max_file_size, "--max-file-size"),
        dry_run=arguments.dry_run,
        progress=not arguments.quiet,
        max_buffer=byte_count(arguments.max_buffer, "--max-buffer"),
    )
    if world().rank != 0:
        return
    if arguments.dry_run:
        print_table(["tensor", "dtype", "shape", "first shard", "files"], summary.tensors)
        print()
    total = show_bytes(sum(file.nbytes for file in summary.files))
    print_table(
        ["file", "tensors", "size"],
        [(file.path, file.tensors or "", show_bytes(file.nbytes)) for file in summary.files],
        title=f"{'Would write' if arguments.dry_run else 'Wrote'} {total}:",
    )
    for path in summary.removed:
        print(
            f"{'Would remove' if arguments.dry_run else 'Removed'} {path}, a part of the model it replaces."
        )
