"""Parses the flags of other programs, and respells their values as our settings take them."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config.schema import DTYPE_ALIASES
from pipeline.importing.shell import unknown
from pipeline.redaction import is_secret_name

FLOAT_DTYPES = ("float16", "bfloat16", "float32")

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
VLLM_LIST_FLAGS = """
    allowed_media_domains api_key collect_detailed_traces cpu_offload_params cudagraph_capture_sizes ignore_patterns
    kv_cache_dtype_skip_layers logits_processors lora_modules lora_target_modules numa_bind_cpus numa_bind_nodes
    offload_params served_model_name sleep_preserve_parameter_names
""".split()  # noqa: SIM905
_FLAGS_WITH_SEVERAL_VALUES = {"input_text", "stop_words", "lora_dir", "lora_task_uids", *VLLM_LIST_FLAGS}
# A switch is a flag that takes no value. Most can be recognized by their names.
_SWITCH_NAME = re.compile(r"(enable|disable(?!_access_log_for)|no|skip|gather)_[^.]*|O\d")
# The other switches: TensorRT-LLM's, and then vLLM's as of 0.36.
_OTHER_SWITCHES = """
    fp8 fp8_cache fp8_kv_cache int8_kv_cache use_weight_only use_inflight_batching parallel_build fast_build strip_plan
    weight_sparsity multi_model telemetry allow_request_chat_template

    aggregate_engine_logging allow_credentials allow_deprecated_quantization async_scheduling
    checkpoint_prepare_on_startup cohere_is_reasoning_model cudagraph_metrics data_parallel_external_lb
    data_parallel_hybrid_lb data_parallel_multi_port_external_lb dcp_q_replicate dpe dph dpm enforce_eager ep
    exclude_tools_when_tool_choice_none fail_on_environ_validation fully_sharded_loras grpc headless
    interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill language_model_only
    log_error_stack long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
    mm_encoder_only monokernel numa_bind ray_workers_use_nsight release_weight_page_cache return_sampling_mask
    return_tokens_as_token_ids scheduler_reserve_full_isl shuffle_safetensors_files sleep_mode_offload_cudagraph
    specialize_active_lora swa_bounded_replay tokens_only trust_remote_code trust_request_chat_template
    trust_request_mm_kwargs use_fp64_gumbel use_replayssm use_tqdm_on_load
""".split()  # noqa: SIM905

# Our spelling of other programs' values.
_DTYPES = DTYPE_ALIASES | {"half": "float16", "float": "float32", "int8_wo": "int8", "int4_wo": "int4"}
_VALUES_BY_SETTING = {
    "dtype.kv_cache": {"fp8_e4m3": "fp8", "true": "fp8", "float16": "auto", "bfloat16": "auto", "None": "auto"},
    "model.weights": {"dummy": "random"},
    "limits.max_seq_len": {"-1": "max", "auto": "max"},
    "generation.top_k": {"-1": "0"},
}
# Our spelling of backend options' values. A plugin's dtype becomes auto, since a recipe states the dtype once.
_OPTION_VALUES = {"enable": "true", "disable": "false"} | dict.fromkeys(FLOAT_DTYPES, "auto")

# vLLM reads 8k as 8000, and 8K as 8192.
_SUFFIXED_NUMBER = re.compile(r"(\d{1,9}(?:\.\d+)?)([kKmM])")
_SUFFIX_FACTORS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


@dataclass
class Flag:
    """A flag of a command line, or a key of a config file, with its values."""

    spelling: str  # the flag as written, without its value: "--tensor-par" or "max_batch_size:". Empty for an operand
    name: str  # the full name, with underscores: "tensor_parallel_size"
    values: list[str] = field(default_factory=list)
    data: Any = None  # the typed value, if it comes from JSON or YAML
    file: str = ""  # the config file that holds the flag, if any

    @property
    def root(self) -> str:
        """Returns the name up to its first dot: `speculative_config` for --speculative-config.method."""
        return self.name.partition(".")[0]


def flag_name(spelling: str) -> str:
    """Returns `max_num_seqs` for `--max-num-seqs`."""
    return spelling.lstrip("-").replace("-", "_")


def is_switch(name: str) -> bool:
    """Returns whether the flag takes no value, or is named like one that takes none."""
    return name in _OTHER_SWITCHES or bool(_SWITCH_NAME.fullmatch(name))


def parse_arguments(words: Sequence[str], known_names: Collection[str]) -> tuple[list[Flag], list[str]]:
    """Returns the flags and the operands among a program's arguments. `known_names` expand abbreviated flags."""
    flags: list[Flag] = []
    operands: list[str] = []
    open_flag: Flag | None = None  # the flag whose value the next word may be
    for word in words:
        match = _FLAG.fullmatch(word)
        if match and not _is_secret_value(word, open_flag):
            flag = _make_flag(match[1], match[2], known_names)
            flags.append(flag)
            open_flag = None if flag.values else flag
        elif open_flag and _is_value_of(word, open_flag):
            open_flag.values.append(word)
            if open_flag.name not in _FLAGS_WITH_SEVERAL_VALUES:
                open_flag = None
        else:
            operands.append(word)
            open_flag = None
    return flags, operands


def _make_flag(spelling: str, value: str | None, known_names: Collection[str]) -> Flag:
    """Returns the flag under its full name.

    As in argparse, `--tensor-par` is short for the one known flag that starts so. `--no-x` gives x the value false.
    """
    name = flag_name(spelling)
    if spelling.startswith("--") and name not in known_names:
        completions = [known for known in known_names if known.startswith(name)]
        if len(completions) == 1:
            name = completions[0]
    if name.startswith("no_") and name.removeprefix("no_") in known_names:
        return Flag(spelling, name.removeprefix("no_"), ["false"])
    if value is None:
        return Flag(spelling, name)
    return Flag(spelling, name, [value])


def _is_secret_value(word: str, open_flag: Flag | None) -> bool:
    """Returns whether the word is the value of a flag such as --api-key, even though it looks like a flag.

    A key such as `-abc` that was read as a flag would be printed in a note.
    """
    if not open_flag or open_flag.values:
        return False
    return is_secret_name(open_flag.name) and not word.startswith("--")


def _is_value_of(word: str, flag: Flag) -> bool:
    """Returns whether the word is a value of the flag before it, rather than an operand."""
    if is_switch(flag.name):  # --enable_xqa and --no_repeat_ngram_size are only named like switches
        return word in ("enable", "disable") or word.isdigit()
    is_unknown_flag = word.startswith("--") and unknown.is_in(word)
    return not is_unknown_flag


def to_flag_text(data: Any) -> str:
    """Returns a JSON or YAML value as it would be typed after a flag."""
    if isinstance(data, str):
        return data
    return json.dumps(data, ensure_ascii=False).replace("\\u0000", "\0")  # NUL marks unknown text


def flatten(flag: Flag) -> Iterator[Flag]:
    """Yields a flag for each non-null entry of a JSON object, at any depth: `--a '{"b": 1}'` becomes `--a.b 1`.

    A flag with any other value is yielded itself, with that value as its `data`.
    """
    data = flag.data
    if data is None and flag.values:
        try:
            data = json.loads(flag.values[0], strict=False)
        except (ValueError, RecursionError):
            data = flag.values[0]
    if not isinstance(data, dict):
        yield replace(flag, data=data)
        return

    for key, value in data.items():
        if value is not None:
            name = unknown.with_ellipses(key)
            spelling = f"{flag.spelling.removesuffix(':')}.{name}"
            yield from flatten(Flag(spelling, f"{flag.name}.{name}", [to_flag_text(value)], value, flag.file))


def to_setting_value(key: str, text: str) -> str:
    """Returns a flag's value as it would be typed for our setting `key`."""
    if key == "dtype":
        return _DTYPES.get(text, text)
    if text in _VALUES_BY_SETTING.get(key, ()):
        return _VALUES_BY_SETTING[key][text]
    if key.startswith("backend.options."):
        return _OPTION_VALUES.get(text, text)
    if key.startswith("limits."):
        if text == "-1":
            return "auto"
        number = _SUFFIXED_NUMBER.fullmatch(text)
        if number:
            return str(round(float(number[1]) * _SUFFIX_FACTORS[number[2]]))
    return text
