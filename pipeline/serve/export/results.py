"""An export's results/: what its run measured, without the run's prompts and answers or this machine's paths."""

import shutil
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.config.compose import compose, to_yaml
from pipeline.config.schema import INPUT_KEYS
from pipeline.errors import Refused
from pipeline.serve.export.launch import RECIPE
from pipeline.serve.triton.repository import MODELS, SETTINGS_FILE, SETTINGS_VERSION, TEXT_MODEL, TextModelSettings
from pipeline.spec.plan import PLAN_VERSION, Plan
from pipeline.spec.probes import PROBES
from pipeline.stages.shareable import WITHHELD, ShareableRecord
from pipeline.store.files import open_atomically, read_versioned, to_json, write_atomically
from pipeline.store.records import FINISHED, RunFolder

RESULTS = "results"
# A server adds these to every conversation. They are in its settings alone, and results/plan.json points there.
_SYSTEM, _TEMPLATE_ARGS = "prompts.system", "prompts.template_args"
_AS_SERVED = "(as in the server's settings)"


def without_place(name: str) -> str:
    """Returns a hub id as it is, and a local path without its parents. That stays absolute, or it would be a hub id."""
    path = PurePath(name)
    return f"/not-exported/{path.name}" if path.is_absolute() else name


def write_results(run: RunFolder, export: Path, *, with_answers: bool) -> None:
    """Call it once the server's settings are in `export`."""
    folder = export / RESULTS
    folder.mkdir()
    files = ShareableRecord(run.path, with_answers=with_answers).files()
    original = run.read_plan()
    places = _local_paths(run, original)
    result, plan = (_without_places(msgspec.json.decode(files[name]), places) for name in ("result.json", "plan.json"))
    config_yaml = to_yaml(plan["settings"])
    if not with_answers:
        served = _served_prompt_settings(export)
        for key in (_SYSTEM, _TEMPLATE_ARGS):
            if original.settings.get(key):
                plan["settings"][key] = _AS_SERVED if served[key] == original.settings[key] else WITHHELD
    for name, data in {"result.json": to_json(result), "plan.json": to_json(plan)}.items():
        write_atomically(folder / name, data, shared=not with_answers)
    write_atomically(folder / "config.yaml", config_yaml.encode(), shared=not with_answers)
    if (run.path / PROBES).exists():
        shutil.copyfile(run.path / PROBES, folder / PROBES)
    if with_answers and (run.path / FINISHED).exists():
        with (run.path / FINISHED).open("rb") as rows, open_atomically(folder / FINISHED) as copy:
            shutil.copyfileobj(rows, copy)


def read_results_plan(export: Path) -> Plan:
    """Returns the Plan of an export's run, with its system prompt and template arguments."""
    plan = read_versioned(export / RESULTS / "plan.json", Plan, PLAN_VERSION)
    settings = dict(plan.settings)
    for key in (_SYSTEM, _TEMPLATE_ARGS):
        if settings.get(key) == WITHHELD:
            raise Refused(f"The export {export} neither serves nor holds its run's {key}. Give the run itself.")
        if settings.get(key) == _AS_SERVED:
            settings[key] = _served_prompt_settings(export)[key]
    return replace(plan, settings=settings)


def _served_prompt_settings(export: Path) -> dict[str, Any]:
    text_model = export / MODELS / TEXT_MODEL / "1" / SETTINGS_FILE
    if text_model.exists():
        prompts = read_versioned(text_model, TextModelSettings, SETTINGS_VERSION).prompts
    elif (export / RECIPE).exists():
        prompts = compose([f"recipe={export.absolute() / RECIPE}"]).settings.prompts
    else:
        return {_SYSTEM: None, _TEMPLATE_ARGS: None}
    return {_SYSTEM: prompts.system, _TEMPLATE_ARGS: prompts.template_args}


def _local_paths(run: RunFolder, plan: Plan) -> list[str]:
    """Returns the paths of the run's inputs and outputs, longest first."""
    names = [plan.settings.get(key) for key in INPUT_KEYS - {"generation.json_schema"}]
    names += [plan.output_dir, plan.cache_dir, str(run.path), run.read_result().run_dir]
    names += [built.source.name for built in plan.builds]
    if tasks := plan.evaluation.tasks:
        names += [*tasks.names, *tasks.folders]
    paths = {name for name in names if isinstance(name, str) and name.startswith("/") and name.count("/") > 1}
    return sorted(paths, key=len, reverse=True)


def _without_places(value: Any, paths: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: each if name == "answers" else _without_places(each, paths) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_places(each, paths) for each in value]
    if isinstance(value, str):
        for path in paths:
            value = value.replace(path, without_place(path))
    return value
