"""Planning for GPUs: those that the machine has, and those that `hardware` names."""

import json
import re
import shlex
import shutil

import pytest

import pipeline
from pipeline.config.locations import Locations
from tests.problems import find_problem, only_problem

GIB = 2**30
NO_DRIVER = [12, "NVML Shared Library Not Found"]


def is_any_naming(problems, names):
    """Returns whether one problem mentions all the names. It is for problems that no setting causes or fixes."""
    return any(all(name in problem.sentence() for name in names) for problem in problems)


@pytest.mark.parametrize(
    ("recipe", "hardware", "weights_gib"),
    [
        ("llama7b_tp2", "l4", 6.4),
        ("llama7b_long_document", "l4", 6.4),
        ("baichuan13b_beams", "rtx3090", 12.7),
        ("chatglm2_triton", "l4", 11.6),
    ],
)
def test_the_four_failures_plan_at_full_size_on_their_gpus(recipe, hardware, weights_gib):
    plan = pipeline.plan([f"recipe={recipe}", f"hardware={hardware}", "hardware.count=2"])
    assert plan.engine.backend == "tensorrt"
    for rank in plan.ranks:
        assert rank.memory.weights / GIB == pytest.approx(weights_gib, abs=0.06)
        assert rank.memory.total < plan.device.memory


def test_the_kv_cache_is_that_of_the_limits():
    plan = pipeline.plan(["recipe=llama7b_tp2", "hardware=l4"])
    assert plan.ranks[0].memory.kv_cache == 2 * 32 * 16 * 128 * 2 * 4096


def test_the_largest_limits_that_the_plan_names_are_the_largest_that_fit(cli, refused):
    asked = ["plan", "model=llama3_8b", "hardware=l4"]
    shown = cli(*asked, "limits.max_batch_size=8").out
    batch, length = (
        int(n.replace(",", "")) for n in re.search(r"up to batch (\S+) .* sequence (\d\S+)", shown).groups()
    )
    cli(*asked, f"limits.max_batch_size={batch}")
    cli(*asked, "limits.max_batch_size=8", f"limits.max_seq_len={length}")
    l4_bytes = int(22.03 * GIB)
    only_problem(refused(*asked, f"limits.max_batch_size={batch + 1}"), limit=l4_bytes)
    only_problem(refused(*asked, "limits.max_batch_size=8", f"limits.max_seq_len={length + 1}"), limit=l4_bytes)


@pytest.mark.parametrize("preset", [name for name in Locations(()).options("hardware") if name not in ("auto", "cpu")])
def test_every_gpu_preset_plans(llama, preset):
    assert pipeline.plan([llama.override, f"hardware={preset}", "backend=tensorrt"]).engine.target.sm >= 75


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("backend=tensorrt", {"key": "backend", "fixes": [{"backend": "numba"}]}),
        ("hardware=l4", {"key": "backend", "fixes": [{"backend": "numba", "hardware": "cpu"}]}),
        ("plan hardware=l4 hardware.count=1 parallel=tp2", {"value": 2, "limit": 1, "fixes": [{"hardware.count": 2}]}),
        ("plan hardware=l4 backend=onnxruntime", {"key": "backend", "fixes": [{"hardware": "auto"}]}),
        ("plan hardware=cpu backend=tensorrt", {"key": "backend", "fixes": [{"hardware": "auto"}]}),
        ("plan hardware=t4 dtype=bfloat16", {"key": "dtype.compute", "fixes": [{"dtype": "float16"}]}),
        ("plan hardware=t4 parallel=tp2", {"key": "parallel.tp", "fixes": [{"parallel.tp": 1, "parallel.pp": 2}]}),
        ("plan hardware=h100 backend.library=rtx", {"fixes": [{"backend.library": "tensorrt"}]}),
        (
            "plan hardware=h100 backend=tensorrt dtype=int4 dtype.group_size=32",
            {"key": "dtype.group_size", "fixes": [{"dtype.group_size": 64}, {"dtype.group_size": 128}]},
        ),
    ],
)
def test_refusals_without_a_gpu(machine, refused, llama, words, expected):
    machine(tensorrt=None, error=NO_DRIVER)
    only_problem(refused(*words.split(), llama.override), **expected)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("backend=tensorrt", ["NVIDIA driver", "hardware=l4"]),
        ("plan hardware.sm=86", ["hardware.sm", "hardware.memory_gib"]),
        ("plan hardware=t4 dtype=bfloat16", ["sm80", "t4 (sm75)"]),
        ("build hardware=h100 backend=tensorrt", ["TensorRT", "not installed"]),
        ("plan hardware=l4 parallel=tp2 launch.devices=[0,0]", ["launch.devices=[0,0]", "2 ranks"]),
    ],
)
def test_a_refusal_without_a_gpu_names_what_is_lacking(machine, refused, llama, words, named):
    machine(tensorrt=None, error=NO_DRIVER)
    assert is_any_naming(refused(*words.split(), llama.override), named)


@pytest.mark.parametrize(
    ("gpus", "quirks", "words", "expected"),
    [
        (["l4"], {}, "parallel=tp2", {"value": 2, "limit": 1, "fixes": [{"parallel.tp": 1, "parallel.pp": 1}]}),
        (["l4", "l4"], {}, "parallel=tp2 launch.devices=[0,2]", {"key": "launch.devices", "limit": 1}),
        (["l4", "l4"], {"nccl": None}, "parallel=tp2", {"key": "parallel.tp", "value": 2}),
        (["l4"], {}, "hardware=a100_80gb backend.library=tensorrt", {"fixes": [{"backend.library": "rtx"}]}),
        (["v100"], {}, "", {"limit": 75, "fixes": [{"backend": "numba"}]}),
    ],
)
def test_refusals_of_this_machine(machine, refused, llama, gpus, quirks, words, expected):
    machine(*gpus, **quirks)
    find_problem(refused(llama.override, "backend=tensorrt", *words.split()), **expected)


@pytest.mark.parametrize(
    ("gpus", "quirks", "words", "named"),
    [
        (["l4"], {"cuda": 12040}, [], ["CUDA 12.4", "CUDA 13.0"]),
        (["l4", "a100"], {}, ["parallel=tp2"], ["NVIDIA L4 (sm89)", "GPU 1", "NVIDIA A100 (sm80)"]),
        (["l4", "l4"], {"nccl": None}, ["parallel=tp2"], ["NCCL"]),
    ],
)
def test_a_refusal_of_this_machine_names_what_it_has(machine, refused, llama, gpus, quirks, words, named):
    machine(*gpus, **quirks)
    assert is_any_naming(refused(llama.override, "backend=tensorrt", *words), named)


@pytest.mark.parametrize(
    ("mask", "seen"),
    [("1", "A100"), ("1,0", "A100"), ("GPU-1f3", "A100"), ("0,7,1", "L4"), ("", None), ("-1", None), ("0,0", None)],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(machine, llama, monkeypatch, mask, seen):
    machine("l4", "a100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    device = pipeline.plan([llama.override]).device
    assert (device.name, device.count) == ((f"NVIDIA {seen}", 1 + (mask == "1,0")) if seen else ("cpu", None))


@pytest.mark.parametrize(
    ("gpus", "quirks", "cause"),
    [
        (["l4"], {"cuda": 12040}, "not on the NVIDIA L4. NVIDIA driver 580.65.06 runs CUDA 12.4"),
        (["h100"], {"tensorrt": None}, "not on the NVIDIA H100. PyTorch 2.11.0 was built without CUDA"),
        ([], {"error": [18, "Driver/library version mismatch"]}, "Driver/library version mismatch"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_called_out(machine, llama, gpus, quirks, cause):
    machine(*gpus, **quirks).with_torch(cuda=None)
    plan = pipeline.plan([llama.override])
    assert plan.engine.backend == "numba"
    assert cause in plan.notes[0]


def test_auto_dtype_is_the_published_one_where_the_gpu_has_it():
    def planned(hardware):
        return pipeline.plan(["model=qwen2_7b", "dtype.weights=int8", f"hardware={hardware}"])

    assert planned("l4").engine.checkpoint.dtype == "bfloat16"
    assert planned("t4").engine.checkpoint.dtype == "float16"
    assert any("bfloat16 needs sm80" in note for note in planned("t4").notes)


@pytest.mark.parametrize(
    ("gpu", "tensorrt", "both"),
    [
        ("a100", "11.4.0.106", ("NVIDIA L4 (sm89)", "NVIDIA A100 (sm80)")),
        ("l40s", "11.4.0.106", ("NVIDIA L4 (sm89)", "NVIDIA L40S (sm89)")),
        ("l4", "11.4.0.107", ("0.106", "0.107")),
    ],
)
@pytest.mark.long
def test_an_engine_of_another_gpu_or_tensorrt_is_rebuilt_or_refused(machine, cli, refusal, llama, gpu, tensorrt, both):
    machine("l4")
    asked = [llama.override, "dtype=int8", "limits.max_batch_size=3"]
    shutil.copytree(cli("build", *asked).result["stages"]["build"]["path"], "engine")
    machine(gpu, tensorrt=tensorrt)
    error = refusal("run", "engine=engine")
    assert all(name in error for name in both)
    assert cli("build", *asked).statuses[:2] == ["cached", "done"]
    advised = shlex.split(re.search(r"`pipeline (build .*)`", error)[1])
    assert cli(*advised).statuses[:2] == ["cached", "cached"]


@pytest.mark.long
def test_a_moved_engine_runs_without_its_cache_or_model(machine, cli, own_llama):
    machine("l4", "l4")
    folder = cli("build", own_llama.override, "parallel=tp2", "dtype=float32").result["stages"]["build"]["path"]
    shutil.move(folder, "moved")
    shutil.rmtree("outputs")
    shutil.rmtree(own_llama.path)
    (row,) = cli("run", "engine=moved", "prompts.text=Hello", "generation.max_new_tokens=5").rows
    assert tuple(row["token_ids"]) == own_llama.generate(row["prompt_token_ids"], 5)


def test_doctor_shows_the_machine_and_what_each_backend_lacks(machine, cli):
    machine("l4", "a100", cuda=12040)
    shown = cli("doctor").out
    assert re.search(r"GPU 1 +NVIDIA A100 \(sm80\) · 80.0 GiB", shown)
    assert re.search(r"onnxruntime +ready", shown)
    assert re.search(r"tensorrt +NVIDIA driver 580.65.06 runs CUDA 12.4", shown)
    outcome = cli("doctor", "--json", "backend=tensorrt")
    facts = json.loads(outcome.out)
    assert (len(facts["gpus"]), facts["lacking"]["onnxruntime"]) == (2, [])
    assert "backend=tensorrt has no effect" in outcome.err
    machine("l4", nccl=None)
    assert re.search(r"(?s)NCCL +none.*tensorrt +ready", cli("doctor").out)
