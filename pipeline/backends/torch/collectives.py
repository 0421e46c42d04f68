"""What passes between the ranks of one engine.

The ranks of a pipeline stage form a torch.distributed group: NCCL on GPUs, gloo on a CPU. Hidden states go from one
stage to the next through host memory and MPI.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.world import World
from pipeline.spec.launch import Launch
from pipeline.system.network import address_towards, interface_with

_LOOPBACK = "127.0.0.1"
# The supervisor ends a stalled job and names the cause. A timeout here would blame a rank that was only waiting.
_TIMEOUT = timedelta(days=7)


class Collectives:
    """This rank's communication with the others.

    Every rank must create one at the same point, and only one: a draft model uses its target's.
    """

    def __init__(self, loading: LoadContext, device: torch.device) -> None:
        self._world = loading.world
        self._tp = loading.engine.parallel.tp
        if self._tp > 1:
            store = open_store(self._world, loading.plan.launch)
            with self.waiting():
                join_stage(store, self._world, device)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sums a contiguous tensor in place over the ranks of this stage. It can be captured in a CUDA graph."""
        if self._tp > 1:
            with self.waiting():
                dist.all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns each rank's [rows, n] side by side, as [rows, tp * n]. It can be captured in a CUDA graph."""
        if self._tp == 1:
            return tensor
        with self.waiting():
            return gather_columns(tensor)

    def send_next(self, tensor: torch.Tensor) -> None:
        """Hands the tensor to this rank's peer in the next stage."""
        with self.waiting():
            on_host = tensor.contiguous().cpu()
        self._world.send_next(on_host.view(torch.uint8).numpy())

    def receive(self, tensor: torch.Tensor) -> None:
        """Fills the tensor with what this rank's peer in the previous stage sent."""
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._world.receive(on_host.view(torch.uint8).numpy())
        tensor.copy_(on_host, non_blocking=True)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks this rank as waiting, if tp > 1, so that the supervisor blames a stall in the block on another rank.

        NCCL's calls return at once, so a GPU's rank waits for the others wherever it waits for its stream.
        """
        was_waiting = self._world.waiting
        self._world.waiting = was_waiting or self._tp > 1
        try:
            yield
        finally:
            self._world.waiting = was_waiting


def gather_columns(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensors of all the ranks in this process's group, joined along their last axis."""
    parts = tensor.new_empty((dist.get_world_size(), *tensor.shape)).unbind()
    dist.all_gather(list(parts), tensor.contiguous())
    return torch.cat(parts, dim=-1)


def open_store(world: World, launch: Launch) -> dist.Store:
    """Returns the rendezvous store of this pipeline stage. Every rank must call this at the same point.

    It also chooses the network interface, through GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, where those are unset.
    """
    tp = world.layout.tp
    stage, tp_rank = divmod(world.rank, tp)
    stage_ranks_on_host = [rank for rank in world.gather_on_host(world.rank) if rank // tp == stage]
    if len(stage_ranks_on_host) == tp:
        address = host_name = _LOOPBACK
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    else:  # NCCL chooses for itself, since it prefers a fast network to the one that the hosts' names lead to
        address, host_name = address_towards(launch.peers)
    interface = interface_with(address)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    if tp_rank > 0:
        return dist.TCPStore(*world.stage_broadcast(None), timeout=_TIMEOUT)
    # TCPStore's own socket would listen on every interface. The kernel picks a free port, so replicas never clash.
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(host_name, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())
    world.stage_broadcast((host_name, port))
    return store


def join_stage(store: dist.Store, world: World, device: torch.device) -> None:
    """Makes the ranks of this pipeline stage the default group of torch.distributed."""
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=world.rank % world.layout.tp,
        world_size=world.layout.tp,
        timeout=_TIMEOUT,
        device_id=device if on_gpu else None,  # NCCL then connects at once, and not in the middle of a capture
    )
