"""Latency, throughput and peak memory, on the run's own prompts or on a made-up load."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, prompts_digest
from pipeline.evaluation.checks.speed import timing
from pipeline.evaluation.metrics import SPREAD_SUFFIX, Metric
from pipeline.requests.builder import RequestBuilder
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan, Scenario
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.spec.work import Prompt
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.text import MIB, Line, Section, format_bytes, pluralize

THROUGHPUT_PER_DEVICE = "output_tokens_per_s_per_device"  # worked out where runs are compared
_SCENARIO_KEYS = ("input_len", "output_len", "concurrency", "arrival_rate", "requests")
_INPUT_LEN = 128
_PASSES = 3
_WORTH_REPEATING = 4096  # tokens in a run; a longer one is timed once
_FEWEST_REQUESTS = 8
_ARRIVALS = 32
_TIME, _MEMORY = 0.20, 0.10  # tolerances. Tails are too noisy to have one
_SHOWN = (
    ("first", "ttft", "to the first token"),
    ("next", "tpot", "for each later token"),
    ("whole", "e2el", "for a whole request"),
)


def _latency(name: str, *, usual: bool) -> Iterator[Metric]:
    yield Metric(f"{name}_ms", "ms", "lower", "latency", f"{name.upper()} p50" * usual, _TIME if usual else None)
    yield Metric(f"{name}_p90_ms", "ms", "lower", "latency", f"{name.upper()} p90" * usual)
    yield Metric(f"{name}_p99_ms", "ms", "lower", "latency")


class SpeedCheck(Check):
    name, order, disabling_overrides = "speed", 40, {"evaluate.speed": False}
    metrics = (
        *(each for name in ("ttft", "tpot", "itl", "e2el") for each in _latency(name, usual=name in ("ttft", "tpot"))),
        Metric("output_tokens_per_s", "tokens/s", "higher", "throughput", "output", _TIME),
        Metric(THROUGHPUT_PER_DEVICE, "tokens/s", "higher", "throughput", "a device"),
        Metric("requests_per_s", "requests/s", "higher", "throughput"),
        Metric("peak_memory_mib", "MiB", "lower", heading="memory", tolerance=_MEMORY),
        *map(Metric, ("requests", "input_tokens", "output_tokens", "speed_passes")),
    )

    def required_seq_len(self, settings: Settings) -> int:
        return sum(scenario_lengths(settings) or ())

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        config, engine, prompts = planning.config, planning.engine, planning.prompts
        generation, batch = config.settings.generation, _at_once(planning)
        if not scenario_lengths(config.settings):
            planning.note_unused("without a scenario. Set evaluate.concurrency", "warmup")
        if not planning.settings.speed:
            planning.note_unused("with evaluate.speed=false", "repeats", "prefix_reuse", *_SCENARIO_KEYS)
            return evaluation
        gpu = engine.target or (planning.device and planning.device.target)
        conditions = {"hardware.name": str(gpu or f"{host_cores()} cores of {cpu_model_name()}")}
        if scenario := plan_scenario(planning):
            conditions |= as_conditions("evaluate", scenario) | {"generation.num_beams": str(generation.num_beams)}
            if generation.json_schema:
                planning.findings.notes.append(
                    "The scenario's answers have a fixed length, so it is timed without generation.json_schema. "
                    "To time decoding under the schema, drop the scenario."
                )
        else:
            conditions |= {"prompts": prompts_digest(prompts)} | as_conditions("generation", generation)
            if config.stated("limits.max_batch_size") and 0 < len(prompts) < batch:
                replicas = "".join(f" in each of {config.cite(key)}" for key in config.changed("parallel.dp"))
                planning.findings.notes.append(
                    f"Speed is timed on {pluralize(len(prompts), 'prompt')}, which do not fill "
                    f"limits.max_batch_size={engine.limits.max_batch_size}{replicas}. "
                    "Give more, or time a full batch with evaluate.input_len=128."
                )
        if not (reuses := config.settings.prefix_reuse is not False):
            planning.note_unused("with prefix_reuse=false", "prefix_reuse")
        if reuse := reuses and planning.settings.prefix_reuse:
            conditions["evaluate.prefix_reuse"] = "true"
        passes = _count_passes(config.settings, prompts)
        return self.add_to_plan(
            evaluation, conditions, speed=True, scenario=scenario, passes=passes, prefix_reuse=reuse
        )

    def describe(self, evaluation: EvaluationPlan) -> str:
        return f"speed of {_load(evaluation.scenario)}" if evaluation.scenario else "speed"

    def measure_speed(self, run: CheckRunContext) -> None:
        plan, wanted, passes = run.plan, run.plan.evaluation, [run.timings]
        if wanted.scenario:
            run.doing("timing the scenario")
            passes = timing.time_scenario(plan, wanted.scenario, run.ranks, run.progress)
        elif wanted.passes > 1:
            run.doing("timing the prompts again")
            builder = RequestBuilder(plan.tokenizer_files)
            requests = [
                replace(builder.request(each, plan.generation), reuse_prefix=wanted.prefix_reuse)
                for each in plan.prompts
            ]
            # A resumed run has timed only some, and one that reused prefixes would flatter.
            if run.timings.requests != len(requests) or (run.timings.cached and not wanted.prefix_reuse):
                passes = []
            while len(passes) < wanted.passes:
                run.progress(len(passes), wanted.passes)
                passes.append(timing.time_requests(run.ranks, requests))
        run.metrics |= timing.summarize_passes(passes) | {"peak_memory_mib": max(run.ranks.peak_memory_bytes()) / MIB}

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        def figure(name: str) -> str:
            return f"{metrics[name]:,.1f}" + (
                f" ± {metrics[name + SPREAD_SUFFIX]:,.1f}" if name + SPREAD_SUFFIX in metrics else ""
            )

        metrics, scenario = result.metrics, plan.evaluation.scenario
        repeated = (
            f", {passes} passes (± one standard deviation)"
            if (passes := int(metrics["speed_passes"])) > 1
            else ", once"
        )
        lines = [
            Line("timed", (_load(scenario) if scenario else pluralize(int(metrics["requests"]), "prompt")) + repeated)
        ]
        for label, name, what in _SHOWN if scenario else _SHOWN[:2]:
            if f"{name}_ms" in metrics:
                tail = f"; p99 {metrics[f'{name}_p99_ms']:,.1f}" if scenario else ""
                lines.append(Line(label, f"{figure(f'{name}_ms')} ms {what} (median{tail})"))
        tokens = pluralize(int(metrics["output_tokens"]), "token")
        requests = f" · {metrics['requests_per_s']:,.2f} requests/s" if scenario else ""
        lines.append(Line("overall", f"{figure('output_tokens_per_s')} output tokens/s over {tokens}{requests}"))
        lines.append(
            Line("memory", f"{format_bytes(metrics['peak_memory_mib'] * MIB)} at the peak of the largest rank")
        )
        return Section("Speed", lines, ["random weights"] * (plan.engine.checkpoint.weights == RANDOM_WEIGHTS))


def _at_once(planning: CheckPlanContext) -> int:
    return planning.engine.limits.max_batch_size * planning.config.settings.parallel.replicas


def plan_scenario(planning: CheckPlanContext) -> Scenario | None:
    """Raises Refused if the engine cannot be offered it."""
    config, settings, batch = planning.config, planning.settings, _at_once(planning)
    if not (lengths := scenario_lengths(config.settings)):
        return None
    input_len, output_len = lengths
    if settings.concurrency and settings.arrival_rate:
        cause = f"sends a request when one finishes, and {config.cite('evaluate.arrival_rate')} by the clock"
        raise Refused(config.problem("evaluate.concurrency", cause, advice="Keep one"))
    subject = f"The scenario, with evaluate.input_len={input_len} and evaluate.output_len={output_len},"
    planning.check_fits(subject, "evaluate.input_len or .output_len", input_len, input_len + output_len)
    concurrency = None if settings.arrival_rate else settings.concurrency or min(batch, settings.requests or batch)
    requests = settings.requests or (max(_FEWEST_REQUESTS, 2 * concurrency) if concurrency else _ARRIVALS)
    if concurrency and requests < concurrency:
        cause, fix = (
            f"are too few to reach {config.cite('evaluate.concurrency')}",
            {"evaluate.requests": 2 * concurrency},
        )
        raise Refused(config.problem("evaluate.requests", cause, fix, limit=concurrency))
    warmup = min(batch, concurrency or batch) if settings.warmup == "auto" else settings.warmup
    return Scenario(input_len, output_len, requests, concurrency, settings.arrival_rate, warmup)


def scenario_lengths(settings: Settings) -> tuple[int, int] | None:
    evaluate = settings.evaluate
    if not evaluate.speed or all(getattr(evaluate, key) is None for key in _SCENARIO_KEYS):
        return None
    return evaluate.input_len or _INPUT_LEN, evaluate.output_len or settings.generation.max_new_tokens


def _count_passes(settings: Settings, prompts: Sequence[Prompt]) -> int:
    if settings.evaluate.repeats != "auto":
        return settings.evaluate.repeats
    tokens = sum(len(prompt.token_ids) + settings.generation.max_new_tokens for prompt in prompts)
    return _PASSES if scenario_lengths(settings) or tokens <= _WORTH_REPEATING else 1


def _load(scenario: Scenario) -> str:
    pace = f"{scenario.concurrency:,} at a time" if scenario.concurrency else f"{scenario.arrival_rate:g} a second"
    return (
        f"{pluralize(scenario.requests, 'request')}, {scenario.input_len:,} in and {scenario.output_len:,} out, {pace}"
    )


CHECK = SpeedCheck()
