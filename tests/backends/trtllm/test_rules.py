"""What both TensorRT-LLM backends refuse before any work."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import cite
from pipeline.system import mpi
from pipeline.text import GIB
from tests import tiny
from tests.backends.facts import problem_naming
from tests.problems import find_problem, only_problem, problems_of

both = pytest.mark.parametrize("backend", ["backend=trtllm", "backend=trtllm_torch"])


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Heads of 16, a width of 96 and 100 MLP channels."""
    return tiny.native(tmp_path_factory.mktemp("narrow"), "llama")


@both
@pytest.mark.parametrize(
    ("tp", "uneven"), [(3, "2 KV heads"), (4, "6 attention heads"), (6, "100 MLP channels"), (8, "6 attention heads")]
)
def test_an_uneven_layout_lists_the_values_that_work(refused, narrow, backend, tp, uneven):
    problems = refused("convert", narrow.override, backend, f"parallel.tp={tp}")
    only_problem(problems, key="parallel.tp", value=tp, fixes=[{"parallel.tp": 2}])
    problem_naming(problems, uneven, " 1, 2")


def test_only_the_engine_flow_needs_stages_of_equal_depth(refused, narrow):
    problems = refused("convert", narrow.override, "backend=trtllm", "parallel.pp=2")
    problem_naming(problems, "3 layers", " 1, 3", key="parallel.pp", fixes=[{"parallel.pp": 1}])
    asked = ["model=llama3_8b", "hardware=h100", "backend=trtllm_torch"]
    stages = [rank.shard.layers for rank in pipeline.plan([*asked, "parallel.pp=3"]).ranks]
    assert [each.stop - each.start for each in stages] == [11, 11, 10]
    find_problem(refused("plan", *asked, "parallel.pp=33"), key="parallel.pp", limit=32, fixes=[{"parallel.pp": 32}])


@both
@pytest.mark.parametrize(
    ("options", "owner"),
    [
        ("{max_batch_size:4}", "limits.max_batch_size"),
        ("{dtype:float16}", "dtype"),
        ("{tensor_parallel_size:2}", "parallel.tp"),
        ("{build_config:other.json}", "limits"),
    ],
)
def test_an_option_that_restates_the_plan(refused, llama, backend, options, owner):
    problems = refused("plan", llama.override, backend, f"backend.options={options}")
    problem = problem_naming(problems, f" {owner}", key="backend.options")
    assert problem.fixes[0][f"backend.options.{options[1:].partition(':')[0]}"] is None


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("{max_beam:2}", {"backend.options.max_beam": None, "limits.max_beam_width": 2}),
        ("{max-seq-len:64}", {"backend.options.max-seq-len": None, "limits.max_seq_len": 64}),
        ("{gemm_plugin:float16}", {"backend.options.gemm_plugin": "auto"}),
        ("{kv_cache_type:continuous}", {"backend.options.kv_cache_type": None}),
        ("{workers:[1,--max_seq_len,8]}", {"backend.options.workers": None}),
        ("{tokens_per_block:many}", {"backend.options.tokens_per_block": 32}),
    ],
)
def test_what_the_engine_flow_cannot_do(refused, llama, options, fix):
    problems = refused("convert", llama.override, "backend=trtllm", f"backend.options={options}")
    only_problem(problems, key="backend.options", fixes=[fix])


@pytest.mark.parametrize(
    ("overrides", "key", "fixed_value"),
    [
        ("dtype=int8 dtype.compute=float32", "dtype.compute", "float16"),
        ("dtype=int4 dtype.group_size=128", "dtype.group_size", 64),
    ],
)
def test_quantization_settings_that_the_builder_cannot_follow(refused, llama, overrides, key, fixed_value):
    problems = refused("convert", llama.override, "backend=trtllm", *overrides.split())
    only_problem(problems, key=key, fixes=[{key: fixed_value}])


def test_models_that_upstream_computes_otherwise(refused, family, tmp_path):
    problems = refused("plan", family("chatglm2").override, "backend=trtllm", "parallel.pp=3")
    problem_naming(problems, "chatglm", key="parallel.pp", limit=1, fixes=[{"parallel.pp": 1}])
    by_layer = tiny.native(tmp_path / "gpt2", "gpt2", scale_attn_by_inverse_layer_idx=True)
    problem_naming(refused("plan", by_layer.override, "backend=trtllm"), "scaled by layer")


def test_convert_needs_no_gpu_and_build_says_what_is_missing(cli, refused, llama):
    problems = refused("build", llama.override, "backend=trtllm")
    problem_naming(problems, "trtllm-build", "pip install tensorrt_llm==1.2.1")
    problem_naming(problems, "trtllm-build", "GPU")
    assert cli("convert", llama.override, "backend=trtllm", "dtype=int4").statuses[0] == "done"


def test_a_release_without_the_engine_flow(refused, toolchain, llama):
    toolchain.install("1.3.0")
    (toolchain.bin / "trtllm-build").unlink()
    problems = refused("build", llama.override, "backend=trtllm")
    problem_naming(problems, "1.3.0", "pip install tensorrt_llm==1.2.1", fixes=[{"backend": "trtllm_torch"}])
    assert not pipeline.plan([llama.override, "backend=trtllm_torch"]).obstacles


def test_the_builder_is_not_run_on_another_kind_of_gpu(refused, toolchain, llama):
    problems = refused("build", llama.override, "backend=trtllm", "hardware=h100")
    problem_naming(problems, "trtllm-build", "NVIDIA L4 (sm89)", fixes=[{"hardware": "auto"}])


@both
def test_another_mpi_and_too_few_gpus(refused, toolchain, machine, llama, monkeypatch, backend):
    machine("l4")
    find_problem(refused("run", llama.override, backend, "parallel=tp2"), value=2, limit=1)
    monkeypatch.delenv("MPI4PY_LIBMPI")  # which leaves the MPICH wheel
    problem_naming(refused("run", llama.override, backend), "Open MPI", "MPICH", "MPI4PY_LIBMPI")


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("launch", [[], ["launch=hosts", "launch.hosts=a,b", "launch.ssh=true"]])
def test_the_plan_shows_open_mpi_where_another_is_loaded(cli, llama, monkeypatch, installed, launch):
    if not installed:
        monkeypatch.setattr(mpi, "_OPEN_MPI_LIBRARY", "libmpi.so.absent")
    plan = json.loads(cli("plan", llama.override, "backend=trtllm", "parallel=tp2", *launch, "--json").out)
    launcher = shutil.which("mpiexec.openmpi") if installed else None
    assert plan["launch"]["command"][:3] == [launcher or "mpiexec.openmpi", "-n", "2"]
    assert "--bind-to" in plan["launch"]["command"]
    assert any("MPICH" in each["problem"] for each in plan["obstacles"] if each["stage"] == "run")


def test_a_paged_cache_must_hold_one_request_not_the_batch(refused):
    words = ["model=llama7b", "backend=trtllm", "hardware=l4", "limits.max_seq_len=4090", "limits.max_batch_size=64"]
    plan = pipeline.plan(words)
    # 128 blocks of 32 tokens, each with keys and values of 4,096 halves in 32 layers.
    assert plan.ranks[0].memory.kv_cache == 2 * GIB
    assert any("3 of the batch's 64" in note for note in plan.notes)
    (fix,) = problem_naming(refused("plan", *words, "generation.num_beams=4"), "8.0 GiB", "one request").fixes
    assert pipeline.plan([*words, "generation.num_beams=4", *map(cite, fix, fix.values())])


def test_an_engine_without_prompt_logits_cannot_be_scored(refusal, toolchain, llama):
    words = [llama.override, "backend=trtllm", "backend.prompt_logits=false"]
    plan = pipeline.plan(words)
    assert "--gather_context_logits" not in plan.commands["builder"]
    assert "--gather_context_logits" in plan.evaluation.skipped["parity"]
    Path("text.txt").write_text(tiny.CORPUS[0])
    for asked in ("evaluate.parity=true", "evaluate.text=text.txt"):
        assert "--gather_context_logits" in refusal(*words, asked)


def by_hand(toolchain, capfd, model, *overrides, flags=()):
    """What the builder says as it fails."""
    with pytest.raises(subprocess.CalledProcessError):
        toolchain.build(model, *overrides, flags=flags)
    return capfd.readouterr().err


def test_a_head_size_with_no_kernel_blocks_only_the_build(cli, refused, toolchain, narrow, capfd):
    assert "Head size 16 is not supported by MMHA" in by_hand(toolchain, capfd, narrow)
    words = [narrow.override, "backend=trtllm", "hardware=l4"]
    problem_naming(refused("build", *words), "32, 48, 64, 80,", value=16, fixes=[{"backend": "tensorrt"}])
    assert [obstacle.stage for obstacle in pipeline.plan(words).obstacles] == ["build"]
    assert "trtllm-build cannot build" in cli("export", *words).out


def test_narrow_weights_need_widths_in_multiples_of_64(refused, toolchain, llama, narrow, capfd):
    problems = refused("plan", "model=baichuan13b", "backend=trtllm", "hardware=l4", "dtype=int4", "parallel.tp=4")
    problem_naming(problems, "3,424 MLP", " 1, 2", key="parallel.tp", value=4, fixes=[{"parallel.tp": 2}])
    problems = refused("build", narrow.override, "backend=trtllm", "dtype=int8")
    problem_naming(problems, "96 hidden", "96 attention", "100 MLP", fixes=[{"dtype": "auto"}, {"backend": "tensorrt"}])

    problems = refused("plan", llama.override, "backend=trtllm", "dtype=int8", "parallel=tp2")
    problem_naming(problems, "96 attention", key="parallel.tp", fixes=[{"parallel.tp": 1}])
    converted = pipeline.run([llama.override, "backend=trtllm", "parallel=tp2"], until="convert")
    shutil.copytree(converted.stages["convert"].path, "checkpoint")
    tiny.edit_json(Path("checkpoint/config.json"), quantization={"quant_algo": "W8A16"})
    assert subprocess.run(["trtllm-build", "--checkpoint_dir", "checkpoint"]).returncode
    assert "must be a multiple of 64" in capfd.readouterr().err


@both
@pytest.mark.parametrize(
    ("name", "mistake", "key", "limit", "first_fix"),
    [
        ("mistral", "generation.num_beams=2", "limits.max_seq_len", 7, {"limits.max_seq_len": 7}),
        (
            "llama",
            "generation.num_beams=2 generation.length_penalty=-1",
            "generation.length_penalty",
            0,
            {"generation.length_penalty": 0},
        ),
        ("llama", "generation.num_beams=2 generation.stop=x", "generation.stop", None, {"generation.stop": []}),
        (
            "llama",
            "generation.temperature=1 generation.top_k=1025",
            "generation.top_k",
            1024,
            {"generation.top_k": 1024},
        ),
        ("llama", "hardware=t4", "backend", 80, {"backend": "tensorrt"}),
        ("llama", "hardware.sm=70 hardware.memory_gib=16", "backend", 80, None),
    ],
)
def test_what_upstream_would_reject(family, backend, name, mistake, key, limit, first_fix):
    problems = problems_of(pipeline.plan, [family(name).override, backend, "hardware=l4", *mistake.split()])
    problem = only_problem(problems, key=key, limit=limit)
    assert next(iter(problem.fixes), None) == first_fix


@pytest.mark.parametrize(
    "mistake",
    [
        "backend=trtllm backend.options={max_beam:2,workers:2}",
        "backend=trtllm backend.options={gemm_plugin:float16}",
        "backend=trtllm backend.options={tokens_per_block:3}",
        "backend=trtllm backend.options={kv_cache_type:continuous}",
        "backend=trtllm dtype=int4 dtype.group_size=128",
        "backend=trtllm dtype=int4 dtype.method=round",
        "backend=trtllm generation.num_beams=2 generation.stop=x",
        "backend=trtllm model=mistral7b model.shape.sliding_window=1024 generation.num_beams=2",
        "backend=trtllm_torch backend.options={tensor_parallel_size:2}",
        "backend=trtllm_torch backend.options={kv_cache_config:1}",
        "backend=trtllm_torch backend.options={sampler_type:auto} generation.repetition_penalty=2",
        "backend=trtllm serve=triton generation.presence_penalty=1",
        "backend=trtllm serve=triton generation.logit_bias.5=1",
        "backend=trtllm_torch dtype=bf16",
        "backend=trtllm_torch dtype=int8",
    ],
)
def test_every_fix_gives_a_plan(llama, mistake):
    words = [*[llama.override] * ("model=" not in mistake), "hardware=l4", *mistake.split()]
    with pytest.raises(pipeline.Refused) as refused:
        pipeline.plan(words)
    (problem,) = refused.value.details
    assert problem.fixes
    for fix in problem.fixes:
        pipeline.plan([*words, *(cite(*override) for override in fix.items())])


@pytest.mark.parametrize(("unfused", "size"), [("dtype=float32", 4), ("backend.options={context_fmha:false}", 2)])
def test_unfused_attention_is_forecast(unfused, size):
    def workspace(*more):
        words = ["model=llama7b", "backend=trtllm", "hardware=h100", "limits.max_seq_len=4096", *more]
        return pipeline.plan([*words, "limits.max_batch_size=8"]).ranks[0].memory.workspace

    assert 1 < (workspace(unfused) - workspace()) / (8 * 32 * 4095**2 * (size + 4)) < 1.1


def test_the_batch_that_is_chosen_leaves_room_for_unfused_attention(cli, toolchain, own_llama, capfd):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=16384)
    assert "Out of memory" in by_hand(toolchain, capfd, own_llama, flags=["--max_input_len", "16383"])
    built = cli("build", own_llama.override, "backend=trtllm", "dtype=fp32", "limits.max_seq_len=max")
    assert "batch 1 " in built.out


@pytest.mark.parametrize("name", ["trtllm", "trtllm_torch"])
def test_doctor_says_exactly_what_to_install(cli, request, machine, name):
    def lacking():
        return " ".join(json.loads(cli("doctor", "--json").out)["lacking"][name])

    machine("l4")
    said = lacking()
    for need in ("1.2.0 or 1.2.1", "Python 3.12", "libopenmpi-dev", "CUDA Toolkit 13.1", "CUDA_HOME", "torch 2.9.1"):
        assert need in said
    toolchain = request.getfixturevalue("toolchain")
    assert not lacking()
    machine("l4", driver="570.86.15", cuda=12080)
    said = lacking()
    assert all(fact in said for fact in ("driver 570.86.15", "12.8", "driver 580"))
    toolchain.install("1.1.0")
    said = lacking()
    assert all(fact in said for fact in ("1.2.0 or 1.2.1", "1.1.0"))


@pytest.mark.parametrize(("name", "lacking"), [("olmo2", "olmo2"), ("glm4", "glm4"), ("gemma3", "rope scaling")])
def test_a_model_that_the_engine_flow_lacks_is_sent_to_a_backend_that_has_it(refused, family, name, lacking):
    problems = refused("plan", family(name).override, "backend=trtllm", "hardware=l4")
    assert problem_naming(problems, lacking).fixes[0] == {"backend": "tensorrt"}


def test_triton_is_not_given_replicas_that_it_would_not_start(refused, toolchain, machine, llama):
    machine("l4", "l4")
    problems = refused("serve", llama.override, "backend=trtllm", "serve=triton", "serve.port=0", "parallel.dp=2")
    problem_naming(problems, "Triton", key="parallel.dp", value=2)
