"""Picks the LoRA adapter of a recipe. Upstream chooses one for each request, but we merge one into the weights."""

import json

from pipeline.importing import programs
from pipeline.importing.steps import FlagValue, ScriptStep, SettingValues

_ADAPTER = "model.adapter"
_MODEL_NAME = "serve.model_name"
_NO_ADAPTER_ID = "-1"  # the value of --lora_task_uids that applies no adapter


def apply_vllm_adapters(step: ScriptStep, settings: SettingValues) -> None:
    """Sets model.adapter and serve.model_name from --lora-modules, and adds notes to the step.

    The adapter is the one that --served-model-name names, or else the only one. With several and none named, the recipe
    keeps the base model. If the flag's value is unknown or malformed, so is the adapter.
    """
    flag = step.given.get(programs.LORA_MODULES)
    if not flag:
        return
    paths = _parse_lora_modules(flag.value or [])
    if not paths:
        if flag.value:
            step.unknown.append(f"{flag} is neither NAME=PATH nor JSON with a name and a path.")
        settings[_ADAPTER] = None
        return

    name = settings.get(_MODEL_NAME)
    if name not in paths:
        if len(paths) > 1:
            choices = " or ".join(f"{_ADAPTER}={path} {_MODEL_NAME}={name}" for name, path in paths.items())
            step.unknown.append(
                f"{step} serves {len(paths)} adapters, but `pipeline serve` merges only one. "
                f"The recipe has the base model. For an adapter, add {choices}."
            )
            return
        name_fix = f"set {_MODEL_NAME}={name}" if name else _MODEL_NAME
        (name,) = paths
        step.differences.append(
            f"{step} served the base model too. The recipe serves only the adapter, as {name}. "
            f"For the base model, remove {_ADAPTER} and {name_fix}."
        )

    others = [other for other in paths if other != name]
    if others:
        step.leave_out(f"the adapters {', '.join(others)}", "`pipeline serve` merges only one adapter.")
    settings[_ADAPTER] = paths[name]
    settings[_MODEL_NAME] = name


def _parse_lora_modules(values: list[str]) -> dict[str, str]:
    """Returns each adapter's path by its name, or an empty dict if any value is malformed."""
    paths = {}
    for value in values:
        if "=" in value and "," not in value:
            name, _, path = value.partition("=")
        else:
            try:
                module = json.loads(value)
                name = module["name"]
                path = module["path"]
            except (ValueError, LookupError, TypeError, RecursionError):
                return {}
        if not all(isinstance(part, str) and part for part in (name, path)):
            return {}
        paths[name] = path
    return paths


def engine_adapter_settings(step: ScriptStep) -> SettingValues:
    """Returns model.adapter for a TensorRT-LLM engine whose last command is `step`, and adds notes to the steps.

    --lora_dir only loads adapters, and numbers them from 0. --lora_task_uids or a request then applies one.

    The result is empty if none is applied, or if `step` is a server. The adapter is None unless exactly one is applied.
    For an engine that was built elsewhere, the result also has model.source, as None.
    """
    task_ids = step.given.get(programs.LORA_TASKS)
    loaders = [each for each in step.chain if programs.LORA_DIRS in each.given]
    if not loaders:
        if task_ids and task_ids.value != [_NO_ADAPTER_ID]:
            step.unknown.append(f"{task_ids} applies an adapter that no command names. Set {_ADAPTER}.")
        return {}

    loader = loaders[-1]
    folders = loader.given[programs.LORA_DIRS]
    if step.program.is_server:
        step.unknown.append(
            f"{folders} loads adapters that each request to {step} may pick. "
            f"The recipe has the base model, like a request that picks none. To merge an adapter, set {_ADAPTER}."
        )
        return {}

    applied_ids = _applied_ids(step, folders)
    if applied_ids == {_NO_ADAPTER_ID}:
        if task_ids:
            loader.leave_out(folders.shown, f"{task_ids} turns the adapter off.")
        else:
            loader.leave_out(folders.shown, f"{step} has no --lora_task_uids, so it applied no adapter.")
        return {}

    folder_by_id = {str(number): folder for number, folder in enumerate(folders.value or ())}
    if len(applied_ids) != 1 or not applied_ids <= folder_by_id.keys():
        step.unknown.append(f"{step} does not pick exactly one adapter of {folders}, and a recipe merges only one.")
        return {_ADAPTER: None}

    settings = {_ADAPTER: folder_by_id[applied_ids.pop()]}
    if step.chain[0].program.stage == "run":
        step.unknown.append(
            f"{task_ids} applies an adapter to an engine that was built elsewhere, but a recipe merges the adapter "
            "before the build. Set model.source to the model that the engine was built from."
        )
        settings["model.source"] = None
    return settings


def _applied_ids(step: ScriptStep, folders: FlagValue) -> set[str]:
    """Returns the ids of the adapters that the step applies: {"-1"} for none, or an empty set if they are unknown.

    A build for a single adapter counts as applying it.
    """
    if step.program.stage != "run":
        return {"0"} if len(folders.value or ()) == 1 else set()
    task_ids = step.given.get(programs.LORA_TASKS)
    if task_ids:
        return set(task_ids.value or ())
    return {_NO_ADAPTER_ID}
