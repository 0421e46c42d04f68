"""A report for someone who never used the tool: its first sentence, its facts, its answers and its prices."""

import json
from datetime import date
from pathlib import Path

import pytest

import pipeline
from pipeline.api.sweeps import report
from pipeline.errors import Refused
from tests import tiny
from tests.api.test_sweeps import summary
from tests.report.browser import in_chromium

SIZE = "select.objective=engine_size_mib"
LOAD = [
    "model=llama3_8b",
    "backend=tensorrt",
    "evaluate.input_len=100",
    "evaluate.output_len=50",
    "evaluate.arrival_rate=1",
]
PRICES = "hardware.price_per_hour"


@pytest.fixture
def point(record):
    """Makes the record of a run that was given a dtype, and has these figures."""

    def make(dtype, **figures):
        folder = record(dtype, **figures)
        tiny.edit_json(folder / "result.json", command=["pipeline", "model=/home/me/llama", f"dtype={dtype}"])
        return folder

    return make


@pytest.fixture
def labelled(point):
    """Makes a run on labelled rows. Its answer to row N is "yes N" where `scores` has a 1, and otherwise "no N"."""

    def make(dtype, scores, **figures):
        mean = sum(scores) / len(scores)
        counted = {"": mean, "__count": len(scores), "__low": mean * 0.8, "__high": min(1, mean * 1.2)}
        folder = point(dtype, **{f"score.exact{suffix}": value for suffix, value in counted.items()}, **figures)
        template = json.loads((folder / "generations.jsonl").read_text())
        with (folder / "generations.jsonl").open("w") as file:
            for index, score in enumerate(scores):
                text = f"{'yes' if score == 1 else 'no'} {index}"
                row = {"index": index, "prompt": f"Ask {index}", "text": f"<think>Hm</think>{text}", "answer": text}
                row |= {"token_ids": list(text.encode()), "id": f"<i>{index}", "expected": f"<b>yes {index}"}
                print(json.dumps(template | row | {"scores": {"score.exact": score}}), file=file)
        workload = json.loads((folder / "plan.json").read_text())["workload"]
        tiny.edit_json(folder / "plan.json", workload=workload | {"count": len(scores)})
        return folder

    return make


@pytest.fixture
def dtypes(labelled):
    return [
        labelled("float32", [1] * 16, engine_size_mib=620, output_tokens_per_s=50, tpot_ms=20),
        labelled("int8", [1] * 16, engine_size_mib=255, output_tokens_per_s=120, tpot_ms=8),
        labelled("int4", [1] * 14 + [0] * 2, engine_size_mib=250, output_tokens_per_s=121, tpot_ms=8),
    ]


def forecasts(cli, *words, code=0):
    """Returns what a forecast sweep printed, and its report's folder."""
    printed = cli("plan", "-m", *LOAD, *words, code=code).out
    return printed, Path(printed.rpartition("Report: ")[2].strip()).parent


@pytest.mark.long
def test_every_form_opens_with_the_decision_and_names_the_model(cli, dtypes, llama):
    printed = cli("report", *dtypes, SIZE, "select.min.score.exact=0.9").out
    (folder,) = Path("outputs/reports").iterdir()
    decision = "int8 is 59% smaller than float32, and gets all 16 right"
    page = (folder / "report.html").read_text()
    markdown = (folder / "summary.md").read_text()
    assert f"\n{decision}\n" in printed
    assert markdown.startswith(f"# {decision}\n")
    assert f"<h1>{decision}</h1>" in page
    assert f"<dd>{llama.path.name}</dd>" in page
    assert str(llama.path) not in page
    assert all("14/16" in text for text in (printed, page, markdown))
    assert "<b>yes" not in page + markdown
    assert "<i>" not in page + markdown


@pytest.mark.long
@pytest.mark.parametrize(
    ("select", "decision"),
    [
        (["select.min.score.exact=1"], "int8 is 2.4 times as fast as float32, and gets all 16 right"),
        ([SIZE, "select.min.score.exact=0.5"], "int4 is 60% smaller than float32, and gets 14 of 16 right"),
        ([SIZE, "select.prefer=highest"], "float32 is 143% larger than int8, and gets all 16 right"),
        (
            ["select.objective=tpot_ms"],
            "int8 takes 60% less time per token than float32, and gets all 16 right; it ties with int4",
        ),
        (
            ["select.min.tpot_ms=10"],
            "float32 is the only one of 3 runs that meets the requirements, and gets all 16 right",
        ),
        (["select.max.tpot_ms=1"], "No winner: none of the 3 runs meets the requirements"),
    ],
)
def test_the_decision_follows_the_objective(dtypes, select, decision):
    assert report(dtypes, select).headline == decision


@pytest.mark.long
def test_the_decision_claims_no_more_than_was_measured(point, labelled):
    near = point("float32", output_tokens_per_s=100, top1_agreement=1)
    nearer = point("int8", output_tokens_per_s=100.2, top1_agreement=0.998)
    failed = [point(dtype, status="failed") for dtype in ("int4", "fp8")]
    graded = labelled("float16", [1, 0.5, 0.5, 0])
    unmeasured = point("bfloat16", output_tokens_per_s=5)
    headlines = [report(runs).headline for runs in ([near, nearer], failed, failed[:1], [graded], [unmeasured])]
    assert headlines == [
        "int8 is under 1% faster than float32, and agrees with the original model on 99% of tokens",
        "No winner: every run failed or was refused",
        "The run failed",
        "The run finished, and averages 0.500 in exact score over 4 examples",
        "The run finished, but its accuracy was not measured",
    ]
    tiny.edit_json(failed[0] / "result.json", status="interrupted")
    assert report([near, nearer, failed[0]]).headline.startswith("So far, int8 is")
    assert report(failed).headline.startswith("No winner yet")


@pytest.mark.long
def test_a_forwarded_report_has_no_path_of_this_machine(cli, record, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("private")
    runs = []
    for size, adapter in enumerate(["/home/ann lee/private/lora", "/home/bob/private/lora"], 1):
        run = record(elsewhere / str(size), settings={"model.adapter": adapter}, engine_size_mib=size)
        words = [f"model.adapter={adapter}", f"prompts.file={Path.cwd()}/rows.jsonl", "model=org/name"]
        tiny.edit_json(run / "result.json", command=["pipeline", *words])
        runs.append(run)
    error = "/home/ann lee/private/lora and /srv/private/x.bin differ. See https://example.com/a/b"
    runs.append(record("failed", status="failed", error=error))

    printed = cli("report", *runs, SIZE).out
    assert "/home/ann lee/private/lora" in " ".join(printed.split())
    (folder,) = Path("outputs/reports").iterdir()
    for name in ("report.html", "summary.md"):
        text = (folder / name).read_text()
        assert not [private for private in ("private", "/home", str(Path.cwd())) if private in text]
        kept = ("/not-exported/lora", "/not-exported/2/lora", "=./rows.jsonl", "=org/name", "//example.com/a/b")
        assert [part for part in kept if part not in text] == []


@pytest.mark.long
def test_the_winners_wrong_answers_come_first_and_the_list_is_bounded(labelled):
    poor = labelled("int4", [0] * 199 + [1], engine_size_mib=1)
    good = labelled("int8", [1] * 150 + [0] + [1] * 49, engine_size_mib=2)
    outputs = report([poor, good], [SIZE, "select.min.score.exact=0.9"]).outputs
    assert (outputs.num_wrong, len(outputs.samples)) == (199, 50)
    assert [sample.number for sample in outputs.samples[:3]] == [151, 1, 2]
    sample = outputs.samples[1]
    shown = [(each.grade, each.before + each.marked + each.after) for each in sample.variants]
    assert (sample.expected, shown) == (["<b>yes 0"], [("wrong", "no 0"), ("right", "yes 0")])


@pytest.mark.long
def test_a_tasks_score_has_its_count_and_interval(point):
    run = point("int8", **{"task.tickets.acc": 0.5, "task.tickets.acc_stderr": 0.05})
    (run / "tasks.json").write_text('{"higher_is_better": {}, "n-samples": {"tickets": {"effective": 100}}}')
    comparison = report([run])
    assert "0.500 on 100 (0.402 to 0.598)" in comparison.cells(comparison.rows[0])


@pytest.mark.long
def test_a_tie_with_about_the_same_headroom_goes_to_the_faster_plan(cli):
    load = ("evaluate.input_len=1000", "evaluate.output_len=250", "evaluate.arrival_rate=2")
    model = ("model=llama3_70b", "model.weights=random", "backend=torch", "hardware=h100", "parallel=auto")
    assert "with fp8" in cli("plan", "-m", *model, "dtype=int4,fp8", "hardware.price_per_hour=3", *load).out


@pytest.mark.long
def test_prices_are_one_mapping_and_a_tie_goes_to_the_most_headroom(cli):
    printed, folder = forecasts(cli, "hardware=l40s,h100,t4", "parallel=tp2", "dtype=fp8", PRICES + "={l40s:3,H100:3}")
    assert printed.startswith("By forecast, the cheapest that qualifies is 2 H100s, at 6 an hour\n")
    rows = [(row["standing"], row["GPUs"], row["cost_per_hour"], row["cost_per_month"]) for row in summary(folder)]
    assert rows == [("tie", "2", "6", "4380"), ("best", "2", "6", "4380"), ("refused", "", "", "")]
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("4,380 a month", date.today().isoformat(), "Cost an hour against"))


@pytest.mark.long
def test_a_gpu_without_a_price_is_named_and_cost_does_not_decide(cli):
    Path("priced.yaml").write_text("hardware:\n  price_per_hour: {l40: 1.8, h100: 3}\n")
    printed, folder = forecasts(cli, "recipe=priced.yaml", "hardware=l40s,h100")
    assert [row["cost_per_hour"] for row in summary(folder)] == ["", "3"]
    assert "cheapest" not in printed
    assert all(text in " ".join(printed.split()) for text in ("names l40,", "no price for l40s"))
    assert "No price was given for l40s" in (folder / "report.html").read_text()


@pytest.mark.long
def test_a_refused_point_fails_a_forecast_that_names_no_best(cli):
    printed, _ = forecasts(cli, "hardware=h100,t4", "dtype=fp8", "select.max.tpot_ms=0.01", code=2)
    assert printed.startswith("By forecast, none of the 2 plans")


@pytest.mark.parametrize("value", ["h100:3", "{h100:0}", "{h100:cheap}"])  # a shell leaves the first of {a:1,h100:3}
def test_a_price_that_is_no_amount_is_refused(value):
    with pytest.raises(Refused) as refusal:
        pipeline.plan([*LOAD, "hardware=h100", f"{PRICES}={value}"])
    assert [problem.key for problem in refusal.value.details] == [PRICES]


@pytest.mark.slow
def test_nothing_is_cut_off_or_covered_on_a_laptop_or_a_phone(cli, dtypes, point, tmp_path):
    unlabelled = [point(f"type{n}", output_tokens_per_s=90 + n % 3, tpot_ms=8, kl=n / 1000) for n in range(12)]
    swept = ["hardware=l40s,h100,h200,b200", "dtype=bfloat16,fp8", PRICES + "={l40s:0.5,h100:3,h200:3.8,b200:6}"]
    folders = [report(dtypes, [SIZE, "select.min.score.exact=0.9"]).path, report(unlabelled).path]
    folders.append(forecasts(cli, *swept)[1])
    pages = [((folder / "report.html").read_text(), width) for folder in folders for width in (1300, 390)]
    measure = """
        const plot = page.querySelector('.plot'), texts = nodes => [...nodes].map(node => node.textContent.trim());
        return {
            labels: texts(plot.querySelectorAll('.dot text')).sort(),
            legend: texts(plot.nextElementSibling.children),
            marks: texts(page.querySelector('.outputs')?.querySelectorAll('b') ?? []),
        }"""
    seen = in_chromium(pages, tmp_path, measure)
    assert [page["faults"] for page in seen] == [[]] * 6
    assert seen[0]["labels"] == ["float32", "int4", "int8"]
    assert seen[0]["legend"] == [
        "Best",
        "Qualifies",
        "Does not qualify",
        "95% interval",
        "Requirement",
        "Best trade-offs",
    ]
    assert seen[0]["marks"] == ["✓ Right", "✗ Wrong"]
    assert not {"Does not qualify", "95% interval"} & set(seen[2]["legend"])
    assert len(seen[4]["labels"]) == 8


@pytest.mark.long
def test_dtype_auto_is_named_by_the_type_that_it_came_to(cli, llama):
    printed = cli("-m", "build", llama.override, "dtype=auto,int8", "select.objective=engine_size_mib").out
    assert "float32 is the only one of 2 runs" in printed
