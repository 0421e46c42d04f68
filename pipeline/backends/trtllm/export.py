"""The standalone export: a folder that builds and runs the planned engine on a machine with only TensorRT-LLM."""

import shlex
import shutil
from pathlib import Path

import msgspec

from pipeline.backends.exporter import ContainerRequirements, StartScript, copy_files, ignored_serve_keys, write_script
from pipeline.backends.trtllm.arguments import generate_arguments, load_arguments
from pipeline.backends.trtllm.builder import builder_config, builder_flags, engine_release, gpus_per_node
from pipeline.backends.trtllm.toolchain import BUILDER, LAST_WITH_ENGINES
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.models import tokenizer
from pipeline.runtime.stop_checker import resolve_end_ids
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.plan import Plan
from pipeline.spec.work import PromptRow
from pipeline.store.files import to_json

JOB_VERSION = 2  # the version of job.json's format, which only the generate.py beside it reads
# The newest Triton image with each TensorRT-LLM, by Triton's docs/introduction/compatibility.md.
_TRITON_RELEASES = {"1.2.0": "26.03", "1.2.1": "26.07"}

_SCRIPT = """\
#!/bin/sh
# Builds the engine, once, and runs the prompts in job.json.
{needs}
set -eu
cd "$(dirname "$0")"
export TRTLLM_NO_USAGE_STATS=1

if [ ! -d engine ]; then
    rm -rf engine.partial
    {build} >&2
    mv engine.partial engine
fi

# One rank for each rank file. Any other number fails with "mpiSize == tp * pp".
exec {run}
"""


def commands(engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
    """Returns run.sh's commands: "builder" builds the engine, and "exported" runs the prompts.

    With `engine=` there is no run.sh, and the result is empty.
    """
    if settings.engine:
        return {}
    return {"builder": _build_command(engine, separator=" "), "exported": _run_command(engine)}


def check(config: Config) -> list[str]:
    """Returns a note for each changed `serve` setting, and `parallel.dp`, since run.sh starts no server.

    With serve=triton there is a server, and so no notes.
    """
    if config.settings.serve.name == "triton":
        return []
    ignored = [*ignored_serve_keys(config), *config.changed("parallel.dp")]
    return [f"{config.cite(key)} has no effect: run.sh starts no server. Try serve=triton." for key in ignored]


def write(plan: Plan, folder: Path) -> StartScript:
    """Writes the checkpoint, tokenizer, job.json, generate.py and run.sh, and returns run.sh's name and needs.

    The convert stage must have run.
    """
    engine = plan.engine
    checkpoint = Path(str(plan.stages["convert"].path))
    copy_files(checkpoint.glob("rank*.safetensors"), folder / "checkpoint")
    # run.sh starts every rank on one host, whatever the Plan's hosts are.
    node_size = gpus_per_node(ranks_per_host=plan.world_size, world_size=plan.world_size)
    (folder / "checkpoint/config.json").write_bytes(builder_config(engine, checkpoint, node_size))

    tokenizer.write_files(plan.tokenizer_files, folder)
    (folder / "job.json").write_bytes(_job_json(plan))
    shutil.copyfile(Path(__file__).with_name("generate.py"), folder / "generate.py")

    needs = (f"TensorRT-LLM with {BUILDER}: {LAST_WITH_ENGINES} at the latest", describe_host(plan))
    script = StartScript("run.sh", needs)
    build = _build_command(engine, separator=" \\\n        ")
    write_script(folder, script, _SCRIPT, build=build, run=_run_command(engine))
    return script


def container_requirements(plan: Plan) -> ContainerRequirements:
    """Returns the release of TensorRT-LLM to pin, with NVIDIA's image and the Triton release that have it.

    If the plan's release is unknown, it is the last one that builds engines.
    """
    release = plan_release(plan) or LAST_WITH_ENGINES
    tag = release.partition("+")[0]
    image = f"nvcr.io/nvidia/tensorrt-llm/release:{tag}"
    return ContainerRequirements({"tensorrt-llm": release}, image=image, triton_release=_TRITON_RELEASES.get(tag))


def plan_release(plan: Plan) -> str | None:
    """Returns the release of TensorRT-LLM that the plan's engine needs, or None if that is unknown."""
    folder = plan.stages["build"].path
    return engine_release(plan.engine, Path(folder) if folder else None)


def describe_host(plan: Plan, replicas: int = 1) -> str:
    """Returns the MPI and GPUs that an export's host needs, in words."""
    return f"Open MPI, and {plan.world_size * replicas} × {plan.engine.target or 'GPU'} in one host"


def mpirun_command(world_size: int) -> str:
    """Returns the start of a command that runs a program in `world_size` ranks."""
    return f"mpirun -n {world_size} --allow-run-as-root --oversubscribe"


def _build_command(engine: EngineSpec, separator: str) -> str:
    """Returns the trtllm-build command of run.sh, with `separator` before each flag."""
    flags = builder_flags(engine, "checkpoint", "engine.partial")
    return separator.join([BUILDER, *map(shlex.join, flags)])


def _run_command(engine: EngineSpec) -> str:
    """Returns the command of run.sh that runs the prompts."""
    return f"{mpirun_command(engine.parallel.world_size)} python3 generate.py"


def _job_json(plan: Plan) -> bytes:
    """Returns job.json, which holds the prompts and settings that generate.py runs."""
    generation = plan.generation
    plan_tokenizer = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
    arguments, stop_words = generate_arguments(generation, plan.engine, plan_tokenizer)
    kept_special_tokens = {}
    if plan_tokenizer and not generation.skip_special_tokens:
        kept_special_tokens = plan_tokenizer.special_ids()

    prompts = []
    for index, prompt in enumerate(plan.prompts):
        row = msgspec.to_builtins(PromptRow.of(prompt.prompt_input))
        encoding = {"prompt_token_ids": prompt.token_ids, "continues_text": prompt.continues_text}
        prompts.append({"index": index} | encoding | row)

    job = {
        "format_version": JOB_VERSION,
        "load": load_arguments(plan),
        "generate": arguments,
        "stop_words": stop_words,
        "end_token_ids": sorted(resolve_end_ids(generation, plan.engine.end_token_ids, plan_tokenizer)),
        "stop": generation.stop,
        "kept_special_tokens": kept_special_tokens,
        "prompts": prompts,
    }
    return to_json(job)
