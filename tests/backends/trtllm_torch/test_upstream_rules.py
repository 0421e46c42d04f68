"""Plans that `LLM` would reject, or would answer wrongly: quantized splits, GPUs without kernels, and speculation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pipeline
from pipeline.backends import get_backend
from pipeline.config.compose import compose
from tests.forecast.test_sizing import refused, typed
from tests.servers import serving
from tests.trtllm import assert_tokens_equal, short_run

BACKEND = "backend=trtllm_torch"
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MTP = "backend.options.speculative_config={decoding_type:MTP,num_nextn_predict_layers:2}"


def published(preset, algo=None, **changes):
    """Returns overrides for a folder that has only the preset's config.json, quantized with `algo` or in FP8 blocks."""
    folder = Path("published")
    folder.mkdir(exist_ok=True)
    config = compose([f"model={preset}"]).settings.model.shape | ({} if algo else FP8_BLOCKS) | changes
    (folder / "config.json").write_text(json.dumps(config))
    if algo:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": algo}))
    return ["model=./published", "model.weights=random", BACKEND]


def arguments(*words):
    return yaml.safe_load(pipeline.plan(words).commands["llm.yaml"])


@pytest.mark.parametrize(("tp", "expert_ranks"), [(1, None), (2, None), (4, 4), (8, 8)])
@pytest.mark.parametrize("changes", [{}, {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}])
def test_experts_of_768_channels_stay_whole_where_tp_would_cut_a_block(tp, expert_ranks, changes):
    words = published("qwen3_30b_a3b", **changes)
    assert arguments(*words, "hardware=h100", f"parallel.tp={tp}").get("moe_expert_parallel_size") == expert_ranks


def test_an_expert_layout_of_the_users_is_held_to_the_blocks():
    words = [*published("qwen3_30b_a3b"), "hardware=h100", "parallel=tp8"]
    kept = arguments(*words, "backend.options.moe_expert_parallel_size=4")
    assert (kept["moe_expert_parallel_size"], "moe_tensor_parallel_size" in kept) == (4, False)
    for option in ("moe_expert_parallel_size=2", "moe_expert_parallel_size=3", "moe_tensor_parallel_size=8"):
        (fix,) = refused(*words, f"backend.options.{option}").fixes
        assert arguments(*words, f"backend.options.{option}", *typed(fix))["moe_expert_parallel_size"] == 8


@pytest.mark.parametrize(
    ("algo", "largest"),
    [(None, 2), ({"quant_algo": "W4A16_AWQ"}, 2), ({"quant_algo": "W4A16_AWQ", "group_size": 64}, 4)],
)
def test_a_dense_model_is_split_only_between_blocks(algo, largest):
    words = [*published("llama7b", algo), "hardware=h100"]  # its 11,008 MLP channels are 86 blocks of 128
    assert refused(*words, "parallel=tp8").fixes == [{"parallel.tp": largest}]
    assert pipeline.plan([*words, f"parallel.tp={largest}"]).world_size == largest


@pytest.mark.slow
def test_the_stand_in_rejects_the_split_that_the_plan_avoids(toolchain, machine):
    machine("h100")
    planned = arguments(
        *published("qwen3_30b_a3b", architectures=["Qwen3MoeForCausalLM"]), "parallel=tp4", "hardware=h100"
    )

    def error(options):
        code = f"from tensorrt_llm import LLM; LLM('published', **{options!r})"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]

    assert "in_features (192)" in error({name: value for name, value in planned.items() if "moe" not in name})
    assert "Unknown architecture" in error(planned)  # a later check: the stand-in computes no mixture


@pytest.mark.parametrize(
    ("algo", "gpus"),
    [
        ("FP8", {"l40s", "h100", "b200", "rtx_pro_6000", "dgx_spark"}),
        ("FP8_BLOCK_SCALES", {"h100", "b200"}),
        ("FP8_PER_CHANNEL_PER_TOKEN", {"h100"}),
        ("W4A16_AWQ", {"a100_80gb", "l40s", "h100"}),
        ("W4A8_AWQ", {"l40s", "h100"}),
        ("NVFP4", {"b200", "rtx_pro_6000", "dgx_spark"}),
    ],
)
@pytest.mark.sample("FP8_BLOCK")
def test_a_scheme_plans_only_on_the_gpus_of_upstreams_matrix(algo, gpus):
    words = published("llama3_8b", {"quant_algo": algo}, num_hidden_layers=2)
    for gpu in gpus:
        assert pipeline.plan([*words, f"hardware={gpu}"]).engine.options["quant_algo"] == algo
    for gpu in {"a100_80gb", "l40s", "h100", "b200", "rtx_pro_6000", "dgx_spark"} - gpus:
        assert refused(*words, f"hardware={gpu}").key == "model.source"


def test_mxfp4_weights_are_not_called_int4():
    words = published("gpt_oss_20b", quantization_config={"quant_method": "mxfp4"})
    engine = pipeline.plan([*words, "hardware=h100"]).engine
    assert get_backend(engine.backend).weight_dtype(engine) == "mxfp4"


def test_a_format_with_no_quantized_weights_is_refused():
    declared = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {}}
    words = published("llama3_8b", num_hidden_layers=2, quantization_config=declared)
    assert refused(*words, "hardware=h100").key == "model.source"


def test_a_later_release_has_awq_on_a_b200(toolchain):
    toolchain.install("1.3.0")
    words = published("llama3_8b", {"quant_algo": "W4A16_AWQ"}, num_hidden_layers=2)
    assert pipeline.plan([*words, "hardware=b200"]).device.sm == 100
    assert refused(*words, "hardware=rtx_pro_6000").key == "model.source"


@pytest.mark.long
def test_upstreams_speculation_runs_with_its_own_sampler(cli, toolchain, llama):
    outcome = cli(*short_run(llama, "trtllm_torch"), MTP)
    assert_tokens_equal(outcome.rows, llama)
    planned = arguments(llama.override, BACKEND, MTP)
    assert "sampler_type" not in planned
    assert planned["max_num_tokens"] == planned["max_seq_len"] + 3 * planned["max_batch_size"]


@pytest.mark.parametrize("option", [MTP, "backend.options.sampler_type=TorchSampler"])
def test_what_the_other_sampler_would_ignore_is_refused(toolchain, llama, option):
    words = [llama.override, BACKEND, option]
    settings = ["generation.temperature=0.7", "generation.repetition_penalty=1.2", "generation.presence_penalty=1"]
    for setting in settings:
        problem = refused(*words, setting)
        assert problem.key == setting.partition("=")[0]
        assert all(pipeline.plan([*words, setting, *typed(fix)]) for fix in problem.fixes)
    toolchain.install("1.3.0")
    assert pipeline.plan([*words, *settings]).generation.repetition_penalty == 1.2


def test_a_penalty_from_the_models_own_config_is_refused_too(own_llama):
    (own_llama.path / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    problem = refused(own_llama.override, BACKEND, MTP)
    assert (
        pipeline.plan([own_llama.override, BACKEND, MTP, *typed(problem.fixes[0])]).generation.repetition_penalty == 1
    )


def test_a_sampler_that_llm_would_reject_is_refused(toolchain, llama):
    words = [llama.override, BACKEND, "backend.options.sampler_type=TRTLLMSampler"]
    assert refused(*words, MTP).fixes == [{"backend.options.sampler_type": None}]
    toolchain.install("1.3.0")
    assert refused(*words).fixes == [{"backend.options.sampler_type": None}]


@pytest.mark.slow
def test_a_speculating_server_refuses_what_it_would_ignore(toolchain, llama):
    with serving(*short_run(llama, "trtllm_torch"), MTP) as server:
        asked = [{"temperature": 0}, {"temperature": 1, "seed": 3}, {"temperature": 0, "frequency_penalty": 1}]
        replies = [server.post("/v1/completions", prompt="Hi", max_tokens=2, **fields) for fields in asked]
    assert [reply.status_code for reply in replies] == [200, 400, 400]
    assert [reply.json()["error"]["param"] for reply in replies[1:]] == ["temperature", "frequency_penalty"]
