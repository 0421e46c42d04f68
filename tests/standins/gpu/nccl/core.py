"""NCCL over MPI. Ranks meet only if they hold the same id, and each must be on a GPU of its own."""

import ctypes
import secrets
import sys

from tensorrt import device

_by_pointer = {}
_load_library = ctypes.CDLL


class _Library(_load_library):
    """This module also takes the place of libnccl."""

    def __new__(cls, name, *args, **kwargs):
        return sys.modules[__name__] if name == "libnccl.so.2" else super().__new__(cls)


ctypes.CDLL = _Library


class UniqueId:
    def __init__(self, data):
        self.as_bytes = data

    @staticmethod
    def from_bytes(data):
        return UniqueId(data)


def get_version():
    return "stand-in"


def get_unique_id():
    return UniqueId(secrets.token_bytes(128))


class Communicator:
    @staticmethod
    def init(nranks, rank, unique_id):
        from mpi4py import MPI

        self = Communicator()
        self._mpi = MPI.COMM_WORLD.Split(int.from_bytes(unique_id.as_bytes[:3]), rank)
        assert (self._mpi.size, self._mpi.rank) == (nranks, rank), "the ranks do not share one id"
        places = self._mpi.allgather((MPI.Get_processor_name(), device.current()["index"]))
        assert len(set(places)) == nranks, "Duplicate GPU detected"
        self.ptr = id(self)
        _by_pointer[self.ptr] = self._mpi
        return self

    def __del__(self):
        _by_pointer.pop(self.ptr, None)


def ncclAllReduce(source, target, count, dtype, operation, communicator, stream):
    """libnccl's own function, as nccl.h declares it, for float32 sums."""
    assert (dtype, operation) == (7, 0)
    ends = [device.view(end.value, 4 * count.value).view("float32") for end in (source, target)]
    ranks = _by_pointer[communicator.value]
    device.enqueue(stream.value, lambda: ranks.Allreduce(ends[0].copy(), ends[1]))
    return 0


def ncclAllGather(source, target, count, dtype, communicator, stream):
    assert dtype == 7
    ranks = _by_pointer[communicator.value]
    own, whole = device.view(source.value, 4 * count.value), device.view(target.value, 4 * count.value * ranks.size)
    device.enqueue(stream.value, lambda: ranks.Allgather(own, whole))
    return 0
