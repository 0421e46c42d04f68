"""Exports of `backend=torch`: what the container needs, and what the server is told."""

import json
from pathlib import Path

import pytest
import yaml

from tests import containers
from tests.containers import Manifest


def exported(cli, *words):
    export = json.loads(cli("export", *words, "serve.export_dir=made", "--json").out)["export"]
    return Path("made"), export, yaml.safe_load(Path("made/serve.yaml").read_text())


def test_a_gpu_export_can_compile_its_kernels_and_sizes_its_own_pool(cli, llama):
    folder, export, recipe = exported(cli, llama.override, "backend=torch", "hardware=h100")
    steps = containers.steps(folder)
    assert any(kind == "RUN" and " gcc " in text for kind, text in steps)
    assert any(kind == "RUN" and "[serve,torch]" in text for kind, text in steps)
    (cache,) = (text.partition("=")[2] for kind, text in steps if text.startswith("TRITON_CACHE_DIR="))
    manifest = Manifest.of(folder)
    assert cache in [mount["mountPath"] for mount in manifest.container["volumeMounts"]]

    assert [manifest.admits("any", sm, 81559) for sm in (75, 80, 90, 100)] == [False, True, True, True]
    assert not manifest.admits("any", 90, 40960)

    (pin,) = (line for line in (folder / "requirements.txt").read_text().splitlines() if line.startswith("torch=="))
    assert "+" not in pin  # PyPI has no local builds
    assert recipe["limits"] == {"max_batch_size": 256, "max_beam_width": 1, "kv_cache_tokens": "auto"}
    assert "hardware" not in recipe
    assert ["torch extra" in export["needs"][1], "C compiler" in export["needs"][2]] == [True, True]


def test_a_run_on_the_cpu_passes_on_its_device_and_its_stated_pool(cli, llama):
    cli("build", llama.override, "backend=torch", "hardware=cpu", "limits.kv_cache_tokens=2048")
    folder, _, recipe = exported(cli, "outputs/latest")
    assert (recipe["hardware"], recipe["limits"]["kv_cache_tokens"]) == ({"name": "cpu"}, 2048)
    assert "gcc" not in (folder / "Dockerfile").read_text()
    assert "nvidia.com/gpu" not in Manifest.of(folder).resources("limits")
    plan = json.loads(cli("plan", "recipe=made/serve.yaml", "engine=made/engine", "--json").out)
    assert (plan["device"]["name"], plan["kv_cache_tokens"]) == ("cpu", 2048)


@pytest.mark.long
@pytest.mark.parametrize("server", ["openai", "triton"])
def test_the_files_pass_the_real_linters(cli, llama, server):
    folder, _, _ = exported(cli, llama.override, "backend=torch", "hardware=l4", f"serve={server}")
    containers.lint(folder)
