import pytest
import torch

from tests.kernels.without_gpu import SHARED_MEMORY, compiled_for, interpreted


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where a test's tensors go. On the CPU, its kernels run in Triton's interpreter."""
    torch.manual_seed(0)
    if request.param == "cpu":
        with interpreted():
            yield torch.device("cpu")
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("needs a GPU and a CUDA build of PyTorch")


@pytest.fixture
def half(device):
    """The 16-bit type for a test that tries only one: the interpreter has no bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture(params=[pytest.param(sm, marks=pytest.mark.long, id=f"sm{sm}") for sm in SHARED_MEMORY])
def compiled(request):
    """The kernels that the test has launched so far, on CPU tensors. They are compiled for each GPU, and not run."""
    with compiled_for(request.param) as kernels:
        yield kernels
