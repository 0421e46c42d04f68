"""The standalone export: a `trtllm-serve` command and its YAML.

Which of the two wins depends on the release of TensorRT-LLM, so no value is given in both.
"""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pipeline.backends.exporter import ExportedModel, StartScript, ignored_serve_keys, write_script
from pipeline.backends.published import copy_local_model, needed_files, uses_preset_shape
from pipeline.backends.trtllm.arguments import IGNORE_PROMPT_IN_PENALTIES, PENALTIES
from pipeline.backends.trtllm.export import container_requirements, describe_host
from pipeline.backends.trtllm.options import TrtllmOptions
from pipeline.backends.trtllm.toolchain import planned_release
from pipeline.backends.trtllm_torch.architectures import STORED_RELEASE, is_missing_from_stored_release
from pipeline.backends.trtllm_torch.arguments import llm_arguments
from pipeline.backends.trtllm_torch.sampler import CPP_SAMPLER
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem, Refused
from pipeline.models import tokenizer
from pipeline.models.hub import open_folder
from pipeline.models.merged import write_merged
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation

_OPTIONS_FILE = "llm.yaml"
_MODEL_FOLDER = "model"
_SCRIPT = """\
#!/usr/bin/env bash
# Serves the model with the layout, dtype and limits in llm.yaml. trtllm-serve starts its own ranks.
{needs}
set -eu
cd "$(dirname "$0")"
export TRTLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
{download}
{start}
"""
_DOWNLOAD = """
# Given a hub id, trtllm-serve would download the whole repository. It reads only these files.
snapshot=$(python3 - {arguments} <<'PYTHON'
import sys
from pathlib import Path
from huggingface_hub import hf_hub_download
repository, revision, *files = sys.argv[1:]
paths = [hf_hub_download(repository, file, revision=revision) for file in files]
print(Path(paths[0]).parent)
PYTHON
)
ln -sfn "$snapshot" {link}
"""
_REPLICAS = """\
# Each replica has GPUs and a port of its own. If one fails, the others are stopped.
IFS=, read -ra gpus <<<"${{CUDA_VISIBLE_DEVICES:-{all_gpus}}}"
if ((${{#gpus[@]}} < {total})); then
    echo "The replicas need {total} GPUs, and CUDA_VISIBLE_DEVICES lists ${{#gpus[@]}}." >&2
    exit 1
fi
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
{commands}
for _ in {{1..{replicas}}}; do wait -n; done"""


def _model_folder_name(source: Source) -> str | None:
    """Returns the name of the model's folder in the export, or None for a hub model, which serve.sh downloads.

    The server goes by that name, so a merged model's shows the adapter.
    """
    if source.adapter:
        names = (Path(source.name).name, Path(source.adapter).name)
        return "+".join(re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) for name in names)
    # The revision would not tell them apart, since a hub model that cannot be reached has none either.
    return _MODEL_FOLDER if Path(source.name).is_absolute() else None


def _link_name(source: Source) -> str:
    """Returns the name under which serve.sh links to a hub model's download. The server goes by that name."""
    return source.name.rpartition("/")[2]


def _serve_command(source: Source, settings: Settings, port: int) -> str:
    """Returns the trtllm-serve command for one replica."""
    words = ["trtllm-serve", f"./{_model_folder_name(source) or _link_name(source)}", "--backend", "pytorch"]
    words += ["--host", settings.serve.host, "--port", str(port)]
    if settings.serve.model_name:
        words.append(f"--served_model_name={settings.serve.model_name}")
    if settings.model.tokenizer:
        words += ["--tokenizer", f"./{tokenizer.FOLDER}"]
    return shlex.join([*words, "--extra_llm_api_options", _OPTIONS_FILE])


def commands(engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
    """Returns the first replica's trtllm-serve command under "exported", and the YAML's text under "llm.yaml"."""
    if settings.serve.model_name:
        engine = msgspec.structs.replace(engine, versions={"tensorrt_llm": "1.3"})  # the first that has that flag
    return {
        "exported": _serve_command(source, settings, settings.serve.port),
        _OPTIONS_FILE: yaml.safe_dump(llm_arguments(engine, settings), sort_keys=False, allow_unicode=True).rstrip(),
    }


def write(plan: Plan, folder: Path) -> StartScript:
    """Writes serve.sh, its YAML and any stated tokenizer, and returns the script's name, needs and model settings.

    A local model is copied, and a model with an adapter is merged. serve.sh downloads a hub model, at a pinned
    revision.
    """
    settings = settings_of(plan)
    model_folder = _model_folder_name(plan.source)
    paths = {}
    if model_folder:
        _write_model(plan, folder / model_folder)
        paths["model.source"] = model_folder
    if settings.model.tokenizer:
        tokenizer.write_files(plan.tokenizer_files, folder)
        paths["model.tokenizer"] = tokenizer.FOLDER
    (folder / _OPTIONS_FILE).write_text(plan.commands[_OPTIONS_FILE] + "\n", encoding="utf-8")

    cleared_keys = [*paths, "model.adapter"]
    if model_folder:
        cleared_keys.append("model.revision")
    script = StartScript("serve.sh", _requirements(plan, settings), ExportedModel(paths, dict.fromkeys(cleared_keys)))
    download = "" if model_folder else _download_script(plan)
    write_script(folder, script, _SCRIPT, download=download, start=_start_script(plan, settings))
    return script


def _write_model(plan: Plan, folder: Path) -> None:
    """Writes the model merged with its adapter, or else copies its files, into a new folder."""
    if plan.source.adapter:
        write_merged(plan.source, plan.engine.checkpoint, folder)
    else:
        copy_local_model(Path(plan.source.name), folder)


def _requirements(plan: Plan, settings: Settings) -> tuple[str, ...]:
    """Returns what serve.sh needs of its machine and its clients, in words."""
    release = "1.3 or later"
    outlined = TrtllmOptions.of(plan.engine).outlined
    if is_missing_from_stored_release(plan.engine.model.family, outlined):
        release = (
            f"in a release that has {outlined or plan.engine.model.family}. The list for {STORED_RELEASE} lacks that "
            f"model, so change the Dockerfile's image, {container_requirements(plan).image}"
        )
    elif settings.serve.model_name:
        release += ", for serve.model_name"
    elif CPP_SAMPLER in plan.commands[_OPTIONS_FILE]:
        release = f"1.2, or a later one once sampler_type is removed from {_OPTIONS_FILE}"
    elif planned_release(plan.engine).release < (1, 3):
        release = "1.2 or later"
    needs = [f"TensorRT-LLM {release}", describe_host(plan, plan.replicas)]
    if plan.replicas > 1:
        ports = ", ".join(map(str, _ports(settings.serve.port, plan.replicas)))
        needs.append(f"a load balancer over the replicas' ports ({ports})")
    needs.append(f"clients that send {json.dumps(_request_fields(plan.generation))} with each request")
    template_args = settings.prompts.template_args
    if template_args:
        needs.append(f"clients that send {json.dumps({'chat_template_kwargs': template_args})} with each chat")
    if settings.prompts.system:
        needs.append("clients that begin each chat with a system message: prompts.system in serve.yaml")
    return tuple(needs)


def _ports(first_port: int, replicas: int) -> list[int]:
    """Returns each replica's port. Port 0 means any free one, so then every replica gets 0."""
    if first_port == 0:
        return [0] * replicas
    return list(range(first_port, first_port + replicas))


def _download_script(plan: Plan) -> str:
    """Returns the part of serve.sh that fetches a hub model."""
    source = plan.source
    files = needed_files(plan, open_folder(source.name, source.revision))
    arguments = shlex.join([source.name, str(source.revision), *files])
    return _DOWNLOAD.format(arguments=arguments, link=shlex.quote(f"./{_link_name(source)}"))


def _start_script(plan: Plan, settings: Settings) -> str:
    """Returns the part of serve.sh that starts a trtllm-serve for each replica."""
    if plan.replicas == 1:
        return f'exec {plan.commands["exported"]} "$@"'
    lines = []
    for number, port in enumerate(_ports(settings.serve.port, plan.replicas)):
        gpus = ",".join(f"${{gpus[{number * plan.world_size + rank}]}}" for rank in range(plan.world_size))
        lines.append(f'CUDA_VISIBLE_DEVICES="{gpus}" {_serve_command(plan.source, settings, port)} "$@" &')
    all_gpus = ",".join(map(str, range(plan.total_ranks)))
    return _REPLICAS.format(
        all_gpus=all_gpus, total=plan.total_ranks, commands="\n".join(lines), replicas=plan.replicas
    )


def check(config: Config) -> list[str]:
    """Returns a note for each setting that trtllm-serve ignores.

    Raises Refused for a preset's shape, for serve=triton, and for a `serve.host` that needs an API key.
    """
    settings = config.settings.serve
    if uses_preset_shape(config.settings):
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
        for key in ignored_serve_keys(config, "host", "port", "allow_unauthenticated", "model_name")
    ]
    if config.stated("prompts.chat"):
        notes.append(f"{config.cite('prompts.chat')} has no effect: trtllm-serve applies the template by route.")
    return notes


def _request_fields(generation: Generation) -> dict[str, Any]:
    """Returns the fields that clients must send for trtllm-serve to decode as planned, since it takes no defaults.

    The temperature is always among them, since trtllm-serve otherwise samples.
    """
    defaults = msgspec.structs.asdict(Generation())
    fields = {name: value for name, value in msgspec.structs.asdict(generation).items() if value != defaults[name]}
    fields["temperature"] = generation.temperature
    fields.pop("ignore_eos", None)  # it is only for timing
    if "max_new_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_new_tokens")
    if any(map(fields.get, PENALTIES)):
        fields |= IGNORE_PROMPT_IN_PENALTIES
    num_beams = fields.pop("num_beams", 1)
    if num_beams > 1:
        fields |= {"use_beam_search": True, "best_of": num_beams}
    return fields
