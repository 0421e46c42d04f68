"""The release gate notices whatever decides an answer or a score, and takes only a run that passed as a baseline."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.api.replay import resume
from pipeline.api.sweeps import sweep
from pipeline.report.rows import read_row
from pipeline.store import memo
from pipeline.store.records import RunFolder
from tests import tiny
from tests.evaluation.test_baseline import failed
from tests.evaluation.test_tasks import KINDS, write_tasks
from tests.problems import only_problem

SHORT = "generation.max_new_tokens=6"


@pytest.fixture(scope="module")
def scored(llama, tmp_path_factory):
    """The settings of a run that measured only perplexity, and the run."""
    folder = tmp_path_factory.mktemp("scored")
    (folder / "text.txt").write_text(tiny.CORPUS[0])
    settings = [llama.override, SHORT, "evaluate=none", f"evaluate.text={folder}/text.txt", f"cache_dir={folder}"]
    return settings, pipeline.run([*settings, f"output_dir={folder}"])


@pytest.fixture
def gate(scored):
    shutil.copytree(scored[1].path, "good")
    return [*scored[0], "evaluate.baseline=good"]


def changes(*words):
    baseline = pipeline.plan(words).evaluation.baseline
    assert baseline.max_changed_answers == (0 if baseline.changes else None)
    return set(baseline.changes)


def test_a_failing_command_does_not_pass_when_it_is_repeated(cli, refused, llama, tmp_path):
    asked = [SHORT, "evaluate=accuracy"]
    good = Path(cli(llama.override, *asked).result["run_dir"])
    other = [tiny.native(tmp_path / "other", "llama", seed=1).override, *asked]
    cli(*other, "evaluate.baseline=outputs/latest", code=3)
    problems = refused(*other, "evaluate.baseline=outputs/latest")
    problem = only_problem(problems, fixes=[{"evaluate.baseline": f"outputs/runs/{good.name}"}])
    assert "changed_answers" in problem.cause


def test_another_end_token_fails_although_the_score_is_the_same(cli, gate, scored, own_llama):
    tiny.edit_json(own_llama.path / "generation_config.json", eos_token_id=scored[1].generations[0].token_ids[2])
    outcome = cli(*gate, own_llama.override, code=3)
    assert failed(outcome) == {"changed_answers"}
    assert outcome.result["metrics"]["perplexity"] == scored[1].metrics["perplexity"]


def test_a_template_or_a_system_prompt_is_judged_by_the_answers(gate, own_llama):
    assert changes(*gate, own_llama.override) == set()
    tiny.edit_json(own_llama.path / "tokenizer_config.json", chat_template="Note: " + tiny.TEMPLATE)
    (own_llama.path / "chat_template.jinja").unlink(missing_ok=True)
    assert changes(*gate, own_llama.override) == {"tokenizer or chat template", "prompt tokens"}
    pipeline.run([*gate[:-1], own_llama.override])
    again = [*gate, own_llama.override, "evaluate.baseline=outputs/latest"]
    assert (changes(*again), changes(*again, "prompts.system=Be brief.")) == (set(), {"prompt tokens"})


def test_with_no_accuracy_check_the_dtype_and_the_config_are_judged_by_the_answers(cli, llama, own_llama):
    cli(llama.override, SHORT, "evaluate=speed", "evaluate.repeats=1")
    asked = [own_llama.override, SHORT, "evaluate=speed", "evaluate.baseline=outputs/latest"]
    assert changes(*asked, "parallel=tp2") == set()
    assert changes(*asked, "dtype=int4") == {"dtype"}
    assert changes(*asked, "dtype=int4", "evaluate.parity=true") == set()
    tiny.edit_json(own_llama.path / "config.json", rms_norm_eps=0.1)
    assert changes(*asked) == {"model config"}


def test_a_change_cannot_hide_behind_other_prompts_or_settings(refusal, gate, own_llama):
    tiny.edit_json(own_llama.path / "generation_config.json", repetition_penalty=1.5)
    skipped = pipeline.plan([*gate, own_llama.override]).evaluation.skipped
    assert "generation.repetition_penalty is 1.5 here and 1.0 in the baseline" in skipped["answers"]
    tiny.edit_json(own_llama.path / "generation_config.json", repetition_penalty=1.0, eos_token_id=7)
    hidden = [*gate, own_llama.override, "prompts.text=Another prompt"]
    assert "other prompts" in refusal(*hidden)
    assert not pipeline.plan([*hidden, "evaluate.tolerances.changed_answers=1"]).obstacles


def test_a_score_of_the_baseline_is_not_dropped_by_leaving_it_out(cli, llama, scored):
    asked = [llama.override, SHORT, "evaluate.speed=false"]
    cli(*asked, *(word for word in scored[0] if word.startswith("evaluate.text")))
    asked.append("evaluate.baseline=outputs/latest")
    assert list(pipeline.plan(asked).evaluation.skipped) == ["perplexity"]
    assert pipeline.plan([*asked, "evaluate.text=null"]).evaluation.skipped == {}


def test_a_run_whose_answers_are_all_empty_fails_with_no_baseline(cli, own_llama, scored):
    first_tokens = [row.token_ids[0] for row in scored[1].generations]
    tiny.edit_json(own_llama.path / "generation_config.json", eos_token_id=first_tokens)
    outcome = cli(own_llama.override, SHORT, "evaluate.speed=false", code=3)
    assert [row["text"] for row in outcome.rows] == ["", "", ""]
    assert (failed(outcome), outcome.result["metrics"]["top1_agreement"]) == ({"empty_answers"}, 1)


@pytest.mark.long
def test_json_that_the_default_length_cuts_fails_the_run(cli, llama):
    Path("long.json").write_text(json.dumps({"type": "array", "items": {"type": "integer"}, "minItems": 200}))
    asked = ["run", llama.override, "prompts.text=Hello", "generation.json_schema=long.json", "limits.max_seq_len=128"]
    outcome = cli(*asked, code=3)
    assert (failed(outcome), outcome.result["metrics"]["cut_answers"]) == ({"cut_answers"}, 1)
    stated = cli(*asked, SHORT)
    assert (stated.result["status"], stated.result["metrics"]["cut_answers"]) == ("ok", 1)


def test_in_python_an_answer_under_a_schema_gets_the_engines_room(llama):
    Path("long.json").write_text(json.dumps({"type": "array", "items": {"const": 1}, "minItems": 40, "maxItems": 40}))
    with pipeline.load([llama.override]) as engine:
        (whole,) = engine.generate("Hello", json_schema="long.json")
        (short,) = engine.generate("Hello", json_schema="long.json", max_new_tokens=3)
    assert (json.loads(whole.text), len(short.token_ids)) == ([1] * 40, 3)
    assert len(whole.token_ids) > 64


def test_a_check_that_could_not_run_is_carried_as_unchecked(cli, refusal, llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    asked = [llama.override, "generation.max_new_tokens=2", "evaluate.repeats=1"]
    assert cli("run", *asked).result["status"] == "ok"
    assert cli(*asked, "evaluate.parity=false").result["status"] == "ok"
    done = sweep(asked)
    (point,) = done.rows
    assert (done.status, point.status, done.best) == ("unchecked", "unchecked", point)
    assert resume(point.path) is None
    assert json.loads(cli("runs", "--json").out)[0]["status"] == "unchecked"
    assert "evaluate.parity=false" in refusal(*asked, f"evaluate.baseline={point.path}")

    tiny.edit_json(point.path / "result.json", status="ok")  # as earlier releases wrote it
    assert RunFolder(point.path).read_result().status == read_row(point.path).status == "unchecked"
    assert pipeline.plan([*asked, f"evaluate.baseline={point.path}"]).evaluation.baseline.metrics["tpot_ms"] > 0


def test_a_cache_that_cannot_be_written_does_not_stop_the_reference(cli, llama, monkeypatch):
    cli("build", llama.override, SHORT)

    def read_only(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("pipeline.store.cache.hold_lock", read_only)
    outcome = cli(llama.override, SHORT, "evaluate.speed=false")
    assert (outcome.result["status"], outcome.result["metrics"]["top1_agreement"]) == ("ok", 1)
    assert not list(Path("outputs/cache").glob("references/*"))


SCORER = """
import json, sys
from pathlib import Path
sys.path.insert(0, str(Path(__file__).parent / "lib"))
from helper import normalize

def checksum(doc, results):
    with open("seen.jsonl", "a") as log:
        print(results, file=log)
    return {"checksum": json.loads((Path(__file__).parent / "weights.json").read_text())[normalize(results[0])]}
"""
PROJECT = {
    "tasks/group.yaml": "group: all\ntask: [mine]\n",
    "tasks/member.yaml": "task: written\ninclude: common/base\n",
    "tasks/common/base": "tag: mine\ndataset_path: json\ndataset_kwargs: {data_dir: data}\n" + KINDS["written"],
    "tasks/common/scoring.py": SCORER,
    "tasks/common/weights.json": "{}",
    "tasks/common/lib/helper/__init__.py": "from .text import normalize\n",
    "tasks/common/lib/helper/text.py": "normalize = str.strip\n",
    "data/test.jsonl": '{"text": "a"}\n',
}
UNRELATED = {"tasks/other.yaml": "task: other\n", "tasks/common/notes.py": "", "seen.jsonl": ""}


@pytest.mark.parametrize("edited", PROJECT | UNRELATED)
def test_each_file_that_decides_a_score_is_part_of_the_task(llama, edited):
    for name, text in (PROJECT | UNRELATED).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def conditions():
        return pipeline.plan([llama.override, "evaluate.tasks=tasks/group.yaml"]).evaluation.conditions["tasks"]

    before = conditions()
    Path(edited).write_text(Path(edited).read_text() + "\n")
    assert (conditions() != before) == (edited in PROJECT)


def hold_to_tasks(tasks, gate):
    """Gives the baseline the conditions of a run of these tasks, and returns the settings that are held to it."""
    asked = [*gate, f"evaluate.tasks={tasks}"]
    evaluation = json.loads(Path("good/plan.json").read_text())["evaluation"]
    evaluation["conditions"] = pipeline.plan(asked).evaluation.conditions
    tiny.edit_json(Path("good/plan.json"), evaluation=evaluation)
    return asked


def test_a_changed_scorer_is_refused_and_a_moved_one_is_not(refusal, gate, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    asked = hold_to_tasks(folder / "written.yaml", gate)
    moved = shutil.copytree(folder, tmp_path / "moved")
    evaluation = pipeline.plan([*gate, f"evaluate.tasks={moved}/written.yaml"]).evaluation
    assert (evaluation.baseline is not None, evaluation.skipped) == (True, {})
    (folder / "scoring.py").write_text("def checksum(doc, results):\n    return {'checksum': 0}\n")
    assert "file scoring.py" in refusal(*asked)


def test_a_baseline_that_did_not_record_its_scorer_gates_but_gives_no_pass(gate, tmp_path):
    asked = hold_to_tasks(write_tasks(tmp_path / "tasks") / "written.yaml", gate)
    evaluation = json.loads(Path("good/plan.json").read_text())["evaluation"]
    del evaluation["conditions"]["tasks"]["file scoring.py"]
    tiny.edit_json(Path("good/plan.json"), evaluation=evaluation)
    planned = pipeline.plan(asked).evaluation
    assert (list(planned.skipped), "perplexity" in planned.baseline.metrics) == (["task code"], True)


def test_the_harnesses_own_tasks_need_the_same_harness(refusal, gate, monkeypatch):
    monkeypatch.setattr(memo, "recall", lambda topic, *_: {"arc_easy": {}} if topic == "task_index" else None)
    asked = hold_to_tasks("arc_easy", gate)
    monkeypatch.setattr("pipeline.evaluation.checks.tasks.files.installed_version", lambda _: "9.9")
    assert "lm-eval version" in refusal(*asked)
