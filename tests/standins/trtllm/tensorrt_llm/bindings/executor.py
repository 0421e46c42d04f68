"""The executor, with the names in cpp/tensorrt_llm/pybind/executor/ (0.14). It works only while it is awaited."""

import sys
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch

from tensorrt_llm import decoding
from tensorrt_llm.decoding import Sampling as SamplingConfig

FinishReason = Enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH CANCELLED")


@dataclass(kw_only=True)
class OutputConfig:
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False


@dataclass(kw_only=True)
class Request:
    input_token_ids: list[int]
    max_tokens: int
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = None
    pad_id: int | None = None
    stop_words: list[list[int]] | None = None
    embedding_bias: torch.Tensor | None = None
    return_all_generated_tokens: bool = False


@dataclass
class Response:
    request_id: int
    result: SimpleNamespace | None = None
    error_msg: str = ""

    def has_error(self):
        return bool(self.error_msg)


class Executor:
    def __init__(self, model, build, longest, max_batch_size, max_beam_width, generation_logits):
        self._model, self._build, self._longest = model, build, longest
        self._batch, self._width, self._generation_logits = max_batch_size, max_beam_width, generation_logits
        self._ids, self._active, self._cancelled, self._ready, self._fullest = count(1), {}, set(), [], 0
        self._unread, self._widths = {}, {}  # by request: the prompt's tokens until its first step, and its beams

    def enqueue_request(self, request):
        request_id = next(self._ids)
        self._active[request_id] = self._responses(request_id, request)
        self._unread[request_id] = 0 if self._error(request) else len(request.input_token_ids)
        self._widths[request_id] = request.sampling_config.beam_width
        return request_id

    def cancel_request(self, request_id):
        assert request_id in self._active or any(each.request_id == request_id for each in self._ready), "never freed"
        self._cancelled.add(request_id)

    def await_responses(self, request_id=None):
        while not (found := [each for each in self._ready if request_id in (None, each.request_id)]):
            assert self._active, "upstream would wait for ever"
            self._step()
        self._ready = [each for each in self._ready if request_id not in (None, each.request_id)]
        return found

    def _scheduled(self):
        """batch_manager/microBatchScheduler.cpp, 0.17: it stops at the first request that is over the token budget."""
        batch, tokens, has_prompt = [], 0, False
        for request_id, responses in list(self._active.items())[: self._batch]:
            tokens += self._unread.get(request_id) or self._widths[request_id]
            if tokens > self._build["max_num_tokens"] and batch:
                if not has_prompt:  # behind another prompt it waits only one step
                    print("stand-in: a prompt waits for the batch to drain", flush=True, file=sys.stderr)
                break
            has_prompt |= bool(self._unread.pop(request_id, 0))
            batch.append((request_id, responses))
        return batch

    def _step(self):
        batch = self._scheduled()
        if len(batch) > self._fullest:
            self._fullest = len(batch)
            print(f"stand-in: a batch of {len(batch)}", flush=True, file=sys.stderr)
        for request_id, responses in batch:
            if response := next(responses):
                self._ready.append(response)
                if response.has_error() or response.result.is_final:
                    del self._active[request_id]

    def _error(self, request):
        build, width, wanted = self._build, request.sampling_config.beam_width, request.output_config
        limit = build["max_num_tokens"] if build["plugin_config"]["context_fmha"] else build["max_input_len"]
        if (length := len(request.input_token_ids)) > min(self._longest - 1, limit):
            return f"Prompt length ({length}) exceeds maximum input length"
        if width > self._width:
            return f"Requested beam width {width} is larger than configured max beam width {self._width}"
        if width > 1 and request.streaming and not request.return_all_generated_tokens:
            return "Streaming with beam search needs return_all_generated_tokens"
        if wanted.return_context_logits and not build["gather_context_logits"]:
            return "Return context logit failed: build the engine with gather_context_logits"
        if wanted.return_generation_logits and not self._generation_logits:
            return "Return generation logit failed: enable gather_generation_logits"
        return None

    def _responses(self, request_id, request):
        """One for each step, or None."""
        if error := self._error(request):
            yield Response(request_id, error_msg=error)
        prompt, wanted, sent = request.input_token_ids, request.output_config, 0
        most = min(request.max_tokens, self._longest - len(prompt))
        work = decoding.Request(
            self._model,
            prompt,
            most,
            request.end_id,
            request.stop_words,
            request.sampling_config,
            request.embedding_bias,
        )
        before = [] if request.streaming or wanted.exclude_input_from_output else prompt
        for beams in work:
            reason = FinishReason["CANCELLED" if request_id in self._cancelled else work.reason or "NOT_FINISHED"]
            result = SimpleNamespace(is_final=reason is not FinishReason.NOT_FINISHED)
            result.output_token_ids = [] if reason is FinishReason.CANCELLED else [before + b[sent:] for b in beams]
            result.finish_reasons = [reason] * len(beams)
            if wanted.return_context_logits:
                result.context_logits = torch.from_numpy(work.context_logits)
            if wanted.return_generation_logits:
                result.generation_logits = torch.from_numpy(np.array([work.generation_logits]))
            if request.streaming and not request.return_all_generated_tokens:
                sent = len(beams[0])
            yield Response(request_id, result) if request.streaming or result.is_final else None
