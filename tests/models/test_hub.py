"""Hub models, through the real client, against a hub of our own on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.conftest import command

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        self.server.ranges[path] = self.headers["Range"]
        listing = path.startswith("/api/models/")
        _, name, *rest = path.removeprefix("/api/models").strip("/").split("/") + [""] * 2
        revision = rest[1] or "main"
        commit = COMMITS.get(revision, revision)
        if name == "busy":
            return self.answer(429)
        if name not in ("tiny", "gated"):
            return self.answer(401, error="RepoNotFound")
        if commit not in COMMITS.values():
            return self.answer(404, error="RevisionNotFound")
        if listing:
            siblings = [{"rfilename": file} for file in self.server.files]
            return self.answer(200, json.dumps({"id": f"org/{name}", "sha": commit, "siblings": siblings}).encode())
        if name == "gated":
            return self.answer(401, error="GatedRepo")
        return self.answer(200, self.server.files[rest[2]], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Error-Code": error, "X-Repo-Commit": commit}
        for header, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in llama.path.iterdir()}
    server.files |= {"pytorch_model.bin": b"unwanted", "README.md": b"unwanted"}
    server.asked = []
    server.ranges = {}
    server.env = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "NO_PROXY": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


@pytest.mark.long
def test_only_the_needed_files_are_fetched_and_then_no_network_is(hub):
    command("plan", "model=org/tiny", env=hub.env)
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert fetched(hub) == small
    outcome = command("convert", "model=org/tiny", env=hub.env)
    assert fetched(hub) == small | {"model.safetensors"}
    assert outcome.result["model"]["revision"] == COMMITS["main"]

    hub.asked.clear()
    assert command("run", "model=org/tiny", "parallel=pp2", env=hub.env).statuses[:3] == ["done"] * 3
    assert hub.asked == []
    # As if another tool had downloaded it, so that we have no list of its files.
    offline = hub.env | {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": os.devnull}
    assert command("convert", "model=org/tiny", env=offline).statuses[0] == "cached"
    assert "model.weights changed" in command("plan", "model=org/tiny", "model.revision=v1", env=hub.env).out


@pytest.mark.long
def test_another_architecture_is_sized_from_a_ranged_read_that_is_remembered(hub, llama):
    config = json.loads(hub.files["config.json"]) | {"model_type": "new", "architectures": ["NewForCausalLM"]}
    hub.files["config.json"] = json.dumps(config).encode()
    words = ["plan", "model=org/tiny", "backend=vllm", "hardware=h100", "--json"]
    sizes = json.loads(command(*words, env=hub.env).out)["sizes"]
    assert (sizes["parameters"], sizes["is_guess"]) == (llama.model.num_parameters(), False)
    assert hub.ranges[f"/org/tiny/resolve/{COMMITS['main']}/model.safetensors"].startswith("bytes=0-")
    assert not list(Path(hub.env["HF_HOME"]).rglob("*.safetensors"))

    hub.asked.clear()
    assert json.loads(command(*words, env=hub.env).out)["sizes"] == sizes
    assert hub.asked == []


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["model=org/gated"], "org/gated is gated. Accept its terms"),
        (["model=org/nothing"], "org/nothing was not found"),
        (["model=org/tiny", "model.revision=v9"], "has no revision v9"),
        (["model=org/busy"], "(HTTP 429). Wait a few minutes, or log in"),
        (["model=org/na--me"], "model.source=org/na--me"),
        (["model=org-/name"], "org-/name is not a valid hub id"),
    ],
)
@pytest.mark.long
def test_a_model_that_cannot_be_had_says_why(hub, overrides, said):
    assert said in command(*overrides, env=hub.env, code=2).err


def test_a_hub_that_does_not_answer(hub):
    hub.shutdown()
    hub.server_close()
    assert "the hub cannot be reached" in command("model=org/tiny", env=hub.env, code=2).err


def test_a_full_disk_is_not_taken_for_the_network(refusal, monkeypatch):
    def download(*_, **__):
        Path("/dev/full").write_text("weights")  # its error names no file

    monkeypatch.setattr("pipeline.models.hub._list_repository", lambda *_: (COMMITS["main"], ["config.json"]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "is full. Free space, or move HF_HOME" in refusal("model=org/tiny")
