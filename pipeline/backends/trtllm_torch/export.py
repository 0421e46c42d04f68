"""The `trtllm-serve` command and its YAML. Which of the two wins depends on the release, so they share no value."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pipeline.backends import ExportedModel, Script
from pipeline.backends.trtllm.arguments import PENALTIES, WHOLE_PROMPT
from pipeline.backends.trtllm.export import copy_files, machine, uncarried, write_script
from pipeline.backends.trtllm_torch.arguments import SAMPLER, has_only_a_shape, llm_arguments
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem, Refused
from pipeline.models import tokenizer
from pipeline.models.merged import write_merged
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.plan import Plan

_OPTIONS = "llm.yaml"
_MODEL = "model"
_LEFT_BEHIND = (".*", "*.pt", "*.pth", "training_args.bin")  # an optimizer's state can be twice the weights
_SCRIPT = """\
#!/bin/sh
# Serves the model with the layout, dtype and limits in llm.yaml. trtllm-serve starts its own ranks.
{needs}
set -eu
cd "$(dirname "$0")"

exec {command} "$@"
"""


def _folder(source: Source) -> str | None:
    """The model's, in the export. A server goes by that name, so a merged one's shows the adapter."""
    if source.adapter:
        return "+".join(
            re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII) for name in (source.name, source.adapter)
        )
    return _MODEL if Path(source.name).is_absolute() else None  # one that is out of reach has no revision either


def commands(engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
    if folder := _folder(source):
        source = Source(f"./{folder}")
    words = ["trtllm-serve", source.name, "--backend", "pytorch"]
    words += ["--host", settings.serve.host, "--port", str(settings.serve.port)]
    if name := settings.serve.model_name:
        words.append(f"--served_model_name={name}")
        engine = msgspec.structs.replace(engine, versions={"tensorrt_llm": "1.3"})  # the first that has this flag
    if settings.model.tokenizer:
        words += ["--tokenizer", f"./{tokenizer.FOLDER}"]
    return {
        "exported": shlex.join([*words, "--extra_llm_api_options", _OPTIONS]),
        _OPTIONS: yaml.safe_dump(llm_arguments(engine, source), sort_keys=False, allow_unicode=True).rstrip(),
    }


def export(plan: Plan, folder: Path) -> Script:
    """A hub model is pinned by its commit; a local one is copied, and one with an adapter is merged."""
    settings, name = settings_of(plan), _folder(plan.source)
    paths = {"model.source": name} if name else {}
    if name and plan.source.adapter:
        write_merged(plan.source, plan.engine.checkpoint, folder / name)
    elif name:
        files = Path(plan.source.name).iterdir()
        copy_files((file for file in files if not any(map(file.match, _LEFT_BEHIND))), folder / name)
    if settings.model.tokenizer:
        tokenizer.write_files(plan.tokenizer_files, folder)
        paths["model.tokenizer"] = tokenizer.FOLDER
    (folder / _OPTIONS).write_text(plan.commands[_OPTIONS] + "\n", encoding="utf-8")
    release = "1.3 or later" + ", for serve.model_name" * bool(settings.serve.model_name)
    if SAMPLER in plan.commands[_OPTIONS]:
        release = f"1.2, or a later one once sampler_type is removed from {_OPTIONS}"
    replaced = [*paths, "model.adapter", *["model.revision"] * bool(name)]
    model = ExportedModel(paths, dict.fromkeys(replaced))
    script = Script("serve.sh", (f"TensorRT-LLM {release}", machine(plan)), model)
    return write_script(folder, script, _SCRIPT, command=plan.commands["exported"])


def check_export(config: Config) -> list[str]:
    settings = config.settings.serve
    if has_only_a_shape(config.settings):
        cause = "cannot be exported from a preset's shape: trtllm-serve needs the model's folder"
        raise Refused(config.problem("model.weights", cause, {"model.weights": "pretrained"}))
    if settings.name == "triton":
        raise Refused(
            Problem("backend=trtllm_torch is exported for trtllm-serve, not for Triton", [{"serve": "openai"}])
        )
    if settings.needs_key:
        cause = "lets other machines in, and the exported trtllm-serve command checks no API key"
        fixes: list[Fix] = [{"serve.host": "127.0.0.1"}, {"serve.allow_unauthenticated": True}]
        raise Refused(config.problem("serve.host", f"{cause}, so it needs a proxy before it", *fixes))
    notes = [
        f"{config.cite(key)} has no effect: the exported trtllm-serve command is not given it."
        for key in uncarried(config, "host", "port", "allow_unauthenticated", "model_name")
    ]
    if config.stated("prompts.chat"):
        notes.append(f"{config.cite('prompts.chat')} has no effect: trtllm-serve applies the template by route.")
    for key in config.changed("prompts.system", "prompts.template_args"):
        notes.append(f"{key} has no effect: trtllm-serve takes messages and chat_template_kwargs from each request.")
    return [*notes, _for_each_request(config)]


def _for_each_request(config: Config) -> str:
    """The temperature is always among them: trtllm-serve's default is to sample, and ours is not."""
    generation = msgspec.structs.asdict(config.settings.generation)
    names = [name for name in generation if name == "temperature" or config.stated(f"generation.{name}")]
    fields: dict[str, Any] = {"max_tokens" if name == "max_new_tokens" else name: generation[name] for name in names}
    if any(map(fields.get, PENALTIES)):
        fields |= WHOLE_PROMPT
    if (beams := fields.pop("num_beams", 1)) > 1:
        fields |= {"use_beam_search": True, "best_of": beams}
    return (
        f"trtllm-serve takes {', '.join(f'generation.{name}' for name in names)} from each request, not from the "
        f"export. Have clients send {json.dumps(fields, ensure_ascii=False)}."
    )
