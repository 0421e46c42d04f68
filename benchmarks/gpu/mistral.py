"""Mistral 7B's shape: as many requests as fit, sampling, and the server."""

import math

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.builds import Build
from benchmarks.gpu.report import Figures
from benchmarks.gpu.sampling import ROWS, sampled_against_greedy
from benchmarks.gpu.timing import Load
from benchmarks.server_load import measure_server
from pipeline.backends.torch.sizes import BLOCK_SIZE
from pipeline.spec.plan import Plan

GROUP = "mistral"
_OFFLINE = ("mistral_short", "mistral_long", "mistral_sampling", "held_out_long_prompts")
CASES = (*_OFFLINE, "server")
# The share of the KV cache that a load fills. A request that had to wait for blocks would then run alone, to its end.
_POOL_SHARE = 0.98


def _overrides(bench: Bench) -> list[str]:
    """Returns the overrides of the engine that the offline cases share."""
    return [*bench.random("mistral7b"), *bench.limits(bench.scaled(bench.batch), bench.scaled(2304))]


def builds(bench: Bench) -> list[Build]:
    """Returns this group's one build, or an empty list if none of its cases is wanted."""
    return [bench.build(GROUP, GROUP, _overrides(bench), disk_gb=15)] if bench.wants(*CASES) else []


def _full_batch(plan: Plan, length: int) -> Load:
    """Returns as many requests, of this length in and out, as the batch and the KV cache hold to their ends."""
    held = int(_POOL_SHARE * plan.kv_cache_tokens / BLOCK_SIZE) // math.ceil(2 * length / BLOCK_SIZE)
    return Load(min(held, plan.engine.limits.max_batch_size), length, length)


def run(bench: Bench) -> None:
    """Runs the wanted cases of this group, and records them in the report."""
    if bench.wants(*_OFFLINE):
        _offline(bench)
    if bench.wants("server"):
        with bench.report.case("server") as figures:
            bench.builds.wait_for(GROUP)
            _server(bench, figures)


def _offline(bench: Bench) -> None:
    """Runs the wanted offline cases on one engine, and then profiles them if asked to.

    NVIDIA's benchmarks queue thousands of requests at once. Whole batches give the same load in less time.
    """
    overrides = _overrides(bench)
    with bench.loaded(GROUP, {GROUP: overrides}) as loaded:
        engine = loaded[GROUP].result()
        short, long = (_full_batch(engine.plan, bench.scaled(length)) for length in (128, 1000))
        loads = {
            "mistral_short": short._replace(requests=2 * bench.waves * short.requests),
            "mistral_long": long._replace(requests=bench.waves * long.requests),
            "held_out_long_prompts": bench.load(16, 2000, 200),
        }
        for name in filter(bench.wants, _OFFLINE):
            with bench.report.case(name) as figures:
                if name in loads:
                    bench.measure(figures, engine, overrides, loads[name])
                else:
                    sampled_against_greedy(bench, figures, engine)
    profiled = [load for name, load in (("mistral_short", short), ("mistral_long", long)) if bench.wants(name)]
    if bench.profiles and profiled:
        bench.profile(GROUP, {GROUP: overrides}, profiled)


def _server(bench: Bench, figures: Figures) -> None:
    """Adds the server's throughput to `figures`. Their `ratio` is the slowest route's rate over the offline rate.

    The `openai` client's answers are checked last.
    """
    clients, input_len, output_len = bench.load(ROWS, 128, 128)
    overrides = bench.placed(GROUP, [*bench.random("mistral7b"), "backend=torch"])
    measure_server(overrides, figures.__setitem__, clients=clients, input_len=input_len, output_len=output_len)
    ratios = {name: each["of_offline"] for name, each in figures.items() if "of_offline" in each}
    ways = ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items())
    offline = figures["offline"]["output_tokens_per_s"]
    figures["ratio"] = min(ratios.values())
    figures["summary"] = f"Of {offline:,.0f} tokens/s offline: {ways}. The openai client's answers agree"
