"""PyTorch's own process group, on the ranks of an MPI job."""

import os
import socket

import torch
import torch.distributed
from torch.distributed.tensor import init_device_mesh


def start_gloo(comm):
    """Return a DeviceMesh. DTensor's CPU back end is gloo, which always uses TCP."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = comm.bcast(free.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    comm.Barrier()
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", rank=comm.rank, world_size=comm.size)
    return init_device_mesh("cpu", (comm.size,))
