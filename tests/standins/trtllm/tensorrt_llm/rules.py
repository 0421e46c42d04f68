"""What upstream's C++ demands. Its paths are under cpp/tensorrt_llm/.

0.14 is NVIDIA/TensorRT-LLM at 8681b3a4. "later" is a development revision from after 0.18, of no known release.
STANDIN_TRTLLM_ROOM is the most tokens that a crowded GPU leaves the KV cache.
"""

import os

import pynvml


def check_gpu():
    """docs/source/reference/support-matrix.md, 0.17 and 0.18.2: it begins at Ampere."""
    if pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0)) < (8, 0):
        raise RuntimeError("Unsupported GPU architecture")


def check_head_size(size):
    """kernels/decoderMaskedMultiheadAttention.cu and plugins/gptAttentionCommon/gptAttentionCommon.cpp, 0.14."""
    if size not in (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256):
        raise RuntimeError(f"Head size {size} is not supported by MMHA.")


def check_weight_only(shape):
    """kernels/cutlass_kernels/cutlass_preprocessors.cpp, 0.14: subbyte_transpose and interleave_column_major_tensor."""
    outputs, inputs = shape
    if inputs % 64:
        raise RuntimeError(f"The number of rows must be a multiple of 64 but the number of rows is {inputs}.")
    if outputs % 32:
        raise RuntimeError("Number of bytes for rows and cols must be a multiple of 32.")


def check_workspace(model, batch, input_len, fmha):
    """getWorkspaceSizeForContext in gptAttentionCommon.cpp, 0.14: qk_buf and qk_buf_float. float32 is never fused."""
    if (single := model["dtype"] == "float32") or not fmha:
        scores = batch * model["num_attention_heads"] // model["mapping"]["tp_size"] * input_len**2
        if scores * (8 if single else 6) > pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total:
            raise RuntimeError("Out of memory for the attention plugin's workspace")


def check_length_penalty(penalty):
    """SamplingConfig::checkLengthPenalty in executor/samplingConfig.cpp, later."""
    if penalty < 0:
        raise RuntimeError("Assertion failed: lengthPenalty.value() >= 0.f")


def longest_sequence(max_seq_len, max_beam_width, windows, cache_tokens):
    """createKvCacheManager in batch_manager/trtGptModelInflightBatching.cpp, later.

    A cache that is too small lowers the longest sequence, and the longest prompt to one less, with only a warning.
    """
    if max_beam_width > 1 and min(windows or [max_seq_len]) < max_seq_len:
        raise RuntimeError("Can't support cyclic kv cache with beam search.")
    room = min(cache_tokens or 2**31, int(os.environ.get("STANDIN_TRTLLM_ROOM", 2**31)))
    return min(max_seq_len, room // max_beam_width)


def check_capped(cache_tokens):
    """Upstream loads, but takes 90% of the free memory, which no plan forecasts.

    inflight_batcher_llm/src/model_instance_state.cc of tensorrtllm_backend 0.19; KvCacheConfig in llmapi/llm_args.py.
    """
    if not cache_tokens:
        raise RuntimeError("The KV cache has no cap")


def check_no_reuse(enabled):
    """Upstream loads, but shares cached prompts among all clients. It is the default in model_instance_state.cc."""
    if enabled:
        raise RuntimeError("Prompts' KV blocks are shared among clients")


def check_no_telemetry(release):
    """From 1.3 upstream loads, and reports usage to NVIDIA: TelemetryConfig, later."""
    if release >= (1, 3) and os.environ.get("TRTLLM_NO_USAGE_STATS") != "1":
        raise RuntimeError("Usage would be reported")


def check_scheme(algo, release):
    """The hardware matrix in docs/source/features/quantization.md, before and after 1.2."""
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0))
    awq = ["W4A16_AWQ", "W4A8_AWQ"]
    matrix = {
        8: ["FP8", *awq] if minor == 9 else ["W4A16_AWQ"],
        9: ["FP8", "FP8_BLOCK_SCALES", "FP8_PER_CHANNEL_PER_TOKEN", *awq],
        10: ["NVFP4", "FP8", "FP8_BLOCK_SCALES", *(awq if release >= (1, 3) else [])],
        12: ["NVFP4", "FP8"],
    }
    if algo not in matrix.get(major, []):
        raise RuntimeError(f"Unsupported SM version for {algo} GEMM")


def check_blocks(quantization, model, tp, expert_tp):
    """_torch/modules/linear.py and fused_moe/quantization.py, later: weights and scales are sliced separately."""
    blocks = {"FP8_BLOCK_SCALES": 128, "NVFP4": 16}
    blocks |= dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), quantization.get("group_size", 128))
    block = blocks.get(quantization["quant_algo"], 1)
    heads = model["num_attention_heads"]
    splits = [(heads * (model.get("head_dim") or model["hidden_size"] // heads), tp)]
    if "moe_intermediate_size" in model:
        splits.append((model["moe_intermediate_size"], expert_tp))
    else:
        splits.append((model["intermediate_size"], tp))
    for width, ways in splits:
        if ways > 1 and width // ways % block:
            raise ValueError(f"in_features ({width // ways}) must be divisible by group_size ({block})")
