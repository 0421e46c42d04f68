"""What a plan for vLLM refuses or warns of. The models are configs alone."""

import json
from pathlib import Path

import pytest

import pipeline
from pipeline.backends.vllm.arguments import engine_flags
from pipeline.backends.vllm.reserved_flags import reserved_flag
from pipeline.errors import Refused
from tests.problems import find_problem, only_problem, problems_of

pytestmark = pytest.mark.long

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 3072,
    "hidden_size": 768,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}
NOVEL = {"architectures": ["NovelForCausalLM"], "model_type": "novel"}
DELTA_NET = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "linear_num_value_heads": 2}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
T4 = "hardware.sm=75 hardware.memory_gib=15"


@pytest.fixture
def planned():
    """planned(words, **changes) plans for a changed Llama, on a machine with no vLLM unless the words name one."""

    def plan(words, **changes):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(LLAMA | changes))
        overrides = ["model=./model", "model.weights=random", "evaluate=none", "backend=vllm"]
        return pipeline.plan([*overrides, "backend.command=/no/such/vllm", *words.split()])

    return plan


@pytest.fixture
def installed(standin_vllm):
    return f"backend.command={standin_vllm}"


def has_note(plan, *facts):
    return any(all(fact in note for fact in facts) for note in plan.notes)


def test_a_stored_list_warns_of_another_machine_and_an_installed_one_refuses(planned, installed):
    assert has_note(planned("hardware=h100", **NOVEL), "NovelForCausalLM", "0.36.0", "stored list")
    problem = only_problem(problems_of(planned, f"hardware=h100 {installed}", **NOVEL), key="model.source")
    assert "0.32.0" in problem.cause


def test_a_misspelt_flag_is_found_in_the_plan(llama):
    words = [llama.override, "backend=vllm", "hardware=h100"]
    assert has_note(pipeline.plan([*words, "backend.options.async_schedulng=true"]), "async_scheduling")
    assert not has_note(pipeline.plan([*words, "backend.options.async_scheduling=true"]), "async_scheduling")


@pytest.mark.vllm
def test_an_installed_vllm_refuses_a_flag_that_it_lacks(real_vllm, llama):
    words = [llama.override, "backend=vllm", f"backend.command={real_vllm}", "backend.options.turbo=true"]
    assert find_problem(problems_of(pipeline.plan, words), key="backend.options").fixes == [
        {"backend.options.turbo": None}
    ]


def test_a_model_that_does_not_generate_is_refused(planned):
    problems = problems_of(planned, "hardware=h100", architectures=["LlamaForSequenceClassification"])
    only_problem(problems, key="model.source")


@pytest.mark.parametrize(
    ("tp", "changes", "next_lower"),
    [
        (5, {}, 4),
        (6, {}, 4),  # the KV heads
        (4, {"intermediate_size": 1538}, 2),
        (12, {"vocab_size": 1000}, 4),  # padded to 1,024
        (4, FP8_BLOCKS, 2),  # 192 channels of attention
        (4, DELTA_NET, 2),
    ],
)
def test_tp_must_give_the_ranks_equal_shares(planned, tp, changes, next_lower):
    problems = problems_of(planned, f"hardware=h100 parallel.tp={tp}", **changes)
    only_problem(problems, key="parallel.tp", fixes=[{"parallel.tp": next_lower}])
    planned(f"hardware=h100 parallel.tp={next_lower}", **changes)


def test_pp_needs_layers_and_an_architecture_that_has_it(planned):
    find_problem(problems_of(planned, "hardware=h100 parallel.pp=5"), key="parallel.pp", limit=4)
    plan = planned("hardware=h100 parallel.pp=2", **NOVEL | {"architectures": ["Zamba2ForCausalLM"]})
    assert has_note(plan, "parallel.pp=2", "Zamba2ForCausalLM")


def test_nvfp4_runs_on_any_gpu_and_on_no_cpu(planned, installed):
    plan = planned("backend=auto hardware=h100", **NVFP4)
    assert plan.engine.backend == "vllm"
    assert has_note(plan, "NVFP4", "sm100")
    assert not has_note(planned("hardware=b200", **NVFP4), "sm100")
    only_problem(problems_of(planned, f"hardware=cpu {installed}", **NVFP4), key="model.source")


def test_formats_and_gpus_that_vllm_lacks(planned, installed):
    planned(T4, **FP8_BLOCKS)
    modelopt_fp8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
    only_problem(problems_of(planned, T4, quantization_config=modelopt_fp8), key="model.source", limit=80)
    only_problem(problems_of(planned, "hardware.sm=70 hardware.memory_gib=16"), key="backend", limit=75)
    only_problem(problems_of(planned, f"{T4} dtype.kv_cache=fp8"), key="dtype.kv_cache")
    unknown = {"quant_method": "hqq"}
    only_problem(problems_of(planned, f"hardware=h100 {installed}", quantization_config=unknown), key="model.source")


@pytest.mark.parametrize(
    ("words", "changes", "dtype"),
    [
        ("hardware=cpu", {}, "float32"),
        ("hardware=cpu dtype=float16", {}, "float16"),
        ("hardware=cpu", DELTA_NET, "bfloat16"),
        ("hardware=cpu", FP8_BLOCKS, "bfloat16"),
        ("hardware=h100", {}, "bfloat16"),
        ("hardware=h100", {"dtype": "float32"}, "float16"),
        ("hardware=h100 dtype=float32", {}, "float32"),
        (T4, {}, "float16"),
    ],
)
def test_the_dtype(planned, installed, words, changes, dtype):
    assert planned(f"{words} {installed}", **changes).engine.checkpoint.dtype == dtype


def test_a_dtype_without_kernels_is_refused(planned):
    problems = problems_of(planned, "hardware=h100 dtype=float32", **DELTA_NET)
    only_problem(problems, key="dtype.compute", fixes=[{"dtype.compute": "bfloat16"}])


def test_a_cpu_has_kernels_for_some_head_sizes(planned, installed):
    only_problem(problems_of(planned, installed, head_dim=48), key="model.source", fixes=[{"backend": "numba"}])
    planned("hardware=h100", head_dim=48)


def test_a_models_own_code_needs_trust_only_where_vllm_has_no_config(planned):
    remote = {"auto_map": {"AutoConfig": "configuration.Config"}}
    key = "model.trust_remote_code"
    assert not has_note(planned("hardware=h100", **remote), key)
    unknown_type = remote | {"model_type": "novel"}
    assert has_note(planned("hardware=h100", **unknown_type), key)
    find_problem(problems_of(planned, "hardware=cpu", **unknown_type), key=key, fixes=[{key: True}])
    assert not has_note(planned(f"hardware=h100 {key}=true", **unknown_type), key)


def test_options_that_a_setting_decides_are_moved_to_it(planned):
    problems = problems_of(planned, "hardware=h100 backend.options={max_model_len:512,tp:2,block_size:32}")
    assert [problem.fixes for problem in problems] == [
        [{"backend.options.max_model_len": None, "limits.max_seq_len": 512}],
        [{"backend.options.tp": None, "parallel.tp": 2}],
    ]
    planned("hardware=h100 backend.options={max_model_len:null,block_size:32}")


@pytest.mark.parametrize("entry", ["config:a.yaml", "hos:0.0.0.0", "cc:3", "allowed_headers:[a,--host,0.0.0.0]"])
def test_options_cannot_set_other_flags(planned, entry):
    problems = problems_of(planned, f"hardware=h100 backend.options={{{entry}}}")
    only_problem(problems, fixes=[{f"backend.options.{entry.partition(':')[0]}": None}])


@pytest.mark.parametrize(
    ("option", "value", "fixed"),
    [
        ("block_size", "0.5", None),
        ("block_size", "true", None),
        ("gpu_memory_utilization", "90", None),
        ("cpu_offload_gb", "-1", None),
        ("max_num_batched_tokens", "1.5K", None),
        ("max_num_batched_tokens", "128", 256),
        ("max_num_batched_tokens", "1k,enable_chunked_prefill:false", 2048),
    ],
)
def test_a_value_that_vllm_does_not_start_with_is_refused(planned, option, value, fixed):
    words = f"hardware=h100 backend.options={{{option}:{value}}}"
    only_problem(problems_of(planned, words), fixes=[{f"backend.options.{option}": fixed}])
    planned(f"{words} backend.options.{option}={fixed or 'null'}")


def test_too_few_logprobs_block_only_an_evaluation(planned):
    def blocked_stages(limit):
        return {each.stage for each in planned(f"hardware=h100 backend.options.max_logprobs={limit}").obstacles}

    assert blocked_stages(5) - blocked_stages(-1) == {"evaluate"}


def test_an_option_that_is_a_mapping_keeps_what_decides_an_answer(llama):
    Path("schema.json").write_text('{"type": "object"}')
    words = [llama.override, "backend=vllm", "hardware=h100", "generation.json_schema=schema.json"]
    flags = engine_flags(pipeline.plan([*words, "backend.options.structured_outputs_config.reasoning_parser=qwen3"]))
    expected = {"backend": "guidance", "disable_any_whitespace": True, "reasoning_parser": "qwen3"}
    assert flags["structured-outputs-config"] == expected


def test_a_model_that_auto_gives_to_vllm_has_each_finding_once(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plan = pipeline.plan(["model=qwen3_5_27b", "hardware=h100", "backend.command=/no/such/vllm"])
    assert "convert" in [each.stage for each in plan.obstacles]
    for findings in (plan.notes, plan.obstacles):
        assert len(set(findings)) == len(findings)


def test_auto_names_the_bad_field_of_a_model_that_no_family_has(planned):
    with pytest.raises(Refused) as refusal:
        planned("backend=auto hardware=h100", **DELTA_NET, num_hidden_layers="four")
    assert any("num_hidden_layers" in problem.sentence() for problem in refusal.value.details)


def test_the_token_budget_is_raised_to_the_batch(planned):
    flag = "max-num-batched-tokens"
    assert flag not in engine_flags(planned("hardware=l4 limits.max_batch_size=2048"))
    assert engine_flags(planned("hardware=l4 limits.max_batch_size=256 limits.max_beam_width=16"))[flag] == 4096


def test_sparse_attention_is_doubted_before_hopper(planned):
    assert has_note(planned("hardware=a100_80gb", index_topk=2048), "sparse attention", "sm90")
    assert not has_note(planned("hardware=h100", index_topk=2048), "sparse attention")


def test_too_few_gpus_point_to_more(planned):
    problem = only_problem(problems_of(planned, "hardware=h100 hardware.count=2 parallel.tp=4"), limit=2)
    assert "launch=hosts" in problem.advice
    problem = only_problem(problems_of(planned, "hardware=h100", intermediate_size=2**23))
    assert "parallel=auto" in problem.advice
    planned("hardware=h100 parallel=auto", intermediate_size=2**23)


def test_the_spellings_of_a_reserved_flag():
    spellings = {
        "--api_key": "api-key",
        "served": "served-model-name",
        "no_enable_prefix": "enable-prefix-caching",
        "disable-prefix-caching": "enable-prefix-caching",
        "speculative-config.method": "speculative-config",
        "config_format": None,
    }
    assert {spelling: reserved_flag(spelling) for spelling in spellings} == spellings
