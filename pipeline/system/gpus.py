"""This machine's GPUs, from NVML, which starts no CUDA context."""

import os
from importlib.util import find_spec
from typing import NamedTuple

from pipeline.spec.hardware import Target
from pipeline.system.host import installed

CUDA_MAJORS = (13, 12)
NUMBERING = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # makes CUDA count GPUs as NVML and nvidia-smi do


def numbering() -> dict[str, str]:
    """NUMBERING, unless the user has chosen another."""
    return {name: os.environ.get(name, value) for name, value in NUMBERING.items()}


class Gpu(NamedTuple):
    name: str
    sm: int
    memory: int
    uuid: str

    @property
    def target(self) -> Target:
        return Target(self.name, self.sm)


class Survey(NamedTuple):
    gpus: tuple[Gpu, ...]  # those that CUDA will see, in its order
    driver: str = ""
    cuda: tuple[int, int] = (0, 0)  # the newest CUDA that the driver runs
    why_none: str = ""
    has_driver: bool = True

    def chosen(self, devices: tuple[int, ...]) -> dict[int, Gpu]:
        """By their number in CUDA. No `devices` means all."""
        return {index: self.gpus[index] for index in devices or range(len(self.gpus)) if index < len(self.gpus)}


def survey() -> Survey:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        why = "no NVIDIA driver is loaded" if absent else f"the NVIDIA driver says: {error}"
        return Survey((), why_none=why, has_driver=not absent)
    try:
        found = []
        for index in range(nvml.nvmlDeviceGetCount()):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
            found.append(Gpu(name, 10 * major + minor, nvml.nvmlDeviceGetMemoryInfo(handle).total, uuid))
        cuda, driver = nvml.nvmlSystemGetCudaDriverVersion(), nvml.nvmlSystemGetDriverVersion()
    except nvml.NVMLError as error:
        return Survey((), why_none=f"the NVIDIA driver says: {error}")
    finally:
        nvml.nvmlShutdown()
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = found if mask is None else _visible(found, mask)
    why = "" if visible else f"CUDA_VISIBLE_DEVICES={mask} shows none" if found else "the driver lists none"
    return Survey(tuple(visible), driver, (cuda // 1000, cuda % 1000 // 10), why)


def _visible(gpus: list[Gpu], mask: str) -> list[Gpu]:
    """CUDA takes numbers and leading parts of UUIDs, up to the first entry that names no single GPU."""
    visible: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        named = [gpu for index, gpu in enumerate(gpus) if entry == str(index) or (entry and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            break
        if named[0] in visible:
            return []
        visible += named
    return visible


def has_nccl() -> bool:
    from ctypes.util import find_library

    wheels = (f"nvidia-nccl-cu{major}" for major in CUDA_MAJORS)
    return bool(find_spec("nccl") and (installed(*wheels) or find_library("nccl")))
