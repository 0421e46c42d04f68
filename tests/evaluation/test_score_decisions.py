"""Scores in the choice of a winner, in the release gate and in a tracker. tests/verify has them on an endpoint."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import pipeline
from pipeline.api.sweeps import report
from pipeline.evaluation.checks.scores.paired import lowest_passing_score, paired_p_value
from pipeline.report.choice import objective_value
from pipeline.tracking.entries import run_entries, sweep_entries
from tests import tiny
from tests.problems import find_problem, only_problem

QUICK = ("evaluate.parity=false", "evaluate.speed=false", "generation.max_new_tokens=2")
SMALLEST = "select.objective=engine_size_mib"
# The rows that are wrong are in the environment, so they can change while the scorer's file stays the same.
SCORER = "import os\ndef mine(answer, expected):\n    return expected not in os.environ.get('WRONG', '').split()\n"


@pytest.mark.parametrize(("fixed", "broke"), [(0, 1), (0, 5), (0, 6), (3, 3), (2, 11), (4900, 5100)])
def test_right_and_wrong_get_mcnemars_exact_test(fixed, broke):
    expected = stats.binomtest(fixed, fixed + broke).pvalue
    assert paired_p_value([1.0] * fixed + [-1.0] * broke + [0.0] * 7) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "error"), [(9, 1e-9), (60, 0.02)])
def test_graded_scores_get_a_permutation_test(count, error):
    differences = np.random.default_rng(0).normal(0.1, 1, count).round(1)
    expected = stats.permutation_test((differences,), np.sum, permutation_type="samples", random_state=0).pvalue
    assert paired_p_value(list(differences)) == pytest.approx(expected, abs=error)


@pytest.mark.parametrize(
    ("before", "after", "tolerance", "by_chance", "passes"),
    [
        (1, 15 / 16, None, True, False),
        (1, 0.985, None, True, True),
        (1, 0.985, None, False, False),
        (0.8, 0.7, 0.125, False, True),
        (1, 0.999, 0, True, False),
        (-2, -2.01, None, False, True),
    ],
)
def test_chance_at_most_doubles_the_default_tolerance(before, after, tolerance, by_chance, passes):
    assert (after >= lowest_passing_score("score.exact", before, tolerance, is_within_chance=by_chance)) == passes


@pytest.fixture(scope="module")
def settings(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    rows = [{"id": f"private-{n}", "prompt": f"Question {n}", "expected": f"secret{n}"} for n in range(16)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "mine.py").write_text(SCORER)
    files = (f"prompts.file={folder}/rows.jsonl", f"evaluate.scorers={folder}/mine.py:mine")
    return [llama.override, *QUICK, *files, f"cache_dir={folder}/cache"]


@pytest.fixture(scope="module")
def perfect(settings, tmp_path_factory):
    return pipeline.run([*settings, f"output_dir={tmp_path_factory.mktemp('perfect')}"]).path


@pytest.fixture
def record(perfect):
    """Makes a copy of a real record that has these figures, and in which these rows are wrong."""

    def make(name, wrong, **metrics):
        folder = Path(shutil.copytree(perfect, name))
        rows = [json.loads(line) for line in (folder / "generations.jsonl").read_bytes().splitlines()]
        for index in wrong:
            rows[index]["scores"]["score.mine"] = 0
        (folder / "generations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        metrics |= {"score.mine": 1 - len(wrong) / 16, "score.mine__count": 16}
        tiny.edit_json(folder / "result.json", metrics=metrics)
        return folder

    return make


@pytest.mark.long
@pytest.mark.parametrize(
    ("num_wrong", "kl", "select", "best", "is_undecided"),
    [
        (2, 0.13, [], "int8", True),  # so few rows cannot clear it, and KL excludes it
        (2, 0.01, [], "int4", True),
        (5, 0.01, [], "int8", True),  # within chance, but too large a loss to excuse
        (6, 0.01, [], "int8", False),
        (6, 0.13, ["select.max.kl=0.2"], "int8", False),
        (6, 0.13, ["select.min.score.mine=0.6"], "int4", False),
        (2, 0.01, ["select.min.score.mine=1"], "int8", True),
    ],
)
def test_the_winner_is_no_worse_than_the_most_accurate(record, num_wrong, kl, select, best, is_undecided):
    runs = [
        record("float32", [], engine_size_mib=600, kl=0),
        record("int8", [], engine_size_mib=250, kl=0.005),
        record("int4", range(num_wrong), engine_size_mib=200, kl=kl),
    ]
    compared = report(runs, [SMALLEST, *select])
    assert compared.best.path.name == best
    assert [gap.row.path.name for gap in compared.choice.undecided] == (["int4"] if is_undecided else [])
    assert any("too small" in sentence for sentence in compared.verdict) == is_undecided
    assert (objective_value(compared.rows[2], compared.select, compared.rows) == math.inf) == (best != "int4")


@pytest.mark.long
def test_a_score_as_the_objective_and_the_rows_that_changed(cli, record):
    runs = [record("old", [0, 1]), record("new", [5]), record("bad", range(12))]
    said = json.loads(cli("report", *runs, "select.objective=score.mine", "--json").out)
    assert (said["best"], said["ties"]) == (2, [1])
    change = said["score_changes"][0]
    assert (change["run"], change["against"]) == (2, 1)
    assert [row["id"] for row in change["fixed"]] == ["private-0", "private-1"]
    assert [row["id"] for row in change["broke"]] == ["private-5"]
    assert "prompt 6 (id private-5)" in cli("report", *runs[:2]).out

    plan = json.loads((runs[1] / "plan.json").read_text())
    plan["evaluation"]["conditions"]["scores"]["file mine.py"] = "edited"
    edited = record("edited", [5])
    (edited / "plan.json").write_text(json.dumps(plan))
    compared = report([runs[0], edited], ["select.objective=score.mine"])
    assert compared.choice.has_unlike_scores
    assert json.loads(compared.to_json())["score_changes"] == []


@pytest.mark.long
def test_a_large_loss_that_chance_could_explain_is_no_tie(record):
    compared = report([record("old", []), record("new", range(5))], ["select.objective=score.mine"])
    assert not compared.choice.ties
    assert compared.headline.endswith("gets 11 of 16 right, but so few rows cannot tell them apart")


@pytest.mark.long
def test_the_winner_is_exported_though_another_point_fails_its_checks(cli, settings):
    checked = [word for word in settings if word != "evaluate.parity=false"]
    cli("-m", *checked, SMALLEST, "dtype=float32,int4", "evaluate.max_kl=0.0001", code=3)
    ((row, reason),) = report([Path("outputs/latest")]).exclusion_reasons
    assert row.swept == {"dtype": "int4"}
    assert "kl" in reason
    cli("export", "outputs/latest", "serve.export_dir=deployment")
    assert json.loads(Path("deployment/export.json").read_text())["run"].endswith("/001")


@pytest.mark.long
def test_a_score_that_no_point_plans_is_refused_with_those_that_exist(refused, settings):
    problem = only_problem(
        refused("plan", "-m", *settings, SMALLEST, "select.min.score.exact=0.9"), value="score.exact"
    )
    assert "score.mine" in problem.advice
    only_problem(refused("-m", *settings, "evaluate.scorers=[]", "select.objective=score.mine"), value="score.mine")


@pytest.mark.long
def test_the_gate_fails_a_loss_on_few_rows_and_names_them(cli, refused, settings, perfect, monkeypatch):
    Path("baseline").mkdir()
    for name in ("result.json", "plan.json"):
        shutil.copy(perfect / name, "baseline")
    gated = [*settings, "evaluate.baseline=baseline"]
    assert cli(*gated, "generation.max_new_tokens=3").result["status"] == "ok"  # the labels judge the other answers

    monkeypatch.setenv("WRONG", "secret4")
    failed = cli(*gated, code=3)
    assert [check["metric"] for check in failed.result["checks"] if not check["passed"]] == ["score.mine"]
    assert "prompt 5 (id private-4)" in failed.out.partition("Against the baseline")[2]
    cli(*gated, "evaluate.tolerances.score.mine=0.0625")

    Path("mine.py").write_text("def mine(answer, expected): return True")
    find_problem(refused(*gated, "evaluate.scorers=mine.py:mine"), key="evaluate.baseline")
    rows = (perfect / "prompts.jsonl").read_text()
    Path("relabelled.jsonl").write_text(rows.replace("secret4", "other"))
    find_problem(refused(*gated, "prompts.file=relabelled.jsonl"), key="evaluate.baseline")


@pytest.mark.long
def test_a_baseline_that_scores_nothing_cannot_judge_other_weights(settings, own_llama):
    wrong = [*settings, "evaluate.scorers=exact"]
    baseline = pipeline.run(wrong)
    assert baseline.metrics["score.exact"] == 0
    tiny.edit_json(own_llama.path / "config.json", rms_norm_eps=0.5)
    plan = pipeline.plan([*wrong, own_llama.override, f"evaluate.baseline={baseline.path}"])
    assert plan.evaluation.baseline.max_changed_answers == 0


@pytest.mark.long
def test_a_tracker_gets_the_scores_and_no_label_or_id(record, tmp_path):
    runs = [record("old", [], engine_size_mib=2), record("new", [5], engine_size_mib=1)]
    for name in ("sweep", "run"):
        (tmp_path / name).mkdir()
    entries = sweep_entries(report(runs, [SMALLEST]), tmp_path / "sweep", with_answers=False)
    entries += run_entries(runs[0], tmp_path / "run", with_answers=False)
    assert [entry.metrics["score.mine"] for entry in entries] == [15 / 16, 1, 15 / 16, 1]
    sent = repr(entries) + "".join(Path(file).read_text() for entry in entries for file in entry.files)
    assert "private-" not in sent
    assert "secret5" not in sent
