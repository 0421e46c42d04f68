"""A sweep's winner, and the parts of an export that operations take."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml
from packaging.requirements import Requirement

import pipeline
from pipeline.serve.export.requirements import pin_packages
from tests import containers, servers, tiny
from tests.conftest import ROOT
from tests.containers import Manifest
from tests.models.test_adapters import IDS, adapt
from tests.trtllm import WIDE, short_run
from tests.trtllm import toolchain as toolchain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied and saved embeddings


def exported(cli, *words, to="made"):
    return Path(to).absolute(), json.loads(cli("export", *words, f"serve.export_dir={to}", "--json").out)["export"]


def pinned(folder):
    return dict(line.split("==") for line in (folder / "requirements.txt").read_text().splitlines())


def test_a_sweep_gives_its_best_point_or_the_reason_that_it_has_none(cli, refusal, llama):
    smallest = ["select.objective=engine_size_mib", "select.max.engine_size_mib=100"]
    cli("-m", "build", llama.override, "dtype=float32,bfloat16", *smallest)
    sweep = Path("outputs/latest").resolve()
    keys = [json.loads((sweep / n / "result.json").read_text())["stages"]["build"]["key"] for n in ("001", "002")]
    said = cli("export", sweep, "--json")
    export = json.loads(said.out)["export"]
    assert (export["engine_key"], export["run"]) == (keys[1], f"{sweep.name}/002")
    assert all(fact in said.err for fact in (sweep.name, "#2 dtype=bfloat16", "lowest engine size"))
    assert exported(cli, sweep, "select.prefer=highest")[1]["engine_key"] == keys[0]

    assert "#1: engine_size_mib" in refusal("serve", sweep, "select.max.engine_size_mib=0.01")
    assert "select.prefer=highest" in refusal("export", sweep / "001", "select.prefer=highest")
    tiny.edit_json(sweep / "sweep.json", select={})
    assert "select.objective" in refusal("export", sweep)
    (sweep / "002/result.json").unlink()
    assert "pipeline resume" in refusal("serve", sweep)


def test_the_pod_and_its_packages_follow_the_plan(cli, llama):
    words = [llama.override, "parallel=tp2", "parallel.dp=3", "launch.threads=2", "limits.max_batch_size=512"]
    forecast = sum(rank.memory.total for rank in pipeline.plan([*words, "evaluate=none"]).ranks)
    folder, export = exported(cli, *words, "serve.port=9000", "serve.drain_timeout_s=300", "serve.model_name=7B/Ünï")
    manifest = Manifest.of(folder)
    limits = manifest.resources("limits")
    assert 3 * forecast + manifest.shared < limits["memory"] < 6 * forecast + 2**31
    assert (limits["cpu"], manifest.ports, manifest.container["image"]) == (12, {"http": 9000}, export["image"])
    assert manifest.pod["terminationGracePeriodSeconds"] > 300
    assert manifest.secrets["PIPELINE_API_KEY"]["optional"] is False
    assert yaml.safe_load((folder / "serve.yaml").read_text())["parallel"] == {"dp": 3}
    versions = pinned(folder)
    assert all(version(name) == exact for name, exact in versions.items())
    assert {"mpich", "starlette", "anyio", "onnxruntime"} <= versions.keys()
    assert not {"torch", "pytest", "fastapi"} & versions.keys()


def test_only_a_length_that_export_was_given_caps_the_answers(cli, llama):
    cli("build", llama.override, "generation.max_new_tokens=5", "limits.max_seq_len=48")
    for more, kept in (([], None), (["generation.max_new_tokens=9"], 9)):
        said = cli("export", "outputs/latest", *more, f"serve.export_dir=made{kept}").out
        assert yaml.safe_load(Path(f"made{kept}/serve.yaml").read_text())["generation"].get("max_new_tokens") == kept
        assert ("generation.max_new_tokens=5" in said) == (not kept)


def test_what_is_not_installed_is_not_passed_off_as_pinned():
    requires = map(Requirement, ["rich", "no-such-package>=2; extra == 'a'", "torch; extra == 'b'", "jinja2"])
    found = pin_packages(requires, ["a"], {"jinja2": "1.0"})
    assert found.missing == {"no-such-package": ">=2"}
    assert found.versions == {name: version(name) for name in ("rich", "pygments", "markdown-it-py", "mdurl")} | {
        "jinja2": "1.0"
    }


@pytest.mark.long
def test_the_wheel_of_a_checkout_installs_and_gives_the_same_wheel_again(cli, llama):
    (wheel,) = exported(cli, llama.override)[0].glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"pipeline/conf/config.yaml", "pipeline/recipes/story.yaml", "pipeline/report/page.html"} <= names
    assert not [name for name in names if name.endswith(".pyc")]
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(each).name.replace("_", "-") for each in declared} <= pinned(wheel.parent).keys()

    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--target", "site"]
    subprocess.run([*pip, wheel], check=True)
    again = [sys.executable, "site/bin/pipeline", "export", llama.override, "serve.export_dir=again"]
    subprocess.run(again, env=os.environ | {"PYTHONPATH": str(Path("site").absolute())}, check=True)
    assert contents(Path("again", wheel.name)) == contents(wheel)


def contents(wheel):
    with zipfile.ZipFile(wheel) as files:
        return {name: files.read(name) for name in files.namelist() if not name.endswith("RECORD")}


@pytest.mark.long
def test_each_backend_and_server_has_files_that_lint_or_says_why_not(cli, request, tmp_path):
    model = tiny.native(tmp_path / "model", "llama", **WIDE, num_hidden_layers=2).override
    kinds = {
        "cpu": ["serve.allow_unauthenticated=true"],
        "relayed": ["serve=triton", "serve.port=0", "serve.metrics_port=0"],
        "leader": ["backend=trtllm", "serve=triton", "parallel=tp2", "hardware=l4"],
        "torch": ["backend=trtllm_torch", "parallel=tp2", "hardware=h100"],
    }
    made = {name: exported(cli, model, *words, to=name) for name, words in kinds.items()}
    folder, export = exported(cli, model, "backend=trtllm", to="job")
    assert (export["image"], (folder / "Dockerfile").exists()) == (None, False)
    assert "Dockerfile" in export["notes"][0]
    request.getfixturevalue("toolchain")
    made["engine"] = exported(cli, model, "backend=trtllm", "parallel.dp=2", to="engine")
    containers.lint(*(folder for folder, _ in made.values()))

    manifests = {name: Manifest.of(folder) for name, (folder, _) in made.items()}
    gpus = {name: each.resources("limits").get("nvidia.com/gpu") for name, each in manifests.items()}
    assert gpus == {"cpu": None, "relayed": None, "leader": 2, "torch": 2, "engine": 2}
    assert manifests["cpu"].secrets["PIPELINE_API_KEY"]["optional"] is True
    assert manifests["relayed"].ports == {"http": 8000, "grpc": 8001, "metrics": 8002}
    assert manifests["relayed"].container["readinessProbe"]["httpGet"]["path"] == "/v2/health/ready"
    assert list(manifests["engine"].pod["nodeSelector"].values()) == ["8", "9"]
    assert manifests["leader"].shared >= 2**31
    assert "pipeline install-triton" in Path("relayed/Dockerfile").read_text()
    assert "tensorrt-llm/release:1.2.1" in Path("engine/Dockerfile").read_text()
    assert ("ARG", "TRITON_RELEASE=26.07") in containers.steps(Path("leader"))
    # Its own launch.sh stays on loopback. The container's is open, and so demands the key.
    assert "--host=0.0.0.0" in Path("leader/container.sh").read_text()
    assert (
        "PIPELINE_API_KEY: is needed" in subprocess.run(["leader/container.sh"], capture_output=True, text=True).stderr
    )


@pytest.mark.long
def test_a_pod_goes_only_to_gpus_that_its_server_accepts(cli, llama, machine):
    nodes = {
        "t4": ("Tesla-T4", 75, 15360),
        "l4": ("NVIDIA-L4", 89, 23034),
        "l40": ("NVIDIA-L40", 89, 46068),
        "l40s": ("NVIDIA-L40S", 89, 46068),
        "h100": ("NVIDIA-H100-80GB-HBM3", 90, 81559),
        "h200": ("NVIDIA-H200", 90, 143771),
        "spark": ("NVIDIA-GB10", 121, None),
    }

    def admitted(name, *words):
        manifest = Manifest.of(exported(cli, llama.override, *words, to=name)[0])
        return {node for node, labels in nodes.items() if manifest.admits(*labels)}

    machine()
    assert admitted("a", "backend=trtllm_torch", "hardware=l40s") == {"l40", "l40s"}
    assert admitted("b", "backend=trtllm_torch", "hardware=h200") == {"h200"}
    assert admitted("c", "backend=trtllm_torch", "hardware=dgx_spark") == {"spark"}
    assert admitted("d", "backend=trtllm_torch") == {"l4", "l40", "l40s", "h100", "h200"}
    machine("l40s")
    assert admitted("e", "backend=tensorrt", "dtype=fp32") == {"l40s"}  # the engine is for that very model


@pytest.mark.slow
def test_a_tensorrt_engine_pins_the_library_that_built_it(cli, tmp_path):
    model = tiny.native(tmp_path / "model", "llama", num_hidden_layers=1)
    folder, _ = exported(cli, model.override, "backend=tensorrt", "backend.library=rtx", "hardware=l4")
    built = json.loads((folder / "engine/manifest.json").read_text())["inputs"]["versions"]["tensorrt_rtx"]
    versions, manifest = pinned(folder), Manifest.of(folder)
    assert (versions["tensorrt-rtx"], versions["tensorrt-rtx-cu13-libs"]) == (built, built)
    assert (manifest.resources("limits")["nvidia.com/gpu"], "[serve,rtx]" in (folder / "Dockerfile").read_text()) == (
        1,
        True,
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama_tied", {"target_modules": ["k_proj"], "grow": 4}),
        ("llama_tied", {"target_modules": ["embed_tokens", "k_proj"]}),
    ],
    ids=["plain", "grown", "untied"],
)
@pytest.mark.sample("untied")
def test_an_adapter_is_merged_for_a_runtime_that_reads_published_folders(
    cli, refusal, family, tmp_path, name, settings
):
    base = family(name)
    adapted = adapt(base, tmp_path / "lora", **settings)
    words = [base.override, f"model.adapter={adapted.path}", "backend=trtllm_torch"]
    folder, export = exported(cli, *words)
    assert (export["model"], export["adapter"]) == (base.path.name, "lora")
    merged = folder / f"{base.path.name}+lora"
    assert f"trtllm-serve ./{merged.name} " in (folder / "serve.sh").read_text()
    loaded = tiny.Tiny(merged, transformers.AutoModelForCausalLM.from_pretrained(merged))
    np.testing.assert_allclose(loaded.logits(IDS), adapted.logits(IDS), atol=1e-3)
    assert (merged / "tokenizer.json").read_bytes() == (base.path / "tokenizer.json").read_bytes()
    assert "`pipeline export`" in refusal("run", *words)


@pytest.mark.slow
def test_the_container_of_a_merged_model_starts_our_server(cli, request, tmp_path):
    base = tiny.native(tmp_path / "base", "llama", **WIDE)
    adapted = adapt(base, tmp_path / "lora", target_modules="all-linear")
    folder, _ = exported(cli, *short_run(base, "trtllm_torch"), f"model.adapter={adapted.path}")
    for gone in (base.path, adapted.path):
        shutil.rmtree(gone)
    request.getfixturevalue("toolchain")
    with servers.serving(executable=[folder / "launch.sh"], env=os.environ | {"PIPELINE": servers.program()}) as server:
        answer = server.post("/v1/completions", prompt=IDS, max_tokens=8, return_token_ids=True).json()
    assert (answer["model"], tuple(answer["choices"][0]["token_ids"])) == ("base+lora", adapted.generate(IDS, 8))
