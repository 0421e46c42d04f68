"""A rank's error, in the one line that the user is shown."""

from collections.abc import Iterator

from pipeline.errors import Failed
from pipeline.launch.messages import LESS_MEMORY
from pipeline.spec.plan import Plan
from pipeline.text import first_line

# From PyTorch's allocator, the CUDA runtime, Triton's launcher, the CUDA driver and cuBLAS.
_NO_GPU_MEMORY = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "[CUDA]: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
)
# From C++, ONNX Runtime and PyTorch.
_NO_HOST_MEMORY = ("bad_alloc", "Failed to allocate memory", "can't allocate memory")


def explained(error: BaseException, plan: Plan | None) -> str:
    """Returns the cause, with a fix where it is a lack of memory. `plan` is None if it could not be read."""
    if isinstance(error, Failed):
        return first_line(error)
    # A failure within the capture of a CUDA graph is followed by another, which says only that the capture failed.
    for cause in _chain(error):
        if any(sign in str(cause) for sign in _NO_GPU_MEMORY):
            return f"it ran out of GPU memory ({_without_hints(_named(cause))}). {_less_gpu_memory(plan)}"
    text = _named(error)
    if isinstance(error, MemoryError) or any(sign in text for sign in _NO_HOST_MEMORY):
        if plan and plan.kv_cache_tokens and not plan.device.is_gpu:
            return f"it ran out of memory ({text}). {_smaller_cache(plan)}, dtype=int8, or more hosts."
        return f"it ran out of memory ({text}). {LESS_MEMORY}"
    return text


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _without_hints(text: str) -> str:
    """Returns PyTorch's message up to how much is free. The rest is long, and is in the rank's log."""
    start, end, _ = text.partition(" is free")
    return start + end


def _smaller_cache(plan: Plan) -> str:
    return f"Try a limits.kv_cache_tokens below {plan.kv_cache_tokens}, a lower limits.max_batch_size"


def _less_gpu_memory(plan: Plan | None) -> str:
    lower = (
        _smaller_cache(plan) if plan and plan.kv_cache_tokens else "Try a lower limits.max_batch_size or max_seq_len"
    )
    return f"{lower}, dtype=int8, or a larger parallel.tp. `nvidia-smi` shows whether other programs use the GPU."
