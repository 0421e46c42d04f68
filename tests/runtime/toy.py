"""A toy model behind a real KV cache: any wrong copy, block, slot or position gives other logits."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.lockstep import DistributedExecutor
from pipeline.runtime.paged.cache import PagedKvCache
from pipeline.runtime.sampling import sample
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.step import StepOutput
from pipeline.runtime.world import World
from pipeline.spec.artifacts import Limits
from pipeline.spec.model import Layout

MAX_SEQ_LEN = 32


@cache
def _random_logits(seed, vocab):
    return np.random.default_rng(seed % 2**64).normal(0, 1.5, vocab).astype(np.float32)


def _with_token(entries, token, long_rope):
    """Like real keys and values, a position's entry depends on every entry before it."""
    return [*entries, hash((*entries, token + 1000 * bool(long_rope)))]


@dataclass(frozen=True)
class Model:
    vocab: int = 7
    end_ids: tuple[int, ...] = (0,)
    rope_switch: int | None = None

    def logits(self, tokens):
        """For the next token, with no cache."""
        entries = []
        for token in tokens:
            entries = _with_token(entries, token, len(tokens) > (self.rope_switch or len(tokens)))
        return _random_logits(entries[-1], self.vocab)

    def logprobs(self, tokens):
        return torch.tensor(self.logits(tokens)).double().log_softmax(0).tolist()

    def generate(self, prompt, generation):
        """The tokens that transformers gives, by greedy or beam search."""
        beams = {"num_beams": generation.num_beams, "length_penalty": generation.length_penalty}
        settings = transformers.GenerationConfig(
            max_new_tokens=generation.max_new_tokens,
            repetition_penalty=generation.repetition_penalty,
            eos_token_id=None if generation.ignore_eos else list(self.end_ids),
            pad_token_id=0,
            use_cache=False,
            **(beams if generation.num_beams > 1 else {}),
        )
        ids = torch.tensor([prompt])
        output = _for_transformers(self).generate(ids, settings, attention_mask=torch.ones_like(ids))
        return tuple(output[0, len(prompt) :].tolist())


@cache
def _for_transformers(model):
    class Wrapped(transformers.PreTrainedModel, transformers.GenerationMixin):
        device = torch.device("cpu")

        def forward(self, input_ids, attention_mask=None, **_):
            return CausalLMOutput(logits=torch.tensor(np.array([[model.logits(row)] for row in input_ids.tolist()])))

    return Wrapped(transformers.PretrainedConfig(vocab_size=model.vocab))


def engine_spec(limits, vocab, end_ids=(), rope_switch=None):
    model = SimpleNamespace(vocab_size=vocab)
    return SimpleNamespace(rope_switch=rope_switch, limits=limits, end_token_ids=end_ids, model=model)


def best_of(logits):
    """What a slot executor returns for a greedy step."""
    return np.stack([logits.max(axis=-1), logits.argmax(axis=-1)], axis=-1).astype(np.float32)


class SlotExecutor:
    """Slots keep stale entries, as a real cache's do."""

    def __init__(self, model, limits, samples):
        self.model, self.chunk, self.samples, self.steps = model, limits.chunk, samples, []
        self._cache = [[0] * limits.max_seq_len for _ in range(limits.slots)]

    def forward(self, step):
        self.steps.append(step)
        for source, target, start, stop in step.copies:
            self._cache[target][start:stop] = self._cache[source][start:stop]
        switch = self.model.rope_switch
        rows = []
        for row, (tokens, past) in enumerate(zip(step.tokens, step.num_cached_tokens, strict=True)):
            assert step.num_logits <= len(tokens)
            slot = self._cache[step.first_slot + row]
            entries = slot[:past]
            for token in tokens:
                entries = _with_token(entries, token, switch and step.rotary_rows(switch)[row, 0] != past)
            slot[: len(entries)] = entries
            rows.append([_random_logits(entry, self.model.vocab) for entry in entries[-step.num_logits :]])
        logits = np.array(rows)
        if step.sampling:
            assert self.samples
            pairs = best_of(logits)
            pairs[..., 1] = sample(logits.reshape(-1, self.model.vocab), step.sampling).reshape(logits.shape[:2])
            return pairs
        return best_of(logits) if step.greedy else logits

    def device_memory(self):
        return None


@dataclass(frozen=True)
class Pool:
    """The sizes of a paged executor."""

    block_size: int = 4
    spare_blocks: int = 1000  # beyond those that one request may need
    max_step_tokens: int = 64
    max_logit_rows: int = 64
    max_returned_rows: int = 64
    overlaps_steps: bool = False
    step_cost_tokens: int | None = None


class PagedExecutor:
    """Reads every entry through the block tables, and holds each step to the contract."""

    def __init__(self, model, limits, pool):
        vars(self).update(vars(pool))
        self.num_blocks = limits.max_beam_width * -(-limits.max_seq_len // pool.block_size) + pool.spare_blocks
        self.model, self.steps, self.unread = model, [], 0
        self._max_seq_len = limits.max_seq_len
        self._cache = np.zeros((self.num_blocks, pool.block_size), np.int64)
        self._drawn = []

    def launch(self, step):
        self._check(step)
        self.steps.append(step)
        for source, target, start, stop in step.copies:
            self._cache[target, start:stop] = self._cache[source, start:stop]
        token_ids = [token if token >= 0 else self._drawn[-1 - token] for token in step.token_ids.tolist()]
        computed, written = [], set()
        for table, seq_len, start, stop, long_rope in zip(
            step.block_tables, step.seq_lens, step.query_starts, step.query_starts[1:], step.long_rope, strict=False
        ):
            past = seq_len - (stop - start)
            entries = self._cache[table].ravel()[:past].tolist()
            for position, token in enumerate(token_ids[start:stop], past):
                entries = _with_token(entries, token, long_rope)
                place = table[position // self.block_size], position % self.block_size
                assert place not in written
                written.add(place)
                self._cache[place] = entries[-1]
            computed += entries[past:]
        rows = [_random_logits(computed[index], self.model.vocab) for index in step.logit_indices]
        logits = np.array(rows, np.float32).reshape(-1, self.model.vocab)
        drawn = sample(logits[: len(step.sampling.seeds)], step.sampling)
        self._drawn = drawn.tolist()
        self.unread += 1

        def wait():
            self.unread -= 1
            return StepOutput(drawn, logits[step.returned_rows])

        return wait

    def _check(self, step):
        assert self.unread <= self.overlaps_steps
        assert self.unread or step.token_ids.min() >= 0
        assert 0 < len(step.token_ids) <= self.max_step_tokens
        assert len(step.logit_indices) <= self.max_logit_rows
        assert len(step.returned_rows) <= self.max_returned_rows
        assert step.seq_lens.max() <= self._max_seq_len
        assert np.diff(step.query_starts).min() > 0

    def warm_up(self):
        pass

    def device_memory(self):
        return None


class Engine:
    """A scheduler, and the executor that it drives: a paged one if there is a `pool`."""

    def __init__(
        self,
        model,
        batch=1,
        beams=1,
        chunk=MAX_SEQ_LEN,
        num_logits=MAX_SEQ_LEN,
        reuse=None,
        speculator=None,
        tokenizer=None,
        pool=None,
        samples=False,
        max_seq_len=MAX_SEQ_LEN,
    ):
        small_steps = type("SmallSteps", (Limits,), {"chunk": chunk, "num_logits": num_logits})
        limits = small_steps(batch, max_seq_len, max_seq_len, beams)
        engine = engine_spec(limits, model.vocab, model.end_ids, model.rope_switch)
        if pool:
            self.executor = PagedExecutor(model, limits, pool)
            on_ranks = DistributedExecutor(World(Layout()), self.executor)
            self.cache = PagedKvCache(
                limits,
                self.executor.num_blocks,
                pool.block_size,
                prefix_reuse=bool(reuse),
                step_cost_tokens=pool.step_cost_tokens,
            )
        else:
            self.executor = SlotExecutor(model, limits, samples)
            self.cache = ContiguousKvCache(limits, chunk, reuse)
            on_ranks = SlotAdapter(World(Layout()), self.executor, engine, self.cache)
        self.spec, self.on_ranks, self.steps = engine, on_ranks, self.executor.steps
        self.scheduler = Scheduler(on_ranks, self.cache, engine, tokenizer, speculator)

    def drain(self):
        """Every update until there is no work, with its request_id."""
        updates = []
        for _ in range(1000):
            if not self.scheduler.busy:
                return updates
            updates += self.scheduler.step()
        raise AssertionError("the scheduler never finished")

    def answer(self, request):
        self.scheduler.submit(0, request)
        return self.drain()[-1][1]
