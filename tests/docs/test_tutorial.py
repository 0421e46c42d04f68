"""The tutorial's commands, as they stand in the page, in one real shell."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import ROOT

STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_the_commands_do_what_the_page_shows():
    """Only the port is changed, since another program may have the page's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    steps = STEP.findall((ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("8000", str(port)))
    script = "set -e\n"
    for number, (commands, shown) in enumerate(steps):
        ending = " && exit 1 || test $? = 2" if shown.startswith("Refused") else ""
        script += f"{{\n{commands}}} > step{number}.log 2>&1{ending}\n"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = psutil.Popen(
        ["bash", "-c", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + script],
        env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
        stdin=subprocess.DEVNULL,
    )
    try:
        code = shell.wait(1800)
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*shell.children(recursive=True), shell]:
                process.kill()
    logs = [log.read_text() for number in range(len(steps)) if (log := Path(f"step{number}.log")).exists()]
    assert code == 0, logs[-1]

    for (_, shown), log in zip(steps, logs, strict=True):
        labels = re.findall(r"^ {0,2}([A-Za-z][\w.-]*)", shown, re.MULTILINE)
        assert [label for label in labels if label not in log] == [], log
    assert any("Best: #2 dtype=int8" in log for log in logs)  # the point that the page goes on to serve

    # The server was asked the first of the sweep's questions, so it must answer as the winner did.
    (answer,) = [json.loads(log) for (commands, _), log in zip(steps, logs, strict=True) if "curl" in commands]
    first = json.loads(Path("outputs/latest/002/generations.jsonl").read_bytes().splitlines()[0])
    assert answer["choices"][0]["message"]["content"] == first["text"]
    assert first["text"].startswith("The capital of France is Paris.")  # whether int8 goes on depends on the CPU
