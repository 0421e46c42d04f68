"""What speed is measured on, and how often."""

from collections.abc import Sequence

from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.planning.checks.lengths import check_fits
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import Scenario
from pipeline.spec.work import Prompt

SCENARIO_KEYS = ("input_len", "output_len", "concurrency", "arrival_rate", "requests")
_INPUT_LEN = 128
_PASSES = 3
_WORTH_REPEATING = 4096  # tokens in a run; a longer one is timed once
_FEWEST_REQUESTS = 8
_ARRIVALS = 32


def scenario_lengths(settings: Settings) -> tuple[int, int] | None:
    evaluate = settings.evaluate
    if not evaluate.speed or all(getattr(evaluate, key) is None for key in SCENARIO_KEYS):
        return None
    return evaluate.input_len or _INPUT_LEN, evaluate.output_len or settings.generation.max_new_tokens


def plan_scenario(config: Config, engine: EngineSpec) -> Scenario | None:
    if not (lengths := scenario_lengths(config.settings)):
        return None
    settings, (input_len, output_len) = config.settings.evaluate, lengths
    if settings.concurrency and settings.arrival_rate:
        raise Refused(
            f"{config.cite('evaluate.concurrency')} sends a request when one finishes, and "
            f"{config.cite('evaluate.arrival_rate')} by the clock. Keep one."
        )
    subject = f"The scenario, with evaluate.input_len={input_len} and evaluate.output_len={output_len},"
    check_fits(config, engine, subject, "evaluate.input_len or .output_len", input_len, input_len + output_len)
    batch = engine.limits.max_batch_size
    concurrency = None if settings.arrival_rate else settings.concurrency or min(batch, settings.requests or batch)
    requests = settings.requests or (max(_FEWEST_REQUESTS, 2 * concurrency) if concurrency else _ARRIVALS)
    if concurrency and requests < concurrency:
        raise Refused(
            f"{config.cite('evaluate.requests')} are too few to reach {config.cite('evaluate.concurrency')}. "
            f"Try evaluate.requests={2 * concurrency}."
        )
    warmup = min(batch, concurrency or batch) if settings.warmup == "auto" else settings.warmup
    return Scenario(input_len, output_len, requests, concurrency, settings.arrival_rate, warmup)


def count_passes(settings: Settings, prompts: Sequence[Prompt]) -> int:
    if settings.evaluate.repeats != "auto":
        return settings.evaluate.repeats
    tokens = sum(len(prompt.token_ids) + settings.generation.max_new_tokens for prompt in prompts)
    return _PASSES if scenario_lengths(settings) or tokens <= _WORTH_REPEATING else 1
