"""`pipeline import` of a `vllm serve` command and then `export`, judged by what vLLM's own parser makes of both."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from pipeline.backends.vllm import parsers
from tests.backends.vllm.handover import KEY, export, script_words

pytestmark = pytest.mark.vllm

COMMANDS = [
    "",
    "-tp 2 --max-model-len 64 --gpu-memory-utilization 0.85 --host 0.0.0.0 --port 8080 --dtype half",
    "--tensor_parallel_size=2 --max_num_seqs 7 --max-num-batched-tokens 8k --no-enable-prefix-caching --seed 3",
    "--enable-prefix-caching --no-enable-chunked-prefill --enforce-eager --disable-log-stats --block-size 32",
    "--served-model-name chat chat-v2 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
    "--kv-cache-dtype fp8 --quantization fp8 --load-format dummy --trust-remote-code",
    "--kv-cache-dtype fp8_e5m2 --load-format runai_streamer --kv-cache-memory-bytes 8G -O3",
    """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'""",
    """-sc '{"method": "eagle3", "model": "a/head", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}'""",
    """--speculative-config '{"method": "draft_model", "model": "DRAFT", "num_speculative_tokens": 2}'""",
    "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
    "--enable-lora --lora-modules sql=a/sql-lora chat=a/chat-lora --max-lora-rank 64 --max-loras 2",
    """--override-generation-config '{"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 20}'""",
    """--default-chat-template-kwargs '{"enable_thinking": false}' --chat-template '{{ messages }}'""",
    """--hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "sliding_window": null}'""",
    """-cc.cudagraph_mode=PIECEWISE -cc.pass_config.fuse_norm_quant false --limit-mm-per-prompt '{"image": 0}'""",
    """--allowed-origins '["https://a.example"]' --cudagraph-capture-sizes 1 2 4 --uvicorn-log-level warning""",
    "--middleware a.One --middleware b.Two --ssl-keyfile /tls/key.pem --ssl-certfile /tls/cert.pem --root-path /llm",
    "-dp 2 -tp 2 --api-server-count 2 --no-async-scheduling --distributed-executor-backend mp",
    "MOE -dp 2 -tp 2 -ep --all2all-backend deepep_low_latency",
    "-tp 2 -pp 2 --nnodes 2 --node-rank 0 --master-addr lead",
    "--config CONFIG --max-num-seqs 5",
]
CONFIG = """
tensor-parallel-size: 2
max-num-seqs: 9
no-enable-chunked-prefill: true
disable-log-stats: false
compilation-config: {cudagraph_capture_sizes: [1, 2]}
served-model-name: [one, two]
"""
# What an export states although the command did not: its guard and drain, and the values that vLLM would work out.
ADDED = {
    *("config", "host", "middleware", "shutdown_timeout", "enable_prompt_tokens_details", "served_model_name"),
    *("dtype", "max_model_len", "max_num_seqs", "model_impl"),
}
PARSE = """
import json, os, sys
from vllm.entrypoints.cli.serve import FlexibleArgumentParser, make_arg_parser
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

parser = make_arg_parser(FlexibleArgumentParser())
defaults = vars(parser.parse_args([]))
subcommands = FlexibleArgumentParser()
make_arg_parser(subcommands.add_subparsers().add_parser("serve"))
parsed = []
for folder, words in json.load(sys.stdin):
    os.chdir(folder)
    values = vars(subcommands.parse_args(words))
    parsed.append({name: value for name, value in values.items() if repr(value) != repr(defaults[name])})
names = [ToolParserManager.list_registered(), ReasoningParserManager.list_registered()]
print(json.dumps([parsed, *names], default=repr))
"""


def test_the_exported_command_means_the_same(cli, real_vllm, llama, own_llama, family):
    Path("config.yaml").write_text(CONFIG)
    calls = []
    for number, flags in enumerate(COMMANDS):
        model = family("mixtral") if flags.startswith("MOE") else llama
        flags = flags.removeprefix("MOE").replace("CONFIG", "config.yaml").replace("DRAFT", str(own_llama.path))
        words = ["serve", str(model.path), *shlex.split(flags)]
        Path("recipe.yaml").write_text(cli("import", "vllm", *words).out)
        folder, _ = export(cli, "recipe=recipe.yaml", "hardware=h100", to=f"export{number}")
        exported = script_words(folder, PIPELINE_API_KEY=KEY, NODE_RANK="0", MASTER_ADDR="lead").stdout.splitlines()
        calls += [(str(Path.cwd()), words), (str(folder), exported)]

    command = [Path(real_vllm).with_name("python"), "-c", PARSE]
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    done = subprocess.run(command, input=json.dumps(calls), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    parsed, tool_parsers, reasoning_parsers = json.loads(done.stdout.splitlines()[-1])

    found = {flags: differences(*pair) for flags, *pair in zip(COMMANDS, parsed[::2], parsed[1::2], strict=True)}
    assert {flags: each for flags, each in found.items() if each} == {}
    assert parsers._TOOL_PARSERS.keys() <= set(tool_parsers)
    assert {"qwen3", "glm45", "deepseek_r1", "minimax_m2"} <= set(reasoning_parsers)


def differences(original, exported):
    """Returns both values of each argument on which the commands differ, other than where the files are."""
    assert exported.pop("model") == "./model"
    del original["model_tag"]
    original.pop("config", None)
    if "middleware" in original:
        original["middleware"].insert(0, "pipeline_guard.middleware.Guard")
    if original.get("dtype") == "half":
        original["dtype"] = "float16"
    if original.get("speculative_config", {}).get("method") == "draft_model":
        original["speculative_config"]["model"] = "./files/draft"
    if original.get("speculative_config", {}).get("method") == "ngram":  # as SpeculativeConfig fills it in
        original["speculative_config"]["prompt_lookup_min"] = original["speculative_config"]["prompt_lookup_max"]
    names = original.keys() | (exported.keys() - ADDED)
    return {
        name: (original.get(name), exported.get(name)) for name in names if original.get(name) != exported.get(name)
    }
