"""One rank around `ModelRunnerCpp`. Only rank 0 calls its executor; on the others that works from its own thread."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.backends.external import InFlightRuntime, Output, published_tokenizer, rejection
from pipeline.backends.trtllm.arguments import generate_arguments, load_arguments
from pipeline.backends.trtllm.generate import final_tokens, make_request
from pipeline.backends.trtllm.toolchain import showing
from pipeline.errors import RequestFailed
from pipeline.models import tokenizer
from pipeline.runtime.ending import Ending
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation


class EngineRuntime(InFlightRuntime):
    def __init__(self, plan: Plan, folder: Path, world: World) -> None:
        os.environ.update(showing(plan.launch.devices))
        from tensorrt_llm.runtime import ModelRunnerCpp

        words = None
        if world.rank == 0:
            files = tokenizer.engine_files(folder) if plan.stages["build"].key else None
            words = tokenizer.from_files(files) if files else published_tokenizer(plan)
        super().__init__(plan.engine, words, world.local_rank)
        self._world = world
        self._runner = ModelRunnerCpp.from_dir(
            str(folder), rank=world.rank, gather_generation_logits=True, **load_arguments(plan)
        )
        self._running: dict[int, tuple[int, dict[str, Any], list[int]]] = {}  # by its id: ticket, arguments, tokens

    def _start(self, ticket: int, request: GenerateRequest, ending: Ending) -> Callable[[], None]:
        arguments, stop_words = generate_arguments(
            request.generation, self._engine, self._tokenizer, request.stop_rules
        )
        request_id = self._enqueue(request.token_ids, arguments, stop_words, streaming=True)
        self._running[request_id] = ticket, arguments, []
        return lambda: self._runner.session.cancel_request(request_id) if request_id in self._running else None

    def _enqueue(
        self, prompt: Sequence[int], arguments: dict[str, Any], stop_words: list[list[int]], **switches: bool
    ) -> Any:
        """Returns the executor's id for the request."""
        try:
            request = make_request(prompt, arguments, stop_words, **switches)
        except RuntimeError as error:  # its constructors check each value
            raise rejection(error) from None
        return self._runner.session.enqueue_request(request)

    def _news(self) -> Iterator[tuple[int, Output | RequestFailed]]:
        for response in self._runner.session.await_responses():
            ticket, arguments, tokens = self._running[response.request_id]
            if response.has_error():
                del self._running[response.request_id]
                yield ticket, rejection(response.error_msg)
                continue
            result = response.result
            if result.is_final:
                del self._running[response.request_id]
            if ticket in self._open:  # one that was cancelled may end with no beams at all
                if arguments["num_beams"] > 1:  # its responses have all the tokens so far
                    tokens.clear()
                tokens += final_tokens(result, arguments["end_id"]) if result.is_final else result.output_token_ids[0]
                yield ticket, Output(tokens, result.is_final)

    def _prefill(self, prompt: Sequence[int]) -> Any:
        return self._greedy(prompt, 1, return_context_logits=True).context_logits

    def _decode(self, prompt: Sequence[int], count: int) -> tuple[Sequence[int], Any]:
        result = self._greedy(prompt, count, return_generation_logits=True)
        return result.output_token_ids[0], result.generation_logits[0]

    def _greedy(self, prompt: Sequence[int], count: int, **logits: bool) -> Any:
        arguments, _ = generate_arguments(Generation(count, ignore_eos=True), self._engine, None)
        request_id = self._enqueue(prompt, arguments, [], **logits)
        response = self._runner.session.await_responses(request_id)[-1]
        if response.has_error():
            raise rejection(response.error_msg)
        return response.result

    def warm_up(self) -> None:
        self._greedy([0], 1)

    def stop(self) -> None:
        self._world.barrier()
        del self._runner  # rank 0's executor, as it goes, ends the others'

    follow = stop
