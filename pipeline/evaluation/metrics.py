"""What a name in result.json's `metrics` means. Each check declares its own. One that is not finite is null in JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SPREAD = "_spread"  # after a metric's name: the standard deviation between passes, in the metric's own unit
STDERR = "_stderr"


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str = ""
    better: Literal["higher", "lower"] = "higher"
    kind: Literal["accuracy", "latency", "throughput", "other"] = "other"
    heading: str = ""  # of its column in a comparison. Without one, it has a column only where `select` names it
    tolerance: float | None = None  # the share by which it may be worse than a baseline's. None holds it only if asked
    logarithmic: bool = False  # it is the logarithm of a ratio, and so near zero

    @property
    def timed(self) -> bool:
        """It varies from one pass to the next, and has a spread."""
        return self.kind in ("latency", "throughput")


ENGINE_SIZE = Metric("engine_size_mib", "MiB", "lower", heading="engine")  # measured by the build


def noise(metric: str, ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """How far apart two runs' figures may be by chance: two standard deviations of their difference."""
    return 2 * math.hypot(ours.get(metric + SPREAD, 0.0), theirs.get(metric + SPREAD, 0.0))
