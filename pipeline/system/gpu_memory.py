"""How much of a GPU's memory this process holds, context and kernels included."""

import os
from contextlib import suppress

from pipeline.system.gpus import Gpu, survey


class ProcessMemory:
    def __init__(self, gpu: Gpu) -> None:
        """Must be made before this process has a context on the GPU."""
        self._gpu = gpu
        self._free_at_start = survey().free_memory(gpu)

    def held(self) -> int:
        """Returns bytes. In a container, where NVML knows us by another pid, it is what the GPU has lost since."""
        listed = _listed_by_nvml(self._gpu)
        return listed or self._free_at_start - survey().free_memory(self._gpu)


def _listed_by_nvml(gpu: Gpu) -> int | None:
    import pynvml as nvml

    nvml.nvmlInit()
    try:
        with suppress(nvml.NVMLError):  # MIG shows a slice's processes only to root
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)):
                if process.pid == os.getpid():
                    return int(process.usedGpuMemory or 0)
        return None
    finally:
        nvml.nvmlShutdown()
