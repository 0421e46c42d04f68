"""LoRA adapters. Upstream picks one for each request, and a recipe merges one into the weights."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.importing import programs
from pipeline.importing.steps import Step

_ADAPTER, _NAME = "model.adapter", "serve.model_name"


def served_by_vllm(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """vLLM serves each adapter under its own name, beside the base model. An adapter's name wins."""
    if not (fact := step.facts.get(programs.LORA_MODULES)):
        return
    modules = _modules(fact.value or [])
    if not modules:
        if fact.value:
            step.unknown.append(f"{fact} is neither NAME=PATH nor JSON with a name and a path.")
        stated[_ADAPTER] = None
        return
    name = stated.get(_NAME)
    if name not in modules and len(modules) > 1:
        choices = " or ".join(f"{_ADAPTER}={path} {_NAME}={name}" for name, path in modules.items())
        step.unknown.append(
            f"{step} serves {len(modules)} adapters, and a server here merges one. The recipe has the base model. "
            f"For an adapter, add {choices}."
        )
        return
    if name not in modules:
        base_name = f"set {_NAME}={name}" if name else _NAME
        (name,) = modules
        step.differences.append(
            f"{step} served the base model too. The recipe serves only the adapter, as {name}. "
            f"For the base model, remove {_ADAPTER} and {base_name}."
        )
    if others := [other for other in modules if other != name]:
        step.left_out.append((f"the adapters {', '.join(others)}", "A server here merges one."))
    stated |= {_ADAPTER: modules[name], _NAME: name}


def _modules(values: list[str]) -> dict[str, str]:
    """Paths by name. Empty if any value is malformed."""
    modules = {}
    for value in values:
        if "=" in value and "," not in value:
            name, _, path = value.partition("=")
        else:
            try:
                module = json.loads(value)
                name, path = module["name"], module["path"]
            except (ValueError, LookupError, TypeError, RecursionError):
                return {}
        if not all(isinstance(part, str) and part for part in (name, path)):
            return {}
        modules[name] = path
    return modules


def chosen_by_task(step: Step) -> dict[str, str | None]:
    """The adapter setting of a TensorRT-LLM engine whose last command is `step`.

    --lora_dir only loads adapters, numbered from 0. One is applied where --lora_task_uids or a request names it.
    """
    loader = next((each for each in reversed(step.lineage) if programs.LORA_DIRS in each.facts), None)
    tasks = step.facts.get(programs.LORA_TASKS)
    if not loader:
        if tasks and tasks.value != ["-1"]:
            step.unknown.append(f"{tasks} applies an adapter that no command names. Set {_ADAPTER}.")
        return {}
    folders = loader.facts[programs.LORA_DIRS]
    if step.program.serves:
        step.unknown.append(
            f"{folders} loads adapters that each request to {step} may pick. "
            f"The recipe has the base model, as a plain request got. To merge one, set {_ADAPTER}."
        )
        return {}
    if step.program.stage != "run":
        numbers = {"0"} if folders.value and len(folders.value) == 1 else set()
    elif tasks:
        numbers = set(tasks.value or ())
    else:
        numbers = {"-1"}
    if numbers == {"-1"}:
        why = f"{tasks} turns the adapter off." if tasks else f"{step} has no --lora_task_uids, so it applied none."
        loader.left_out.append((folders.flag, why))
        return {}
    by_number = {str(number): folder for number, folder in enumerate(folders.value or ())}
    if len(numbers) != 1 or not numbers <= by_number.keys():
        step.unknown.append(f"{step} does not settle on one adapter of {folders}, and a recipe merges one.")
        return {_ADAPTER: None}
    if step.lineage[0].program.stage == "run":
        step.unknown.append(
            f"{tasks} applies an adapter to an engine that was built elsewhere, and here an adapter is merged "
            "before the build. Give the model that it was built from."
        )
        return {_ADAPTER: by_number[numbers.pop()], "model.source": None}
    return {_ADAPTER: by_number[numbers.pop()]}
