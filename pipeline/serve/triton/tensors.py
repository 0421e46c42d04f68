"""The text model's tensors, named as in NVIDIA's TensorRT-LLM ensemble, and their conversion to and from requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.backends import TritonTensor, get_backend
from pipeline.errors import Refused
from pipeline.guard.access import CACHE_OWNER_FIELDS
from pipeline.requests.messages import UnreadableInput, read_json
from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import GenerateRequest, PromptRow

TensorRows = Mapping[str, list[list[Any]]]  # each tensor's rows, one for each prompt, by the tensor's name
_PromptInputs = Mapping[str, list[Any]]  # one prompt's row of each tensor

_DEFAULT_PAD_ID = -1
_GUIDE_TYPE = "guided_decoding_guide_type"
_GUIDE = "guided_decoding_guide"
# The inputs that a native Triton backend may lack.
_OPTIONAL_IN_NATIVE_BACKENDS = ("frequency_penalty", "presence_penalty", "min_p")

# These go to the preprocessor under their own names.
_PARAMETER_INPUTS = (
    TritonTensor("max_tokens", "INT32"),
    TritonTensor("beam_width", "INT32"),
    TritonTensor("temperature", "FP32"),
    TritonTensor("top_k", "INT32"),
    TritonTensor("top_p", "FP32"),
    TritonTensor("length_penalty", "FP32"),
    TritonTensor("repetition_penalty", "FP32"),
    *(TritonTensor(name, "FP32") for name in _OPTIONAL_IN_NATIVE_BACKENDS),
    TritonTensor("seed", "UINT64"),
    TritonTensor("random_seed", "UINT64"),  # the name of seed in NVIDIA's older releases
    TritonTensor("ignore_eos", "BOOL"),
    TritonTensor("skip_special_tokens", "BOOL"),
    *(TritonTensor(name, "STRING") for name in CACHE_OWNER_FIELDS),
)
INPUTS = (
    TritonTensor("text_input", "STRING"),
    *_PARAMETER_INPUTS,
    TritonTensor("stop_words", "STRING", (-1,)),
    TritonTensor("chat_template_kwargs", "STRING"),  # a JSON object
    TritonTensor(_GUIDE_TYPE, "STRING"),
    TritonTensor(_GUIDE, "STRING"),
    TritonTensor("stream", "BOOL"),
    TritonTensor("pad_id", "INT32"),
    # NVIDIA's sample clients always send these. They are accepted with values that change nothing.
    TritonTensor("bad_words", "STRING", (-1,)),
    TritonTensor("end_id", "INT32"),
    TritonTensor("exclude_input_in_output", "BOOL"),
)
OUTPUTS = (
    TritonTensor("text_output", "STRING", (-1,)),
    TritonTensor("output_ids", "INT32", (-1,)),
    TritonTensor("finish_reason", "STRING"),
    TritonTensor("batch_index", "INT32"),
)


def prepare_requests(inputs: TensorRows, preprocessor: RequestPreprocessor, chat: bool) -> list[GenerateRequest]:
    """Returns the engine's request for each row of the input tensors. Raises Refused if one cannot be met."""
    stream_flags = {flag for (flag,) in inputs.get("stream", ())}
    if len(stream_flags) > 1:
        raise Refused("stream differs between the prompts. Give them all the same value.")

    requests = []
    for rows in zip(*inputs.values(), strict=True):
        row = dict(zip(inputs, rows, strict=True))
        _check_supported(row, preprocessor)
        params = _sampling_params(row)
        request = preprocessor.prepare(_prompt_row(row, chat), params, chat=chat)
        requests.append(replace(request, stream=row.get("stream") == [True]))
    return requests


def format_outputs(outputs: Sequence[SequenceOutput], inputs: TensorRows) -> TensorRows:
    """Returns the output tensors, with a row for each output. Token ids are padded to the longest with `pad_id`."""
    max_len = max(len(output.token_ids) for output in outputs)
    padded_ids = []
    for output in outputs:
        pad = inputs["pad_id"][output.sequence_index] if "pad_id" in inputs else [_DEFAULT_PAD_ID]
        num_pads = max_len - len(output.token_ids)
        padded_ids.append([*output.token_ids, *pad * num_pads])

    return {
        "text_output": [[output.text] for output in outputs],
        "output_ids": padded_ids,
        "finish_reason": [[output.finish_reason or ""] for output in outputs],
        "batch_index": [[output.sequence_index] for output in outputs],
    }


def _check_supported(row: _PromptInputs, preprocessor: RequestPreprocessor) -> None:
    """Raises Refused if an input asks for something that this server, or its native backend, does not do."""
    if any(row.get("bad_words", ())):
        raise Refused("bad_words is not supported. Drop it, or leave it empty.")
    if row.get("exclude_input_in_output") == [False]:
        raise Refused("exclude_input_in_output=false is not supported: text_output holds only new text. Drop it.")

    end_token_ids = preprocessor.engine.end_token_ids
    for end_id in row.get("end_id", ()):
        if end_id not in end_token_ids:
            raise Refused(
                f"end_id={end_id} is not among the model's end tokens, {list(end_token_ids)}. Use stop_words."
            )

    native_backend = get_backend(preprocessor.engine.backend).exporter.triton
    if not native_backend:
        return
    native_inputs = {tensor.name for tensor in native_backend.inputs}
    for name in sorted(_OPTIONAL_IN_NATIVE_BACKENDS):
        if name not in native_inputs and _scalar(row, name):
            raise Refused(f"{name} is not supported by Triton's {native_backend.name} backend. Drop it.")


def _sampling_params(row: _PromptInputs) -> dict[str, Any]:
    """Returns a prompt's parameters, in the form that `RequestPreprocessor.prepare` takes."""
    params = {tensor.name: _scalar(row, tensor.name) for tensor in _PARAMETER_INPUTS if tensor.name in row}
    schema = _json_schema(row)
    if schema is not None:
        params["json_schema"] = schema
    stop_words = [word for word in row.get("stop_words", ()) if word]
    if stop_words:
        params["stop_words"] = stop_words
    return params


def _json_schema(row: _PromptInputs) -> Any:
    """Returns the schema that the guided decoding inputs ask for, or None if they are empty.

    Raises Refused if the type and the guide do not go together.
    """
    guide_type = _scalar(row, _GUIDE_TYPE)
    guide = _scalar(row, _GUIDE)
    if not guide_type and not guide:
        return None
    if guide_type == "json" and not guide:
        return ANY_OBJECT
    if guide_type == "json_schema" and guide:
        return guide
    raise Refused(f"{_GUIDE_TYPE} takes json, or json_schema with the schema as {_GUIDE}. Give one of those.")


def _prompt_row(row: _PromptInputs, chat: bool) -> PromptRow:
    """Returns `text_input` with its `chat_template_kwargs`.

    Raises Refused if those arguments are not a JSON object, or are given to a server that applies no chat template.
    """
    try:
        template_args = read_json(
            _scalar(row, "chat_template_kwargs") or {}, dict, "a value", "for chat_template_kwargs"
        )
    except UnreadableInput as error:
        raise Refused(f"The request {error}.") from None
    if template_args and not chat:
        raise Refused("chat_template_kwargs has no effect, since this server applies no chat template. Drop it.")
    return PromptRow(_scalar(row, "text_input"), chat_template_kwargs=template_args)


def _scalar(row: _PromptInputs, name: str) -> Any:
    """Returns the value of an input that has one element, or None if the client did not send that input."""
    return row[name][0] if name in row else None
