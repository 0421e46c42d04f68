"""A step on a CPU, from the times of the backend's own kernels on this machine. They are probed once and remembered."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.backends import backend
from pipeline.forecast.formula import Replica, Step, weights_of
from pipeline.launch.planning import HUGE_PAGES_ENV
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import PROBED_ROWS, Kernel, Overheads, Probed
from pipeline.store.memo import recall, remember
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.system.processes import SubprocessCall

PROBE_VERSION = 1  # raise it whenever the probe would time something else
CACHED_WEIGHTS = 20e6  # a model with fewer is read from the caches, which the probe avoids
_BUSY_KEPT_S = 600  # a probe that other work disturbed is made again after this


@dataclass(frozen=True, kw_only=True)
class OnCpu(Replica):
    overheads: Overheads
    layers: Sequence[float]  # the times of their kernel
    head: Sequence[float]
    sharing: int  # ranks that compute at once, on the cores that were probed

    def step(self, tokens: float, requests: float, cached: float, pairs: float) -> Step:
        model, weights, costs, tp = self.model, weights_of(self.model), self.overheads, self.layout.tp
        touched, share = weights.touched(tokens), self.sharing / tp
        products = (
            (weights.shared, self.layers, tokens),
            (touched * weights.expert, self.layers, tokens * weights.chosen / touched),
            (weights.head, self.head, requests),
        )
        reading = sum(count * times[0] for count, times, _ in products)  # one row waits only for the memory
        multiplying = sum(count * _at(times, rows) for count, times, rows in products) - reading
        channels = model.num_layers * model.num_heads * model.head_size
        return Step(
            share * (reading + channels * cached * costs.cached),
            share * (multiplying + channels * pairs * costs.pair),
            2 * model.num_layers * costs.layer * math.log2(tp),  # each all-reduce cuts the graph
            model.num_layers * (costs.layer + tokens * costs.token),
        )


def _at(times: Sequence[float], rows: float) -> float:
    return float(np.interp(rows, PROBED_ROWS, times)) * max(1, rows / PROBED_ROWS[-1])


def kernels_of(engine: EngineSpec) -> tuple[Kernel, Kernel]:
    """The layers', and the head's."""
    if (held := backend(engine.backend).held_precision(engine)) not in ("int8", "int4"):
        return Kernel(), Kernel()
    bits = int(held[-1])
    if how := engine.quantization:
        layers = Kernel(bits, how.group_size, how.uses_scale_search(bits))
        return layers, Kernel(8, how.group_size) if how.uses_scale_search(bits) else layers
    return Kernel(bits, 128, zero_points=True), Kernel()  # as most publishers have it


def probed(
    function: str, versions: Mapping[str, str], kernels: Sequence[Kernel], threads: int, *, may_probe: bool
) -> list[Probed] | None:
    """The overheads, and then each kernel. Raises Failed or OSError if the probe does not run."""
    machine, wanted = (PROBE_VERSION, cpu_model_name(), host_cores(), threads, versions), (None, *kernels)
    known = {what: found for what in wanted if (found := recall("probes", (machine, what), Probed))}
    stale = {what for what, found in known.items() if found.busy and time.time() > found.when + _BUSY_KEPT_S}
    if may_probe and (missing := [what for what in dict.fromkeys(wanted) if what not in known or what in stale]):
        with TemporaryDirectory(prefix="pipeline-probe-") as folder:
            asked, log = (missing, threads, Path(folder)), Path(folder, "log")
            with SubprocessCall(function, asked, "The probe of this machine", log, HUGE_PAGES_ENV) as call:
                known |= zip(missing, call.recv(), strict=True)
        for what in missing:
            remember("probes", (machine, what), known[what])
    return [known[what] for what in wanted] if known.keys() == set(wanted) else None
