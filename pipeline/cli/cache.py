"""`pipeline cache list` and `pipeline cache prune`."""

import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pipeline.cli.command_line import CommandLine
from pipeline.cli.terminal import Terminal
from pipeline.config.compose import compose
from pipeline.config.overrides import split_override
from pipeline.errors import Problem, Refused
from pipeline.planning.rebuilding import NeededEngines
from pipeline.report.listing import list_runs
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec, Manifest
from pipeline.store.cache import DamagedArtifact, decode_inputs
from pipeline.store.files import absolute, to_json
from pipeline.store.pruning import IN_USE, CachedArtifact, disk_usage, list_artifacts, prune
from pipeline.text import format_bytes, pluralize, short_path

# The units of --older-than. There is no "m", which could be a minute or a month.
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 24 * 3600),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 24 * 3600),
}
_BYTES_PER_UNIT = {
    "b": 1,
    **dict.fromkeys(("k", "kib"), 2**10),
    **dict.fromkeys(("m", "mib"), 2**20),
    **dict.fromkeys(("g", "gib"), 2**30),
    **dict.fromkeys(("t", "tib"), 2**40),
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
}


def cache_command(line: CommandLine) -> int:
    """Lists or prunes the cache."""
    (action,) = line.expect_operands("list|prune")
    if action not in ("list", "prune"):
        advice = "Try `pipeline cache list` or `pipeline cache prune`"
        raise Refused(Problem("is not a command", advice=advice, subject=f"`pipeline cache {action}`"))
    # `cache prune model=gpt2` must not look as if it spared the other models.
    for key, _ in map(split_override, line.overrides):
        if key not in ("cache_dir", "output_dir", "recipe"):
            advice = "Only cache_dir and output_dir apply here"
            raise Refused(Problem("does not filter the cache", advice=advice, subject=key))

    settings = compose(line.overrides, line.config_dirs).settings
    if action == "list":
        _list_cache(line, absolute(settings.cache_dir))
    else:
        _prune_cache(line, absolute(settings.cache_dir), absolute(settings.output_dir))
    return 0


def _list_cache(line: CommandLine, cache_dir: Path) -> None:
    """Prints the cached artifacts, the most recently used first."""
    artifacts = list_artifacts(cache_dir)[::-1]
    if line.flags.json:
        line.print_json(to_json([_json_fields(artifact) for artifact in artifacts]))
        return
    for artifact in artifacts:
        _show_artifact(line.terminal, artifact, "in use" if artifact.in_use else _format_age(artifact.last_used))
    line.terminal.print(f"{short_path(cache_dir)} holds {_format_total(artifacts)}.", "bold")


def _prune_cache(line: CommandLine, cache_dir: Path, output_dir: Path) -> None:
    """Removes what --older-than and --max-size select, and prints what went and what had to stay."""
    flags = line.flags
    if flags.older_than is None and flags.max_size is None:
        advice = "Try --older-than 30d or --max-size 20GiB, with --dry-run"
        raise Refused(Problem("needs a rule", advice=advice, subject="`pipeline cache prune`"))
    max_age_s = _parse_quantity("--older-than", flags.older_than, _SECONDS_PER_UNIT, "30d, 12h or 10min")
    max_bytes = _parse_quantity("--max-size", flags.max_size, _BYTES_PER_UNIT, "20GiB or 500MB")
    if not flags.dry_run:
        _check_writable(cache_dir)

    needed = NeededEngines(row.path for row in list_runs(output_dir, {}))
    cutoff = time.time() - max_age_s
    selected = prune(
        cache_dir, unused_since=cutoff, max_size=max_bytes, dry_run=flags.dry_run, why_kept=needed.why_kept
    )
    terminal = line.terminal
    removed = []
    for artifact, why_kept in selected:
        if why_kept is None:
            _show_artifact(terminal, artifact, _format_age(artifact.last_used))
            removed.append(artifact)
        elif why_kept == IN_USE:
            _show_artifact(terminal, artifact, "kept: in use")
        else:
            _show_artifact(terminal, artifact, "kept: needed")
            terminal.print(f"  {why_kept}. To free it, delete the records that use it.", "yellow")

    removed_paths = {artifact.path for artifact in removed}
    left = [artifact for artifact in list_artifacts(cache_dir) if artifact.path not in removed_paths]
    freed_bytes = disk_usage([*removed, *left]) - disk_usage(left)  # a hard-linked file is freed with its last link
    verb = "Would remove" if flags.dry_run else "Removed"
    summary = f"{verb} {pluralize(len(removed), 'artifact')} ({format_bytes(freed_bytes)})"
    terminal.print(f"{summary}, leaving {_format_total(left)} in {short_path(cache_dir)}.", "bold")
    line.print_json(to_json([_json_fields(artifact) for artifact in removed]))


def _check_writable(cache_dir: Path) -> None:
    """Raises Refused if any folder that holds artifacts is read-only."""
    for folder in sorted({artifact.path.parent for artifact in list_artifacts(cache_dir)}):
        if not os.access(folder, os.W_OK):
            raise Refused(
                f"{folder} cannot be written to, so nothing was removed. Prune it as its owner where it is mounted "
                "read-write, or give another cache_dir."
            )


def _parse_quantity(flag: str, text: str | None, units: Mapping[str, int], examples: str) -> float:
    """Returns a flag's value in the base unit, or infinity if the flag was not given.

    Raises Refused if the unit is unknown. Only 0 may go without one, since a bare number could mean too many things.
    """
    if text is None:
        return math.inf
    if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower()):
        number = float(match[1])
        unit = match[2]
        if unit in units:
            return number * units[unit]
        if number == 0 and not unit:
            return 0
    advice = f"Give a number and a unit, as in {examples}"
    raise Refused(Problem("cannot be read", advice=advice, subject=f"{flag} {text}"))


def _show_artifact(terminal: Terminal, artifact: CachedArtifact, state: str) -> None:
    """Prints an artifact's line: its kind, key, size, state and contents."""
    columns = f"{artifact.kind:11}{artifact.path.name}  {format_bytes(artifact.size):>9}  {state:14}"
    terminal.print(columns + _describe_artifact(artifact))


def _describe_artifact(artifact: CachedArtifact) -> str:
    """Returns what a checkpoint or engine was made from, on one line, or that it is damaged.

    For any other kind of artifact, returns only its model's name, or an empty string if it has no manifest.
    """
    manifest = artifact.manifest
    if artifact.kind not in ("checkpoint", "engine"):
        return short_path(manifest.source.name) if manifest else ""
    if manifest:
        with suppress(DamagedArtifact):
            return _describe_engine(manifest) if artifact.kind == "engine" else _describe_checkpoint(manifest)
    return "damaged, or made by another release"


def _describe_checkpoint(manifest: Manifest) -> str:
    """Returns a checkpoint's model, layout and dtype."""
    checkpoint = decode_inputs(manifest, CheckpointSpec)
    layout = f"tp {checkpoint.parallel.tp} × pp {checkpoint.parallel.pp}"
    return " · ".join([short_path(manifest.source.name), layout, checkpoint.dtype])


def _describe_engine(manifest: Manifest) -> str:
    """Returns an engine's model, layout, precision, backend and limits."""
    engine = decode_inputs(manifest, EngineSpec)
    if engine.folder:
        return " · ".join([short_path(manifest.source.name), engine.precision, f"{engine.backend}, for any layout"])
    phrases = [
        short_path(manifest.source.name),
        f"tp {engine.parallel.tp} × pp {engine.parallel.pp}",
        engine.precision,
        f"{engine.backend} for {engine.target}" if engine.target else engine.backend,
    ]
    if not engine.takes_any_limits:
        phrases += [f"batch {engine.limits.max_batch_size:,}", f"sequence {engine.limits.max_seq_len:,}"]
    if engine.limits.max_beam_width > 1:
        phrases.append(f"beams {engine.limits.max_beam_width}")
    return " · ".join(phrases)


def _json_fields(artifact: CachedArtifact) -> dict[str, object]:
    """Returns what --json prints of an artifact."""
    return {
        "kind": artifact.kind,
        "key": artifact.path.name,
        "path": str(artifact.path),
        "bytes": artifact.size,
        "last_used": datetime.fromtimestamp(artifact.last_used, UTC).isoformat(timespec="seconds"),
        "in_use": artifact.in_use,
        "summary": _describe_artifact(artifact),
    }


def _format_total(artifacts: list[CachedArtifact]) -> str:
    """Returns the artifacts' number and their size on disk, such as "3 artifacts (1.2 GiB)"."""
    return f"{pluralize(len(artifacts), 'artifact')} ({format_bytes(disk_usage(artifacts))})"


def _format_age(timestamp: float) -> str:
    """Returns how long ago the time was, such as "10 days ago"."""
    seconds = time.time() - timestamp
    for unit in ("day", "hour", "min"):
        if seconds >= _SECONDS_PER_UNIT[unit]:
            return f"{pluralize(int(seconds // _SECONDS_PER_UNIT[unit]), unit)} ago"
    return "just now"
