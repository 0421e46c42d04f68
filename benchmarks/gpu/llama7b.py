"""Llama 2 7B's shape: the plain command, and one request at a time in each dtype. A 1B model loads beside them."""

from concurrent.futures import Future

import numpy as np

from benchmarks.gpu import checks
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.builds import Build
from pipeline.api.engine import Engine

GROUP = "llama7b"
_FLOAT, _SMALL = "llama7b_float16", "held_out_1b"
_DTYPES = ("float16", "fp8", "int8", "int4")
_DISK_GB = {_FLOAT: 14, "llama7b_fp8": 7, "llama7b_int8": 7, "llama7b_int4": 4, _SMALL: 3}
_SMALL_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}  # as in Llama 3.2 1B
_SMALL_BATCH = 64
CASES = ("llama7b_command", *_DISK_GB)

_MOST_KL = 0.5  # the KL between two unrelated random models is above 1


def _engines(bench: Bench) -> dict[str, list[str]]:
    """Returns the overrides of each engine, by its case."""
    seq_len = 2 * bench.scaled(128)
    llama = [*bench.random("llama7b"), *bench.limits(1, seq_len)]
    engines = {f"llama7b_{dtype}": [*llama, f"dtype={dtype}"] for dtype in _DTYPES}
    engines[_SMALL] = [*bench.random("llama3_8b", **_SMALL_SHAPE), *bench.limits(bench.scaled(_SMALL_BATCH), seq_len)]
    return engines


def builds(bench: Bench) -> list[Build]:
    """Returns the builds of the wanted cases.

    Any 7B case brings the float16 build, which converts the checkpoint that the others start from.
    """
    wanted = set(bench.cases)
    if any(name.startswith(GROUP) for name in wanted):
        wanted.add(_FLOAT)
    engines = _engines(bench)
    return [bench.build(name, GROUP, engines[name], _DISK_GB[name]) for name in engines if name in wanted]


def run(bench: Bench) -> None:
    """Runs the wanted cases of this group, records them in the report, and then profiles them if asked to."""
    if bench.wants("llama7b_command"):  # alone, since its KV cache takes the GPU's free memory
        with bench.report.case("llama7b_command") as figures:
            bench.builds.wait_for(_FLOAT)
            checks.run(bench, figures, GROUP, bench.random("llama7b"), compares=False)

    engines = {name: overrides for name, overrides in _engines(bench).items() if bench.wants(name)}
    one = bench.load(1, 128, 128)
    with bench.loaded(GROUP, engines) as loaded, bench.builds.paused():
        for name, overrides in engines.items():
            with bench.report.case(name) as figures:
                bench.measure(figures, loaded[name].result(), overrides, one, passes=3)
                if name not in (_FLOAT, _SMALL) and _has_loaded(loaded.get(_FLOAT)):
                    figures["kl_from_float16"] = _checked_kl(loaded[_FLOAT].result(), loaded[name].result())
        if _SMALL in engines:
            with bench.report.case(f"{_SMALL}_batch") as figures:
                batch = bench.load(_SMALL_BATCH, 128, 128)
                bench.measure(figures, loaded[_SMALL].result(), engines.pop(_SMALL), batch, passes=3)
    if bench.profiles:
        bench.profile(GROUP, engines, [one])


def _has_loaded(engine: Future[Engine] | None) -> bool:
    """Returns whether the engine was asked for, and loaded without an error."""
    return engine is not None and engine.exception() is None


def _checked_kl(exact: Engine, quantized: Engine) -> float:
    """Returns the mean KL over a random text. Raises if the quantized engine is hardly the same model."""
    engine = exact.plan.engine
    text = np.random.default_rng(0).integers(engine.model.vocab_size, size=engine.limits.max_seq_len // 2).tolist()
    logits = [each.score([text], logits=True)[0].logits for each in (exact, quantized)]
    expected, got = (each - np.log(np.exp(each).sum(axis=1, keepdims=True)) for each in logits)
    kl = float((np.exp(expected) * (expected - got)).sum(axis=1).mean())
    if not kl <= _MOST_KL:
        raise RuntimeError(f"Its KL from the float16 engine is {kl:.3g}.")
    return kl
