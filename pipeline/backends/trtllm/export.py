"""A folder that builds and runs the planned engine on a GPU machine that has only TensorRT-LLM."""

import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from pipeline.backends import Script, Stack
from pipeline.backends.trtllm.arguments import generate_arguments, load_arguments
from pipeline.backends.trtllm.builder import build_command, builder_config, built_with, gpus_per_node
from pipeline.backends.trtllm.toolchain import BUILDER, LAST_WITH_ENGINES
from pipeline.config import Config
from pipeline.config.schema import ServeSettings, Settings
from pipeline.models import tokenizer
from pipeline.runtime.ending import end_ids
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.plan import Plan
from pipeline.spec.work import PromptRow
from pipeline.store.files import to_json

JOB_VERSION = 1
# The newest Triton image with each TensorRT-LLM, by Triton's docs/introduction/compatibility.md.
_TRITON_RELEASES = {"1.2.0": "26.03", "1.2.1": "26.07"}
_EXPORT_SETTINGS = ("name", "export_dir", "skip_gate", "export_answers")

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


def mpirun(world_size: int) -> str:
    return f"mpirun -n {world_size} --allow-run-as-root --oversubscribe"


def commands(engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
    return {} if settings.engine else {"builder": _build(engine, " "), "exported": _run(engine)}


def check_export(config: Config) -> list[str]:
    if config.settings.serve.name == "triton":
        return []
    unserved = [*uncarried(config), *config.changed("parallel.dp")]
    return [f"{config.cite(key)} has no effect: run.sh starts no server. Try serve=triton." for key in unserved]


def uncarried(config: Config, *carried: str) -> list[str]:
    """The `serve` settings that were changed, other than these and those of the export itself."""
    names = [name for name in ServeSettings.__struct_fields__ if name not in (*_EXPORT_SETTINGS, *carried)]
    return config.changed(*(f"serve.{name}" for name in names))


def _build(engine: EngineSpec, between: str) -> str:
    return between.join(map(shlex.join, build_command(engine, "checkpoint", "engine.partial")))


def _run(engine: EngineSpec) -> str:
    return f"{mpirun(engine.parallel.world_size)} python3 generate.py"


def export(plan: Plan, folder: Path) -> Script:
    """The checkpoint has been converted."""
    engine, checkpoint = plan.engine, Path(str(plan.stages["convert"].path))
    copy_files(checkpoint.glob("rank*.safetensors"), folder / "checkpoint")
    one_host = gpus_per_node(plan.world_size, plan.world_size)
    (folder / "checkpoint/config.json").write_bytes(builder_config(engine, checkpoint, one_host))
    tokenizer.write_files(plan.tokenizer_files, folder)
    (folder / "job.json").write_bytes(_job(plan))
    shutil.copyfile(Path(__file__).with_name("generate.py"), folder / "generate.py")
    script = Script("run.sh", (f"TensorRT-LLM with {BUILDER}: {LAST_WITH_ENGINES} at the latest", machine(plan)))
    return write_script(folder, script, _SCRIPT, build=_build(engine, " \\\n        "), run=_run(engine))


def machine(plan: Plan, replicas: int = 1) -> str:
    return f"Open MPI, and {plan.world_size * replicas} × {plan.engine.target or 'GPU'} in one host"


def _job(plan: Plan) -> bytes:
    words = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
    arguments, stop_words = generate_arguments(plan.generation, plan.engine, words)
    return to_json(
        {
            "format_version": JOB_VERSION,
            "load": load_arguments(plan),
            "generate": arguments,
            "stop_words": stop_words,
            "end_token_ids": sorted(end_ids(plan.generation, plan.engine.end_token_ids, words)),
            "stop": plan.generation.stop,
            "continues_text": not plan.workload.chat,
            "kept_special_tokens": words.special_ids() if words and not plan.generation.skip_special_tokens else {},
            "prompts": [
                {"index": index, "prompt_token_ids": prompt.token_ids} | msgspec.to_builtins(PromptRow.of(prompt.asked))
                for index, prompt in enumerate(plan.prompts)
            ],
        }
    )


def copy_files(paths: Iterable[Path], folder: Path) -> None:
    """Copies, not links: a change to the export must not reach the cache."""
    folder.mkdir(parents=True)
    for path in paths:
        if path.is_file():
            shutil.copyfile(path, folder / path.name)


def write_script(folder: Path, script: Script, template: str, **commands: str) -> Script:
    needs = "\n".join(f"# Needs {' '.join(need.split())}." for need in script.needs)
    (folder / script.name).write_text(template.format(needs=needs, **commands), encoding="utf-8")
    (folder / script.name).chmod(0o755)
    return script


def stack(plan: Plan) -> Stack:
    """NVIDIA tags its images with the release."""
    folder = plan.stages["build"].path
    release = built_with(plan.engine, Path(folder) if folder else None) or LAST_WITH_ENGINES
    tag = release.partition("+")[0]
    image = f"nvcr.io/nvidia/tensorrt-llm/release:{tag}"
    return Stack({"tensorrt-llm": release}, image=image, triton_release=_TRITON_RELEASES.get(tag))
