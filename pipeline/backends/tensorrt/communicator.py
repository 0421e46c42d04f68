"""The NCCL communicator of one pipeline stage, in the form that TensorRT takes."""

import ctypes

from nccl import core as nccl

from pipeline.errors import Failed
from pipeline.runtime.world import World

_CAPSULE_NAME = b"ncclComm_t"  # a capsule keeps only a pointer to its name
_NCCL_FLOAT32 = 7


class Communicator:
    """It must outlive every context that is given its `capsule`."""

    def __init__(self, world: World, tp_rank: int) -> None:
        shared = world.stage_broadcast(None if tp_rank else bytes(nccl.get_unique_id().as_bytes))
        self._nccl = nccl.Communicator.init(world.layout.tp, tp_rank, nccl.UniqueId.from_bytes(shared))
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        self.capsule = signature(("PyCapsule_New", ctypes.pythonapi))(self._nccl.ptr, _CAPSULE_NAME, None)
        # nccl4py has loaded this library. Its own collectives take arrays, not addresses, and import PyTorch.
        self._library = ctypes.CDLL("libnccl.so.2")

    def all_gather(self, source: int, target: int, count: int, stream: int) -> None:
        """Puts on the stream a copy of every rank's `count` float32 values to `target`, in the order of the ranks."""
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
