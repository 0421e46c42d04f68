"""The settings that an export for one of TensorRT-LLM's own tools cannot carry. Each is named, with what to do."""

import json
from typing import Any

from msgspec import structs

from pipeline.config.compose import Config
from pipeline.config.schema import ServeSettings
from pipeline.spec.plan import Plan

_EXPORT = ("name", "export_dir")
_TRTLLM_SERVE = ("host", "port", "allow_unauthenticated", "model_name")


def left_out(config: Config, plan: Plan) -> list[str]:
    """Notes, not problems: a run or a recipe that states these is still worth exporting."""
    if config.settings.serve.name == "triton" or plan.stages["build"].path:
        return []
    if plan.engine.backend == "trtllm":
        why = "has no effect: run.sh starts no server. Try serve=triton."
        return [f"{config.cite(key)} {why}" for key in _changed(config, _EXPORT)]
    notes = [
        f"{config.cite(key)} has no effect: the exported trtllm-serve command is not given it."
        for key in _changed(config, _EXPORT + _TRTLLM_SERVE)
    ]
    if config.stated("prompts.chat"):
        notes.append(f"{config.cite('prompts.chat')} has no effect: trtllm-serve applies the template by route.")
    return [*notes, _for_each_request(config)]


def _changed(config: Config, carried: tuple[str, ...]) -> list[str]:
    usual, settings = structs.asdict(ServeSettings()), config.settings.serve
    return [f"serve.{name}" for name in usual if name not in carried and getattr(settings, name) != usual[name]]


def _for_each_request(config: Config) -> str:
    """The temperature is always among them: trtllm-serve's default is to sample, and ours is not."""
    generation = structs.asdict(config.settings.generation)
    names = [name for name in generation if name == "temperature" or config.stated(f"generation.{name}")]
    fields: dict[str, Any] = {"max_tokens" if name == "max_new_tokens" else name: generation[name] for name in names}
    if (beams := fields.pop("num_beams", 1)) > 1:
        fields |= {"use_beam_search": True, "best_of": beams}
    return (
        f"trtllm-serve takes {', '.join(f'generation.{name}' for name in names)} from each request, not from the "
        f"export. Have clients send {json.dumps(fields, ensure_ascii=False)}."
    )
