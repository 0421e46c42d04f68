"""One rank around `ModelRunnerCpp`. Only rank 0 calls it; on the others it works from a thread of its own."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.backends.trtllm.answers import Transcript, memory_in_use, published_tokenizer, score
from pipeline.backends.trtllm.arguments import generate_arguments, load_arguments
from pipeline.backends.trtllm.toolchain import showing
from pipeline.models import tokenizer
from pipeline.runtime.ending import Ending
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generated, GenerateRequest, Generation, Request, ScoreRequest, Update

Updates = list[tuple[int, Update]]

_GATHERING_S = 0.005  # requests that are sent together arrive one by one, and the first must not leave alone


def _runner_class() -> Any:
    from tensorrt_llm.runtime import ModelRunnerCpp

    class Runner(ModelRunnerCpp):  # type: ignore[misc]
        # Upstream asks for all the logits that an engine can give, and copies them again at each streamed step.
        gather_context_logits = False
        gather_generation_logits = False

        def _prepare_outputs(self, outputs: Any, input_lengths: Any) -> Any:
            """Under pp, upstream's waits here for logits that no rank sends; rank 0 already has them."""
            return outputs

    return Runner


def _in_effect(generation: Generation) -> Generation:
    """A server gives every request a seed of its own, which must not keep greedy ones apart."""
    return generation if generation.temperature else replace(generation, seed=0)


class EngineRuntime:
    """`generate` takes one batch with one set of settings, so requests wait for the batch before them."""

    def __init__(self, plan: Plan, folder: Path, world: World) -> None:
        os.environ.update(showing(plan.launch.devices))
        self._engine, self._world = plan.engine, world
        self._runner = _runner_class().from_dir(
            str(folder), rank=world.rank, gather_generation_logits=True, **load_arguments(plan.engine)
        )
        if world.rank == 0:
            files = tokenizer.engine_files(folder) if plan.stages["build"].key else None
            self._tokenizer = tokenizer.from_files(files) if files else published_tokenizer(plan)
        self._queued: dict[int, Request] = {}
        self._open: dict[int, Transcript] = {}
        self._steps: Iterator[Updates] | None = None
        self._last_arrival = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._steps)

    def submit(self, ticket: int, request: Request) -> None:
        self._queued[ticket] = request
        self._last_arrival = time.monotonic()

    def cancel(self, ticket: int) -> None:
        """A batch that has begun runs to its end, unheard."""
        self._queued.pop(ticket, None)
        self._open.pop(ticket, None)

    def step(self) -> Updates:
        if not self._steps and self._queued:
            ticket, first = next(iter(self._queued.items()))
            if isinstance(first, ScoreRequest):
                del self._queued[ticket]
                return [(ticket, score(first, self._engine.model.vocab_size, self._prefill, self._decode))]
            wait = self._last_arrival + _GATHERING_S - time.monotonic()
            if wait > 0 and len(self._queued) < self._engine.limits.max_batch_size:
                time.sleep(wait)
                return []
            self._steps = self._generate(self._take_batch(first.generation), first.generation)
        if self._steps and (updates := next(self._steps, None)) is not None:
            return updates
        self._steps = None
        return []

    def _take_batch(self, generation: Generation) -> dict[int, GenerateRequest]:
        alike = (
            (ticket, request)
            for ticket, request in self._queued.items()
            if isinstance(request, GenerateRequest) and _in_effect(request.generation) == _in_effect(generation)
        )
        batch = dict(islice(alike, self._engine.limits.max_batch_size))
        self._queued = {ticket: request for ticket, request in self._queued.items() if ticket not in batch}
        return batch

    def _generate(self, batch: dict[int, GenerateRequest], generation: Generation) -> Iterator[Updates]:
        ending = Ending(generation, self._engine.end_token_ids, self._tokenizer)
        arguments, stop_words = generate_arguments(generation, self._engine, self._tokenizer)
        self._open = {ticket: Transcript(request, ending, arguments["end_id"]) for ticket, request in batch.items()}
        stream = self._call(
            [request.token_ids for request in batch.values()],
            **arguments,
            stop_words_list=[stop_words] * len(batch) if stop_words else None,
            streaming=True,
            return_all_generated_tokens=generation.num_beams > 1,
        )
        rows: dict[int, list[int]] = {}
        for outputs in stream:
            ids, lengths = outputs["output_ids"][:, 0].cpu(), outputs["sequence_lengths"][:, 0].tolist()
            for row, (ticket, request) in enumerate(batch.items()):
                rows[ticket] = ids[row, len(request.token_ids) : lengths[row]].tolist()
            yield self._hear(rows, final=False)
        yield self._hear(rows, final=True)

    def _hear(self, rows: dict[int, list[int]], *, final: bool) -> Updates:
        heard = [(ticket, transcript.hear(rows[ticket], final=final)) for ticket, transcript in self._open.items()]
        for ticket, update in heard:
            if isinstance(update, Generated):
                del self._open[ticket]
        return [(ticket, update) for ticket, update in heard if update]

    def _prefill(self, prompt: Sequence[int]) -> Any:
        return self._greedy(prompt, 1, prompt_logits=True)["context_logits"][0]

    def _decode(self, prompt: Sequence[int], count: int) -> tuple[list[int], Any]:
        outputs = self._greedy(prompt, count, output_generation_logits=True)
        picked = outputs["output_ids"][0, 0, len(prompt) : int(outputs["sequence_lengths"][0, 0])].tolist()
        return picked, outputs["generation_logits"][0, 0]

    def _greedy(self, prompt: Sequence[int], count: int, **wanted: bool) -> Any:
        arguments, _ = generate_arguments(Generation(count, ignore_eos=True), self._engine, None)
        return self._call([prompt], **arguments, **wanted)

    def _call(self, prompts: Sequence[Sequence[int]], *, prompt_logits: bool = False, **arguments: Any) -> Any:
        import torch

        self._runner.gather_context_logits = prompt_logits
        # It pads every row to this length, at every step.
        needed = max(map(len, prompts)) + arguments["max_new_tokens"]
        self._runner.max_seq_len = min(needed, self._engine.limits.max_seq_len)
        tensors = [torch.tensor(prompt, dtype=torch.int32) for prompt in prompts]
        return self._runner.generate(tensors, return_dict=True, output_sequence_lengths=True, **arguments)

    def warm_up(self) -> None:
        self._greedy([0], 1)

    def resting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stop(self) -> None:
        self._world.barrier()
        del self._steps, self._runner  # rank 0's executor, as it goes, ends the others'

    follow = stop

    def device_memory(self) -> int | None:
        return memory_in_use(self._world.local_rank)
