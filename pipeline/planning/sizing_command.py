"""The command that builds the layout that `parallel=auto` chose, and measures it under the load."""

import math

from pipeline.config import Config
from pipeline.config.overrides import split_override, without_secrets
from pipeline.errors import Fix, cite
from pipeline.forecast import Deployment
from pipeline.planning.bounds import bounds_of
from pipeline.spec.forecast import Load

_ARRIVALS_S = 60  # how long requests must keep arriving for a queue to show
_MIN_REQUESTS = 32
_MAX_REQUESTS = 1_000_000


def measuring_command(config: Config, deployment: Deployment, load: Load | None, hosts: Fix) -> tuple[str, ...]:
    """Returns the words of a command that measures the deployment. `hosts` has the settings that spread its ranks."""
    pinned = {**_pinned_settings(config, deployment, load), **hosts}
    kept = [word for word in config.overrides if split_override(word)[0] not in ("parallel", *pinned)]

    command = ["pipeline", "evaluate"]
    # Only a sweep is held to `select`, and bounds that come from a recipe do not make a command a sweep.
    states_select = any(split_override(word)[0].startswith("select.") for word in kept)
    if bounds_of(config.settings.select) and not states_select:
        command.append("-m")
    return (*command, *without_secrets(kept), *(cite(key, value) for key, value in pinned.items()))


def _pinned_settings(config: Config, deployment: Deployment, load: Load | None) -> dict[str, int | str]:
    """Returns the settings that give this deployment on any machine, and enough requests to measure it."""
    settings = config.settings
    engine = deployment.engine
    pinned: dict[str, int | str] = {}
    if settings.backend.name == "auto" and deployment.device.is_gpu and not settings.engine:
        pinned["backend"] = engine.backend  # the machine that has the GPUs might choose another
    pinned |= {"parallel.tp": engine.parallel.tp, "parallel.pp": engine.parallel.pp, "parallel.dp": deployment.replicas}
    if engine.parallel.ep > 1:
        pinned["parallel.ep"] = True
    pinned["limits.max_batch_size"] = engine.limits.max_batch_size

    if load and load.arrival_rate and not settings.evaluate.requests:
        num_requests = math.ceil(_ARRIVALS_S * load.arrival_rate)
        pinned["evaluate.requests"] = min(max(_MIN_REQUESTS, num_requests), _MAX_REQUESTS)
    return pinned
