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

both = pytest.mark.parametrize("backend", ["backend=trtllm", "backend=trtllm_torch"])


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Heads of 16, a width of 96 and 100 MLP channels."""
    return tiny.native(tmp_path_factory.mktemp("narrow"), "llama")


@both
@pytest.mark.parametrize(
    ("override", "cause", "working"),
    [
        ("parallel.tp=3", "neither a divisor nor a multiple of the model's 2 KV heads", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=4", "does not divide the model's 6 attention heads", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=6", "does not divide the model's 100 MLP channels", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=8", "does not divide the model's 6 attention heads", "1, 2. Try parallel.tp=2"),
    ],
)
def test_an_uneven_layout_lists_the_values_that_work(refusal, narrow, backend, override, cause, working):
    said = refusal("convert", narrow.override, backend, override)
    assert cause in said
    assert f"The values that work are {working}" in said
    assert "1 problem" in said


def test_only_the_engine_flow_needs_stages_of_equal_depth(refusal, narrow):
    said = refusal("convert", narrow.override, "backend=trtllm", "parallel.pp=2")
    assert "does not divide the model's 3 layers" in said
    assert "The values that work are 1, 3. Try parallel.pp=1" in said
    asked = ["model=llama3_8b", "hardware=h100", "backend=trtllm_torch"]
    stages = [rank.shard.layers for rank in pipeline.plan([*asked, "parallel.pp=3"]).ranks]
    assert [each.stop - each.start for each in stages] == [11, 11, 10]
    assert "exceeds the model's 32 layers" in refusal("plan", *asked, "parallel.pp=33")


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
def test_an_option_that_restates_the_plan(refusal, llama, backend, options, owner):
    said = refusal("plan", llama.override, backend, f"backend.options={options}")
    assert f"which the Plan derives from {owner}. Try backend.options.{options[1:].partition(':')[0]}=null" in said


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backend.options={max_beam:2}"], "backend.options.max_beam=null limits.max_beam_width=2"),
        (["backend.options={max-seq-len:64}"], "=null limits.max_seq_len=64"),
        (["backend.options={gemm_plugin:float16}"], "states the dtype again"),
        (["backend.options={kv_cache_type:continuous}"], "needs that flag as the Plan has it"),
        (["backend.options={workers:[1,--max_seq_len,8]}"], "a value that a flag cannot take"),
        (["backend.options={tokens_per_block:many}"], "not a power of two"),
        (["dtype=int8", "dtype.compute=float32"], "Try dtype.compute=float16"),
        (["dtype=int4", "dtype.group_size=128"], "trtllm-build quantizes its own way"),
        (["generation.num_beams=2", "generation.stop=x"], "sees tokens, not text"),
        (["generation.temperature=1", "generation.top_k=1025"], "Try generation.top_k=1024"),
    ],
)
def test_what_the_engine_flow_cannot_do(refusal, llama, overrides, message):
    assert message in refusal("convert", llama.override, "backend=trtllm", *overrides)


def test_models_that_upstream_computes_otherwise(refusal, family, tmp_path):
    said = refusal("plan", family("chatglm2").override, "backend=trtllm", "parallel.pp=3")
    assert "chatglm has no pipeline parallelism" in said
    by_layer = tiny.native(tmp_path / "gpt2", "gpt2", scale_attn_by_inverse_layer_idx=True)
    assert "scaled by layer" in refusal("plan", by_layer.override, "backend=trtllm")


def test_convert_needs_no_gpu_and_build_says_what_is_missing(cli, refusal, llama):
    said = refusal("build", llama.override, "backend=trtllm")
    assert "trtllm-build was not found" in said
    assert "trtllm-build needs a GPU" in said
    assert cli("convert", llama.override, "backend=trtllm", "dtype=int4").statuses[0] == "done"


def test_a_release_without_the_engine_flow(refusal, toolchain, llama):
    toolchain.install("1.3.0")
    (toolchain.bin / "trtllm-build").unlink()
    said = refusal("build", llama.override, "backend=trtllm")
    assert "1.3.0 has no trtllm-build" in said
    assert "`pip install tensorrt_llm==1.2.1`, or try backend=trtllm_torch" in said
    assert not pipeline.plan([llama.override, "backend=trtllm_torch"]).obstacles


def test_the_builder_is_not_run_on_another_kind_of_gpu(refusal, toolchain, llama):
    assert "would build for this NVIDIA L4 (sm89)" in refusal(
        "build", llama.override, "backend=trtllm", "hardware=h100"
    )


@both
def test_another_mpi_and_too_few_gpus(refusal, toolchain, machine, llama, monkeypatch, backend):
    machine("l4")
    assert "2 ranks on a host need a GPU each" in refusal("run", llama.override, backend, "parallel=tp2")
    monkeypatch.delenv("MPI4PY_LIBMPI")  # which leaves the MPICH wheel
    assert "linked against Open MPI, but mpi4py loads MPICH" in refusal("run", llama.override, backend)


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("launch", [[], ["launch=hosts", "launch.hosts=a,b", "launch.ssh=true"]])
def test_the_plan_shows_open_mpi_where_another_is_loaded(cli, llama, monkeypatch, installed, launch):
    if not installed:
        monkeypatch.setattr(mpi, "_OPEN_MPI_LIBRARY", "libmpi.so.absent")
    plan = json.loads(cli("plan", llama.override, "backend=trtllm", "parallel=tp2", *launch, "--json").out)
    launcher = shutil.which("mpiexec.openmpi") if installed else None
    assert plan["launch"]["command"][:3] == [launcher or "mpiexec.openmpi", "-n", "2"]
    assert "--bind-to" in plan["launch"]["command"]
    assert any("mpi4py loads MPICH" in each["problem"] for each in plan["obstacles"] if each["stage"] == "run")


def test_a_paged_cache_must_hold_one_request_not_the_batch(refusal):
    words = ["model=llama7b", "backend=trtllm", "hardware=l4", "limits.max_seq_len=4090", "limits.max_batch_size=64"]
    plan = pipeline.plan(words)
    # 128 blocks of 32 tokens, each with keys and values of 4,096 halves in 32 layers.
    assert plan.ranks[0].memory.kv_cache == 2 * GIB
    assert any("enough for 3 of the batch's 64 at full length" in note for note in plan.notes)
    said = refusal("plan", *words, "generation.num_beams=4")
    assert "8.0 GiB of KV cache for one request" in said
    assert pipeline.plan([*words, "generation.num_beams=4", *said.partition("Try ")[2].rstrip(".\n").split()])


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


def test_a_head_size_with_no_kernel_blocks_only_the_build(cli, refusal, toolchain, narrow, capfd):
    assert "Head size 16 is not supported by MMHA" in by_hand(toolchain, capfd, narrow)
    words = [narrow.override, "backend=trtllm", "hardware=l4"]
    said = refusal("build", *words)
    assert "heads have size 16, and TensorRT-LLM's attention takes only 32, 48, 64, 80," in said
    assert "Try backend=tensorrt" in said
    assert [obstacle.stage for obstacle in pipeline.plan(words).obstacles] == ["build"]
    assert "cannot build this model on any machine" in cli("export", *words).out


def test_narrow_weights_need_widths_in_multiples_of_64(refusal, toolchain, llama, narrow, capfd):
    said = refusal("plan", "model=baichuan13b", "backend=trtllm", "hardware=l4", "dtype=int4", "parallel.tp=4")
    assert "parallel.tp=4 gives a rank 3,424 MLP channels" in said
    assert "The values that work are 1, 2. Try parallel.tp=2" in said
    said = refusal("build", narrow.override, "backend=trtllm", "dtype=int8")
    assert "96 hidden and 96 attention and 100 MLP channels" in said

    assert "96 attention channels" in refusal("plan", llama.override, "backend=trtllm", "dtype=int8", "parallel=tp2")
    converted = pipeline.run([llama.override, "backend=trtllm", "parallel=tp2"], until="convert")
    shutil.copytree(converted.stages["convert"].path, "checkpoint")
    tiny.edit_json(Path("checkpoint/config.json"), quantization={"quant_algo": "W8A16"})
    assert subprocess.run(["trtllm-build", "--checkpoint_dir", "checkpoint"]).returncode
    assert "must be a multiple of 64" in capfd.readouterr().err


@both
@pytest.mark.parametrize(
    ("name", "mistake", "cause", "fix"),
    [
        ("mistral", "generation.num_beams=2", "sliding window of 7 tokens", {"limits.max_seq_len": 7}),
        ("llama", "generation.num_beams=2 generation.length_penalty=-1", "negative", {"generation.length_penalty": 0}),
        ("llama", "hardware=t4", "needs sm80 or later", {"backend": "tensorrt"}),
        ("llama", "hardware.sm=70 hardware.memory_gib=16", "needs sm80 or later", None),
    ],
)
def test_what_upstream_would_reject(family, backend, name, mistake, cause, fix):
    with pytest.raises(pipeline.Refused) as refused:
        pipeline.plan([family(name).override, backend, "hardware=l4", *mistake.split()])
    (problem,) = refused.value.details
    assert (cause in problem.sentence(), next(iter(problem.fixes), None)) == (True, fix)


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
    assert "driver 570.86.15 runs up to 12.8. Install driver 580" in lacking()
    toolchain.install("1.1.0")
    assert "1.2.0 or 1.2.1 is needed, and 1.1.0 is installed" in lacking()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("olmo2", "engine flow has no olmo2 model"),
        ("glm4", "engine flow has no glm4 model"),
        ("gemma3", "Gemma 3 with rope scaling"),
    ],
)
def test_a_model_that_the_engine_flow_lacks_is_sent_to_a_backend_that_has_it(refusal, family, name, cause):
    said = refusal("plan", family(name).override, "backend=trtllm", "hardware=l4")
    assert cause in said
    assert "Try backend=tensorrt" in said


def test_triton_is_not_given_replicas_that_it_would_not_start(refusal, toolchain, machine, llama):
    machine("l4", "l4")
    said = refusal("serve", llama.override, "backend=trtllm", "serve=triton", "serve.port=0", "parallel.dp=2")
    assert "Triton loads this engine itself, and only once" in said
