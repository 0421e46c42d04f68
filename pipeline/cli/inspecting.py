"""`pipeline inspect`."""

import shlex
from pathlib import Path

from pipeline.backends import get_backend, read_foreign_artifact
from pipeline.cli.command_line import CommandLine
from pipeline.cli.plan_view import describe_layout, describe_limits, show_model
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.planning.given_engine import why_not_an_artifact
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec, Manifest, MeasuredMemory
from pipeline.store.cache import MANIFEST, DamagedArtifact, decode_inputs, verify_artifact
from pipeline.store.files import absolute, to_json
from pipeline.text import format_bytes, short_path


def inspect_command(line: CommandLine) -> int:
    """Prints what an engine or checkpoint was made from. Raises Refused if the folder holds neither, or is damaged."""
    (folder,) = line.expect_operands("DIR")
    path = absolute(folder)
    if not path.exists():
        raise Refused(f"{folder} does not exist. Give the folder of an engine or checkpoint.")
    if not (path / MANIFEST).exists():
        _inspect_foreign(line, folder, path)
        return 0

    try:
        manifest = verify_artifact(path)
        if line.flags.json:
            line.print_json(to_json(manifest))
        else:
            _show_artifact(line.terminal, manifest, path)
    except DamagedArtifact as error:
        raise Refused(
            f"{folder} is not a whole engine or checkpoint: {error}. Check the path, or build it again."
        ) from None
    return 0


def _inspect_foreign(line: CommandLine, typed_path: str, path: Path) -> None:
    """Prints an engine or checkpoint that another tool wrote. Raises Refused if no backend can read it."""
    # A config.json from a bug report may come alone, and under any name.
    config_file = path if path.is_file() else path / "config.json"
    artifact = read_foreign_artifact(config_file.parent, config_file.name)
    if not artifact:
        raise Refused(f"{typed_path} {why_not_an_artifact(path)}")
    if line.flags.json:
        line.print_json(to_json(artifact.facts()))
    else:
        line.terminal.section(artifact.section())


def _show_artifact(terminal: Terminal, manifest: Manifest, folder: Path) -> None:
    """Prints a cached artifact's inputs, its measured memory and its files."""
    terminal.heading(f"{manifest.kind.title()} {manifest.key}")
    if manifest.kind == "engine":
        _show_engine(terminal, manifest, decode_inputs(manifest, EngineSpec))
    elif manifest.kind == "checkpoint":
        checkpoint = decode_inputs(manifest, CheckpointSpec)
        show_model(terminal, manifest.source, checkpoint)
        terminal.field("ranks", describe_layout(checkpoint))
        terminal.field("dtype", checkpoint.dtype)

    for rank, measured in enumerate(manifest.measured):
        terminal.field(f"rank {rank}", _describe_measured(measured))
    total_bytes = sum(stamp.size for stamp in manifest.files.values())
    made = manifest.created[: len("YYYY-MM-DDThh:mm:ss")]
    terminal.field("files", f"{len(manifest.files):,} · {format_bytes(total_bytes)} · all intact · made {made} UTC")
    if manifest.kind == "engine":
        terminal.field("run", shlex.join(["pipeline", "run", f"engine={short_path(folder)}"]), wrap=False)


def _show_engine(terminal: Terminal, manifest: Manifest, engine: EngineSpec) -> None:
    """Prints an engine's model, layout, limits and builder."""
    show_model(terminal, manifest.source, engine.checkpoint)
    if engine.folder:
        terminal.field("dtype", engine.precision)
        terminal.field("backend", f"{engine.backend} · a Hugging Face folder, for any layout, limits and device")
        return
    terminal.field("ranks", describe_layout(engine.checkpoint))
    terminal.field("dtype", engine.precision)
    terminal.field(
        "limits", "any, chosen when it is loaded" if engine.takes_any_limits else describe_limits(engine.limits)
    )
    versions = [f"{name} {version}" for name, version in engine.versions.items()]
    terminal.field("backend", " · ".join([engine.backend, *versions]))
    if engine.target:
        terminal.field("built for", str(engine.target))
    builder = get_backend(engine.backend).builder
    if builder:
        for label, text in builder.details(engine).items():
            terminal.field(label, text)


def _describe_measured(measured: MeasuredMemory) -> str:
    """Returns the memory that the builder reported for one rank."""
    phrases = [f"weights {format_bytes(measured.weights)}"]
    phrases += [f"{name} scratch {format_bytes(nbytes)}" for name, nbytes in measured.scratch.items()]
    phrases.append(f"built in {format_bytes(measured.host_memory)} of host memory")
    return " · ".join(phrases)
