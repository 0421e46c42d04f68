"""The NCCL communicator of one pipeline stage, in the form that TensorRT takes."""

import ctypes

from nccl import core as nccl

from pipeline.errors import Failed
from pipeline.runtime.world import World

_CAPSULE_NAME = b"ncclComm_t"  # a capsule keeps only a pointer to its name
_NCCL_FLOAT32 = 7


class Communicator:
    """This rank's NCCL communicator. It must outlive every context that is given its `capsule`."""

    def __init__(self, world: World, tp_rank: int) -> None:
        """Joins the stage's NCCL communicator. Every rank of the stage must call this at the same point."""
        own_id = bytes(nccl.get_unique_id().as_bytes) if tp_rank == 0 else None
        unique_id = nccl.UniqueId.from_bytes(world.stage_broadcast(own_id))
        self._nccl = nccl.Communicator.init(world.layout.tp, tp_rank, unique_id)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        self.capsule = new_capsule(self._nccl.ptr, _CAPSULE_NAME, None)
        # nccl4py has loaded this library. Its own collectives take arrays, not addresses, and import PyTorch.
        self._library = ctypes.CDLL("libnccl.so.2")

    def all_gather(self, source: int, target: int, count: int, stream: int) -> None:
        """Enqueues a copy of every rank's `count` float32 values to `target`, in the order of the ranks."""
        address = ctypes.c_void_p
        status = self._library.ncclAllGather(
            address(source),
            address(target),
            ctypes.c_size_t(count),
            _NCCL_FLOAT32,
            address(self._nccl.ptr),
            address(stream),
        )
        if status:
            raise Failed(f"ncclAllGather failed with status {status}. Run again with NCCL_DEBUG=WARN for the cause.")
