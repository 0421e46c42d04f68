"""From a request to its record, and back again. Replay, resume and sweeps all run what this gives."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.config import Config
from pipeline.config.compose import compose, dump_yaml, to_yaml
from pipeline.config.json_schema import is_inline
from pipeline.config.keys import DEFAULTS
from pipeline.config.loading import BaseSettings
from pipeline.config.overrides import split_override, without_secrets
from pipeline.config.schema import INPUT_KEYS
from pipeline.errors import Refused
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import REQUEST_VERSION, RunRequest
from pipeline.spec.work import GivenPrompts
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute, write_atomically
from pipeline.store.records import write_request
from pipeline.store.runs import StoredRun

# What says where and how a run executes, and not what it computes.
_HYDRAS = ("hydra/launcher", "hydra.launcher", "hydra.job", "hydra.callbacks")
PLACEMENT = ("launch", "output_dir", "cache_dir", "track", "limits.kv_cache_tokens", *_HYDRAS)
_LABELS = ("name", "tags")
_PROMPT_SOURCES = ("prompts.text", "prompts.file", "prompts.format", "prompts.column", "prompts.ignore_columns")


def save_request(folder: Path, config: Config, plan: Plan, until: Stage, command: Sequence[str]) -> None:
    settings = dict(plan.settings)
    for key in INPUT_KEYS:  # so that the record means the same from any folder
        if isinstance(name := settings[key], str) and not is_inline(name) and absolute(name).exists():
            settings[key] = str(absolute(name))
    if tasks := plan.evaluation.tasks:
        settings["evaluate.tasks"] = tasks.names
    automatic = tuple(key for key, value in config.values.items() if value == "auto")
    prompts, stated = [prompt.prompt_input for prompt in plan.prompts], tuple(config.origins)
    request = RunRequest(
        REQUEST_VERSION, without_secrets(command), until, settings, stated, automatic, digest_of(prompts)
    )
    write_request(folder, request, prompts)
    if config.job.output_subdir:  # where Hydra's users look
        (notes := folder / config.job.output_subdir).mkdir(parents=True, exist_ok=True)
        write_atomically(notes / "config.yaml", to_yaml(config.values, config.user_values).encode())
        write_atomically(notes / "overrides.yaml", dump_yaml(list(without_secrets(config.overrides))).encode())


def _is_placement(key: str) -> bool:
    return any(f"{key}.".startswith(f"{place}.") for place in PLACEMENT)


def check_resume_overrides(overrides: Sequence[str]) -> None:
    """What is continued must stay the same run."""
    if others := [key for key, _ in map(split_override, overrides) if not _is_placement(key)]:
        fix = f"Only {', '.join(PLACEMENT)} can change; `pipeline replay` takes any override"
        raise Refused(*(f"{key} cannot change in a run that is resumed. {fix}." for key in others))


def compose_from_record(
    folder: Path, overrides: Sequence[str] = (), config_dirs: Sequence[str] = (), *, tracked: bool = True
) -> tuple[Config, RunRequest]:
    """A run's settings and prompts from its folder alone. conf/ is read only for a preset that an override picks.

    What was `auto` keeps the value it had, with two exceptions: `launch` and `hardware` follow this machine, and
    the limits follow the work once an override has changed it.
    """
    run = StoredRun(folder)
    request = run.read_request()
    overridden = {split_override(override)[0] for override in overrides}
    new_work = any(not _is_placement(key) and key.partition(".")[0] not in _LABELS for key in overridden)
    loose = ["launch.", "hardware."] + ["limits."] * new_work
    values = request.settings | {key: "auto" for key in request.automatic if key.startswith(tuple(loose))}
    values = {key: value for key, value in values.items() if tracked or not key.startswith("track.")}
    values.setdefault("prompts.date", run.read_date())
    config = compose(overrides, config_dirs, BaseSettings(values, request.stated, f"the record {folder.name}"))
    # By digest, since a record has a list where a config has a tuple.
    now, then = (digest_of([each[key] for key in _PROMPT_SOURCES]) for each in (config.values, DEFAULTS | values))
    if now != then or overridden.intersection(_PROMPT_SOURCES):
        return config, request
    prompts = run.read_prompts()
    return replace(config, prompts=GivenPrompts(str(run.prompts_file), prompts) if prompts else None), request
