"""Saves a run's request, and composes a config from a saved one. Replays, resumed runs and sweeps start from that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.config import Config
from pipeline.config.compose import compose, dump_yaml, to_yaml
from pipeline.config.json_schema import is_inline
from pipeline.config.keys import DEFAULTS
from pipeline.config.loading import BaseSettings
from pipeline.config.overrides import split_override, without_secrets
from pipeline.config.schema import INPUT_KEYS
from pipeline.errors import Problem, Refused
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import REQUEST_VERSION, RunRequest
from pipeline.spec.work import GivenPrompts
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute, write_atomically
from pipeline.store.records import RunFolder
from pipeline.store.runs import StoredRun
from pipeline.store.scored_rows import labels_digest

# The settings that say where and how a run executes, and not what it computes.
_PLACEMENT_KEYS = (
    "launch",
    "output_dir",
    "cache_dir",
    "track",
    "limits.kv_cache_tokens",
    "hydra/launcher",
    "hydra.launcher",
    "hydra.job",
    "hydra.callbacks",
)
_LABEL_KEYS = ("name", "tags")
_PROMPT_SOURCE_KEYS = ("prompts.text", "prompts.file", "prompts.format", "prompts.column", "prompts.ignore_columns")


def save_request(folder: Path, config: Config, plan: Plan, until: Stage, command: Sequence[str]) -> None:
    """Writes the settings and prompts that are needed to repeat or resume the run.

    If the job has an `output_subdir`, Hydra's config.yaml and overrides.yaml are written there too.
    """
    request = RunRequest(
        format_version=REQUEST_VERSION,
        command=without_secrets(command),
        until=until,
        settings=_settings_with_absolute_paths(plan),
        stated=tuple(config.origins),
        automatic=tuple(key for key, value in config.values.items() if value == "auto"),
        prompts=digest_of([prompt.prompt_input for prompt in plan.prompts]),
        labels=labels_digest([prompt.label for prompt in plan.prompts]),
    )
    RunFolder(folder).write_request(request, plan.prompts)

    if config.job.output_subdir:  # where Hydra's users look for these two files
        hydra_dir = folder / config.job.output_subdir
        hydra_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(hydra_dir / "config.yaml", to_yaml(config.values, config.user_values).encode())
        write_atomically(hydra_dir / "overrides.yaml", dump_yaml(list(without_secrets(config.overrides))).encode())


def _settings_with_absolute_paths(plan: Plan) -> dict[str, Any]:
    """Returns the plan's settings with existing input paths made absolute, to mean the same from any folder.

    `evaluate.tasks` is replaced by the tasks as the plan resolved them.
    """
    settings = dict(plan.settings)
    for key in INPUT_KEYS:
        value = settings[key]
        if isinstance(value, str) and not is_inline(value) and absolute(value).exists():
            settings[key] = str(absolute(value))
    if plan.evaluation.tasks:
        settings["evaluate.tasks"] = plan.evaluation.tasks.names
    return settings


def check_resume_overrides(overrides: Sequence[str]) -> None:
    """Raises Refused if an override would change what a resumed run computes, and not only where it runs."""
    advice = f"Only {', '.join(_PLACEMENT_KEYS)} can change; `pipeline replay` takes any override"
    problems = [
        Problem("cannot change in a run that is resumed", advice=advice, subject=key)
        for key, _ in map(split_override, overrides)
        if not _is_placement_key(key)
    ]
    if problems:
        raise Refused(*problems)


def compose_from_record(
    folder: Path, overrides: Sequence[str] = (), config_dirs: Sequence[str] = (), *, tracked: bool = True
) -> tuple[Config, RunRequest]:
    """Returns the config of a stored run after the overrides, and the run's request.

    The config carries the stored prompts and labels, unless the overrides choose others. conf/ is read only for a
    preset that an override picks. If `tracked` is false, the run's `track` settings are dropped. Raises Refused if the
    record is damaged.
    """
    run = StoredRun(folder)
    request = run.read_request()
    overridden_keys = {split_override(override)[0] for override in overrides}

    values = _restore_auto(request, overridden_keys)
    if not tracked:
        values = {key: value for key, value in values.items() if not key.startswith("track.")}
    values.setdefault("prompts.date", run.read_date())
    config = compose(overrides, config_dirs, BaseSettings(values, request.stated, f"the record {folder.name}"))

    has_same_source = _prompt_source_digest(config.values) == _prompt_source_digest(DEFAULTS | values)
    if not has_same_source or overridden_keys.intersection(_PROMPT_SOURCE_KEYS):
        return config, request
    if config.settings.evaluate.expected not in (None, values.get("evaluate.expected")):
        return config, request  # another column holds the labels, so the prompt file is read again

    prompts = run.read_prompts()
    given_prompts = GivenPrompts(str(run.prompts_file), prompts, labels=run.read_labels()) if prompts else None
    return replace(config, prompts=given_prompts), request


def _restore_auto(request: RunRequest, overridden_keys: Collection[str]) -> dict[str, Any]:
    """Returns the recorded settings, with `auto` put back where the old value may no longer suit.

    `launch` and `hardware` follow this machine, and `limits` follows the work if an override changes that. Any other
    setting that was `auto` keeps the value that it was given.
    """
    sections: tuple[str, ...] = ("launch.", "hardware.")
    if any(map(_changes_the_work, overridden_keys)):
        sections += ("limits.",)
    return request.settings | {key: "auto" for key in request.automatic if key.startswith(sections)}


def _changes_the_work(key: str) -> bool:
    """Returns whether the key affects what a run computes, and not only its placement or its labels."""
    return not _is_placement_key(key) and key.partition(".")[0] not in _LABEL_KEYS


def _is_placement_key(key: str) -> bool:
    """Returns whether the key is one of _PLACEMENT_KEYS, or lies under one."""
    return any(f"{key}.".startswith(f"{placement_key}.") for placement_key in _PLACEMENT_KEYS)


def _prompt_source_digest(values: Mapping[str, Any]) -> str:
    """Returns a digest of the settings that choose the prompts. A record's list and a config's tuple digest alike."""
    return digest_of([values[key] for key in _PROMPT_SOURCE_KEYS])
