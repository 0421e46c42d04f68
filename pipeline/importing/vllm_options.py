"""Carries the flags of `vllm serve` that have no setting into `backend.options` or `serve.options`, unchanged."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.config.synonyms import ADVICE_BY_OPTION, VLLM_SERVER_OPTIONS
from pipeline.importing import programs
from pipeline.importing.flags import VLLM_LIST_FLAGS, Flag, to_flag_text
from pipeline.importing.steps import ScriptStep

_LONG_NAMES = {
    "ac": "attention_config",
    "asc": "api_server_count",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "ep": "enable_expert_parallel",
    "n": "nnodes",
    "O": "optimization_level",
    "pcp": "prefill_context_parallel_size",
    "q": "quantization",
    "r": "node_rank",
    "sc": "speculative_config",
}
_OPTIMIZATION_LEVEL = re.compile(r"O(\d)")
# These flags have a setting for only some of their values.
_VALUES_WITH_SETTING = {"kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"), "load_format": ("auto", "dummy")}
_SWITCHES_WITHOUT_NEGATION = ("disable_log_stats", "aggregate_engine_logging")
_SECRET_FLAGS = ("api_key", "hf_token")

_FLAGS_BY_REASON = {
    "Each node is given its own by launch=hosts, launch=slurm or an export.": (
        "headless node_rank master_addr master_port data_parallel_address data_parallel_rpc_port "
        "data_parallel_start_rank data_parallel_rank data_parallel_backend"
    ),
    "All replicas are behind one API server.": (
        "data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb"
    ),
    "Set launch.devices.": "device_ids",
    "No layout here has context-parallel prefill.": "prefill_context_parallel_size",
    "Only a model that generates text is served.": "runner convert",
    "The server always reports cached tokens.": "enable_prompt_tokens_details",
    "The API key is checked only over HTTP, on serve.host and serve.port.": "grpc grpc_port uds",
    "vLLM no longer has that flag, and logs no requests by default.": "disable_log_requests",
}
_REASON_BY_FLAG = {name: reason for reason, names in _FLAGS_BY_REASON.items() for name in names.split()}


def with_long_name(flag: Flag) -> Flag:
    """Returns the flag under its long name. `-O3` gets its level as a value, and `--no-x` becomes x with false."""
    level = _OPTIMIZATION_LEVEL.fullmatch(flag.name)
    if level:
        return replace(flag, spelling="-O", name=_LONG_NAMES["O"], values=[level[1]])
    if flag.name.startswith("no_") and (not flag.values or flag.data is True):
        return replace(flag, name=flag.name.removeprefix("no_"), values=["false"], data=False)
    return replace(flag, name=flag.name.replace(flag.root, _LONG_NAMES.get(flag.root, flag.root), 1))


def has_setting(flag: Flag) -> bool:
    """Returns whether a setting or a rule takes the flag, so that it is not carried as an option."""
    if flag.name in _VALUES_WITH_SETTING and flag.values and flag.values[0].replace("_", "").isalnum():
        return flag.values[0] in _VALUES_WITH_SETTING[flag.name]
    return flag.root in programs.VLLM.known_flags


def option_key(name: str) -> str:
    """Returns the dotted key of a flag among the options, where it is spelled with dashes as in vLLM."""
    name = name.replace("_", "-")
    if name in VLLM_SERVER_OPTIONS:
        return f"serve.options.{name}"
    return programs.OPTIONS_PREFIX + name


def merge_options(step: ScriptStep, flags: Sequence[Flag]) -> list[Flag]:
    """Returns one flag for each option, with the whole value as its `data`. Records in the step what is left out."""
    groups: dict[str, list[Flag]] = defaultdict(list)
    for flag in flags:
        reason = _why_left_out(flag)
        if reason:
            step.leave_out(flag.spelling, reason)
        else:
            groups[flag.root].append(flag)

    options = []
    for name, group in groups.items():
        value = _merged_value(group)
        if value is False and name in _SWITCHES_WITHOUT_NEGATION:
            continue
        options.append(replace(group[-1], name=name, values=[to_flag_text(value)], data=value))
    return options


def _why_left_out(flag: Flag) -> str | None:
    """Returns why the flag is not carried, or None if it is."""
    for name in _SECRET_FLAGS:
        if name.startswith(flag.root):  # vLLM takes any abbreviation
            return ADVICE_BY_OPTION[name]
    return _REASON_BY_FLAG.get(flag.root)


def _merged_value(group: Sequence[Flag]) -> Any:
    """Returns the value of an option that these flags give, as vLLM's parser combines them.

    Dotted flags make one object, which replaces any that is given whole. Otherwise the last flag wins.
    """
    entries = [flag for flag in group if flag.name != flag.root]
    if not entries:
        if group[0].name == "middleware" and len(group) > 1:  # the one flag that accumulates
            return [_value_of(flag) for flag in group]
        return _value_of(group[-1])

    merged: dict[str, Any] = {}
    for flag in entries:
        *parents, name = flag.spelling.removesuffix(":").split(".")[
            1:
        ]  # as typed: only the root's dashes are respelled
        mapping = merged
        for parent in parents:
            if not isinstance(mapping.get(parent), dict):
                mapping[parent] = {}
            mapping = mapping[parent]
        mapping[name] = _parse_json("".join(flag.values))
    return merged


def _value_of(flag: Flag) -> Any:
    """Returns a flag's value as a config file would hold it."""
    if flag.data is not None:
        return flag.data
    if not flag.values:
        return True
    if flag.name in VLLM_LIST_FLAGS:
        return list(flag.values)

    text = flag.values[0]
    value = _parse_json(text)
    is_plain_number = type(value) in (int, float) and json.dumps(value) == text
    if is_plain_number or isinstance(value, dict):
        return value
    return text  # a JSON list stays text, since a YAML list would become several words


def _parse_json(text: str) -> Any:
    """Returns the value that the text spells in JSON, or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return text
