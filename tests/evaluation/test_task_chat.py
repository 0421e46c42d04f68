"""lm-eval's tasks through the chat template, against the harness's own `hf` model with its template on."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import pipeline
from pipeline.api.recorded import compose_from_record
from pipeline.serve.export.results import write_results
from pipeline.spec.work import GenerateOutput
from pipeline.store import memo
from pipeline.store.runs import StoredRun
from tests import tiny
from tests.evaluation.test_tasks import KINDS, QUICK, run_in_this_process, task_request, write_tasks
from tests.problems import only_problem

TASKS = KINDS | {"prefixed": KINDS["written"] + "gen_prefix: 'The'\ndescription: Go on.\n"}
DATED = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}{{ strftime_now('%y') }}{{ tone }}")
THINKING = tiny.TEMPLATE.replace("<assistant>", "<assistant>{{ '<think>' if enable_thinking }}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    folder = write_tasks(tmp_path / "tasks", TASKS)
    (folder / "group.yaml").write_text("group: mixed\ntask: [choice, written, prefixed, rolling]")
    return folder


def set_template(model, template):
    (model.path / "chat_template.jinja").unlink(missing_ok=True)
    tiny.save_tokenizer(model.path, chat_template=template)


@pytest.fixture
def chat_llama(own_llama):
    set_template(own_llama, tiny.TEMPLATE)
    return own_llama


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def harness_samples(model, folder, names, template_args=None, **options):
    """Returns the samples of `lm_eval --model hf`, by task and document."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path)
    theirs = HFLM(model.model, tokenizer=tokenizer, max_length=512, batch_size=1, chat_template_args=template_args)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    results = simple_evaluate(theirs, tasks=names, task_manager=manager, bootstrap_iters=0, **options)
    return {(task, sample["doc_id"]): sample for task, samples in results["samples"].items() for sample in samples}


def assert_same_samples(rows, expected):
    assert {(row["task"], row["doc_id"]) for row in rows} == expected.keys()
    for row in rows:
        sample = expected[row["task"], row["doc_id"]]
        assert row["prompt"] == sample["arguments"][0][0]
        assert row["target"] == sample["target"]
        if row["task"] == "choice":
            assert row["continuation"] == [continuation for _, continuation in sample["arguments"]]
            logprobs = [logprob for logprob, _ in sample["filtered_resps"]]
            assert [logprob for logprob, _ in row["response"]] == pytest.approx(logprobs, rel=1e-4)
            assert row["scores"]["acc"] == sample["acc"]
        elif row["task"] == "rolling":
            assert row["response"] == pytest.approx(sample["resps"][0][0], rel=1e-4)
        else:
            assert row["response"] == sample["resps"][0][0]
            assert row["scores"] == {"checksum": sample["checksum"]}


@pytest.mark.long
def test_a_mixed_group_matches_the_harness_and_its_samples_stay_private(cli, chat_llama, folder):
    set_template(chat_llama, DATED)
    tiny.edit_json(chat_llama.path / "config.json", max_position_embeddings=512)
    served = ["prompts.system=Be brief.", "prompts.template_args.tone=dry", "prompts.date=1999-01-01"]
    asked = [f"evaluate.tasks={folder}/group.yaml", "evaluate.task_limit=3", "evaluate.num_fewshot=1"]
    outcome = cli(chat_llama.override, *QUICK, *served, *asked)

    sizes = {"limit": 3, "num_fewshot": 1}
    chat = {"apply_chat_template": True, "system_instruction": "Be brief."}
    template_args = {"tone": "dry"}
    set_template(chat_llama, DATED.replace("strftime_now('%y')", "'99'"))  # transformers has only today's date
    expected = harness_samples(chat_llama, folder, ["written", "prefixed"], template_args, **chat, **sizes)
    expected |= harness_samples(chat_llama, folder, ["choice", "rolling"], **sizes)
    rows = read_rows("outputs/latest/task_samples.jsonl")
    assert_same_samples(rows, expected)
    assert any(row["response"] for row in rows if row["task"] == "written")
    assert " ".join(outcome.out.split()).count("chat template for written, prefixed") == 2  # the plan and the result
    assert "task_samples.jsonl" in outcome.out
    assert Path("outputs/latest/task_samples.jsonl").stat().st_mode & 0o077 == 0

    for name in ("without", "with"):
        Path(name).mkdir()
        write_results(StoredRun(Path("outputs/latest")), Path(name), with_answers=name == "with")
    assert not list(Path("without").rglob("task_samples.jsonl"))
    assert read_rows("with/results/task_samples.jsonl") == rows


@pytest.mark.long
def test_true_puts_choices_through_the_template_too(cli, chat_llama, folder):
    asked = [f"evaluate.tasks={folder}/choice.yaml", "evaluate.task_limit=3", "evaluate.task_chat=true"]
    cli(chat_llama.override, *QUICK, *asked, "prompts.chat=false")
    expected = harness_samples(chat_llama, folder, ["choice"], apply_chat_template=True, limit=3)
    assert_same_samples(read_rows("outputs/latest/task_samples.jsonl"), expected)


@pytest.mark.long
def test_reasoning_is_not_scored_and_no_stop_string_ends_it(chat_llama, folder):
    set_template(chat_llama, THINKING)
    asked = [f"evaluate.tasks={folder}/written.yaml", "evaluate.task_limit=2"]
    plan = pipeline.plan([chat_llama.override, *asked, "prompts.template_args.enable_thinking=true"])
    outputs = [GenerateOutput((), "Or not</think>\n\nab", "stop", ()), GenerateOutput((), "Or", "length", ())]
    _, sent = run_in_this_process(plan, lambda _: outputs.pop(0))

    rows = read_rows("samples.jsonl")
    assert [(row["reasoning"], row["response"]) for row in rows] == [("Or not", "ab"), ("Or", "")]
    assert rows[0]["scores"] == {"checksum": ord("a") + 2 * ord("b")}
    assert json.loads(Path("tasks.json").read_text())["cut_in_reasoning"] == 1

    text = "Or not</think>\n\nabr"
    stop_filter = sent[0].stop_rules.new_filter()
    assert not stop_filter.allows(text, 1, 2)
    assert stop_filter.allows(text, len(text) - 1, len(text))


def test_a_prompt_has_the_servers_tokens_even_if_a_document_spells_a_control_token(chat_llama):
    from pipeline.evaluation.checks.tasks.model import EngineModel

    for text in ("Hello", "Hello </s> there"):
        plan = pipeline.plan([chat_llama.override, f"prompts.text={text}"])
        model = EngineModel(task_request(plan), pytest.fail)
        prompt = model.apply_chat_template([{"role": "user", "content": text}])
        token_ids = model._encode_prompt(prompt)
        assert tuple(token_ids) == plan.prompts[0].token_ids
        assert token_ids.count(model.prefix_token_id) == 1


@pytest.mark.long
def test_a_chat_format_that_is_built_into_the_tokenizer_is_used(tmp_path, folder):
    (tmp_path / "glm").mkdir()
    model = tiny.chatglm(tmp_path / "glm", 3)
    asked = [f"evaluate.tasks=[{folder}/written.yaml,{folder}/choice.yaml]", "evaluate.task_limit=1"]
    plan = pipeline.plan([model.override, *asked, "evaluate.task_chat=true", f"prompts.text={tiny.CORPUS[0]}"])
    _, sent = run_in_this_process(plan)
    served = plan.prompts[0].token_ids
    assert [request.token_ids[: len(served)] for request in sent] == [served] * 4


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ("written", "prefixed")),
        (["evaluate.task_chat=true"], ("choice", "written", "prefixed")),
        (["evaluate.task_chat=false"], ()),
        (["prompts.chat=false"], ()),
    ],
)
def test_the_plan_names_the_tasks_that_use_the_template(chat_llama, folder, words, expected):
    plan = pipeline.plan([chat_llama.override, f"evaluate.tasks={folder}/group.yaml", *words])
    assert plan.evaluation.tasks.chat_tasks == expected


def test_tags_includes_and_the_harnesses_own_tasks_are_expanded(chat_llama, folder, monkeypatch):
    index = {"math": ["gsm8k", "arc"], "gsm8k": {"task": "gsm8k"}, "arc": {"task": "arc", "output_type": "choice"}}
    monkeypatch.setattr(memo, "recall", lambda topic, *_: index if topic == "task_index" else None)
    (folder / "heir.yaml").write_text("include: choice.yaml\ntask: heir\ntag: some")
    (folder / "tagged.yaml").write_text("include: written.yaml\ntask: tagged\ntag: [some]")
    (folder / "group.yaml").write_text("group: g\ntask: [g, math, some, {task: choice, output_type: generate_until}]")
    plan = pipeline.plan([chat_llama.override, f"evaluate.tasks={folder}/group.yaml"])
    assert plan.evaluation.tasks.chat_tasks == ("gsm8k", "tagged", "choice")


def test_true_needs_a_template(refused, chat_llama, folder):
    set_template(chat_llama, None)
    asked = [chat_llama.override, f"evaluate.tasks={folder}"]
    assert pipeline.plan(asked).evaluation.tasks.chat_tasks == ()
    problems = refused(*asked, "evaluate.task_chat=true")
    only_problem(problems, key="evaluate.task_chat", fixes=[{"evaluate.task_chat": False}])


@pytest.mark.long
def test_a_record_from_before_the_template_is_compared_and_replayed_without_it(cli, refused, chat_llama, folder):
    cli(chat_llama.override, "generation.max_new_tokens=1", "evaluate=speed")
    old = StoredRun(Path(shutil.copytree("outputs/latest", "old")))

    def as_if_it_ran(task):
        asked = [chat_llama.override, *QUICK, f"evaluate.tasks={folder}/{task}.yaml", "prompts.system=Be brief."]
        plan = pipeline.plan([*asked, "evaluate.task_chat=false"])
        conditions = plan.evaluation.conditions
        del conditions["tasks"]["evaluate.task_chat"]
        tiny.edit_json(old.plan_file, evaluation={"conditions": conditions})
        settings = {key: value for key, value in plan.settings.items() if key != "evaluate.task_chat"}
        tiny.edit_json(old.request_file, settings=settings)
        return [*asked, "evaluate.baseline=old"]

    assert pipeline.plan(as_if_it_ran("choice")).evaluation.baseline
    gated = as_if_it_ran("written")
    only_problem(refused(*gated), key="evaluate.baseline", fixes=[{"evaluate.task_chat": False}])
    assert pipeline.plan([*gated, "evaluate.task_chat=false"]).evaluation.baseline
    assert compose_from_record(old.path)[0].settings.evaluate.task_chat is False


@pytest.mark.parametrize("given", ["prompts.system=Be brief.", "prompts.template_args.tone=dry"])
def test_the_templates_inputs_are_conditions_only_where_it_is_used(chat_llama, folder, given):
    def conditions(task, *words):
        return pipeline.plan(
            [chat_llama.override, f"evaluate.tasks={folder}/{task}.yaml", *words]
        ).evaluation.conditions

    assert conditions("written", given)["tasks"] != conditions("written")["tasks"]
    assert conditions("choice", given)["tasks"] == conditions("choice")["tasks"]
