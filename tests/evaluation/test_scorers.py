"""Each scorer's rules, the intervals, the reading of labels, and the reasoning that is left out."""

import json
import sys
from pathlib import Path

import pytest

from pipeline.errors import Failed
from pipeline.evaluation.checks import is_accuracy
from pipeline.evaluation.checks.scores.json_scorer import MAX_FIELDS, choose_fields
from pipeline.evaluation.checks.scores.scoring import ScoreTotals, confidence_interval, load_scorers
from pipeline.requests.builder import RequestBuilder
from pipeline.requests.files import read_prompts
from pipeline.spec.evaluation import ScoresPlan
from pipeline.spec.work import Generation, Label, Prompt
from pipeline.stages.runner import make_completion
from tests.problems import problems_of
from tests.requests.test_tools import HI, REASONING, SPELLINGS, files_of, model, said, turn, validator_of, written


def scores(scorer, answer, expected, **fields):
    with load_scorers(ScoresPlan((scorer,), (f"score.{scorer.rpartition(':')[2]}",), 1, **fields)) as scorers:
        return scorers.score(answer, Label("q7", expected), "Hello", 6)


@pytest.mark.parametrize(
    ("scorer", "expected", "right", "wrong"),
    [
        ("exact", " Paris", ["Paris", "\nParis "], ["paris", "Paris.", ""]),
        ("exact", ["a", 7, True], ["a", "7", "true"], ["007", "True", '["a", 7, true]']),
        ("exact", "007", ["007"], ["7"]),
        ("exact", 0, ["0"], ["", "false"]),
        ("exact", 19.9, ["19.90", "19.9"], ["$19.90", '"19.9"', "19"]),
        ("exact", 42.0, ["42"], ["42.", "true"]),
        ("exact", {"a": 1, "b": 2}, ['{"b":2,"a":1}'], ['{"a":1}', '```{"a":1,"b":2}```']),
        ("exact", "cafe\u0301\r\nau lait", ["caf\u00e9\nau lait"], ["cafe\nau lait"]),
        ("contains", 42.0, ["It is 42."], ["4.2"]),
        ("number", 0.75, ["3/4", "It is 3 / 4.", r"$\frac{3}{4}$", "6/8"], ["-3/4", "1 3/4", "3/0", "75%"]),
        ("number", "-3/2", ["-1.5", "-1 1/2", r"-\dfrac{3}{2}", r"\frac{-3}{2}"], ["2", "3/2"]),
        ("number", 10, ["5-3 is 10", "10%.", "top-10"], ["5-10", "5\u201310", "$5-$10", "5%-10%", "10-12", "3/10"]),
        ("number", 10, [r"\approx10"], ["2024-01-10", "1/2/10", "3:10", "2^10", "2^{10}", "1.2.10", "A10"]),
        ("number", 25, ["25 m^2", "25 kg of CO2.", "25 m/s^{-2}", "25km", "答案是25。"], ["25^2"]),
        ("number", -5, ["答案是-5", "\u20135", "$-5"], ["5-5"]),
        ("contains", ["Paris", "Lyon"], ["It is Lyon."], ["", "Nice"]),
        ("number", 1234.5, ["3 of them cost $1,234.50.", "1.2345e3", r"\boxed{1{,}234.5}"], ["1234.5 or 2", "-1234.5"]),
        ("number", "-5", ["x = -5", "\u22125", "-$5", "**-5.0**"], ["3-5", "5", "- 5", "none"]),
        ("number", 0.1, ["0.10", "about .1", "+0.1"], ["0.10000000000000001", "1", "so...1"]),
        ("number", 2**70 + 1, [f"{2**70 + 1:,}"], [str(2**70)]),
        ("number", ["50%", 3], ["50", "1,2,3", "It is 3."], ["0.5", "1e99999999999999999999"]),
        ("json", {"a": 1, "b": [True]}, ['{"b":[true],"a":1.0}'], ['{"a":true,"b":[true]}', '{"a":1,"b":[1]}', "{"]),
        ("json", '{"a": "```"}', ['Here:\n```json\n{"a":"```"}\n```'], ['{"a":"```","b":1}', "[" * 100_000]),
        ("json", "null", ["null"], ["", "nothing", "NaN"]),
        ("json", [{"a": 1}, {"a": 2}], ['{"a":2}', '[{"a":1},{"a":2}]'], ['[{"a":2},{"a":1}]']),
        ("json", [], ["[]"], ["", "{}"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_right(scorer, expected, right, wrong):
    given = [scores(scorer, answer, expected)[f"score.{scorer}"] for answer in (*right, *wrong)]
    assert given == [1] * len(right) + [0] * len(wrong)


def test_where_every_label_is_a_list_one_item_is_not_the_answer():
    assert scores("json", '{"a":1}', [{"a": 1}, {"a": 2}], lists_are_answers=True) == {"score.json": 0}
    assert scores("json", '{"a":1}', ['{"a": 1}', '{"a": 2}'], lists_are_answers=True) == {"score.json": 1}


def test_fields_are_bounded_and_never_taken_for_a_count_or_a_spread():
    label = dict.fromkeys(["item", "item_count", "item__count", "item__low", "price_spread", "a.b=c"])
    fields, num_left_out = choose_fields([[label]])
    assert num_left_out == 1
    totals = ScoreTotals()
    totals.add(scores("json", '{"item": null}', label, json_fields=fields))
    accuracies = {name: value for name, value in totals.metrics().items() if is_accuracy(name)}
    assert accuracies == dict.fromkeys(["score.json", *fields.values()], 0) | {"score.json.item": 1}
    assert len(choose_fields([[{str(number): 1}] for number in range(100)])[0]) == MAX_FIELDS


@pytest.mark.long
def test_intervals_equal_scipys():
    stats = pytest.importorskip("scipy.stats")
    for num_right, count in [(0, 1), (14, 16), (16, 16), (500, 2000)]:
        wilson = stats.binomtest(num_right, count).proportion_ci(method="wilson")
        assert confidence_interval([1] * num_right + [0] * (count - num_right)) == pytest.approx(
            tuple(wilson), abs=1e-6
        )
    for count in (2, 3, 4, 5, 6, 7, 40):
        values = [number - (count - 1) / 2 for number in range(count)]
        student = stats.ttest_1samp(values, 0).confidence_interval()
        assert confidence_interval(values) == pytest.approx(tuple(student), rel=1e-3)
    assert confidence_interval([0.5]) is None


@pytest.mark.parametrize(
    "body", ["return float('nan')", "return None", "return '1'", "return 10**999", "raise SystemExit"]
)
def test_a_scorer_that_gives_no_number_fails_on_its_row(body):
    Path("mine.py").write_text(f"def f(answer, expected):\n    {body}")
    path_before = list(sys.path)
    with pytest.raises(Failed, match=r"prompt 7 \(id q7\)"):
        scores("mine.py:f", "a", "a")
    assert sys.path == path_before


def test_what_a_scorers_subprocess_prints_stays_out_of_standard_output(capfd):
    Path("mine.py").write_text("import os\ndef f(answer, expected): return os.system('echo noise')")
    scores("mine.py:f", "a", "a")
    assert tuple(capfd.readouterr()) == ("", "noise\n")


def test_labels_are_read_from_each_format():
    Path("p.csv").write_text('ID;Question;Text\n01;Agent?;007\n02;Who?;"a;b"\n')
    given = read_prompts("p.csv", "auto", None, label_column="text")
    assert given.prompts == ["Agent?", "Who?"]
    assert given.labels == [Label("01", "007"), Label("02", "a;b")]

    rows = [{"prompt": "A", "Expected": False, "n": 2**70}, "B", {"prompt": "C", "expected": float("nan")}]
    Path("p.json").write_text(json.dumps({"data": rows}))
    assert read_prompts("p.json", "auto", None).labels == [Label(None, False, {"n": 2**70}), Label(), Label()]

    Path("p.json").write_text('{"prompt": ["A", "B"], "expected": ["x", "y"]}')
    assert problems_of(read_prompts, "p.json", "auto", None)

    for row in ('{"prompt": "A", "expected": "\\ud800"}', '{"prompt": "A", "Expected": 1, "EXPECTED": 2}'):
        Path("p.jsonl").write_text(row)
        assert problems_of(read_prompts, "p.jsonl", "auto", None)


@pytest.mark.long
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", REASONING)
def test_what_is_scored_is_the_content_that_a_server_gives(name, spelling):
    words, _ = model(name, spelling)
    thought = "It is not five. Result: perhaps nine, or perhaps it is not nine at all."
    whole = written(name, reasoning_content=thought, content="Four.Result: five")
    opening = whole.partition(thought)[0]
    cases = [("", 400, (), "Four.Result: five"), ("", 400, ("Result:",), "Four.")]
    cases.append(("", len(words.encode(opening)) + 4, (), ""))  # cut off while reasoning
    if name == "thinking":
        cases.append((opening, 400, (), "Four.Result: five"))  # the template opens the reasoning

    for prefill, max_new_tokens, stop, content in cases:
        served = turn(name, spelling, (), prefill=prefill, stop=stop)
        generation = Generation(max_new_tokens, stop=stop)
        prompt = Prompt(HI, served.request.token_ids, templated=True)
        builder = RequestBuilder(validator_of(files_of(name, spelling)))
        request = builder.request(prompt, generation)
        _, output = said(served._replace(request=request), name, spelling, whole.removeprefix(prefill))
        assert builder.content(prompt, generation, make_completion(0, prompt, output)) == content
