"""The engine step: chooses the draft, the layout, the limits and the KV cache, and checks the engine that they give."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.backends import has_fixed_limits, plan_ranks
from pipeline.config import Config
from pipeline.forecast import Deployment, Forecaster
from pipeline.launch.planning import plan_launch
from pipeline.planning.candidates import with_layout
from pipeline.planning.demand import DEFAULT_BATCH_SIZE, Demand
from pipeline.planning.draft import DraftModel, plan_draft
from pipeline.planning.engine import engine_factory, published_quantization_notes
from pipeline.planning.experts import check_expert_parallelism
from pipeline.planning.hardware import ResolvedHardware, check_devices
from pipeline.planning.kv_cache import PoolBudget, free_gpu_bytes, plan_kv_cache, with_pool_size
from pipeline.planning.model import ResolvedModel
from pipeline.planning.server_length import ServerLength, ServerPurpose
from pipeline.planning.sizing import LayoutSearch
from pipeline.planning.speculation import check_exactness, check_speculation, plan_prefix_reuse
from pipeline.planning.workload import ResolvedWorkload
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.forecast import Forecast, Sizing
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Launch
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings, RankPlan, Stage


@dataclass(frozen=True)
class ResolvedEngine:
    """The result of the engine step."""

    config: Config  # the workload's config, with the layout that `parallel=auto` chose
    deployment: Deployment
    launch: Launch
    demand: Demand
    sizing: Sizing | None  # the search's result; None without `parallel=auto`
    kv_cache_tokens: int | None  # the size of each rank's pool; None if there is no pool, or the backend sizes it
    prefix_reuse: bool

    @property
    def spec(self) -> EngineSpec:
        return self.deployment.engine

    @property
    def device(self) -> Device:
        return self.deployment.device

    @property
    def draft(self) -> DraftModel | None:
        return self.demand.draft

    def ranks(self) -> tuple[RankPlan, ...]:
        """Returns each rank's shard and memory, which includes the draft and the whole KV cache."""
        ranks = plan_ranks(self.spec, self.device)
        if self.draft:
            ranks = self.draft.add_to_ranks(ranks, self.spec, self.device)
        return with_pool_size(ranks, self.spec, self.kv_cache_tokens)

    def forecast(self) -> Forecast | None:
        """Returns the forecast of speed, or None for a device whose rates are not known."""
        return self.demand.forecast(self.deployment._replace(kv_cache_tokens=self.kv_cache_tokens))


def plan_engine(
    model: ResolvedModel,
    hardware: ResolvedHardware,
    workload: ResolvedWorkload,
    findings: Findings,
    *,
    until: Stage | None,
    is_trial: bool,
    server: ServerPurpose | None,
) -> ResolvedEngine:
    """Returns the engine for the workload and how it is run, and adds their problems and notes to `findings`.

    Raises Refused if no engine can be described, or `parallel=auto` finds no layout. `until` is the last stage that the
    command executes. A trial plan only tries other settings, so it takes shortcuts. `server` is set if the
    engine is to be served or exported.
    """
    config = workload.config
    backend = hardware.backend
    wants_forecast = not is_trial and until in (None, "evaluate")
    demand = _plan_demand(model, hardware, workload, findings, wants_forecast=wants_forecast)

    sizing = None
    if config.settings.parallel.is_auto:
        with findings.stop_if_refused():
            search = LayoutSearch(config, model, hardware, demand)
            sizing = search.choose_quickly(findings) if is_trial else search.choose(findings)
        chosen = sizing.chosen
        config = with_layout(config, Layout(chosen.tp, chosen.pp, chosen.ep), chosen.dp)

    layout = model.given.spec.parallel if model.given else config.settings.parallel.layout
    launch = plan_launch(config, backend, model.model.spec, layout, hardware.device, findings)
    device = replace(hardware.device, ranks=launch.ranks_per_host)
    make_engine = _engine_factory(config, model, ResolvedHardware(backend, device), findings)
    deployment = demand.size_deployment(make_engine, device, config.settings.parallel.replicas, launch.threads)
    engine = deployment.engine
    will_load = until in ("run", "evaluate")
    sized_for_work = engine
    if server and config.settings.limits.max_seq_len == "auto" and not has_fixed_limits(engine):
        free_bytes = free_gpu_bytes(config, device, launch) if will_load else None
        length = ServerLength(config, demand, make_engine, device, server.evaluated, not will_load, free_bytes)
        engine = length.choose(engine, findings)
        deployment = deployment._replace(engine=engine)

    check_devices(config, engine, device, launch, findings)
    check_expert_parallelism(config, engine, findings)
    backend.check_engine(config, engine, device, findings, config.settings.engine)
    if engine.folder and backend.folder_builder:
        backend.folder_builder.check(config, model.model, engine, device, findings)
    findings.notes += published_quantization_notes(engine, model.model, device)

    budget = PoolBudget.of(engine, device, demand.required_bytes(engine, device))
    if budget and device.uses_host_memory:  # cached prefixes fill the pool in time, and the host has other uses
        budget = budget.sized_as(sized_for_work)
    kv_cache_tokens = plan_kv_cache(config, engine, budget, launch, findings, will_load=will_load)
    check_exactness(config, engine, findings)
    prefix_reuse = plan_prefix_reuse(config, hardware, findings)
    return ResolvedEngine(config, deployment, launch, demand, sizing, kv_cache_tokens, prefix_reuse)


def _plan_demand(
    model: ResolvedModel,
    hardware: ResolvedHardware,
    workload: ResolvedWorkload,
    findings: Findings,
    *,
    wants_forecast: bool,
) -> Demand:
    """Returns all that an engine of any layout must hold: the workload, and a draft if there is one.

    A draft that cannot be used is left out, and its problems are added to `findings`.
    """
    config = workload.config
    draft = None
    with findings.gather():
        check_speculation(config, hardware, findings)
        draft = plan_draft(config, model, hardware, findings)

    default_batch_size = hardware.backend.gpu.default_batch_size if hardware.device.is_gpu else DEFAULT_BATCH_SIZE
    return Demand(workload, Forecaster(config, is_wanted=wants_forecast), draft, default_batch_size)


def _engine_factory(
    config: Config, model: ResolvedModel, hardware: ResolvedHardware, findings: Findings
) -> Callable[[Limits], EngineSpec]:
    """Returns a function from limits to the engine. Raises Refused if the model cannot be split as the layout asks.

    The function ignores the limits if a given engine has its own built in.
    """
    given = model.given
    if given and has_fixed_limits(given.spec):
        return lambda _limits: given.spec
    if given:
        return lambda limits: replace(given.spec, limits=limits)

    layout = config.settings.parallel.layout
    make_engine = engine_factory(config, model.model, hardware, config.settings.dtype, layout, findings)
    if layout.tp > model.model.spec.num_heads or layout.pp > model.model.spec.num_layers:
        raise findings.refusal()  # the hardware step has added the problem
    return make_engine
