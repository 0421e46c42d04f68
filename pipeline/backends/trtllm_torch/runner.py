"""One process around `LLM`, which starts the ranks and batches the requests itself."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.backends.external import EngineOutput, cache_salt, request_failure, visible_devices_env
from pipeline.backends.published import load_published_tokenizer, local_model_folder
from pipeline.backends.trtllm.generate import best_beam
from pipeline.backends.trtllm.shared import TrtllmRuntime
from pipeline.backends.trtllm_torch.arguments import llm_arguments, request_arguments
from pipeline.backends.trtllm_torch.sampler import SPECULATION, speculates
from pipeline.config import settings_of
from pipeline.errors import RequestFailed
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation


class LlmRuntime(TrtllmRuntime):
    """Feeds requests to `LLM`. A thread for each request puts its outputs in one queue."""

    _gpu_index = 0

    def __init__(self, plan: Plan) -> None:
        """Sets the visible GPUs for this process, and loads the published model in an `LLM`, which starts the ranks."""
        os.environ.update(visible_devices_env(plan.launch.devices))
        from tensorrt_llm import LLM, SamplingParams
        from tensorrt_llm.llmapi import RequestError
        from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict

        super().__init__(plan.engine, load_published_tokenizer(plan))
        arguments = llm_arguments(plan.engine, settings_of(plan))
        arguments |= {
            "max_input_len": plan.engine.limits.max_seq_len - 1,  # scoring may exceed the Plan's limit on prompts
            "gather_generation_logits": True,
            "skip_tokenizer_init": True,
        }
        if speculates(plan.engine):  # `LLM` takes that config only as an object, which trtllm-serve makes this way
            arguments = update_llm_args_with_extra_dict(arguments, {SPECULATION: arguments[SPECULATION]})

        self._request_error: type[Exception] = RequestError  # any other error has shut `LLM` down
        self._sampling_params = SamplingParams
        self._scratch = TemporaryDirectory()
        self._llm = LLM(model=str(local_model_folder(plan, Path(self._scratch.name))), **arguments)
        self._outputs: SimpleQueue[tuple[int, EngineOutput | RequestFailed] | Exception] = SimpleQueue()

    def _start_request(
        self, request_id: int, request: GenerateRequest, stop_checker: StopChecker
    ) -> Callable[[], None]:
        """Starts a streaming request and the thread that reads it, and returns a function that aborts it."""
        arguments = request_arguments(request.generation, stop_checker, self._engine)
        output = self._generate_async(request.token_ids, arguments, cache_salt(request), streaming=True)
        threading.Thread(
            target=self._queue_outputs, args=(request_id, output, arguments["end_id"]), daemon=True
        ).start()

        def abort() -> None:
            if not output.finished:
                output.abort()

        return abort

    def _generate_async(
        self, prompt: Sequence[int], arguments: dict[str, Any], salt: str | None, *, streaming: bool
    ) -> Any:
        """Starts a request, and returns `LLM`'s output, which fills as it runs. Raises RequestFailed if rejected."""
        try:
            params = self._sampling_params(**arguments)
            return self._llm.generate_async(list(prompt), params, streaming=streaming, cache_salt=salt)
        except (ValueError, self._request_error) as error:
            raise request_failure(self.library, error) from None

    def _queue_outputs(self, request_id: int, output: Any, end_id: int) -> None:
        """Puts each of one request's outputs in the queue, or the error that ends the request or `LLM`."""
        try:
            for _ in output:
                beams = [list(beam.token_ids) for beam in output.outputs]
                reasons = [beam.finish_reason or "" for beam in output.outputs]
                token_ids = best_beam(beams, reasons, end_id) if output.finished else beams[0]
                self._outputs.put((request_id, EngineOutput(token_ids, output.finished)))
        except self._request_error as error:
            self._outputs.put((request_id, request_failure(self.library, error)))
        except Exception as error:
            self._outputs.put(error)

    def _wait_for_outputs(self) -> Iterator[tuple[int, EngineOutput | RequestFailed]]:
        """Yields all the outputs in the queue, waiting for one if it is empty. Raises an error that ended `LLM`."""
        for _ in range(max(1, self._outputs.qsize())):
            item = self._outputs.get()
            if isinstance(item, Exception):
                raise item
            yield item

    def _prompt_logits(self, prompt: Sequence[int]) -> Any:
        return self._run_greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode_greedily(self, prompt: Sequence[int], num_tokens: int) -> tuple[Sequence[int], Any]:
        """Returns up to `num_tokens` greedy tokens after the prompt, and their logits.

        With beams or speculation it returns one placeholder token and None, so that the caller falls back on a prefill.
        """
        # With beams every request must search, and a speculative step has no single row of logits for each token.
        if self._engine.limits.max_beam_width > 1 or speculates(self._engine):
            return prompt[:1], None
        output = self._run_greedy(prompt, num_tokens, return_generation_logits=True).outputs[0]
        return output.token_ids, output.generation_logits

    def _run_greedy(self, prompt: Sequence[int], num_tokens: int, **logit_switches: bool) -> Any:
        """Generates `num_tokens` tokens with no sampling and no end token, and returns `LLM`'s finished output."""
        generation = Generation(num_tokens, num_beams=self._engine.limits.max_beam_width)
        never_stops = StopChecker(GenerateRequest((), generation), (), None)
        arguments = request_arguments(generation, never_stops, self._engine) | logit_switches
        output = self._generate_async(prompt, arguments, cache_salt(None), streaming=False)
        try:
            return output.result()
        except self._request_error as error:
            raise request_failure(self.library, error) from None

    def warm_up(self) -> None:
        """Generates one token, so that the first request does not pay for the set-up."""
        self._run_greedy([0], 1)

    def stop(self) -> None:
        """Shuts `LLM` and its ranks down."""
        self._llm.shutdown()
        self._scratch.cleanup()

    def follow(self) -> None:
        """Raises AssertionError. We start no other rank, so nothing calls this."""
        raise AssertionError("the other ranks are LLM's own")
