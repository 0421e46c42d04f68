"""guidellm, smolagents and LiteLLM, from the environment that `make test-slow` builds for them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import transformers

from tests import agent, servers, tiny
from tests.serve import scripted
from tests.serve.test_agents import call

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPTS, BIN = ROOT / "tests/clients", ROOT / ".venv-clients/bin"
POSITIONS = 16_384  # an agent's instructions are long, and are spelt nearly byte by byte
OFFLINE = {
    "PYTHONPATH": str(SCRIPTS),  # for its sitecustomize.py
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "NO_PROXY": "127.0.0.1",
}


def output_of(program, *words):
    assert (BIN / program).exists(), "Run `make .venv-clients/installed` first."
    command = [BIN / program, *words]
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A client looked up" not in done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return agent.tool_model(llama, tmp_path_factory.mktemp("model"), POSITIONS)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    # With these biases a random model takes the shortest way through a grammar, to a call of final_answer.
    words = transformers.AutoTokenizer.from_pretrained(model.path)
    biases = {words.convert_tokens_to_ids(mark): bias for mark, bias in (('"', 60), ("f", 30))}
    settings = [f"generation.logit_bias.{token}={bias}" for token, bias in (biases | {tiny.EOS: 100}).items()]
    settings += [f"limits.max_seq_len={POSITIONS}", f"limits.max_input_len={POSITIONS - 1}", "limits.max_batch_size=2"]
    folder, env = tmp_path_factory.mktemp("clients"), servers.environment(tmp_path_factory)
    with servers.serving(model.override, *settings, folder=folder, env=env) as server:
        yield server


def test_guidellm_completes_every_request(server, model):
    output_of(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.root}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=4",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        f"--tokenizer=kind=huggingface_auto,model={model.path}",
        "--output=kind=json,path=report.json",
        "--disable-console-interactive",
    )
    (benchmark,) = json.loads(Path("report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4


def test_litellm_knows_a_context_overflow_from_other_faults(server):
    overflow = "ContextWindowExceededError"
    expected = {"short": 4, "long prompt": overflow, "long answer": overflow, "other fault": "BadRequestError"}
    outcomes = json.loads(output_of("python", SCRIPTS / "call_litellm.py", server.where["url"]))
    assert outcomes == {"openai": expected, "hosted_vllm": expected}


def test_smolagents_default_agent_finishes_on_a_real_engine(server):
    done = json.loads(output_of("python", SCRIPTS / "agent_smolagents.py", server.where["url"], "tools"))["tools"]
    assert done == {"answer": "", "observations": [""], "errors": []}


def test_smolagents_agents_use_a_tool_and_answer(llama, tmp_path):
    """Their stop strings are in the reasoning and in a call, where they must not count, and after the code."""
    answer, code = "Observation: rain", "final_answer(weather('Oslo'))"
    with scripted.serving(llama, tmp_path, positions=POSITIONS) as (engine, url):
        engine.scripts += [
            call("weather", {"city": "Oslo"}),
            call("final_answer", {"answer": answer}),
            f"<think>No Observation: yet.</think>Thought: ask.\n<code>\n{code}\n</code>\n<code>1 / 0</code>",
            json.dumps({"thought": "No Observation: yet.", "code": code}),
        ]
        agents = ("tools", "code", "structured_code")
        done = json.loads(output_of("python", SCRIPTS / "agent_smolagents.py", url, *agents))
    assert [(done[name]["answer"], done[name]["errors"]) for name in agents] == [
        (answer, []),
        ("Rain in Oslo", []),
        ("Rain in Oslo", []),
    ]
    assert done["tools"]["observations"][0] == "Rain in Oslo"
