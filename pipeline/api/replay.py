"""Running a record again: afresh, to see whether it gives the same tokens, or on from where it stopped."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.api import Run, check_string_lists, run_config
from pipeline.api.recorded import check_resume_overrides, compose_from_record
from pipeline.config.keys import setting_of
from pipeline.config.overrides import split_override
from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.report.outputs import OutputComparison, compare_outputs
from pipeline.report.rows import SAMPLER_KEY, RunRow, differing_values, read_row, read_rows
from pipeline.stages.observer import Observer
from pipeline.store.files import absolute, to_json, write_atomically
from pipeline.store.records import read_request
from pipeline.store.sweeps import is_sweep, point_folder, read_sweep
from pipeline.tracking import track_run

REPLAY_VERSION = 1
_MODEL_INPUTS = ("weights", "adapter", "model config", "tokenizer")
# By an override's key, the inputs that it asks to change.
_ASKED_BY = {
    **dict.fromkeys(("model", "model.source", "model.revision", "model.weights", "engine"), _MODEL_INPUTS),
    "model.adapter": ("adapter", "model config", "tokenizer"),  # an adapter may bring tokens of its own
    "model.tokenizer": ("tokenizer",),
    "model.variant": ("model config", "tokenizer"),
    "model.shape": ("model config",),
}


@dataclass(frozen=True)
class Replay:
    original: Path
    run: Run
    outputs: OutputComparison | None  # None unless both runs finished generating
    differences: dict[str, list[str]]  # in settings, inputs, versions and hardware: the value then, and now
    same_model: bool = True  # False where the model's files have changed, and no override asked for another model

    @property
    def same_tokens(self) -> bool | None:
        """None where the two runs have no finished prompt in common."""
        equal, shared = self.outputs.same[2] if self.outputs else (0, 0)
        return equal == shared if shared else None

    @property
    def same_sampler(self) -> bool:
        """False where both runs sampled, by different definitions, so that one seed gives them different tokens."""
        return SAMPLER_KEY not in self.differences or "" in self.differences[SAMPLER_KEY]  # a greedy run has none

    def to_json(self) -> bytes:
        return to_json(
            {
                "format_version": REPLAY_VERSION,
                "original": str(self.original),
                "run_dir": str(self.run.path),
                "status": self.run.status,
                "same_tokens": self.same_tokens,
                "same_model": self.same_model,
                "same_sampler": self.same_sampler,
                "differences": {key: {"then": then, "now": now} for key, (then, now) in self.differences.items()},
            }
        )


def replay(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    observer: Observer | None = None,
) -> Replay:
    """Repeats a run as a new one, under the working folder. It shares the run's cache if that is still there."""
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    original = _run_folder(folder)
    row = read_row(original)  # a damaged record is refused before the work, not after it
    deque(row.generations(), maxlen=0)
    if row.status == "refused":
        raise Refused(f"{folder} never ran, so it cannot be replayed. It was refused: {row.error}")
    for key, _ in map(split_override, overrides):
        if key.startswith("select."):
            raise Refused(f"{key} does not apply to a replay. Replay first, then try `pipeline report RUN {key}=...`.")
    cache_dir = read_request(original).settings.get("cache_dir", "")
    places = [f"output_dir={Settings().output_dir}", *([] if os.access(cache_dir, os.W_OK) else ["~cache_dir"])]
    # The record may be someone else's, and its tracker must not be sent this user's credentials.
    config, request = compose_from_record(original, [*places, *overrides], config_dirs, tracked=False)
    flags = [f"--config-dir={each}" for each in config_dirs]
    run = run_config(config, request.until, ["pipeline", "replay", str(original), *flags, *overrides], observer)

    rows = read_rows([original, run.path])
    outputs = compare_outputs(rows)
    changed = _differences(rows)
    asked = {name for key, _ in map(split_override, overrides) for name in _ASKED_BY.get(setting_of(key), ())}
    same_model = changed.keys().isdisjoint(set(_MODEL_INPUTS) - asked)
    repeated = Replay(original, run, outputs if outputs and len(outputs.same) == 2 else None, changed, same_model)
    write_atomically(run.path / "replay.json", repeated.to_json())
    return repeated


def resume(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    observer: Observer | None = None,
) -> Run | None:
    """Continues a run in its own folder. One that had finished gives None, and is logged if its tracker lacks it."""
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    path = _run_folder(folder)
    check_resume_overrides(overrides)
    config, request = compose_from_record(path, overrides, config_dirs)
    if not read_row(path).finished:
        return run_config(config, request.until, request.command, observer, path)
    track_run(path, config.settings.track)
    return None


def _run_folder(folder: str | Path) -> Path:
    path = absolute(str(folder)).resolve()  # `latest` is about to move
    if is_sweep(path):
        first = read_sweep(path).points[0].folder
        raise Refused(f"{folder} is a sweep. Give one of its points, such as {point_folder(Path(folder), 1, first)}.")
    return path


def _differences(rows: list[RunRow]) -> dict[str, list[str]]:
    return differing_values([row.settings for row in rows]) | differing_values([row.environment for row in rows])
