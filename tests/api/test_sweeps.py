"""Multiruns: their syntax, their plan, points that go wrong, and resuming."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import pipeline
from pipeline import Refused
from pipeline.api.sweep_plan import plan_sweep
from pipeline.api.sweep_points import SweepObserver
from pipeline.api.sweeps import sweep
from pipeline.config.compose import compose
from pipeline.config.sweeps import MAX_POINTS, expand_sweep
from pipeline.models import tokenizer
from pipeline.report.choice import expected_metrics
from pipeline.store.records import RunFolder, plan_json
from tests.config.test_config import write
from tests.conftest import command
from tests.hosts import alive, wait_for
from tests.problems import only_problem

SHORT = "generation.max_new_tokens=6"


def summary(folder="outputs/latest"):
    with Path(folder, "summary.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def result(number):
    return json.loads(Path(f"outputs/latest/{number:03}/result.json").read_text())


def tokens(number):
    rows = RunFolder(Path(f"outputs/latest/{number:03}")).generations()
    return {row.prompt_token_ids: row.token_ids for row in rows}


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("parallel=tp1,tp2", ["tp1", "tp2"]),
        ("parallel=tp1, tp2", ["tp1", "tp2"]),
        ("+parallel=choice(tp2,pp2)", ["tp2", "pp2"]),
        ("dtype=glob(int*)", ["int4", "int8"]),
        ("parallel=glob(tp*,exclude=[*pp*,tp8])", ["tp1", "tp2", "tp4"]),
        ("generation.seed=range(1,7,2)", ["1", "3", "5"]),
        ("generation.seed=sort(3,1,2)", ["1", "2", "3"]),
        ("generation.temperature=range(0.1,0.4,0.1)", ["0.1", "0.2", "0.3"]),
        ("launch.devices=[0,1],[2,3]", ["[0,1]", "[2,3]"]),
        ("model.source=My Models/x (1),модели/y", ["My Models/x (1)", "модели/y"]),
        ("prompts.file='a,b.txt','c.txt'", ["a,b.txt", "c.txt"]),
    ],
)
def test_sweep_syntax(typed, values):
    assert list(expand_sweep([typed]).axes.values()) == [values]


def test_text_and_a_file_with_a_comma_are_one_value():
    write("a,b.txt", "")
    typed = ["prompts.text=Hello, world", "generation.stop=a,b", "prompts.file=a,b.txt", "~parallel.pp"]
    assert (expand_sweep(typed).fixed, expand_sweep(typed).points) == (typed, [{}])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["generation.seed=range(1000000000000)"], {"key": "generation.seed", "limit": MAX_POINTS}),
        (["generation.seed=shuffle(range(1000000000000))"], {"key": "generation.seed", "limit": MAX_POINTS}),
        (["generation.seed=range(200)", "generation.top_k=range(200)"], {"value": 40_000, "limit": MAX_POINTS}),
        (["generation.seed=range(1,5,0)"], {"key": "generation.seed", "value": "range(1,5,0)", "limit": None}),
        (["generation.seed=range(5,1)"], {"key": "generation.seed", "value": "range(5,1)", "limit": None}),
        (["generation.top_p=interval(0,1)"], {"key": "generation.top_p", "value": "interval(0,1)"}),
        (["dtype=glob(q*)"], {"key": "dtype", "value": "glob(q*)"}),
        (["parallel.tp=glob(*)"], {"key": "parallel.tp", "value": "glob(*)"}),
        (["dtype=int8,"], {"key": "dtype", "value": "int8,"}),
        (["output_dir=a,b"], {"subject": "output_dir"}),
        (["select.max.ttft_ms=1,2"], {"subject": "select.max.ttft_ms"}),
    ],
)
def test_values_that_make_no_grid_are_refused(refused, llama, typed, expected):
    only_problem(refused("-m", llama.override, *typed), **expected)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["paralel=tp1,tp2"], "Did you mean parallel?"),
        (["dtype=int8,int4", "select.max.ttft_ms=fast"], "each to a number"),
        (["dtype=int8,int4", "select.max.ttft_p9_ms=1"], "Try ttft_p9"),
        (["evaluate=speed,none", "select.min.top1_agreement=0.9"], "Turn on the parity check"),
        (["parallel.tp=7,8"], "parallel.tp=8: parallel.tp=8 exceeds"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_any_of_it(refusal, llama, typed, said):
    assert said in refusal("-m", llama.override, *typed)


def test_a_flag_is_never_ignored(refused, llama):
    assert "cache prune" in only_problem(refused(llama.override, "--dry-run"), subject="--dry-run").cause
    only_problem(refused("serve", "-m", "dtype=int8,int4"), subject="--multirun")


def test_a_recipe_holds_a_sweep(cli):
    write("recipes/in.txt", "Hello")
    grid = "sweep:\n  dtype: [int8, int4]\n  generation:\n    seed: range(2)\n  prompts.file: [in.txt]\n"
    write("recipes/grid.yaml", f"dtype.group_size: 64\n{grid}select.max.ttft_ms: 5\n")
    points = list(yaml.safe_load_all(cli("recipe=grid", "--cfg", "job").out))
    seen = [(p["dtype"]["weights"], p["dtype"]["group_size"], p["generation"]["seed"]) for p in points]
    assert seen == [("int8", 64, 0), ("int8", 64, 1), ("int4", 64, 0), ("int4", 64, 1)]
    assert (points[0]["prompts"]["file"], points[0]["select"]["max"]) == (
        str(Path.cwd() / "recipes/in.txt"),
        {"ttft_ms": 5},
    )
    assert list(expand_sweep(["recipe=grid", "dtype=int4", "parallel=tp1,tp2"]).axes) == [
        "generation.seed",
        "prompts.file",
        "parallel",
    ]
    with pytest.raises(Refused, match=r"is a sweep over dtype, prompts\.file"):
        compose(["recipe=grid", "generation.seed=1"])


@pytest.mark.parametrize(
    ("text", "said"),
    [("sweep: [a]", "not a mapping"), ("sweep: {dtype: []}", "list of values"), ("sweep: {dtpe: [a]}", "mean dtype")],
)
def test_a_recipes_sweep_is_checked(refusal, text, said):
    write("recipes/grid.yaml", text)
    assert said in refusal("recipe=grid")


def test_the_plan_counts_shared_work_once(cli, llama):
    plan = json.loads(cli("plan", "recipe=choose", llama.override, "--json").out)
    assert (len(plan["points"]), plan["conversions"], plan["builds"]) == (12, 2, 6)  # no limit is built in
    assert not Path("outputs").exists()
    cli("build", llama.override, "dtype=int8,float32", "-m", "generation.seed=1,2")
    assert [result(n)["stages"]["build"]["status"] for n in (1, 2, 3, 4)] == ["done", "cached", "done", "cached"]
    sizes = [float(row["engine_size_mib"]) for row in summary()]
    assert 0 < sizes[0] == sizes[1] < sizes[2]
    smallest = ["build", llama.override, "-m", "select.objective=engine_size_mib"]
    assert "Best: #1" in cli(*smallest, "dtype=float32,int8").out  # nothing has measured int8's accuracy
    cli("convert", llama.override, "select.objective=engine_size_mib", code=2)
    shown = cli("-m", "plan", llama.override, "dtype=int8,int4", "parallel=tp1,tp8", code=2).out
    assert "Sweep of 4 points · 0 conversions · 1 build" in shown
    assert "Best: #2" in cli(*smallest, "dtype=int8,int4").out


def test_each_point_leaves_out_its_own_columns(cli, llama):
    Path("in.jsonl").write_text('{"prompt": "Hello", "context": "world"}\n')
    cli("-m", "convert", llama.override, "prompts.file=in.jsonl", "prompts.ignore_columns=[context],[]")
    files = sorted(Path().glob("outputs/latest/*/prompts.jsonl"))
    assert [json.loads(file.read_text())["prompt"] for file in files] == ["Hello", "Hello\n\nworld"]


def test_every_point_gets_the_prompts_of_a_pipe(cli, llama):
    source, sink = os.pipe()
    os.write(sink, b"Hello\n")
    os.close(sink)
    cli("-m", "convert", llama.override, f"prompts.file=/dev/fd/{source}", "generation.seed=1,2")
    os.close(source)
    assert [file.read_text() for file in Path().glob("outputs/latest/*/prompts.jsonl")] == ['{"prompt":"Hello"}\n'] * 2


def test_points_left_to_a_job_do_not_yet_fail_to_qualify(cli, llama, monkeypatch):
    monkeypatch.setattr("pipeline.api.sweep_points.resume", lambda *_, **__: None)
    shown = cli("-m", llama.override, "dtype=int8,int4", "select.max.ttft_ms=1", code=0).out
    assert "2 of the runs are yet to finish" in shown


def test_a_sweep_ends_in_a_command_that_gives_the_best_point_again(cli, llama):
    asked = [llama.override, "evaluate=speed", SHORT, "prompts.text=It's 1,2 ${x}"]
    outcome = cli("-m", *asked, "parallel=tp1,tp2", "select.objective=engine_size_mib", "select.prefer=highest")
    assert [(row["parallel"], row["standing"]) for row in summary()] == [("tp1", "ok"), ("tp2", "best")]
    assert tokens(1) == tokens(2) == {prompt: llama.generate(prompt, 6) for prompt in tokens(1)}
    best, printed = result(2), outcome.out.partition("Best: #2")[2].splitlines()
    again = cli(*shlex.split(next(line for line in printed if line.startswith("  pipeline")))[1:])
    assert (again.result["world_size"], again.result["stages"]["build"]["key"]) == (2, best["stages"]["build"]["key"])
    assert again.rows[0]["prompt"] == "It's 1,2 ${x}"


def test_any_metric_can_be_bounded_and_none_qualifying_exits_3(cli, llama):
    write("text.txt", "The quick brown fox jumps over the lazy dog.")
    outcome = cli(llama.override, SHORT, "evaluate.text=text.txt", "select.max.peak_memory_mib=1", code=3)
    assert "No run qualifies" in outcome.out
    assert (result(1)["status"], summary()[0]["standing"]) == ("ok", "excluded")
    expected = expected_metrics([RunFolder(Path("outputs/latest/001")).read_plan()], compose([]).settings.select)
    assert set(result(1)["metrics"]) <= set(expected)


def test_points_that_go_wrong_keep_their_rows_and_stop_nothing(cli, llama, monkeypatch):
    def failing(plan, observer):
        if plan.engine.quantization:
            raise OSError(28, "No space left on device")
        return build(plan, observer)

    from pipeline.stages.runner import build

    asked = ["-m", "run", llama.override, SHORT, "dtype=int3,float32,int8"]
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.stages.runner.build", failing)
        shown = cli(*asked, code=1).out
        rows = summary()
        assert (
            [row["status"] for row in rows] == [result(n)["status"] for n in (1, 2, 3)] == ["refused", "ok", "failed"]
        )
        for number, cause in ((1, "int3 is not a preset"), (3, "No space left")):
            assert cause in rows[number - 1]["reason"]
            assert cause in result(number)["error"]
        assert (
            shown.index("not a preset") < shown.index("Point 2") < shown.index("No space") < shown.index("Comparison")
        )

        cli(*asked, "--fail-fast", code=2)
        assert [row["status"] for row in summary()] == ["refused", "unfinished", "unfinished"]
        cli(*asked, "dtype=int8,float32", "--fail-fast", code=1)
        assert [row["status"] for row in summary()] == ["failed", "unfinished"]
    cli("resume", "outputs/latest")
    assert [row["status"] for row in summary()] == ["ok", "ok"]


def test_an_interrupted_sweep_still_has_its_summary(own_llama, cli):
    class Impatient(SweepObserver):
        def started(self, stage):
            if stage == "build" and result_of_first():
                raise KeyboardInterrupt

    def result_of_first():
        return Path("outputs/latest/001/result.json").exists()

    with pytest.raises(KeyboardInterrupt):
        sweep([own_llama.override, "dtype=float32,int8,int4"], until="build", observer=Impatient())
    assert [row["status"] for row in summary()] == ["ok", "interrupted", "unfinished"]
    away = own_llama.path.rename(own_llama.path.with_name("away"))
    cli("resume", "outputs/latest", code=2)
    assert [row["status"] for row in summary()] == ["ok", "refused", "refused"]
    away.rename(own_llama.path)
    cli("resume", "outputs/latest")
    assert [row["status"] for row in summary()] == ["ok"] * 3


@pytest.mark.long
def test_a_sweep_killed_half_way_resumes_from_its_record(cli, llama, tmp_path):
    write("many.txt", "".join(f"Hello {n % 2}\n" for n in range(40)))
    write("conf/limits/mine.yaml", "max_batch_size: 1")
    asked = ["-m", "run", llama.override, "limits=mine", "prompts.file=many.txt", "generation.max_new_tokens=2,32,3"]
    driver = psutil.Popen([sys.executable, "-m", "pipeline", *asked], stdout=subprocess.DEVNULL)
    try:
        partial = Path("outputs/latest/002/generations.partial.jsonl")
        wait_for(lambda: partial.exists() and partial.stat().st_size)
        driver.suspend()
        ranks = driver.children(recursive=True)
        assert "still running" in cli("resume", "outputs/latest", code=2).err
        assert "Removed 0 artifacts" in cli("cache", "prune", "--max-size", "0").out
    finally:
        driver.kill()
        driver.wait()
    wait_for(lambda: not any(map(alive, ranks)))
    assert not Path("outputs/latest/002/result.json").exists()
    first, home = Path("outputs/latest/001/result.json").stat(), Path.cwd()

    Path("many.txt").unlink()
    shutil.rmtree("conf")
    assert "cannot change" in cli("resume", "outputs/latest", "dtype=int8", code=2).err
    shown = command("resume", home / "outputs/latest", cwd=tmp_path).out
    assert ["Point 1" in shown, "Point 2" in shown, "Point 3" in shown] == [False, True, True]
    assert Path("outputs/latest/001/result.json").stat().st_mtime_ns == first.st_mtime_ns
    assert [row["status"] for row in summary()] == ["ok"] * 3
    for number, length in ((2, 32), (3, 3)):
        expected = {prompt: llama.generate(prompt, length) for prompt in tokens(number)}
        rows = list(RunFolder(Path(f"outputs/latest/{number:03}")).generations())
        assert [(row.index, row.token_ids) for row in rows] == [
            (n, expected[rows[n % 2].prompt_token_ids]) for n in range(40)
        ]
    assert "Point" not in cli("resume", "outputs/latest").out


def test_each_point_is_planned_as_it_would_be_alone(llama, family):
    """Points share what was read and composed, so none may see another's."""
    models = f"model.source={llama.path},{family('gpt2').path}"
    words = [models, "model.weights=random", "vars.n=1,true,2", "generation.seed=${vars.n}"]
    points = plan_sweep(words).points
    assert [bool(point.plan) for point in points] == [True, False, True] * 2
    for point in filter(lambda point: point.plan, points):
        assert plan_json(point.plan) == plan_json(pipeline.plan(point.overrides))


def test_a_model_is_read_once_for_all_the_points(llama, monkeypatch):
    read, from_files = [], tokenizer.from_files
    monkeypatch.setattr(tokenizer, "from_files", lambda files: read.append(files) or from_files(files))
    assert all(point.plan for point in plan_sweep([llama.override, "dtype=float32,int8", "parallel=tp1,tp2"]).points)
    assert len(read) == 1


def test_ctrl_c_in_a_sweep_gives_the_command_that_continues_it(llama, cli, monkeypatch):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pipeline.cli.sweep_view.SweepDisplay.started", ctrl_c)
        stopped = cli("build", "-m", llama.override, "dtype=float32,int8", code=130)
    advice, last_line = stopped.err.splitlines()
    assert last_line == "Interrupted"
    cli(*shlex.split(advice.removeprefix("Continue with: pipeline ")))
    assert [row["status"] for row in summary()] == ["ok", "ok"]
