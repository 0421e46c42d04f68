"""The rules of `parallel.ep`, which gives each of the tp × dp ranks of a pipeline stage some whole experts."""

from collections.abc import Iterator

from pipeline.backends import all_backends, get_backend
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.models.sizes import model_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Findings

_KEY = "parallel.ep"
_TURN_OFF: Fix = {_KEY: False}


def check_expert_parallelism(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds the problems with `parallel.ep`, or a note if it has only one rank to give experts to."""
    if not config.settings.parallel.has_ep:
        return
    num_ranks = engine.parallel.tp * config.settings.parallel.replicas
    most_basic = next(_problems(config, engine, num_ranks), None)
    if most_basic:
        findings.add(most_basic)
    elif num_ranks == 1:
        findings.notes.append(f"{config.cite(_KEY)} changes nothing, since parallel.tp × dp is 1.")


def _problems(config: Config, engine: EngineSpec, num_ranks: int) -> Iterator[Problem]:
    """Yields the reasons why the experts cannot be divided over `num_ranks`, the most basic first."""
    mixture = model_sizes(engine.model).largest_mixture
    is_known = not engine.model.has_guessed_sizes
    if is_known and not mixture:
        yield config.problem(_KEY, "needs a mixture of experts, and this model is dense", _TURN_OFF)

    if not get_backend(engine.backend).runner.supports_ep:
        fixes: list[Fix] = [{"backend": backend.name} for backend in all_backends() if backend.runner.supports_ep]
        cause = f"cannot be used: backend={engine.backend} splits every expert over the parallel.tp ranks"
        yield config.problem(_KEY, cause, _TURN_OFF, *fixes)

    tp = engine.parallel.tp
    product = f"parallel.tp={tp} × dp={config.settings.parallel.replicas}"
    if is_known and mixture and num_ranks > mixture.num_experts:
        fixes = [_TURN_OFF]
        if tp <= mixture.num_experts:
            fixes.append({"parallel.dp": mixture.num_experts // tp, _KEY: True})
        cause = f"needs an expert for each of {product} = {num_ranks} ranks, and the model has {mixture.num_experts}"
        yield config.problem(_KEY, cause, *fixes, limit=mixture.num_experts)

    stated = config.settings.parallel.ep
    if not isinstance(stated, bool) and stated != num_ranks:
        yield config.problem(_KEY, f"must equal {product}, which is {num_ranks}", {_KEY: True}, limit=num_ranks)
