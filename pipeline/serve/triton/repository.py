"""Writes a Triton model repository from the Plan. No path in it is absolute, so it can be moved."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from pipeline.backends import TritonBackend, TritonTensor, get_backend
from pipeline.config import settings_of
from pipeline.config.schema import PromptSettings, ServeSettings
from pipeline.models import tokenizer
from pipeline.serve.triton.tensors import INPUTS, OUTPUTS
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.store.files import read_versioned, to_json

# These two are side by side in the folder that Triton is started in.
MODELS_DIR = "models"
ENGINE_DIR = "engine"
VERSION_DIR = "1"  # the version folder inside each model's folder

TEXT_MODEL = "ensemble"
UNARY_MODEL = "ensemble_unary"  # the text model again, because Triton's plain `infer` refuses a model that can stream
ENGINE_MODEL = "tensorrt_llm"
SETTINGS_FILE = "terms.json"
_SETTINGS_VERSION = 1

# How many inputs, at the start of each model's list, are required.
_NUM_REQUIRED_TEXT_INPUTS = 1
_NUM_REQUIRED_ENGINE_INPUTS = 3


class TextModelSettings(Frozen, frozen=True):
    """terms.json: what the text model needs to know in leader mode, where no driver runs beside it."""

    format_version: int
    engine: EngineSpec
    generation: Generation
    chat: bool
    max_queue: int
    max_body_mib: float
    prompts: PromptSettings = PromptSettings()


def read_text_model_settings(version_dir: Path) -> TextModelSettings:
    """Returns the contents of terms.json. Raises Refused if the file is missing, unreadable or of a newer format."""
    return read_versioned(version_dir / SETTINGS_FILE, TextModelSettings, _SETTINGS_VERSION)


def native_triton_backend(plan: Plan) -> TritonBackend | None:
    """Returns the backend with which Triton loads this engine itself, in leader mode, or None if it has none."""
    return get_backend(plan.engine.backend).exporter.triton


def applies_chat_template(plan: Plan) -> bool:
    """Returns whether text_input is wrapped in the chat template, as a run's prompt would be."""
    return settings_of(plan).prompts.chat is not False and tokenizer.from_files(plan.tokenizer_files).has_chat


def write_repository(plan: Plan, settings: ServeSettings, models_dir: Path) -> None:
    """Writes the two text models and, in leader mode, the model that holds the engine.

    In leader mode each text model also gets terms.json and the tokenizer's files.
    """
    native_backend = native_triton_backend(plan)
    for name in (TEXT_MODEL, UNARY_MODEL):
        version_dir = _write_text_model(models_dir / name, plan, decoupled=name == TEXT_MODEL)
        if native_backend:
            (version_dir / SETTINGS_FILE).write_bytes(to_json(_text_model_settings(plan, settings)))
            tokenizer.write_files(plan.tokenizer_files, version_dir)
    if native_backend:
        _write_engine_model(models_dir / ENGINE_MODEL, plan, native_backend)


def _write_text_model(model_dir: Path, plan: Plan, *, decoupled: bool) -> Path:
    """Writes a text model's config and code, and returns its version folder."""
    lines = [_input_line(tensor, optional=index >= _NUM_REQUIRED_TEXT_INPUTS) for index, tensor in enumerate(INPUTS)]
    lines += [_output_line(tensor) for tensor in OUTPUTS]
    version_dir = _write_config(model_dir, "python", plan, lines, decoupled=decoupled)
    shutil.copyfile(Path(__file__).with_name("model.py"), version_dir / "model.py")
    return version_dir


def _write_engine_model(model_dir: Path, plan: Plan, native_backend: TritonBackend) -> None:
    """Writes the config with which the native backend loads the engine."""
    lines = []
    for index, tensor in enumerate(native_backend.inputs):
        # The tensorrtllm backend takes scalars without their dimension, and sequences of any length.
        shape_rule = "reshape { shape: [] }" if tensor.dims == (1,) else "allow_ragged_batch: true"
        lines.append(_input_line(tensor, shape_rule, optional=index >= _NUM_REQUIRED_ENGINE_INPUTS))
    lines += [_output_line(tensor) for tensor in native_backend.outputs]
    for key, value in native_backend.parameters(plan, ENGINE_DIR).items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')

    version_dir = _write_config(model_dir, native_backend.name, plan, lines, decoupled=True)
    (version_dir / ".keep").touch()  # Triton needs the folder, and archives and buckets drop empty ones


def _text_model_settings(plan: Plan, settings: ServeSettings) -> TextModelSettings:
    """Returns the contents of terms.json."""
    prompts = settings_of(plan).prompts
    return TextModelSettings(
        format_version=_SETTINGS_VERSION,
        engine=plan.engine,
        generation=plan.generation,
        chat=applies_chat_template(plan),
        max_queue=settings.max_queue,
        max_body_mib=settings.max_body_mib,
        prompts=PromptSettings(system=prompts.system, template_args=prompts.template_args),
    )


def _write_config(model_dir: Path, backend_name: str, plan: Plan, lines: Iterable[str], *, decoupled: bool) -> Path:
    """Creates a model's folder with a config.pbtxt that ends in `lines`, and returns its empty version folder."""
    version_dir = model_dir / VERSION_DIR
    version_dir.mkdir(parents=True)
    header = [
        f'name: "{model_dir.name}"',
        f'backend: "{backend_name}"',
        f"max_batch_size: {plan.engine.limits.max_batch_size}",
        f"model_transaction_policy {{ decoupled: {json.dumps(decoupled)} }}",
        "instance_group [{ count: 1 kind: KIND_CPU }]",
    ]
    (model_dir / "config.pbtxt").write_text("\n".join([*header, *lines]) + "\n")
    return version_dir


def _input_line(tensor: TritonTensor, *extra_fields: str, optional: bool) -> str:
    """Returns the line of config.pbtxt that declares an input."""
    fields = [_tensor_fields(tensor), *extra_fields]
    if optional:
        fields.append("optional: true")
    return f"input {{ {' '.join(fields)} }}"


def _output_line(tensor: TritonTensor) -> str:
    return f"output {{ {_tensor_fields(tensor)} }}"


def _tensor_fields(tensor: TritonTensor) -> str:
    return f'name: "{tensor.name}" data_type: TYPE_{tensor.type} dims: {list(tensor.dims)}'
