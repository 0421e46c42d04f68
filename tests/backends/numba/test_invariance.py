"""A token's logits have the same bits however its step is made up."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import pipeline
from pipeline.backends import get_backend
from pipeline.runtime.step import BlockCopy
from pipeline.runtime.world import World
from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation
from tests.backends.numba.engines import built, matrix_formats, with_outliers
from tests.backends.numba.steps import TOKENS, Chunk, assert_same_bits, chunked_logits, open_executor, run_step
from tests.properties import seeded
from tests.tiny import VARIED, native

LENGTH = 300  # three chunks of keys
SHARED = 150  # the sequences have so many tokens in common
SEQUENCES = [TOKENS[:SHARED] + TOKENS[start : start + LENGTH - SHARED] for start in (200, 400, 600, 800)]
LIMITS = ["limits.max_batch_size=4", "limits.max_seq_len=320", "limits.kv_cache_tokens=1280"]
DTYPES = ["float32", "int8", "int4"]


class RandomSchedule:
    """Feeds sequences to an executor in random steps, as a scheduler with prefix reuse and speculation might."""

    def __init__(self, executor, num_seqs, rng):
        self._executor = executor
        self._rng = rng
        self._block_tables = rng.permutation(executor.num_blocks).reshape(len(SEQUENCES), -1)
        self._num_cached = [0] * num_seqs

    def run(self):
        """Yields a sequence's index, a position and its logits, for the end of each chunk."""
        while unfinished := [seq for seq, count in enumerate(self._num_cached) if count < LENGTH]:
            seqs = self._rng.permutation(unfinished)[: self._rng.integers(1, 5)]
            copies = [copy for seq in seqs for copy in self._reuse_prefix(seq)]
            chunks = [self._next_chunk(seq, self._executor.max_step_tokens // len(seqs)) for seq in seqs]
            if self._rng.random() < 0.3:
                run_step(self._executor, [self._rejected_draft(chunk) for chunk in chunks], copies)
            for seq, chunk, logits in zip(seqs, chunks, run_step(self._executor, chunks, copies), strict=True):
                self._num_cached[seq] += len(chunk.token_ids)
                yield seq, self._num_cached[seq] - 1, logits

    def _reuse_prefix(self, seq):
        """Lets a new sequence share the first one's whole blocks, and returns the copy of any part of a block."""
        if self._num_cached[seq]:
            return []
        self._num_cached[seq] = min(self._num_cached[0], SHARED)
        num_blocks, num_left = divmod(self._num_cached[seq], self._executor.block_size)
        tables = self._block_tables
        tables[seq, :num_blocks] = tables[0, :num_blocks]
        return [BlockCopy(tables[0, num_blocks], tables[seq, num_blocks], 0, num_left)]

    def _next_chunk(self, seq, max_tokens):
        start = self._num_cached[seq]
        size = self._rng.integers(1, self._rng.choice([1, 4, 14, max_tokens]) + 1)
        return Chunk(SEQUENCES[seq][start : start + size], start, self._block_tables[seq])

    def _rejected_draft(self, chunk):
        """Returns wrong tokens, which leave stale keys and values in the cache."""
        size = min(self._rng.integers(1, 12), LENGTH - chunk.start)
        return chunk._replace(token_ids=TOKENS[-size:])


def assert_invariant(plan, num_examples):
    alone = open_executor(plan)
    expected = [chunked_logits(alone, token_ids, range(1, LENGTH + 1)) for token_ids in SEQUENCES]
    executors = [open_executor(plan, threads) for threads in (1, 2, 3, 5)]

    @seeded(num_examples)
    @given(st.integers(1, len(SEQUENCES)), st.integers(0, 2**32))
    def check(num_seqs, seed):
        for executor in executors:
            for seq, position, logits in RandomSchedule(executor, num_seqs, np.random.default_rng(seed)).run():
                assert_same_bits(logits, expected[seq][position])

    check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_logits_depend_on_no_batch_chunk_thread_prefix_or_draft(family, name, dtype):
    assert_invariant(built(family(name), f"dtype={dtype}", *LIMITS), num_examples=4)


@pytest.mark.parametrize(
    ("name", "shape", "formats"),
    [
        ("llama", {"intermediate_size": 102}, {"bfloat12", "bfloat16"}),  # the down projection is not whole blocks
        ("mixtral", {"num_local_experts": 4}, {"bfloat12"}),
    ],
    ids=["llama", "mixtral"],
)
@pytest.mark.sample("llama")
def test_nor_do_those_of_bfloat16_weights_with_outliers(tmp_path, name, shape, formats):
    plan = built(with_outliers(native(tmp_path / "model", name, **shape)), *LIMITS)
    assert matrix_formats(plan) >= formats
    assert_invariant(plan, num_examples=4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dtype"), [("baichuan1_13b", "float32"), ("gpt2", "int8"), ("chatglm2", "fp8"), ("qwen3_moe", "int4")]
)
def test_nor_do_those_of_other_families(family, name, dtype):
    assert_invariant(built(family(name), f"dtype={dtype}", *LIMITS), num_examples=20)


@pytest.mark.long
def test_nor_those_of_a_window_that_spans_chunks_of_keys(tmp_path):
    assert_invariant(built(VARIED["gemma2"](tmp_path / "model", sliding_window=141), *LIMITS), num_examples=20)


def answers(plan, requests, threads):
    """Returns the scheduler's outputs for requests that arrive together."""
    plan = replace(plan, launch=replace(plan.launch, threads=threads))
    runtime = get_backend("numba").runner.load(plan, Path(plan.stages["build"].path), World(plan.engine.parallel))
    for request_id, request in enumerate(requests):
        runtime.submit(request_id, request)
    outputs = {}
    while runtime.busy:
        outputs |= {key: update for key, update in runtime.step() if isinstance(update, GenerateOutput)}
    return [outputs[request_id] for request_id in range(len(requests))]


@pytest.mark.parametrize(("name", "dtype"), [("llama", "int8"), ("llama", "float32"), ("mixtral", "int8")])
@pytest.mark.sample("llama-int8")
def test_the_scheduler_gives_equal_logprobs_with_prefix_reuse_and_speculation(family, name, dtype):
    generation = Generation(max_new_tokens=70, ignore_eos=True)
    requests = [GenerateRequest(tuple(ids[:245]), generation, logprobs=3) for ids in SEQUENCES]
    words = [f"dtype={dtype}", *LIMITS]
    plain = built(family(name), *words)
    expected = [answers(plain, [request], threads=1)[0] for request in requests]

    speculating = built(family(name), *words, "speculate=self")
    outputs = answers(replace(speculating, prefix_reuse=True), requests, threads=3)

    assert [output.likelihoods for output in outputs] == [output.likelihoods for output in expected]
    assert any(output.cached_tokens for output in outputs)
    assert any(output.num_draft_tokens for output in outputs)


@pytest.mark.long
@pytest.mark.parametrize(("name", "dtype"), [("llama", "float32"), ("gpt_oss", "int4")])
def test_three_ranks_sum_in_one_order(family, name, dtype):
    words = [family(name).override, "backend=numba", f"dtype={dtype}", "parallel.tp=3", *LIMITS]
    texts = [SEQUENCES[0][:3], SEQUENCES[1][:131], SEQUENCES[2], SEQUENCES[2][:258]]
    with pipeline.load([*words, "launch.threads=1"]) as engine:
        alone = [engine.score([text], logits=True)[0] for text in texts]
    with pipeline.load([*words, "launch.threads=2"]) as engine:
        together = engine.score(texts, logits=True)
    for actual, expected in zip(together, alone, strict=True):
        assert_same_bits(actual.logits, expected.logits)
    assert_same_bits(alone[3].logits, alone[2].logits[:257])
