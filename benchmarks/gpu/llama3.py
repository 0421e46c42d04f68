"""Llama 3 8B's shape, made by transformers: agreement with it, and speed against it. The small checks run beside."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import yaml

from benchmarks.gpu import checks, timing
from benchmarks.gpu.bench import TINY_SHAPE, Bench
from benchmarks.gpu.builds import Build
from benchmarks.gpu.report import Figures
from benchmarks.gpu.sampling import ROWS, sampled_against_greedy
from benchmarks.gpu.worker import ROOT, Worker
from benchmarks.server_load.vocabulary import write_tokenizer
from pipeline.api.engine import Engine
from pipeline.spec.work import GenerateRequest

GROUP = "llama3"
_TIMED = ("against_transformers", "llama3_sampling", "held_out_batch", "held_out_prompt")
CASES = (*checks.SMALL, "llama3_agreement", *_TIMED)

_MIXED_REQUESTS, _MIXED_INPUTS, _MIXED_OUTPUTS = 64, (32, 512), (16, 256)
_COMPARED_PROMPTS = (16, 64, 200, 500)  # the prompts' lengths in tokens
_COMPILE_LIMIT_S, _BATCHING_LIMIT_S = 170, 60


def _limits(bench: Bench) -> list[str]:
    """Returns the overrides for the backend and its limits. The KV cache is small, so that transformers fits too."""
    pool = f"limits.kv_cache_tokens={bench.scaled(40_960)}"
    return [*bench.limits(bench.scaled(ROWS), bench.scaled(2304)), pool]


def _saved_model(bench: Bench) -> list[str]:
    """Returns the overrides that load the model that transformers saved."""
    return [f"model={_folder(bench)}", *_limits(bench)]


def _folder(bench: Bench) -> Path:
    """Returns the folder in which transformers saves its model."""
    return bench.work / GROUP / "model"


def _random_model(bench: Bench) -> Figures:
    """Returns the fields of a peer's job that describe its model."""
    shape = yaml.safe_load((ROOT / "conf/model/llama3_8b.yaml").read_text())["shape"]
    if bench.tiny:
        return {"shape": shape | TINY_SHAPE, "device": "cpu"}
    return {"shape": shape, "device": "cuda"}


def builds(bench: Bench) -> list[Build]:
    """Returns this group's one build, or an empty list if no wanted case needs it."""

    def save_and_build() -> Figures:
        """Saves the model, a tokenizer and prompts.txt, and builds. Returns transformers' own bfloat16 error."""
        model = _random_model(bench)
        _folder(bench).mkdir(parents=True)
        with bench.worker("peer", mode="save", folder=str(_folder(bench)), **model) as saver:
            words = write_tokenizer(_folder(bench), model["shape"]["vocab_size"])
            own_error = saver.measure()
        bench.report.say("transformers saved its model")
        chosen = random.Random(0)
        prompts = ["".join(chosen.choices(words, k=bench.scaled(length))) for length in _COMPARED_PROMPTS]
        (bench.work / "prompts.txt").write_text("\n".join(prompts))
        build.make()
        return own_error

    build = bench.build(GROUP, GROUP, _saved_model(bench), disk_gb=32)
    return [build._replace(make=save_and_build)] if bench.wants("llama3_agreement", *_TIMED) else []


def run(bench: Bench) -> None:
    """Runs the wanted checks and then the timed cases of this group, and records them in the report."""
    preset = [*bench.random("llama3_8b"), *_limits(bench)]
    requests = _mixed_requests(bench, preset)
    work = {
        "prompts": [request.token_ids for request in requests],
        "lengths": [request.generation.max_new_tokens for request in requests],
    }
    with ExitStack() as stack:

        def start_peer(mode: str, limit_s: float) -> Worker:
            """Returns a new transformers worker, which warms up on the mixed requests in this mode."""
            return stack.enter_context(bench.worker("peer", limit_s, mode=mode, **work, **_random_model(bench)))

        peers = {}
        if bench.wants("against_transformers"):  # first, since torch.compile is slow
            peers["static_cache"] = start_peer("static_cache", _COMPILE_LIMIT_S)
        _check(bench)
        if not bench.wants(*_TIMED):
            return
        if peers:  # only now, since the reference needed the memory
            peers["continuous_batching"] = start_peer("continuous_batching", _BATCHING_LIMIT_S)
        engine = stack.enter_context(bench.loaded(GROUP, {GROUP: _saved_model(bench)}))[GROUP]
        bench.discard(GROUP)
        for peer in peers.values():
            peer.settle()

        with bench.builds.paused():
            if peers:
                with bench.report.case("against_transformers") as figures:
                    _against_transformers(figures, engine.result(), requests, peers)
            if bench.wants("llama3_sampling"):
                with bench.report.case("llama3_sampling") as figures:
                    sampled_against_greedy(bench, figures, engine.result())
            if bench.wants("held_out_batch"):
                with bench.report.case("held_out_batch") as figures:
                    bench.measure(figures, engine.result(), preset, bench.load(32, 512, 128))
            if bench.wants("held_out_prompt"):
                with bench.report.case("held_out_prompt") as figures:
                    bench.measure(figures, engine.result(), preset, bench.load(1, 2048, 32), passes=3)


def _check(bench: Bench) -> None:
    """Runs the wanted pass-or-fail cases side by side, since none is timed, and records them in the report."""

    def check(name: str) -> None:
        with bench.report.case(name) as figures:
            cases[name](bench, figures)

    cases = checks.SMALL | {"llama3_agreement": _agreement}
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check, filter(bench.wants, cases)))


def _agreement(bench: Bench, figures: Figures) -> None:
    """Checks the engine's logits against transformers', and adds the metrics to `figures`. Raises if they disagree."""
    figures["transformers_in_bfloat16"] = bench.builds.wait_for(GROUP)
    work = [f"prompts.file={bench.work / 'prompts.txt'}", "evaluate=accuracy"]
    checks.run(bench, figures, GROUP, [*_saved_model(bench), *work], compares=True)


def _mixed_requests(bench: Bench, overrides: list[str]) -> list[GenerateRequest]:
    """Returns requests of random tokens, whose input and output lengths vary but are the same in every run."""
    plan, chosen = bench.plan(overrides), random.Random(0)
    requests = []
    for _ in range(bench.scaled(_MIXED_REQUESTS)):
        input_len, output_len = chosen.randint(*_MIXED_INPUTS), chosen.randint(*_MIXED_OUTPUTS)
        requests.append(timing.random_request(plan, bench.scaled(input_len), bench.scaled(output_len)))
    return requests


def _against_transformers(
    figures: Figures, engine: Engine, requests: list[GenerateRequest], peers: dict[str, Worker]
) -> None:
    """Times the requests on the engine and on each peer. Adds the rates to `figures`, with our `ratio` to the best.

    If a peer fails, raises RuntimeError after the other figures have been added.
    """
    timing.timed(engine, requests)
    timings, _ = timing.timed(engine, requests)
    figures |= timings.counts() | timings.speed_metrics()
    ours = figures["output_tokens_per_s"]
    rates = {}
    for mode, peer in peers.items():
        try:
            figures[mode] = peer.measure()
        except RuntimeError as error:
            figures[mode] = {"error": str(error)}
            continue
        if figures[mode]["output_tokens"] != figures["output_tokens"]:
            raise RuntimeError(f"transformers' {mode} gave {figures[mode]['output_tokens']} tokens.")
        rates[mode] = figures["output_tokens"] / figures[mode]["seconds"]
    theirs = ", ".join(f"{mode} {rate:,.0f}" for mode, rate in rates.items())
    figures["summary"] = f"{ours:,.0f} tokens/s; transformers' {theirs}"
    if rates:
        figures["ratio"] = ours / max(rates.values())
        figures["summary"] = f"{figures['ratio']:.2f} times: {figures['summary']}"
    for mode in peers.keys() - rates.keys():
        raise RuntimeError(f"transformers' {mode} was not timed. {figures[mode]['error']}")
