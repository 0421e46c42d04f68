"""`pipeline inspect`: what an engine or checkpoint was made from, whether it is ours or TensorRT-LLM's."""

import shlex
import sys
from pathlib import Path

import msgspec

from pipeline.backends.trtllm.config import Artifact, Build, read_artifact
from pipeline.backends.trtllm.export import mpirun
from pipeline.backends.trtllm.foreign import pitfalls
from pipeline.backends.trtllm.toolchain import too_old
from pipeline.cli.plan_view import show_artifact
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.planning.given_engine import not_an_artifact
from pipeline.store.files import absolute, to_json
from pipeline.store.manifests import MANIFEST, Damaged, verify
from pipeline.text import count, short_path, some


def inspect(folder: str, *, as_json: bool) -> None:
    path = absolute(folder)
    # A config.json from a bug report may come alone, and under any name.
    home, file = (path.parent, path.name) if path.is_file() else (path, "config.json")
    if not path.exists():
        raise Refused(f"{folder} does not exist. Give the folder of an engine or checkpoint.")
    if not (path / MANIFEST).exists():
        if not (artifact := read_artifact(home, file)):
            raise Refused(f"{folder} {not_an_artifact(path)}")
        _inspect_foreign(artifact, home, as_json=as_json)
        return
    try:
        manifest = verify(path)
        if as_json:
            sys.stdout.buffer.write(to_json(manifest))
        else:
            show_artifact(Terminal(), manifest, path)
    except Damaged as error:
        raise Refused(
            f"{folder} is not a whole engine or checkpoint: {error}. Check the path, or build it again."
        ) from None


def _inspect_foreign(artifact: Artifact, folder: Path, *, as_json: bool) -> None:
    build, missing = artifact.build, artifact.missing(folder)
    commands = _commands(artifact, short_path(folder))
    if as_json:
        derived = {"world_size": artifact.world_size, "limits": build and build.limits, "missing_files": missing}
        told = {"commands": commands, "notes": pitfalls(artifact)}
        sys.stdout.buffer.write(to_json(msgspec.structs.asdict(artifact) | derived | told))
        return
    terminal, layout, sizes = Terminal(), artifact.parallel, artifact.sizes
    made_by = " in the form of 2023" if artifact.legacy else f" from {artifact.version}" * bool(artifact.version)
    terminal.heading(f"TensorRT-LLM {artifact.kind}{made_by}")
    shape = [f"{sizes.num_layers} layers", f"{sizes.num_heads} heads", f"{sizes.hidden_size:,} wide"] if sizes else []
    terminal.field("model", " · ".join([artifact.architecture, *shape]))
    ways = f"tp {layout.tp} × pp {layout.pp}" + f" × cp {artifact.cp}" * (artifact.cp > 1)
    terminal.field("ranks", f"{ways} = {count(artifact.world_size, 'rank')}")
    terminal.field("dtype", " · ".join(filter(None, [artifact.dtype, artifact.quant_algo])))
    if build:
        terminal.field("limits", _limits(build))
        terminal.field("built", f"{build.kv_cache} KV cache · {'with' if build.prompt_logits else 'no'} prompt logits")
    if missing:
        terminal.field("files", f"missing {some(missing)}", "yellow")
    else:
        terminal.field("files", some(artifact.rank_files))
    for label, command in commands.items():
        terminal.field(label, command, wrap=False)
    for note in pitfalls(artifact):
        terminal.field("note", note, "yellow")


def _limits(build: Build) -> str:
    limits = {
        "batch": build.max_batch_size,
        "input": build.longest_prompt[0],
        "sequence": build.max_seq_len,
        "beams": build.max_beam_width,
        "tokens a step": build.max_num_tokens,
    }
    return " · ".join(f"{name} {value:,}" for name, value in limits.items() if value)


def _commands(artifact: Artifact, folder: str) -> dict[str, str]:
    if not artifact.build:
        return {"builder": shlex.join(["trtllm-build", "--checkpoint_dir", folder, "--output_dir", "ENGINE"])}
    commands = {"launch": f"{mpirun(artifact.world_size)} python3 run.py --engine_dir {shlex.quote(folder)}"}
    if artifact.build.limits:
        commands["triton"] = f"launch_triton_server.py --world_size {artifact.world_size}"
        if not (artifact.legacy or artifact.cp > 1 or (artifact.version and too_old(artifact.version))):
            commands["run"] = shlex.join(["pipeline", "run", f"engine={folder}", "model.source=MODEL"])
    return commands
