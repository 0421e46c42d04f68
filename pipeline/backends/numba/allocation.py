"""Allocates the memory for activations and the KV cache."""

import math
import mmap
from contextlib import suppress

import numpy as np

from pipeline.spec.base import Array


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Asks for huge pages, with which reading through memory misses the TLB far less often."""
    with suppress(OSError):  # the kernel was built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)


def lazy_zeros(*shape: int, huge_pages: bool = False) -> Array:
    """Returns float32 zeros that start at a cache line, and take memory only where they are written."""
    mapping = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    if huge_pages:
        advise_huge_pages(mapping)
    return np.frombuffer(mapping, np.float32).reshape(shape)
