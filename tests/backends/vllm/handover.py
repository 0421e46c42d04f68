"""What the tests of serving and exporting with vLLM share."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import requests
import yaml

from tests import servers

KEY = "a-key-for-this-test"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


def export(cli, *words, to="made"):
    """Returns the export's folder, and its manifest."""
    return Path(to).absolute(), json.loads(cli("export", *words, f"serve.export_dir={to}", "--json").out)["export"]


def config_of(folder):
    return yaml.safe_load((folder / "vllm.yaml").read_text())


def script_words(folder, *words, **env):
    """Returns the outcome of serve.sh with a `vllm` that only prints its arguments, one to a line."""
    program = Path("print-arguments").absolute()
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "VLLM": str(program), **env}
    return subprocess.run([folder / "serve.sh", *words], env=env, capture_output=True, text=True)


def started_export(folder, program):
    """Runs serve.sh on a free port, with the key, and with no way to import this package by PYTHONPATH."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    root = f"http://127.0.0.1:{port}"

    def ready(_folder):
        with suppress(requests.ConnectionError):
            requests.get(f"{root}/health", timeout=60).raise_for_status()
            return {"url": f"{root}/v1"}

    env = os.environ | {"VLLM": program, "PIPELINE_API_KEY": KEY, "PYTHONPATH": ""}
    return servers.started([folder / "serve.sh", "--port", port], Path.cwd(), ready, env)


def files_with(text, folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and text.encode() in file.read_bytes()]
