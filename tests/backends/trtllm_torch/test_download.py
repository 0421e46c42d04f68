"""A hub model for trtllm_torch, against a hub of our own on loopback."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.backends.facts import problem_naming
from tests.conftest import command
from tests.containers import Manifest, lint
from tests.models.test_hub import COMMITS, fetched
from tests.models.test_hub import hub as hub

WORDS = ["model=org/tiny", "backend=trtllm_torch", "generation.max_new_tokens=2"]
NEEDED = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}


@pytest.fixture
def env(toolchain, hub):
    """The hub also has the weights in other formats."""
    hub.files |= dict.fromkeys(("consolidated.safetensors", "original/consolidated.00.pth"), b"unwanted")
    return hub.env


@pytest.mark.long
def test_the_driver_downloads_only_what_is_read(env, hub):
    outcome = command("run", *WORDS, env=env)
    assert fetched(hub) == NEEDED
    assert outcome.statuses[2] == "done"


@pytest.mark.long
def test_a_download_that_fails_is_explained_before_any_rank_starts(env, hub):
    command("plan", *WORDS, env=env)
    said = command("run", *WORDS, env=env | {"HF_HUB_OFFLINE": "1"}, code=1).err
    assert all(fact in said for fact in ("model.safetensors", "org/tiny", "download"))
    assert not list(Path("outputs/latest/logs").glob("rank*"))


@pytest.mark.long
def test_the_download_must_fit_the_disk(env, refused, monkeypatch):
    command("plan", *WORDS, env=env)
    monkeypatch.setenv("XDG_CACHE_HOME", env["XDG_CACHE_HOME"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    problem_naming(refused("run", *WORDS), "download", "1 KiB")


@pytest.mark.slow
def test_an_export_downloads_only_what_is_read_and_its_pod_keeps_it(env, hub, tmp_path):
    command("export", *WORDS, "serve.export_dir=made", env=env)
    hub.asked.clear()
    elsewhere = env | {"HF_HUB_CACHE": str(tmp_path / "elsewhere")}
    done = subprocess.run(["made/serve.sh"], env=elsewhere, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (fetched(hub), json.loads(done.stdout)["name"]) == (NEEDED, "tiny")
    assert Path("made/tiny").resolve().name == COMMITS["main"]

    lint(Path("made"))
    manifest = Manifest.of(Path("made"))
    (home,) = (each["value"] for each in manifest.container["env"] if each["name"] == "HF_HOME")
    (volume,) = (each["name"] for each in manifest.container["volumeMounts"] if each["mountPath"] == home)
    assert {"name": volume, "emptyDir": {}} in manifest.pod["volumes"]
    assert manifest.resources("requests")["ephemeral-storage"] > len(hub.files["model.safetensors"])
