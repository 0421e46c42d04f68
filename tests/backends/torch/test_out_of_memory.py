"""What the user is told when PyTorch runs out of memory in a rank."""

import pytest
import torch

import pipeline
from pipeline.worker.errors import describe_error

POOL = ("backend=torch", "limits.max_seq_len=256", "limits.kv_cache_tokens=4096")
ON_A_GPU = (*POOL, "hardware=h100")
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_the_allocators_own_error_names_the_pool(llama, device):
    plan = pipeline.plan([llama.override, *(ON_A_GPU if device == "cuda" else (*POOL, "hardware=cpu"))])
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**48, dtype=torch.uint8, device=device)
    said = describe_error(raised.value, plan)
    assert said.startswith("it ran out of GPU memory" if device == "cuda" else "it ran out of memory")
    assert "limits.kv_cache_tokens below 4096" in said
    assert "ALLOC_CONF" not in said


def test_the_error_of_a_failed_capture_does_not_hide_its_cause(llama):
    plan = pipeline.plan([llama.override, *ON_A_GPU])
    capture = RuntimeError("CUDA error: operation failed due to a previous error during capture")
    assert "memory" not in describe_error(capture, plan)
    capture.__context__ = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert "2.00 GiB" in describe_error(capture, plan)
    assert "limits.kv_cache_tokens" in describe_error(capture, plan)


def test_an_engine_without_a_pool_is_not_told_to_shrink_one(llama):
    plan = pipeline.plan([llama.override, "backend=tensorrt", "hardware=h100"])
    said = describe_error(RuntimeError("cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY"), plan)
    assert ("max_seq_len" in said, "kv_cache_tokens" in said) == (True, False)
