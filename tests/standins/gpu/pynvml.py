"""NVML for the machine that STANDIN_MACHINE describes. Rules: nvml.h, and pynvml.py of nvidia-ml-py 13.620."""

import json
import os
from types import SimpleNamespace

NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND = 9, 12
NVML_DEVICE_MIG_ENABLE = 1
nvmlMemory_v2 = 0x02000028
_RESERVED = 2**29  # by the driver, on top of the "gib" that CUDA reports


class NVMLError(Exception):
    def __init__(self, value, text):
        super().__init__(text)
        self.value = value


class NVMLError_NotSupported(NVMLError):
    pass


class NVMLError_NotFound(NVMLError):
    pass


def _machine():
    return json.loads(os.environ["STANDIN_MACHINE"])


def nvmlInit():
    if error := _machine().get("error"):
        raise NVMLError(*error)


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _machine()["driver"]


def nvmlSystemGetCudaDriverVersion():
    return _machine()["cuda"]


def nvmlDeviceGetCount():
    return len(_machine()["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    return SimpleNamespace(uuid=f"GPU-{index}f3a9c1e-0000", **{"slices": None} | _machine()["gpus"][index])


def nvmlDeviceGetName(handle):
    return handle.name


def nvmlDeviceGetUUID(handle):
    return handle.uuid


def nvmlDeviceGetCudaComputeCapability(handle):
    """nvml.h does not promise it for a slice, so a slice's handle has no `sm`."""
    return divmod(handle.sm, 10)


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if version and int(_machine()["driver"].partition(".")[0]) < 510:
        raise NVMLError(13, "Function Not Found")
    if handle.slices is not None:  # nvml.h: in MIG mode, only a privileged caller may ask this of the card
        raise NVMLError(4, "Insufficient Permissions")
    if getattr(handle, "unified", False):  # the DGX Spark's known issues, with driver 580
        raise NVMLError_NotSupported(3, "Not Supported")
    # nvml.h: the total includes what is reserved, and only version 2 says how much that is.
    reserved = {"reserved": _RESERVED} if version == nvmlMemory_v2 else {}
    used = int(getattr(handle, "used_gib", 0) * 2**30) + (0 if reserved else _RESERVED)
    return SimpleNamespace(total=int(handle.gib * 2**30) + _RESERVED, used=used, **reserved)


def nvmlDeviceGetMigMode(device):
    if device.sm not in (80, 90, 100):
        raise NVMLError_NotSupported(3, "Not Supported")
    return [int(device.slices is not None)] * 2


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    """nvml.h: an index with no slice is not found. A slice's UUID has nothing of its card's."""
    if not (gib := dict(enumerate(device.slices)).get(index)):
        raise NVMLError_NotFound(6, "Not Found")
    name, uuid = f"{device.name} MIG {gib // 10}g.{gib}gb", f"MIG-{index}c7-{device.uuid[4]}"
    return SimpleNamespace(name=name, uuid=uuid, gib=gib, slices=None)
