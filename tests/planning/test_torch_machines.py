"""Where `backend=torch` runs, what it needs there, and when `backend=auto` takes it."""

import json
import shutil
import sys

import pytest

import pipeline
from pipeline.models.sizes import model_sizes
from tests import tiny
from tests.conftest import command
from tests.planning.test_hardware import NO_DRIVER, is_any_naming
from tests.problems import find_problem, only_problem, problems_of

TENSORRT = "11.4.0.106"


@pytest.fixture
def without_rtx(monkeypatch):
    """The tests' own environment has TensorRT-RTX."""
    from pipeline.backends.tensorrt import library

    real = library.installed_version
    monkeypatch.setattr(library, "installed_version", lambda *names: None if "tensorrt_rtx" in names else real(*names))


@pytest.mark.parametrize(
    ("gpu", "tensorrt", "cuda", "chosen"),
    [
        ("h100", TENSORRT, "13.0", "tensorrt"),
        ("h100", None, "13.0", "torch"),  # TensorRT-RTX has no target for it
        ("l4", None, "13.0", "tensorrt"),
        ("h100", None, None, "numba"),
        ("v100", None, "12.6", "numba"),
    ],
)
def test_auto_takes_tensorrt_where_it_is_installed_and_else_torch(machine, llama, gpu, tensorrt, cuda, chosen):
    machine(gpu, tensorrt=tensorrt).with_torch(cuda=cuda)
    plan = pipeline.plan([llama.override, "evaluate=none"])
    assert (plan.engine.backend, plan.device.is_gpu) == (chosen, chosen != "numba")
    assert any(note.startswith("Running on the CPU") for note in plan.notes) == (chosen == "numba")


def test_a_tensorrt_that_cannot_run_is_passed_over_with_a_note(machine, llama):
    machine("l4", cuda=12040).with_torch(cuda="12.8")
    plan = pipeline.plan([llama.override])
    assert (plan.engine.backend, "tensorrt-cu12" in plan.notes[0]) == ("torch", True)


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("hardware=h100", "torch"),
        ("hardware=l4", "torch"),
        ("hardware=t4", "tensorrt"),
        ("hardware=h100 backend.library=tensorrt", "tensorrt"),
        ("hardware=h100 backend.cuda_graphs=false", "torch"),
    ],
)
def test_a_named_gpu_on_a_machine_without_tensorrt(machine, without_rtx, llama, words, chosen):
    machine(tensorrt=None, error=NO_DRIVER)
    assert pipeline.plan([llama.override, *words.split()]).engine.backend == chosen


@pytest.mark.parametrize(
    ("gpus", "words", "key", "fixes"),
    [
        ([], ["hardware=l4"], "backend", [{"hardware": "cpu"}]),
        (["t4"], [], "backend", [{"backend": "tensorrt"}, {"backend": "numba", "hardware": "cpu"}]),
        (["v100"], [], "backend", [{"backend": "numba", "hardware": "cpu"}]),
        (["l4"], ["hardware=h100"], None, [{"hardware": "auto"}]),
        (
            ["l4"],
            ["dtype.kv_cache=fp8"],
            "dtype.kv_cache",
            [{"dtype.kv_cache": "auto"}, {"backend": "trtllm"}, {"backend": "trtllm_torch"}, {"backend": "vllm"}],
        ),
        (["l4"], ["backend.options.a=1"], "backend.options", []),
        (["l4"], ["dtype=fp8", "speculate=ngram"], "speculate", [{"speculate.exact": False}, {"speculate": "off"}]),
    ],
)
def test_refusals(machine, refused, llama, gpus, words, key, fixes):
    quirks = {} if gpus else {"error": NO_DRIVER}
    machine(*gpus, **quirks).with_torch()
    only_problem(refused(llama.override, "backend=torch", *words), key=key, fixes=fixes)


@pytest.mark.parametrize(
    ("gpus", "quirks", "torch", "words", "named"),
    [
        (["l4", "t4"], {}, {}, ["parallel=pp2"], ["GPU 1", "Tesla T4 (sm75)"]),
        (["l4"], {}, {}, ["hardware=h100"], ["GPU 0", "NVIDIA L4 (sm89)"]),
        (["l4"], {}, {"cuda": None}, [], ["PyTorch", "without CUDA"]),
        (["l4"], {}, {"version": "2.8.0"}, [], ["PyTorch 2.9", "2.8.0"]),
        (["l4"], {"cuda": 12040}, {}, [], ["CUDA 13.0", "for CUDA 12"]),
        (["b200"], {}, {"cuda": "12.6"}, [], ["CUDA 12.6", "NVIDIA B200"]),
    ],
)
def test_a_refusal_names_what_the_machine_has(machine, refused, llama, gpus, quirks, torch, words, named):
    machine(*gpus, **quirks).with_torch(**torch)
    assert is_any_naming(refused(llama.override, "backend=torch", *words), named)


def test_a_machine_without_a_gpu_is_refused_once(machine, refused, llama):
    machine(error=NO_DRIVER).with_torch()
    only_problem(refused(llama.override, "backend=torch"), key="backend", fixes=[{"hardware": "cpu"}])


def test_a_gpu_needs_what_triton_needs_and_a_cpu_does_not(cli, machine, refused, llama, monkeypatch):
    def lacking():
        return json.loads(cli("doctor", "--json").out)["lacking"]["torch"]

    machine("h100", tensorrt=None).with_torch()
    assert lacking() == []
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("pipeline.system.pytorch.installed_version", lambda *_: None)
    no_triton, no_compiler = lacking()
    assert ("Triton is not installed" in no_triton, "C compiler" in no_compiler) == (True, True)
    assert len(refused(llama.override, "backend=torch")) == 2
    assert not pipeline.plan([llama.override, "backend=torch", "hardware=cpu"]).obstacles


def test_an_engine_that_a_laptop_built_is_for_any_gpu_and_for_the_cpu(cli, machine, refused, llama):
    words = [llama.override, "backend=torch", "dtype=float16", "limits.max_batch_size=4"]
    machine(tensorrt=None, error=NO_DRIVER)
    built = cli("build", *words, "hardware=l4").result["stages"]["build"]
    engine = f"engine={built['path']}"
    only_problem(refused(engine), key="backend", fixes=[{"hardware": "cpu"}])
    assert not pipeline.plan([engine, "hardware=cpu"]).device.is_gpu
    assert "torch · format 1" in cli("inspect", built["path"]).out

    machine("b200", tensorrt=None).with_torch(version="2.12.0")
    given = pipeline.plan([engine])
    assert (given.device.name, given.obstacles) == ("NVIDIA B200", ())
    assert pipeline.plan(words).stages["build"].key == built["key"]


def test_an_engine_takes_disk_of_its_own_only_if_the_build_quantizes(refusal, llama, monkeypatch):
    words = [llama.override, "backend=torch", "hardware=cpu"]
    checkpoint = 4 * model_sizes(pipeline.plan(words).engine.model).total_weights
    usage = shutil.disk_usage(".")._replace(free=int(1.1 * checkpoint))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert not pipeline.plan(words).obstacles
    assert "for the engine" in refusal("plan", *words, "dtype=int8")


def test_planning_imports_no_torch(machine, llama):
    machine("h100", tensorrt=None).with_torch()
    script = (
        "import sys, pipeline; print(pipeline.plan(sys.argv[1:]).engine.backend, {'torch', 'triton'} & {*sys.modules})"
    )
    assert command(llama.override, executable=(sys.executable, "-c", script)).out == "torch set()\n"


@pytest.mark.parametrize(
    ("gpus", "tensorrt", "cuda", "chosen"),
    [
        (["v100", "h100"], None, "13.0", "torch"),
        (["v100", "l4"], TENSORRT, "13.0", "tensorrt"),
        (["l4", "h100"], None, "13.0", "torch"),  # TensorRT-RTX has a target for the first alone
        (["b200", "h100"], None, "12.6", "torch"),
        (["h100", "b200"], None, "12.6", "numba"),
        (["h100", "v100"], None, "13.0", "numba"),
    ],
)
def test_auto_goes_by_the_gpu_that_launch_devices_names(machine, llama, gpus, tensorrt, cuda, chosen):
    machine(*gpus, tensorrt=tensorrt).with_torch(cuda=cuda)
    plan = pipeline.plan([llama.override, "launch.devices=[1]", "evaluate=none"])
    assert (plan.engine.backend, list(plan.obstacles)) == (chosen, [])


@pytest.mark.parametrize(("gpu", "suggested"), [(0, "tensorrt"), (1, "torch")])
def test_the_backend_that_a_fix_suggests_goes_by_launch_devices(machine, family, tmp_path, gpu, suggested):
    folder = shutil.copytree(family("gemma2").path, tmp_path / "gemma2")
    tiny.edit_json(folder / "config.json", dtype="float16")  # which Gemma 2 overflows
    machine("l4", "h100", tensorrt=None).with_torch()  # TensorRT-RTX has a target for the first alone
    problems = problems_of(pipeline.plan, [f"model={folder}", "backend=trtllm_torch", f"launch.devices=[{gpu}]"])
    find_problem(problems, key="model.source", fixes=[{"backend": suggested}])
