"""Triton Inference Server's `tensorrtllm` backend: the config of the engine's model, and a client for that model."""

import itertools
import secrets
import threading
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from pipeline.backends.exporter import TritonBackend, TritonTensor
from pipeline.backends.external import AnswerTracker, EngineOutput, request_failure
from pipeline.backends.trtllm.arguments import NO_END, PENALTIES, generate_arguments, load_arguments
from pipeline.backends.trtllm.export import describe_host, plan_release
from pipeline.backends.trtllm.generate import usable_stop_words
from pipeline.backends.trtllm.toolchain import LAST_WITH_ENGINES, LIBRARY, OLDEST
from pipeline.config import Config
from pipeline.errors import Failed, Problem, RequestFailed
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation, UpdateCallback
from pipeline.text import first_line

_IMAGE = "trtllm-python-py3"
_INPUTS = (
    TritonTensor("input_ids", "INT32", (-1,)),
    TritonTensor("input_lengths", "INT32"),
    TritonTensor("request_output_len", "INT32"),
    TritonTensor("end_id", "INT32"),
    TritonTensor("pad_id", "INT32"),
    TritonTensor("stop_words_list", "INT32", (2, -1)),
    TritonTensor("bad_words_list", "INT32", (2, -1)),
    TritonTensor("beam_width", "INT32"),
    TritonTensor("temperature", "FP32"),
    TritonTensor("runtime_top_k", "INT32"),
    TritonTensor("runtime_top_p", "FP32"),
    TritonTensor("len_penalty", "FP32"),
    TritonTensor("early_stopping", "INT32"),  # NVIDIA's template says BOOL, but the backend reads it as an integer
    TritonTensor("repetition_penalty", "FP32"),
    TritonTensor("seed", "UINT64"),
    TritonTensor("stop", "BOOL"),
    TritonTensor("streaming", "BOOL"),
)
_OUTPUTS = (
    TritonTensor("output_ids", "INT32", (-1, -1)),
    TritonTensor("sequence_length", "INT32", (-1,)),
    TritonTensor("context_logits", "FP32", (-1, -1)),
    TritonTensor("generation_logits", "FP32", (-1, -1, -1)),
)
_NUMPY_TYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "BOOL": np.bool_}
_INPUT_DTYPES = {tensor.name: _NUMPY_TYPES[tensor.type] for tensor in _INPUTS}
# The input for each of ModelRunnerCpp's arguments that has another name here.
_INPUT_NAMES = {
    "max_new_tokens": "request_output_len",
    "num_beams": "beam_width",
    "length_penalty": "len_penalty",
    "random_seed": "seed",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
}
# In 1.2, the backend cannot leave the prompt out of the penalties, and passes min_p to another parameter.
_UNSUPPORTED_KEYS = [f"generation.{name}" for name in (*PENALTIES, "min_p", "logit_bias")]


def triton_problems(config: Config) -> Iterator[Problem]:
    """Yields a problem for each generation setting that the tensorrtllm backend would not follow."""
    for key in config.changed(*_UNSUPPORTED_KEYS):
        cause = "is not supported by Triton's tensorrtllm backend"
        yield config.problem(key, cause, {"serve": "openai"}, advice="Drop it")
    yield from _length_penalty_problems(config.settings.generation)


def _length_penalty_problems(generation: Generation) -> Iterator[Problem]:
    """Yields a problem for a beam search with a length penalty, which 1.2's backend passes to another parameter."""
    if generation.num_beams > 1 and generation.length_penalty:
        key = "generation.length_penalty"
        cause = "would be ignored by the beam search of Triton's tensorrtllm backend"
        yield Problem(cause, [{key: 0}, {"serve": "openai"}], key=key, value=generation.length_penalty)


def _model_parameters(plan: Plan, engine_dir: str) -> dict[str, object]:
    """Returns the parameters in the config.pbtxt of the engine's model."""
    arguments = load_arguments(plan)
    parameters: dict[str, object] = {
        "gpt_model_path": engine_dir,
        "gpt_model_type": "inflight_fused_batching",
        "max_beam_width": plan.engine.limits.max_beam_width,  # left out, it is 1 whatever the engine allows
        "batch_scheduler_policy": "guaranteed_no_evict",
        "exclude_input_in_output": "true",
        "enable_kv_cache_reuse": "false",  # left out, all clients share their prompts' cached blocks
        "max_tokens_in_paged_kv_cache": arguments["max_tokens_in_paged_kv_cache"],
        # The model does not load without these three. Empty, they turn guided decoding off.
        "tokenizer_dir": "",
        "xgrammar_tokenizer_info_path": "",
        "guided_decoding_backend": "",
    }
    if "max_attention_window_size" in arguments:
        parameters["max_attention_window_size"] = ",".join(map(str, arguments["max_attention_window_size"]))
    if plan.launch.devices:
        parameters["gpu_device_ids"] = ",".join(map(str, plan.launch.devices))
    return parameters


def _requirements(plan: Plan) -> tuple[str, ...]:
    """Returns what a machine needs to serve the engine with Triton, in words."""
    release = plan_release(plan) or f"{OLDEST} or {LAST_WITH_ENGINES}"
    triton = f"Triton with the tensorrtllm and Python backends, for TensorRT-LLM {release} (a {_IMAGE} image)"
    return triton, describe_host(plan)


class _EngineModelClient:
    """Calls the engine's model from within another model of the same Triton server, with a thread for each request."""

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer, triton: Any, model_name: str) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._triton = triton
        self._model_name = model_name
        # The ids start at random, since both text models and outside clients name requests to the same model.
        self._request_ids = itertools.count(secrets.randbits(48))
        self._active: set[int] = set()

    def submit(self, request: GenerateRequest, sink: UpdateCallback) -> int:
        """Starts the request, and returns its id."""
        request_id = next(self._request_ids)
        self._active.add(request_id)
        threading.Thread(target=self._serve, args=(request_id, request, sink), daemon=True).start()
        return request_id

    def cancel(self, request_id: int) -> None:
        """Makes the request's thread stop at its next token."""
        self._active.discard(request_id)

    def _serve(self, request_id: int, request: GenerateRequest, sink: UpdateCallback) -> None:
        """Runs one request, and gives the sink any error."""
        try:
            self._generate(request_id, request, sink)
        except RequestFailed as failure:
            sink(failure)
        except Exception as error:
            sink(Failed(first_line(error)))
        finally:
            self._active.discard(request_id)

    def _generate(self, request_id: int, request: GenerateRequest, sink: UpdateCallback) -> None:
        """Runs the request to its end, and gives the sink its updates. A cancelled one ends with the tokens so far.

        If the answer ends before the engine does, the engine is told to stop.
        """
        max_new_tokens = request.generation.max_new_tokens
        stop_checker = StopChecker(request, self._engine.end_token_ids, self._tokenizer)
        tracker = AnswerTracker(request, stop_checker, LIBRARY)
        inputs = _request_inputs(request, self._engine, self._tokenizer)
        (end_id,) = inputs["end_id"]

        token_ids: list[int] = []
        stream = self._stream_tokens(request_id, inputs)
        for token_id in stream:
            token_ids.append(token_id)
            update = tracker.process(EngineOutput(token_ids, finished=False))
            if update:
                sink(update)
            if isinstance(update, GenerateOutput):
                break
            if request_id not in self._active:
                sink(GenerateOutput(tuple(token_ids), stop_checker.text(token_ids), "length", ()))
                break
        else:
            if end_id != NO_END and len(token_ids) < max_new_tokens and self._fits_kv_cache(request, token_ids):
                token_ids.append(end_id)  # the backend leaves it out
            sink(cast(GenerateOutput, tracker.process(EngineOutput(token_ids, finished=True))))

        # The engine knows the end tokens, but not every tokenization of a stop string, nor that a client has left.
        if token_ids and token_ids[-1] not in stop_checker.end_ids and len(token_ids) < max_new_tokens:
            list(self._infer(request_id, inputs | {"stop": [True]}))
        list(stream)

    def _fits_kv_cache(self, request: GenerateRequest, token_ids: list[int]) -> bool:
        """Returns whether the prompt and `token_ids` fit in the KV cache, by sending them as a one-token request.

        The backend does not say why a beam ended. If they fit, the beam reached its end token and was not cut off.
        """
        longer = GenerateRequest((*request.token_ids, *token_ids), Generation(1))
        try:
            list(self._stream_tokens(next(self._request_ids), _request_inputs(longer, self._engine, self._tokenizer)))
        except Failed:
            return False
        return True

    def _stream_tokens(self, request_id: int, inputs: dict[str, list[Any]]) -> Iterator[int]:
        """Yields the tokens of the best beam. Raises RequestFailed if the engine rejects the request."""
        for response in self._infer(request_id, inputs):
            if response.has_error():
                raise request_failure(LIBRARY, response.error().message())
            outputs = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
            if outputs:
                length = outputs["sequence_length"][0, 0]
                yield from outputs["output_ids"][0, 0, :length].tolist()

    def _infer(self, request_id: int, inputs: dict[str, list[Any]]) -> Iterator[Any]:
        """Sends a batch of one to the engine's model, and yields its responses."""
        request = self._triton.InferenceRequest(
            model_name=self._model_name,
            request_id=str(request_id),
            inputs=[self._triton.Tensor(name, np.array([row], _INPUT_DTYPES[name])) for name, row in inputs.items()],
            requested_output_names=["output_ids", "sequence_length"],
        )
        yield from request.exec(decoupled=True)


def _request_inputs(request: GenerateRequest, engine: EngineSpec, tokenizer: Tokenizer) -> dict[str, list[Any]]:
    """Returns the input tensors' values, by name. They are the arguments that a run gives ModelRunnerCpp.

    Raises RequestFailed for a beam search with a length penalty.
    """
    for problem in _length_penalty_problems(request.generation):
        raise RequestFailed(f"length_penalty={problem.value} {problem.cause}. Send length_penalty 0.")

    arguments, stop_words = generate_arguments(request.generation, engine, tokenizer, request.stop_rules)
    inputs: dict[str, list[Any]] = {_INPUT_NAMES.get(name, name): [value] for name, value in arguments.items()}
    inputs["input_ids"] = list(request.token_ids)
    inputs["input_lengths"] = [len(request.token_ids)]
    # It streams whether or not the client does, so that stop strings are seen in time.
    inputs["streaming"] = [request.generation.num_beams == 1]

    stop_words = usable_stop_words(stop_words, request.token_ids)
    stop_tokens = list(itertools.chain.from_iterable(stop_words))
    if stop_tokens:  # one row has all their tokens, and the other has where each word ends
        ends = list(itertools.accumulate(map(len, stop_words)))
        inputs["stop_words_list"] = [stop_tokens, ends + [-1] * (len(stop_tokens) - len(ends))]
    return inputs


TENSORRTLLM = TritonBackend(
    "tensorrtllm", _IMAGE, _INPUTS, _OUTPUTS, _model_parameters, _requirements, _EngineModelClient
)
