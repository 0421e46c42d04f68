"""`evaluate.baseline` as a release gate."""

import json
import math
import shutil
import statistics
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.evaluation.checks import baseline
from pipeline.evaluation.checks.baseline import answers
from pipeline.spec.evaluation import BaselinePlan
from pipeline.spec.record import Completion
from pipeline.spec.work import Prompt
from pipeline.store.runs import kept_answers
from pipeline.text import escape_control_chars
from tests import tiny
from tests.models.test_adapters import adapt
from tests.problems import only_problem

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


@pytest.mark.long
def test_the_same_engine_passes_and_a_less_accurate_one_does_not(cli, gate):
    same = cli(*gate, UNTIMED)
    compared = {check["metric"] for check in same.result["checks"] if "baseline" in check}
    assert compared >= {"top1_agreement", "kl", "perplexity", "ttft_ms", "peak_memory_mib"}
    assert same.result["metrics"]["changed_answers"] == 0

    worse = cli(*gate, UNTIMED, "dtype=int4", "evaluate.min_top1_agreement=0", "evaluate.max_kl=100", code=3)
    assert {"top1_agreement", "kl"} <= failed(worse) <= {"top1_agreement", "kl", "perplexity"}
    assert worse.result["status"] == "below_threshold"
    assert "FAILED" in worse.out.partition("Against the baseline")[2]
    # The weights are the same, so agreement is the judge, and the answers are only shown.
    assert worse.result["metrics"]["changed_answers"] > 0


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """The settings of a fine-tune whose adapter was zeroed, and its run from before that."""
    folder = tmp_path_factory.mktemp("tuned")
    model = adapt(llama, folder / "adapter", target_modules="all-linear")
    file = shutil.copytree(model.path, folder / "zeroed") / "adapter_model.safetensors"
    save_file({name: 0 * weight for name, weight in load_file(file).items()}, file)
    settings = [llama.override, "generation.max_new_tokens=6", "evaluate=accuracy", f"cache_dir={folder}"]
    run = pipeline.run([*settings, f"model.adapter={model.path}", f"output_dir={folder}"])
    return [*settings, f"model.adapter={file.parent}", "evaluate.baseline=good"], run


@pytest.fixture
def zeroed(tuned):
    Path("good").mkdir()
    for name in ("result.json", "plan.json"):
        shutil.copy(tuned[1].path / name, "good")
    return tuned[0]


def test_a_fine_tune_that_lost_its_adapter_fails_and_shows_what_changed(cli, llama, tuned, zeroed):
    before = tuned[1].generations
    changed = [row for row in before if llama.generate(row.prompt_token_ids, 6) != row.token_ids]
    outcome = cli(*zeroed, code=3)
    assert failed(outcome) == {"changed_answers"}
    assert outcome.result["metrics"]["changed_answers"] == len(changed) / 3
    shown = outcome.out.partition("Against the baseline")[2]
    assert f"{len(changed)} of 3 answers" in shown
    for label, text in (("was", changed[0].text), ("now", outcome.rows[changed[0].index]["text"])):
        assert f"  {label:10}{escape_control_chars(text.replace(chr(10), chr(92) + 'n')).rstrip()}\n" in shown
    assert "evaluate.tolerances.changed_answers=1" in shown
    assert not failed(cli(*zeroed, "evaluate.tolerances.changed_answers=1"))


def test_other_weights_of_the_same_shape_are_judged_by_a_score_or_else_by_their_answers(cli, gate, tmp_path):
    other = [*gate, tiny.native(tmp_path / "other", "llama", seed=1).override]

    def bound(*words):
        return pipeline.plan(words).evaluation.baseline.max_changed_answers

    assert failed(cli(*other, "evaluate.text=null", "evaluate.speed=false", code=3)) == {"changed_answers"}
    assert bound(*other) is None  # both measure perplexity
    assert bound(*other, "evaluate.text=null", "evaluate.tolerance=0.4") == 0.4
    assert bound(*gate, "evaluate.text=null", "dtype=int8") is None
    assert bound(*gate, "dtype=int8", "evaluate.tolerances.changed_answers=0.1") == 0.1


def test_a_baseline_with_no_answers_says_so_until_it_is_given_them(refusal, tuned, zeroed):
    """As the first release wrote one."""
    kept = pipeline.plan(zeroed).evaluation.baseline.answers
    tiny.edit_json(Path("good/result.json"), answers=[])
    assert "Copy its run's generations.jsonl" in pipeline.plan(zeroed).evaluation.skipped["answers"]
    assert "holds no answers" in refusal(*zeroed, "evaluate.tolerances.changed_answers=0")

    rows = Path(shutil.copy(tuned[1].path / "generations.jsonl", "good"))
    evaluation = pipeline.plan(zeroed).evaluation
    assert (evaluation.baseline.answers, evaluation.baseline.max_changed_answers, evaluation.skipped) == (kept, 0, {})
    rows.write_bytes(b"".join(rows.read_bytes().splitlines(keepends=True)[:2]))
    assert "it holds 2 of 3 answers" in refusal(*zeroed)


def test_answers_are_matched_by_their_prompts_and_shown_where_they_part():
    def kept(*rows):
        return kept_answers(Completion(0, prompt, (), tuple(text.encode()), text, "stop") for prompt, text in rows)

    was, now = (
        kept(("a", "same"), ("b", "x" * 500 + "left")),
        kept(("new", ""), ("b", "x" * 500 + "right"), ("a", "same")),
    )
    pairs = answers.pair_answers(was, now)
    assert [(pair.position, pair.changed) for pair in pairs] == [(1, True), (2, False)]
    lines = answers.changed_answer_lines(pairs, [Prompt(text, ()) for text in ("new", "b", "a")])
    assert [line[:2] for line in lines] == [
        ("prompt 2", "b"),
        ("was", f"… {'x' * 40}left"),
        ("now", f"… {'x' * 40}right"),
    ]


def passes(name, ours, theirs, **stated):
    (check,) = [
        each
        for each in baseline.baseline_verdicts(ours, BaselinePlan("", theirs, None, stated), {})
        if each.metric == name
    ]
    return check.passed


@pytest.mark.parametrize(
    ("before", "now", "positions", "passed"),
    [(97, 96, 100, True), (98, 97, 98, True), (20, 19, 20, True), (97, 85, 100, False), (9700, 9500, 10_000, False)],
)
def test_agreement_may_fall_by_the_noise_of_its_sample(before, now, positions, passed):
    ours, theirs = ({"top1_agreement": n / positions, "compared_positions": positions} for n in (now, before))
    assert passes("top1_agreement", ours, theirs) is passed
    assert not passes("top1_agreement", ours, theirs, top1_agreement=0.01)


def test_kl_may_rise_by_the_baselines_noise_and_not_by_its_own():
    assert passes("kl", {"kl": 0.16}, {"kl": 0.13, "kl_stderr": 0.015})
    assert not passes("kl", {"kl": 0.30, "kl_stderr": 1}, {"kl": 0.13, "kl_stderr": 0.015})


@pytest.mark.parametrize(
    ("before", "now", "passed"), [(50, 49, True), (35, 34, True), (50, 47, False), (35, 30, False)]
)
def test_a_task_may_lose_one_document_of_fifty_but_not_several(before, now, passed):
    def scored(right):
        marks = [1] * right + [0] * (50 - right)
        return {"task.t.acc": statistics.mean(marks), "task.t.acc_stderr": statistics.stdev(marks) / math.sqrt(50)}

    assert passes("task.t.acc", scored(now), scored(before)) is passed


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
    before = BaselinePlan("", {metric: 100, f"{metric}_spread": 3 * timed}, None, stated)
    for value, passed in ((passing, True), (failing, False)):
        (check,) = baseline.baseline_verdicts({metric: value, f"{metric}_spread": 4 * timed}, before, {})
        assert check.passed is passed


def test_no_amount_of_noise_excuses_half_the_throughput():
    before = BaselinePlan("", {"output_tokens_per_s": 100, "output_tokens_per_s_spread": 1000}, None, {})
    assert [check.passed for check in baseline.baseline_verdicts({"output_tokens_per_s": 50}, before, {})] == [False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["prompts.text=Hello"], "on parity: the two differ in their prompts"),
        (["generation.max_new_tokens=5"], "generation.max_new_tokens is 5 here and 4 in the baseline"),
        (["evaluate.window=64"], "on perplexity: evaluate.window is 64 here and 1024 in the baseline"),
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


def test_another_machine_compares_on_accuracy_only(refused, gate, monkeypatch):
    monkeypatch.setattr("pipeline.evaluation.checks.speed.host_cores", lambda: 999)
    problem = only_problem(refused(*gate), key="evaluate.baseline", fixes=[{"evaluate.speed": False}])
    assert "999 cores" in problem.cause
    assert "Only the baseline has speed" in pipeline.plan([*gate, "evaluate.speed=false"]).notes[0]


def test_a_gate_does_not_pass_for_want_of_the_reference(refusal, gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "has parity, which cannot be checked here" in refusal(*gate)
