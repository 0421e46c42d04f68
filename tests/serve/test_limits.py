"""A server and an export take the limits that the application needs, and stay the engine that was evaluated."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import requests
import yaml

import pipeline
from pipeline.serve.target import resolve_target
from pipeline.text import GIB
from tests import servers, tiny
from tests.models.test_varied_families import longrope
from tests.problems import only_problem
from tests.verify.test_verify import verified
from tests.vllm import standin_vllm as standin_vllm

pytestmark = pytest.mark.long
POSITIONS = 131_072


@pytest.fixture
def long_llama(own_llama):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=POSITIONS)
    return own_llama


def planned(run, *words):
    """Returns the plan of `pipeline export`."""
    return resolve_target(run, words, (), ["pipeline", "export"]).make_plan("build")


def suggested_command(text):
    (command,) = re.findall(r"`pipeline (.*?)`", " ".join(text.split()))
    return shlex.split(command)


def test_an_export_takes_a_prompt_longer_than_its_run_could_and_is_verified(cli, long_llama):
    run = cli("run", long_llama.override, "generation.max_new_tokens=8").result
    exported = json.loads(cli("export", run["run_dir"], "serve.export_dir=made", "--json").out)["export"]
    assert (exported["engine_key"], exported["limits"]["max_seq_len"]) == (run["stages"]["build"]["key"], POSITIONS)

    prompt = [5 + index % 97 for index in range(2100)]
    launch = {"executable": ["made/launch.sh"], "env": os.environ | {"PIPELINE": servers.program()}}
    with servers.serving("limits.max_batch_size=12", **launch) as server:
        (card,) = requests.get(f"{server.root}/v1/models", timeout=60).json()["data"]
        answer = server.post("/v1/completions", prompt=prompt, max_tokens=3, return_token_ids=True).json()
        outcomes, _, said = verified(cli, run["run_dir"], server.where["url"])
    assert (card["max_model_len"], card["limits"]["max_batch_size"]) == (POSITIONS, 12)
    assert tuple(answer["choices"][0]["token_ids"]) == long_llama.generate(prompt, 3)
    assert set(outcomes.values()) == {"ok"}
    assert "may round differently" not in json.dumps(said)
    assert len(list(Path("outputs/cache/engines").iterdir())) == 1


@pytest.mark.parametrize("backend", [["backend=numba"], ["backend=torch", "hardware=cpu"]])
def test_a_stated_length_is_kept_and_no_limit_builds_again(cli, long_llama, backend):
    run = cli("build", long_llama.override, *backend, "limits.max_seq_len=512", "speculate=self").result
    engine = run["stages"]["build"]["path"]
    assert planned(run["run_dir"]).engine.limits.max_seq_len == 512

    plan = planned(run["run_dir"], "limits.max_seq_len=8192", "limits.max_batch_size=3")
    assert (plan.engine.limits.max_input_len, plan.engine.limits.max_batch_size) == (8191, 3)
    assert (plan.stages["build"].path, plan.draft.engine.limits) == (engine, plan.engine.limits)
    assert planned(run["run_dir"], "limits.max_seq_len=auto", "speculate=off").engine.limits.max_seq_len > 2048
    assert planned(None, f"engine={engine}", *backend, "limits.max_seq_len=99").engine.limits.max_seq_len == 99
    assert pipeline.plan([long_llama.override, *backend, "limits=throughput"]).stages["build"].action == "reuse"


def test_the_default_length_is_the_longest_that_fits_the_machine_that_was_planned_for(cli, long_llama):
    run = cli("build", long_llama.override, "hardware.memory_gib=0.3").result["run_dir"]
    plan = planned(run)
    length = plan.engine.limits.max_seq_len
    assert 2048 < length < POSITIONS
    assert any(f"{length:,}" in note and f"{POSITIONS:,}" in note for note in plan.notes)
    assert plan.ranks[0].memory.total < 0.3 * GIB

    roomy = planned(run, "hardware.memory_gib=64")
    assert (roomy.engine.limits.max_seq_len, roomy.kv_cache_tokens) == (POSITIONS, POSITIONS)  # not a batch of them
    assert planned(run, "limits.kv_cache_tokens=5120").engine.limits.max_seq_len == 5120

    cli("export", run, "hardware.memory_gib=64", "serve.export_dir=made")
    on_small_machine = planned(None, "recipe=made/serve.yaml", "engine=made/engine", "hardware.memory_gib=0.3")
    assert on_small_machine.engine.limits.max_seq_len == length


def test_a_server_is_never_shorter_than_its_run(cli, long_llama):
    words = ["generation.max_new_tokens=60000", "limits.max_batch_size=1"]
    needed_gib = pipeline.plan([long_llama.override, *words]).ranks[0].memory.total / GIB
    run = cli("build", long_llama.override, *words, f"hardware.memory_gib={1.05 * needed_gib:.3f}").result["run_dir"]
    cli("export", run, "serve.export_dir=made")
    assert yaml.safe_load(Path("made/serve.yaml").read_text())["limits"]["max_seq_len"] == 65_536


def test_a_built_in_limit_is_raised_by_the_command_that_the_export_gives(cli, refused, long_llama):
    run = cli("build", long_llama.override, "backend=onnxruntime").result
    problem = only_problem(refused("export", run["run_dir"], "limits.max_seq_len=8192"), key="limits.max_seq_len")
    assert "engine=" not in problem.sentence()
    raised = cli(*suggested_command(problem.advice)).result["run_dir"]
    assert planned(raised).engine.limits.max_seq_len == 8192

    for plan in (planned(run["run_dir"]), planned(None, f"engine={run['stages']['build']['path']}")):
        (note,) = (note for note in plan.notes if "2,048" in note)
        longer = cli(*suggested_command(note)).result["run_dir"]
        assert planned(longer).engine.limits.max_input_len > 4000


def test_vllm_gets_the_models_length_unless_that_changes_its_rotary_factors(
    cli, refused, long_llama, standin_vllm, tmp_path
):
    vllm = ["backend=vllm", "hardware=h100", f"backend.command={standin_vllm}"]
    run = cli("build", long_llama.override, *vllm).result["run_dir"]
    for words, length in ([], POSITIONS), (["limits.max_seq_len=8192"], 8192):
        cli("export", run, "hardware=h100", *words, f"serve.export_dir=made{length}")
        assert yaml.safe_load(Path(f"made{length}/vllm.yaml").read_text())["max-model-len"] == length

    phi = longrope(tmp_path / "phi")
    tiny.edit_json(phi.path / "config.json", max_position_embeddings=POSITIONS, original_max_position_embeddings=4096)
    run = cli("build", phi.override, *vllm).result["run_dir"]
    assert planned(run, "hardware=h100").engine.limits.max_seq_len == 4096
    only_problem(refused("export", run, "hardware=h100", "limits.max_seq_len=8192"), limit=4096)
    assert planned(None, phi.override, "hardware.memory_gib=64").engine.limits.max_seq_len == POSITIONS
