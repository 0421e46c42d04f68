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
