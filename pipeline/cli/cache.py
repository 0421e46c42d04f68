"""`pipeline cache list` and `pipeline cache prune`."""

import math
import os
import re
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pipeline.cli.commands import Call
from pipeline.cli.terminal import Terminal
from pipeline.config.compose import compose
from pipeline.config.overrides import split
from pipeline.errors import Refused
from pipeline.planning.rebuilding import NeededEngines
from pipeline.report.listing import list_runs
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec
from pipeline.store.cache import DamagedArtifact, decode_inputs
from pipeline.store.files import absolute, to_json
from pipeline.store.pruning import IN_USE, CachedArtifact, disk_usage, list_artifacts, prune
from pipeline.text import format_bytes, pluralize, short_path

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}  # no "m", which could be a month
_WORDS = {"second": "s", "sec": "s", "minute": "min", "min": "min", "hour": "h", "day": "d", "week": "w"}
_AGES = _SECONDS | {word + plural: _SECONDS[unit] for word, unit in _WORDS.items() for plural in ("", "s")}
_SIZES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def cache(call: Call) -> int:
    (action,) = call.expect("list|prune")
    if action not in ("list", "prune"):
        raise Refused(
            f"`pipeline cache {action}` is not a command. Try `pipeline cache list` or `pipeline cache prune`."
        )
    # `cache prune model=gpt2` must not look as if it spared the other models.
    if idle := [key for key, _ in map(split, call.overrides) if key not in ("cache_dir", "output_dir", "recipe")]:
        raise Refused(f"{idle[0]} picks nothing out of a cache. Only cache_dir and output_dir apply here.")
    settings = compose(call.overrides, call.flags.config_dirs).settings
    if action == "list":
        _list(call, absolute(settings.cache_dir))
    else:
        _prune(call, absolute(settings.cache_dir), absolute(settings.output_dir))
    return 0


def _list(call: Call, cache_dir: Path) -> None:
    artifacts = list_artifacts(cache_dir)[::-1]
    if call.flags.json:
        sys.stdout.buffer.write(to_json([_facts(artifact) for artifact in artifacts]))
        return
    terminal = Terminal()
    for artifact in artifacts:
        _show(terminal, artifact, "in use" if artifact.in_use else _age(artifact.last_used))
    terminal.lines(f"{short_path(cache_dir)} holds {_amount(artifacts)}.", "bold")


def _prune(call: Call, cache_dir: Path, output_dir: Path) -> None:
    flags = call.flags
    if flags.older_than is None and flags.max_size is None:
        raise Refused("`pipeline cache prune` needs a rule. Try --older-than 30d or --max-size 20GiB, with --dry-run.")
    age = _quantity("--older-than", flags.older_than, _AGES, "30d, 12h or 10min")
    max_size = _quantity("--max-size", flags.max_size, _SIZES, "20GiB or 500MB")
    if not flags.dry_run:
        _check_prunable(cache_dir)
    needed = NeededEngines(row.path for row in list_runs(output_dir, {}))
    due = prune(
        cache_dir, unused_since=time.time() - age, max_size=max_size, dry_run=flags.dry_run, why_kept=needed.why_kept
    )
    terminal, removed = call.terminal, []
    for artifact, why_kept in due:
        if why_kept is None:
            _show(terminal, artifact, _age(artifact.last_used))
            removed.append(artifact)
        elif why_kept == IN_USE:
            _show(terminal, artifact, "kept: in use")
        else:
            _show(terminal, artifact, "kept: needed")
            terminal.lines(f"  {why_kept}. To free it, delete the records that use it.", "yellow")
    left = [artifact for artifact in list_artifacts(cache_dir) if artifact.path not in {each.path for each in removed}]
    verb = "Would remove" if flags.dry_run else "Removed"
    freed = disk_usage([*removed, *left]) - disk_usage(left)
    gone = f"{pluralize(len(removed), 'artifact')} ({format_bytes(freed)})"
    terminal.lines(f"{verb} {gone}, leaving {_amount(left)} in {short_path(cache_dir)}.", "bold")
    call.print_json(to_json([_facts(artifact) for artifact in removed]))


def _check_prunable(cache_dir: Path) -> None:
    for folder in sorted({artifact.path.parent for artifact in list_artifacts(cache_dir)}):
        if not os.access(folder, os.W_OK):
            raise Refused(
                f"{folder} cannot be written to, so nothing was removed. Prune it as its owner where it is mounted "
                "read-write, or give another cache_dir."
            )


def _quantity(flag: str, typed: str | None, units: dict[str, int], examples: str) -> float:
    """Infinite if it is not given. A bare number could mean too many things, unless it is 0."""
    if typed is None:
        return math.inf
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", typed.lower())
    if not match or not (match[2] in units or (not match[2] and float(match[1]) == 0)):
        raise Refused(f"{flag} {typed} cannot be read. Give a number and a unit, as in {examples}.")
    return float(match[1]) * units.get(match[2], 0)


def _show(terminal: Terminal, artifact: CachedArtifact, state: str) -> None:
    terminal.lines(
        f"{artifact.kind:11}{artifact.path.name}  {format_bytes(artifact.size):>9}  {state:14}{_summary(artifact)}"
    )


def _summary(artifact: CachedArtifact) -> str:
    if artifact.kind not in ("checkpoint", "engine"):
        return short_path(artifact.manifest.source.name) if artifact.manifest else ""
    with suppress(DamagedArtifact):
        if manifest := artifact.manifest:
            engine = decode_inputs(manifest, EngineSpec) if artifact.kind == "engine" else None
            checkpoint = engine.checkpoint if engine else decode_inputs(manifest, CheckpointSpec)
            parts = [short_path(manifest.source.name), f"tp {checkpoint.parallel.tp} × pp {checkpoint.parallel.pp}"]
            if not engine:
                return " · ".join([*parts, checkpoint.dtype])
            limits = f"batch {engine.limits.max_batch_size:,} · sequence {engine.limits.max_seq_len:,}"
            limits += f" · beams {engine.limits.max_beam_width}" * (engine.limits.max_beam_width > 1)
            target = f" for {engine.target}" if engine.target else ""
            return " · ".join([*parts, engine.precision, engine.backend + target, limits])
    return "damaged, or made by another release"


def _facts(artifact: CachedArtifact) -> dict[str, object]:
    return {
        "kind": artifact.kind,
        "key": artifact.path.name,
        "path": str(artifact.path),
        "bytes": artifact.size,
        "last_used": datetime.fromtimestamp(artifact.last_used, UTC).isoformat(timespec="seconds"),
        "in_use": artifact.in_use,
        "summary": _summary(artifact),
    }


def _amount(artifacts: list[CachedArtifact]) -> str:
    return f"{pluralize(len(artifacts), 'artifact')} ({format_bytes(disk_usage(artifacts))})"


def _age(moment: float) -> str:
    seconds = time.time() - moment
    unit = next((unit for unit in ("day", "hour", "min") if seconds >= _AGES[unit]), None)
    return f"{pluralize(int(seconds // _AGES[unit]), unit)} ago" if unit else "just now"
