"""`trtllm-build`. STANDIN_TRTLLM_FAULT makes it misbehave: `lower`, `lose_rank`, `crash` or `older`."""

import argparse
import json
import math
import os
from pathlib import Path

import numpy as np

from tensorrt_llm import __version__, rules
from tensorrt_llm.checkpoint import load_rank, read_config, warn

_LIMITS = {"max_batch_size": 2048, "max_input_len": 1024, "max_seq_len": None, "max_beam_width": 1}
_LIMITS |= {"max_num_tokens": 8192, "opt_num_tokens": None}
_TOGGLES = dict.fromkeys(("context_fmha", "remove_input_padding", "use_paged_context_fmha", "use_fused_mlp"), "enable")
_TOGGLES |= dict.fromkeys(("multiple_profiles", "reduce_fusion"), "disable")
_PLUGINS = {"gemm_plugin": "disable", "gpt_attention_plugin": "auto", "nccl_plugin": "auto"}


def _parser():
    parser = argparse.ArgumentParser("trtllm-build")
    add = parser.add_argument
    add("--checkpoint_dir", type=Path)
    add("--output_dir", type=Path, default="engine_outputs")
    add("--output_timing_cache", type=Path, default="model.cache")
    for name, default in (_LIMITS | {"tokens_per_block": 32, "workers": 1}).items():
        add(f"--{name}", type=int, default=default)
    for name, default in _TOGGLES.items():
        add(f"--{name}", choices=("enable", "disable"), default=default)
    for name, default in _PLUGINS.items():
        add(f"--{name}", choices=("auto", "float16", "bfloat16", "float32", "disable"), default=default)
    for name in ("gather_context_logits", "gather_generation_logits", "fast_build"):
        add(f"--{name}", action="store_true")
    add("--kv_cache_type", choices=("paged", "continuous", "disabled"), default="paged")
    add("--log_level", default="info")
    return parser


def _rewrite_limits(args, model):
    def change(name, value):
        if getattr(args, name) not in (None, value):
            warn(f"{name} is changed from {getattr(args, name)} to {value}")
        setattr(args, name, value)

    scaling = model.get("rotary_scaling") or {}
    factor = 1 if scaling.get("type") in ("llama3", "longrope", "su") else scaling.get("factor", 1)
    deduced = math.ceil((model["max_position_embeddings"] or 2048) * factor)
    args.max_seq_len = args.max_seq_len or deduced
    if args.max_seq_len > deduced:
        warn(f"max_seq_len {args.max_seq_len} is larger than max_position_embeddings * rotary scaling")
    change("max_input_len", min(args.max_input_len, args.max_seq_len))
    whole = args.max_batch_size * args.max_seq_len
    if args.remove_input_padding == "disable":
        change("max_num_tokens", whole)
        return
    change("max_num_tokens", min(args.max_num_tokens, whole))
    least = args.tokens_per_block if args.context_fmha == "enable" else args.max_input_len
    change("max_num_tokens", max(args.max_num_tokens, least))
    assert not (args.opt_num_tokens and args.multiple_profiles == "enable")
    change("opt_num_tokens", min(args.opt_num_tokens or args.max_batch_size * args.max_beam_width, args.max_num_tokens))


def main():
    args, fault = _parser().parse_args(), os.environ.get("STANDIN_TRTLLM_FAULT")
    model = read_config(args.checkpoint_dir)
    if fault == "lower":
        args.max_seq_len //= 2
    _rewrite_limits(args, model)
    rules.check_gpu()
    rules.check_head_size(model["head_size"])
    rules.check_workspace(model, args.max_batch_size, args.max_input_len, args.context_fmha == "enable")
    plugins = {name: getattr(args, name) == "enable" for name in _TOGGLES}
    plugins |= {name: None if getattr(args, name) == "disable" else getattr(args, name) for name in _PLUGINS}
    build = {name: getattr(args, name) for name in (*_LIMITS, "gather_context_logits", "gather_generation_logits")}
    build["kv_cache_type"] = args.kv_cache_type.upper()
    build["plugin_config"] = plugins | {"tokens_per_block": args.tokens_per_block}

    args.output_dir.mkdir(parents=True, exist_ok=True)
    config = {
        "version": "1.2.0" if fault == "older" else __version__,
        "pretrained_config": model,
        "build_config": build,
    }
    (args.output_dir / "config.json").write_text(json.dumps(config, indent=4))
    if fault == "crash":
        raise RuntimeError("CUDA out of memory")
    for rank in range(model["mapping"]["world_size"] - (fault == "lose_rank")):
        tensors = load_rank(args.checkpoint_dir, model, rank)
        with (args.output_dir / f"rank{rank}.engine").open("wb") as engine:
            np.savez(engine, **tensors)
    args.output_timing_cache.write_bytes(b"timings")


if __name__ == "__main__":
    main()
