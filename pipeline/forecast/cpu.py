"""The time of a step on a CPU, from the backend's own kernels, which a probe times once on this machine."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.backends import get_backend
from pipeline.forecast.formula import SpeedModel, StepTime
from pipeline.launch.planning import HUGE_PAGES_ENV
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import PROBED_ROWS, CpuKernel, Overheads, Probed
from pipeline.spec.sizes import DTYPE_BITS, dtype_bytes
from pipeline.spec.step_profile import CpuAllReduce
from pipeline.store.memo import recall, remember
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.system.processes import SubprocessCall

PROBE_VERSION = 2  # raise it whenever the probe would time something else
CACHED_WEIGHTS = 20e6  # a model with fewer weights is read from the processor's caches, which the probe avoids
_BUSY_RESULT_LIFETIME_S = 600  # a probe that other work disturbed is repeated after this
_USUAL_PUBLISHED_GROUP_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class CpuSpeedModel(SpeedModel):
    """The formula for a replica whose ranks share a CPU."""

    overheads: Overheads
    # The seconds for each weight, at each of PROBED_ROWS.
    layer_kernel_s: Sequence[float]
    head_kernel_s: Sequence[float]
    concurrent_ranks: int  # the ranks that compute at once on the cores that were probed

    def device_time(self, tokens: float, rows: float, cached: float, pairs: float) -> StepTime:
        overheads = self.overheads
        num_layers = self.sizes.num_layers
        reading_s, multiplying_s = self._matrix_times(tokens, rows)

        cached_channels = self.sum_over_layers(self.costs.attention_width, cached, rows)
        # Reading and writing a float of state moves as many bytes as reading a channel's key and value.
        cached_channels += rows * self.costs.state_bytes / dtype_bytes("float32")
        scored_channels = self.sum_over_layers(self.costs.attention_width, pairs, tokens)

        share_of_probed_cores = self.concurrent_ranks / self.layout.tp
        return StepTime(
            memory=share_of_probed_cores * (reading_s + cached_channels * overheads.cached),
            compute=share_of_probed_cores * (multiplying_s + scored_channels * overheads.pair),
            link=2 * num_layers * self._all_reduce_s(tokens),
            fixed=num_layers * (overheads.layer + tokens * overheads.token),
        )

    def _all_reduce_s(self, tokens: float) -> float:
        """Returns the seconds of one all-reduce of so many tokens' hidden states, which is 0 without tp."""
        tp = self.layout.tp
        costs = self.profile.cpu_all_reduce or CpuAllReduce(latency_s=self.overheads.layer, value_s=0)
        return costs.latency_s * math.log2(tp) + costs.value_s * (tp - 1) * tokens * self.sizes.hidden_size

    def _matrix_times(self, tokens: float, rows: float) -> tuple[float, float]:
        """Returns the seconds that the products spend reading weights, and the rest of their time."""
        # Each product's weights, its kernel's times, and the rows of its input.
        products: list[tuple[float, Sequence[float], float]] = [(self.costs.dense_weights, self.layer_kernel_s, tokens)]
        for group in self.costs.experts:
            touched = group.expected_touched(tokens)
            rows_per_expert = tokens * group.experts_per_token / touched
            products.append((touched * group.weights_per_expert, self.layer_kernel_s, rows_per_expert))
        products.append((self.costs.head_weights, self.head_kernel_s, rows))

        reading_s = 0.0
        total_s = 0.0
        for weights, kernel_s, input_rows in products:
            reading_s += weights * kernel_s[0]  # a product of one row waits only for the memory
            total_s += weights * _seconds_per_weight(kernel_s, input_rows)
        return reading_s, total_s - reading_s


def _seconds_per_weight(kernel_s: Sequence[float], rows: float) -> float:
    """Returns a kernel's time at so many rows: interpolated among PROBED_ROWS, and proportional beyond them."""
    return float(np.interp(rows, PROBED_ROWS, kernel_s)) * max(1, rows / PROBED_ROWS[-1])


def layer_and_head_kernels(engine: EngineSpec) -> tuple[CpuKernel, CpuKernel]:
    """Returns the kernel that the engine's layers use, and the kernel that its head uses."""
    backend = get_backend(engine.backend)
    float_kernel = CpuKernel(backend.runner.step_profile(engine).cpu_float_bits)
    weight_dtype = backend.weight_dtype(engine)
    if weight_dtype not in ("int8", "int4"):
        return float_kernel, float_kernel

    bits = DTYPE_BITS[weight_dtype]
    quantization = engine.quantization
    if not quantization:  # it was published quantized, most likely in this way
        return CpuKernel(bits, _USUAL_PUBLISHED_GROUP_SIZE, zero_points=True), float_kernel
    if quantization.uses_scale_search(bits):
        return CpuKernel(bits, quantization.group_size, zero_points=True), CpuKernel(8, quantization.group_size)
    return CpuKernel(bits, quantization.group_size), CpuKernel(bits, quantization.group_size)


def probe_results(
    function: str, versions: Mapping[str, str], kernels: Sequence[CpuKernel], threads: int, *, may_probe: bool
) -> list[Probed] | None:
    """Returns this machine's measured overheads and then each kernel's times, or None if any is not known.

    With `may_probe`, `function` measures whatever is missing or stale in a child process, and the results are stored
    for later commands. Raises Failed or OSError if that probe does not run.
    """
    machine = (PROBE_VERSION, function, cpu_model_name(), host_cores(), threads, versions)
    wanted = (None, *kernels)  # None stands for the overheads

    results = {}
    to_measure = []
    for kernel in dict.fromkeys(wanted):
        result = recall("probes", (machine, kernel), Probed)
        if result:
            results[kernel] = result
        if not result or _is_stale(result):
            to_measure.append(kernel)

    if may_probe and to_measure:
        for kernel, result in zip(to_measure, _run_probe(function, to_measure, threads), strict=True):
            results[kernel] = result
            remember("probes", (machine, kernel), result)

    if results.keys() != set(wanted):
        return None
    return [results[kernel] for kernel in wanted]


def _is_stale(result: Probed) -> bool:
    """Returns whether other work disturbed a probe, long enough ago to try again."""
    return result.busy and time.time() > result.when + _BUSY_RESULT_LIFETIME_S


def _run_probe(function: str, kernels: list[CpuKernel | None], threads: int) -> list[Probed]:
    """Returns what the backend's probe, run in a child process, measures of each kernel."""
    with TemporaryDirectory(prefix="pipeline-probe-") as folder:
        argument = (kernels, threads, Path(folder))
        with SubprocessCall(
            function, argument, "The probe of this machine", Path(folder, "log"), HUGE_PAGES_ENV
        ) as call:
            results: list[Probed] = call.recv()
    return results
