"""Writes a model repository from the Plan. No path in it is absolute, so it can be moved."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from pipeline.backends.trtllm.arguments import load_arguments
from pipeline.config.schema import ServeSettings
from pipeline.models import tokenizer
from pipeline.serve.triton.tensors import INPUTS, OUTPUTS, Tensor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.store.files import to_json

MODELS, ENGINE = "models", "engine"  # side by side in the folder that Triton is started in
TEXT_MODEL, ENGINE_MODEL = "ensemble", "tensorrt_llm"
UNARY_MODEL = "ensemble_unary"  # Triton's plain `infer` refuses any model that can stream
TERMS, TERMS_VERSION = "terms.json", 1

ENGINE_INPUTS = (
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
_ENGINE_OUTPUTS = (
    Tensor("output_ids", "INT32", (-1, -1)),
    Tensor("sequence_length", "INT32", (-1,)),
    Tensor("context_logits", "FP32", (-1, -1)),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
)


class Terms(Frozen, frozen=True):
    """What the text model needs to know when no driver runs beside it."""

    format_version: int
    engine: EngineSpec
    generation: Generation
    chat: bool
    max_queue: int
    max_body_mib: float


def in_leader_mode(plan: Plan) -> bool:
    """Whether Triton itself loads the engine, with one server for each rank."""
    return plan.engine.backend == "trtllm"


def applies_template(plan: Plan) -> bool:
    """Whether text_input is wrapped in the chat template, as a run's prompt would be."""
    return plan.settings["prompts.chat"] is not False and tokenizer.from_files(plan.tokenizer_files).has_chat


def write_repository(plan: Plan, settings: ServeSettings, models: Path) -> None:
    batch = plan.engine.limits.max_batch_size
    for name in (TEXT_MODEL, UNARY_MODEL):
        tensors = [*_inputs(INPUTS, required=1), *_outputs(OUTPUTS)]
        version = _write_model(models / name, "python", batch, tensors, decoupled=name == TEXT_MODEL)
        shutil.copyfile(Path(__file__).with_name("model.py"), version / "model.py")
        if in_leader_mode(plan):
            bounds = (settings.max_queue, settings.max_body_mib)
            terms = Terms(TERMS_VERSION, plan.engine, plan.generation, applies_template(plan), *bounds)
            (version / TERMS).write_bytes(to_json(terms))
            (version / tokenizer.FOLDER).mkdir()
            for file, content in plan.tokenizer_files.items():
                (version / tokenizer.FOLDER / file).write_bytes(content)
    if in_leader_mode(plan):
        lines = [*_inputs(ENGINE_INPUTS, required=3, as_upstream=True), *_outputs(_ENGINE_OUTPUTS)]
        lines += _parameters(_engine_parameters(plan))
        version = _write_model(models / ENGINE_MODEL, "tensorrtllm", batch, lines, decoupled=True)
        (version / ".keep").touch()  # Triton needs the folder, and archives and buckets drop empty ones


def _engine_parameters(plan: Plan) -> dict[str, object]:
    parameters: dict[str, object] = {
        "gpt_model_path": ENGINE,
        "gpt_model_type": "inflight_fused_batching",
        "max_beam_width": plan.engine.limits.max_beam_width,  # left out, it is 1 whatever the engine allows
        "batch_scheduler_policy": "guaranteed_no_evict",
        "exclude_input_in_output": "true",
    }
    if windows := load_arguments(plan.engine).get("max_attention_window_size"):
        parameters["max_attention_window_size"] = ",".join(map(str, windows))
    if plan.launch.devices:
        parameters["gpu_device_ids"] = ",".join(map(str, plan.launch.devices))
    return parameters


def _write_model(folder: Path, backend: str, batch: int, lines: Iterable[str], *, decoupled: bool) -> Path:
    (folder / "1").mkdir(parents=True)
    head = [
        f'name: "{folder.name}"',
        f'backend: "{backend}"',
        f"max_batch_size: {batch}",
        f"model_transaction_policy {{ decoupled: {json.dumps(decoupled)} }}",
        "instance_group [{ count: 1 kind: KIND_CPU }]",
    ]
    (folder / "config.pbtxt").write_text("\n".join([*head, *lines]) + "\n")
    return folder / "1"


def _inputs(tensors: Iterable[Tensor], required: int, *, as_upstream: bool = False) -> Iterable[str]:
    """The tensorrtllm backend takes scalars without their dimension, and sequences of any length."""
    for place, tensor in enumerate(tensors):
        form = " reshape { shape: [] }" if tensor.dims == (1,) else " allow_ragged_batch: true"
        yield f"input {{ {_described(tensor)}{form * as_upstream}{' optional: true' * (place >= required)} }}"


def _outputs(tensors: Iterable[Tensor]) -> Iterable[str]:
    return (f"output {{ {_described(tensor)} }}" for tensor in tensors)


def _described(tensor: Tensor) -> str:
    return f'name: "{tensor.name}" data_type: TYPE_{tensor.type} dims: {list(tensor.dims)}'


def _parameters(values: Mapping[str, object]) -> Iterable[str]:
    return (f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in values.items())
