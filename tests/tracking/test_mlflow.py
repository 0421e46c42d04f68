"""`track=mlflow`, against a real server on loopback and against ones that are down, stuck or refusing."""

import base64
import json
import os
import shutil
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests

import pipeline
from pipeline.api.sweep_points import SweepObserver
from pipeline.api.sweeps import sweep
from pipeline.stages.observer import Observer
from pipeline.system.processes import ChildProcess
from tests import tiny
from tests.conftest import command
from tests.hosts import wait_for
from tests.problems import only_problem

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
QUICK = ("evaluate=speed", "evaluate.repeats=1", "generation.max_new_tokens=2")
PASSWORD = "hunter2-s3cret"


@pytest.fixture(autouse=True)
def only_our_tracker(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def closed_port():
    """Ours, and not listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address(port):
    return f"127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    return pipeline.run([llama.override, *QUICK, f"output_dir={tmp_path_factory.mktemp('finished')}"]).path


@pytest.fixture
def record(finished):
    return Path(shutil.copytree(finished, "record"))


def on_one_device(metrics):
    return metrics | {"output_tokens_per_s_per_device": metrics["output_tokens_per_s"]}


def stored_text():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize(
    "uri",
    [f"http://me:{PASSWORD}@127.0.0.1", f"postgresql://me:a/{PASSWORD}@127.0.0.1/db", f"http://127.0.0.1?t={PASSWORD}"],
)
def test_a_secret_is_refused_as_a_setting_and_not_repeated(cli, llama, uri):
    for words in (["--json"], ["-m", "parallel=tp1,tp2"]):
        outcome = cli("convert", llama.override, f"track.uri={uri}", *words, code=2)
        assert "MLFLOW_TRACKING_URI" in outcome.err
        assert PASSWORD not in outcome.out + outcome.err + stored_text()


def test_a_missing_client_fails_no_run_and_the_library_stays_silent(cli, llama, monkeypatch, closed_port):
    monkeypatch.setattr("pipeline.tracking.delivery.installed_version", lambda *_: None)
    outcome = cli("convert", llama.override, "track=mlflow", f"track.uri=http://{address(closed_port)}")
    assert (outcome.result["status"], "pip install mlflow-skinny" in outcome.err) == ("ok", True)
    assert "MLflow" not in cli("replay", "outputs/latest").err  # a record's tracker is not the replayer's

    Path("outputs/latest/tracking.json").write_text("{")
    script = "from pipeline.api.replay import resume; resume('outputs/latest', ['track=mlflow'])"
    assert command(executable=[sys.executable, "-c", script]).err == ""
    assert "tracking.json cannot be read" in cli("resume", "outputs/latest", "track=mlflow").err


def test_half_of_a_trackers_settings(refused, llama):
    only_problem(refused("plan", "track.uri=127.0.0.1:5000"), fixes=[{"track.uri": "http://127.0.0.1:5000"}])
    assert "no effect without track=mlflow" in pipeline.plan([llama.override, "track.experiment=x"]).notes[0]


@pytest.mark.slow
def test_a_stuck_server_is_given_up_on(cli, record, closed_port):
    closed_port.listen()  # and never answer
    outcome = cli("resume", record, "track=mlflow", f"track.uri=http://{address(closed_port)}")
    assert "did not finish within track.timeout_s=20" in outcome.err
    closed_port.setblocking(False)
    with closed_port.accept()[0] as asked:
        assert asked.recv(4) == b"GET "


class Server:
    def __init__(self, uri):
        self.uri = uri

    def get(self, route, **query):
        answer = requests.get(f"{self.uri}/{route}", params=query, timeout=60)
        assert answer.ok, answer.text
        return answer

    def runs(self, experiment):
        """By name, through the REST interface and not the client that wrote them."""
        found = self.get("api/2.0/mlflow/experiments/get-by-name", experiment_name=experiment).json()["experiment"]
        asked = {"experiment_ids": [found["experiment_id"]]}
        runs = requests.post(f"{self.uri}/api/2.0/mlflow/runs/search", json=asked, timeout=60).json()["runs"]
        named = {
            run["info"]["run_name"]: run["info"]
            | {
                kind: {each["key"]: each["value"] for each in run["data"].get(kind, ())}
                for kind in ("params", "metrics", "tags")
            }
            for run in runs
        }
        assert len(named) == len(runs)
        return named

    def file(self, run, name):
        return self.get("get-artifact", run_uuid=run["run_id"], path=name).content

    def history(self, run, metric):
        return self.get("api/2.0/mlflow/metrics/get-history", run_id=run["run_id"], metric_key=metric).json()["metrics"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = f"-m mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///runs.db".split()
    env = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with ChildProcess([sys.executable, *words], "mlflow", folder / "log", env, cwd=folder) as child:

        def is_up():
            assert child.process.poll() is None, child.output()
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok

        wait_for(is_up)
        yield Server(f"http://127.0.0.1:{port}")


@pytest.mark.slow
def test_a_run_is_logged_once_however_often_it_is_resumed(cli, llama, server, monkeypatch, closed_port):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{address(closed_port)}")  # the setting goes before it
    tracker = ["track=mlflow", f"track.uri={server.uri}", "track.experiment=one"]
    outcome = cli(llama.override, *QUICK, *tracker, "name=first", "tags.version=1.10", "tags.odd#key=é")
    (run,) = server.runs("one").values()
    assert (run["run_name"], run["status"], run["metrics"]) == (
        "first",
        "FINISHED",
        on_one_device(outcome.result["metrics"]),
    )
    assert run["params"].items() >= {"generation.max_new_tokens": "2", "model.source": str(llama.path)}.items()
    assert run["tags"].items() >= {"version": "1.10", "odd_key": "é"}.items()
    assert json.loads(server.file(run, "result.json")) == outcome.result | {"answers": []}
    assert b"1 run compared" in server.file(run, "report.html")
    assert f"{server.uri}/#/experiments/{run['experiment_id']}/runs/{run['run_id']}" in outcome.err

    cli("resume", "outputs/latest")
    tiny.edit_json(Path("outputs/latest/tracking.json"), delivered=None)  # as if the server's reply had been lost
    assert run["run_id"] in cli("resume", "outputs/latest").err
    assert server.runs("one") == {"first": run}
    assert len(server.history(run, "ttft_ms")) == 1


@pytest.mark.slow
def test_a_run_that_failed_and_was_resumed_is_one_run(cli, llama, server):
    class Breaker(Observer):
        def doing(self, activity):
            if activity == "generating":
                raise pipeline.Failed("It broke")

    asked = [llama.override, *QUICK, "track=mlflow", f"track.uri={server.uri}", "track.experiment=mended", "name=it"]
    with pytest.raises(pipeline.Failed):
        pipeline.run(asked, observer=Breaker())
    before = server.runs("mended")["it"]
    assert (before["status"], before["tags"]["pipeline.error"]) == ("FAILED", "It broke")
    metrics = cli("resume", "outputs/latest", "launch.threads=1").result["metrics"]
    after = server.runs("mended")["it"]
    assert (after["run_id"], after["status"], after["metrics"]) == (
        before["run_id"],
        "FINISHED",
        on_one_device(metrics),
    )
    assert not after["tags"].get("pipeline.error")


@pytest.mark.slow
def test_a_sweep_is_a_parent_with_children_and_outlives_a_server_that_is_down(
    cli, llama, server, monkeypatch, closed_port
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@{address(closed_port)}")
    asked = ["-m", llama.override, *QUICK, "parallel.tp=1,2,99", "track=mlflow", "name=layouts", "tags.team=search"]
    outcome = cli(*asked, "--json", code=2)  # for its third point
    assert outcome.err.count("Not logged to MLflow") == outcome.err.count("Connection refused") == 1

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri.replace("//", f"//me:{PASSWORD}@"))
    resumed = [cli("resume", "outputs/latest", code=2) for _ in range(2)]
    runs, told = server.runs("pipeline"), json.loads(outcome.out)
    parent = runs.pop("layouts")
    assert {name: run["status"] for name, run in runs.items()} == {
        "#1 parallel.tp=1": "FINISHED",
        "#2 parallel.tp=2": "FINISHED",
        "#3 parallel.tp=99": "FAILED",
    }
    assert {(run["tags"]["mlflow.parentRunId"], run["tags"]["team"]) for run in runs.values()} == {
        (parent["run_id"], "search")
    }
    assert runs["#2 parallel.tp=2"]["metrics"] == told["runs"][1]["metrics"]
    assert (parent["status"], parent["metrics"]) == ("FINISHED", told["runs"][told["best"] - 1]["metrics"])
    assert ("parallel.tp" in parent["params"], parent["params"]["parallel.pp"]) == (False, "1")
    prompt = json.loads(Path("outputs/latest/001/prompts.jsonl").read_text().splitlines()[0])["prompt"].encode()
    assert prompt not in server.file(parent, "report.html")
    cli("resume", "outputs/latest", "track.answers=true", code=2)
    assert server.file(parent, "report.html") == Path("outputs/latest/report.html").read_bytes()
    assert prompt in server.file(parent, "report.html")
    assert PASSWORD not in "".join([stored_text(), str([parent, runs]), *(each.err for each in (outcome, *resumed))])


@pytest.mark.slow
def test_an_interrupted_sweep_is_logged_when_it_is_resumed(cli, llama, server):
    class Interrupter(SweepObserver):
        def point_finished(self, row):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep([llama.override, "parallel=tp1,tp2", "track=mlflow"], until="convert", observer=Interrupter())
    assert not list(Path().rglob("tracking.json"))
    cli("resume", "outputs/latest", f"track.uri={server.uri}", "track.experiment=later")
    assert [run["status"] for run in server.runs("later").values()] == ["FINISHED"] * 3


@contextmanager
def echoing():
    """A server that refuses, and repeats what it was sent. It gives the list of those headers too."""
    heard = []

    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_response(403)
            self.end_headers()
            self.wfile.write(f"bad credentials: {heard[-1]}".encode())

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Echo) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_port}", heard
        running.shutdown()


@pytest.mark.slow
def test_credentials_reach_the_server_and_nothing_else(cli, record, monkeypatch):
    encoded = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    with echoing() as (host, heard):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@{host}")
        said = cli("resume", record, "track=mlflow").err
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", PASSWORD)
        said += cli("resume", record, "track=mlflow", f"track.uri=http://{host}").err
    assert set(heard) == {f"Basic {encoded}", f"Bearer {PASSWORD}"}
    assert said.count("bad credentials") == 2
    assert not [secret for secret in (PASSWORD, encoded) if secret in said + stored_text()]
