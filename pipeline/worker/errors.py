"""Turns a rank's exception into the one line that the user is shown."""

from collections.abc import Iterator

from pipeline.errors import Failed
from pipeline.launch.messages import OUT_OF_MEMORY_ADVICE
from pipeline.spec.plan import Plan
from pipeline.text import first_line

# These texts come from PyTorch's allocator, the CUDA runtime, Triton's launcher, the CUDA driver and cuBLAS.
_GPU_OUT_OF_MEMORY_TEXTS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "[CUDA]: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
)
# These texts come from C++, ONNX Runtime, PyTorch and a failed mmap.
_HOST_OUT_OF_MEMORY_TEXTS = ("bad_alloc", "Failed to allocate memory", "can't allocate memory", "[Errno 12]")


def describe_error(error: BaseException, plan: Plan | None) -> str:
    """Returns an error's cause in one line, with a fix if memory ran out. `plan` is None if it could not be read."""
    if isinstance(error, Failed):
        return first_line(error)

    # A failure within the capture of a CUDA graph is followed by another, which says only that the capture failed.
    for cause in _exception_chain(error):
        if any(text in str(cause) for text in _GPU_OUT_OF_MEMORY_TEXTS):
            summary = _strip_pytorch_hints(_summarize(cause))
            return f"it ran out of GPU memory ({summary}). {_gpu_memory_advice(plan)}"

    summary = _summarize(error)
    if isinstance(error, MemoryError) or any(text in summary for text in _HOST_OUT_OF_MEMORY_TEXTS):
        return f"it ran out of memory ({summary}). {_host_memory_advice(plan)}"
    return summary


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception, then the exception that was being handled when it was raised, and so on."""
    while error:
        yield error
        error = error.__context__


def _summarize(error: BaseException) -> str:
    """Returns an exception's type and the first line of its message."""
    return f"{type(error).__name__}: {first_line(error)}"


def _strip_pytorch_hints(message: str) -> str:
    """Returns the message up to " is free", or whole if it has no such words. PyTorch's long rest is in the log."""
    head, marker, _ = message.partition(" is free")
    return head + marker


def _host_memory_advice(plan: Plan | None) -> str:
    """Returns which settings to change when the host's memory ran out."""
    if plan and plan.kv_cache_tokens and not plan.device.is_gpu:
        return f"{_smaller_kv_cache_advice(plan)}, dtype=int8, or more hosts."
    return OUT_OF_MEMORY_ADVICE


def _gpu_memory_advice(plan: Plan | None) -> str:
    """Returns which settings to change when the GPU's memory ran out."""
    if plan and plan.kv_cache_tokens:
        lower_limits = _smaller_kv_cache_advice(plan)
    else:
        lower_limits = "Try a lower limits.max_batch_size or max_seq_len"
    return (
        f"{lower_limits}, dtype=int8, or a larger parallel.tp. `nvidia-smi` shows whether other programs use the GPU."
    )


def _smaller_kv_cache_advice(plan: Plan) -> str:
    """Returns the start of a sentence of advice, with the settings that shrink a paged KV cache."""
    return f"Try a limits.kv_cache_tokens below {plan.kv_cache_tokens}, a lower limits.max_batch_size"
