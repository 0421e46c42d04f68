"""lm-eval's tasks, against the harness's own `hf` model."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import pipeline
from pipeline.api.sweeps import report
from pipeline.config import settings_of
from pipeline.evaluation.checks.tasks import TaskRequest, read_score_directions
from pipeline.evaluation.checks.tasks.lengths import RequestLength, TooLong, too_long_problem
from pipeline.report.choice import pareto_front
from pipeline.spec.evaluation import TasksPlan
from pipeline.spec.work import GenerateOutput, ScoreOutput
from pipeline.store import memo
from tests import tiny

QUICK = ("generation.max_new_tokens=1", "evaluate=none")
WINDOW = 96  # it holds every request, but not every rolling document
KINDS = {
    "choice": """
output_type: multiple_choice
doc_to_text: "{{text}}"
doc_to_choice: [sea, the lazy dog, France]
doc_to_target: label
metric_list: [{metric: acc}, {metric: acc_norm}, {metric: brier_score}]
""",
    "last_word": """
output_type: loglikelihood
doc_to_text: "{{text[:20] if label else ''}}"
doc_to_target: " dog"
metric_list: [{metric: perplexity}]
""",
    "rolling": """
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}} {{text}}"
metric_list: [{metric: bits_per_byte}, {metric: byte_perplexity}]
""",
    "written": """
output_type: generate_until
doc_to_text: "{{text}}"
doc_to_target: text
# A letter in no special token's name, where the hf model would find it and ours would not.
generation_kwargs: {until: [r], max_gen_toks: 12, do_sample: false}
process_results: !function scoring.checksum
metric_list: [{metric: checksum, aggregation: mean, higher_is_better: false}]
""",
}
SCORING = "def checksum(doc, results):\n    return {'checksum': sum(i * ord(c) for i, c in enumerate(results[0], 1))}\n"


def write_tasks(folder, kinds=KINDS):
    folder.mkdir(exist_ok=True)
    texts = [*tiny.CORPUS[:4], *tiny.PROMPTS]
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": t, "label": len(t) % 3}) + "\n" for t in texts))
    (folder / "scoring.py").write_text(SCORING)
    for name, body in kinds.items():
        source = (
            f"dataset_path: json\ndataset_kwargs: {{data_files: {{test: {folder / 'data.jsonl'}}}}}\ntest_split: test"
        )
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{source}{body}")
    return folder


def harness_scores(model, tokenizer, folder, window, **options):
    """What `lm_eval --model hf` gives, under our names."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    theirs = HFLM(model, tokenizer=tokenizer, max_length=window - 1, batch_size=1)
    results = simple_evaluate(theirs, tasks=manager.all_tasks, task_manager=manager, bootstrap_iters=0, **options)
    return {
        f"task.{task}.{key.removesuffix(',none')}": value
        for task, row in results["results"].items()
        for key, value in row.items()
        if key.endswith(",none") and "stderr" not in key
    }


def task_request(plan):
    tasks = plan.evaluation.tasks or TasksPlan((), (), False, "", None, None, WINDOW)
    prompts = settings_of(plan).prompts
    return TaskRequest(tasks, plan.engine, plan.tokenizer_files, 0, Path("tasks.json"), Path("samples.jsonl"), prompts)


def run_in_this_process(plan, answer=lambda _: GenerateOutput((), "", "stop", ())):
    """Runs lm-eval with `answer` for an engine. Returns its last message, and the requests that it sent."""
    from pipeline.evaluation.checks.tasks.harness import evaluate

    batches = []

    def outputs():
        return [answer(each) if hasattr(each, "generation") else ScoreOutput((-1.0,), False) for each in batches[-1]]

    message = evaluate(task_request(plan), SimpleNamespace(send=batches.append, recv=outputs))
    return message, [request for batch in batches for request in batch]


def scores(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("task.") and "stderr" not in name}


@pytest.fixture(autouse=True)
def data_set_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


@pytest.mark.long
def test_every_kind_of_task_scores_as_with_the_harnesses_own_model(cli, llama, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.path)
    expected = harness_scores(llama.model, tokenizer, folder, WINDOW, limit=7)
    assert len(expected) == 7
    assert expected["task.written.checksum"] > 0
    asked = [llama.override, *QUICK, f"evaluate.tasks={folder}", f"evaluate.window={WINDOW}", "evaluate.task_limit=7"]

    first = cli(*asked)
    assert scores(first.result["metrics"]) == pytest.approx(expected, rel=1e-4)
    assert first.result["metrics"]["task.choice.acc_stderr"] > 0
    assert first.err == ""
    assert json.loads(Path("outputs/latest/tasks.json").read_text())["n-samples"]["choice"]["effective"] == 7

    sharded = cli(*asked, "parallel=tp2", "evaluate.baseline=outputs/latest")
    assert scores(sharded.result["metrics"]) == pytest.approx(expected, rel=1e-4)
    relations = {check["metric"]: check["relation"] for check in sharded.result["checks"]}
    assert (relations["task.choice.acc"], relations["task.written.checksum"]) == (">=", "<=")

    # Nothing in the name `checksum` says that lower is better: only its task does.
    worse, objective = Path(shutil.copytree("outputs/latest", "worse")), "task.written.checksum"
    tiny.edit_json(worse / "result.json", metrics=sharded.result["metrics"] | {objective: 1e9})
    compared = report([worse, "outputs/latest"], [f"select.objective={objective}"])
    assert (compared.best.number, compared.choice.highest) == (2, False)
    assert pareto_front(compared.rows, objective) == [compared.best]

    with (folder / "data.jsonl").open("a") as data:
        data.write('{"text": "another", "label": 0}\n')
    assert "differ in their tasks" in cli("plan", *asked, "evaluate.baseline=outputs/latest", code=2).err


def test_a_scores_direction_holds_under_each_filter():
    declared = {"asr.v2": {"wer": False, "matter": True, "own": None}}
    Path("tasks.json").write_text(json.dumps({"results": {"x": float("nan")}, "higher_is_better": declared}))
    names = [f"task.asr.v2.{score}" for score in ("wer", "wer.strict", "wer_stderr", "matter", "own")]
    assert read_score_directions(Path(), names) == {names[0]: False, names[1]: False, names[3]: True}


@pytest.mark.parametrize(
    "settings", [{"num_beams": 4}, {"num_beams": 2, "temperature": 0.5}, {"top_p": 1.5}, {"repetition_penalty": 0}]
)
def test_a_task_generates_under_the_checks_that_a_run_gets(llama, settings):
    from pipeline.evaluation.checks.tasks.model import EngineModel

    asked = [llama.override, "limits.max_beam_width=2"]
    with pytest.raises(pipeline.Refused) as of_a_run:
        pipeline.plan([*asked, *(f"generation.{name}={value}" for name, value in settings.items())])
    model = EngineModel(task_request(pipeline.plan(asked)), pytest.fail)
    with pytest.raises(pipeline.Failed) as of_a_task:
        model.generate_until([SimpleNamespace(args=("Hello", {"max_gen_toks": 4, **settings}))])
    assert of_a_run.value.problems[0].partition(". ")[0] in str(of_a_task.value).replace("the engine's ", "")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["choice", "written"])
def test_a_request_that_does_not_fit_is_never_cut_and_each_fix_makes_it_fit(llama, tmp_path, kind):
    folder = write_tasks(tmp_path / "tasks")
    tasks = f"evaluate.tasks=[{folder}/last_word.yaml,{folder}/{kind}.yaml]"  # the first fits, and is not run either
    asked = [llama.override, tasks, "evaluate.task_limit=3", "evaluate.num_fewshot=1", "evaluate.window=72"]
    plan = pipeline.plan(asked)
    too_long, sent = run_in_this_process(plan)
    assert sent == []
    assert too_long.longest.task == kind

    problem = too_long_problem(too_long, plan, auto_keys=["limits.max_input_len", "limits.max_seq_len"])
    assert problem.limit == 72
    assert problem.fixes == [{"evaluate.window": problem.value}, {"evaluate.num_fewshot": 0}]
    _, sent = run_in_this_process(pipeline.plan([*asked[:-1], f"evaluate.window={problem.value}"]))
    new_tokens = [request.generation.max_new_tokens if hasattr(request, "generation") else 0 for request in sent]
    assert max(len(request.token_ids) + new for request, new in zip(sent, new_tokens, strict=True)) == problem.value
    assert run_in_this_process(pipeline.plan([*asked[:-2], "evaluate.num_fewshot=0", asked[-1]]))[1]


def test_the_fix_for_a_long_request_raises_stated_limits_and_stays_within_the_model(llama, tmp_path):
    tasks = write_tasks(tmp_path / "tasks")
    plan = pipeline.plan([llama.override, *QUICK, f"evaluate.tasks={tasks}", "limits.max_seq_len=80"])
    beyond = plan.engine.model.max_positions + 1

    def fixes(num_tokens, zero_shot):
        too_long = TooLong(RequestLength("written", 0, num_tokens), 1, zero_shot)
        return too_long_problem(too_long, plan, auto_keys=["limits.max_input_len"]).fixes

    wider = {"evaluate.window": 90, "limits.max_seq_len": 90}
    assert fixes(90, 90) == [wider]
    assert fixes(beyond, 90) == [wider | {"evaluate.num_fewshot": 0}]
    assert fixes(beyond, beyond) == []


@pytest.mark.long
def test_a_long_request_fails_the_stage_and_names_its_document(cli, llama, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    outcome = cli(llama.override, *QUICK, f"evaluate.tasks={folder}/written.yaml", "evaluate.window=16", code=1)
    error = outcome.result["error"]
    assert re.search(r"Document \d of the task written needs (\d+) .*window=16.* evaluate.window=\1\.", error)


def test_a_task_that_breaks_fails_the_stage_with_its_cause(cli, llama, tmp_path):
    folder = write_tasks(tmp_path / "tasks", {"broken": KINDS["choice"].replace("{{text}}", "{{no_such_column}}")})
    outcome = cli(llama.override, *QUICK, f"evaluate.tasks={folder}/broken.yaml", code=1)
    assert "no_such_column" in outcome.err
    assert "tasks.log" in outcome.err
    assert outcome.statuses == ["done", "done", "done", "failed"]


def test_tasks_that_cannot_run_are_refused_before_any_work(refusal, llama, tmp_path, monkeypatch):
    index = {"arc_easy": {}, "hellaswag": {}}
    monkeypatch.setattr(memo, "recall", lambda topic, *_: index if topic == "task_index" else None)
    (write_tasks(tmp_path / "tasks") / "data.jsonl").unlink()
    Path("torn.yaml").write_text("task: [")
    Path("nameless.yaml").write_text("output_type: loglikelihood")
    message = refusal(llama.override, "evaluate.tasks=[helaswag,gone.yaml,torn.yaml,nameless.yaml]")
    for cause in ("4 problems", "Did you mean hellaswag?", "No such file", "not valid YAML", "has no name"):
        assert cause in message
    assert "data.jsonl, which does not exist" in refusal(llama.override, f"evaluate.tasks={tmp_path}/tasks")


def nested_aliases(levels):
    lines = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}' if n else 'x'] * 9)}]\n" for n in range(levels)]
    return "".join(lines) + f"dataset_path: json\ndataset_kwargs: {{data_files: *l{levels - 1}}}\n"


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"big.yaml": "task: t\n" + nested_aliases(10)}, "own/big.yaml"),
        ({"big.yaml": "task: t\n" + nested_aliases(10)}, "./own"),
        ({"big.yaml": "task: &t [*t]"}, "own/big.yaml"),
        ({"t.yaml": "task: t\ninclude: [_a]", "_a": "include: big", "big": nested_aliases(10)}, "own/t.yaml"),
        ({"g.yaml": "group: g\ntask: [t]", "big.yaml": "task: t\n" + nested_aliases(10)}, "own/g.yaml"),
    ],
    ids=["file", "folder", "endless", "included", "member"],
)
def test_aliases_that_expand_past_the_limit_are_refused(refusal, llama, files, given):
    Path("own").mkdir()
    for name, text in files.items():
        Path("own", name).write_text(text)
    message = refusal(llama.override, f"evaluate.tasks={given}")
    assert "own/big" in message
    assert "over the limit of 100,000 values" in message


def test_a_few_aliases_pass_and_a_cycle_of_includes_is_left_to_the_harness(llama, tmp_path):
    folder = write_tasks(tmp_path / "tasks", {"t": KINDS["choice"] + "a: &a [1, 2]\nb: *a\ninclude: t.yaml\n"})
    assert pipeline.plan([llama.override, f"evaluate.tasks={folder}"]).evaluation.tasks.names == (f"{folder}/t.yaml",)
