"""Presets, recipes, overrides, and which of them wins."""

import codecs
import json
from pathlib import Path

import pytest
import yaml

import pipeline
from pipeline.api import sweeps
from pipeline.config.compose import compose, dump_yaml, to_tree, to_yaml
from pipeline.config.locations import Locations
from pipeline.config.schema import GROUPS, Settings
from pipeline.config.sweeps import expand_sweep
from tests.problems import find_problem, only_problem, problems_of


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def problems(*overrides):
    return problems_of(compose, overrides)


def suggested_key(problem):
    """Returns the key that the advice on an unknown key suggests, or None."""
    suggestion, question_mark, _ = problem.advice.partition("?")
    return suggestion.split()[-1] if question_mark else None


def test_every_packaged_preset_and_recipe_composes():
    choices = [f"{group}={name}" for group in (*GROUPS, "recipe") for name in Locations().options(group)]
    assert len(choices) > 40
    for choice in choices:
        grid = expand_sweep([choice], multirun=False)
        assert compose(grid.overrides(grid.points[-1])).origins, choice


def test_the_default_files_say_what_the_schema_says():
    schema = compose([]).values
    write("conf/config.yaml", "{}")
    assert compose([]).values == schema | {"model.source": None}
    assert compose([]).settings.generation == Settings().generation


@pytest.mark.parametrize(
    ("overrides", "tp", "pp"),
    [
        ([], 2, 3),
        (["parallel=tp4"], 4, 1),
        (["parallel.pp=5", "parallel=tp4"], 4, 5),
        (["parallel.tp=7"], 7, 3),
        (["~parallel.pp"], 2, 1),
        (["++parallel.pp=2"], 2, 2),
    ],
)
def test_precedence(overrides, tp, pp):
    write("recipes/mine.yaml", "parallel: tp2\nparallel.pp: 3\n")
    layout = compose([*overrides, "recipe=mine"]).settings.parallel
    assert (layout.tp, layout.pp) == (tp, pp)


def test_a_mappings_entries_are_set_one_by_one():
    write("recipes/mine.yaml", "select:\n  max: {kl: 1, ttft_ms: 2}\n  max.task.Arc.acc: 3")
    typed = ["recipe=mine", "select.max.kl=1e-3", "~select.max.ttft_ms", "select.objective=task.Arc.acc"]
    select = compose(typed).settings.select
    assert (select.max, select.objective) == ({"kl": 0.001, "task.Arc.acc": 3}, "task.Arc.acc")


def test_values_know_where_they_came_from():
    write("recipes/chat.yaml", "parallel: tp2\nlimits:\n  max_beam_width: 1\nevaluate: {max_kl: 1e-3}")
    config = compose(["recipe=chat", "generation.num_beams=2"])
    assert config.problem("limits.max_beam_width", "").origin == 'recipe "chat"'
    assert config.problem("parallel.tp", "").origin == "preset parallel=tp2"
    assert compose(["launch.devices=[2,3]"]).cite("launch.devices") == "launch.devices=[2,3]"
    assert config.settings.evaluate.max_kl == 0.001
    assert not config.stated("limits.max_seq_len")


def test_users_files_add_to_and_shadow_the_packaged_ones():
    write("conf/parallel/tp2.yaml", "tp: 2\npp: 9")
    write("elsewhere/parallel/tp3.yaml", "tp: 3")
    write("recipes/beams.yaml", "generation: {num_beams: 7}")
    assert compose(["parallel=tp2"]).settings.parallel.pp == 9
    assert compose(["parallel=tp3"], ["elsewhere"]).settings.parallel.tp == 3
    assert compose(["recipe=beams"]).settings.generation.num_beams == 7


@pytest.mark.parametrize(
    "text",
    ["Hello, world", "a=b", "It's", "你好", "cost ${x}", "${", "\\${x}", "null", "007", "???", "'q'", " [a] ", "a\nb"],
)
def test_text_is_taken_as_typed_and_survives_the_record(text):
    config = compose([f"prompts.text={text}", f"generation.stop={text}"])
    assert (config.settings.prompts.text, config.settings.generation.stop) == (text, (text,))
    write("again.yaml", to_yaml(config.values))
    assert compose(["recipe=again.yaml"]).settings == config.settings


@pytest.mark.parametrize("path", ["My Models/x (1)", "вопросы.txt", "a,b/c", "${x}/y", "a\\${x}", "1e5"])
def test_paths_are_taken_as_typed_and_survive_the_record(path):
    config = compose([f"model.source={path}", f"prompts.file={path}", f"output_dir={path}"])
    settings = config.settings
    assert (settings.model.source, settings.prompts.file, settings.cache_dir) == (path, path, f"{path}/cache")
    write("again.yaml", to_yaml(config.values))
    assert compose(["recipe=again.yaml"]).settings == settings


@pytest.mark.parametrize("tree", [["prompts.text=Once upon a time..."], {"name": "wait..."}, "wait..."])
def test_yaml_keeps_the_dots_that_end_its_last_value(tree):
    assert yaml.safe_load(dump_yaml(tree)) == tree


def test_a_recipe_is_what_pyyaml_writes_whichever_recipes_came_before():
    values = compose(["name=wait...", "prompts.text=你好 🦜"]).values
    for equal_value in (1, 1.0, True):
        user_values = {"vars": {"size": equal_value}}
        expected = yaml.safe_dump(to_tree(values) | user_values, sort_keys=False, allow_unicode=True)
        assert to_yaml(values, user_values) == expected


def test_in_a_recipe_paths_interpolate_and_text_does_not():
    write("r.yaml", "output_dir: out/${parallel.tp}\nprompts: {text: 'cost ${x}'}\ngeneration: {stop: [no, 1.10]}")
    settings = compose(["recipe=r.yaml", "parallel=tp2"]).settings
    assert (settings.cache_dir, settings.prompts.text) == ("out/2/cache", "cost ${x}")
    assert settings.generation.stop == ("no", "1.10")


def test_numbers_and_keywords_may_be_quoted():
    write("r.yaml", "limits: {max_batch_size: '4', max_seq_len: Max}\nprompts: {chat: 'False'}")
    settings = compose(["recipe=r.yaml"]).settings
    assert (settings.limits.max_batch_size, settings.limits.max_seq_len, settings.prompts.chat) == (4, "max", False)


def test_stop_takes_a_json_list():
    assert compose(['generation.stop=["\\n", "a,b"]']).settings.generation.stop == ("\n", "a,b")


def test_text_and_file_clear_each_other():
    write("recipes/r.yaml", "prompts: {file: questions.csv, column: q}")
    write("recipes/questions.csv", "q\nWhy?")
    assert compose(["recipe=r"]).settings.prompts.file == str(Path("recipes/questions.csv").resolve())
    assert compose(["recipe=r", "prompts.text=Hi"]).settings.prompts.file is None
    assert compose(["recipe=story", "prompts.file=x"]).settings.prompts.text is None


@pytest.mark.parametrize("override", ["model.source=org/other", "model=org/other"])
def test_another_source_drops_the_presets_shape(override):
    model = compose(["recipe=chatglm2_triton", override]).settings.model
    assert (model.source, model.shape, model.variant) == ("org/other", None, "auto")


def test_dtype_has_short_names():
    assert compose(["dtype=bf16"]).settings.dtype == compose(["dtype.compute=bf16"]).settings.dtype
    assert compose(["dtype=bf16"]).settings.dtype.compute == "bfloat16"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("generation.num_beam", "generation.num_beams"),
        ("+generation.num_beam", "generation.num_beams"),
        ("num_beams", "generation.num_beams"),
        ("temprature", "generation.temperature"),
        ("paralel.tp", "parallel.tp"),
        ("generation.max_tokens", "generation.max_new_tokens"),
        ("precision", "dtype"),
        ("model.dtype", "dtype"),
        ("speculative.model", "speculate.model"),
        ("speculat.dtype", "speculate.dtype"),
        ("eval", "evaluate"),
        ("generation.temp", "generation.temperature"),
        ("evaluate.max_", None),
        ("evaluate.toler", None),
        ("input_text", "prompts.text"),
        ("generation.top_a", None),
        ("parallel.cp", None),
        ("limits.max", None),
        ("serve.workers_count", None),
        ("hardware.vendor", None),
        ("debug", None),
        ("epochs", None),
    ],
)
def test_an_unknown_key_gets_a_suggestion_only_if_one_could_be_meant(typed, meant):
    problem = only_problem(problems(f"{typed}=2"), subject=typed.lstrip("+"))
    assert suggested_key(problem) == meant


@pytest.mark.parametrize(
    ("key", "instead"),
    [("parallel.world_size", "parallel.tp"), ("checkpoint_dir", "model.source"), ("generation", "generation.seed")],
)
def test_a_key_that_is_no_setting_is_told_what_to_set(key, instead):
    assert instead in only_problem(problems(f"+{key}=2"), subject=key).advice


@pytest.mark.parametrize(
    ("group", "name", "meant", "advised"),
    [
        ("hardware", "a100", ["a100_40gb", "a100_80gb"], "hardware.sm"),
        ("hardware", "4090", ["rtx4090"], ""),
        ("hardware", "gpu", ["auto"], ""),
        ("hardware", "v100", [], "hardware.sm"),
        ("hardware", "h20", [], "hardware.sm"),
        ("backend", "trt", ["tensorrt"], ""),
        ("backend", "TensorRT-LLM", ["trtllm"], ""),
        ("backend", "tgi", [], ""),
        ("dtype", "int4_awq", [], "AWQ"),
        ("dtype", "int3", [], ""),
        ("parallel", "tp3", [], "parallel.tp"),
        ("model", "smolm2", ["smollm2"], "./smolm2"),
        ("model", "llama3_405b", [], ""),
        ("recipe", "beam", ["beams"], ""),
        ("recipe", "store", ["story"], ""),
        ("recipe", "best", [], ""),
    ],
)
def test_an_unknown_preset_is_offered_only_those_that_could_be_meant(group, name, meant, advised):
    problem = only_problem(problems(f"{group}={name}"), key=group, value=name, fixes=[{group: each} for each in meant])
    assert advised in problem.advice


@pytest.mark.parametrize(
    ("override", "value", "advised"),
    [
        ("parallel.tp=0", 0, "from 1"),
        ("parallel.tp=1.5", 1.5, "from 1"),
        ("parallel.tp=true", True, "from 1"),
        ("parallel.tp=", "", "from 1"),
        ("parallel.tp=[a,{b:1}]", ["a", {"b": 1}], "from 1"),
        ("parallel.tp=${nothing}", "${nothing}", "\\${"),
        ("parallel.tp=1,2", "1,2", "-m"),
        ("parallel=tp1,tp2", "tp1,tp2", "-m"),
        ("parallel.tp=(", "(", "number"),
        ("generation.top_p=0", 0, "above 0"),
        ("generation.temperature=nan", pytest.approx(float("nan"), nan_ok=True), "from 0"),
        ("generation.temperature=inf", float("inf"), "from 0"),
        ('generation.stop=[""]', '[""]', "empty"),
        ("prompts.overflow=cut", "cut", "keep_start"),
    ],
)
def test_a_bad_value_is_refused_with_what_the_key_takes(override, value, advised):
    assert advised in only_problem(problems(override), key=override.partition("=")[0], value=value).advice


def test_text_that_is_not_utf8_is_refused():
    assert "UTF-8" in only_problem(problems("prompts.text=caf\udce9"), subject="prompts.text").cause


def test_every_problem_is_reported_at_once():
    write("conf/limits/mine.yaml", "max_batch: 3")
    write("r.yaml", "generation: {top_k: many}")
    found = problems("paralel=tp2", "parallel.tp=-1", "limits=mine", "recipe=r.yaml")
    at_fault = {problem.key or problem.subject for problem in found}
    assert (len(found), at_fault) == (4, {"paralel", "parallel.tp", "limits.max_batch", "generation.top_k"})
    misspelt = find_problem(found, subject="limits.max_batch", origin="preset limits=mine")
    assert suggested_key(misspelt) == "limits.max_batch_size"


RECIPE = "# 说明\nparallel: tp2\nprompts:\n  text: |\n    café\n    two\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        RECIPE.replace("\n", "\r").encode(),
        f"---\n{RECIPE}limits:\n...\n".encode(),
    ],
)
def test_a_recipe_as_editors_save_it(saved):
    Path("r.yaml").write_bytes(saved)
    settings = compose(["recipe=r.yaml"]).settings
    assert (settings.parallel.tp, settings.prompts.text) == (2, "café\ntwo\n")


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("parallel: tp2\nparallel: tp4", ["line 2", "parallel"]),
        ("generation:\n\tnum_beams: 2", ["line 2", "YAML"]),
        ("parallel=tp2", ["key: value"]),
        ("defaults: beams", ["_self_"]),
        ("prompts:\n  text: [a, b]", ["line 2", "prompts.text"]),
        ("model:\n  shape: &a {x: *a}", ["aliases"]),
    ],
)
def test_a_recipe_that_cannot_be_read_names_the_cause(text, facts):
    write("r.yaml", text)
    (problem,) = problems("recipe=r.yaml")
    assert [fact for fact in ("r.yaml", *facts) if fact not in problem.cause] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [beam]", {"value": "beam", "origin": 'recipe "r.yaml"', "fixes": [{"recipe": "beams"}]}),
        ("defaults: [r.yaml]", {"value": "r.yaml", "origin": None, "fixes": []}),
    ],
)
def test_a_recipe_cannot_build_on_a_missing_recipe_or_on_itself(text, expected):
    write("r.yaml", text)
    only_problem(problems("recipe=r.yaml"), key="recipe", **expected)


def test_a_misspelt_section_in_a_recipe():
    write("r.yaml", "generaton:\n  seed: 1")
    problem = only_problem(problems("recipe=r.yaml"), subject="generaton", origin='recipe "r.yaml"')
    assert suggested_key(problem) == "generation"


def test_tasks_are_listed_with_or_without_brackets():
    for typed in ("arc_easy, My Tasks/é.yaml", "[arc_easy,'My Tasks/é.yaml']"):
        assert compose([f"evaluate.tasks={typed}"]).settings.evaluate.tasks == ("arc_easy", "My Tasks/é.yaml")


def test_flags_go_anywhere(cli):
    write("mine/parallel/tp3.yaml", "tp: 3")
    shown = cli("parallel=tp3", "--cfg", "job", "prompts.text=a, b", "--config-dir", "mine").out
    assert (yaml.safe_load(shown)["parallel"]["tp"], yaml.safe_load(shown)["prompts"]["text"]) == (3, "a, b")
    parallel = {"tp": 1, "pp": 1, "dp": 1, "ep": False}
    assert json.loads(cli("--cfg", "job", "--json", "-p", "parallel").out) == {"parallel": parallel}
    assert "tp2pp2, tp3" in cli("plan", "--help", "--config-dir=mine").out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["biuld"], "pipeline build"),
        (["run", "prompts.text=Hello", "world"], "quote"),
        (["--nope"], "--nope"),
        (["-p", "Hello"], "prompts.text"),
        (["replay", "outputs/latest", "--cfg", "job"], "config.yaml"),
        (["plan", "gpt2", "--cfg", "job"], "model=gpt2"),
        (["--seed", "-1"], "1 problem"),
        (["help"], "pipeline --help"),
        (["eval"], "pipeline evaluate"),
        (["plan", "--multi"], "--multirun"),
        (["-m", "gpt2"], "model=gpt2"),
        (["plan", "mine.yaml"], "recipe=mine.yaml"),
        (["plan", "parallel.tp", "=", "2"], "parallel.tp=VALUE"),
        (["build", "--tp_size", "2"], "parallel.tp=2"),
        (["build", "--model", "gpt2", "--max-batch-size=8"], "limits.max_batch_size=8"),
        (["--input_text", "Hi there"], "'prompts.text=Hi there'"),
        (["--world_size", "2"], "parallel.tp × parallel.pp"),
        (["cache", "prune", "--dryrun"], "--dry-run"),
    ],
)
def test_a_mistyped_command(refusal, words, said):
    assert said in refusal(*words)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: pipeline.plan("parallel=tp2"), "['parallel=tp2']"),
        (lambda: sweeps.sweep({"parallel": "tp2"}), "['parallel=tp2']"),
        (lambda: pipeline.plan(config_dirs="conf"), "config_dirs"),
        (lambda: pipeline.run(until="plan"), "convert, build, run, evaluate"),
        (lambda: sweeps.sweep("dtype=int8,int4"), "['dtype=int8,int4']"),
        (lambda: sweeps.report(Path("outputs/latest")), "['outputs/latest']"),
    ],
)
def test_a_slip_in_a_call_from_python(call, said):
    with pytest.raises((TypeError, ValueError)) as raised:
        call()
    assert said in str(raised.value)
