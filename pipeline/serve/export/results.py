"""An export's results/ folder: what its run measured, without local paths and, by default, without prompts."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.config.compose import compose, to_yaml
from pipeline.config.schema import INPUT_KEYS
from pipeline.errors import Refused
from pipeline.evaluation.checks.scores.paired import scores_by_key
from pipeline.guard import settings as guard_settings
from pipeline.serve.export.launch import RECIPE_FILE
from pipeline.serve.triton.repository import (
    MODELS_DIR,
    SETTINGS_FILE,
    TEXT_MODEL,
    VERSION_DIR,
    read_text_model_settings,
)
from pipeline.spec.plan import Plan
from pipeline.stages.shareable import WITHHELD, ShareableRecord
from pipeline.store.files import open_atomically, to_json, write_atomically
from pipeline.store.row_scores import write_row_scores
from pipeline.store.runs import PLAN_FILE, RESULT_FILE, StoredRun
from pipeline.text import hide_local_path

RESULTS_DIR = "results"

# A server adds these to every conversation. They are stored only in its settings, and results/plan.json points there.
_SYSTEM_KEY = "prompts.system"
_TEMPLATE_ARGS_KEY = "prompts.template_args"
_SERVED_PROMPT_KEYS = (_SYSTEM_KEY, _TEMPLATE_ARGS_KEY)
_AS_SERVED = "(as in the server's settings)"


def write_results(run: StoredRun, export_dir: Path, *, with_answers: bool) -> None:
    """Writes a shareable copy of the run's record into the export's results/ folder, with local paths hidden.

    Prompts and answers are copied only `with_answers`. The export must already hold the server's settings.
    """
    copy = StoredRun(export_dir / RESULTS_DIR)
    copy.path.mkdir()

    run_plan = run.read_plan()
    local_paths = _find_local_paths(run, run_plan)
    files = ShareableRecord(run.path, with_answers=with_answers).files()
    result_json = _hide_local_paths(msgspec.json.decode(files[RESULT_FILE]), local_paths)
    plan_json = _hide_local_paths(msgspec.json.decode(files[PLAN_FILE]), local_paths)

    config_yaml = to_yaml(plan_json["settings"])  # before the placeholders, which are not valid settings
    if not with_answers:
        plan_json["settings"] |= _prompt_placeholders(run_plan, export_dir)
    write_atomically(copy.result_file, to_json(result_json), shared=not with_answers)
    write_atomically(copy.plan_file, to_json(plan_json), shared=not with_answers)
    write_atomically(copy.config_file, config_yaml.encode(), shared=not with_answers)

    write_row_scores(copy.path, scores_by_key(run.read_scored_rows()))
    if run.probes_file.exists():
        shutil.copyfile(run.probes_file, copy.probes_file)
    for file in (run.generations_file, run.task_samples_file):
        if with_answers and file.exists():
            with file.open("rb") as source, open_atomically(copy.path / file.name) as destination:
                shutil.copyfileobj(source, destination)


def read_results_plan(export_dir: Path) -> Plan:
    """Returns the plan of an export's run, with its system prompt and template arguments filled in again.

    Raises Refused if the export has withheld one of those.
    """
    plan = StoredRun(export_dir / RESULTS_DIR).read_plan()
    settings = dict(plan.settings)
    for key in _SERVED_PROMPT_KEYS:
        if settings.get(key) == WITHHELD:
            raise Refused(f"The export {export_dir} neither serves nor holds its run's {key}. Give the run itself.")
        if settings.get(key) == _AS_SERVED:
            settings[key] = _read_served_prompt_settings(export_dir)[key]
    return replace(plan, settings=settings)


def _prompt_placeholders(run_plan: Plan, export_dir: Path) -> dict[str, str]:
    """Returns what results/plan.json says in place of the run's system prompt and template arguments, by dotted key.

    Only those that the run set are included. Each either points to the server's settings or is marked as withheld.
    """
    served = _read_served_prompt_settings(export_dir)
    placeholders = {}
    for key in _SERVED_PROMPT_KEYS:
        value = run_plan.settings.get(key)
        if value:
            placeholders[key] = _AS_SERVED if served[key] == value else WITHHELD
    return placeholders


def _read_served_prompt_settings(export_dir: Path) -> dict[str, Any]:
    """Returns the system prompt and the template arguments of the export's server, by dotted key.

    Both are None if the export holds no server settings.
    """
    text_model_dir = export_dir / MODELS_DIR / TEXT_MODEL / VERSION_DIR
    if (export_dir / guard_settings.SETTINGS_FILE).exists():
        served = guard_settings.read_settings(export_dir)
        return {_SYSTEM_KEY: served.system, _TEMPLATE_ARGS_KEY: served.template_args}
    if (text_model_dir / SETTINGS_FILE).exists():
        prompts = read_text_model_settings(text_model_dir).prompts
    elif (export_dir / RECIPE_FILE).exists():
        prompts = compose([f"recipe={export_dir.absolute() / RECIPE_FILE}"]).settings.prompts
    else:
        return dict.fromkeys(_SERVED_PROMPT_KEYS)
    return {_SYSTEM_KEY: prompts.system, _TEMPLATE_ARGS_KEY: prompts.template_args}


def _find_local_paths(run: StoredRun, plan: Plan) -> list[str]:
    """Returns the paths of the run's inputs and outputs, longest first, so that each comes before its parent."""
    names = [plan.settings.get(key) for key in INPUT_KEYS - {"generation.json_schema"}]
    names += [plan.output_dir, plan.cache_dir, str(run.path), run.read_result(with_answers=False).run_dir]
    names += [build.source.name for build in plan.builds]
    names += [*plan.launch.command, *plan.launch.env.get("PYTHONPATH", "").split(os.pathsep)]
    names += str(plan.settings.get("backend.command", "")).split()
    options = (plan.settings.get("backend.options") or {}) | (plan.settings.get("serve.options") or {})
    for option in options.values():
        words = option if isinstance(option, list) else [option]
        names += [word.rpartition("=")[2] for word in words if isinstance(word, str)]  # an adapter is NAME=PATH
    if plan.evaluation.scores:
        names += [scorer.rpartition(":")[0] for scorer in plan.evaluation.scores.scorers]
    tasks = plan.evaluation.tasks
    if tasks:
        names += [*tasks.names, *tasks.folders]

    paths = {name for name in names if isinstance(name, str) and name.startswith("/") and name.count("/") > 1}
    return sorted(paths, key=len, reverse=True)


def _hide_local_paths(value: Any, paths: Sequence[str]) -> Any:
    """Returns decoded JSON with each of the paths hidden in every string. The model's answers are left as they are."""
    if isinstance(value, dict):
        return {name: item if name == "answers" else _hide_local_paths(item, paths) for name, item in value.items()}
    if isinstance(value, list):
        return [_hide_local_paths(item, paths) for item in value]
    if isinstance(value, str):
        for path in paths:
            value = value.replace(path, hide_local_path(path))
    return value
