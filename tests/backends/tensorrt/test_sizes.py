"""What an engine takes, on the GPU and to build: by the real builder at real width, and when that is too much."""

import json
import pickle
import re
import runpy
from pathlib import Path

import onnx
import pytest

import pipeline
from benchmarks.tensorrt_builds import FOR_AN_L4, GEMMA2_9B, SMALL_SCRATCH, Case, beside, build, measure, misses
from pipeline.errors import cite
from pipeline.store.cache import read_manifest, write_manifest
from pipeline.text import format_bytes
from tests.backends.facts import problem_naming
from tests.machines import STANDINS
from tests.problems import find_problem, only_problem
from tests.released.golden import only, unpack

GIB = 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layers"),
    [
        (Case("llama3_8b", "float16", 1, 4, 32768), (1, 2)),
        (Case("llama7b", "int8", 1, 1, 16384), (1,)),
        (Case("llama3_8b", "int8", 2, 4, 4096), (1,)),
        (Case("llama7b", "int4", 2, 1, 32768), (1, 2)),
    ],
    ids=str,
)
def test_the_real_builder_meets_the_targets_at_real_width(tmp_path, case, layers):
    builds = [build(case, number, tmp_path) for number in layers]
    assert not misses(case, *builds), builds


@pytest.mark.slow
def test_sinks_copy_no_cache_and_their_scratch_does_not_grow_with_the_layers(tmp_path):
    asked = ["model=gpt_oss_20b", *FOR_AN_L4, "limits.max_batch_size=4", "limits.max_seq_len=16384"]
    asked += [f"model.shape.{each}" for each in ("vocab_size=256", "num_local_experts=4", "intermediate_size=256")]
    plan, figures = measure(asked, 4, tmp_path)
    built = beside(plan, figures, plan.ranks[0].memory.kv_cache)
    assert built.decode <= SMALL_SCRATCH
    assert built.as_forecast, built


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [*GEMMA2_9B, "dtype=int8", "model.shape.intermediate_size=512"],
        ["model=qwen3_30b_a3b", "dtype=int8", "model.shape.num_experts=16"],
        ["model=qwen3_30b_a3b", "dtype=int4", "model.shape.num_experts=16"],
        ["model=gpt_oss_20b", "model.shape.num_local_experts=8", "parallel=tp2"],
    ],
    ids=["gemma2", "int8 experts", "int4 experts", "mxfp4 experts"],
)
def test_decoding_reads_experts_and_a_capped_models_cache_where_they_lie(tmp_path, words):
    """Of three layers, since TensorRT may expand the weights of all at once."""
    limits = ["limits.max_batch_size=4", "limits.max_seq_len=4096"]
    plan, figures = measure([*words, *FOR_AN_L4, "model.shape.vocab_size=256", *limits], 3, tmp_path)
    built = beside(plan, figures, plan.ranks[0].memory.kv_cache)
    assert built.decode <= SMALL_SCRATCH
    assert built.as_forecast, built


def test_the_stand_in_refuses_the_first_builders_graph(tmp_path):
    broken = runpy.run_path(str(STANDINS / "tensorrt/rules.py"))["broken"]
    engine = only(unpack(tmp_path) / "tensorrt/cache/engines") / "rank0.engine"
    serialized, profiles, *_ = pickle.loads(engine.read_bytes())
    model = onnx.load_from_string(serialized)
    assert {rule.split()[-1] for rule in broken(model, profiles, 89)} == {"twice", "place"}

    profiles[1] |= {"position_ids": [(1, 1)] * 3, "past_key_0": [(1, 2, 32768, 100)] * 3}
    for value in model.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    model.graph.initializer.extend(
        onnx.TensorProto(data_type=kind) for kind in (onnx.TensorProto.INT8, onnx.TensorProto.INT4)
    )
    assert {rule.split()[-1] for rule in broken(model, profiles, 75)} == {"twice", "error", "kernel", "step", "int4"}

    model.graph.initializer[-1].name = "levels"
    nodes = [("DequantizeLinear", ["levels"], ["all"]), ("Gather", ["all"], ["some"]), ("MatMul", ["x", "some"], ["y"])]
    model.graph.node.extend(onnx.helper.make_node(*node) for node in nodes)
    assert {rule.split()[-1] for rule in broken(model, profiles, 89)} >= {"them", "builder"}


def test_int8_at_batch_one_passes_the_stand_ins_rules(machine, cli, llama):
    machine("l4")
    assert cli("build", llama.override, "dtype=int8", "limits.max_batch_size=1").statuses[1] == "done"


def test_an_engine_that_its_builder_finds_too_large_fails_with_limits_that_fit(machine, cli, refused, llama):
    machine("l4", more_scratch=GIB // 4)
    asked = [llama.override, "dtype=float16", "hardware.memory_gib=1.1", "limits.max_batch_size=512"]
    error = " ".join(cli("build", *asked, code=1).err.split())
    problem = only_problem(refused("plan", *asked), limit=int(1.1 * GIB))
    assert problem.limit < problem.value < 2 * GIB
    assert problem.sentence() in error
    given = refused("plan", f"engine={only(Path('outputs/cache/engines'))}", "hardware.memory_gib=1.1")
    only_problem(given, value=problem.value, limit=problem.limit)
    fix = f"limits.max_batch_size={problem.fixes[0]['limits.max_batch_size']}"
    assert cli("build", *asked[:-1], fix).statuses[1] == "done"


def test_a_builder_that_gives_no_figures_still_builds(machine, cli, llama):
    machine("l4", silent_builder=True)
    folder = Path(cli("build", llama.override).result["stages"]["build"]["path"])
    assert "measured" not in json.loads((folder / "manifest.json").read_text())


def test_too_little_host_memory_stops_a_build_before_converting_but_not_a_plan(cli, refused, monkeypatch):
    read_text = Path.read_text
    limits = {"/sys/fs/cgroup/memory.max": str(4 * GIB)}  # a container's
    monkeypatch.setattr(Path, "read_text", lambda path, *a, **k: limits.get(str(path)) or read_text(path, *a, **k))
    asked = ["model=llama7b", "model.weights=random", "model.shape.num_hidden_layers=4", "hardware=l4"]
    problem = find_problem(refused("build", *asked), limit=4 * GIB)
    assert not Path("outputs/cache/checkpoints").exists()
    assert pipeline.plan(asked).stages["build"].host_memory == problem.value
    shown = " ".join(cli("plan", *asked).out.split())
    assert problem.sentence() in shown
    assert f"· about {format_bytes(problem.value)} of host memory" in shown
    assert problem.fixes
    for fix in problem.fixes:
        plan = pipeline.plan([*asked, *map(cite, fix, fix.values())])
        assert "build" not in {obstacle.stage for obstacle in plan.obstacles}


def test_a_mixture_that_fits_only_with_a_larger_batch_is_told_so(refused):
    """A small batch expands its experts for a prompt."""
    words = ["model=mixtral", "dtype=int4", *FOR_AN_L4, "hardware.memory_gib=26.5", "limits.max_seq_len=1024"]
    for batch in ("auto", 17):
        (problem,) = refused("plan", *words, f"limits.max_batch_size={batch}")
        assert problem.fixes[0] == {"limits.max_batch_size": 9}
    assert pipeline.plan([*words, "limits.max_batch_size=9"])


@pytest.mark.parametrize(("batch", "largest"), [(4, 5), (9, 9)])
def test_the_largest_batch_that_fits_skips_none_that_does_not(cli, refused, batch, largest):
    words = [
        "plan",
        "model=mixtral",
        "model.weights=random",
        "dtype=int4",
        "hardware=rtx5090",
        "limits.max_seq_len=6144",
    ]
    assert f"up to batch {largest} " in cli(*words, f"limits.max_batch_size={batch}").out
    cli(*words, f"limits.max_batch_size={largest}")
    (problem,) = refused(*words, f"limits.max_batch_size={largest + 1}")
    assert problem.value > problem.limit > 24 * GIB


def test_what_the_builder_would_fail_on_is_refused_in_the_plan(refused, llama):
    problems = refused("plan", llama.override, "hardware=t4", "backend.library=rtx", "dtype=float32")
    problem_naming(problems, "sm80", "sm75", key="dtype.compute", fixes=[{"dtype.compute": "float16"}])
    odd = ["model=qwen3_30b_a3b", *FOR_AN_L4, "model.shape.hidden_size=999", "dtype=int4"]
    find_problem(refused("plan", *odd), value=999, fixes=[{"dtype": "int8"}])


def test_int4_is_neither_planned_nor_suggested_before_sm80(refusal, refused, llama):
    problems = refused("build", llama.override, "hardware=t4", "dtype=int4")
    problem_naming(problems, "sm80", "sm75", key="dtype.weights", fixes=[{"dtype": "int8"}])
    assert not Path("outputs/cache/checkpoints").exists()
    small = ["plan", "model=llama7b", "hardware.memory_gib=6.5"]
    assert "dtype=int4" in refusal(*small, "hardware.sm=80")
    assert "int4" not in refusal(*small, "hardware.sm=75")


@pytest.mark.parametrize(("backend", "ours"), [("tensorrt", 2), ("onnxruntime", 1)])
def test_an_engine_of_a_newer_builder_is_refused(machine, cli, refused, llama, backend, ours):
    machine("l4")
    folder = Path(cli("build", llama.override, f"backend={backend}").result["stages"]["build"]["path"])
    manifest = read_manifest(folder)
    manifest.inputs["versions"]["builder"] = "10"
    manifest.inputs["options"] = {"unheard_of": True}
    write_manifest(folder, manifest.kind, manifest.inputs, manifest.source)
    (problem,) = refused("run", f"engine={folder}")
    assert re.search(rf"builder.* 10\b.* {ours}\b", problem.cause)
