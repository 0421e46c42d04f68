"""The executor's decoding, with upstream's defaults. An end_id is left out of the output; a stop word stays in."""

from dataclasses import dataclass

import numpy as np

from tensorrt_llm import rules
from tensorrt_llm.model import softmax


@dataclass(kw_only=True)
class Sampling:
    beam_width: int = 1
    top_k: int = 0
    top_p: float = 0.0
    temperature: float = 1.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_ignore_length: int = 0
    min_p: float = 0.0
    length_penalty: float = 0.0
    early_stopping: int = 1

    def __post_init__(self):
        rules.check_length_penalty(self.length_penalty)


class Request:
    """Iterating gives the beams, best first, after each step. `reason` is set before the last."""

    def __init__(self, model, prompt, max_tokens, end_id, stop_words, sampling, embedding_bias=None):
        vocab = model.config["vocab_size"]
        self.bias = np.zeros(vocab) if embedding_bias is None else np.asarray(embedding_bias)
        if self.bias.shape != (vocab,):
            raise RuntimeError("The embedding bias shape is not as expected")
        if end_id is None or not -1 <= end_id < vocab:
            raise RuntimeError(f"EndId ({end_id}) is not within acceptable range [-1, {vocab}).")
        self.model, self.prompt, self.max_tokens, self.sampling = model, prompt, max_tokens, sampling
        self.end_id, self.stop_words, self.vocab = end_id, stop_words or [], vocab
        self.context_logits, self.generation_logits, self.reason = None, [], None

    def __iter__(self):
        return self._search() if self.sampling.beam_width > 1 else self._sample()

    def _scores(self, tokens):
        """In the order of batchApplyPenalty, in cpp/tensorrt_llm/kernels/penaltyKernels.cu."""
        logits = self.model(self.prompt + tokens)
        if not tokens:
            self.context_logits = logits
        self.generation_logits.append(logits[-1])
        how, seen = self.sampling, list({*self.prompt, *tokens})
        scores = (logits[-1, : self.vocab].astype(np.float64) + self.bias) / how.temperature
        scores[seen] *= how.repetition_penalty ** -np.sign(scores[seen])
        counts = np.bincount(np.array(self.prompt[how.prompt_ignore_length :] + tokens, int), minlength=self.vocab)
        return scores - how.presence_penalty * (counts > 0) - how.frequency_penalty * counts

    def _stopped(self, tokens):
        """The prompt counts towards a stop word: cpp/tensorrt_llm/kernels/stopCriteriaKernels.cu, 0.14."""
        if any((self.prompt + tokens)[-len(word) :] == word for word in self.stop_words):
            return "STOP_WORDS"
        return "LENGTH" if len(tokens) == self.max_tokens else None

    def _sample(self):
        tokens, rng = [], np.random.default_rng(self.sampling.seed)
        top_k, top_p = min(self.sampling.top_k, 1024), self.sampling.top_p
        while not self.reason:
            scores = self._scores(tokens)
            ranked = np.argsort(-scores)[: top_k or (None if top_p else 1)]
            ranked = ranked[np.exp(scores[ranked] - scores.max()) >= self.sampling.min_p]
            chances = softmax(scores[ranked])
            chances = chances[: np.searchsorted(chances.cumsum(), top_p or 1) + 1]
            token = int(ranked[rng.choice(len(chances), p=chances / chances.sum())])
            tokens = tokens if token == self.end_id else [*tokens, token]
            self.reason = "END_ID" if token == self.end_id else self._stopped(tokens)
            yield [tokens]

    def _search(self):
        width, alive, done = self.sampling.beam_width, [(0.0, [])], []
        for length in range(1, self.max_tokens + 1):
            norm = length**self.sampling.length_penalty
            candidates = [
                (total + np.log(chances[token]), [*tokens, int(token)])
                for total, tokens in alive
                for chances in [softmax(self._scores(tokens))]
                for token in np.argsort(-chances)[: 2 * width]
            ]
            alive = []
            for place, (total, tokens) in enumerate(sorted(candidates, reverse=True)[: 2 * width]):
                if tokens[-1] != self.end_id and not self._stopped(tokens):
                    alive.append((total, tokens))
                elif place < width:
                    done.append((total / norm, tokens[:-1] if tokens[-1] == self.end_id else tokens))
            alive, done = alive[:width], sorted(done, reverse=True)[:width]
            if not alive or (
                len(done) == width and (self.sampling.early_stopping or alive[0][0] / norm <= done[-1][0])
            ):
                self.reason = "LENGTH" if length == self.max_tokens else "END_ID"
                yield [tokens for _, tokens in done]
                return
            yield [tokens for _, tokens in alive]
