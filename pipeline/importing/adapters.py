"""Picks the LoRA adapter of a recipe. Upstream chooses one for each request, and model.adapter is merged."""

import json

from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import programs
from pipeline.importing.steps import FlagValue, ScriptStep, SettingValues
from pipeline.importing.vllm_options import option_key

_ADAPTER = "model.adapter"
_MODEL_NAME = "serve.model_name"
_NO_ADAPTER_ID = "-1"  # the value of --lora_task_uids that applies no adapter


def apply_vllm_adapters(step: ScriptStep, settings: SettingValues) -> None:
    """Carries --lora-modules as an option, so that the server has the base model and each adapter, and adds a note.

    If the only adapter has the served model's own name, no request reaches the base model. That adapter becomes
    model.adapter. If the flag's value is unknown or malformed, so is model.adapter.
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

    if list(paths) == [settings.get(_MODEL_NAME)]:
        (settings[_ADAPTER],) = paths.values()
        for key in [key for key in settings if ".options." in key and "lora" in key]:
            step.drop_setting(settings, key, ADVICE_BY_OPTION["enable_lora"])
        return

    settings[option_key("lora_modules")] = [f"{name}={path}" for name, path in paths.items()]
    choices = " or ".join(f"{_ADAPTER}={path}" for path in paths.values())
    step.differences.append(
        f"{step} served the base model, and each adapter under its own name. So does the recipe, but a run evaluates "
        f"only the base model. To evaluate and serve one merged adapter, remove the LoRA options and add {choices}."
    )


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
