"""What both TensorRT-LLM backends refuse before any work."""

import json
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline.system import mpi
from pipeline.text import GIB
from tests import tiny
from tests.trtllm import toolchain as toolchain

both = pytest.mark.parametrize("backend", ["backend=trtllm", "backend=trtllm_torch"])


@both
@pytest.mark.parametrize(
    ("override", "cause", "working"),
    [
        ("parallel.tp=3", "neither a divisor nor a multiple of the model's 2 KV heads", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=4", "does not divide the model's 6 attention heads", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=6", "does not divide the model's 100 MLP channels", "1, 2. Try parallel.tp=2"),
        ("parallel.tp=8", "does not divide the model's 6 attention heads", "1, 2. Try parallel.tp=2"),
        ("parallel.pp=2", "does not divide the model's 3 layers", "1, 3. Try parallel.pp=1"),
    ],
)
def test_an_uneven_layout_lists_the_values_that_work(refusal, llama, backend, override, cause, working):
    said = refusal("convert", llama.override, backend, override)
    assert cause in said
    assert f"The values that work are {working}" in said
    assert "1 problem" in said


@both
@pytest.mark.parametrize(
    ("options", "owner"),
    [
        ("{max_batch_size:4}", "limits.max_batch_size"),
        ("{max_num_tokens:64}", "limits.max_seq_len"),
        ("{dtype:float16}", "dtype"),
        ("{tensor_parallel_size:2}", "parallel.tp"),
        ("{build_config:other.json}", "limits"),
    ],
)
def test_an_option_that_restates_the_plan(refusal, llama, backend, options, owner):
    assert f"Drop it, and set {owner}." in refusal("plan", llama.override, backend, f"backend.options={options}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backend.options={max_beam:2}"], "set limits.max_beam_width"),
        (["backend.options={max-seq-len:64}"], "set limits.max_seq_len"),
        (["backend.options={gemm_plugin:float16}"], "states the dtype again"),
        (["backend.options={kv_cache_type:continuous}"], "needs that flag as the Plan has it"),
        (["backend.options={workers:[1,--max_seq_len,8]}"], "a value that is no flag's"),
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
