"""What needs only CUDA, NCCL or NVML, so that `make test-cuda` runs it on a machine with no TensorRT.

Each check is a function that runs in processes of its own, on the stand-in or on real GPUs.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import Failed
from pipeline.runtime.sampling import sample
from pipeline.runtime.world import World
from pipeline.spec.model import Layout
from pipeline.system.gpus import has_nccl, survey_gpus
from pipeline.system.host import installed_version
from pipeline.system.mpi import local_launcher
from tests import sampling_cases

STAND_IN = "STANDIN_MACHINE" in os.environ  # in a check's own process


def filled(gpu, values):
    buffer = gpu.buffer(values.size, values.dtype, "A test")
    buffer.host[:] = values.ravel()
    gpu.upload(buffer, buffer.host)
    gpu.synchronize()
    buffer.host[:] = -1
    return buffer


def fetched(gpu, buffer):
    gpu.download(buffer, buffer.host)
    gpu.synchronize()
    return buffer.host.copy()


def discovery(cuda, world):
    """NVML's survey has the GPUs that CUDA has, in its order, with its memory."""
    gpus, cudart = survey_gpus().gpus, cuda.cudart
    for index, gpu in enumerate(gpus):
        cuda.select_device(index)
        assert gpu.memory == pytest.approx(cudart.cudaMemGetInfo()[2], abs=64 * 2**20)
    assert cudart.cudaGetDeviceCount()[1] == len(gpus) or gpus[0].uuid.startswith("MIG-")
    with pytest.raises(Failed, match="needs GPU 99 of its host"):
        cuda.select_device(99)


def buffers(cuda, world):
    gpu = cuda.Gpu(0)
    zeros = gpu.buffer(2**24, np.int32, "A test")
    zeros.host[:] = 7
    assert (zeros.address % 256, fetched(gpu, zeros).any()) == (0, False)
    assert gpu.used_bytes() >= zeros.host.nbytes
    values = np.arange(1000, dtype=np.float16)
    assert np.array_equal(fetched(gpu, filled(gpu, values)), values)
    with pytest.raises(Failed, match="The KV cache needs 1,024"):
        gpu.zeros(2**40, "The KV cache")


def copies(cuda, world):
    """As between two slots of the KV cache."""
    gpu, slots = cuda.Gpu(0), np.arange(2 * 3 * 4 * 64, dtype=np.int32).reshape(2, 3, 4, 64)
    buffer = filled(gpu, slots)
    gpu.copy_box(buffer.address, buffer.address + slots[0].nbytes, (4, 256), (3, 2, 40))
    slots[1, :, :2, :10] = slots[0, :, :2, :10]
    assert np.array_equal(fetched(gpu, buffer), slots.ravel())


def graphs(cuda, world):
    """Capturing runs nothing, and each launch reads what is in memory then."""
    gpu = cuda.Gpu(0)
    buffer = filled(gpu, np.repeat(np.int32([1, 0]), 64))
    graph = gpu.capture(lambda: gpu.copy_box(buffer.address, buffer.address + 256, (1, 256), (1, 1, 256)))
    assert not fetched(gpu, buffer)[64:].any()
    for value in (2, 3):
        buffer.host[:64] = value
        gpu.upload(buffer, buffer.view(64))
        gpu.launch(graph)
        assert set(fetched(gpu, buffer)) == {value}


def collectives(cuda, world):
    """Uses the communicator as TensorRT does: by the pointer in its capsule, plainly and in a CUDA graph."""
    from pipeline.backends.tensorrt.communicator import Communicator

    gpu = cuda.Gpu(world.local_rank)
    communicator = Communicator(world, world.rank)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(communicator.capsule, b"ncclComm_t")
    library = ctypes.CDLL("libnccl.so.2")
    buffer, address = filled(gpu, np.full(64, world.rank + 1, np.float32)), ctypes.c_void_p

    def all_reduce():
        data, count, float32, total = address(buffer.address), ctypes.c_size_t(64), 7, 0
        assert library.ncclAllReduce(data, data, count, float32, total, address(pointer), address(gpu.stream)) == 0

    all_reduce()
    assert set(fetched(gpu, buffer)) == {3}
    gpu.launch(gpu.capture(all_reduce))
    assert set(fetched(gpu, buffer)) == {6}


def sampling(cuda, world):
    """The Triton kernels, launched with no PyTorch, draw numpy's tokens. With two ranks, each has half of a row."""
    from pipeline.backends.tensorrt.sampler import GpuSampler

    gpu, tp, communicator = cuda.Gpu(world.local_rank), world.layout.tp, None
    if tp > 1:
        from pipeline.backends.tensorrt.communicator import Communicator

        communicator = Communicator(world, world.rank)
    vocab = 2501 if STAND_IN else 128256 + tp - 1
    sampler = GpuSampler(gpu, 27, vocab, tp, communicator)
    tokens = gpu.buffer(27, np.int32, "Sampling")

    def draw(logits, params):
        padded = np.pad(logits, [(0, 0), (0, -vocab % tp)], constant_values=1e9)
        own = filled(gpu, np.hsplit(padded, tp)[world.rank])
        sampler.enqueue(own.address, params, tokens.address)
        return fetched(gpu, tokens)[: len(logits)]

    for logits, params in (sampling_cases.mixed_batch(vocab), sampling_cases.edited_batch(vocab)):
        assert draw(logits, params).tolist() == sample(logits, params).tolist()
    sampling_cases.check_extremes(draw, vocab)
    assert "torch" not in sys.modules


def sampling_across_ranks(cuda, world):
    sampling(cuda, world)


# And the ranks of each.
CHECKS = {discovery: 1, buffers: 1, copies: 1, graphs: 1, collectives: 2, sampling: 1, sampling_across_ranks: 2}


@pytest.mark.parametrize("where", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.long
def test_without_tensorrt(request, where, check):
    ranks = CHECKS[check]
    if where == "stand-in":
        request.getfixturevalue("machine")("l4", "a100", tensorrt=None)
    elif len((here := survey_gpus()).gpus) < ranks:
        pytest.skip(f"needs {ranks} GPUs: {here.why_none or f'there are {len(here.gpus)}'}")
    elif not 0 < int((installed_version("cuda-bindings") or "0").partition(".")[0]) <= here.cuda[0]:
        pytest.skip(f"needs `pip install 'cuda-bindings=={here.cuda[0]}.*'`")
    elif ranks > 1 and not has_nccl():
        pytest.skip(f"needs `pip install nccl4py nvidia-nccl-cu{here.cuda[0]}`")
    launcher, env = local_launcher(ranks)
    words = [*launcher, sys.executable, "-m", "tests.backends.tensorrt.test_cuda", check.__name__]
    root = Path(__file__).parents[3]
    done = subprocess.run(words, cwd=root, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("checked")) == (0, ranks), done.stdout + done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "chatglm2"])
def test_the_reference_gives_the_same_logits_on_a_gpu_in_float16(family, name, device):
    import torch

    from pipeline.evaluation.reference import ReferenceRequest
    from pipeline.evaluation.reference.models import load_reference

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip(f"needs a GPU and a torch for CUDA: {survey_gpus().why_none or torch.__version__}")
    model, ids = family(name), list(range(5, 45))
    files = [path.name for path in model.path.iterdir() if path.suffix in (".safetensors", ".bin")]
    reference = load_reference(ReferenceRequest(str(model.path), files, None, name, "float16", {})).to(device)
    with torch.inference_mode():
        logits = reference(input_ids=torch.tensor([ids], device=device)).logits[0].float().cpu().numpy()
    expected = model.logits(ids)
    assert 0 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.01


if __name__ == "__main__":
    if STAND_IN:
        import tensorrt.device  # noqa: F401 - it takes the place of CUDA's functions
    else:
        sys.modules.update(tensorrt=None, tensorrt_rtx=None)  # so that importing either fails
    from pipeline.backends.tensorrt import cuda

    chosen = globals()[sys.argv[1]]
    chosen(cuda, World(Layout(tp=CHECKS[chosen])))
    print("checked")
