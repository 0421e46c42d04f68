"""A recipe means what its script meant: the right command, with that command's settings and no other's."""

import json
import re
from pathlib import Path

import pytest
import yaml

from pipeline import Refused
from pipeline.config.compose import compose
from pipeline.importing.left_out import NO_COUNTERPART
from pipeline.importing.selection import MAX_CONDITIONAL_COMMANDS
from tests import servers, tiny
from tests.importing.conftest import BUILD, CONVERT, QWEN, RUN, in_one_note, on_one_line, report, settings, undecided
from tests.models.test_adapters import adapt
from tests.problems import only_problem
from tests.trtllm import family as family  # vLLM's CPU kernels need those heads of 32 too
from tests.trtllm import llama as llama

SERVE = f"vllm serve {QWEN}"
# What every recipe from `vllm serve` has, where vLLM's defaults differ from ours.
VLLM_OPTIONS = {"options": {"generation-config": "auto", "reasoning-parser": ""}}
VLLM_RECIPE = {
    "model": "qwen3_8b",
    "limits": {"max_seq_len": "max"},
    "backend": {"name": "vllm"},
    "serve": VLLM_OPTIONS,
}
ENGINE = (CONVERT.replace("./m", QWEN), BUILD)
SMOKE = "python run.py --engine_dir engine --max_output_len 3 --stop_words END --input_text hi --max_input_length 9"


@pytest.mark.parametrize(
    "lines",
    [
        [*ENGINE, SMOKE, "trtllm-serve engine --port 81"],
        [*ENGINE, "trtllm-serve engine --port 81 &", SMOKE],
        [*ENGINE, SMOKE, "python launch_triton_server.py --http_port 81"],
    ],
)
def test_a_smoke_test_leaves_nothing_in_the_servers_recipe(imported, planned, lines):
    outcome = imported(*lines)
    recipe = yaml.safe_load(outcome.out)
    assert not recipe.keys() & {"prompts", "limits"}
    assert recipe.get("generation", {}).keys() <= {"temperature"}
    assert on_one_line(outcome.err, ("run.py", "--max_output_len 3", "--stop_words END", "--max_input_length 9"))
    assert planned("serve.port", "backend.name") == {"serve.port": 81, "backend.name": "trtllm"}


def test_an_engine_that_was_built_elsewhere_is_served_as_an_engine(imported):
    imported(f"{SMOKE} --tokenizer_dir t", "trtllm-serve engine")
    expected = {"engine": "engine", "backend.name": "trtllm", "model.tokenizer": "t", "generation.stop": ()}
    assert settings(*expected) == expected


def test_one_runs_sampling_does_not_reach_anothers_prompt(imported):
    imported(
        f"{RUN} --input_text first --top_k 40 --temperature 0.7 --repetition_penalty 1.2",
        f"{RUN} --input_text second",
        "python summarize.py --engine_dir engine --num_beams 4",
    )
    assert yaml.safe_load(Path("recipe.yaml").read_text())["generation"] == {"max_new_tokens": 8}
    assert settings("prompts.text") == {"prompts.text": "second"}


@pytest.mark.parametrize(
    "script",
    [
        "A || B",
        "A 2>&1 | tee log || { echo again; B; }",
        "exec A\nB",
        "exec > log\n(exec echo)\nexec echo &\nA",
        "A && exit 0\nB",
        "if ! A; then B; fi",
        "if A; then echo done; else B; fi",
        "start() { A; }; start || B",
        "curl -s localhost/health || A",
        "[ -d x ] || exit 1\nA || exit 2",
        "A\nvllm serve --help",
        "A\nvllm serve a/b --help=all\ntrtllm-build -h",
        "A\ndocker image inspect vllm/vllm-openai\ndocker pull vllm/vllm-openai:latest\ndocker logs vllm-openai",
        "A\ndocker exec vllm-openai nvidia-smi\ndocker run --rm --entrypoint nvidia-smi vllm/vllm-openai",
        "A\ncommand -v trtllm-build\nsudo pkill trtllm-serve\ntrtllm-serve disaggregated -c d.yaml",
    ],
)
def test_the_recipe_is_for_the_command_that_runs(imported, script):
    commands = {"A": f"{SERVE} -tp 2", "B": "vllm serve a/b"}
    outcome = imported(re.sub(r"\b[AB]\b", lambda letter: commands[letter[0]], script))
    assert yaml.safe_load(outcome.out) == VLLM_RECIPE | {"parallel": {"tp": 2}}
    assert not in_one_note(report().left_out, ["engine"])
    assert report().unknown == []


def test_a_fallback_is_named(imported):
    imported(f"{SERVE} -tp 2 ||", SERVE)
    assert in_one_note(report().left_out, ("(line 2)", "(line 1)", "fails"))


@pytest.mark.parametrize(
    "script",
    [
        "if nvidia-smi; then {a}; else {b}; fi",
        "if [ -d x ]; then exec {a}; fi; {b}",
        "if [ -d x ]; then {a}; exit; fi; {b}",
        "case $1 in big) {a};; small) {b};; *) exit 1;; esac",
        "[ -d x ] && {a} || {b}",
        "start() {{ if [ -d x ]; then {a}; return; fi; {b}; }}; start",
    ],
)
def test_of_branches_that_only_a_run_decides_the_recipe_has_what_they_agree_on(imported, script):
    outcome = imported(script.format(a=f"{SERVE} --port 81 -tp 4", b=f"{SERVE} --port 81 -tp 2"))
    assert yaml.safe_load(outcome.out) == VLLM_RECIPE | {"serve": VLLM_OPTIONS | {"port": 81}}
    assert undecided(outcome) == ["parallel.tp"]
    assert "parallel.tp (4 or 2)" in outcome.err
    assert not in_one_note(report().left_out, ["vllm serve"])


@pytest.mark.parametrize(
    ("script", "key"),
    [
        ("if [ -d x ]; then vllm serve a/b; else vllm serve c/d; fi", "model.source"),
        ("vllm serve $MODEL", "model.source"),
        ("vllm serve --config absent.yaml", "model.source"),
        ("vllm serve --chat-template templates/chat --api-key abc/def", "model.source"),
        (f"{SERVE} --lora-modules support=$LORA", "model.adapter"),
        (f"{ENGINE[0]}; {BUILD} --lora_dir a b; {RUN} --lora_task_uids 0 1", "model.adapter"),
        ("python run.py --engine_dir $E --max_output_len 8", "engine"),
    ],
)
def test_a_recipe_whose_model_is_undecided_runs_no_other(imported, refused, script, key):
    assert undecided(imported(script)) == [key]
    assert f"{key}=???" in only_problem(refused("plan", "recipe=recipe.yaml")).sentence()


def test_an_undecided_model_can_be_given_on_the_command_line(cli, imported, llama, standin_vllm):
    imported("vllm serve $MODEL -tp 2")
    plan = json.loads(
        cli("plan", "recipe=recipe.yaml", llama.override, f"backend.command={standin_vllm}", "--json").out
    )
    assert (plan["settings"]["model.source"], plan["settings"]["parallel.tp"]) == (str(llama.path), 2)


def test_a_build_that_is_skipped_once_it_is_done_is_imported(imported):
    outcome = imported(f"if [ ! -d engine ]; then {CONVERT} && {BUILD}; fi", RUN)
    assert (outcome.err, settings("model.source", "engine")) == ("", {"model.source": "./m", "engine": None})


def test_a_last_command_that_may_not_run_is_said(imported):
    imported(SERVE, f"if [ $? != 0 ]; then {SERVE} -tp 2; fi")
    (note,) = report().unknown
    assert re.findall(r"line \d", note) == ["line 2", "line 1"]


def test_too_many_conditional_commands_are_refused(refused):
    script = "\n".join([f"[ -d x ] && {SERVE}"] * (MAX_CONDITIONAL_COMMANDS + 1))
    only_problem(refused("import", script), limit=MAX_CONDITIONAL_COMMANDS)


@pytest.mark.parametrize(
    "script",
    [
        "source prod.env\n{serve}",
        "TP=2\n. $HERE/prod.env\n{serve}",
        "cd $APP; source here.env\n{serve}",
        "curl -s $URL > here.env; source here.env\n{serve}",
        "export $(grep -v '#' prod.env | xargs)\n{serve}",
        'eval "$(./settings)"\n{serve}',
        "docker run --env-file prod.env image bash -c '{serve}'",
    ],
)
def test_a_variable_that_an_unread_file_may_set_is_not_guessed(imported, script):
    Path("here.env").write_text("TP=8\n")
    outcome = imported(script.format(serve=f"{SERVE} -tp ${{TP:-1}}"))
    assert undecided(outcome) == ["parallel.tp"]
    assert on_one_line(outcome.err, ("-tp", "$TP", "cannot be read"))


@pytest.mark.parametrize(
    ("script", "before"),
    [
        ("TP=2; source conf/prod.env; {serve}", []),
        ("cd conf; . ./prod.env; {serve}", []),
        ("set -a; source conf/prod.env; bash -c '{serve}'", []),
        ("docker run --env-file conf/prod.env image bash -c '{serve}'", []),
        ("source $HERE/prod.env; {serve}", ["conf/prod.env"]),
        ("source absent.env; {serve}", ["TP=4"]),
        ("TP=4; source .venv/bin/activate; source ~/.bashrc; {serve}", []),
    ],
)
def test_a_file_of_variables_is_read(imported, script, before):
    Path("conf").mkdir()
    Path("conf/prod.env").write_text("# production\nTP=4\nHF_TOKEN=SECRET\n")
    outcome = imported(script.format(serve=f"{SERVE} -tp ${{TP:-1}} --revision ${{HF_TOKEN:-main}}"), before=before)
    assert settings("parallel.tp") == {"parallel.tp": 4}
    assert "SECRET" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("last", "adapter", "said"),
    [
        (f"{RUN} --lora_task_uids -1", None, "--lora_task_uids -1"),
        (RUN, None, "--lora_task_uids"),
        (f"{RUN} --lora_task_uids 1 1", "b", ""),
        (f"{RUN} --lora_dir c --lora_task_uids 0", "c", ""),
        (f"{RUN} --lora_task_uids 0; trtllm-serve engine", None, "model.adapter"),
    ],
)
def test_an_engines_adapter_is_merged_only_where_it_was_applied(imported, last, adapter, said):
    outcome = imported(CONVERT, f"{BUILD} --lora_dir a b", last)
    assert settings("model.adapter") == {"model.adapter": adapter}
    assert said in outcome.err


@pytest.mark.parametrize(
    ("flags", "adapter", "name", "modules", "said"),
    [
        ("--lora-modules support=./s --served-model-name support", "./s", "support", None, "merged"),
        ("--served-model-name base --lora-modules support=./s", None, "base", ["support=./s"], "model.adapter=./s"),
        ("""--lora-modules '{"name": "sql", "path": "./q"}'""", None, None, ["sql=./q"], "model.adapter=./q"),
        ("--lora-modules a=./a b=./b --served-model-name b", None, "b", ["a=./a", "b=./b"], "model.adapter=./a"),
        ("--lora-modules a=./a b=./b", None, None, ["a=./a", "b=./b"], "model.adapter=./b"),
    ],
)
def test_vllms_adapter_is_served_under_its_name(imported, flags, adapter, name, modules, said):
    outcome = imported(f"{SERVE} --enable-lora {flags}")
    assert settings("model.adapter", "serve.model_name") == {"model.adapter": adapter, "serve.model_name": name}
    options = settings("serve.options")["serve.options"]
    assert options.get("lora-modules") == modules
    assert options.get("enable-lora", False) == bool(modules)
    assert said in outcome.err
    assert not in_one_note(report().left_out, ["--lora-modules"])
    assert NO_COUNTERPART not in outcome.err


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
def test_an_imported_server_answers_as_peft_does_with_the_models_penalty(imported, own_llama, standin_vllm, tmp_path):
    tuned = adapt(own_llama, tmp_path / "lora", target_modules="all-linear")
    tiny.edit_json(own_llama.path / "generation_config.json", repetition_penalty=1.5)
    imported(
        f"vllm serve {own_llama.path} --dtype float32 --lora-modules support={tuned.path} --served-model-name support"
        """ --override-generation-config '{"temperature": 0, "max_new_tokens": 24}'"""
    )
    ids = list(range(5, 15))
    here = ("hardware=cpu", f"backend.command={standin_vllm}", "launch.threads=1")
    with servers.serving("recipe=recipe.yaml", *here) as server:
        answer = server.post(
            "/v1/completions", model="support", prompt=ids, max_tokens=24, return_token_ids=True
        ).json()
    expected = generated(tuned, ids, repetition_penalty=1.5)
    assert expected not in (generated(tuned, ids), generated(own_llama, ids, repetition_penalty=1.5))
    assert answer["choices"][0]["token_ids"] == expected


def generated(model, ids, **settings):
    return list(model.generate(ids, 24, **settings))


@pytest.mark.parametrize(
    "script",
    [
        "python build.py --model_dir {model}; python run.py --max_output_len 8",
        "python build.py --model_dir {model}; python launch_triton_server.py",
        "vllm serve {model} --generation-config vllm",
        "trtllm-serve {model}",
    ],
)
def test_a_program_that_never_read_generation_config_gets_none_of_it(imported, planned, own_llama, script):
    tiny.edit_json(own_llama.path / "generation_config.json", repetition_penalty=1.5, do_sample=True, top_k=5)
    imported(f"vllm serve {own_llama.path}")
    assert planned("generation.repetition_penalty") == {"generation.repetition_penalty": 1.5}
    imported(script.format(model=own_llama.path))
    temperature = 1 if "serve " in script else 0
    expected = {"generation.repetition_penalty": 1, "generation.top_k": 0, "generation.temperature": temperature}
    assert planned(*expected) == expected


def test_a_script_that_names_no_model_does_not_run_the_default_one(imported):
    imported(f"{BUILD} --max_batch_size 4", RUN)
    with pytest.raises(Refused, match=r"model\.source"):
        compose(["recipe=recipe.yaml"])
    assert compose(["recipe=recipe.yaml", "model=qwen3_8b"]).values["model.source"] == QWEN
