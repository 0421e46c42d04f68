"""Scoring a run's own answers, through the command. tests/evaluation/test_scorers.py has each scorer's rules."""

import json
from pathlib import Path

import pytest

import pipeline
from pipeline.api.replay import replay
from pipeline.launch.ranks import Ranks
from pipeline.stages.shareable import ShareableRecord
from pipeline.store.runs import StoredRun
from tests import tiny
from tests.problems import find_problem, only_problem, problems_of

QUICK = ("prompts.file=rows.jsonl", "evaluate.parity=false", "evaluate.speed=false")
ANSWER = {"team": "shipping", "order": 7}
ROWS = [
    {"id": "a", "prompt": "The first", "expected": {"order": 7.0, "team": "shipping"}, "weight": 1},
    {"id": "b", "prompt": "The second", "expected": {"order": 7, "team": "confidential-refunds"}, "weight": 2},
    {"id": 3, "prompt": "The third", "expected": [{"order": 8, "team": "x"}, ANSWER], "weight": 6},
]


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def labelled(*labels):
    write_rows({"prompt": f"Question {number}", "expected": label} for number, label in enumerate(labels))


def conditions(llama, *settings):
    return pipeline.plan([llama.override, *QUICK, *settings]).evaluation.conditions["scores"]


@pytest.mark.long
def test_answers_are_scored_recorded_and_replayed(cli, llama):
    write_rows(ROWS)
    Path("schema.json").write_text(json.dumps({"const": ANSWER}))  # so the answers are known
    Path("mine.py").write_text("def weigh(answer, expected, row):\n    print('noise')\n    return row['weight']\n")
    outcome = cli(llama.override, *QUICK, "generation.json_schema=schema.json", "evaluate.scorers=[json,mine.py:weigh]")

    metrics = outcome.result["metrics"]
    expected = {"score.json": 2 / 3, "score.json.team": 2 / 3, "score.json.order": 1, "score.weigh": 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert {metrics[f"{name}__count"] for name in expected} == {3}
    assert [(row["id"], row["expected"]) for row in outcome.rows] == [(row["id"], row["expected"]) for row in ROWS]
    assert [row["scores"]["score.json"] for row in outcome.rows] == [1, 0, 1]
    assert "prompt 2 (id b)" in outcome.out
    assert "confidential-refunds" in outcome.out
    assert "noise" not in outcome.out

    run = StoredRun(Path("outputs/latest").resolve())
    shared = ShareableRecord(run.path, with_answers=False).files()
    assert b"confidential" not in b"".join(shared.values())

    relabelled = replay(run.path, ["evaluate.expected=weight", "evaluate.scorers=number"])
    assert [row.expected for row in relabelled.run.generations] == [1, 2, 6]
    assert relabelled.differences.keys() & {"prompts", "labelled rows"} == {"labelled rows"}

    Path("rows.jsonl").unlink()
    assert cli("replay", run.path).rows == outcome.rows
    rows = list(run.read_scored_rows())
    assert [row.id for row in rows] == ["a", "b", 3]
    run.generations_file.unlink()  # as in a baseline
    assert list(run.read_scored_rows()) == rows

    run.prompts_file.write_text(run.prompts_file.read_text().replace("confidential-refunds", "shipping"))
    assert "labels" in cli("replay", run.path, code=2).err


@pytest.mark.long
def test_a_scorer_that_raises_names_the_row_and_resuming_generates_nothing(cli, llama, monkeypatch):
    write_rows(ROWS)
    Path("mine.py").write_text(
        "from helper import DIVISOR\ndef f(a, e, row):\n    return 1 / (row['weight'] - DIVISOR)"
    )
    Path("helper.py").write_text("DIVISOR = 2")
    failed = cli(llama.override, *QUICK, "generation.max_new_tokens=2", "evaluate.scorers=mine.py:f", code=1)
    assert "prompt 2 (id b): ZeroDivisionError" in " ".join(failed.err.split())
    assert failed.result["status"] == "failed"
    answers = [row["token_ids"] for row in failed.rows]
    assert len(answers) == 3

    sent = []
    send = Ranks.answers

    def record_and_send(ranks, requests):
        requests = list(requests)
        sent.extend(list(request.token_ids) for request in requests)
        return send(ranks, requests)

    monkeypatch.setattr(Ranks, "answers", record_and_send)
    Path("helper.py").write_text("DIVISOR = 0.0")
    resumed = cli("resume", "outputs/latest")
    assert resumed.result["metrics"]["score.f"] == pytest.approx((1 + 1 / 2 + 1 / 6) / 3)
    assert [row["token_ids"] for row in resumed.rows] == answers
    assert not [row for row in resumed.rows if row["prompt_token_ids"] in sent]
    assert "generation.max_new_tokens=2 cut off 2 of 2" in resumed.out


@pytest.mark.long
@pytest.mark.parametrize("statement", ["def f(answer, expected): raise KeyError(TEXT)", "f = {}[TEXT]"])
def test_a_scorers_message_is_shown_and_never_shared(cli, llama, statement):
    write_rows([{"id": "z9q", "prompt": "Hello", "expected": 4}])
    Path("mine.py").write_text(f"TEXT = 'x7y'\n{statement}")  # too short to be recognized as a quote
    failed = cli(llama.override, *QUICK, "generation.max_new_tokens=1", "evaluate.scorers=mine.py:f", code=1)
    assert "x7y" in failed.err
    for with_answers in (False, True):
        record = ShareableRecord(Path("outputs/latest").resolve(), with_answers=with_answers)
        for shared in (record.message(failed.result["error"]), b"".join(record.files().values()).decode()):
            assert "mine.py:f raised KeyError" in shared
            assert "x7y" not in shared
            assert "z9q" not in shared


@pytest.mark.long
def test_labels_change_the_conditions_and_nothing_that_the_model_gets(llama):
    write_rows([{"prompt": "Hello"}])
    plain = pipeline.plan([llama.override, *QUICK])
    write_rows([{"prompt": "Hello", "context": "yes"}])  # this column would otherwise be joined to the prompt
    scored = pipeline.plan([llama.override, *QUICK, "evaluate.expected=context"])
    assert not plain.evaluation.scores
    assert scored.evaluation.scores.metrics == ("score.exact",)
    assert scored.prompts[0].prompt_input == plain.prompts[0].prompt_input
    assert scored.stages["build"].key == plain.stages["build"].key

    write_rows(ROWS)
    Path("mine.py").write_text("import helper\ndef f(answer, expected): return True")
    Path("helper.py").write_text("A = 1")
    scorers = "evaluate.scorers=exact,mine.py:f"
    before = conditions(llama, scorers)
    write_rows(reversed(ROWS))
    assert conditions(llama, scorers) == before
    assert conditions(llama) != before
    Path("helper.py").write_text("A = 2")
    edited = conditions(llama, scorers)
    assert edited != before
    write_rows([*ROWS[:2], ROWS[2] | {"expected": "other"}])
    assert conditions(llama, scorers) != edited


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "is_scored"),
    [("evaluate=none", False), ("evaluate=speed", False), ("model.weights=random", False), ("evaluate=accuracy", True)],
)
def test_which_runs_score(llama, setting, is_scored):
    labelled("yes")
    plan = pipeline.plan([llama.override, "prompts.file=rows.jsonl", setting])
    assert bool(plan.evaluation.scores) == is_scored


@pytest.mark.long
@pytest.mark.parametrize(
    ("scorer", "bad_label"),
    [
        ("exact", None),
        ("contains", " "),
        ("contains", ["a", ""]),
        ("exact", []),
        ("number", "1,5"),
        ("json", "{'a': 1}"),
    ],
)
def test_a_row_without_a_usable_label_is_refused(refused, llama, scorer, bad_label):
    labelled("1", bad_label)
    problems = refused(llama.override, *QUICK, f"evaluate.scorers={scorer}")
    assert "prompt 2" in only_problem(problems, value=1).cause
    assert not pipeline.plan([llama.override, *QUICK, "evaluate.scorers=[]"]).evaluation.scores


@pytest.mark.long
def test_a_chat_that_ends_with_its_label_is_refused(refused, own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    write_rows([{"messages": chat, "expected": 4}, {"messages": chat[:1], "expected": 4}])
    only_problem(refused(own_llama.override, *QUICK), value=1)


@pytest.mark.long
def test_missing_labels_and_bad_scorers_are_refused(llama):
    def problems(*settings):
        return problems_of(pipeline.plan, [llama.override, *QUICK, *settings])

    write_rows([{"prompt": "Hello", "answer": "yes"}])
    only_problem(problems("evaluate.expected=anwser"), key="evaluate.expected", fixes=[{"evaluate.expected": "answer"}])
    only_problem(problems("evaluate.scorers=contains"), key="evaluate.scorers")
    assert problems("evaluate.expected=prompt")
    unscored = pipeline.plan([llama.override, *QUICK, "evaluate.scorers=exact"])  # as a run's config.yaml has it
    assert any("evaluate.expected=answer" in note for note in unscored.notes)

    labelled("yes")
    find_problem(problems("evaluate.scorers=exatc"), fixes=[{"evaluate.scorers": ["exact"]}])
    Path("a.py").write_text("raise SystemExit\ndef f(a, e): ...\ndef one(a): ...\ndef exact(a, e): ...")
    Path("b.py").write_text("def f(a, e): ...")
    Path("broken.py").write_text("def f(:")
    for scorers in (
        "a.py",
        "a.py:g",
        "a.py:one",
        "a.py:exact",
        "a.py:f,b.py:f",
        "broken.py:f",
        "gone.py:f",
        "json,json",
    ):
        find_problem(problems(f"evaluate.scorers={scorers}"), key="evaluate.scorers")
    assert conditions(llama, "evaluate.scorers=a.py:f")  # planning does not run the file


@pytest.mark.long
def test_a_recipe_finds_its_scorer_beside_itself(llama):
    labelled("yes")
    Path("team").mkdir()
    Path("team/mine.py").write_text("def f(answer, expected): return True")
    Path("team/recipe.yaml").write_text("evaluate:\n  scorers: [exact, 'mine.py:f']\n")
    plan = pipeline.plan([llama.override, *QUICK, "recipe=team/recipe.yaml"])
    assert plan.evaluation.scores.scorers == ("exact", f"{Path('team/mine.py').resolve()}:f")
