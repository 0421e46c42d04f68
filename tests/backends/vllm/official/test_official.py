"""Holds our flags, requests and stored lists to vLLM's official package, which needs no GPU to judge them."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import pipeline
from pipeline.backends.exporter import ServerAddress
from pipeline.backends.vllm import completions, installation, probe, server
from pipeline.backends.vllm.arguments import command_words, engine_flags
from pipeline.backends.vllm.nodes import Master, node_flags
from pipeline.backends.vllm.reserved_flags import REASON_BY_FLAG, SETTING_BY_FLAG, reserved_flag
from pipeline.backends.vllm.runtime import VllmRuntime
from pipeline.backends.vllm.serving import VllmProcess
from pipeline.cli.main import main
from pipeline.config.compose import compose
from pipeline.spec.work import GenerateRequest, Generation, ScoreRequest
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venv-vllm/bin/python"
CPU = "hardware=cpu"
GPU = "hardware=h100"
SCHEMA = '{"type": "object"}'
# Between them, these give every flag that a plan can.
RUNS = {
    "cpu": [CPU],
    "cpu stages": [CPU, "parallel=pp2", "prefix_reuse=false"],
    "gpu": [GPU, "dtype.kv_cache=fp8", "limits.kv_cache_tokens=4096", "prefix_reuse=true", "backend.cuda_graphs=false"],
    "experts": [GPU, "parallel.tp=2", "parallel.dp=2", "parallel.ep=true"],
    "random": [GPU, "model.weights=random", "model.trust_remote_code=true"],
    "beams": [GPU, "generation.num_beams=12"],
    "speculation": [GPU, "speculate=ngram"],
    "options": [
        GPU,
        "backend.options={block_size:32,cudagraph_capture_sizes:[1,2],async_scheduling:false}",
    ],
}
SERVER = [
    "serve.model_name=chat",
    "serve.max_queue=4",
    "serve.options={middleware:a.B,enable_auto_tool_choice:true,tool_call_parser:hermes}",
    "generation.temperature=0.7",
    "generation.max_new_tokens=9",
    "prompts.template_args={enable_thinking:false}",
]
TWO_NODES = [GPU, "parallel.tp=2", "launch.nodes=2"]


class Started(Exception):
    """Raised in place of starting vLLM, with the command."""


def refuse_to_start(command, *_):
    raise Started(command)


def run_command(plan):
    """Returns the words after `vllm` with which a run starts the server."""
    with pytest.raises(Started) as started:
        VllmRuntime(plan, Path("log"), SimpleNamespace(rank=0, size=1))
    return started.value.args[0][1:]


def serve_command(overrides):
    """Returns the words after `vllm` with which `pipeline serve` starts the server."""
    plan = pipeline.plan(overrides)
    with pytest.raises(Started) as started:
        VllmProcess(plan, compose(overrides), ServerAddress("127.0.0.1", 8000), None, Path("log"))
    return started.value.args[0][1:]


def exported_commands(overrides, folder, num_nodes=1):
    """Returns, for each node, the words that an export's script gives to `vllm`, and the folder that it runs in."""
    assert main(["export", *overrides, f"serve.export_dir={folder}"]) == 0
    printer = folder / "print-words"
    printer.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    printer.chmod(0o755)
    commands = []
    for node in range(num_nodes):
        env = os.environ | {"VLLM": str(printer), "NODE_RANK": str(node), "MASTER_ADDR": "127.0.0.1"}
        printed = subprocess.run([folder / "serve.sh"], env=env, capture_output=True, text=True, check=True).stdout
        commands.append((printed.splitlines(), str(folder)))
    return commands


def request_bodies():
    """Returns a body of each kind that we send."""
    sampling = Generation(temperature=0.7, top_k=5, top_p=0.9, min_p=0.1, stop=("a",), logit_bias={3: 1.0})
    requests = [
        GenerateRequest((1, 2), Generation()),
        GenerateRequest((1, 2), sampling, logprobs=2, score_prompt=True, reuse_prefix=False),
        GenerateRequest((1, 2), Generation(num_beams=2)),
        GenerateRequest((1, 2), Generation(json_schema=SCHEMA)),
        GenerateRequest((1, 2), Generation(), grammar='start: "a"'),
    ]
    bodies = [completions.completion_body(request, end_ids=(0,)) for request in requests]

    def record(route, body):
        raise Started(body)

    with pytest.raises(Started) as started:
        completions.score(SimpleNamespace(complete=record), ScoreRequest((1, 2, 3)))
    return [*bodies, started.value.args[0]]


@pytest.fixture(scope="module")
def judged(family, standin_vllm, tmp_path_factory):
    """What the official package says of everything here. It is imported once, since that takes ten seconds."""
    assert PYTHON.exists(), "Run `make .venv-vllm/installed` first."
    folder = tmp_path_factory.mktemp("official")
    common = [family("mixtral").override, "backend=vllm", f"backend.command={standin_vllm}", "evaluate=none"]
    commands = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setattr(server, "ChildProcess", refuse_to_start)
        plans = {name: pipeline.plan([*common, *overrides]) for name, overrides in RUNS.items()}
        for name, plan in plans.items():
            commands[name] = (run_command(plan), str(folder))
            (commands[f"export of {name}"],) = exported_commands([*common, *RUNS[name]], folder / name)
        commands["serve"] = (serve_command([*common, CPU, *SERVER]), str(folder))
        (commands["export of serve"],) = exported_commands([*common, CPU, *SERVER], folder / "serve")
        commands["leader"], commands["worker"] = exported_commands([*common, *TWO_NODES], folder / "nodes", 2)
        for node in (0, 1):
            flags = engine_flags(plans["experts"]) | node_flags(plans["experts"], 2, node, Master("127.0.0.1"))
            commands[f"node {node}"] = (["serve", "model", *command_words(flags)], str(folder))

    questions = {"commands": commands, "bodies": request_bodies(), "probe": probe.__file__}
    (folder / "questions.json").write_text(json.dumps(questions))
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    command = [PYTHON, "-P", Path(__file__).with_name("judge.py"), folder / "questions.json", folder / "answers.json"]
    done = subprocess.run(command, env=env | {"HOME": str(folder)}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "answers.json").read_text())


def test_the_parser_takes_every_command(judged):
    assert {name: parsed["error"] for name, parsed in judged["commands"].items() if "error" in parsed} == {}


def test_the_flags_mean_what_was_planned(judged):
    commands = judged["commands"]
    assert commands["cpu"].items() >= {"dtype": "float32", "generation_config": "vllm", "host": "127.0.0.1"}.items()
    assert commands["cpu stages"].items() >= {"pipeline_parallel_size": 2, "enable_prefix_caching": False}.items()
    assert commands["options"].items() >= {"cudagraph_capture_sizes": [1, 2], "async_scheduling": False}.items()
    assert commands["node 1"].items() >= {"headless": True, "nnodes": 2, "node_rank": 1}.items()


def test_an_exported_file_means_what_the_commands_do(judged):
    commands = judged["commands"]
    differing_by_design = {"model", "model_tag", "config", "port", "middleware"}
    served = {name: value for name, value in commands["serve"].items() if name not in differing_by_design}
    assert commands["export of serve"].items() >= served.items()
    assert commands["export of cpu stages"]["enable_prefix_caching"] is False
    assert commands["export of speculation"]["speculative_config"] == commands["speculation"]["speculative_config"]
    assert commands["worker"].items() >= {"headless": True, "nnodes": 2, "node_rank": 1}.items()
    assert "headless" not in commands["leader"]


def test_requests_have_only_fields_that_vllm_reads(judged):
    assert judged["bodies"] == [[]] * len(request_bodies())


def test_the_stored_release_is_the_official_package(judged):
    """To store another, run pipeline/backends/vllm/probe.py with its interpreter and -P, and give it release.json."""
    stored = installation.stored_release()
    assert judged["release"]["version"] == stored.version
    for name in ("architectures", "without_pp", "quantization_methods", "flags"):
        assert set(judged["release"][name]) == getattr(stored, name)
    assert set(judged["release"]["model_types"]) >= stored.model_types  # a later transformers may add some


def test_every_spelling_of_a_reserved_flag_is_refused_and_no_other_flag(judged):
    reserved = SETTING_BY_FLAG.keys() | REASON_BY_FLAG.keys()
    flag_by_spelling = {spelling: flag.lstrip("-") for spelling, flag in judged["spellings"].items() if flag != "-h"}
    assert reserved <= set(flag_by_spelling.values())
    for spelling, flag in flag_by_spelling.items():
        assert reserved_flag(spelling) == (flag if flag in reserved else None)
