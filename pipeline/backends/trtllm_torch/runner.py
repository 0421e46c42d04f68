"""One process around `LLM`, which starts the ranks and batches the requests itself."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.backends.trtllm.answers import InFlightRuntime, published_tokenizer
from pipeline.backends.trtllm.generate import best_beam
from pipeline.backends.trtllm.toolchain import showing
from pipeline.backends.trtllm_torch.arguments import has_only_a_shape, llm_arguments, request_arguments
from pipeline.config import settings_of
from pipeline.models.families import FAMILIES
from pipeline.runtime.ending import Ending
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation
from pipeline.store.files import to_json


def _folder(plan: Plan, scratch: Path) -> str:
    if not has_only_a_shape(settings := settings_of(plan)):
        return plan.source.name
    family = FAMILIES.get(plan.engine.model.family)
    named = {"architectures": family.ARCHITECTURES[:1]} if family else {}
    (scratch / "config.json").write_bytes(to_json(named | (settings.model.shape or {})))
    return str(scratch)


class LlmRuntime(InFlightRuntime):
    def __init__(self, plan: Plan) -> None:
        os.environ.update(showing(plan.launch.devices))
        from tensorrt_llm import LLM, SamplingParams

        super().__init__(plan.engine, published_tokenizer(plan), 0)
        arguments = llm_arguments(plan.engine, plan.source)
        arguments |= {
            # A prompt whose start is reused from the cache gets no logits there, and a time that flatters.
            "kv_cache_config": {"enable_block_reuse": False} | arguments["kv_cache_config"],
            "max_input_len": plan.engine.limits.max_seq_len - 1,  # the Plan holds prompts to less, but not scoring
            "gather_generation_logits": True,
            "skip_tokenizer_init": True,
        }
        self._scratch = TemporaryDirectory()
        self._llm, self._params = LLM(model=_folder(plan, Path(self._scratch.name)), **arguments), SamplingParams
        self._heard: SimpleQueue[tuple[int, list[int], bool] | Exception] = SimpleQueue()

    def _start(self, ticket: int, request: GenerateRequest, ending: Ending) -> Callable[[], None]:
        arguments = request_arguments(request.generation, ending, self._engine)
        output = self._llm.generate_async(list(request.token_ids), self._params(**arguments), streaming=True)
        threading.Thread(target=self._listen, args=(ticket, output, arguments["end_id"]), daemon=True).start()
        return lambda: None if output.finished else output.abort()

    def _listen(self, ticket: int, output: Any, end_id: int) -> None:
        try:
            for _ in output:
                beams = [list(beam.token_ids) for beam in output.outputs]
                reasons = [beam.finish_reason or "" for beam in output.outputs]
                tokens = best_beam(beams, reasons, end_id) if output.finished else beams[0]
                self._heard.put((ticket, tokens, output.finished))
        except Exception as error:
            self._heard.put(error)

    def _news(self) -> Iterator[tuple[int, Sequence[int], bool]]:
        for _ in range(max(1, self._heard.qsize())):
            if isinstance(news := self._heard.get(), Exception):
                raise news
            yield news

    def _prefill(self, prompt: Sequence[int]) -> Any:
        return self._greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode(self, prompt: Sequence[int], count: int) -> tuple[Sequence[int], Any]:
        if self._engine.limits.max_beam_width > 1:  # every request must search, so none decodes greedily
            return prompt[:1], None
        output = self._greedy(prompt, count, return_generation_logits=True).outputs[0]
        return output.token_ids, output.generation_logits

    def _greedy(self, prompt: Sequence[int], count: int, **wanted: bool) -> Any:
        generation = Generation(count, num_beams=self._engine.limits.max_beam_width)
        arguments = request_arguments(generation, Ending(GenerateRequest((), generation), (), None), self._engine)
        return self._llm.generate_async(list(prompt), self._params(**arguments, **wanted)).result()

    def warm_up(self) -> None:
        self._greedy([0], 1)

    def stop(self) -> None:
        self._llm.shutdown()
        self._scratch.cleanup()

    def follow(self) -> None:
        raise AssertionError("the other ranks are LLM's own")
