"""Whether another backend would serve the stated load on fewer GPUs."""

import math
from collections.abc import Callable, Mapping

from pipeline.backends import all_backends
from pipeline.config.schema import Settings
from pipeline.errors import Refused, cite
from pipeline.spec.plan import Plan

_AUTO_LAYOUT = {"parallel.tp": "auto", "parallel.pp": "auto", "parallel.dp": "auto"}


def alternatives_to(name: str, settings: Settings) -> list[str]:
    """Returns the names of the other GPU backends. The list is empty without a stated load, or with `engine=`."""
    evaluate = settings.evaluate
    has_load = evaluate.speed and (evaluate.concurrency or evaluate.arrival_rate)
    if settings.engine or not has_load:
        return []
    return [backend.name for backend in all_backends() if "gpu" in backend.device_types and backend.name != name]


def fewer_gpus_notes(plan: Plan, settings: Settings, replan: Callable[[Mapping[str, str]], Plan]) -> list[str]:
    """Returns one note that names each backend that needs fewer GPUs than the plan's, or an empty list.

    `replan` plans again with some settings changed, so a backend is named only if it takes all the other settings.
    """
    own_backend = plan.engine.backend
    alternatives = alternatives_to(own_backend, settings)
    if not (alternatives and plan.device.is_gpu and plan.forecast):
        return []

    # A stated layout may be larger or smaller than the load needs, so the backends are compared at their fewest GPUs.
    layout = {} if plan.sizing else _AUTO_LAYOUT

    def count_gpus(name: str) -> float:
        """Returns the fewest GPUs on which this backend serves the load, or infinity if it cannot."""
        try:
            return replan({"backend.name": name, **layout}).total_ranks
        except Refused:
            return math.inf

    own_gpus = plan.total_ranks if plan.sizing else count_gpus(own_backend)
    if own_gpus == 1:
        return []
    gpus = {name: count_gpus(name) for name in alternatives}
    better = sorted((name for name in alternatives if gpus[name] < own_gpus), key=lambda name: gpus[name])
    if not better:
        return []

    own_need = "no layout serves this load" if math.isinf(own_gpus) else f"this load takes {own_gpus} GPUs"
    other_needs = ", ".join(f"{gpus[name]} with backend={name}" for name in better)
    overrides = " ".join(cite(key, value) for key, value in {"backend": better[0], **layout}.items())
    return [f"By the forecast, {own_need} with backend={own_backend}, but it takes {other_needs}. Try {overrides}."]
