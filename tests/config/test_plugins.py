"""Hydra's own launchers and sweeper, driving real sweeps."""

import json
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import psutil
import pytest
import yaml

from tests import hosts
from tests.api.test_sweeps import SHORT, summary
from tests.config.test_config import write
from tests.conftest import ROOT, command
from tests.hosts import alive, wait_for
from tests.launch.test_supervision import right_tokens
from tests.problems import only_problem

pytestmark = pytest.mark.slow

PROJECT = {
    "train": """
        # @package _global_
        defaults:
          - _self_
          - model: tiny
          - evaluate: speed
          - paths: default
          - hydra: default
          - experiment: null
          - hparams_search: null
          - optional local: default
        vars: {task_name: tune}
        output_dir: ${paths.log_dir}
    """,
    "paths/default": """
        root_dir: ${oc.env:PROJECT_ROOT}
        log_dir: ${paths.root_dir}/logs/
        output_dir: ${hydra:runtime.output_dir}
        work_dir: ${hydra:runtime.cwd}
    """,
    "hydra/default": """
        run:
          dir: ${paths.log_dir}/${vars.task_name}/runs/${now:%Y-%m-%d}_${now:%H-%M-%S}
        sweep:
          dir: ${paths.log_dir}/${vars.task_name}/multiruns/${now:%Y-%m-%d}_${now:%H-%M-%S}
          subdir: ${hydra.job.num}
        job_logging:
          handlers:
            file:
              filename: ${hydra.runtime.output_dir}/${vars.task_name}.log
    """,
    "experiment/short": """
        # @package _global_
        defaults:
          - override /limits: latency
        generation: {max_new_tokens: 6}
    """,
    "hparams_search/size": """
        # @package _global_
        defaults:
          - override /hydra/sweeper: optuna
          - override /hydra/launcher: joblib
        select: {objective: engine_size_mib}
        hydra:
          mode: "MULTIRUN"
          launcher: {n_jobs: 2}
          sweeper:
            _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
            storage: null
            n_jobs: 4
            direction: minimize
            n_trials: 8
            sampler: {_target_: optuna.samplers.TPESampler, seed: 1234, n_startup_trials: 4}
            params:
              dtype: choice(float32, int8, int3)
              limits.max_seq_len: range(100, 200, 100)
              generation.length_penalty: interval(0.5, 1.5)
    """,
}


def rows_of(point):
    return [json.loads(line) for line in Path(point["folder"], "generations.jsonl").read_text().splitlines()]


@pytest.fixture
def project(llama, monkeypatch):
    for name, text in PROJECT.items():
        write(f"configs/{name}.yaml", text)
    write("configs/model/tiny.yaml", f"source: {llama.path}")
    monkeypatch.setenv("PROJECT_ROOT", str(Path.cwd()))
    return ["--config-path", "configs", "--config-name", "train", "experiment=short", "hparams_search=size"]


def test_a_project_in_the_templates_layout_searches_with_optuna_and_joblib(project, llama):
    shown = command(*project, "prompts.text=It's 1,2 ${x}", code=2).out
    (folder,) = Path("logs/tune/multiruns").iterdir()
    points = summary(folder)
    ran = [point for point in points if point["status"] == "ok"]
    assert (len(points), {point["dtype"] for point in points if point not in ran}) == (8, {"int3"})
    for point in ran:
        if point["dtype"] == "float32":
            right_tokens(rows_of(point), llama, 6)
        assert rows_of(point)[0]["prompt"] == "It's 1,2 ${x}"
        assert Path(point["folder"]) == folder.absolute() / str(int(point["number"]) - 1)
        assert Path(point["folder"], "tune.log").exists()

    (best,) = [point for point in points if point["standing"] == "best"]
    found = yaml.safe_load((folder / "optimization_results.yaml").read_text())
    assert (found["best_params"]["dtype"], found["best_value"]) == ("float32", float(best["engine_size_mib"]))
    assert len(list(Path("logs/cache/engines").iterdir())) == len({p["dtype"] for p in ran})  # no limit is built in
    assert "not comparable" in shown
    assert "not comparable" in (folder / "report.html").read_text()


def test_a_search_that_cannot_work_is_refused_before_it_begins(project, refusal, refused):
    contradiction = refused(*project, "hydra.sweeper.direction=maximize")
    only_problem(contradiction, key="hydra.sweeper.direction", fixes=[{"select.prefer": "highest"}])
    assert "needs kl" in only_problem(refused(*project, "select.objective=kl")).sentence()
    assert "generation.seed?" in refusal(*project, "hydra.sweeper.params.generation.sed=range(3)")
    assert "SQLAlchemy 2" in refusal(*project, "hydra.sweeper.storage=sqlite:///study.db")
    assert not any(Path("logs").rglob("*/20*"))


def test_points_that_take_turns_are_comparable_and_a_failure_stops_no_other(llama):
    write("site0/sitecustomize.py", "import os; os._exit(9)")  # ends the first point's rank
    asked = ["-m", llama.override, SHORT, "evaluate=speed", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]
    asked += ["parallel=tp1,tp2", f"+hydra.job.env_set.PYTHONPATH={Path.cwd()}/site${{hydra.job.num}}:{ROOT}"]
    command(*asked, "--fail-fast", code=1)
    assert [point["status"] for point in summary()] == ["failed", "unfinished"]
    assert "not comparable" not in command(*asked, code=1).out
    assert [point["status"] for point in summary()] == ["failed", "ok"]
    command("resume", "outputs/latest", "hydra/launcher=submitit_local", "+hydra.job.env_set.MY_TOKEN=s3cret")
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    for point in summary():
        right_tokens(rows_of(point), llama, 6)


def test_a_killed_joblib_sweep_leaves_no_process_and_resumes(llama):
    asked = ["-m", "run", llama.override, SHORT, "hydra/launcher=joblib", "hydra.launcher.n_jobs=3"]  # one stays idle
    driver = psutil.Popen([sys.executable, "-m", "pipeline", *asked, "generation.seed=1,2"], stdout=subprocess.DEVNULL)
    wait_for(lambda: list(Path().glob("outputs/sweeps/*/00?/plan.json")))
    family = driver.children(recursive=True)
    try:
        assert sum("LokyProcess" in " ".join(process.cmdline()) for process in driver.children()) == 3
        driver.kill()
        driver.wait()
        wait_for(lambda: not any(map(alive, family)), seconds=20)
    finally:
        for process in filter(alive, [driver, *family]):
            process.kill()
    command("resume", "outputs/latest")
    for point in summary():
        right_tokens(rows_of(point), llama, 6)


def test_points_side_by_side_get_gpus_of_their_own(llama, machine):
    machine("l4", "l4", "l4")
    asked = ["-m", "run", llama.override, SHORT, "backend=tensorrt", "dtype=float32", "hydra/launcher=joblib"]
    command(*asked, "hydra.launcher.n_jobs=3", "parallel=tp1,tp2,pp2")
    spans = []
    for point in summary():
        right_tokens(rows_of(point), llama, 6)
        plan, result = (Path(point["folder"], name) for name in ("plan.json", "result.json"))
        spans.append((plan.stat().st_mtime, result.stat().st_mtime, json.loads(plan.read_text())["launch"]["devices"]))
    assert [len(devices) for *_, devices in spans] == [1, 2, 2]
    together = [set(a[2]) & set(b[2]) for a, b in combinations(spans, 2) if a[0] < b[1] and b[0] < a[1]]
    assert together
    assert not any(together)
    assert "speeds" not in summary()[0]


def test_submitit_runs_each_point_as_a_slurm_job(llama, refusal):
    asked = ["-m", "run", llama.override, SHORT, "hydra/launcher=submitit_slurm", "parallel=tp1,tp2,tp99"]
    assert "hardware=h100" in refusal(*asked, "hydra.launcher.gpus_per_node=2")
    with hosts.slurm() as cluster:
        command(executable=cluster.pipeline("login", *asked), code=2)
    *ran, refused = summary()
    results = [json.loads(Path(point["folder"], "result.json").read_text()) for point in ran]
    assert ([result["world_size"] for result in results], refused["status"]) == ([1, 2], "refused")
    assert len({result["job_id"] for result in results}) == 2
    for point in ran:
        right_tokens(rows_of(point), llama, 6)
