"""Measures how much of a GPU's memory this process holds, including its CUDA context and kernels."""

import os
from contextlib import suppress

from pipeline.system.gpus import GpuInfo, survey_gpus


class ProcessGpuMemory:
    """Measures this process's memory on one GPU. It must be created before the process has a CUDA context there."""

    def __init__(self, gpu: GpuInfo) -> None:
        self._gpu = gpu
        self._free_bytes_at_start = survey_gpus().free_bytes(gpu)

    def used_bytes(self) -> int:
        """Returns the bytes that this process holds on the GPU.

        In a container, NVML lists the process under another pid. The result is then the fall in the GPU's free memory.
        """
        reported_bytes = _nvml_process_bytes(self._gpu)
        if reported_bytes:
            return reported_bytes
        return self._free_bytes_at_start - survey_gpus().free_bytes(self._gpu)


def _nvml_process_bytes(gpu: GpuInfo) -> int | None:
    """Returns the memory that NVML reports for this process on a GPU, or None if NVML does not list the process."""
    import pynvml as nvml

    nvml.nvmlInit()
    try:
        with suppress(nvml.NVMLError):  # MIG shows a slice's processes only to root
            handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.pid == os.getpid():
                    return int(process.usedGpuMemory or 0)
        return None
    finally:
        nvml.nvmlShutdown()
