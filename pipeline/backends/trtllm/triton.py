"""Triton's `tensorrtllm` backend: the config of the engine's model, and the requests that it takes."""

import secrets
import threading
from collections.abc import Iterator
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any, cast

import numpy as np

from pipeline.backends import Tensor, TritonBackend
from pipeline.backends.external import Transcript, rejection
from pipeline.backends.trtllm.arguments import NO_END, generate_arguments, load_arguments
from pipeline.backends.trtllm.builder import built_with
from pipeline.backends.trtllm.export import machine
from pipeline.backends.trtllm.generate import usable
from pipeline.backends.trtllm.shared import triton_beam_problems
from pipeline.backends.trtllm.toolchain import LAST_WITH_ENGINES, OLDEST
from pipeline.errors import Failed, RequestFailed
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.ending import Ending
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generated, GenerateRequest, Generation, Sink
from pipeline.text import first_line

_IMAGE = "trtllm-python-py3"
_INPUTS = (
    Tensor("input_ids", "INT32", (-1,)),
    Tensor("input_lengths", "INT32"),
    Tensor("request_output_len", "INT32"),
    Tensor("end_id", "INT32"),
    Tensor("pad_id", "INT32"),
    Tensor("stop_words_list", "INT32", (2, -1)),
    Tensor("bad_words_list", "INT32", (2, -1)),
    Tensor("beam_width", "INT32"),
    Tensor("temperature", "FP32"),
    Tensor("runtime_top_k", "INT32"),
    Tensor("runtime_top_p", "FP32"),
    Tensor("len_penalty", "FP32"),
    Tensor("early_stopping", "INT32"),  # NVIDIA's template says BOOL, but the backend reads it as an integer
    Tensor("repetition_penalty", "FP32"),
    Tensor("seed", "UINT64"),
    Tensor("stop", "BOOL"),
    Tensor("streaming", "BOOL"),
)
_OUTPUTS = (
    Tensor("output_ids", "INT32", (-1, -1)),
    Tensor("sequence_length", "INT32", (-1,)),
    Tensor("context_logits", "FP32", (-1, -1)),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
)
_TYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "BOOL": np.bool_}
_DTYPES = {tensor.name: _TYPES[tensor.type] for tensor in _INPUTS}
_RENAMED = {
    "max_new_tokens": "request_output_len",
    "num_beams": "beam_width",
    "length_penalty": "len_penalty",
    "random_seed": "seed",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
}


def _parameters(plan: Plan, engine_dir: str) -> dict[str, object]:
    loaded = load_arguments(plan)
    parameters: dict[str, object] = {
        "gpt_model_path": engine_dir,
        "gpt_model_type": "inflight_fused_batching",
        "max_beam_width": plan.engine.limits.max_beam_width,  # left out, it is 1 whatever the engine allows
        "batch_scheduler_policy": "guaranteed_no_evict",
        "exclude_input_in_output": "true",
        "enable_kv_cache_reuse": "false",  # left out, all clients share their prompts' cached blocks
        "max_tokens_in_paged_kv_cache": loaded["max_tokens_in_paged_kv_cache"],
        # It does not load without these. Empty, they turn guided decoding off.
        **dict.fromkeys(("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"), ""),
    }
    if windows := loaded.get("max_attention_window_size"):
        parameters["max_attention_window_size"] = ",".join(map(str, windows))
    if plan.launch.devices:
        parameters["gpu_device_ids"] = ",".join(map(str, plan.launch.devices))
    return parameters


def _needs(plan: Plan) -> tuple[str, ...]:
    folder = plan.stages["build"].path
    release = built_with(plan.engine, Path(folder) if folder else None) or f"{OLDEST} or {LAST_WITH_ENGINES}"
    triton = f"Triton with the tensorrtllm and Python backends, for TensorRT-LLM {release} (a {_IMAGE} image)"
    return triton, machine(plan)


class _Client:
    """Calls the engine's model from within another model of the same Triton."""

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer, triton: Any, model_name: str) -> None:
        self._engine, self._tokenizer, self._triton, self._model_name = engine, tokenizer, triton, model_name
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
        transcript = Transcript(request, ending := Ending(request, self._engine.end_token_ids, self._tokenizer))
        try:
            inputs, update = _inputs(request, self._engine, self._tokenizer), None
            coming, (end_id,) = self._tokens(ticket, inputs), inputs["end_id"]
            for token in coming:
                tokens.append(token)
                if update := transcript.hear(tokens, final=False):
                    sink(update)
                if isinstance(update, Generated):
                    break
                if ticket not in self._wanted:
                    sink(Generated(tuple(tokens), ending.text(tokens), "length", ()))
                    break
            else:
                if end_id != NO_END and len(tokens) < generation.max_new_tokens and self._has_room(request, tokens):
                    tokens.append(end_id)  # which it leaves out
                sink(cast(Generated, transcript.hear(tokens, final=True)))
            # It knows the end tokens, but not every spelling of a stop string, nor that a client has left.
            if tokens and tokens[-1] not in ending.end_ids and len(tokens) < generation.max_new_tokens:
                list(self._call(ticket, inputs | {"stop": [True]}))
            list(coming)
        except RequestFailed as failure:
            sink(failure)
        except Exception as error:
            sink(Failed(first_line(error)))
        finally:
            self._wanted.discard(ticket)

    def _has_room(self, request: GenerateRequest, tokens: list[int]) -> bool:
        """The backend does not say why a beam ended. If its KV cache cut it off, it rejects the whole as a prompt."""
        more = GenerateRequest((*request.token_ids, *tokens), Generation(1))
        try:
            list(self._tokens(next(self._tickets), _inputs(more, self._engine, self._tokenizer)))
        except Failed:
            return False
        return True

    def _tokens(self, ticket: int, inputs: dict[str, list[Any]]) -> Iterator[int]:
        """Of the best beam."""
        for response in self._call(ticket, inputs):
            if response.has_error():
                raise rejection(response.error().message())
            if outputs := {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}:
                yield from outputs["output_ids"][0, 0, : outputs["sequence_length"][0, 0]].tolist()

    def _call(self, ticket: int, inputs: dict[str, list[Any]]) -> Iterator[Any]:
        request = self._triton.InferenceRequest(
            model_name=self._model_name,
            request_id=str(ticket),
            inputs=[self._triton.Tensor(name, np.array([row], _DTYPES[name])) for name, row in inputs.items()],
            requested_output_names=["output_ids", "sequence_length"],
        )
        yield from request.exec(decoupled=True)


def _inputs(request: GenerateRequest, engine: EngineSpec, tokenizer: Tokenizer) -> dict[str, list[Any]]:
    """The arguments that a run gives TensorRT-LLM's runner, as tensors."""
    for problem in triton_beam_problems(request.generation):
        raise RequestFailed(f"length_penalty={problem.value} {problem.cause}. Send length_penalty 0.")
    arguments, stop_words = generate_arguments(request.generation, engine, tokenizer, request.stop_rules)
    inputs: dict[str, list[Any]] = {_RENAMED.get(name, name): [value] for name, value in arguments.items()}
    inputs |= {"input_ids": list(request.token_ids), "input_lengths": [len(request.token_ids)]}
    inputs["streaming"] = [request.generation.num_beams == 1]  # asked for or not, so that stop strings are seen in time
    stop_words = usable(stop_words, request.token_ids)
    if tokens := list(chain.from_iterable(stop_words)):  # a row of all their tokens, and a row of where each ends
        ends = list(accumulate(map(len, stop_words)))
        inputs["stop_words_list"] = [tokens, ends + [-1] * (len(tokens) - len(ends))]
    return inputs


TENSORRTLLM = TritonBackend("tensorrtllm", _IMAGE, _INPUTS, _OUTPUTS, _parameters, _needs, _Client)
