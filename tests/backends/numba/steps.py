"""Runs steps on the executor, with no scheduler.

As a program, it takes a folder of pickled plans and saves each one's logits beside it. It imports neither torch nor
pytest, so it starts quickly, and runs under an emulator.
"""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.backends.numba.executor import NumbaExecutor
from pipeline.runtime.batch import single_sequence_step
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.world import World

TOKENS = np.random.default_rng(0).integers(4, 300, 1000).tolist()


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    token_ids: list[int]
    start: int
    block_table: np.ndarray


def open_executor(plan, threads=1):
    plan = replace(plan, launch=replace(plan.launch, threads=threads))
    return NumbaExecutor(LoadContext(plan, plan.engine, Path(plan.stages["build"].path), World(plan.engine.parallel)))


def make_step(chunks, copies=()):
    """Returns a step that asks for the logits of each chunk's last token."""
    query_starts = np.cumsum([0] + [len(chunk.token_ids) for chunk in chunks], dtype=np.int32)
    return single_sequence_step([0], 0, None, long_rope=False, draft=False)._replace(
        token_ids=np.concatenate([chunk.token_ids for chunk in chunks], dtype=np.int32),
        query_starts=query_starts,
        seq_lens=np.array([chunk.start + len(chunk.token_ids) for chunk in chunks], np.int32),
        block_tables=np.array([chunk.block_table for chunk in chunks], np.int32),
        long_rope=np.zeros(len(chunks), bool),
        logit_indices=query_starts[1:] - 1,
        returned_rows=np.arange(len(chunks), dtype=np.int32),
        copies=tuple(copies),
    )


def run_step(executor, chunks, copies=()):
    """Returns a row of logits for each chunk."""
    return executor.launch(make_step(chunks, copies))().logits


def chunked_logits(executor, token_ids, stops):
    """Feeds one sequence in chunks that end at `stops`, and returns the logits of each chunk's last token."""
    block_table = np.arange(-(-len(token_ids) // executor.block_size))
    chunks = [Chunk(token_ids[start:stop], start, block_table) for start, stop in zip([0, *stops], stops, strict=False)]
    return np.vstack([run_step(executor, [chunk]) for chunk in chunks])


def sample_logits(plan):
    """Returns the logits of steps of many sizes, on three threads. The last steps have two chunks of keys."""
    stops = np.cumsum([*range(1, 14), 45, 1, 2]).tolist()
    return chunked_logits(open_executor(plan, threads=3), TOKENS[: stops[-1]], stops)


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1]).glob("*.plan")):
        np.save(file.with_suffix(".npy"), sample_logits(pickle.loads(file.read_bytes())))
