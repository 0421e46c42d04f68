"""One rank around `ModelRunnerCpp`. Only rank 0 calls its executor; on other ranks that works from its own thread."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.backends.external import EngineOutput, request_failure, visible_devices_env
from pipeline.backends.published import load_published_tokenizer
from pipeline.backends.trtllm.arguments import generate_arguments, load_arguments
from pipeline.backends.trtllm.generate import final_tokens, make_request
from pipeline.backends.trtllm.shared import TrtllmRuntime
from pipeline.errors import RequestFailed
from pipeline.models import tokenizer
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.stop_checker import StopChecker
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation


class _EnqueuedRequest(NamedTuple):
    """A request that the executor has not finished with."""

    request_id: int  # our id for the request, not the executor's
    arguments: dict[str, Any]
    token_ids: list[int]  # the tokens generated so far


class ModelRunnerRuntime(TrtllmRuntime):
    """Feeds requests to the executor of a `ModelRunnerCpp`."""

    def __init__(self, plan: Plan, folder: Path, world: World) -> None:
        """Sets the visible GPUs for this process, and loads this rank's engine. Rank 0 also loads the tokenizer."""
        os.environ.update(visible_devices_env(plan.launch.devices))
        from tensorrt_llm.runtime import ModelRunnerCpp

        super().__init__(plan.engine, _load_tokenizer(plan, folder) if world.rank == 0 else None)
        self._gpu_index = world.local_rank
        self._world = world
        self._runner = ModelRunnerCpp.from_dir(
            str(folder), rank=world.rank, gather_generation_logits=True, **load_arguments(plan)
        )
        self._enqueued: dict[int, _EnqueuedRequest] = {}  # keyed by the executor's id

    def _start_request(
        self, request_id: int, request: GenerateRequest, stop_checker: StopChecker
    ) -> Callable[[], None]:
        """Enqueues a streaming request in the executor, and returns a function that cancels it."""
        arguments, stop_words = generate_arguments(
            request.generation, self._engine, self._tokenizer, request.stop_rules
        )
        executor_id = self._enqueue(request.token_ids, arguments, stop_words, streaming=True)
        self._enqueued[executor_id] = _EnqueuedRequest(request_id, arguments, [])

        def abort() -> None:
            if executor_id in self._enqueued:
                self._runner.session.cancel_request(executor_id)

        return abort

    def _enqueue(
        self, prompt: Sequence[int], arguments: dict[str, Any], stop_words: list[list[int]], **switches: bool
    ) -> Any:
        """Hands a request to the executor, and returns the executor's id. Raises RequestFailed for a rejected value."""
        try:
            request = make_request(prompt, arguments, stop_words, **switches)
        except RuntimeError as error:  # TensorRT-LLM's constructors check each value
            raise request_failure(self.library, error) from None
        return self._runner.session.enqueue_request(request)

    def _wait_for_outputs(self) -> Iterator[tuple[int, EngineOutput | RequestFailed]]:
        """Waits for the executor's responses, and yields each request's tokens so far, or its failure."""
        for response in self._runner.session.await_responses():
            request_id, arguments, token_ids = self._enqueued[response.request_id]
            if response.has_error():
                del self._enqueued[response.request_id]
                yield request_id, request_failure(self.library, response.error_msg)
                continue

            result = response.result
            if result.is_final:
                del self._enqueued[response.request_id]
            if request_id not in self._running:  # a cancelled request may end with no beams at all
                continue

            if arguments["num_beams"] > 1:  # each response of a beam search has all the tokens so far
                token_ids.clear()
            if result.is_final:
                token_ids += final_tokens(result, arguments["end_id"])
            else:
                token_ids += result.output_token_ids[0]
            yield request_id, EngineOutput(token_ids, result.is_final)

    def _prompt_logits(self, prompt: Sequence[int]) -> Any:
        return self._run_greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode_greedily(self, prompt: Sequence[int], num_tokens: int) -> tuple[Sequence[int], Any]:
        result = self._run_greedy(prompt, num_tokens, return_generation_logits=True)
        return result.output_token_ids[0], result.generation_logits[0]

    def _run_greedy(self, prompt: Sequence[int], num_tokens: int, **logit_switches: bool) -> Any:
        """Generates exactly `num_tokens` greedy tokens, and returns the executor's result."""
        arguments, _ = generate_arguments(Generation(num_tokens, ignore_eos=True), self._engine, None)
        executor_id = self._enqueue(prompt, arguments, [], **logit_switches)
        response = self._runner.session.await_responses(executor_id)[-1]
        if response.has_error():
            raise request_failure(self.library, response.error_msg)
        return response.result

    def warm_up(self) -> None:
        """Generates one token, so that the first request does not pay for the set-up."""
        self._run_greedy([0], 1)

    def stop(self) -> None:
        """Waits for all ranks, then deletes the runner. Rank 0's executor ends the others' as it is deleted."""
        self._world.barrier()
        del self._runner

    def follow(self) -> None:
        """Waits until rank 0 stops, then deletes the runner. Meanwhile the executor's own thread serves rank 0."""
        self.stop()


def _load_tokenizer(plan: Plan, folder: Path) -> Tokenizer | None:
    """Returns the tokenizer stored with an engine that we built, or the published one, or None if none is planned."""
    files = tokenizer.engine_files(folder) if plan.stages["build"].key else None
    if files:
        return tokenizer.from_files(files)
    return load_published_tokenizer(plan)
