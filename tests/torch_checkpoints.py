"""Checkpoints that PyTorch writes. As a script, it saves distributed ones from 4 processes over gloo."""

import json
import os
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

RANKS = 4
CONFIG = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}


def as_array(tensor):
    """Return a tensor's values as PyTorch resolves them, in any dtype."""
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    data = plain.reshape(-1).view(torch.uint8).numpy()
    return data.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def flattened(state):
    """Return the tensors of a state dict, under the names that torch.distributed.checkpoint gives them."""
    import torch
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return {name: value for name, value in flatten_state_dict(state)[0].items() if torch.is_tensor(value)}


def read_all(path):
    """Return every tensor as hpcparallel's readers give it, with no MPI."""
    from hpcparallel.storage.batching.tiles import whole_box
    from hpcparallel.storage.formats import list_tensors, open_tensor

    found = {}
    for name in list_tensors(str(path)):
        with open_tensor(str(path), name) as stored:
            found[name] = stored.read(whole_box(stored.shape), np.empty(stored.info().nbytes, np.uint8))
    return found


def save_in_chunks(folder, tensors, rows, **options):
    """Save a distributed checkpoint from one process, with each tensor in chunks of so many rows."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import metadata, planner

    def items():
        for name, whole in tensors.items():
            properties = metadata.TensorProperties(whole.dtype)
            for at, part in enumerate(whole.split(rows)):
                start = torch.Size([at * rows] + [0] * (whole.ndim - 1))
                chunk = metadata.ChunkStorageMetadata(start, part.shape)
                data = planner.TensorWriteData(chunk, properties, whole.shape)
                index = metadata.MetadataIndex(name, start)
                yield planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    class InChunks(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            return planner.SavePlan(list(items()), planner_data=self.mappings)

        def resolve_data(self, item):
            return tensors[item.index.fqn][item.index.offset[0] :][:rows].clone()

    save_alone(folder, tensors, InChunks(), **options)


def save_alone(folder, state, planner=None, **options):
    """Save a distributed checkpoint without a process group."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)


def _trained(mesh, tp_mesh=None):
    """Return the state of a model and its Adam after a step of FSDP2."""
    import torch
    from torch import nn
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12 if tp_mesh else 10), nn.ReLU(), nn.Linear(12 if tp_mesh else 10, 2))
    if tp_mesh:
        parallelize_module(model, tp_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.randn(5, 7)).square().sum().backward()
    optimizer.step()
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)) | {"epoch": 3}


def _placed(line, grid):
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def cut(shape, mesh, *placements, dtype=torch.float32):
        whole = torch.arange(np.prod(shape)).reshape(shape).to(dtype)
        return distribute_tensor(whole, mesh, placements)

    return {
        "uneven": cut((10, 3), line, Shard(0), dtype=torch.bfloat16),
        "empty_shards": cut((2, 5), line, Shard(0)),
        "columns": cut((11, 13), line, Shard(1), dtype=torch.int64),
        "blocks": cut((7, 5, 3), grid, Shard(0), Shard(2)),
        "twice": cut((11, 2), grid, Shard(0), Shard(0)),
        "replicas": cut((5, 7), grid, Replicate(), Shard(1)),
        "whole": torch.arange(6.0),
        "scalar": torch.tensor(2.5),
        "nothing": torch.zeros(0, 3),
    }


def _llama(line):
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    shapes = {"model.embed_tokens.weight": (13, 6), "model.layers.0.self_attn.o_proj.weight": (6, 6)}
    shapes |= {"model.norm.weight": (6,), "lm_head.weight": (13, 6)}
    return {name: distribute_tensor(torch.randn(shape), line, [Shard(0)]) for name, shape in shapes.items()}


def _save_all(rank, folder):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save(name, state, writer=dcp.FileSystemWriter, **options):
        dcp.save(state, storage_writer=writer(str(folder / name), **options))
        whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in flattened(state).items()}
        if rank == 0:
            torch.save(whole, folder / f"{name}.expected")

    placed, hugging_face = (
        _placed(line, grid),
        {"writer": dcp.HuggingFaceStorageWriter, "save_distributed": True},
    )
    save("fsdp", _trained(line))
    save("fsdp_over_tp", _trained(grid["dp"], grid["tp"]), thread_count=2)
    save("hsdp", _trained(grid), single_file_per_rank=False)
    save("dtensor", placed | {"transposed": torch.arange(15.0).reshape(3, 5).T})
    save("llama", _llama(line))
    save("sharded", placed, **hugging_face)
    parts = {name: 1 + at % 2 for at, name in enumerate(placed)}
    save("sharded_in_parts", placed, fqn_to_index_mapping=parts, **hugging_face)
    save("consolidated", _llama(line), enable_consolidation=True, **hugging_face)
    dcp.save(placed, checkpoint_id=folder / "each_rank", use_collectives=False)
    if rank == 0:
        torch.save({"w": placed["uneven"]}, folder / "dtensor.pt")
        (folder / "llama/config.json").write_text(json.dumps(CONFIG))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Importing takes most of the time, so do that once and fork.
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.tensor.parallel
    import torch.multiprocessing

    torch.optim.Adam([torch.zeros(1)])
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(_save_all, (Path(sys.argv[1]),), RANKS, start_method="fork")
