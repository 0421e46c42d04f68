"""`evaluate.baseline` as a release gate."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.evaluation.checks import baseline
from pipeline.spec.evaluation import Baseline
from tests import tiny

UNTIMED = "evaluate.tolerances={ttft_ms:1e6,tpot_ms:1e6,output_tokens_per_s:1}"


@pytest.fixture(scope="module")
def release(llama, tmp_path_factory):
    """The settings of a run, and its folder."""
    folder = tmp_path_factory.mktemp("release")
    (folder / "text.txt").write_text(" ".join(tiny.CORPUS[:4]))
    settings = [
        llama.override,
        "generation.max_new_tokens=4",
        f"evaluate.text={folder}/text.txt",
        f"cache_dir={folder}",
    ]
    return settings, pipeline.run([*settings, f"output_dir={folder}"]).path


@pytest.fixture
def gate(release):
    """The same settings, held to the two files of that run that a project would commit."""
    settings, run = release
    Path("good").mkdir()
    for name in ("result.json", "plan.json"):
        shutil.copy(run / name, "good")
    return [*settings, "evaluate.baseline=good"]


def failed(outcome):
    return {check["metric"] for check in outcome.result["checks"] if not check["passed"]}


def test_the_same_engine_passes_and_a_less_accurate_one_does_not(cli, gate):
    same = cli(*gate, UNTIMED)
    compared = {check["metric"] for check in same.result["checks"] if "baseline" in check}
    assert compared >= {"top1_agreement", "kl", "perplexity", "ttft_ms", "peak_memory_mib"}

    worse = cli(*gate, UNTIMED, "dtype=int4", "evaluate.min_top1_agreement=0", "evaluate.max_kl=100", code=3)
    assert {"top1_agreement", "kl"} <= failed(worse) <= {"top1_agreement", "kl", "perplexity"}
    assert worse.result["status"] == "below_threshold"
    assert "FAILED" in worse.out.partition("Against the baseline")[2]


def test_a_slower_engine_fails(cli, gate):
    metrics = json.loads(Path("good/result.json").read_text())["metrics"]
    tiny.edit_json(Path("good/result.json"), metrics=metrics | {"tpot_ms": 1e-6, "output_tokens_per_s": 1e9})
    outcome = cli(*gate, "evaluate.tolerance=0.5", "evaluate.tolerances={ttft_ms:1e6}", code=3)
    assert failed(outcome) == {"tpot_ms", "output_tokens_per_s"}


@pytest.mark.parametrize(
    ("metric", "passing", "failing", "stated"),
    [
        ("perplexity", 100.9, 101.1, {}),
        ("perplexity", 1, math.nan, {}),
        ("top1_agreement", 99.1, 98.9, {}),
        ("kl", 100.009, 100.011, {}),
        ("peak_memory_mib", 109, 111, {}),
        ("task.mine.acc", 99.1, 98.9, {}),
        ("ttft_ms", 129, 131, {}),  # 20%, and twice the spread of the difference, which is 5
        ("output_tokens_per_s", 71, 69, {}),
        ("ttft_ms", 104, 106, {"ttft_ms": 0.05}),  # a stated tolerance is all that there is
        ("ttft_p99_ms", 149, 151, {"ttft_p99_ms": 0.5}),
    ],
)
def test_each_metric_has_its_direction_and_tolerance(metric, passing, failing, stated):
    timed = metric.endswith(("_ms", "_per_s"))
    before = Baseline("", {metric: 100, f"{metric}_spread": 3 * timed}, None, stated)
    for value, passed in ((passing, True), (failing, False)):
        (check,) = baseline.verdicts({metric: value, f"{metric}_spread": 4 * timed}, before, {})
        assert check.passed is passed


def test_no_amount_of_noise_excuses_half_the_throughput():
    before = Baseline("", {"output_tokens_per_s": 100, "output_tokens_per_s_spread": 1000}, None, {})
    assert [check.passed for check in baseline.verdicts({"output_tokens_per_s": 50}, before, {})] == [False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["prompts.text=Hello"], "on parity: the two differ in their prompts"),
        (["generation.max_new_tokens=5"], "generation.max_new_tokens is 5 here and 4 there"),
        (["evaluate.window=64"], "on perplexity: evaluate.window is 64 here and 1024 there"),
        (["evaluate.text=good/plan.json"], "differ in their text"),
        (["evaluate.concurrency=2"], "one is timed on a scenario"),
        (["evaluate=none", "evaluate.text=null"], "and this run does not"),
        (["evaluate.tolerances={tft_ms:1}"], "Did you mean ttft_ms?"),
        (["evaluate.tolerances={ttft_ms:1}", "evaluate.speed=false"], "does not measure speed"),
        (["evaluate.baseline=nowhere"], "is not a run"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(refusal, gate, change, cause):
    assert cause in refusal(*gate, *change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"status": "failed"}, "was not evaluated"),
        ({"metrics": {"engine_size_mib": 3}}, "was not evaluated"),
        ({"metrics": {"kl": None}}, "no finite kl"),
        ({"metrics": 3}, "damaged record"),
        ({"format_version": 99}, "later release"),
    ],
)
def test_a_baseline_that_proves_nothing_is_refused(refusal, gate, change, cause):
    tiny.edit_json(Path("good/result.json"), **change)
    assert cause in refusal(*gate)


def test_another_machine_compares_on_accuracy_only(refusal, gate, monkeypatch):
    monkeypatch.setattr("pipeline.evaluation.checks.speed.host_cores", lambda: 999)
    assert "is 999 cores of" in refusal(*gate)
    assert "Only the baseline has speed" in pipeline.plan([*gate, "evaluate.speed=false"]).notes[0]


def test_a_gate_does_not_pass_for_want_of_the_reference(refusal, gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "has parity, which cannot be checked here" in refusal(*gate)
