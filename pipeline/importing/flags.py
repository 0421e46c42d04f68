"""Other programs' flags: how their words group, and what their values are called here."""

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
_TAKE_SEVERAL = {"input_text", "stop_words", "served_model_name", "api_key"}
_TAKE_SEVERAL |= {"lora_dir", "lora_task_uids", "lora_modules"}
_SWITCH_NAMES = re.compile(r"(enable|disable(?!_access_log_for)|no|skip|gather)_[^.]*")
# Those whose names do not tell: TensorRT-LLM's, and then vLLM's as of 0.36.
_SWITCHES = """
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
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
# Other programs' words for a setting's values.
_VALUES = {
    "dtype.kv_cache": {"fp8_e4m3": "fp8", "true": "fp8", "float16": "auto", "bfloat16": "auto", "None": "auto"},
    "model.weights": {"dummy": "random"},
    "limits.max_seq_len": {"-1": "max", "auto": "max"},
    "generation.top_k": {"-1": "0"},
}
_DTYPES = DTYPE_ALIASES | {"half": "float16", "float": "float32", "int8_wo": "int8", "int4_wo": "int4"}


@dataclass
class Flag:
    typed: str  # less its value
    name: str  # in full, with underscores
    values: list[str] = field(default_factory=list)
    data: Any = None  # the value with its type, where it comes from JSON or YAML
    place: str = ""  # the file that it is from, if not the script

    @property
    def root(self) -> str:
        """The name of the flag itself, where this is an entry such as --speculative-config.method."""
        return self.name.partition(".")[0]


def flag_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def is_switch(name: str) -> bool:
    return name in _SWITCHES or bool(_SWITCH_NAMES.fullmatch(name))


def split(words: Sequence[str], known: Collection[str]) -> tuple[list[Flag], list[str]]:
    """The flags and the operands. As in argparse, the start of a known flag stands for it."""
    flags: list[Flag] = []
    operands: list[str] = []
    taker: Flag | None = None
    for word in words:
        secret = taker and not taker.values and is_secret_name(taker.name) and not word.startswith("--")
        if not secret and (match := _FLAG.fullmatch(word)):
            name = flag_name(match[1])
            longer = [each for each in known if each.startswith(name) and word.startswith("--")]
            name = longer[0] if name not in known and len(longer) == 1 else name
            values = [] if match[2] is None else [match[2]]
            if name.startswith("no_") and name.removeprefix("no_") in known:
                name, values = name.removeprefix("no_"), ["false"]
            flags.append(Flag(match[1], name, values))
            taker = None if values else flags[-1]
        elif taker and _takes(taker.name, word):
            taker.values.append(word)
            taker = taker if taker.name in _TAKE_SEVERAL else None
        else:
            operands.append(word)
            taker = None
    return flags, operands


def _takes(name: str, word: str) -> bool:
    if is_switch(name):  # or only named like one, as --enable_xqa and --no_repeat_ngram_size are
        return word in ("enable", "disable") or word.isdigit()
    return not (word.startswith("--") and unknown.within(word))


def text_of(data: Any) -> str:
    """A value of a JSON or YAML document, as it would be typed after a flag."""
    if isinstance(data, str):
        return data
    return json.dumps(data, ensure_ascii=False).replace("\\u0000", "\0")  # which marks unknown text


def entries(flag: Flag) -> Iterator[Flag]:
    """A flag that holds JSON as one flag for each entry: `--a '{"b": 1}'` is `--a.b 1`, which vLLM takes too."""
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
            key = unknown.blanked(key)
            typed = f"{flag.typed.removesuffix(':')}.{key}"
            yield from entries(Flag(typed, f"{flag.name}.{key}", [text_of(value)], value, flag.place))


def to_setting_value(key: str, text: str) -> str:
    """A flag's value as it is typed for the setting `key`."""
    if key == "dtype":
        return _DTYPES.get(text, text)
    if text in _VALUES.get(key, ()):
        return _VALUES[key][text]
    if key.startswith("backend.options."):
        # A plugin follows the model's dtype, which is stated once.
        return "auto" if text in FLOAT_DTYPES else {"enable": "true", "disable": "false"}.get(text, text)
    if key.startswith("limits.") and (short := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)):  # as in vLLM
        return str(round(float(short[1]) * _MULTIPLES[short[2]]))
    return "auto" if key.startswith("limits.") and text == "-1" else text
