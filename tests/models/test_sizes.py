"""The forecasts read a model only through its ModelSizes. The figures here are worked out by hand."""

import math
from dataclasses import replace as replace_fields

import msgspec
import pytest
from msgspec.structs import replace

import pipeline
from pipeline.backends.torch import memory as torch_memory
from pipeline.backends.trtllm import memory as trtllm_memory
from pipeline.forecast.cpu import CpuSpeedModel
from pipeline.forecast.gpu import GpuRates, GpuSpeedModel
from pipeline.models.checkpoint_layout import rank_tensors
from pipeline.models.kv_cache import kv_bytes_per_token
from pipeline.models.sharding import shards
from pipeline.models.sizes import RankSizes, model_sizes
from pipeline.spec.artifacts import Limits
from pipeline.spec.forecast import PROBED_ROWS, Overheads
from pipeline.spec.model import Experts, Layout, ModelSpec
from pipeline.spec.sizes import LayerSizes, ModelSizes, ModuleRows, TensorSizes
from pipeline.spec.step_profile import GpuKernels, StepProfile


def matrix(module, rows, columns, split="replicated", kind="matrix", **more):
    return TensorSizes(kind, (ModuleRows(module, rows, split),), columns, **more)


# 32,768 weights. It has a state in place of a KV cache.
LINEAR = LayerSizes((matrix("in", 512, 64, "heads"),), state_bytes=4096)
# 8,192 weights, and 8 experts of 16,384. Every rank holds the whole latent cache.
LATENT = LayerSizes(
    (matrix("down", 128, 64), matrix("fc", 256, 64, "mlp", per_expert=True)),
    mlp_width=256,
    num_experts=8,
    experts_per_token=2,
    attention_width=128,
    kv_values=40,
    kv_split="replicated",
)
# 16,384 weights.
WINDOWED = LayerSizes((matrix("q", 256, 64, "heads"),), attention_width=64, kv_values=64, window=10)
HYBRID = ModelSizes.of(
    vocab_size=1024,
    intermediate_size=256,
    num_heads=4,
    num_kv_heads=2,
    hidden_size=64,
    head_size=16,
    layers=(LINEAR, LINEAR, LATENT, WINDOWED),
    first_stage=(matrix("embedding", 1024, 64, kind="embedding"), matrix("vision", 4096, 64, kind="encoder")),
    last_stage=(matrix("head", 1024, 64, "vocab"),),
)
DENSE_WEIGHTS = 2 * 32_768 + 8_192 + 16_384
EXPERT = 16_384
HEAD = EMBEDDING = 65_536
VISION = 262_144

# Every rate is 1 and every fixed cost is 0, so a step's seconds are its bytes and its FLOPs.
UNIT_KERNELS = GpuKernels(bandwidth_share=1, peak_share=1, passes=0, all_reduce_s=0, layer_s=0)


def on_unit_gpus(tp=1, **profile):
    return GpuSpeedModel(
        sizes=HYBRID,
        layout=Layout(tp),
        profile=StepProfile(kernels=UNIT_KERNELS, **profile),
        rates=GpuRates(1, 1, 1, 1, nvlink=True),
        bytes_per_weight=2,
        bytes_per_kv_value=2,
    )


def hybrid_engine(backend, layout):
    """Returns an engine whose ModelSpec is still Llama 3 8B's, but for the sizes that it states."""
    engine = pipeline.plan(["model=llama3_8b", "hardware=h100", f"backend={backend}"]).engine
    checkpoint = replace(engine.checkpoint, model=replace(engine.model, sizes=HYBRID), parallel=layout)
    return replace(engine, checkpoint=checkpoint, limits=Limits(3, 63, 64, 1))


def test_total_and_active_weights_are_summed_over_unlike_layers():
    outside = EMBEDDING + VISION + HEAD
    assert HYBRID.total_weights == outside + DENSE_WEIGHTS + 8 * EXPERT
    assert HYBRID.active_weights == outside + DENSE_WEIGHTS + 2 * EXPERT
    assert replace(HYBRID, tied_head=True).total_weights == HYBRID.total_weights - HEAD


def test_a_rank_has_its_own_layers_and_its_share_of_what_is_split():
    first, _, last, _ = (RankSizes(HYBRID, shard) for shard in shards(HYBRID, Layout(2, 2)))
    assert (first.kv_values_per_token, first.state_bytes_per_sequence) == (0, 2 * 2048)
    assert (last.kv_values_by_window, last.state_bytes_per_sequence) == ({None: 40, 10: 32}, 0)


@pytest.mark.parametrize(
    ("backend", "forecast"), [("torch", torch_memory.gpu_forecast), ("trtllm_torch", trtllm_memory.forecast)]
)
def test_the_memory_forecast_counts_each_layers_weights_cache_and_state(backend, forecast):
    engine = hybrid_engine(backend, Layout(2, 2))
    first_shard, _, last_shard, _ = shards(HYBRID, engine.parallel)
    first, last = forecast(engine, first_shard), forecast(engine, last_shard)
    assert first.weights == 2 * (EMBEDDING + VISION + 2 * 32_768 // 2)
    assert last.weights == 2 * (8_192 + 8 * EXPERT // 2 + 16_384 // 2 + HEAD // 2)
    assert kv_bytes_per_token(engine, last_shard) == 2 * (40 + 32)
    assert last.kv_cache == 64 * 2 * (40 + 32)

    stateless = replace(
        HYBRID, distinct_layers=tuple(replace(layer, state_bytes=0) for layer in HYBRID.distinct_layers)
    )
    checkpoint = replace(engine.checkpoint, model=replace(engine.model, sizes=stateless))
    assert first.total - forecast(replace(engine, checkpoint=checkpoint), first_shard).total == 3 * 2 * 2048


@pytest.mark.parametrize(("tp", "kv_values", "state_bytes"), [(1, 40 + 64, 8192), (2, 40 + 32, 4096)])
def test_a_decode_step_on_gpus_reads_the_active_weights_the_cache_and_the_state(tp, kv_values, state_bytes):
    step = on_unit_gpus(tp).device_time(tokens=1, rows=1, cached=100, pairs=0)
    weights = DENSE_WEIGHTS + 2 * EXPERT + HEAD
    assert step.memory == pytest.approx(2 * weights / tp + 100 * 2 * kv_values + 2 * state_bytes)
    assert step.compute == pytest.approx(2 * weights / tp)


def test_only_layers_that_attend_score_a_prompt_and_a_window_counts_where_the_backend_evicts():
    def costs(model):
        idle, prompt, decode = (model.device_time(50, 1, *attended) for attended in ((0, 0), (0, 1250), (100, 0)))
        return [prompt.compute - idle.compute, decode.memory - idle.memory]

    assert costs(on_unit_gpus()) == pytest.approx([4 * 1250 * (128 + 64), 2 * 100 * (40 + 64)])
    evicting = on_unit_gpus(evicts_beyond_window=True)
    assert costs(evicting) == pytest.approx([4 * (1250 * 128 + 50 * 10 * 64), 2 * (100 * 40 + 10 * 64)])


def test_a_paged_cache_holds_as_many_requests_as_have_room_for_their_tokens_and_state():
    weights = 2 * (DENSE_WEIGHTS + 8 * EXPERT + HEAD + EMBEDDING + VISION)
    memory = 2 * 2**30 + weights + 10**6
    assert on_unit_gpus().requests_in_paged_cache(memory, 100) == pytest.approx(0.9e6 / (2 * 100 * 104 + 8192))


def test_a_step_on_a_cpu_is_summed_over_layers_too():
    one_second = [1.0] * len(PROBED_ROWS)
    overheads = Overheads(layer=0, token=0, cached=1, pair=0)
    model = CpuSpeedModel(
        sizes=HYBRID,
        layout=Layout(),
        overheads=overheads,
        layer_kernel_s=one_second,
        head_kernel_s=one_second,
        concurrent_ranks=1,
    )
    expected = DENSE_WEIGHTS + 2 * EXPERT + HEAD + 100 * (128 + 64) + 8192 / 4
    assert model.device_time(1, 1, 100, 0).memory == pytest.approx(expected)
    scoring = replace_fields(model, overheads=overheads._replace(pair=1))
    assert scoring.device_time(1, 1, 0, 50).compute == pytest.approx(50 * (128 + 64))


def test_a_decoders_sizes_are_those_of_its_checkpoint_and_are_not_stored():
    experts = Experts(4, 2, dense_layers=(1,), dense_size=70)
    model = ModelSpec("qwen3_moe", 331, 96, 40, 3, 6, 2, 16, 1024, 1e-6, mlp_bias=True, sinks=True, experts=experts)
    for shard in shards(model, Layout(3, 2)):
        counts = RankSizes(model_sizes(model), shard).tensor_counts
        stored = sum(math.prod(recipe.shape) for recipe in rank_tensors(model, shard).values())
        assert sum(tensor.weights * count for tensor, count in counts.items()) == stored
    assert b"sizes" not in msgspec.json.encode(model)
