"""Writes a model repository from the Plan. No path in it is absolute, so it can be moved."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from pipeline.backends import Tensor, TritonBackend, backend
from pipeline.config import settings_of
from pipeline.config.schema import PromptSettings, ServeSettings
from pipeline.models import tokenizer
from pipeline.serve.triton.relay import INPUTS, OUTPUTS
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.store.files import to_json

MODELS, ENGINE = "models", "engine"  # side by side in the folder that Triton is started in
TEXT_MODEL, ENGINE_MODEL = "ensemble", "tensorrt_llm"
UNARY_MODEL = "ensemble_unary"  # Triton's plain `infer` refuses any model that can stream
SETTINGS_FILE, SETTINGS_VERSION = "terms.json", 1


class TextModelSettings(Frozen, frozen=True):
    """What the text model needs to know when no driver runs beside it."""

    format_version: int
    engine: EngineSpec
    generation: Generation
    chat: bool
    max_queue: int
    max_body_mib: float
    prompts: PromptSettings = PromptSettings()


def leader_backend(plan: Plan) -> TritonBackend | None:
    """Where Triton itself loads the engine, with one server for each rank."""
    return backend(plan.engine.backend).triton


def applies_template(plan: Plan) -> bool:
    """Whether text_input is wrapped in the chat template, as a run's prompt would be."""
    return settings_of(plan).prompts.chat is not False and tokenizer.from_files(plan.tokenizer_files).has_chat


def write_repository(plan: Plan, settings: ServeSettings, models: Path) -> None:
    batch = plan.engine.limits.max_batch_size
    for name in (TEXT_MODEL, UNARY_MODEL):
        tensors = [*_inputs(INPUTS, required=1), *_outputs(OUTPUTS)]
        version = _write_model(models / name, "python", batch, tensors, decoupled=name == TEXT_MODEL)
        shutil.copyfile(Path(__file__).with_name("model.py"), version / "model.py")
        if leader_backend(plan):
            (version / SETTINGS_FILE).write_bytes(to_json(_text_model_settings(plan, settings)))
            tokenizer.write_files(plan.tokenizer_files, version)
    if native := leader_backend(plan):
        lines = [*_inputs(native.inputs, required=3, as_upstream=True), *_outputs(native.outputs)]
        lines += _parameters(native.parameters(plan, ENGINE))
        version = _write_model(models / ENGINE_MODEL, native.name, batch, lines, decoupled=True)
        (version / ".keep").touch()  # Triton needs the folder, and archives and buckets drop empty ones


def _text_model_settings(plan: Plan, settings: ServeSettings) -> TextModelSettings:
    stated, bounds = settings_of(plan).prompts, (settings.max_queue, settings.max_body_mib)
    prompts = PromptSettings(system=stated.system, template_args=stated.template_args)
    return TextModelSettings(SETTINGS_VERSION, plan.engine, plan.generation, applies_template(plan), *bounds, prompts)


def _write_model(folder: Path, runner: str, batch: int, lines: Iterable[str], *, decoupled: bool) -> Path:
    (folder / "1").mkdir(parents=True)
    head = [
        f'name: "{folder.name}"',
        f'backend: "{runner}"',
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
