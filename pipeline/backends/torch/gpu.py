"""This rank's GPU: choosing it, and how much of its memory the process holds."""

import os
from functools import cache

import torch

from pipeline.errors import Failed
from pipeline.system.gpu_memory import ProcessGpuMemory
from pipeline.system.gpus import device_order_env, survey_gpus
from pipeline.text import MIB


class TorchGpu:
    """The GPU of this process. Creating it makes it PyTorch's current device."""

    def __init__(self, index: int) -> None:
        os.environ.update(device_order_env())
        gpus = survey_gpus().gpus
        if index >= len(gpus):
            raise Failed(
                f"it needs GPU {index} of its host, which shows only {len(gpus)}. Start fewer ranks on each host."
            )
        self.device = torch.device("cuda", index)
        self._memory = ProcessGpuMemory(gpus[index])
        self._overhead_bytes = 0
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
        # By default cuBLAS may add the parts of a long product in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def measure_overhead(self) -> None:
        """Records and logs the memory outside PyTorch's allocator: the context, kernels, graphs and NCCL.

        Call it once all of them are loaded.
        """
        torch.cuda.synchronize()
        reserved = torch.cuda.memory_reserved(self.device)
        self._overhead_bytes = max(0, self._memory.used_bytes() - reserved)
        in_tensors = torch.cuda.memory_allocated(self.device)
        print(
            f"GPU memory: {in_tensors // MIB} MiB in tensors, {(reserved - in_tensors) // MIB} MiB cached by PyTorch, "
            f"{self._overhead_bytes // MIB} MiB outside it"
        )

    def peak_memory(self) -> int:
        """Returns the most bytes that this process has held. Any thread may ask."""
        return int(self._overhead_bytes + torch.cuda.max_memory_reserved(self.device))


@cache
def open_gpu(index: int) -> TorchGpu:
    """Returns the one `TorchGpu` of this process, so that an engine and its draft share a stream."""
    return TorchGpu(index)
