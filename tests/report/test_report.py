"""The comparison: the choice, the front, the marked token, and text that stays text."""

import html
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tokenizers import Tokenizer

from pipeline.api.sweeps import report
from pipeline.report.plots import Axis, make_plots
from tests import tiny
from tests.api.test_sweeps import summary
from tests.report.browser import in_chromium

TRICKY = '=1+1 <script>alert(1)</script><img src="x"> | **b** _i_ `c` ``` [l](u) &amp; \\ \x1b[31m\u202e {{ 7*7 }}\n# h'
SHOWN = TRICKY.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


@pytest.fixture
def four(record):
    figures = {"a": (100, 10, 1.0), "b": (300, 40, 0.9), "c": (200, 50, 0.95), "d": (400, 20, 0.5)}
    return [record(n, output_tokens_per_s=s, ttft_ms=t, top1_agreement=a) for n, (s, t, a) in figures.items()]


@pytest.mark.parametrize(
    ("select", "best"),
    [
        ([], "d"),
        (["select.min.top1_agreement=0.9"], "b"),
        (["select.min={top1_agreement:0.9}", "select.max.ttft_ms=39.9"], "a"),
        (["select.objective=ttft_ms"], "a"),
        (["select.objective=ttft_ms", "select.prefer=highest"], "c"),
        (["select.objective=top1_agreement", "select.min.output_tokens_per_s=150"], "c"),
    ],
)
def test_the_best_within_the_bounds(four, select, best):
    assert report(four, select).best.path.name == best


@pytest.fixture
def engine_run(record):
    """Makes the record of an engine that is quantized in some way, or not at all."""
    kinds = {
        "float": {},
        "int4": {"quantization": {"weights": "int4", "group_size": 32, "method": "search"}},
        "fp8_cache": {"kv_cache": "fp8"},
        "published": {"options": {"quant_algo": "FP8"}},
    }

    def make(kind, speed, **others):
        folder = record(kind, output_tokens_per_s=speed, ttft_ms=1000 / speed, **others)
        engine = json.loads((folder / "plan.json").read_text())["engine"]
        tiny.edit_json(folder / "plan.json", engine=engine | kinds[kind])
        return folder

    return make


@pytest.mark.parametrize(
    ("select", "best"),
    [
        ([], "fp8_cache"),
        (["select.objective=ttft_ms"], "fp8_cache"),
        (["select.max.rounded_kl=1"], "fp8_cache"),  # which says only that the engine was built rightly
        (["select.max.kl=0.2"], "int4"),
        (["select.min.top1_agreement=0.8"], "int4"),
        (["select.min.output_tokens_per_s=250"], None),
    ],
)
def test_without_a_bound_on_accuracy_a_much_worse_model_does_not_win(engine_run, select, best):
    figures = {"float": (100, 0.0, 1.0), "fp8_cache": (200, 0.05, 0.95), "int4": (300, 0.13, 0.805)}
    runs = [engine_run(kind, s, kl=kl, rounded_kl=0, top1_agreement=top1) for kind, (s, kl, top1) in figures.items()]
    winner = report(runs, select).best
    assert (winner and winner.path.name) == best


@pytest.mark.parametrize("kind", ["int4", "fp8_cache", "published"])
def test_a_quantized_engine_of_unknown_accuracy_wins_only_where_no_float_one_qualifies(engine_run, kind):
    runs = [engine_run("float", 100), engine_run(kind, 300)]
    assert report(runs).best.path.name == "float"
    assert report(runs, ["select.max.ttft_ms=5"]).best.path.name == kind


def test_an_unchecked_run_wins_only_where_no_checked_one_qualifies(record):
    runs = [
        record("checked", output_tokens_per_s=1, kl=0),
        record("unchecked", output_tokens_per_s=9, status="unchecked"),
    ]
    assert report(runs).best.path.name == "checked"
    assert report(runs, ["select.min.output_tokens_per_s=2"]).best.path.name == "unchecked"


def test_a_plot_says_which_way_a_tasks_score_is_better(record):
    runs = [record(name, **{"task.asr.wer": wer, "output_tokens_per_s": 9}) for name, wer in (("a", 0.4), ("b", 0.1))]
    for run in runs:
        (run / "tasks.json").write_text('{"higher_is_better": {"asr": {"wer": false}}}')
    (plot,) = make_plots(report(runs, ["select.objective=task.asr.wer"]))
    assert (plot.y.title, [dot.on_front for dot in plot.dots]) == ("asr wer", [False, True])
    assert not plot.y.higher_is_better


def test_none_qualifies_and_mistakes(cli, refusal, four):
    assert "ttft_ms is 10, not at most 5" in cli("report", *four, "select.max.ttft_ms=5", code=3).out
    assert "Try ttft_ms" in refusal("report", *four, "select.max.tft_ms=5")
    assert "cannot change runs" in refusal("report", *four, "dtype=int8")
    assert "neither a run nor a sweep" in refusal("report", ".")
    assert "report DIR..." in refusal("report")


def test_a_narrow_screen_gets_the_table_in_blocks(cli, four, monkeypatch):
    def table():
        return cli("report", *four).out.partition("Runs")[0].splitlines()

    whole = table()
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "30"}.items():
        monkeypatch.setenv(name, value)
    narrow = [re.sub(r"\x1b\[\d*m", "", line) for line in table()]
    assert max(map(len, narrow)) <= 30 < max(map(len, whole))
    assert set(" ".join(narrow).split()) == set(" ".join(whole).split())


def test_nan_a_missing_figure_and_a_failed_check_never_win(record):
    runs = [
        record("nan", output_tokens_per_s=9, kl=None),
        record("unmeasured", output_tokens_per_s=8),
        record("wrong", output_tokens_per_s=7, kl=0, status="below_threshold"),
        record("right", output_tokens_per_s=1, kl=0.1),
    ]
    assert [report(runs, [asked]).best.path.name for asked in ("select.max.kl=1", "select.objective=kl")] == [
        "right"
    ] * 2


def test_the_verdict_says_when_a_compared_batch_was_not_filled(record):
    def timed(batch, requests):
        settings = {"limits.max_batch_size": batch}
        return record(f"{batch}-{requests}", settings=settings, requests=requests, output_tokens_per_s=batch)

    one, unfilled, full = timed(1, 3), timed(8, 3), timed(8, 8)
    assert "fill the batch of #2, which" in report([one, unfilled, full]).verdict[-1]
    assert not any("fill" in line for runs in ([one, full], [unfilled]) for line in report(runs).verdict)


def test_a_difference_within_the_noise_is_a_tie(cli, record):
    # Two standard deviations of the difference are 2 × √(3² + 4²) = 10.
    figures = {"near": (90.5, 4), "top": (100, 3), "far": (89.5, 4)}
    runs = [record(n, output_tokens_per_s=s, output_tokens_per_s_spread=d) for n, (s, d) in figures.items()]
    outcome = cli("report", *runs, "--json")
    assert [json.loads(outcome.out)[key] for key in ("best", "ties")] == [2, [1]]
    assert ("a tie with #1" in outcome.err, "timed once" in outcome.err) == (True, False)
    assert "timed once" in cli("report", *runs, record("once", output_tokens_per_s=99)).out


def test_speeds_that_were_timed_side_by_side_name_no_best(cli, record):
    runs = [record(f"run{n}", output_tokens_per_s=n, engine_size_mib=n) for n in (1, 2)]
    for run in runs:
        (run / "side_by_side").touch()
    assert json.loads(cli("report", *runs, "--json").out)["best"] is None
    assert report(runs, ["select.objective=engine_size_mib"]).best.number == 1
    assert report(runs, ["select.max.engine_size_mib=1"]).best.number == 1  # the only one that qualifies


def test_a_device_is_a_gpu_or_a_hosts_cpu(record):
    runs = [record(name, output_tokens_per_s=120) for name in ("cpu", "hosts", "gpus")]
    for run, per_host, sm in zip(runs, (4, 2, 4), (None, None, 90), strict=True):
        plan = json.loads((run / "plan.json").read_text())
        launch, device = plan["launch"] | {"ranks_per_host": per_host}, plan["device"] | {"sm": sm}
        tiny.edit_json(run / "plan.json", replicas=4, launch=launch, device=device)
    assert [row.metrics["output_tokens_per_s_per_device"] for row in report(runs).rows] == [120, 60, 30]


def test_the_fronts(four):
    fronts = [[dot.row.path.name for dot in plot.dots if dot.on_front] for plot in make_plots(report(four))]
    assert fronts == [["a", "b", "c", "d"], ["a", "d"]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=1, max_size=4))
def test_an_axis_holds_its_values(values):
    axis = Axis.spanning("x", values, 0, 100)
    assert 2 <= len(axis.ticks) <= 8
    assert all(math.isfinite(axis.to_pixels(value)) and 0 <= axis.to_pixels(value) <= 100 for value in values)


def test_settings_and_environments_that_differ_are_shown(cli, record):
    runs = [record("a"), record("b", settings={"generation.seed": 5})]
    result = json.loads((runs[1] / "result.json").read_text())
    tiny.edit_json(runs[1] / "result.json", hardware=result["hardware"] | {"cores": 99})
    (runs[1] / "prompts.jsonl").write_text('{"prompt": "other"}\n')
    assert list(report(runs).other_differences) == ["generation.seed", "prompts", "cores"]
    assert re.search(r"generation.seed +0 \(#1\) · 5 \(#2\)", cli("report", *runs).out)


def test_the_first_differing_token_is_marked(record, llama):
    texts = ["The quick dog", "The quick", "The quick dog", "The quick 😀!", "The quick doZ"]
    runs = [record(f"r{n}", text=text) for n, text in enumerate(texts)]

    def marks():
        (sample,) = report(runs).outputs.samples
        assert [variant.before + variant.marked + variant.after for variant in sample.variants[2:]] == texts[3:]
        return [([row.number for row in each.rows], each.marked) for each in sample.variants], sample.variants

    tokenizer = Tokenizer.from_file(str(llama.path / "tokenizer.json"))
    first, last = (tokenizer.encode(text, add_special_tokens=False).ids for text in (texts[0], texts[-1]))
    at = next(n for n, pair in enumerate(zip(first, last, strict=False)) if len(set(pair)) > 1)
    marked, variants = marks()
    assert (marked[:2], marked[3], variants[3].token) == (
        [([1, 3], ""), ([2], "(end)")],
        ([5], tokenizer.decode([last[at]])),
        at + 1,
    )
    for run in runs:
        stages = json.loads((run / "result.json").read_text())["stages"]
        tiny.edit_json(run / "result.json", stages=stages | {"build": stages["build"] | {"path": "pruned"}})
    assert [mark for _, mark in marks()[0]] == ["", "(end)", "😀", "doZ"]


@pytest.fixture
def tricky(record, four):
    return [
        record("one", prompt=TRICKY, text=TRICKY, settings={"prompts.text": TRICKY}, output_tokens_per_s=5, ttft_ms=5),
        record("two", prompt=TRICKY, text=f"x{TRICKY}{'W' * 300}", status="failed", error=TRICKY),
        *four,
    ]


def test_text_stays_text(cli, tricky):
    outcome = cli("report", *tricky)
    (folder,) = Path("outputs/reports").iterdir()
    assert "<script>alert(1)</script>" in outcome.out
    for text in (outcome.out, *(file.read_text() for file in folder.iterdir())):
        assert not re.search("[\x1b\u202e]", text)
    assert [summary(folder)[0]["prompts.text"], summary(folder)[1]["reason"]] == [f"'{SHOWN}"] * 2

    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((folder / "summary.md").read_text())
    for page in (rendered, (folder / "report.html").read_text()):
        assert not re.search(r"<(script|img|a|em)\b|<strong>b|<h1>h", page)
        assert html.unescape(page.replace("<br>", "\n")).count(SHOWN) >= 4  # prompt, two outputs, error


@pytest.mark.slow
def test_the_page_in_chromium(tricky, tmp_path):
    measure = """
        const boxes = all('.plot').map(svg => [svg.getBoundingClientRect(), [...svg.querySelectorAll('circle')]]);
        return {
            foreign: all('script, img, link, [src], [href]').length,
            rows: all('#runs tbody tr').length,
            dots: boxes.map(([box, dots]) => dots.filter(dot => within(dot.getBoundingClientRect(), box)).length),
            plotsSideBySide: boxes[0][0].top == boxes[1][0].top,
            best: page.querySelector('.verdict b').innerText,
            output: page.querySelector('.outputs p').innerText,
            mark: page.querySelector('.outputs mark').innerText,
        }"""
    page = (report(tricky).path / "report.html").read_text()
    seen = in_chromium([(page, 1280), (page, 360)], tmp_path, measure)
    expected = {
        "faults": [],
        "foreign": 0,
        "rows": 6,
        "dots": [4, 5],
        "best": "Best: #6 d",
        "output": SHOWN,
        "mark": "x",
    }
    assert seen == [expected | {"plotsSideBySide": is_wide} for is_wide in (True, False)]
