"""Runs a stored run again: afresh, to see whether it gives the same tokens, or on from where it stopped."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.api import Run, check_string_lists, run_config
from pipeline.api.recorded import check_resume_overrides, compose_from_record
from pipeline.config.keys import setting_of
from pipeline.config.overrides import split_override
from pipeline.config.schema import Settings
from pipeline.errors import Problem, Refused
from pipeline.report.outputs import OutputComparison, compare_outputs
from pipeline.report.rows import SAMPLER_KEY, differing_values, read_row, read_rows
from pipeline.stages.observer import Observer
from pipeline.store.files import absolute, to_json, write_atomically
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep, point_folder, read_sweep
from pipeline.tracking import track_run

REPLAY_VERSION = 1
_REPLAY_ROW_NUMBER = 2  # the original is row 1

_MODEL_INPUTS = ("weights", "adapter", "model config", "tokenizer")
# For each setting, the inputs that a user who overrides it means to change.
_INPUTS_CHANGED_BY = {
    **dict.fromkeys(("model", "model.source", "model.revision", "model.weights", "engine"), _MODEL_INPUTS),
    "model.adapter": ("adapter", "model config", "tokenizer"),  # an adapter may bring tokens of its own
    "model.tokenizer": ("tokenizer",),
    "model.variant": ("model config", "tokenizer"),
    "model.shape": ("model config",),
}


@dataclass(frozen=True)
class Replay:
    """A new run that repeats a stored one, and how the two differ."""

    original: Path
    run: Run
    outputs: OutputComparison | None  # None unless both runs finished generating
    differences: dict[str, list[str]]  # [then, now] for each setting, input, version or hardware that differs
    same_model: bool = True  # False where the model's files have changed, and no override asked for another model

    @property
    def same_tokens(self) -> bool | None:
        """Returns whether every shared prompt got the same tokens, or None if the runs answered no prompt in common."""
        if not self.outputs:
            return None
        num_equal, num_shared = self.outputs.same[_REPLAY_ROW_NUMBER]
        return num_equal == num_shared if num_shared else None

    @property
    def same_sampler(self) -> bool:
        """Returns False if both runs sampled with different samplers, so that one seed gives them different tokens."""
        if SAMPLER_KEY not in self.differences:
            return True
        return "" in self.differences[SAMPLER_KEY]  # a greedy run has no sampler

    def to_json(self) -> bytes:
        """Returns the content of replay.json."""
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
    """Repeats a stored run as a new run under the working folder, and returns how the two compare.

    The new run shares the stored run's cache if that is writable, and ignores its `track` settings. The comparison is
    also written to replay.json. Raises Refused if the record is damaged, or is a sweep's.
    """
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    original = _resolve_run_folder(folder)
    _check_replayable(original, str(folder), overrides)

    all_overrides = [*_local_folder_overrides(original), *overrides]
    # The record may be someone else's, and its tracker must not be sent this user's credentials.
    config, request = compose_from_record(original, all_overrides, config_dirs, tracked=False)
    flags = [f"--config-dir={config_dir}" for config_dir in config_dirs]
    run = run_config(config, request.until, ["pipeline", "replay", str(original), *flags, *overrides], observer)

    replayed = _compare_with_original(original, run, overrides)
    write_atomically(run.path / "replay.json", replayed.to_json())
    return replayed


def resume(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    observer: Observer | None = None,
) -> Run | None:
    """Continues a stored run in its own folder, and returns the run.

    A run that had already finished is only logged to its tracker, if it is missing there, and None is returned.
    Raises Refused if an override would change what the run computes.
    """
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    path = _resolve_run_folder(folder)
    check_resume_overrides(overrides)
    config, request = compose_from_record(path, overrides, config_dirs)

    if read_row(path).finished:
        track_run(path, config.settings.track)
        return None
    return run_config(config, request.until, request.command, observer, folder=path)


def _resolve_run_folder(folder: str | Path) -> Path:
    """Returns the folder with its links resolved, since `latest` is about to move. Raises Refused for a sweep."""
    path = absolute(str(folder)).resolve()
    if is_sweep(path):
        first_point = point_folder(Path(folder), 1, read_sweep(path).points[0].folder)
        raise Refused(f"{folder} is a sweep. Give one of its points, such as {first_point}.")
    return path


def _check_replayable(original: Path, given_name: str, overrides: Sequence[str]) -> None:
    """Raises Refused if the record is damaged or never ran, or if an override does not apply to a replay."""
    row = read_row(original)
    for _ in row.generations():  # reading them finds damage before the work, and not after it
        pass
    if row.status == "refused":
        raise Refused(f"{given_name} never ran, so it cannot be replayed. It was refused: {row.error}")

    for key, _value in map(split_override, overrides):
        if key.startswith("select."):
            advice = f"Replay first, then try `pipeline report RUN {key}=...`"
            raise Refused(Problem("does not apply to a replay", advice=advice, subject=key))


def _local_folder_overrides(original: Path) -> list[str]:
    """Returns overrides that put a replay in the default output folder, and drop a cache that is not writable."""
    overrides = [f"output_dir={Settings().output_dir}"]
    cache_dir = StoredRun(original).read_request().settings.get("cache_dir", "")
    if not os.access(cache_dir, os.W_OK):
        overrides.append("~cache_dir")
    return overrides


def _compare_with_original(original: Path, run: Run, overrides: Sequence[str]) -> Replay:
    """Returns how the new run's tokens, settings and environment differ from the original's."""
    rows = read_rows([original, run.path])
    outputs = compare_outputs(rows)
    if outputs and len(outputs.same) < len(rows):
        outputs = None

    differences = differing_values([row.settings for row in rows])
    differences |= differing_values([row.environment for row in rows])
    return Replay(original, run, outputs, differences, same_model=_is_same_model(differences, overrides))


def _is_same_model(changed_inputs: Collection[str], overrides: Sequence[str]) -> bool:
    """Returns whether each of the model's inputs is unchanged, or was changed on purpose by an override."""
    expected_unchanged = set(_MODEL_INPUTS)
    for key, _ in map(split_override, overrides):
        expected_unchanged.difference_update(_INPUTS_CHANGED_BY.get(setting_of(key), ()))
    return expected_unchanged.isdisjoint(changed_inputs)
