"""Each process's peak memory on the GPU, as the driver counts it."""

import threading
from collections import defaultdict
from contextlib import suppress

import pynvml

_POLL_S = 0.25


class GpuMemory:
    """Polls one GPU in a thread, until `close`, and keeps each process's peak memory."""

    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._peaks: dict[int, int] = defaultdict(int)
        self._closed = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def peak(self, pid: int) -> int:
        """Returns the process's peak in bytes, or 0 if the driver does not list the process, as in some containers."""
        self._read()
        return self._peaks[pid]

    def close(self) -> None:
        self._closed.set()

    def _read(self) -> None:
        """Updates the peaks from the driver. Does nothing if the driver does not allow it."""
        with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu):
                self._peaks[process.pid] = max(self._peaks[process.pid], process.usedGpuMemory or 0)

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_S):
            self._read()
