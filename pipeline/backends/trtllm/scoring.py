"""Scores text with TensorRT-LLM, from the logits that it returns for prompts and for greedy decode steps."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.backends.external import ExternalRuntime
from pipeline.errors import Failed
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.artifacts import PREFILL_CHUNK
from pipeline.spec.base import Array
from pipeline.spec.work import ScoreOutput, ScoreRequest
from pipeline.text import common_prefix_len


class LogitScoringRuntime(ExternalRuntime):
    """An engine that returns whole rows of logits, and scores one request at a time."""

    @abstractmethod
    def _prompt_logits(self, prompt: Sequence[int]) -> Any:
        """Returns a row of logits for each token of the prompt, as a torch tensor."""

    @abstractmethod
    def _decode_greedily(self, prompt: Sequence[int], num_tokens: int) -> tuple[Sequence[int], Any]:
        """Returns up to `num_tokens` greedy tokens after the prompt, and their logits as a torch tensor."""

    def _start_scoring(self, request_id: int, request: ScoreRequest) -> ScoreOutput:
        """Scores the tokens from `request.start` on: their logprobs, whether all are greedy, and any logits wanted."""
        vocab_size = self._engine.model.vocab_size
        logprobs: list[float] = []
        kept_logits: list[Array] = []
        is_greedy = True
        for chunk in self._logit_chunks(request):
            logits = chunk[:, :vocab_size].float().cpu().numpy()  # the vocabulary is padded to a multiple of tp
            start = request.start + len(logprobs)
            targets = np.array(request.token_ids[start : start + len(logits)], np.int64)
            logprobs += log_softmax(logits)[np.arange(len(logits)), targets].tolist()
            is_greedy &= bool((logits.argmax(axis=-1) == targets).all())
            if request.keep_logits:
                kept_logits.append(logits)
        return ScoreOutput(tuple(logprobs), is_greedy, np.concatenate(kept_logits) if kept_logits else None)

    def _logit_chunks(self, request: ScoreRequest) -> list[Any]:
        """Returns the logits that score the request's tokens, in order, as torch tensors of several rows each.

        Those before `request.decode_from` come from a prefill. The rest come from decode steps where the engine picks
        the request's own tokens, and from further prefills where it does not.
        """
        token_ids = request.token_ids
        prompt = token_ids[: request.decode_from or -1]
        prompt_logits = self._prompt_logits(prompt)
        if len(prompt_logits) != len(prompt):
            raise Failed(f"{self.library} gave logits for {len(prompt_logits):,} of a prompt's {len(prompt):,} tokens.")
        # The logits at position p score token p + 1.
        chunks = list(prompt_logits[request.start - 1 : len(token_ids) - 1].split(PREFILL_CHUNK))

        # A token cannot be forced on the engine. So it decodes while it picks the text's own tokens, then restarts.
        num_scored = len(prompt) + 1
        while num_scored < len(token_ids):
            expected = token_ids[num_scored - 1 :]
            decoded, logits = self._decode_greedily(token_ids[: num_scored - 1], len(expected))
            num_matching = common_prefix_len(decoded[:-1], expected)
            if num_matching:
                # The first row comes from the prefill, and is for a token that has been scored already.
                chunks.append(logits[1 : num_matching + 1])
            else:
                chunks.append(self._prompt_logits(token_ids[:num_scored])[-1:])
            num_scored += len(chunks[-1])
        return chunks
