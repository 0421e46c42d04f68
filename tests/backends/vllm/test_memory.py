"""vLLM's memory and KV cache in a plan. `real/test_kv_capacity.py` holds the capacity to a real server's."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import pipeline
from pipeline.backends.vllm.arguments import engine_flags
from pipeline.backends.vllm.paging import block_layout
from pipeline.models.sharding import shards
from pipeline.spec.model import Layout
from pipeline.spec.sizes import LayerSizes, ModelSizes
from tests import tiny_others
from tests.problems import only_problem, problems_of

pytestmark = pytest.mark.long

GIB = 2**30
LLAMA3 = ["model=llama3_8b", "model.weights=random", "backend=vllm"]
QWEN3_5 = ["model=qwen3_5_27b", "model.weights=random", "backend=vllm"]
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # layers × keys and values × KV heads × head size × bfloat16
CACHE_FLAG = "kv-cache-memory-bytes"


def layout_of(layers, tp=1):
    shape = {"vocab_size": 8, "intermediate_size": 8, "num_heads": 8, "num_kv_heads": 8, "hidden_size": 8}
    model = ModelSizes.of(layers, head_size=1, first_stage=(), last_stage=(), **shape)
    return block_layout(model, shards(model, Layout(tp))[0], value_bytes=2, block_size=16)


def test_a_gpus_cache_is_what_the_rest_leaves_of_vllms_share():
    plan = pipeline.plan([*LLAMA3, "hardware=h100"])
    beside_cache = 0.92 * plan.device.memory - 2 * 8.03e9 - plan.kv_capacity_tokens * TOKEN_BYTES
    assert GIB < beside_cache < 4 * GIB
    assert CACHE_FLAG not in engine_flags(plan)

    half = pipeline.plan([*LLAMA3, "hardware=h100", "backend.options.gpu_memory_utilization=0.5"])
    lost_bytes = (plan.kv_capacity_tokens - half.kv_capacity_tokens) * TOKEN_BYTES
    assert lost_bytes == pytest.approx(0.42 * plan.device.memory, rel=0.001)


def test_a_refusal_names_vllms_share():
    words = [*LLAMA3, "hardware=h100", "backend.options.gpu_memory_utilization=0.1"]
    assert "10%" in only_problem(problems_of(pipeline.plan, words)).cause


def test_a_token_budget_is_read_as_vllm_reads_it():
    def capacity(budget):
        words = [*LLAMA3, "hardware=h100", f"backend.options.max_num_batched_tokens={budget}"]
        return pipeline.plan(words).kv_capacity_tokens

    assert capacity("64K") == capacity(65536) < capacity("62.5k") == capacity(62500)


def test_offloaded_weights_leave_the_gpu():
    whole = pipeline.plan([*LLAMA3, "hardware=h100"])
    offloaded = pipeline.plan([*LLAMA3, "hardware=h100", "backend.options.cpu_offload_gb=4"])
    assert whole.ranks[0].memory.weights - offloaded.ranks[0].memory.weights == 4 * GIB
    assert any("offloaded" in note for note in offloaded.notes)


def test_a_hybrid_model_may_state_nearly_the_cache_that_it_gets_unasked():
    words = [*QWEN3_5, "hardware=h100"]
    stated = int(0.8 * pipeline.plan(words).kv_capacity_tokens)
    pipeline.plan([*words, f"limits.kv_cache_tokens={stated}"])

    (fix, _) = only_problem(problems_of(pipeline.plan, [*words, "limits.kv_cache_tokens=10000000"])).fixes
    assert fix["limits.kv_cache_tokens"] > stated
    largest = pipeline.plan([*words, f"limits.kv_cache_tokens={fix['limits.kv_cache_tokens']}"])
    assert largest.kv_capacity_tokens <= stated / 0.8


def test_linear_attention_is_forecast_in_floats_as_it_is_built(cli, tmp_path):
    words = [tiny_others.qwen3_5(tmp_path / "base").override, "backend=vllm", "hardware=h100", "dtype=int4"]
    folder = Path(cli("build", *words).result["stages"]["build"]["path"])
    built = 0
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file).values()
        built += sum(
            tensor.numel() * (2 if tensor.is_floating_point() else tensor.element_size()) for tensor in tensors
        )
    assert pipeline.plan(words).ranks[0].memory.weights == pytest.approx(built, rel=0.02)


def test_a_stages_equal_ranks_share_a_row_of_a_long_table(cli):
    shown = cli("plan", *LLAMA3, "hardware=h100", "parallel.tp=8", "parallel.pp=3").out
    rows = [line.split()[:3] for line in shown.splitlines() if line.count("GiB") > 1 and line.split()[0][0].isdigit()]
    assert [(ranks, heads) for ranks, _, heads in rows] == [("0-7", "0-31"), ("8-15", "0-31"), ("16-23", "0-31")]


def test_a_stated_cache_is_given_in_whole_blocks_and_limits_the_batch():
    load = ["evaluate.input_len=1000", "evaluate.output_len=24", "evaluate.concurrency=64"]
    plan = pipeline.plan([*LLAMA3, "hardware=h100", "parallel=tp2", "limits.kv_cache_tokens=4090", *load])
    assert engine_flags(plan)[CACHE_FLAG] == (4096 + 64) * TOKEN_BYTES // 2  # with vLLM's empty block
    assert plan.forecast.running == 4


@pytest.mark.parametrize(("memory_gib", "fewest", "most"), [(22, 1, 1), (27, 2, 7), (64, 8, 8)])
def test_a_cpus_cache_holds_a_request_and_fits_the_ram(standin_vllm, memory_gib, fewest, most):
    cpu = ["hardware=cpu", f"hardware.memory_gib={memory_gib}", f"backend.command={standin_vllm}", "dtype=bfloat16"]
    plan = pipeline.plan([*LLAMA3, *cpu, "evaluate=none", "limits.max_seq_len=8192"])
    cache_bytes = engine_flags(plan)[CACHE_FLAG]
    assert fewest <= (cache_bytes // TOKEN_BYTES - 128) // 8192 <= most
    assert plan.ranks[0].memory.kv_cache == cache_bytes
    assert plan.ranks[0].memory.total <= memory_gib * GIB


def test_state_is_padded_to_a_page_of_attention():
    attention = LayerSizes((), kv_values=100)
    mamba = LayerSizes((), state_bytes=10_000)
    layout = layout_of([mamba] * 5 + [attention] * 2)
    assert (layout.block_size, layout.block_bytes) == (64, 2 * 64 * 200)  # 48 tokens are 9,600 bytes
    assert layout.blocks_for(100, in_flight_tokens=1, state_copies=1) == 2 + 3  # the third group of state is half empty


def test_a_latent_cache_is_whole_on_every_rank():
    split = [LayerSizes((), kv_values=64)]
    latent = [LayerSizes((), kv_values=64, kv_split="replicated")]
    assert [layout_of(layers, tp=4).block_bytes for layers in (split, latent)] == [16 * 32, 16 * 128]


def test_guessed_sizes_get_a_wide_range_and_no_refusal(tmp_path):
    shape = {"hidden_size": 8192, "num_attention_heads": 64, "num_hidden_layers": 40, "intermediate_size": 32768}
    names = {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"], "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(
        json.dumps(shape | names | {"vocab_size": 64, "max_position_embeddings": 4096})
    )
    asked = [f"model={tmp_path}", "backend=vllm", "parallel=auto"]
    tpot_ms = pipeline.plan([*asked, "hardware=h200"]).forecast.tpot_ms
    assert tpot_ms.expected / tpot_ms.low == pytest.approx(4, rel=0.01)
    chosen = pipeline.plan([*asked, "hardware=l4", "hardware.count=2"]).sizing.chosen
    assert (chosen.devices, bool(chosen.lost)) == (2, True)
