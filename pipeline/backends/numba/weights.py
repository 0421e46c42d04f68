"""Maps one rank's packed weights into memory. Nothing is copied, so replicas on a host share the pages."""

import mmap
from pathlib import Path

import msgspec
import numpy as np

from pipeline.backends.numba.allocation import advise_huge_pages
from pipeline.backends.numba.formats import INDEX_FILE, WEIGHTS_FILE, StoredArray, WeightIndex
from pipeline.models.tensors import numpy_dtype
from pipeline.spec.base import Array


class MappedWeights:
    """One rank's weights, by their names in the checkpoint."""

    def __init__(self, rank_dir: Path) -> None:
        index = msgspec.json.decode((rank_dir / INDEX_FILE).read_bytes(), type=WeightIndex)
        with (rank_dir / WEIGHTS_FILE).open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        advise_huge_pages(self._mapping)
        self.matrices = index.matrices
        self.tensors = {name: self.view(stored) for name, stored in index.tensors.items()}

    def view(self, stored: StoredArray) -> Array:
        """Returns a stored array, as a read-only view of the file."""
        return np.ndarray(stored.shape, numpy_dtype(stored.dtype), self._mapping, stored.offset)
