"""In leader mode the engine is Triton's `tensorrt_llm` model. This runs inside the text model, and calls that one."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Iterator
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.trtllm.arguments import NO_END, generate_arguments
from pipeline.errors import Failed
from pipeline.launch.ranks import Sink
from pipeline.models import tokenizer
from pipeline.requests.validator import Intake
from pipeline.runtime.ending import Ending
from pipeline.serve.service import Service
from pipeline.serve.triton.relay import LINE_LIMIT, Relay
from pipeline.serve.triton.repository import ENGINE_INPUTS, ENGINE_MODEL, TERMS, TERMS_VERSION, Terms
from pipeline.spec.work import Generated, GenerateRequest, Partial
from pipeline.store.files import read_versioned
from pipeline.text import first_line

_TYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "BOOL": np.bool_}
_DTYPES = {tensor.name: _TYPES[tensor.type] for tensor in ENGINE_INPUTS}
_RENAMED = {
    "max_new_tokens": "request_output_len",
    "num_beams": "beam_width",
    "length_penalty": "len_penalty",
    "random_seed": "seed",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
}


def start_relay(folder: Path, triton: Any) -> socket.socket:
    """The text model's end of a connection to a relay in this process. `triton` is the Python backend's module."""
    terms = read_versioned(folder / TERMS, Terms, TERMS_VERSION)
    intake = Intake(terms.engine, terms.generation, tokenizer.from_files(tokenizer.engine_files(folder)))
    relay = Relay(Service(intake, _Executor(intake, triton), terms.max_queue), terms.chat, terms.max_body_mib)
    theirs, ours = socket.socketpair()

    async def attend() -> None:
        await relay.attend(*await asyncio.open_unix_connection(sock=ours, limit=LINE_LIMIT))

    threading.Thread(target=asyncio.run, args=(attend(),), daemon=True).start()
    return theirs


class _Executor:
    def __init__(self, intake: Intake, triton: Any) -> None:
        self._intake, self._triton = intake, triton
        self._tickets = count(secrets.randbits(48))  # both text models, and clients too, name requests there
        self._wanted: set[int] = set()

    def submit(self, request: GenerateRequest, sink: Sink) -> int:
        self._wanted.add(ticket := next(self._tickets))
        threading.Thread(target=self._generate, args=(ticket, request, sink), daemon=True).start()
        return ticket

    def cancel(self, ticket: int) -> None:
        self._wanted.discard(ticket)

    def _generate(self, ticket: int, request: GenerateRequest, sink: Sink) -> None:
        generation, tokens = request.generation, list[int]()
        ending = Ending(generation, self._intake.engine.end_token_ids, self._intake.tokenizer)
        try:
            inputs, reason = _inputs(request, self._intake), None
            coming = self._tokens(ticket, inputs)
            for token in coming:
                tokens.append(token)
                if (reason := ending.reason(tokens)) or ticket not in self._wanted:
                    break
                if request.stream and inputs["streaming"] == [True]:
                    sink(Partial((token,)))
            else:  # only its `end_id` ends a sequence early without appearing in it
                tokens += [end for end in inputs["end_id"] if end != NO_END]
            sink(Generated(tuple(tokens), ending.text(tokens), reason or "stop", ()))
            # It knows the end tokens, but not every spelling of a stop string, nor that a client has left.
            if tokens and tokens[-1] not in ending.end_ids and len(tokens) < generation.max_new_tokens:
                list(self._call(ticket, inputs | {"stop": [True]}))
            list(coming)
        except Exception as error:
            sink(Failed(first_line(error)))
        finally:
            self._wanted.discard(ticket)

    def _tokens(self, ticket: int, inputs: dict[str, list[Any]]) -> Iterator[int]:
        """Of the best beam."""
        for response in self._call(ticket, inputs):
            if response.has_error():
                raise Failed(response.error().message())
            if outputs := {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}:
                yield from outputs["output_ids"][0, 0, : outputs["sequence_length"][0, 0]].tolist()

    def _call(self, ticket: int, inputs: dict[str, list[Any]]) -> Iterator[Any]:
        request = self._triton.InferenceRequest(
            model_name=ENGINE_MODEL,
            request_id=str(ticket),
            inputs=[self._triton.Tensor(name, np.array([row], _DTYPES[name])) for name, row in inputs.items()],
            requested_output_names=["output_ids", "sequence_length"],
        )
        yield from request.exec(decoupled=True)


def _inputs(request: GenerateRequest, intake: Intake) -> dict[str, list[Any]]:
    """The arguments that a run gives TensorRT-LLM's runner, as tensors."""
    arguments, stop_words = generate_arguments(request.generation, intake.engine, intake.tokenizer)
    inputs: dict[str, list[Any]] = {_RENAMED.get(name, name): [value] for name, value in arguments.items()}
    inputs |= {"input_ids": list(request.token_ids), "input_lengths": [len(request.token_ids)]}
    inputs["streaming"] = [request.generation.num_beams == 1]  # asked for or not, so that stop strings are seen in time
    if tokens := list(chain.from_iterable(stop_words)):  # a row of all their tokens, and a row of where each ends
        ends = list(accumulate(map(len, stop_words)))
        inputs["stop_words_list"] = [tokens, ends + [-1] * (len(tokens) - len(ends))]
    return inputs
