"""Merges the flags of the steps that make and use one engine into one set of our settings."""

from collections.abc import Sequence

from pipeline.config.keys import KEYS, setting_of
from pipeline.importing import programs
from pipeline.importing.adapters import engine_adapter_settings
from pipeline.importing.backend_choice import choose_backend
from pipeline.importing.engine_flow import apply_engine_flow_rules
from pipeline.importing.selection import superseded_steps
from pipeline.importing.servers import apply_trtllm_serve_rules
from pipeline.importing.steps import ScriptStep, SettingValues
from pipeline.importing.vllm_rules import apply_vllm_rules


def merge_settings(steps: Sequence[ScriptStep]) -> SettingValues:
    """Returns the settings that one engine's steps give, with the adapter and the backend that they call for.

    Adds notes to each step, such as on which of its flags are left out.
    """
    superseded = superseded_steps(steps)
    followed = [step for step in steps if step not in superseded]
    settings: SettingValues = {}
    set_by: dict[str, ScriptStep] = {}
    for step in followed:
        step_settings = _direct_settings(step) | dict(step.program.implied_settings)
        apply_engine_flow_rules(step, step_settings, settings)
        if step.program is programs.VLLM:
            apply_vllm_rules(step, step_settings)
        elif step.program is programs.TRTLLM_SERVE:
            apply_trtllm_serve_rules(step, step_settings)
        if step.program.stage != "run" and step is not followed[-1]:
            step_settings.pop("generation.max_new_tokens", None)  # it applied only to the builder's own test run
        _merge_step(step, step_settings, settings, set_by)
    for step, chosen in superseded.items():
        _merge_superseded_step(step, chosen, settings)

    settings |= engine_adapter_settings(followed[-1])
    if "model.adapter" in settings:  # the engine must be built again, with the adapter merged
        settings.pop("engine", None)
    choose_backend(settings, set_by)
    if "model.tokenizer" in settings and settings["model.tokenizer"] == settings.get("model.source", ""):
        del settings["model.tokenizer"]
    return settings


def _direct_settings(step: ScriptStep) -> SettingValues:
    """Returns the values of the step's flags that map straight to a setting."""
    return {key: flag.value for key, flag in step.given.items() if setting_of(key) in KEYS}


def _merge_step(
    step: ScriptStep, step_settings: SettingValues, settings: SettingValues, set_by: dict[str, ScriptStep]
) -> None:
    """Adds a step's settings to `settings`, and records the step in `set_by`.

    In a conflict an earlier conversion or build wins, and an earlier run loses. The losing flag is noted as left out.
    """
    for key, value in step_settings.items():
        earlier = set_by.get(key)
        differs = settings.get(key) not in (None, value)
        if earlier and differs and key in earlier.given and key in step.given:
            if earlier.program.stage != "run":
                step.leave_out(step.given[key].shown, f"The recipe follows {earlier.given[key]}.")
                continue
            earlier.leave_out(earlier.given[key].shown, f"The recipe follows {step.given[key]}.")
        settings[key] = value
        set_by[key] = step


def _merge_superseded_step(step: ScriptStep, chosen: ScriptStep, settings: SettingValues) -> None:
    """Takes only the engine and the tokenizer from a step that `chosen` supersedes, where `settings` lacks them.

    The step's flags that differ from `settings` are noted as left out.
    """
    if "model.tokenizer" in step.given:
        settings.setdefault("model.tokenizer", step.given["model.tokenizer"].value)
    if programs.INPUT_DIR in step.given and not step.producer:
        settings.setdefault("engine", step.given[programs.INPUT_DIR].value)

    for key in (*_direct_settings(step), programs.TRUNCATION_LENGTH, programs.LORA_TASKS):
        flag = step.given.get(key)
        names_the_engine = key == "model.source" and step.producer is not None
        if flag and flag.value != settings.get(key) and not names_the_engine:
            step.leave_out(flag.shown, f"The recipe follows {chosen.given.get(key, chosen)}.")
