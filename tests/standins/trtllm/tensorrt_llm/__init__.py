"""A stand-in for TensorRT-LLM 1.2.1 that runs on a CPU.

It knows only upstream's flags, fields and tensor names, rewrites limits and fails where upstream does, and computes
from the files that it is given. It shares no code with the package under test.
"""

from importlib.metadata import version

__version__ = version("tensorrt_llm")


def mpi_comm():
    from mpi4py import MPI

    if MPI.get_vendor()[0] != "Open MPI":
        raise ImportError("libmpi.so.40 is Open MPI's, and another MPI is already loaded")
    return MPI.COMM_WORLD


def mpi_rank():
    return mpi_comm().rank


def __getattr__(name):
    """Lazily, so that the builder does without torch."""
    if name not in ("LLM", "SamplingParams"):
        raise AttributeError(name)
    from tensorrt_llm import llmapi

    return getattr(llmapi, name)
