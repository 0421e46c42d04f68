"""The settings that one engine's steps amount to, and their YAML."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pipeline.config.compose import to_yaml
from pipeline.config.keys import KEYS
from pipeline.config.locations import PACKAGED
from pipeline.config.synonyms import INSTEAD
from pipeline.importing import programs
from pipeline.importing.steps import Step

_OPTIONS = "backend.options."
# The model that upstream's scripts take a version for, when they are given no folder.
_PRESET_OF_VARIANT = {"v1_13b": "baichuan13b", "chatglm2": "chatglm2"}


def settings_of(steps: Sequence[Step]) -> dict[str, Any]:
    """None is a value that cannot be known. What is passed over is added to its step's `left_out`."""
    values: dict[str, Any] = {}
    setters: dict[str, Step] = {}
    for step in steps:
        stated = {key: fact.value for key, fact in step.facts.items() if key in KEYS or key.startswith(_OPTIONS)}
        for rule in (_engine, _weights, _limits, _prompts, _sampling, _serving):
            rule(step, stated, values)
        for key, value in stated.items():
            earlier = setters.get(key)
            if earlier and values[key] not in (None, value) and key in step.facts and key in earlier.facts:
                if earlier.program.stage != "run" and not key.startswith("generation."):
                    step.left_out.append((step.facts[key].flag, f"The recipe follows {earlier.facts[key]}."))
                    continue
                earlier.left_out.append((earlier.facts[key].flag, f"The recipe follows {step.facts[key]}."))
            values[key], setters[key] = value, step
    if "model.tokenizer" in values and values["model.tokenizer"] == values.get("model.source", ""):
        del values["model.tokenizer"]
    return values


def _drop(step: Step, stated: dict[str, Any], key: str, why: str) -> None:
    if key in stated:
        del stated[key]
        step.left_out.append((step.facts[key].flag, why))


def _engine(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    stated |= step.program.implies
    if (folder := step.facts.get(programs.READS)) and not step.source:
        if step.program.stage == "run":
            stated["engine"] = folder.value
        else:
            step.left_out.append((folder.flag, INSTEAD["checkpoint_dir"]))
    if attention := step.facts.get(programs.ATTENTION_DTYPE):
        step.left_out.append((attention.flag, INSTEAD["gpt_attention_plugin"]))
    if multi_model := step.facts.get(programs.MULTI_MODEL):
        step.left_out.append((multi_model.flag, "A server holds one model."))


def _weights(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if programs.QUANTIZES in step.facts:
        stated.setdefault("dtype.weights", "int8")


def _limits(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if budget := step.facts.get(programs.TOKEN_BUDGET):
        step.left_out.append((budget.flag, INSTEAD["max_num_tokens"]))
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
        _drop(step, stated, "prompts.file", "It holds token ids, and prompts.file takes text.")
    if "prompts.file" in stated:
        _drop(step, stated, "prompts.text", "--input_file takes its place.")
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
            _drop(step, stated, f"generation.{name}", why)
    else:
        stated.setdefault("generation.temperature", None if top_k is None else 1.0)


def _serving(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if step.program is not programs.TRTLLM_SERVE:
        return
    flow = step.known(programs.FLOW)
    if step.source:  # its operand is the engine
        stated.pop("model.source", None)
    if runs_an_engine := step.source or (flow and flow.value in programs.ENGINE_FLOW_WORDS):
        stated |= programs.ENGINE_FLOW
    elif flow and flow.value != "pytorch":
        step.left_out.append((flow.flag, ""))
    if share := step.known(programs.KV_SHARE):
        if not runs_an_engine:
            stated[f"{_OPTIONS}kv_cache_config"] = {"free_gpu_memory_fraction": share.value}
        else:
            step.left_out.append((share.flag, "The KV cache is sized from the limits."))


def model_preset(values: Mapping[str, Any]) -> str | None:
    """One of ours for the same model. It has the model's shape, so a plan needs no access to the hub."""
    if "model.source" not in values:
        return _PRESET_OF_VARIANT.get(values.get("model.variant", ""))
    presets = {file.stem: yaml.safe_load(file.read_bytes()) for file in (PACKAGED / "conf" / "model").glob("*.yaml")}
    same = [name for name, preset in presets.items() if preset.get("source", "") == values["model.source"]]
    return same[0] if same and "model.revision" not in values else None


def recipe_text(values: Mapping[str, Any]) -> str:
    known = {key: value for key, value in values.items() if value is not None}
    if options := {key.removeprefix(_OPTIONS): known[key] for key in known if key.startswith(_OPTIONS)}:
        known["backend.options"] = options
    tree = yaml.safe_load(to_yaml({key: known[key] for key in KEYS if key in known})) or {}
    if preset := model_preset(values):
        more = {f"model.{name}": value for name, value in tree.pop("model", {}).items() if name != "source"}
        tree = {"model": preset} | more | tree
    missing = [key for key, value in values.items() if value is None]
    if not (preset or values.keys() & {"model.source", "engine"}):
        missing.insert(0, "model.source")
    reminder = f"# Still to be set: {', '.join(missing)}\n" * bool(missing)
    return reminder + (yaml.safe_dump(tree, sort_keys=False, allow_unicode=True) if tree else "")
