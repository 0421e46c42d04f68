"""What a server's command means beyond its flags: how it samples by default, and how it speculates."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.importing import programs
from pipeline.importing.steps import Step

_TEMPERATURE, _SEQ_LEN, _BATCH = "generation.temperature", "limits.max_seq_len", "limits.max_batch_size"
_POOL, _LLM_POOL = "limits.kv_cache_tokens", f"{programs.OPTIONS}kv_cache_config.max_tokens"
_VLLM_BLOCK_SIZE = 16
_SPECULATION = {"ngram": "ngram", "[ngram]": "ngram", "ngram_gpu": "ngram", "draft_model": "draft"}
# Given no method, vLLM tells these from a whole model by the checkpoint.
_DRAFT_HEADS = re.compile(r"eagle|medusa|mtp|dflash|speculator|accelerator", re.IGNORECASE)


def sampling(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """vLLM reads the model's generation_config.json unless told not to, and trtllm-serve only if told to."""
    if step.program not in (programs.VLLM, programs.TRTLLM_SERVE):
        return
    fact = step.facts.get(programs.GENERATION_CONFIG)
    if fact and fact.value is None:
        stated.setdefault(_TEMPERATURE, None)
        return
    follows_the_model = fact.value == "auto" if fact else step.program is programs.VLLM
    if not follows_the_model:
        stated["generation_config"] = False
        if "generation.num_beams" not in stated:
            stated.setdefault(_TEMPERATURE, 1.0)
    if stated.get(_TEMPERATURE):
        step.differences.append(
            f"{step} sampled at temperature {stated[_TEMPERATURE]:g} where a request gave none. So does the recipe, "
            f"in a run too. For a greedy run, add {_TEMPERATURE}=0."
        )
    elif follows_the_model and _TEMPERATURE not in stated:
        step.differences.append(
            f"{step} sampled by the model's generation_config.json, and so does `pipeline serve`. Where that file "
            f"asks for no sampling, ours is greedy and {step.name} sampled at 1: add {_TEMPERATURE}=1 to keep that. "
            f"A run of the recipe is greedy unless you set {_TEMPERATURE}."
        )


def kv_cache(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """vLLM sizes its KV cache in blocks, and trtllm-serve in its config file."""
    blocks, block_size = step.facts.get(programs.KV_BLOCKS), step.facts.get(programs.KV_BLOCK_SIZE)
    if blocks:
        tokens_per_block = block_size.value if block_size else _VLLM_BLOCK_SIZE
        stated[_POOL] = blocks.value * tokens_per_block if blocks.value and tokens_per_block else None
        step.facts[_POOL] = replace(blocks, value=stated[_POOL])
    elif block_size:
        step.left_out.append((block_size.flag, "Each backend has a block size of its own."))
    elif type(stated.get(_LLM_POOL)) is int and stated[_LLM_POOL] > 0:
        stated[_POOL] = stated.pop(_LLM_POOL)
        step.facts[_POOL] = step.facts.pop(_LLM_POOL)


def context_length(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if step.program not in (programs.VLLM, programs.TRTLLM_SERVE) or step.source or programs.READS in step.facts:
        return
    if _SEQ_LEN not in stated:
        step.differences.append(
            f"{step} took the model's whole context, and {_SEQ_LEN}=auto starts at 2,048 tokens. "
            f"For all of it, add {_SEQ_LEN}=max."
        )
    elif stated[_SEQ_LEN] == "max":
        step.differences.append(
            f"{step.facts[_SEQ_LEN]} is the longest context that fits. The recipe has the model's whole context; "
            "where that does not fit, `pipeline plan` gives a length that does."
        )
        if _POOL not in stated:
            why = (
                "A backend without a paged KV cache reserves the whole context for each, so the batch is sized to fit."
            )
            step.drop(stated, _BATCH, why)
    elif stated[_SEQ_LEN] and stated.get(_BATCH) and _POOL not in stated:
        step.differences.append(
            f"{step} shared one KV cache among its requests, as backend=torch does. With tensorrt or onnxruntime the "
            f"recipe reserves {_BATCH} × {_SEQ_LEN} tokens. Where that does not fit, add backend=torch."
        )


def address(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if step.program is programs.VLLM and "serve.host" not in stated:
        step.differences.append(
            f"{step} listened on every address, and `pipeline serve` listens on 127.0.0.1. "
            "To open it, add serve.host=0.0.0.0 and set PIPELINE_API_KEY."
        )


def speculation(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    method = step.facts.get(programs.SPECULATION)
    draft = step.facts.get("speculate.model")
    if not (given := method or draft):
        step.drop(stated, "speculate.max_guesses", "No flag says what guesses the tokens.")
        return
    if given.value is None:
        name = None
    elif given.value in _SPECULATION:
        name = _SPECULATION[given.value]
    elif not method and not _DRAFT_HEADS.search(given.value):
        name = "draft"
    else:
        why = "That method is not done here, and changes no answer. Try speculate=ngram or speculate=self."
        if method:
            step.left_out.append((method.flag, why))
        step.drop(stated, "speculate.model", why)
        step.drop(stated, "speculate.max_guesses", why)
        return
    if name == "ngram":
        stated.pop("speculate.model", None)
    elif name == "draft" and stated.get("speculate.model") is None:
        name = stated["speculate.model"] = None
        if not draft:
            step.unknown.append(f"{given} names no draft model.")
    stated["speculate.name"] = name


def quantization(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    if not (method := step.known(programs.QUANTIZATION)):
        return
    if method.value == "fp8":
        stated["dtype.weights"] = None
        step.unknown.append(
            f"{method} quantizes a float model, and changes nothing in one that is published in FP8. "
            "For a float model, add dtype=fp8."
        )
    else:
        why = "A model that is published quantized runs as it is. To quantize a float one, set dtype=int8 or int4."
        step.left_out.append((method.flag, why))


def trtllm_flow(step: Step, stated: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """trtllm-serve runs either a built engine, or the published model on PyTorch."""
    if step.program is not programs.TRTLLM_SERVE:
        return
    flow = step.known(programs.FLOW)
    if step.source:  # its operand is the engine
        stated.pop("model.source", None)
    if step.source or programs.READS in step.facts or (flow and flow.value in programs.ENGINE_FLOW_WORDS):
        stated |= programs.ENGINE_FLOW
        step.drop(stated, programs.KV_SHARE, "The KV cache is sized from the limits.")
        for key in [key for key in stated if key.startswith(programs.OPTIONS)]:
            step.drop(stated, key, "Only backend=trtllm_torch takes the arguments of TensorRT-LLM's `LLM`.")
        return
    if flow and flow.value != "pytorch":
        step.left_out.append((flow.flag, ""))
    if stated.get("limits.max_beam_width") not in (None, 1, "auto"):  # every request must have that many
        stated["generation.num_beams"] = stated["limits.max_beam_width"]


RULES = (kv_cache, trtllm_flow, sampling, context_length, address, speculation, quantization)
