"""One process around `LLM`, which starts the ranks and batches the requests itself."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.backends.external import InFlightRuntime, Output, published_tokenizer, rejection
from pipeline.backends.published import fetch_model
from pipeline.backends.trtllm.generate import best_beam
from pipeline.backends.trtllm.toolchain import showing
from pipeline.backends.trtllm_torch.arguments import cache_salt, has_only_a_shape, llm_arguments, request_arguments
from pipeline.backends.trtllm_torch.sampler import SPECULATION, speculates
from pipeline.config import settings_of
from pipeline.errors import RequestFailed
from pipeline.models.families import FAMILIES
from pipeline.runtime.ending import Ending
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation
from pipeline.store.files import to_json


def _folder(plan: Plan, scratch: Path) -> str:
    if not has_only_a_shape(settings := settings_of(plan)):
        return str(fetch_model(plan))  # the driver has downloaded it
    family = FAMILIES.get(plan.engine.model.family)
    named = {"architectures": family.ARCHITECTURES[:1]} if family else {}
    (scratch / "config.json").write_bytes(to_json(named | (settings.model.shape or {})))
    return str(scratch)


class LlmRuntime(InFlightRuntime):
    def __init__(self, plan: Plan) -> None:
        os.environ.update(showing(plan.launch.devices))
        from tensorrt_llm import LLM, SamplingParams
        from tensorrt_llm.llmapi import RequestError
        from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict

        super().__init__(plan.engine, published_tokenizer(plan), 0)
        arguments = llm_arguments(plan.engine, settings_of(plan))
        arguments |= {
            "max_input_len": plan.engine.limits.max_seq_len - 1,  # the Plan holds prompts to less, but not scoring
            "gather_generation_logits": True,
            "skip_tokenizer_init": True,
        }
        if speculates(plan.engine):  # `LLM` takes it only as an object, which this makes as trtllm-serve does
            arguments = update_llm_args_with_extra_dict(arguments, {SPECULATION: arguments[SPECULATION]})
        self._request_error: type[Exception] = RequestError  # any other error has shut `LLM` down
        self._scratch = TemporaryDirectory()
        self._llm, self._params = LLM(model=_folder(plan, Path(self._scratch.name)), **arguments), SamplingParams
        self._heard: SimpleQueue[tuple[int, Output | RequestFailed] | Exception] = SimpleQueue()

    def _start(self, ticket: int, request: GenerateRequest, ending: Ending) -> Callable[[], None]:
        arguments = request_arguments(request.generation, ending, self._engine)
        output = self._submit(request.token_ids, arguments, cache_salt(request), streaming=True)
        threading.Thread(target=self._listen, args=(ticket, output, arguments["end_id"]), daemon=True).start()
        return lambda: None if output.finished else output.abort()

    def _submit(self, prompt: Sequence[int], arguments: dict[str, Any], salt: str | None, *, streaming: bool) -> Any:
        """Returns `LLM`'s output, which fills as the request runs."""
        try:
            params = self._params(**arguments)
            return self._llm.generate_async(list(prompt), params, streaming=streaming, cache_salt=salt)
        except (ValueError, self._request_error) as error:
            raise rejection(error) from None

    def _listen(self, ticket: int, output: Any, end_id: int) -> None:
        try:
            for _ in output:
                beams = [list(beam.token_ids) for beam in output.outputs]
                reasons = [beam.finish_reason or "" for beam in output.outputs]
                tokens = best_beam(beams, reasons, end_id) if output.finished else beams[0]
                self._heard.put((ticket, Output(tokens, output.finished)))
        except self._request_error as error:
            self._heard.put((ticket, rejection(error)))
        except Exception as error:
            self._heard.put(error)

    def _news(self) -> Iterator[tuple[int, Output | RequestFailed]]:
        for _ in range(max(1, self._heard.qsize())):
            if isinstance(news := self._heard.get(), Exception):
                raise news
            yield news

    def _prefill(self, prompt: Sequence[int]) -> Any:
        return self._greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode(self, prompt: Sequence[int], count: int) -> tuple[Sequence[int], Any]:
        # With beams every request must search, and a speculative step has no one row of logits for each token.
        if self._engine.limits.max_beam_width > 1 or speculates(self._engine):
            return prompt[:1], None
        output = self._greedy(prompt, count, return_generation_logits=True).outputs[0]
        return output.token_ids, output.generation_logits

    def _greedy(self, prompt: Sequence[int], count: int, **wanted: bool) -> Any:
        generation = Generation(count, num_beams=self._engine.limits.max_beam_width)
        arguments = request_arguments(generation, Ending(GenerateRequest((), generation), (), None), self._engine)
        output = self._submit(prompt, arguments | wanted, cache_salt(None), streaming=False)
        try:
            return output.result()
        except self._request_error as error:
            raise rejection(error) from None

    def warm_up(self) -> None:
        self._greedy([0], 1)

    def stop(self) -> None:
        self._llm.shutdown()
        self._scratch.cleanup()

    def follow(self) -> None:
        raise AssertionError("the other ranks are LLM's own")
