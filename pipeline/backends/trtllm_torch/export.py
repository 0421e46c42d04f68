"""The `trtllm-serve` command and its YAML. Which of the two wins depends on the release, so they share no value."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pipeline.backends.exporter import ExportedModel, StartScript, copy_files, ignored_serve_keys, write_script
from pipeline.backends.published import needed_files, uses_preset_shape
from pipeline.backends.trtllm.arguments import PENALTIES, WHOLE_PROMPT
from pipeline.backends.trtllm.export import describe_host
from pipeline.backends.trtllm.toolchain import planned_release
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

_OPTIONS = "llm.yaml"
_MODEL = "model"
_LEFT_BEHIND = (".*", "*.pt", "*.pth", "training_args.bin")  # an optimizer's state can be twice the weights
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


def _folder(source: Source) -> str | None:
    """The model's, in the export. A server goes by that name, so a merged one's shows the adapter."""
    if source.adapter:
        return "+".join(
            re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII) for name in (source.name, source.adapter)
        )
    return _MODEL if Path(source.name).is_absolute() else None  # one that is out of reach has no revision either


def _link(source: Source) -> str:
    """Returns the name under which serve.sh links to a hub model's download. The server goes by that name."""
    return source.name.rpartition("/")[2]


def _serve_command(source: Source, settings: Settings, port: int) -> str:
    words = ["trtllm-serve", f"./{_folder(source) or _link(source)}", "--backend", "pytorch"]
    words += ["--host", settings.serve.host, "--port", str(port)]
    if name := settings.serve.model_name:
        words.append(f"--served_model_name={name}")
    if settings.model.tokenizer:
        words += ["--tokenizer", f"./{tokenizer.FOLDER}"]
    return shlex.join([*words, "--extra_llm_api_options", _OPTIONS])


def commands(engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
    if settings.serve.model_name:
        engine = msgspec.structs.replace(engine, versions={"tensorrt_llm": "1.3"})  # the first that has that flag
    return {
        "exported": _serve_command(source, settings, settings.serve.port),
        _OPTIONS: yaml.safe_dump(llm_arguments(engine, settings), sort_keys=False, allow_unicode=True).rstrip(),
    }


def write(plan: Plan, folder: Path) -> StartScript:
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
    replaced = [*paths, "model.adapter", *["model.revision"] * bool(name)]
    script = StartScript("serve.sh", _needs(plan, settings), ExportedModel(paths, dict.fromkeys(replaced)))
    write_script(folder, script, _SCRIPT, download="" if name else _download(plan), start=_start(plan, settings))
    return script


def _needs(plan: Plan, settings: Settings) -> tuple[str, ...]:
    release = "1.3 or later"
    if settings.serve.model_name:
        release += ", for serve.model_name"
    elif CPP_SAMPLER in plan.commands[_OPTIONS]:
        release = f"1.2, or a later one once sampler_type is removed from {_OPTIONS}"
    elif planned_release(plan.engine).release < (1, 3):
        release = "1.2 or later"
    needs = [f"TensorRT-LLM {release}", describe_host(plan, plan.replicas)]
    if plan.replicas > 1:
        ports = ", ".join(map(str, _ports(settings.serve.port, plan.replicas)))
        needs.append(f"a load balancer over the replicas' ports ({ports})")
    needs.append(f"clients that send {json.dumps(_request_fields(plan.generation))} with each request")
    if arguments := settings.prompts.template_args:
        needs.append(f"clients that send {json.dumps({'chat_template_kwargs': arguments})} with each chat")
    if settings.prompts.system:
        needs.append("clients that begin each chat with a system message: prompts.system in serve.yaml")
    return tuple(needs)


def _ports(first: int, replicas: int) -> list[int]:
    """Port 0 is any free one, for every replica."""
    return [first + number if first else 0 for number in range(replicas)]


def _download(plan: Plan) -> str:
    """Returns the part of serve.sh that fetches a hub model."""
    source = plan.source
    files = needed_files(plan, open_folder(source.name, source.revision))
    arguments = shlex.join([source.name, str(source.revision), *files])
    return _DOWNLOAD.format(arguments=arguments, link=shlex.quote(f"./{_link(source)}"))


def _start(plan: Plan, settings: Settings) -> str:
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
    """Returns the fields with which trtllm-serve decodes as planned. It has no defaults that could be set.

    The temperature is always among them, since its default is to sample.
    """
    usual = msgspec.structs.asdict(Generation())
    fields = {name: value for name, value in msgspec.structs.asdict(generation).items() if value != usual[name]}
    fields["temperature"] = generation.temperature
    fields.pop("ignore_eos", None)  # it is only for timing
    if "max_new_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_new_tokens")
    if any(map(fields.get, PENALTIES)):
        fields |= WHOLE_PROMPT
    if (beams := fields.pop("num_beams", 1)) > 1:
        fields |= {"use_beam_search": True, "best_of": beams}
    return fields
