"""The part of a CPU rank's memory that does not depend on its backend."""

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.text import MIB

_MPI_BYTES = 18 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 700


def mpi_and_tokenizer_bytes(engine: EngineSpec, shard: Shard) -> int:
    """Returns what MPI, if there are several ranks, and the tokenizer, on rank 0, add to the rank's process."""
    total = 0
    if engine.parallel.world_size > 1:
        total += _MPI_BYTES
    if engine.tokenizer and shard.rank == 0:
        total += _TOKENIZER_BYTES_PER_TOKEN * engine.model.vocab_size
    return total
