"""Whether another backend would serve the stated load on fewer GPUs."""

import math
from collections.abc import Callable, Mapping

from pipeline.backends import all_backends
from pipeline.config.schema import Settings
from pipeline.errors import Refused, cite
from pipeline.spec.plan import Plan

_ANY_LAYOUT = {"parallel.tp": "auto", "parallel.pp": "auto", "parallel.dp": "auto"}


def alternatives_to(name: str, settings: Settings) -> list[str]:
    """Returns the other GPU backends, or none where no load is stated or a given engine fixes the backend."""
    evaluate = settings.evaluate
    if settings.engine or not (evaluate.speed and (evaluate.concurrency or evaluate.arrival_rate)):
        return []
    return [each.name for each in all_backends() if each.on_gpu and each.name != name]


def fewer_gpus_notes(plan: Plan, settings: Settings, replan: Callable[[Mapping[str, str]], Plan]) -> list[str]:
    """Returns a note that names each backend that needs fewer GPUs than the plan's, if any does.

    `replan` plans again with these settings changed, so a backend is named only if it takes all the other settings.
    """
    others = alternatives_to(plan.engine.backend, settings)
    if not (others and plan.device.is_gpu and plan.forecast):
        return []
    # A stated layout may be larger or smaller than the load needs, so the backends are compared at their fewest.
    layout = {} if plan.sizing else _ANY_LAYOUT

    def gpus_needed(name: str) -> float:
        try:
            return replan({"backend.name": name, **layout}).total_ranks
        except Refused:
            return math.inf

    own = plan.total_ranks if plan.sizing else gpus_needed(plan.engine.backend)
    if own == 1:
        return []
    needed = {name: gpus_needed(name) for name in others}
    fewer = sorted((name for name in others if needed[name] < own), key=needed.__getitem__)
    if not fewer:
        return []
    offers = ", ".join(f"{needed[name]} with backend={name}" for name in fewer)
    ours = "no layout serves this load" if math.isinf(own) else f"this load takes {own} GPUs"
    override = " ".join([f"backend={fewer[0]}", *map(cite, layout, layout.values())])
    return [f"By the forecast, {ours} with backend={plan.engine.backend}, but it takes {offers}. Try {override}."]
