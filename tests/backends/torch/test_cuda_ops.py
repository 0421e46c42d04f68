"""The GPU's operations and padded steps, in Triton's interpreter, against the plain operators."""

from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.backends.torch import executor
from pipeline.backends.torch.batch import BatchShape
from pipeline.backends.torch.cuda_ops import CudaOps
from pipeline.backends.torch.graphs import CudaGraphs
from pipeline.kernels import attention
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import PagedStep, SamplingParams
from pipeline.runtime.world import World
from tests.kernels.without_gpu import interpreted
from tests.tiny import EVERY_FAMILY

BLOCK_TABLES = np.array([[3, 1], [0, 2]], np.int32)


def greedy_step(token_ids, seq_lens):
    starts = np.cumsum([0, *map(len, token_ids)], dtype=np.int32)
    zeros, ones = np.zeros(2, np.int32), np.ones(2, np.float32)
    sampling = SamplingParams(0 * ones, zeros, ones, 0 * ones, zeros.astype(np.int64), zeros, {})
    flat = np.concatenate(token_ids, dtype=np.int32)
    rows = np.arange(2, dtype=np.int32)
    return PagedStep(flat, starts, np.array(seq_lens), BLOCK_TABLES, zeros.astype(bool), starts[1:] - 1, sampling, rows)


def logits_of_two_steps(plan, *, overlapped):
    """Returns the logits of a prompt beside a short one, and then of the tokens that were drawn for them."""
    loading = LoadContext(plan, plan.engine, Path(plan.stages["build"].path), World(plan.engine.parallel))
    loaded = executor.TorchExecutor(loading)
    first = loaded.launch(greedy_step([range(5, 24), [7, 8]], [19, 2]))()
    next_ids = [[-1], [-2]] if overlapped else first.token_ids[:, None]
    return np.stack([first.logits, loaded.launch(greedy_step(next_ids, [20, 3]))().logits])


@pytest.mark.long
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_kernels_on_padded_steps_give_the_plain_operators_logits(name, family, cli, monkeypatch):
    words = [f"model.source={family(name).path}", "backend=torch", "hardware=cpu", "launch.threads=1"]
    words += ["prompts.text=a", "generation.max_new_tokens=2"]
    cli("build", *words)
    plan = pipeline.plan(words)
    expected = logits_of_two_steps(plan, overlapped=False)

    monkeypatch.setattr(executor, "_ops_type", lambda device: CudaOps)
    monkeypatch.setattr(CudaGraphs, "find", lambda self, needed: (BatchShape(*(count + 1 for count in needed)), None))
    monkeypatch.setattr(attention, "_MAX_SPLITS", 1)  # the interpreter takes its time over each program
    with interpreted():
        actual = logits_of_two_steps(plan, overlapped=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_step_takes_the_smallest_graph_with_room_for_it():
    graphs = CudaGraphs(max_decode_tokens=20, max_tokens=2048, max_prefill_tiles=lambda tokens: tokens // 4)
    graphs._graphs = dict.fromkeys(graphs._decode_shapes + graphs._mixed_shapes, "graph")
    assert graphs.find(BatchShape(3, 3, 0)) == (BatchShape(4, 4, 0), "graph")
    assert graphs.find(BatchShape(17, 17, 0)) == (BatchShape(20, 20, 0), "graph")
    assert graphs.find(BatchShape(130, 2, 8)) == (BatchShape(192, 20, 48), "graph")
    for too_large in (BatchShape(21, 21, 0), BatchShape(513, 1, 32), BatchShape(40, 21, 2)):
        assert graphs.find(too_large) == (too_large, None)
