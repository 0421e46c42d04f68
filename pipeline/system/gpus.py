"""Lists this machine's GPUs through NVML, which creates no CUDA context."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import psutil

from pipeline.spec.hardware import Target
from pipeline.system.host import host_memory_bytes, installed_version

CUDA_MAJORS = (13, 12)
NVML_DEVICE_ORDER_ENV = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # makes CUDA number GPUs as NVML and nvidia-smi do


def device_order_env() -> dict[str, str]:
    """Returns CUDA_DEVICE_ORDER as an environment: the user's own value, or else the order that NVML uses."""
    return {name: os.environ.get(name, value) for name, value in NVML_DEVICE_ORDER_ENV.items()}


class GpuInfo(NamedTuple):
    """A device that CUDA can use: a whole GPU, or a MIG slice."""

    name: str
    sm: int  # the compute capability, such as 90
    memory: int  # CUDA's total in bytes: nvidia-smi's, less what the driver reserves
    uuid: str

    @property
    def target(self) -> Target:
        """Returns the name and compute capability that an engine is built for."""
        return Target(self.name, self.sm)


class GpuSurvey(NamedTuple):
    """This machine's GPUs and driver at one moment."""

    gpus: tuple[GpuInfo, ...]  # the GPUs that CUDA will see, in its order
    driver: str = ""  # the driver's version
    cuda: tuple[int, int] = (0, 0)  # the newest CUDA version that the driver runs
    why_none: str = ""  # the reason that `gpus` is empty
    has_driver: bool = True
    used_bytes: Mapping[str, int] = {}  # what processes hold, by the GPU's UUID

    def free_bytes(self, gpu: GpuInfo) -> int:
        """Returns the bytes of a GPU that no process holds."""
        return max(0, gpu.memory - self.used_bytes.get(gpu.uuid, 0))

    def select(self, devices: tuple[int, ...]) -> dict[int, GpuInfo]:
        """Returns those of `devices` that exist, by their CUDA index. Empty `devices` selects every GPU."""
        indices = devices or range(len(self.gpus))
        return {index: self.gpus[index] for index in indices if index < len(self.gpus)}

    def first(self, devices: tuple[int, ...]) -> GpuInfo | None:
        """Returns the first of `devices` that exists, which rank 0 takes, or None. Empty `devices` means every GPU."""
        return next(iter(self.select(devices).values()), None)


class _PhysicalGpu(NamedTuple):
    """A card, and the devices that CUDA can use of it: the whole card, or its MIG slices."""

    uuid: str
    devices: list[GpuInfo]


def survey_gpus() -> GpuSurvey:
    """Returns the GPUs that CUDA will see in this environment, or the reason that there are none."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return GpuSurvey((), why_none="no NVIDIA driver is loaded", has_driver=False)
        return GpuSurvey((), why_none=f"the NVIDIA driver says: {error}")

    try:
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        cards = [_read_card(nvml, handle) for handle in handles]
        used_bytes = {}
        for handle in handles:
            for device in _device_handles(nvml, handle):
                used_bytes[nvml.nvmlDeviceGetUUID(device)] = _used_memory_bytes(nvml, device)
        cuda_version = nvml.nvmlSystemGetCudaDriverVersion()  # 12080 is 12.8
        driver = nvml.nvmlSystemGetDriverVersion()
    except nvml.NVMLError as error:
        return GpuSurvey((), why_none=f"the NVIDIA driver says: {error}")
    finally:
        nvml.nvmlShutdown()

    visible = _visible_gpus(cards)
    reason = "" if visible else _why_no_gpu_is_visible(cards)
    cuda = (cuda_version // 1000, cuda_version % 1000 // 10)
    return GpuSurvey(tuple(visible), driver, cuda, reason, used_bytes=used_bytes)


def _read_card(nvml: Any, card_handle: Any) -> _PhysicalGpu:
    """Returns a card's UUID and the devices that CUDA can use of the card."""
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card_handle)
    devices = []
    for handle in _device_handles(nvml, card_handle):
        name = nvml.nvmlDeviceGetName(handle)
        devices.append(
            GpuInfo(name, 10 * major + minor, _total_memory_bytes(nvml, handle), nvml.nvmlDeviceGetUUID(handle))
        )
    return _PhysicalGpu(nvml.nvmlDeviceGetUUID(card_handle), devices)


def _device_handles(nvml: Any, card_handle: Any) -> list[Any]:
    """Returns the handles of a card's MIG slices if MIG is on, or else the card's own handle."""
    handles = [card_handle]
    with suppress(nvml.NVMLError_NotSupported):
        if nvml.nvmlDeviceGetMigMode(card_handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            handles = []
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card_handle)):
                with suppress(nvml.NVMLError_NotFound):
                    handles.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card_handle, index))
    return handles


def _total_memory_bytes(nvml: Any, handle: Any) -> int:
    """Returns the memory that CUDA can use on a device. That is the host's, if the GPU has none of its own."""
    with suppress(nvml.NVMLError):  # an old driver does not say what it reserves
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        return int(memory.total - memory.reserved)
    with suppress(nvml.NVMLError_NotSupported):
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    return host_memory_bytes()  # the GPU has no memory of its own, as in a DGX Spark


def _used_memory_bytes(nvml: Any, handle: Any) -> int:
    """Returns the memory that processes hold on a device. That is the host's, if the GPU has none of its own."""
    with suppress(nvml.NVMLError):  # the first version of this call counts what the driver reserves as used
        return int(nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used)
    with suppress(nvml.NVMLError_NotSupported):
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).used)
    return max(0, host_memory_bytes() - int(psutil.virtual_memory().available))


def _visible_gpus(cards: list[_PhysicalGpu]) -> list[GpuInfo]:
    """Returns the devices that CUDA shows a process with this environment, in CUDA's order."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        visible = _apply_visible_devices(cards, os.environ["CUDA_VISIBLE_DEVICES"])
    else:
        visible = [gpu for card in cards for gpu in card.devices]

    # Where there are MIG slices, the first slice is all that every driver version shows a process.
    mig_slices = [gpu for gpu in visible if gpu.uuid.startswith("MIG-")]
    return mig_slices[:1] or visible


def _apply_visible_devices(cards: list[_PhysicalGpu], mask: str) -> list[GpuInfo]:
    """Returns the devices that a value of CUDA_VISIBLE_DEVICES names.

    CUDA reads indices and prefixes of UUIDs, up to the first entry that names no single device. A repeat hides all.
    """
    uuids_by_index = {str(index): card.uuid for index, card in enumerate(cards)}
    gpus_by_uuid = {}
    for card in cards:
        if card.devices:
            gpus_by_uuid[card.uuid] = card.devices[0]  # a MIG card's own UUID names its first slice
        for gpu in card.devices:
            gpus_by_uuid[gpu.uuid] = gpu

    visible: list[GpuInfo] = []
    for entry in map(str.strip, mask.split(",")):
        uuid_prefix = uuids_by_index.get(entry, entry)
        matches = [gpu for uuid, gpu in gpus_by_uuid.items() if uuid.startswith(uuid_prefix)]
        if not entry or len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible.append(matches[0])
    return visible


def _why_no_gpu_is_visible(cards: list[_PhysicalGpu]) -> str:
    """Returns the reason for `GpuSurvey.why_none`, where the driver works but CUDA sees no device."""
    if not cards:
        return "the driver lists none"
    if not any(card.devices for card in cards):
        return "MIG is on, and no slice has been made"
    return f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')} shows none"


def has_nccl() -> bool:
    """Returns whether NCCL's Python bindings and its library, from a wheel or from the system, are both installed."""
    from ctypes.util import find_library

    if not find_spec("nccl"):
        return False
    wheels = [f"nvidia-nccl-cu{major}" for major in CUDA_MAJORS]
    return bool(installed_version(*wheels) or find_library("nccl"))
