"""A toy model behind a real KV cache: any wrong copy, slot or position gives other logits."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from pipeline.runtime.contiguous.step import check_step
from pipeline.runtime.scheduler import Scheduler
from pipeline.spec.artifacts import Limits

_TOP_K = 4
MAX_SEQ_LEN = 32


@cache
def _random_logits(seed, vocab):
    return np.random.default_rng(seed % 2**64).normal(0, 1.5, vocab).astype(np.float32)


def _with_token(entries, token):
    """Like real keys and values, a position's entry depends on every entry before it."""
    return [*entries, hash((*entries, token))]


@dataclass(frozen=True)
class Model:
    vocab: int = 7
    end_ids: tuple[int, ...] = (0,)

    def logits(self, tokens):
        """For the next token, with no cache."""
        entries = []
        for token in tokens:
            entries = _with_token(entries, token)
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


class Engine:
    """A scheduler, and the forward step that it drives. Slots keep stale entries, as a real cache's do."""

    def __init__(
        self,
        model,
        batch=1,
        beams=1,
        chunk=MAX_SEQ_LEN,
        picked=MAX_SEQ_LEN,
        reuse=None,
        speculator=None,
        tokenizer=None,
    ):
        small_steps = type("SmallSteps", (Limits,), {"chunk": chunk, "picked": picked})
        self.limits = small_steps(batch, MAX_SEQ_LEN, MAX_SEQ_LEN, beams)
        self.model, self.steps = model, []
        self._cache = [[0] * MAX_SEQ_LEN for _ in range(batch * beams)]
        engine = SimpleNamespace(rope_switch=None, limits=self.limits, end_token_ids=model.end_ids)
        engine.model = SimpleNamespace(vocab_size=model.vocab)
        self.scheduler = Scheduler(self.forward, engine, tokenizer, chunk, _TOP_K, reuse, speculator)

    def forward(self, step):
        check_step(step, self.limits, self.limits.chunk)
        self.steps.append(step)
        for source, target, start, stop in step.copies:
            self._cache[target][start:stop] = self._cache[source][start:stop]
        rows = []
        for slot, (tokens, past) in enumerate(zip(step.tokens, step.past, strict=True), step.first_slot):
            assert step.picked <= len(tokens)
            entries = self._cache[slot][:past]
            for token in tokens:
                entries = _with_token(entries, token)
            self._cache[slot][: len(entries)] = entries
            rows.append([_random_logits(entry, self.model.vocab) for entry in entries[-step.picked :]])
        logits = np.array(rows)
        if step.top:
            logits[logits < np.sort(logits)[..., [-_TOP_K]]] = -np.inf
        return logits.argmax(axis=-1) if step.greedy else logits

    def drain(self):
        """Every update until there is no work, with its ticket."""
        updates = []
        for _ in range(1000):
            if not self.scheduler.busy:
                return updates
            updates += self.scheduler.step()
        raise AssertionError("the scheduler never finished")

    def answer(self, request):
        self.scheduler.submit(0, request)
        return self.drain()[-1][1]
