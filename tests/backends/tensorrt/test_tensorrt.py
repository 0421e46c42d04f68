"""The TensorRT runner, under real MPI ranks, on a stand-in device and (with `make test-gpu`) on real ones."""

import ast
import re
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.backends import get_backend
from pipeline.system.gpus import survey_gpus
from tests import tiny
from tests.conftest import ROOT
from tests.machines import STANDINS
from tests.models.test_families import LONG, assert_matches
from tests.models.test_varied_families import assert_switches, longrope
from tests.tiny import FAMILIES, PROMPTS

EXACT = ("backend=tensorrt", "dtype=float32", "limits.max_seq_len=330")


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    """gpus(n) provides so many, or skips."""

    def provide(number):
        if request.param == "stand-in":
            request.getfixturevalue("machine")(*["l4"] * number)
        elif len(found := (here := survey_gpus()).gpus) < number:
            pytest.skip(f"needs {number} GPUs: {here.why_none or f'there are {len(found)}'}")
        elif missing := get_backend("tensorrt").missing():
            pytest.skip(missing[0].sentence())

    return provide


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sample("llama$|gpt2")
def test_family_matches_its_reference(gpus, family, name):
    gpus(1)
    assert_matches(family(name), *EXACT)


@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("llama", 2, 2), ("gpt2", 1, 2), ("baichuan2_13b", 2, 1), ("llama_tied", 3, 1)]
)
@pytest.mark.sample("gpt2")
def test_ranks_match_the_reference(gpus, family, name, tp, pp):
    gpus(tp * pp)
    assert assert_matches(family(name), *EXACT, f"parallel.tp={tp}", f"parallel.pp={pp}").world_size == tp * pp


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "gpt_oss"])
def test_caps_sinks_and_experts_match_the_reference(gpus, family, name):
    gpus(2)
    assert_matches(family(name), *EXACT, "parallel=tp2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_batch_that_reads_only_its_own_experts_matches_the_reference(gpus, family, name):
    gpus(1)
    assert_matches(family(name), *EXACT, "limits.max_batch_size=2")  # of two beams each


@pytest.mark.slow
def test_the_router_for_a_gpu_without_float32_products_matches_the_reference(machine, family):
    machine("t4")
    assert_matches(family("mixtral"), *EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_quantized_experts_give_the_same_logits_whichever_way_they_are_read(gpus, family, dtype):
    gpus(1)
    asked, logits = [family("mixtral").override, "backend=tensorrt", f"dtype={dtype}", "dtype.compute=float32"], []
    for batch in (1, 4, 5):
        with pipeline.load([*asked, "limits.max_seq_len=64", f"limits.max_batch_size={batch}"]) as engine:
            logits.append(engine.score([LONG[:40]], logits=True)[0].logits)
    np.testing.assert_allclose(logits[:2], [logits[2]] * 2, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("max_seq_len", [256, 24576])
def test_a_sequence_that_fills_its_span_leaves_the_sinks_their_place(gpus, tmp_path, max_seq_len):
    gpus(1)
    model = tiny.VARIED["gpt_oss"](tmp_path, max_position_embeddings=32768)
    asked = [model.override, "backend=tensorrt", "dtype=float32", f"limits.max_seq_len={max_seq_len}"]
    with pipeline.load([*asked, "limits.max_batch_size=1", "prefix_reuse=false"]) as engine:
        for ids in (LONG[:256], LONG[:129]):  # the second follows a longer one in its slot
            np.testing.assert_allclose(engine.score([ids], logits=True)[0].logits, model.logits(ids)[:-1], atol=2e-3)


@pytest.mark.slow
def test_longrope_changes_its_factors_with_each_sequences_length(gpus, tmp_path):
    gpus(1)
    assert_switches(longrope(tmp_path), *EXACT)


def test_an_odd_head_size_keeps_every_slot_aligned(gpus, tmp_path):
    gpus(1)
    assert_matches(tiny.native(tmp_path, "llama", head_dim=10, num_key_value_heads=1), *EXACT)


@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        ("llama", "float16", 0.01),
        ("baichuan1_13b", "float16", 0.01),
        ("gpt2", "bfloat16", 0.06),
        ("llama", "int8", 0.06),
    ],
)
@pytest.mark.sample("int8")
def test_narrow_dtypes_stay_near_the_reference(gpus, family, name, dtype, most):
    gpus(2)
    assert 1e-5 < relative_error(family(name), "parallel=tp2", f"dtype={dtype}") < most


@pytest.mark.parametrize("method", ["search", "round"])
@pytest.mark.sample("round")
def test_int4_is_exact_for_weights_that_it_can_hold(gpus, tmp_path, method):
    """The MLP's 50 channels a rank fill no block, and at tp1 the vocabulary is odd."""
    gpus(2)
    model = tiny.native(tmp_path, "llama")
    generator = np.random.default_rng(0)
    for name, weight in model.model.named_parameters():
        if "proj" in name or "lm_head" in name:
            levels = generator.integers(-3, 4, weight.shape)
            levels[:, ::10] = -8  # so that every block spans the whole range
            weight.data = weight.data.new_tensor(levels / 32)
    model.model.save_pretrained(tmp_path)
    layout = {"search": "tp2", "round": "tp1"}[method]
    assert (
        relative_error(model, "dtype=int4", "dtype.compute=float32", f"dtype.method={method}", f"parallel={layout}")
        < 1e-4
    )


def relative_error(model, *overrides):
    with pipeline.load([model.override, "backend=tensorrt", "limits.max_seq_len=128", *overrides]) as engine:
        (scored,) = engine.score([LONG[:40]], logits=True)
    expected = model.logits(LONG[:40])[:-1]
    return np.linalg.norm(scored.logits - expected) / np.linalg.norm(expected)


@pytest.mark.long
def test_the_whole_command_evaluates_on_the_gpu_that_it_finds(gpus, cli, llama):
    gpus(2)
    outcome = cli(llama.override, "parallel=tp2", "dtype=float32", "generation.max_new_tokens=6")
    assert "tensorrt · float32" in outcome.out
    assert outcome.result["metrics"]["top1_agreement"] == 1


def test_a_greedy_step_allocates_nothing_copies_back_one_token_and_replays_a_graph(machine, llama):
    def steps(*overrides):
        with pipeline.load([llama.override, *EXACT, *overrides]) as engine:
            machine("l4")
            (row,) = engine.generate([PROMPTS[0]], max_new_tokens=10, ignore_eos=True)
        return row.token_ids

    machine("l4")
    tokens = steps()
    assert not machine.events("allocate")
    assert [event["nbytes"] for event in machine.events("to host")] == [8] * 10
    assert len(machine.events("graph")) >= 8
    assert steps("backend.cuda_graphs=false") == tokens
    assert not machine.events("graph")


def test_rtx_is_left_to_capture_its_own_graphs(machine, cli, llama):
    machine("l4", like_rtx=True)
    cli("run", llama.override, "generation.max_new_tokens=4")
    prefill, *decode = [event["own_graphs"] for event in machine.events("context")]
    assert (prefill, set(decode)) == (False, {True})
    assert not machine.events("graph")


@pytest.mark.long
def test_rtx_compiles_its_kernels_once_and_the_engine_stays_whole(machine, cli, llama):
    def compiles(*words):
        machine("l4", like_rtx=True)
        # In a larger batch, the steps' shapes would depend on when each probe arrives.
        result = cli(
            "run", *words, "prompts.text=Hello", "generation.max_new_tokens=4", "limits.max_batch_size=1"
        ).result
        sizes.add(result["metrics"]["engine_size_mib"])
        return len(machine.events("compile"))

    sizes = set()
    first = compiles(llama.override)
    assert first
    (cache,) = Path("outputs/cache/engines").glob("*/rank0.runtime-cache")
    assert not compiles(llama.override)
    assert not machine.events("build")
    cache.write_text("half")
    assert compiles(f"engine={cache.parent}") == first
    assert not compiles(f"engine={cache.parent}")
    cache.unlink()
    cache.mkdir()  # as good as a read-only folder, which root could still write to
    assert compiles(f"engine={cache.parent}") == first
    assert "Traceback" not in Path("outputs/latest/logs/rank0.log").read_text()
    assert "all intact" in cli("inspect", cache.parent).out
    assert len(sizes) == 1


def test_each_batch_size_keeps_its_graph(machine, llama):
    machine("l4")
    with pipeline.load([llama.override, *EXACT]) as engine:
        for _ in range(2):
            captures = len(machine.events("capture"))
            for batch in (1, 3, 2):
                for row in engine.generate(PROMPTS[:batch], max_new_tokens=32, ignore_eos=True):
                    assert len(row.token_ids) == 32
    assert captures == len(machine.events("capture")) == 3


@pytest.mark.parametrize("layout", ["tp1", "tp2pp2"])
@pytest.mark.long
def test_a_seed_gives_the_cpus_text_while_only_tokens_leave_the_device(machine, llama, layout):
    settings = [
        {"temperature": 9.0, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.5},
        {"presence_penalty": 2.0, "logit_bias": {"17": 3.0}},
    ]

    def tokens(engine, how):
        return [row.token_ids for row in engine.generate(PROMPTS[:2], max_new_tokens=4, seed=7, **how)]

    with pipeline.load([llama.override, "backend=onnxruntime"]) as engine:
        expected = [tokens(engine, how) for how in settings]
    machine(*["l4"] * 4)
    with pipeline.load([llama.override, *EXACT, f"parallel={layout}"]) as engine:
        for how, rows in zip(settings, expected, strict=True):
            machine(*["l4"] * 4)
            assert tokens(engine, how) == rows
            last_stage = {event["gpu"] for event in machine.events("kernel")}
            sizes = {event["nbytes"] for event in machine.events("to host") if event["gpu"] in last_stage}
            # 16 bytes for the best logits of one or two rows, and 4 for each token.
            assert {20} <= sizes <= {20, 24}  # whether the prompts share a step depends on when they arrive


def test_a_gpu_reads_a_long_prompt_in_one_step_and_a_cpu_as_before(machine, llama):
    machine("l4")
    with pipeline.load([llama.override, "backend=tensorrt", "dtype=float16", "limits.max_seq_len=330"]) as engine:
        machine("l4")
        (row,) = engine.generate([LONG], max_new_tokens=1)
    assert row.token_ids == llama.generate(LONG, 1)
    assert len(machine.events("execute")) == 1
    assert engine.plan.engine.limits.chunk < len(LONG)


def test_a_long_cache_is_sliced_and_matches_the_reference(gpus, tmp_path):
    gpus(1)
    model = tiny.native(tmp_path, "llama", max_position_embeddings=32768)
    engine = assert_matches(model, "backend=tensorrt", "dtype=float32", "limits.max_seq_len=24576")
    assert engine.plan.engine.options["profiles"]["decode"]["span"][0] == 128


@pytest.mark.parametrize("beams", [1, 2])
def test_a_nan_does_not_spoil_the_slots_next_request(gpus, tmp_path, beams):
    gpus(1)
    model, clean = tiny.native(tmp_path, "llama"), LONG[20:23]
    expected = model.generate(clean, 5, num_beams=beams)
    assert LONG[15] not in [*clean, *expected]
    model.model.get_input_embeddings().weight.data[LONG[15]] = np.nan
    model.model.save_pretrained(tmp_path)
    with pipeline.load([model.override, *EXACT, f"limits.max_batch_size={beams}", "limits.max_beam_width=2"]) as engine:
        assert np.isnan(engine.score([LONG[:17]])[0].logprobs[-1])
        engine.generate([LONG[:16]] * beams, max_new_tokens=3)
        assert engine.generate([clean], max_new_tokens=5, num_beams=beams)[0].token_ids == expected


@pytest.mark.long
def test_each_rank_takes_the_gpu_of_its_place(machine, cli, llama, monkeypatch):
    machine("t4", "l4", "l4", "l4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0,2")
    cli("run", llama.override, "parallel=tp2", "launch.devices=[2,0]", "generation.max_new_tokens=2")
    assert {event["gpu"] for event in machine.events()} == {2, 3}


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ({"failing": "cudaMemcpyAsync"}, "cudaMemcpyAsync failed with cudaErrorIllegalAddress"),
        ({"failing": "cudaStreamEndCapture"}, "Try backend.cuda_graphs=false"),
        ({"free": 2**20}, "The KV cache needs 3 MiB, and GPU 0 has"),
    ],
)
@pytest.mark.long
def test_a_failure_on_the_device_is_named(machine, cli, llama, quirk, cause):
    machine("l4", **quirk)
    assert cause in cli("run", llama.override, code=1).err


def test_the_stand_in_enforces_tensorrts_rules(machine, cli, llama):
    """The engine is driven by hand here, as by the users whose beams outnumbered their engine's."""
    machine("l4")
    folder = cli("build", llama.override, "limits.max_batch_size=1").result["stages"]["build"]["path"]
    script = """
        import sys, pathlib, tensorrt as trt
        from cuda.bindings import runtime as cudart
        class Logger(trt.ILogger):
            def log(self, severity, message): print(message)
        cudart.cudaSetDevice(0)
        logger, data = Logger(), pathlib.Path(sys.argv[1], "rank0.engine").read_bytes()
        engine = trt.Runtime(logger).deserialize_cuda_engine(data)
        context = engine.create_execution_context(engine.create_runtime_config())
        stream, big = int(cudart.cudaStreamCreate()[1]), lambda: cudart.cudaMalloc(2**20)[1]
        assert context.set_optimization_profile_async(1, stream)
        assert not context.set_input_shape("input_ids", (3, 1))
        assert not context.set_tensor_address("logits", big() + 128)
        assert not context.execute_async_v3(stream)
        for name, (least, _, _) in engine._profiles[1].items():
            assert context.set_input_shape(name, least)
        for index in range(engine.num_io_tensors):
            assert context.set_tensor_address(engine.get_tensor_name(index), big())
        assert not context.execute_async_v3(stream)
        context.set_tensor_address("logits", cudart.cudaMalloc(256)[1])
        assert not context.execute_async_v3(stream)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script), folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = ["[3, 1] does not satisfy", "not aligned", "not all shapes", "must share its memory", "not within one"]
    assert all(part in line for part, line in zip(expected, done.stdout.splitlines(), strict=True))


REAL = {"trt": "tensorrt_rtx", "cudart": "cuda.bindings.runtime", "nccl": "nccl.core", "nvml": "pynvml"}
REAL |= {"cuda_driver": "cuda.bindings.driver"}


def test_every_name_taken_from_a_binding_is_in_the_real_one():
    checked = set()
    for path in [ROOT / "pipeline/system/gpus.py", *(ROOT / "pipeline/backends/tensorrt").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            root, *names = ast.unparse(node).split(".")
            if isinstance(node, ast.Attribute) and root in REAL and all(map(str.isidentifier, names)):
                found = import_module(REAL[root])
                for name in names:
                    found = getattr(found, name)
                checked.add(root)
    assert checked == set(REAL)


@pytest.mark.parametrize(("file", "module"), [("tensorrt/__init__.py", "tensorrt_rtx"), ("nccl/core.py", "nccl.core")])
def test_the_stand_ins_objects_have_only_real_members(file, module):
    """So whatever the runner calls on an engine, a context or a communicator exists, with as many arguments."""
    classes = [node for node in ast.parse(Path(STANDINS / file).read_text()).body if isinstance(node, ast.ClassDef)]
    assert classes
    for stand_in in (each for each in classes if not each.name.startswith("_")):
        real = getattr(import_module(module), stand_in.name)
        for node in ast.walk(stand_in):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            name = node.attr if stored else node.name if node in stand_in.body and hasattr(node, "name") else "_"
            if not name.startswith("_"):
                member = getattr(real, name)
                if module == "tensorrt_rtx" and not stored and callable(member):
                    signatures = [line for line in member.__doc__.splitlines() if f"{name}(self" in line]
                    assert len(node.args.args) in {len(re.findall(r"[( ][a-z_]+: ", line)) for line in signatures}, name
