"""Real servers on loopback, each in a process of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
import requests

from tests import tiny
from tests.hosts import alive, wait_for

PIPELINE = (sys.executable, "-m", "pipeline")
LEGACY_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai client calls /v1/completions
ENDLESS = 250_000  # tokens: far more than a test waits for


def chatty(llama, folder):
    """A copy with a chat template, and positions for a request that never ends."""
    model = replace(llama, path=Path(shutil.copytree(llama.path, folder / "llama")))
    tiny.save_tokenizer(model.path, chat_template=tiny.TEMPLATE)
    tiny.edit_json(model.path / "config.json", max_position_embeddings=ENDLESS + 1000)
    return model


def program():
    """This checkout's `pipeline`, as one word for a launch script."""
    path = Path("pipeline.sh").absolute()
    path.write_text(f'#!/bin/sh\nexec {shlex.join(PIPELINE)} "$@"\n')
    path.chmod(0o755)
    return str(path)


def environment(tmp_path_factory, **more):
    """For fixtures that outlive one test, and so come before its `workplace`."""
    cache = tmp_path_factory.getbasetemp() / "user-cache"
    return os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HUB_OFFLINE": "1"} | more


@dataclass
class Server:
    driver: psutil.Popen
    folder: Path
    where: dict
    family: list  # every process under the driver

    @property
    def root(self):
        return self.where["url"].removesuffix("/v1")

    @property
    def said(self):
        return (self.folder / "err.txt").read_text()

    @property
    def ranks(self):
        logs = sorted(Path(self.where["logs"]).glob("rank*.log"))
        return [psutil.Process(int(log.read_text().partition("pid ")[2].split(":")[0])) for log in logs]

    @property
    def result(self):
        return json.loads((Path(self.where["logs"]).parent / "result.json").read_text())

    def post(self, path, headers=None, **body):
        return requests.post(self.root + path, json=body, headers=headers, timeout=120)

    def metrics(self):
        lines = requests.get(self.root + "/metrics", timeout=120).text.splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}

    def access_log(self):
        lines = map(json.loads, (Path(self.where["logs"]) / "access.log").read_text().splitlines())
        return {line["request_id"]: line for line in lines}

    def admitted(self):
        metrics = self.metrics()
        return metrics["pipeline_running_sequences"] + metrics["pipeline_waiting_sequences"]


@contextmanager
def started(command, folder, ready, env=None):
    """Afterwards it must stop on SIGTERM, and leave no process, listener or shared memory."""
    with (folder / "out.txt").open("w") as out, (folder / "err.txt").open("w") as err:
        driver = psutil.Popen(list(map(str, command)), cwd=folder, env=env, stdout=out, stderr=err)
    server = Server(driver, folder, {}, [])
    try:
        server.where = wait_for(lambda: driver.poll() is not None or ready(folder))
        assert driver.poll() is None, server.said
        server.family = driver.children(recursive=True)
        maps = (mapping.path for process in server.family for mapping in process.memory_maps())
        shared = {path for path in maps if path.startswith("/dev/shm/") and Path(path).exists()}
        yield server
        if driver.poll() is None:
            driver.terminate()
            assert driver.wait(120) == 0, server.said
        wait_for(lambda: not any(map(alive, server.family)), seconds=30)
        assert [path for path in shared if Path(path).exists()] == []
        assert "Traceback" not in server.said
    finally:
        with suppress(psutil.Error):
            server.family += driver.children(recursive=True)
        for process in filter(alive, [driver, *server.family]):
            process.kill()


def serving(*words, folder=None, env=None, executable=(*PIPELINE, "serve")):
    def ready(folder):
        with suppress(ValueError):
            return json.loads((folder / "out.txt").read_text())

    return started([*executable, "--json", "serve.port=0", *words], folder or Path.cwd(), ready, env)


def run_rows(folder, *words, env=None):
    """What `pipeline run` generates for the usual prompts."""
    (folder / "prompts.json").write_text(json.dumps(tiny.PROMPTS))
    asked = [*PIPELINE, "run", "prompts.file=prompts.json", *words]
    done = subprocess.run(asked, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in (folder / "outputs/latest/generations.jsonl").read_bytes().splitlines()]
