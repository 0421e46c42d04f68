"""The devices that an engine is planned and built for."""

from pipeline.spec.base import Frozen

CPU = "cpu"
USUAL_GPUS_PER_HOST = 8
_UNIFIED_MEMORY_SMS = (87, 110, 121)  # the architectures whose GPUs use the host's memory


class Target(Frozen, frozen=True):
    """The GPU that an engine is tied to."""

    name: str  # empty where any GPU of the architecture will do
    sm: int  # compute capability 8.9 is 89

    def suits(self, gpu: "Target") -> bool:
        """Returns whether an engine that was built for this target runs on the GPU."""
        return self.sm == gpu.sm and self.name in ("", gpu.name)

    def __str__(self) -> str:
        return f"{self.name} (sm{self.sm})" if self.name else f"sm{self.sm}"


class Device(Frozen, frozen=True):
    """The CPU or the kind of GPU that a plan's ranks compute on."""

    name: str
    memory: int | None  # bytes in all, not free; None for a GPU that is neither here nor described
    declared: bool  # the user described the device, so it may not be this machine's
    sm: int | None = None
    count: int | None = None  # GPUs on a host; None is as many as are needed
    ranks: int | None = None  # the number of ranks on the fullest host; None is all of them

    @property
    def is_gpu(self) -> bool:
        return self.name != CPU

    @property
    def uses_host_memory(self) -> bool:
        """Returns True for a CPU, and for a GPU that has no memory of its own."""
        return not self.is_gpu or self.sm in _UNIFIED_MEMORY_SMS

    @property
    def usual_group_size(self) -> int:
        """Returns the quantization group size for `dtype.group_size=auto`."""
        return 64 if self.is_gpu else 32

    @property
    def target(self) -> Target | None:
        """Returns the GPU to build for, or None for a CPU and for a GPU whose architecture is not known."""
        return Target(self.name, self.sm) if self.sm else None
