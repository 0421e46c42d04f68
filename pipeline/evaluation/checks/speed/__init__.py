"""The speed check: latency, throughput and peak memory, on the run's own prompts or on a synthetic scenario."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec.structs import replace

from pipeline.config.schema import Settings
from pipeline.errors import Fix, Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, prompts_digest
from pipeline.evaluation.checks.speed import timing
from pipeline.evaluation.metrics import LATENCIES, SPREAD_SUFFIX, Metric, Timings
from pipeline.requests.builder import RequestBuilder
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan, Scenario
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.spec.work import Prompt
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.text import MIB, Line, Section, format_bytes, pluralize

THROUGHPUT_PER_DEVICE = "output_tokens_per_s_per_device"  # not stored: it is computed where runs are compared

_SCENARIO_SETTINGS = ("input_len", "output_len", "concurrency", "arrival_rate", "requests")
_DEFAULT_INPUT_LEN = 128
_DEFAULT_PASSES = 3
_MAX_TOKENS_TO_REPEAT = 4096  # by default, a run with more tokens is timed once
_MIN_REQUESTS_WITH_CONCURRENCY = 8  # the fewest requests in a pass, unless evaluate.requests is stated
_DEFAULT_REQUESTS_WITH_ARRIVAL_RATE = 32

# The default shares by which a figure may be worse than a baseline's. Tail latencies are too noisy to have one.
_TIME_TOLERANCE = 0.20
_MEMORY_TOLERANCE = 0.10
_MAIN_LATENCIES = ("ttft", "tpot")  # these have columns in a comparison, and a baseline bounds their medians
# For each latency in a printed result, the line's label and the words after the figure.
_LATENCY_LABELS = {
    "ttft": ("first", "to the first token"),
    "tpot": ("next", "for each later token"),
    "e2el": ("whole", "for a whole request"),
}


def _latency_metrics(name: str) -> list[Metric]:
    """Returns the metrics of one latency's median, p90 and p99."""
    if name in _MAIN_LATENCIES:
        median = Metric(f"{name}_ms", "ms", "lower", "latency", f"{name.upper()} p50", _TIME_TOLERANCE)
        p90 = Metric(f"{name}_p90_ms", "ms", "lower", "latency", f"{name.upper()} p90")
    else:
        median = Metric(f"{name}_ms", "ms", "lower", "latency")
        p90 = Metric(f"{name}_p90_ms", "ms", "lower", "latency")
    return [median, p90, Metric(f"{name}_p99_ms", "ms", "lower", "latency")]


class SpeedCheck(Check):
    """Times the engine in one or more passes. It has no bounds of its own: only a baseline can fail it."""

    name = "speed"
    order = 40
    disabling_overrides: ClassVar[Fix] = {"evaluate.speed": False}
    metrics = (
        *(metric for latency in LATENCIES for metric in _latency_metrics(latency)),
        Metric("output_tokens_per_s", "tokens/s", "higher", "throughput", "output", _TIME_TOLERANCE),
        Metric(THROUGHPUT_PER_DEVICE, "tokens/s", "higher", "throughput", "a device"),
        Metric("requests_per_s", "requests/s", "higher", "throughput"),
        Metric("peak_memory_mib", "MiB", "lower", heading="memory", tolerance=_MEMORY_TOLERANCE),
        Metric("requests"),
        Metric("input_tokens"),
        Metric("output_tokens"),
        Metric("speed_passes"),
    )

    def required_seq_len(self, settings: Settings) -> int:
        lengths = scenario_lengths(settings)
        return sum(lengths) if lengths else 0

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        settings = planning.config.settings
        if not scenario_lengths(settings):
            planning.note_unused("without a scenario. Set evaluate.concurrency", "warmup")
        if not settings.evaluate.speed:
            planning.note_unused("with evaluate.speed=false", "repeats", "prefix_reuse", *_SCENARIO_SETTINGS)
            return evaluation

        conditions = {"hardware.name": _hardware_name(planning)}
        scenario = plan_scenario(planning)
        if scenario:
            conditions |= as_conditions("evaluate", scenario)
            conditions["generation.num_beams"] = str(settings.generation.num_beams)
            _note_ignored_schema(planning)
        else:
            conditions["prompts"] = prompts_digest(planning.prompts)
            conditions |= as_conditions("generation", settings.generation)
            _note_unfilled_batch(planning)

        prefix_reuse = settings.evaluate.prefix_reuse
        if settings.prefix_reuse is False:
            planning.note_unused("with prefix_reuse=false", "prefix_reuse")
            prefix_reuse = False
        if prefix_reuse:
            conditions["evaluate.prefix_reuse"] = "true"

        passes = _count_passes(settings, planning.prompts)
        return self.add_to_plan(
            evaluation, conditions, speed=True, scenario=scenario, passes=passes, prefix_reuse=prefix_reuse
        )

    def describe(self, evaluation: EvaluationPlan) -> str:
        if evaluation.scenario:
            return f"speed of {_describe_scenario(evaluation.scenario)}"
        return "speed"

    def measure_speed(self, run: CheckRunContext) -> None:
        evaluation = run.plan.evaluation
        if evaluation.scenario:
            run.report_status("timing the scenario")
            passes = timing.time_scenario(run.plan, evaluation.scenario, run.ranks, run.report_progress)
        elif evaluation.passes > 1:
            run.report_status("timing the prompts again")
            passes = _time_prompts(run)
        else:
            passes = [run.timings]

        run.metrics |= timing.summarize_passes(passes)
        run.metrics["peak_memory_mib"] = max(run.ranks.peak_memory_bytes()) / MIB

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        metrics = result.metrics
        scenario = plan.evaluation.scenario
        lines = [Line("timed", _describe_passes(metrics, scenario))]

        for name, (label, meaning) in _LATENCY_LABELS.items():
            if f"{name}_ms" not in metrics:
                continue
            median = _format_with_spread(metrics, f"{name}_ms")
            if scenario:
                lines.append(Line(label, f"{median} ms {meaning} (median; p99 {metrics[f'{name}_p99_ms']:,.1f})"))
            elif name in _MAIN_LATENCIES:
                lines.append(Line(label, f"{median} ms {meaning} (median)"))

        tokens = pluralize(int(metrics["output_tokens"]), "token")
        throughput = f"{_format_with_spread(metrics, 'output_tokens_per_s')} output tokens/s over {tokens}"
        if scenario:
            throughput += f" · {metrics['requests_per_s']:,.2f} requests/s"
        lines.append(Line("overall", throughput))

        peak_memory = format_bytes(metrics["peak_memory_mib"] * MIB)
        lines.append(Line("memory", f"{peak_memory} at the peak of the largest rank"))
        details = ["random weights"] if plan.engine.checkpoint.weights == RANDOM_WEIGHTS else []
        return Section("Speed", lines, details)


def scenario_lengths(settings: Settings) -> tuple[int, int] | None:
    """Returns the input and output lengths of the scenario's requests, or None if the settings ask for no scenario."""
    evaluate = settings.evaluate
    if not evaluate.speed or all(getattr(evaluate, name) is None for name in _SCENARIO_SETTINGS):
        return None
    input_len = evaluate.input_len or _DEFAULT_INPUT_LEN
    output_len = evaluate.output_len or settings.generation.max_new_tokens
    return input_len, output_len


def plan_scenario(planning: CheckPlanContext) -> Scenario | None:
    """Returns the scenario with its defaults filled in, or None if there is none. Raises Refused if it cannot run."""
    config = planning.config
    settings = planning.settings
    lengths = scenario_lengths(config.settings)
    if not lengths:
        return None
    if settings.concurrency and settings.arrival_rate:
        cause = f"sends a request when one finishes, but {config.cite('evaluate.arrival_rate')} sends on a schedule"
        raise Refused(config.problem("evaluate.concurrency", cause, advice="Keep one"))

    input_len, output_len = lengths
    subject = f"The scenario, with evaluate.input_len={input_len} and evaluate.output_len={output_len},"
    planning.check_fits(subject, "evaluate.input_len or .output_len", input_len, input_len + output_len)

    batch_size = _total_batch_size(planning)
    if settings.arrival_rate:
        concurrency = None
        num_requests = settings.requests or _DEFAULT_REQUESTS_WITH_ARRIVAL_RATE
    else:
        concurrency = settings.concurrency or min(batch_size, settings.requests or batch_size)
        num_requests = settings.requests or max(_MIN_REQUESTS_WITH_CONCURRENCY, 2 * concurrency)
        if num_requests < concurrency:
            cause = f"are too few to reach {config.cite('evaluate.concurrency')}"
            fix = {"evaluate.requests": 2 * concurrency}
            raise Refused(config.problem("evaluate.requests", cause, fix, limit=concurrency))

    default_warmup = min(batch_size, concurrency or batch_size)
    warmup = default_warmup if settings.warmup == "auto" else settings.warmup
    return Scenario(
        input_len=input_len,
        output_len=output_len,
        requests=num_requests,
        concurrency=concurrency,
        arrival_rate=settings.arrival_rate,
        warmup=warmup,
    )


def _total_batch_size(planning: CheckPlanContext) -> int:
    """Returns the number of requests that all replicas together can run at once."""
    return planning.engine.limits.max_batch_size * planning.config.settings.parallel.replicas


def _hardware_name(planning: CheckPlanContext) -> str:
    """Returns the GPU's name, or else the CPU's with its number of cores."""
    gpu = planning.engine.target or (planning.device and planning.device.target)
    if gpu:
        return str(gpu)
    return f"{host_cores()} cores of {cpu_model_name()}"


def _note_ignored_schema(planning: CheckPlanContext) -> None:
    """Adds a note if the run has a JSON schema, which a scenario does not use."""
    if planning.config.settings.generation.json_schema:
        planning.findings.notes.append(
            "The scenario's answers have a fixed length, so it is timed without generation.json_schema. "
            "To time decoding under the schema, drop the scenario."
        )


def _note_unfilled_batch(planning: CheckPlanContext) -> None:
    """Adds a note if the user chose a batch size that the run's prompts are too few to fill."""
    config = planning.config
    num_prompts = len(planning.prompts)
    if not config.stated("limits.max_batch_size") or not 0 < num_prompts < _total_batch_size(planning):
        return

    batch = f"limits.max_batch_size={planning.engine.limits.max_batch_size}"
    if config.changed("parallel.dp"):
        batch += f" in each of {config.cite('parallel.dp')}"
    planning.findings.notes.append(
        f"Speed is timed on {pluralize(num_prompts, 'prompt')}, which do not fill {batch}. "
        "Give more, or time a full batch with evaluate.input_len=128."
    )


def _count_passes(settings: Settings, prompts: Sequence[Prompt]) -> int:
    """Returns how many times speed is measured: `evaluate.repeats`, with `auto` resolved."""
    if settings.evaluate.repeats != "auto":
        return settings.evaluate.repeats
    num_tokens = sum(len(prompt.token_ids) + settings.generation.max_new_tokens for prompt in prompts)
    if scenario_lengths(settings) or num_tokens <= _MAX_TOKENS_TO_REPEAT:
        return _DEFAULT_PASSES
    return 1


def _time_prompts(run: CheckRunContext) -> list[Timings]:
    """Sends the run's prompts again until there are as many passes as planned, and returns each pass's timings.

    The run's own pass counts as the first, unless it missed some prompts or had unwanted help from the prefix cache.
    """
    plan = run.plan
    evaluation = plan.evaluation
    builder = RequestBuilder.for_plan(plan)
    requests = [
        replace(builder.request(prompt, plan.generation), reuse_prefix=evaluation.prefix_reuse)
        for prompt in plan.prompts
    ]

    timed_every_prompt = run.timings.num_requests == len(requests)  # a resumed run has timed only some
    sped_up_by_cache = run.timings.num_cached_tokens > 0 and not evaluation.prefix_reuse
    passes = [run.timings] if timed_every_prompt and not sped_up_by_cache else []
    while len(passes) < evaluation.passes:
        run.report_progress(len(passes), evaluation.passes)
        passes.append(timing.time_requests(run.ranks, requests))
    return passes


def _describe_scenario(scenario: Scenario) -> str:
    """Returns a phrase such as "16 requests, 128 in and 64 out, 8 at a time"."""
    lengths = f"{scenario.input_len:,} in and {scenario.output_len:,} out"
    pace = f"{scenario.concurrency:,} at a time" if scenario.concurrency else f"{scenario.arrival_rate:g} a second"
    return f"{pluralize(scenario.requests, 'request')}, {lengths}, {pace}"


def _describe_passes(metrics: Mapping[str, float], scenario: Scenario | None) -> str:
    """Returns what was timed, and how many times."""
    load = _describe_scenario(scenario) if scenario else pluralize(int(metrics["requests"]), "prompt")
    num_passes = int(metrics["speed_passes"])
    if num_passes > 1:
        return f"{load}, {num_passes} passes (± one standard deviation)"
    return f"{load}, once"


def _format_with_spread(metrics: Mapping[str, float], name: str) -> str:
    """Returns a metric's value, followed by ± its spread if there was more than one pass."""
    spread = metrics.get(name + SPREAD_SUFFIX)
    if spread is None:
        return f"{metrics[name]:,.1f}"
    return f"{metrics[name]:,.1f} ± {spread:,.1f}"


CHECK = SpeedCheck()
