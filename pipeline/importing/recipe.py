"""The settings that one engine's steps amount to, and their YAML."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pipeline.config.compose import to_yaml
from pipeline.config.keys import KEYS, setting_of
from pipeline.config.locations import PACKAGED_DIR
from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import adapters, programs, selection, servers
from pipeline.importing.backend_choice import choose_backend
from pipeline.importing.steps import Step

# Without these the recipe would run another model, so it is refused until they are given.
_REQUIRED = ("model.source", "model.adapter", "engine")
# The model that upstream's scripts take a version for, when they are given no folder.
_PRESET_OF_VARIANT = {"v1_13b": "baichuan13b", "chatglm2": "chatglm2"}


def settings_of(steps: Sequence[Step]) -> dict[str, Any]:
    """None is a value that cannot be known. What is passed over is added to its step's `left_out`."""
    values: dict[str, Any] = {}
    setters: dict[str, Step] = {}
    superseded = selection.superseded(steps)
    followed = [step for step in steps if step not in superseded]
    for step in followed:
        stated = _stated(step)
        for rule in (_engine, _weights, _limits, _prompts, _sampling, *servers.RULES, adapters.served_by_vllm):
            rule(step, stated, values)
        if step.program.stage != "run" and step is not followed[-1]:
            stated.pop("generation.max_new_tokens", None)  # a builder's own trial
        for key, value in stated.items():
            earlier = setters.get(key)
            if earlier and values[key] not in (None, value) and key in step.facts and key in earlier.facts:
                if earlier.program.stage != "run":
                    step.left_out.append((step.facts[key].flag, f"The recipe follows {earlier.facts[key]}."))
                    continue
                earlier.left_out.append((earlier.facts[key].flag, f"The recipe follows {step.facts[key]}."))
            values[key], setters[key] = value, step
    for step, chosen in superseded.items():
        _pass_over(step, chosen, values)
    values |= adapters.chosen_by_task(followed[-1])
    if values.keys() >= {"engine", "model.adapter"}:  # it is built again, with the adapter
        del values["engine"]
    choose_backend(values, setters)
    if "model.tokenizer" in values and values["model.tokenizer"] == values.get("model.source", ""):
        del values["model.tokenizer"]
    return values


def _stated(step: Step) -> dict[str, Any]:
    return {key: fact.value for key, fact in step.facts.items() if setting_of(key) in KEYS}


def _pass_over(step: Step, chosen: Step, values: dict[str, Any]) -> None:
    """Of a run that the recipe is not for, only what describes the engine counts."""
    if tokenizer := step.facts.get("model.tokenizer"):
        values.setdefault("model.tokenizer", tokenizer.value)
    if (folder := step.facts.get(programs.READS)) and not step.source:
        values.setdefault("engine", folder.value)
    keys = [*_stated(step), *(key for key in (programs.PROMPT_CUT, programs.LORA_TASKS) if key in step.facts)]
    for key in keys:
        fact = step.facts[key]
        is_the_engine = key == "model.source" and step.source
        if fact.value != values.get(key) and not is_the_engine:
            step.left_out.append((fact.flag, f"The recipe follows {chosen.facts.get(key, chosen)}."))


def _engine(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    stated |= step.program.implies
    if (folder := step.facts.get(programs.READS)) and not step.source:
        if step.program.stage == "run":
            stated["engine"] = folder.value
        else:
            step.left_out.append((folder.flag, ADVICE_BY_OPTION["checkpoint_dir"]))
    if attention := step.facts.get(programs.ATTENTION_DTYPE):
        step.left_out.append((attention.flag, ADVICE_BY_OPTION["gpt_attention_plugin"]))
    if multi_model := step.facts.get(programs.MULTI_MODEL):
        step.left_out.append((multi_model.flag, "A server holds one model."))


def _weights(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if programs.QUANTIZES in step.facts:
        stated.setdefault("dtype.weights", "int8")


def _limits(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if budget := step.facts.get(programs.TOKEN_BUDGET):
        step.left_out.append((budget.flag, ADVICE_BY_OPTION["max_num_tokens"]))
    if not (answer := step.known(programs.ANSWER_LIMIT)):
        return
    if step.program.is_a_rank:  # it generates that many, too
        stated["generation.max_new_tokens"] = answer.value
    if "limits.max_seq_len" in stated:
        step.left_out.append((answer.flag, "limits.max_seq_len counts the answer too."))
    elif (prompt := step.known("limits.max_input_len")) and isinstance(prompt.value, int):
        stated["limits.max_seq_len"] = prompt.value + answer.value
    else:
        step.left_out.append((answer.flag, "Add the longest prompt to it, and set limits.max_seq_len."))


def _prompts(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if (stated.get("prompts.file") or "").endswith((".csv", ".npy")):
        step.drop(stated, "prompts.file", "It holds token ids, and prompts.file takes text.")
    if "prompts.file" in stated:
        step.drop(stated, "prompts.text", "--input_file takes its place.")
    if stated.keys() & {"prompts.file", "prompts.text"}:
        stated["prompts.chat"] = False  # run.py applies no chat template
    if not (cut := step.known(programs.PROMPT_CUT)):
        return
    stated["prompts.overflow"] = "keep_end"
    budget = step.inherited(programs.TOKEN_BUDGET)
    if not step.source or earlier.keys() & {"limits.max_input_len", "limits.max_seq_len"}:
        step.left_out.append((cut.flag, "Prompts are cut to the engine's own limit."))
    elif budget and cut.value > budget.value:  # no engine was ever built for it, and the model may hold less
        stated["limits.max_seq_len"] = "max"
    else:
        stated["limits.max_input_len"] = cut.value


def _sampling(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """TensorRT-LLM is greedy by its top_k, which is 1 unless given. We are greedy by our temperature."""
    if step.program is not programs.RUN:
        return
    top_k, top_p = stated.get("generation.top_k", 1), stated.get("generation.top_p", 0)
    beams = (stated.get("generation.num_beams") or 1) > 1
    if top_p == 0:
        stated.pop("generation.top_p", None)
    if beams or top_k == 1 or top_k == top_p == 0:
        why = "Beam search does not sample." if beams else f"With --top_k {top_k}, run.py was greedy all the same."
        if top_k in (0, 1):
            stated.pop("generation.top_k", None)
        for name in ("temperature", "top_k", "top_p", "seed"):
            step.drop(stated, f"generation.{name}", why)
    else:
        stated.setdefault("generation.temperature", None if top_k is None else 1.0)


def model_preset(values: Mapping[str, Any]) -> str | None:
    """One of ours for the same model. It has the model's shape, so a plan needs no access to the hub."""
    if "model.source" not in values:
        return _PRESET_OF_VARIANT.get(values.get("model.variant", ""))
    presets = {
        file.stem: yaml.safe_load(file.read_bytes()) for file in (PACKAGED_DIR / "conf" / "model").glob("*.yaml")
    }
    same = [name for name, preset in presets.items() if preset.get("source", "") == values["model.source"]]
    return same[0] if same and "model.revision" not in values else None


def recipe_text(values: Mapping[str, Any]) -> str:
    known = _with_mappings({key: value for key, value in values.items() if value is not None})
    missing = [key for key, value in values.items() if value is None]
    preset = model_preset(values)
    if not (preset or values.keys() & {"model.source", "engine"}):
        missing.insert(0, "model.source")
    known |= {key: "???" for key in _REQUIRED if key in missing}
    if "model.source" in missing:
        known.pop("engine", None)
    tree = yaml.safe_load(to_yaml({key: known[key] for key in KEYS if key in known}))
    if preset:
        more = {f"model.{name}": value for name, value in tree.pop("model", {}).items() if name != "source"}
        tree = {"model": preset} | more | tree
    reminder = f"# Still to be set: {', '.join(missing)}\n" if missing else ""
    return reminder + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _with_mappings(values: Mapping[str, Any]) -> dict[str, Any]:
    """With entries such as backend.options.a.b gathered under their setting."""
    settings: dict[str, Any] = {}
    for key, value in values.items():
        setting = setting_of(key)
        *parents, name = [setting, *key.removeprefix(setting).split(".")[1:]]
        mapping = settings
        for parent in parents:
            if not isinstance(mapping.get(parent), dict):
                mapping[parent] = {}
            mapping = mapping[parent]
        mapping[name] = value
    return settings
