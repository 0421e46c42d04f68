"""Which backend a CPU gets, and what the plan says about it."""

import pytest

import pipeline
from pipeline.system import host
from tests.problems import only_problem


@pytest.fixture
def processor(monkeypatch):
    """processor("x86_64", "avx2 fma") gives this machine that architecture and those features."""

    def describe(architecture, features=""):
        monkeypatch.setattr("platform.machine", lambda: architecture)
        monkeypatch.setattr(host, "cpu_features", lambda: set(features.split()))

    return describe


@pytest.mark.parametrize(
    ("architecture", "features", "backend"),
    [
        ("x86_64", "avx2 fma f16c", "numba"),
        ("aarch64", "asimd", "numba"),
        ("x86_64", "avx f16c", "onnxruntime"),
        ("x86_64", "avx2 f16c", "onnxruntime"),
        ("x86_64", "avx2 fma", "onnxruntime"),
        ("ppc64le", "", "onnxruntime"),
    ],
)
def test_auto_takes_a_backend_that_the_processor_can_run(llama, processor, architecture, features, backend):
    processor(architecture, features)
    plan = pipeline.plan([llama.override, "evaluate=none"])
    assert plan.engine.backend == backend
    assert any("backend=numba" in note for note in plan.notes) == (backend != "numba")


def test_an_old_processor_builds_a_numba_engine_but_does_not_run_one(cli, refused, llama, processor):
    processor("x86_64", "avx")
    problems = refused("run", llama.override, "backend=numba")
    only_problem(problems, key="backend", value="numba", fixes=[{"backend": "onnxruntime"}])

    engine = cli("build", llama.override, "backend=numba").result["stages"]["build"]["path"]
    only_problem(refused("run", f"engine={engine}"), key="backend", value="numba", fixes=[])


@pytest.mark.parametrize("dtype", ["fp8", "bfloat16"])
def test_both_backends_note_what_a_cpu_does_with_a_dtype(llama, dtype):
    for backend in ("numba", "onnxruntime"):
        plan = pipeline.plan([llama.override, "evaluate=none", f"backend={backend}", f"dtype={dtype}"])
        assert any("CPU" in note and "float32" in note for note in plan.notes)


def test_a_quantized_numba_engine_speculates_exactly(llama):
    words = [llama.override, "evaluate=none", "dtype=int8", "speculate=self"]
    plan = pipeline.plan(words)
    assert plan.speculation.draft.engine.precision == "int4"
    (note,) = set(pipeline.plan([*words, "speculate.exact=false"]).notes) - set(plan.notes)
    assert "speculate.exact=false has no effect" in note
