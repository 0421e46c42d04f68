"""`vllm serve`. An unknown flag is refused. Each start adds a line of JSON to the file STANDIN_VLLM_RECORD."""

import argparse
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import yaml

from vllm import nodes

_INTEGERS = """
port tensor-parallel-size pipeline-parallel-size data-parallel-size data-parallel-size-local data-parallel-start-rank
data-parallel-rpc-port api-server-count nnodes node-rank master-port max-model-len max-num-seqs max-num-batched-tokens
kv-cache-memory-bytes block-size max-logprobs seed shutdown-timeout
"""
_TEXTS = """
host model tokenizer revision dtype kv-cache-dtype load-format generation-config model-impl master-addr
data-parallel-address distributed-executor-backend chat-template tool-call-parser reasoning-parser
per-request-spec-decode-metrics gpu-memory-utilization
"""
_JSON = """
compilation-config speculative-config structured-outputs-config override-generation-config default-chat-template-kwargs
"""
_SWITCHES = """
enforce-eager enable-prefix-caching enable-prompt-tokens-details trust-remote-code skip-tokenizer-init headless
disable-uvicorn-access-log enable-expert-parallel enable-auto-tool-choice language-model-only
"""


def _parser():
    parser = argparse.ArgumentParser(prog="vllm serve")
    parser.add_argument("model_tag", nargs="?")
    for names, kind in ((_INTEGERS, int), (_TEXTS, str), (_JSON, json.loads)):
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind)
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--middleware", action="append", default=[])
    parser.add_argument("--config")
    parser.set_defaults(port=8000, host="0.0.0.0", dtype="auto", generation_config="auto", max_logprobs=20)
    return parser


def _config_words(path):
    words = []
    for name, value in yaml.safe_load(Path(path).read_text()).items():
        if isinstance(value, bool):
            if value:  # vLLM skips an entry that is false, so its default stays
                words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def main():
    command, *words = sys.argv[1:]
    if command == "--version":
        print(version("vllm"))
        return
    assert command == "serve"
    arguments = _parser().parse_args(words)
    if arguments.config:
        arguments = _parser().parse_args(words, _parser().parse_args(_config_words(arguments.config)))
    arguments.model = arguments.model_tag or arguments.model

    # Like vLLM's engine process, this outlives a server that is killed.
    engine = subprocess.Popen(["sleep", "3600"])
    if os.environ.get("STANDIN_VLLM_RECORD"):
        start = {"arguments": vars(arguments), "env": dict(os.environ), "pids": [os.getpid(), engine.pid]}
        with Path(os.environ["STANDIN_VLLM_RECORD"]).open("a") as record:
            print(json.dumps(start), file=record)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        if arguments.headless:
            nodes.follow(arguments)
        if (arguments.nnodes or 1) > 1:
            _connections = nodes.lead(arguments)
        from vllm.server import serve

        serve(arguments)
    finally:
        engine.kill()
