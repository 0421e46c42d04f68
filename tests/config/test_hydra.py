"""The habits of Hydra's users: recipes on recipes, experiments, groups of their own, flags and `hydra` settings."""

import json
import os
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import pipeline
from pipeline.config.compose import compose, to_yaml
from pipeline.config.overrides import as_overrides
from pipeline.config.sweeps import expand_sweep
from tests.api.test_sweeps import summary
from tests.config.test_config import problems, suggested_key, write
from tests.problems import find_problem, only_problem, problems_of

GLOBAL = "# @package _global_\n"


def values(*overrides):
    return compose(overrides).values


def subset(expected, *overrides):
    found = values(*overrides)
    return {key: found[key] for key in expected}


@pytest.fixture
def recipes():
    write(
        "recipes/base.yaml",
        "parallel: tp2\nlimits.max_seq_len: 99\nselect.max: {kl: 1}\ngeneration: {seed: 1, top_k: 4}",
    )
    write("recipes/top.yaml", "defaults: [base, _self_]\nlimits: latency\nselect.max: {ttft_ms: 2}\ngeneration.seed: 2")
    write("recipes/under.yaml", "defaults: [_self_, base, {override /dtype: int8}]\ngeneration.seed: 3")
    write("recipes/other.yaml", "generation.seed: 4")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("top", {"parallel.tp": 2, "generation.seed": 2, "select.max": {"kl": 1, "ttft_ms": 2}}),
        ("top", {"limits.max_batch_size": 1, "limits.max_seq_len": "auto"}),  # a preset replaces its group
        ("under", {"generation.seed": 1, "dtype.weights": "int8"}),
        ("[top,other]", {"generation.seed": 4, "generation.top_k": 4}),
        ("[other, top]", {"generation.seed": 2}),
    ],
)
def test_recipes_build_on_each_other(recipes, typed, expected):
    assert subset(expected, f"recipe={typed}") == expected


def test_a_value_names_the_recipe_that_it_came_from_and_a_path_is_found_beside_that(recipes):
    write("team/shared.yaml", "prompts.file: questions.txt\nsweep: {dtype: [int8, int4], generation.seed: [1, 2]}")
    write("team/questions.txt", "Why?")
    write("recipes/mine.yaml", "defaults: [top, ../team/shared]\ndtype: int4")
    assert list(expand_sweep(["recipe=mine"], multirun=False).axes) == ["generation.seed"]
    config = compose(["recipe=mine", "generation.seed=1"])
    assert config.problem("generation.top_k", "").origin == 'recipe "base"'
    assert config.settings.prompts.file == str(Path("team/questions.txt").resolve())


def test_a_recipe_may_build_on_the_one_that_it_shadows():
    write("recipes/beams.yaml", "defaults: [beams]\ngeneration.num_beams: 7")
    assert subset(["parallel.tp", "generation.num_beams"], "recipe=beams") == {
        "parallel.tp": 2,
        "generation.num_beams": 7,
    }


def test_a_recipe_typed_twice_is_not_lost_in_silence(cli, llama):
    plan = pipeline.plan([llama.override, "recipe=beams", "recipe=small"])
    assert (plan.generation.num_beams, plan.engine.precision) == (1, "int8")
    assert any("recipe=[beams,small]" in note for note in plan.notes)
    assert "recipe=[beams,small]" in cli("recipe=beams", "recipe=small", "--cfg", "job").err
    assert expand_sweep(["recipe=[beams,small],[story]"]).axes == {"recipe": ["[beams,small]", "[story]"]}


@pytest.fixture
def project():
    fast = "defaults:\n  - /paths: default\n  - override /parallel: tp2\nparallel: {pp: 2}\ndtype: {group_size: 64}\n"
    write("conf/experiment/fast.yaml", GLOBAL + fast + "output_dir: ${paths.out}/x\nprompts: {text: 'no ${x'}")
    write("conf/experiment/slow.yaml", GLOBAL + "launch: {account: lab, time: 1:30:00}")
    write("conf/paths/default.yaml", "root: ${oc.env:HOME}\nout: ${.root}/logs\nunused: ${oc.env:NOT_SET_ANYWHERE}")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["+experiment=fast"], {"parallel.tp": 2, "parallel.pp": 2, "cache_dir": f"{Path.home()}/logs/x/cache"}),
        (["experiment=fast", "paths.root=/a"], {"output_dir": "/a/logs/x", "prompts.text": "no ${x"}),
        (["parallel=tp1", "+experiment=fast"], {"parallel.tp": 1, "parallel.pp": 1}),
        (["+experiment=fast", "dtype=int4"], {"dtype.weights": "int4", "dtype.group_size": 64}),
        (["+experiment=fast", "recipe=beams", "prompts.file=x"], {"parallel.pp": 1, "prompts.text": None}),
        (["+experiment=slow", "launch=slurm"], {"launch.account": "lab", "launch.time": "1:30:00"}),
        (["+experiment=fast", "+paths.n=3", "generation.seed=${paths.n}"], {"generation.seed": 3}),
        (["vars.n=5", "+vars.m=${vars.n}", "generation.top_k=${vars.m}"], {"generation.top_k": 5}),
    ],
)
def test_experiments_and_groups_of_ones_own(project, typed, expected):
    assert subset(expected, *typed) == expected


@pytest.mark.parametrize(
    ("typed", "expected", "fact"),
    [
        ("+experiment=fsat", {"key": "experiment", "fixes": [{"experiment": "fast"}]}, ""),
        ("+experiment=fast paths.ot=x", {"subject": "paths.ot"}, "+paths.ot="),
        ("+lr=0.1", {"subject": "lr"}, "vars"),
        ("hydra/launcher=ray", {"key": "hydra/launcher", "value": "ray", "fixes": []}, "joblib"),
        ("hydra.run.folder=x", {"subject": "hydra.run.folder"}, "--cfg hydra"),
        ("hydra.launcher.n_jobs=2", {"subject": "hydra.launcher.n_jobs"}, "hydra/launcher=joblib"),
        ("hydra.launcher=joblib", {"key": "hydra.launcher", "fixes": [{"hydra/launcher": "joblib"}]}, ""),
        ("hydra.verbose=3", {"subject": "hydra.verbose"}, "true"),
        ("+hydra.job.env_set.A=[1]", {}, "hydra.job.env_set"),
        ("recipe=~nobody_at_all/x", {"key": "recipe", "value": "~nobody_at_all/x"}, ""),
        ("backend.options.a=${oc.env:HF_TOKEN,x}", {"subject": "backend.options.a", "value": None}, "secret"),
        ("hydra.job.chdir=true", {"subject": "hydra.job.chdir"}, "working folder"),
        ("hydra.mode=sometimes", {"subject": "hydra.mode"}, "sometimes"),
        ("hydra.run.dir=${nothing}", {"subject": "hydra.run.dir"}, "nothing"),
        ("hydra.searchpath=[file://nowhere]", {"subject": "hydra.searchpath"}, "nowhere"),
    ],
)
def test_an_override_that_cannot_be_honoured_is_refused_by_name(project, refused, typed, expected, fact):
    assert fact in only_problem(refused("plan", *typed.split()), **expected).sentence()


@pytest.mark.parametrize(
    ("file", "text", "expected", "fact"),
    [
        ("experiment/x", "output_dir: o", {"subject": "conf/experiment/x.yaml"}, "@package _global_"),
        ("experiment/x", "generation: {seed: 1}", {"subject": "conf/experiment/x.yaml"}, "@package _global_"),
        ("experiment/x", GLOBAL + "hydra: {searchpath: [conf]}", {"subject": "hydra.searchpath"}, "root config"),
        ("experiment/x", GLOBAL + "generaton: {seed: 1}", {"subject": "generaton"}, "generation"),
        ("experiment/x", GLOBAL + "parallel: tp2", {"subject": "parallel"}, "override /parallel"),
        ("experiment/x", GLOBAL + "model: {source: '???'}", {"fixes": [{"model.source": "VALUE"}]}, ""),
        ("experiment/x", GLOBAL + "hydra: {help: {app_name: a}}", {"subject": "hydra.help.app_name"}, "--help"),
        ("experiment/x", "defaults: [x]", {}, "includes itself"),
        ("parallel/x", "hydra: {run: {dir: x}}", {"subject": "parallel.hydra"}, "@package _global_"),
        ("config", "generation: {num_beam: 2}\n", {"origin": "conf/config.yaml"}, "generation.num_beams"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused_by_name(project, refused, file, text, expected, fact):
    write(f"conf/{file}.yaml", text)
    typed = {"experiment/x": ["+experiment=x"], "parallel/x": ["parallel=x"], "config": []}[file]
    assert fact in find_problem(refused("plan", *typed), **expected).sentence()


def test_interpolation_works_anywhere_and_survives_the_record(monkeypatch):
    monkeypatch.setenv("WHO", "me ${x}")
    recipe = """
        vars: {layout: pp2, sampling: {temperature: 0.5, seed: 9}, gpu: 1}
        parallel: ${vars.layout}
        generation: ${vars.sampling}
        launch.devices: [0, '${vars.gpu}']
        backend.options: {a: {b: '${oc.env:WHO}'}, kv.dtype: fp8}
        output_dir: ${hydra:runtime.cwd}/${now:%Y}/${hydra:runtime.choices.parallel}
    """
    write("r.yaml", recipe)
    config = compose(["recipe=r.yaml", "generation.seed=2", "backend.options.kv.size.n=${vars.gpu}"])
    expected = {"parallel.pp": 2, "generation.temperature": 0.5, "generation.seed": 2, "launch.devices": (0, 1)}
    expected["backend.options"] = {"a": {"b": "me ${x}"}, "kv": {"dtype": "fp8", "size": {"n": 1}}}
    expected["output_dir"] = f"{Path.cwd()}/{date.today().year}/pp2"
    assert {key: config.values[key] for key in expected} == expected
    write("again.yaml", to_yaml(config.values, config.user_values))
    assert compose(["recipe=again.yaml"]).settings == config.settings
    assert values("recipe=r.yaml", "~backend.options.kv.dtype")["backend.options"] == {"a": {"b": "me ${x}"}}


def bomb(key):
    rows = [f"  k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join([f"{key}:", "  k0: &k0 x", *rows])


def test_what_would_expand_without_end_is_refused():
    write("r.yaml", bomb("vars"))
    write("conf/model/x.yaml", bomb("shape"))
    for typed in ("recipe=r.yaml", "model=x"):
        assert "100,000 values" in problems(typed)[0].cause
    write("r.yaml", "vars:\n  k0: x\n" + "".join(f"  k{n}: ${{.k{n - 1}}}${{vars.k{n - 1}}}\n" for n in range(1, 40)))
    only_problem(problems("recipe=r.yaml", "output_dir=x"), limit=10_000)
    for n in range(30):
        write(f"recipes/r{n}.yaml", f"defaults: [r{n - 1}, r{n - 1}]" if n else "")
    only_problem(problems("recipe=r29"), key="recipe", value="r29", limit=100)


@pytest.mark.parametrize(
    "theirs",
    ["lr: 0.1\ndtype: float32", "defaults: [{model: resnet}, {db: '???'}]\nmodel: {depth: 5}\noutput_dir: theirs"],
)
def test_another_programs_root_is_left_alone(llama, theirs):
    write("conf/config.yaml", theirs)
    write("conf/model/resnet.yaml", "width: 64")
    write("conf/parallel/mine.yaml", "tp: 3")
    plan = pipeline.plan([llama.override, "parallel=mine"])
    assert (plan.world_size, plan.output_dir) == (3, str(Path("outputs").absolute()))
    assert any("conf/config.yaml" in note and "--config-name" in note for note in plan.notes)
    assert compose([]).settings.model.source == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("root", "site", "typed", "expected"),
    [
        ("defaults: [{site: a}]", "model: {source: a/b}", [], {"model.source": "a/b"}),
        ("defaults: [{model: '???'}]\noutput_dir: o", "", ["model=./x"], {"model.source": "./x", "output_dir": "o"}),
        ("model: {weights: random}", "", [], {"model.weights": "random"}),
        ("defaults: [{site: a}]", "defaults: [{/parallel: tp2}]", ["parallel=tp4"], {"parallel.tp": 4}),
        ("defaults: [{model: gpt2}, {optional site: '${model}'}]", "", ["model=./x"], {"model.source": "./x"}),
        ("defaults: [{model: chatglm2}, {site: a}]", "model: {source: a/b}", [], {"model.variant": "chatglm2"}),
    ],
)
def test_a_root_with_nothing_foreign_composes_as_in_hydra(root, site, typed, expected):
    write("conf/config.yaml", root)
    write("conf/site/a.yaml", GLOBAL + site)
    assert subset(expected, *typed) == expected


def test_a_preset_that_beats_an_experiment_is_whole_and_a_recipe_may_pick_both():
    write("conf/experiment/x.yaml", GLOBAL + "model: {source: a/b}\ngeneration: {seed: 5}")
    write("r.yaml", "experiment: x\nmodel: llama3_8b")
    assert values("recipe=r.yaml") == values("model=llama3_8b", "generation.seed=5")
    scaling = values("model=llama3_8b", "model.shape.rope_scaling={factor:2}")["model.shape"]["rope_scaling"]
    assert scaling == {"factor": 2}


def test_a_recipes_own_sweep_is_never_dropped(cli, llama):
    assert len(expand_sweep(["recipe=glob(choo*)"]).points) == 12
    assert 'recipe "choose"' in cli("plan", "-m", llama.override, "recipe=choose,small", code=2).out


def test_each_point_has_its_own_environment_but_a_sweep_has_one_launcher(hydra_block, cli, llama):
    for name, more in {"a": "", "b": "select: {prefer: lowest}", "c": "hydra.verbose: true"}.items():
        write(f"conf/experiment/{name}.yaml", f"{GLOBAL}hydra: {{job: {{env_set: {{FOR_THE_JOB: {name}}}}}}}\n{more}")
    shown = cli("convert", "-m", llama.override, "+experiment=a,b,c", "vars.api_key=s3cret,s3cret2", code=2).out
    assert Path("heard.txt").read_text().split()[2:12:3] == ["a", "a", "b", "b"]
    assert "hydra.verbose" in shown
    assert "select.prefer=lowest (set in preset experiment=b)" in " ".join(shown.split())
    assert not [file for file in Path("logs").rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]


def test_a_root_of_ones_own_need_not_list_every_group(cli):
    write("configs/train.yaml", "defaults: [common, _self_]\nparallel: {tp: 2}\nhydra: {searchpath: ['file://more']}")
    write("configs/common.yaml", "defaults: [{model: gpt2}]")
    write("more/parallel/tp4.yaml", "tp: 5")
    asked = ["-cp", "configs", "--config-name", "train.yaml", "--cfg", "job", "-p"]
    assert cli(*asked, "model.source").out == "openai-community/gpt2\n"
    assert [cli(*asked, "parallel.tp", *more).out for more in ([], ["parallel=tp4"])] == ["2\n", "5\n"]
    assert "common, config, train" in cli("plan", "-cp", "configs", "-cn", "trian", code=2).err


def test_cfg_and_info(project, cli):
    def shown(*words):
        return yaml.safe_load(cli("+experiment=fast", "~paths.unused", "hydra.run.dir=${paths.out}/r", *words).out)

    assert shown("--cfg", "job")["paths"]["out"] == "${.root}/logs"
    assert "hydra" not in shown("--cfg", "job")
    assert list(shown("--cfg", "hydra")) == ["hydra"]
    resolved = shown("--cfg", "all", "--resolve")
    assert (resolved["hydra"]["run"]["dir"], resolved["parallel"]["tp"]) == (f"{Path.home()}/logs/r", 2)
    assert cli("--cfg", "job", "-p", "generation.num_beams").out == "1\n"
    told = cli("--info", "+experiment=fast", "recipe=small").out
    assert [each for each in ("JoblibLauncher", "experiment: fast", "small.yaml", "tp: 2") if each not in told] == []
    assert "JoblibLauncher" not in cli("--info", "defaults").out
    assert cli("--complete=pipeline +experiment=f").out == "+experiment=fast\n"


CALLBACK = """
import os
from hydra.experimental.callback import Callback

class Log(Callback):
    def __init__(self, file):
        self.file = file

    def say(self, *words):
        print(*words, file=open(self.file, "a"))

    def on_run_start(self, config, **_):
        self.say("run")

    def on_multirun_end(self, config, **_):
        self.say("swept", os.path.exists(config.hydra.sweep.dir + "/report.html"))

    def on_job_start(self, config, **_):
        self.variable = os.environ["FOR_THE_JOB"]

    def on_job_end(self, config, job_return, **_):
        self.say(config.dtype.weights, job_return.status.name, self.variable)
"""


@pytest.fixture
def hydra_block(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("my_hooks.py", CALLBACK)
    block = {
        "run": {"dir": "logs/${now:%Y}/${parallel.tp}"},
        "sweep": {"dir": "logs/sweep", "subdir": "${hydra.job.num}/${dtype.weights}"},
        "job": {"env_set": {"FOR_THE_JOB": "n${hydra.job.num}"}},
        "callbacks": {"log": {"_target_": "my_hooks.Log", "file": "${hydra:runtime.cwd}/heard.txt"}},
    }
    write("conf/config.yaml", yaml.dump({"hydra": block}))


def test_a_run_has_hydras_folder_environment_and_callbacks(hydra_block, cli, refusal, refused, llama):
    asked = ["build", llama.override, "+hydra.job.env_set.MY_TOKEN=s3cret", "vars.db=pg://me:s3cret@host"]
    folder = Path(cli(*asked).result["run_dir"])
    assert folder == Path(f"logs/{date.today().year}/1").absolute()
    assert [link.resolve() for link in Path("outputs/runs").iterdir()] == [folder]
    assert Path("heard.txt").read_text() == "run\nauto COMPLETED n0\n"
    assert "FOR_THE_JOB" not in os.environ
    assert yaml.safe_load((folder / ".hydra/overrides.yaml").read_text())[0] == llama.override
    assert compose([f"recipe={folder}/.hydra/config.yaml"]).settings == compose([llama.override]).settings
    assert [file for file in folder.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()] == []

    before = (folder / "result.json").read_bytes()
    assert f"logs/{date.today().year}/1" in refusal(*asked)
    assert (folder / "result.json").read_bytes() == before
    only_problem(refused(*asked, "hydra.callbacks.log._target_=my_hooks.Nothing"), subject="hydra.callbacks")


def test_so_has_a_sweep_which_outlives_a_bad_point(hydra_block, cli, refusal, llama):
    asked = ["build", llama.override, "hydra.mode=MULTIRUN", "hydra.sweeper.params.dtype=int8,int3,int4"]
    assert "hydra.sweep.subdir" in refusal(*asked, "hydra.sweep.subdir=same")
    cli(*asked, code=2)
    rows = summary("logs/sweep")
    found = [(row["status"], os.path.relpath(row["folder"], "logs/sweep")) for row in rows]
    assert found == [("ok", "0/int8"), ("refused", "refused-2"), ("ok", "2/int4")]
    assert Path("heard.txt").read_text() == "int8 COMPLETED n0\nint4 COMPLETED n2\nswept True\n"
    assert "Best: #3" in cli("report", "outputs/latest", "select.objective=engine_size_mib").out


def test_the_points_of_a_sweep_share_one_time(cli, llama):
    cli("convert", "-m", llama.override, "generation.seed=1,2", "generation.top_k=1${now:%f}")
    requests = [json.loads(file.read_text()) for file in Path().glob("outputs/latest/*/request.json")]
    assert len({request["settings"]["generation.top_k"] for request in requests}) == 1 < len(requests)


@pytest.mark.parametrize("text", ["Hello, world", "it's ${x}", "null", "a\\"])
def test_a_mapping_says_what_the_overrides_would(text):
    given = {
        "parallel": "tp2",
        "recipe": ["story", "small"],
        "prompts": {"text": text, "column": None},
        "generation.stop": [text, "\n"],
        "model": {"source": Path("My Models/x (1)")},
        "launch": {"devices": (1, 0), "sbatch": ["--comment=a b"]},
        "backend": {"options": {"a": {"b": [text.replace("$", ""), 1e-9, True]}}},
    }
    settings = compose(as_overrides(given)).settings
    assert (settings.parallel.tp, settings.dtype.weights, settings.model.source) == (2, "int8", "My Models/x (1)")
    assert (settings.prompts.text, settings.generation.stop, settings.launch.devices) == (text, (text, "\n"), (1, 0))
    assert settings.backend.options == {"a": {"b": [text.replace("$", ""), 1e-9, True]}}


def test_a_dictconfig_is_resolved_in_its_owners_tree(llama):
    node = {"model": str(llama.path), "parallel": {"tp": "${gpus}"}, "generation": {"seed": "${parallel.tp}"}}
    plan = pipeline.plan(OmegaConf.create({"gpus": 2, "engine": node}).engine)
    assert (plan.world_size, plan.generation.seed) == (2, 2)
    unresolved = OmegaConf.create({"output_dir": "${oc.env:NOT_SET_ANYWHERE}/o"})
    only_problem(problems_of(pipeline.plan, unresolved), subject="output_dir")
    (misspelt,) = problems_of(pipeline.plan, {"generation": {"num_beam": 2}})
    assert suggested_key(misspelt) == "generation.num_beams"


APP = """
import hydra, pipeline
from hydra.core.hydra_config import HydraConfig

@hydra.main("conf", "config", version_base=None)
def main(cfg):
    theirs = HydraConfig.get().runtime.output_dir
    with pipeline.load(cfg.llm) as engine:
        print(list(engine.generate([[1, 5, 9]])[0].token_ids), engine.plan.output_dir == theirs)
    assert HydraConfig.get().runtime.output_dir == theirs

main()
"""


def test_someones_own_hydra_program_holds_our_settings_as_a_node(llama):
    write("app.py", APP)
    node = {
        "model": str(llama.path),
        "output_dir": "${hydra:runtime.output_dir}",
        "generation": {"max_new_tokens": "${n}"},
    }
    write("conf/config.yaml", yaml.dump({"n": 2, "llm": node}))
    said = subprocess.run([sys.executable, "app.py", "n=4"], capture_output=True, text=True)
    assert re.search(re.escape(f"{list(llama.generate((1, 5, 9), 4))} True"), said.stdout), said.stderr
