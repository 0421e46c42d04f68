"""The flags of `vllm serve` that `backend.options` may not set, in any spelling that vLLM's parser takes."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.backends.rules import derived_option_problem, option_problem, settings_by_option
from pipeline.backends.vllm.options import flag_name
from pipeline.config import Config
from pipeline.errors import Problem

SETTING_BY_FLAG = settings_by_option(
    {
        "model.source": "model hf-config-path hf-overrides",
        "model.revision": "revision code-revision",
        "model.tokenizer": "tokenizer tokenizer-revision skip-tokenizer-init tokens-only",
        "model.weights": "load-format",
        "model.adapter": "enable-lora lora-modules",
        "model.trust_remote_code": "trust-remote-code",
        "dtype.compute": "dtype",
        "dtype.weights": "quantization quantization-config",
        "dtype.kv_cache": "kv-cache-dtype",
        "limits.max_seq_len": "max-model-len",
        "limits.max_batch_size": "max-num-seqs",
        "limits.kv_cache_tokens": "kv-cache-memory-bytes num-gpu-blocks-override",
        "parallel.tp": "tensor-parallel-size",
        "parallel.pp": "pipeline-parallel-size",
        "parallel.dp": "data-parallel-size",
        "parallel.ep": "enable-expert-parallel",
        "parallel": "prefill-context-parallel-size",
        "launch": """
            nnodes node-rank master-addr master-port headless distributed-executor-backend data-parallel-size-local
            data-parallel-rank data-parallel-start-rank data-parallel-address data-parallel-rpc-port
            data-parallel-backend data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb
        """,
        "launch.devices": "device-ids",
        "backend.cuda_graphs": "enforce-eager",
        "prefix_reuse": "enable-prefix-caching",
        "speculate": "speculative-config spec-method spec-model spec-tokens",
        "generation": "generation-config override-generation-config",
        "serve.host": "host",
        "serve.port": "port",
        "serve.model_name": "served-model-name",
    }
)
_CLIENT_NEEDS_HTTP = "the run and its checks speak plain HTTP to vLLM"
REASON_BY_FLAG = settings_by_option(
    {
        "its file could set any flag, unchecked. Write its entries in backend.options": "config",
        "a command line is public. Put the key in the environment, as PIPELINE_API_KEY": "api-key",
        "a command line is public. Put the token in the environment, as HF_TOKEN": "hf-token",
        f"{_CLIENT_NEEDS_HTTP}. Give a server its TLS files in serve.options": "ssl-keyfile ssl-certfile ssl-ca-certs",
        f"{_CLIENT_NEEDS_HTTP}, on one port": "uds grpc grpc-port",
        "the model must generate text": "runner convert",
        "the checks read the model's own log probabilities": "logprobs-mode",
        "the run reads its counts of tokens": "enable-prompt-tokens-details",
    }
)
SHORT_FLAGS = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "sc": "speculative-config",
    "pcp": "prefill-context-parallel-size",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpl": "data-parallel-size-local",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "dpm": "data-parallel-multi-port-external-lb",
    "cc": "compilation-config",
    "ac": "attention-config",
    "dc": "diffusion-config",
    "asc": "api-server-count",
    "dcp": "decode-context-parallel-size",
}
_RESERVED = (*SETTING_BY_FLAG, *REASON_BY_FLAG)
_FLAG_NAME = re.compile(r"[a-z][a-z0-9-]*(\.[\w.+-]+)?")
_LOOKS_LIKE_A_FLAG = re.compile(r"-[^\d.]")


def reserved_flag(option: str) -> str | None:
    """Returns the reserved flag that a key of `backend.options` would set, or None if it sets none.

    vLLM takes any unambiguous start of a name, `no-` and `disable-` for the opposite, and `name.field` for one field.
    """
    name = flag_name(option).partition(".")[0]
    name = SHORT_FLAGS.get(name, name)
    positive = name.removeprefix("no-")
    spellings = (name, positive, re.sub(r"^disable-", "enable-", positive))
    for spelling in spellings:
        if spelling in _RESERVED:
            return spelling
    return next((flag for flag in _RESERVED if flag.startswith(spellings)), None)


def option_problems(config: Config) -> Iterator[Problem]:
    """Yields a problem for each entry of `backend.options` that is reserved, or is not one flag and its value."""
    for option, value in (config.settings.backend.options or {}).items():
        problem = None if value is None else _option_problem(config, option, value)
        if problem:
            yield problem


def _option_problem(config: Config, option: str, value: Any) -> Problem | None:
    """Returns the problem with one entry of `backend.options`, or None if it has none."""
    name = flag_name(option)
    if not _FLAG_NAME.fullmatch(name):
        return option_problem(config, option, ", which is not the name of a flag", advice="Write it as name: value")

    flag = reserved_flag(option)
    if flag in SETTING_BY_FLAG:
        return derived_option_problem(config, option, SETTING_BY_FLAG[flag])
    if flag:
        return option_problem(config, option, f", which cannot be used: {REASON_BY_FLAG[flag]}")
    if name in SHORT_FLAGS:
        long_name = SHORT_FLAGS[name].replace("-", "_")
        return option_problem(config, option, ", which is a short form", advice=f"Write it as {long_name}")

    words = value if isinstance(value, list) else [value]
    if any(isinstance(word, str) and _LOOKS_LIKE_A_FLAG.match(word) for word in words):
        advice = "Give each flag an entry of its own"
        return option_problem(config, option, ", with a value that vLLM would read as another flag", advice=advice)
    return None
