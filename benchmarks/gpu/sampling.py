"""What sampling costs, against greedy decoding."""

from statistics import median

from benchmarks.gpu import timing
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.report import Figures
from pipeline.api.engine import Engine

ROWS = 128
_WAYS = {"greedy": {}, "sampled": {"temperature": 0.7, "top_p": 0.9}}
_PASSES = 2


def sampled_against_greedy(bench: Bench, figures: Figures, engine: Engine) -> None:
    """Times greedy and sampled decoding in turns. Adds each pass, their `ratio` and a `summary` to `figures`."""
    load = bench.load(ROWS, 128, 128)
    for sampling in _WAYS.values():
        timing.timed(engine, timing.random_requests(engine.plan, load._replace(output_len=2), **sampling))
    passes: dict[str, list[Figures]] = {name: [] for name in _WAYS}
    for _ in range(_PASSES):
        for name, sampling in _WAYS.items():
            timings, _ = timing.timed(engine, timing.random_requests(engine.plan, load, **sampling))
            passes[name].append(timings.speed_metrics())
    greedy, sampled = (median(each["output_tokens_per_s"] for each in passes[name]) for name in _WAYS)
    figures |= load._asdict() | passes | {"ratio": sampled / greedy}
    figures["summary"] = f"{sampled / greedy:.3f} of greedy: {sampled:,.0f} against {greedy:,.0f} tokens/s"
