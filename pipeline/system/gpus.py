"""This machine's GPUs, from NVML, which starts no CUDA context."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import psutil

from pipeline.spec.hardware import Target
from pipeline.system.host import host_memory, installed

CUDA_MAJORS = (13, 12)
NUMBERING = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # makes CUDA count GPUs as NVML and nvidia-smi do


def numbering() -> dict[str, str]:
    """NUMBERING, unless the user has chosen another."""
    return {name: os.environ.get(name, value) for name, value in NUMBERING.items()}


class Gpu(NamedTuple):
    name: str
    sm: int
    memory: int  # CUDA's total: nvidia-smi's, less what the driver reserves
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
    used: Mapping[str, int] = {}  # bytes that processes hold, by the GPU's UUID

    def free_memory(self, gpu: Gpu) -> int:
        return max(0, gpu.memory - self.used.get(gpu.uuid, 0))

    def chosen(self, devices: tuple[int, ...]) -> dict[int, Gpu]:
        """By their number in CUDA. No `devices` means all."""
        return {index: self.gpus[index] for index in devices or range(len(self.gpus)) if index < len(self.gpus)}

    def first(self, devices: tuple[int, ...]) -> Gpu | None:
        """Returns the GPU that rank 0 takes, or None if this machine has none of `devices`."""
        return next(iter(self.chosen(devices).values()), None)


def survey() -> Survey:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        why = "no NVIDIA driver is loaded" if absent else f"the NVIDIA driver says: {error}"
        return Survey((), why_none=why, has_driver=not absent)
    try:
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        cards = [_card(nvml, handle) for handle in handles]
        usable = [each for handle in handles for each in _usable(nvml, handle)]
        used = {nvml.nvmlDeviceGetUUID(each): _used_memory(nvml, each) for each in usable}
        cuda, driver = nvml.nvmlSystemGetCudaDriverVersion(), nvml.nvmlSystemGetDriverVersion()
    except nvml.NVMLError as error:
        return Survey((), why_none=f"the NVIDIA driver says: {error}")
    finally:
        nvml.nvmlShutdown()
    mask, found = os.environ.get("CUDA_VISIBLE_DEVICES"), [gpu for _, gpus in cards for gpu in gpus]
    visible = found if mask is None else _visible(cards, mask)
    # Where there are MIG slices, all that every driver shows a process is the first one.
    visible = [gpu for gpu in visible if gpu.uuid.startswith("MIG-")][:1] or visible
    unlisted = "MIG is on, and no slice has been made" if cards else "the driver lists none"
    why = "" if visible else f"CUDA_VISIBLE_DEVICES={mask} shows none" if found else unlisted
    return Survey(tuple(visible), driver, (cuda // 1000, cuda % 1000 // 10), why, used=used)


def _card(nvml: Any, card: Any) -> tuple[str, list[Gpu]]:
    """Its UUID, and what CUDA can use of it: itself, or its MIG slices."""
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
    return nvml.nvmlDeviceGetUUID(card), [
        Gpu(nvml.nvmlDeviceGetName(each), 10 * major + minor, _memory(nvml, each), nvml.nvmlDeviceGetUUID(each))
        for each in _usable(nvml, card)
    ]


def _usable(nvml: Any, card: Any) -> list[Any]:
    """Returns the handles of its MIG slices, or else its own."""
    handles = [card]
    with suppress(nvml.NVMLError_NotSupported):
        if nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            handles = []
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with suppress(nvml.NVMLError_NotFound):
                    handles.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return handles


def _memory(nvml: Any, handle: Any) -> int:
    with suppress(nvml.NVMLError):  # an old driver does not say what it reserves
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        return int(memory.total - memory.reserved)
    with suppress(nvml.NVMLError_NotSupported):
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    return host_memory()  # it has none of its own, like a DGX Spark's


def _used_memory(nvml: Any, handle: Any) -> int:
    with suppress(nvml.NVMLError):  # the first version of this call counts what the driver reserves as used
        return int(nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used)
    with suppress(nvml.NVMLError_NotSupported):
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).used)
    return max(0, host_memory() - int(psutil.virtual_memory().available))


def _visible(cards: list[tuple[str, list[Gpu]]], mask: str) -> list[Gpu]:
    """CUDA takes numbers and leading parts of UUIDs, up to the first entry that names no single GPU."""
    numbers = {str(index): uuid for index, (uuid, _) in enumerate(cards)}
    by_uuid = {uuid: gpus[0] for uuid, gpus in cards if gpus} | {gpu.uuid: gpu for _, gpus in cards for gpu in gpus}
    visible: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        named = [gpu for uuid, gpu in by_uuid.items() if entry and uuid.startswith(numbers.get(entry, entry))]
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
