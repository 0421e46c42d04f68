"""One process around `LLM`, which starts the ranks and batches the requests itself."""

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any, NamedTuple

from pipeline.backends.trtllm.answers import Transcript, memory_in_use, published_tokenizer, score
from pipeline.backends.trtllm.memory import pool_tokens
from pipeline.backends.trtllm.toolchain import showing
from pipeline.backends.trtllm_torch.arguments import llm_arguments, request_arguments
from pipeline.runtime.ending import Ending
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generated, GenerateRequest, Generation, Request, ScoreRequest, Update


class _Open(NamedTuple):
    output: Any  # upstream's RequestOutput
    transcript: Transcript


class _News(NamedTuple):
    ticket: int
    tokens: list[int]
    final: bool


class LlmRuntime:
    def __init__(self, plan: Plan) -> None:
        os.environ.update(showing(plan.launch.devices))
        from tensorrt_llm import LLM, SamplingParams

        self._engine, self._tokenizer, self._params = plan.engine, published_tokenizer(plan), SamplingParams
        arguments = llm_arguments(plan.engine, plan.source)
        # A prompt whose start is reused from the cache gets no logits there, and a time that flatters.
        cache = {"enable_block_reuse": False, "max_tokens": pool_tokens(plan.engine)}
        arguments |= {
            "kv_cache_config": cache | arguments.get("kv_cache_config", {}),
            "max_input_len": plan.engine.limits.max_seq_len - 1,  # the Plan holds prompts to less, but not scoring
            "gather_generation_logits": True,
            "skip_tokenizer_init": True,
        }
        self._llm = LLM(model=plan.source.name, **arguments)
        self._queued: dict[int, Request] = {}
        self._open: dict[int, _Open] = {}
        self._news: SimpleQueue[_News | Exception] = SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._open)

    def submit(self, ticket: int, request: Request) -> None:
        self._queued[ticket] = request

    def cancel(self, ticket: int) -> None:
        self._queued.pop(ticket, None)
        if (request := self._open.pop(ticket, None)) and not request.output.finished:
            request.output.abort()

    def step(self) -> list[tuple[int, Update]]:
        while self._queued and len(self._open) < self._engine.limits.max_batch_size:
            request = self._queued.pop(ticket := next(iter(self._queued)))
            if isinstance(request, ScoreRequest):
                return [(ticket, score(request, self._engine.model.vocab_size, self._prefill, self._decode))]
            self._start(ticket, request)
        if not self._open:
            return []
        updates: list[tuple[int, Update]] = []
        # With no timeout, so that a stalled engine is seen to be one.
        for news in [self._news.get() for _ in range(max(1, self._news.qsize()))]:
            if isinstance(news, Exception):
                raise news
            opened = self._open.get(news.ticket)
            if opened and (update := opened.transcript.hear(news.tokens, final=news.final)):
                updates.append((news.ticket, update))
                if isinstance(update, Generated):
                    self.cancel(news.ticket)  # it knows nothing of stop strings
        return updates

    def _start(self, ticket: int, request: GenerateRequest) -> None:
        ending = Ending(request.generation, self._engine.end_token_ids, self._tokenizer)
        arguments = request_arguments(request.generation, ending)
        transcript = Transcript(request, ending, arguments["end_id"])
        output = self._llm.generate_async(list(request.token_ids), self._params(**arguments), streaming=True)
        self._open[ticket] = _Open(output, transcript)
        threading.Thread(target=self._listen, args=(ticket, output), daemon=True).start()

    def _listen(self, ticket: int, output: Any) -> None:
        try:
            for _ in output:
                self._news.put(_News(ticket, list(output.outputs[0].token_ids), output.finished))
        except Exception as error:
            self._news.put(error)

    def _prefill(self, prompt: Sequence[int]) -> Any:
        return self._greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode(self, prompt: Sequence[int], count: int) -> tuple[Sequence[int], Any]:
        if self._engine.limits.max_beam_width > 1:  # every request must search, so none decodes greedily
            return prompt[:1], None
        output = self._greedy(prompt, count, return_generation_logits=True).outputs[0]
        return output.token_ids, output.generation_logits

    def _greedy(self, prompt: Sequence[int], count: int, **wanted: bool) -> Any:
        generation = Generation(count, num_beams=self._engine.limits.max_beam_width)
        arguments = request_arguments(generation, Ending(generation, (), None))
        return self._llm.generate_async(list(prompt), self._params(**arguments, **wanted)).result()

    def warm_up(self) -> None:
        self._greedy([0], 1)

    def resting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stop(self) -> None:
        self._llm.shutdown()

    def follow(self) -> None:
        raise AssertionError("the other ranks are LLM's own")

    def device_memory(self) -> int | None:
        return memory_in_use(0)
