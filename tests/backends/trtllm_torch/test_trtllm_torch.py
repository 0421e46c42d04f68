"""backend=trtllm_torch against the stand-in's `LLM`."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.backends.trtllm_torch import architectures
from pipeline.models.sizes import model_sizes
from tests import tiny
from tests.backends.facts import problem_naming
from tests.evaluation.test_tasks import KINDS, write_tasks
from tests.models.test_varied_families import configured
from tests.problems import find_problem, problems_of
from tests.trtllm import WIDE, assert_tokens_equal, short_run

BACKEND = "backend=trtllm_torch"
OUR_DECODER = "backend=torch"
READERS_OF_FOLDERS = [{"backend": "trtllm_torch"}, {"backend": "vllm"}]


def declare(model, algo):
    (model.path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algo}}))


@pytest.mark.long
def test_beams_at_tp2_with_nothing_converted_or_built(cli, toolchain, family):
    model = family("qwen3")
    toolchain.allow_spawning()
    outcome = cli(*short_run(model, "trtllm_torch"), "parallel=tp2", "generation.num_beams=2", "launch.devices=[3,1]")
    assert (outcome.statuses, outcome.result["world_size"]) == (["skipped", "skipped", "done", "done"], 2)
    assert "not needed" in outcome.result["stages"]["build"]["reason"]
    assert_tokens_equal(outcome.rows, model, num_beams=2)
    assert outcome.result["metrics"]["max_logit_error"] < 1e-3


@pytest.mark.slow
def test_a_sliding_window_agrees_through_the_cache(cli, toolchain, family):
    outcome = cli(*short_run(family("mistral"), "trtllm_torch"))
    assert_tokens_equal(outcome.rows, family("mistral"))
    assert outcome.result["metrics"]["decode_max_logit_error"] < 1e-3


@pytest.mark.long
def test_an_fp8_folder_runs_as_published(cli, refused, toolchain, own_llama, tmp_path):
    state = load_file(own_llama.path / "model.safetensors")
    rounded = tiny.native(tmp_path / "rounded", "llama", **WIDE)
    for name, weight in rounded.model.state_dict().items():
        if "_proj" in name:
            state[f"{name}_scale"] = scale = weight.abs().max() / 448
            state[name] = (weight / scale).to(torch.float8_e4m3fn)
            weight.copy_(state[name].float() * scale)
    save_file({name: tensor.clone() for name, tensor in state.items()}, own_llama.path / "model.safetensors")
    declare(own_llama, "FP8")

    outcome = cli(*short_run(own_llama, "trtllm_torch"))
    assert_tokens_equal(outcome.rows, rounded)
    assert outcome.result["metrics"]["max_logit_error"] < 1e-3
    others = [{"backend": "tensorrt"}, {"backend": "trtllm_torch"}]
    problem_naming(refused(own_llama.override, "backend=trtllm"), "fp8", key="model.source", fixes=others)
    problems = refused("plan", own_llama.override, BACKEND, "hardware=a100_80gb")
    problem_naming(problems, "sm89, sm90", key="model.source", limit=89)


def test_which_quantized_folders_are_taken(refused, own_llama):
    def weights():
        return pipeline.plan([own_llama.override, BACKEND, "hardware=h100"]).ranks[0].memory.weights

    rowwise = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    rowwise["input_activations"] = {"strategy": "token"}
    whole = weights()
    for config in (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": rowwise}},
    ):
        tiny.edit_json(own_llama.path / "config.json", quantization_config=config)
        assert (narrow := weights()) < whole
    for method in ("gptq", "awq", "bitsandbytes"):
        tiny.edit_json(own_llama.path / "config.json", quantization_config={"quant_method": method})
        problems = refused("plan", own_llama.override, BACKEND)
        problem_naming(problems, method, key="model.source", limit=None)
    declare(own_llama, "W4A16_AWQ")
    assert weights() < narrow


# The sizes in DeepSeek-V3's config.json. It has 671B parameters, and caches 576 values a token in each layer.
DEEPSEEK = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "torch_dtype": "bfloat16"}
DEEPSEEK |= {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
DEEPSEEK |= {"num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "max_position_embeddings": 163840}
DEEPSEEK |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
DEEPSEEK |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def deepseek(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK))
    return [f"model={tmp_path}", "model.weights=random", "hardware=h200", "parallel=tp8"]


def test_a_refusal_says_when_only_the_hardware_keeps_this_backend_from_it(refusal, deepseek):
    said = " ".join(refusal("plan", *deepseek, OUR_DECODER, "parallel=tp2").split())
    assert re.search(r"backend=trtllm_torch.* 3\d\d(\.\d)? GiB", said)
    assert "sm90" in refusal("plan", *deepseek, OUR_DECODER, "hardware=l4")


def test_an_architecture_that_only_upstream_has_plans_with_its_true_sizes(cli, refused, deepseek):
    find_problem(refused("plan", *deepseek, OUR_DECODER), fixes=READERS_OF_FOLDERS)
    problems = refused("plan", *deepseek, OUR_DECODER, "hardware=l4")
    assert "backend=trtllm_torch" in problems[0].sentence()
    assert {"backend": "trtllm_torch"} not in problems[0].fixes
    shown = json.loads(cli("plan", *deepseek, BACKEND, "--json").out)
    memory = shown["ranks"][0]["memory"]
    assert 8 * memory["weights"] == pytest.approx(671e9, rel=0.05)
    assert memory["kv_cache"] == 61 * 576 * 2 * 2048
    assert not shown["sizes"]["is_guess"]


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("mistral", "layer_types", ["full_attention", "sliding_attention", "sliding_attention"]),
        ("llama", "rope_scaling", {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}),
        ("qwen3", "dual_chunk_attention_config", {"chunk_size": 64, "local_size": 8}),
    ],
)
def test_a_field_that_the_converter_lacks_is_left_to_upstream(family, tmp_path, name, field, value):
    words = [f"model={configured(family, tmp_path, name, **{field: value})}", "model.weights=random", "hardware=h100"]
    assert field in find_problem(problems_of(pipeline.plan, words), fixes=READERS_OF_FOLDERS).sentence()
    plan = pipeline.plan([*words, BACKEND])
    assert any(field in note for note in plan.notes)
    assert model_sizes(plan.engine.model).total_weights == pytest.approx(family(name).model.num_parameters(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("llama", {"quantization": {"bits": 4}}, 'quantization={"bits": 4}'),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "gpt-oss"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "sliding window of 9 tokens"),
    ],
)
def test_what_upstream_would_get_wrong_is_not_left_to_it(family, tmp_path, name, changes, said):
    with pytest.raises(pipeline.Refused, match=said):
        pipeline.plan([f"model={configured(family, tmp_path, name, **changes)}", "model.weights=random", BACKEND])


@pytest.mark.parametrize(("name", "backend"), [("gpt_oss", "trtllm"), ("gemma2", "trtllm_torch")])
def test_float_weights_are_not_advised_for_a_family_that_the_backend_lacks(machine, family, tmp_path, name, backend):
    path = configured(family, tmp_path, name, quantization_config={"quant_method": "gptq", "group_size": 32})
    words = [f"model={path}", "model.weights=random", f"backend={backend}"]
    machine("h100")
    problems = problems_of(pipeline.plan, words)
    assert {"backend": "tensorrt"} in problem_naming(problems, name).fixes
    assert "model.source" not in [problem.key for problem in problems]


@pytest.mark.long
@pytest.mark.parametrize(
    ("architecture", "is_in_the_image"), [("MiniMaxM2ForCausalLM", True), ("Qwen3_5ForConditionalGeneration", False)]
)
def test_an_export_says_when_its_image_lacks_the_model(cli, family, tmp_path, architecture, is_in_the_image):
    path = configured(family, tmp_path, "llama", architectures=[architecture], rope_theta=1e4)
    outcome = cli("export", f"model={path}", "model.weights=random", BACKEND, "hardware=h100", "serve.export_dir=out")
    for text in (outcome.out, Path("out/serve.sh").read_text()):
        assert (f"release that has {architecture}" in " ".join(text.split())) != is_in_the_image


def test_the_installed_release_says_which_architectures_it_has(
    refusal, refused, family, deepseek, tmp_path, monkeypatch
):
    tiny.edit_json(tmp_path / "config.json", architectures=["NovelForCausalLM"])
    assert "trtllm_torch" not in refusal("plan", *deepseek)
    notes = pipeline.plan([*deepseek, BACKEND]).notes
    assert any("TensorRT-LLM 1.2 has no NovelForCausalLM" in note for note in notes)
    find_problem(refused("plan", *deepseek, BACKEND, "hardware=auto"), value="NovelForCausalLM", fixes=[])
    (models := tmp_path / "site/tensorrt_llm/_torch/models").mkdir(parents=True)
    (models.parents[1] / "__init__.py").touch()
    (models / "modeling_novel.py").write_text('@register_auto_model("NovelForCausalLM")')
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "tensorrt_llm", raising=False)
    assert pipeline.plan([*deepseek, BACKEND]).engine.model.family == "deepseek_v3"
    find_problem(refused("plan", family("olmo2").override, BACKEND, "hardware=h100"), value="olmo2")
    (models / "modeling_olmo.py").write_text('@register_auto_model("Olmo2ForCausalLM")')
    architectures._registered_architectures.cache_clear()
    assert pipeline.plan([family("olmo2").override, BACKEND]).engine.backend == "trtllm_torch"


@pytest.mark.slow
def test_a_presets_shape_runs_with_random_weights(cli, toolchain):
    shape = "vocab_size:64,hidden_size:64,intermediate_size:64,num_hidden_layers:1,num_attention_heads:2"
    model = ["model=llama7b", f"model.shape={{model_type:llama,max_position_embeddings:256,dtype:float16,{shape}}}"]
    outcome = cli("run", *model, "model.weights=random", BACKEND, "generation.max_new_tokens=2")
    assert outcome.statuses[2] == "done"


def test_a_rope_base_that_transformers_4_would_pass_over(refused, toolchain, own_llama):
    toolchain.install("4.57.3", "transformers")
    tiny.edit_json(own_llama.path / "config.json", rope_theta=None, rope_parameters={"rope_theta": 5e5})
    problems = refused("run", own_llama.override, BACKEND)
    assert problem_naming(problems, "rope_parameters", fixes=[{"backend": "trtllm"}]).advice.endswith(": 500000")
    tiny.edit_json(own_llama.path / "config.json", rope_theta=5e5, rope_parameters=None)
    assert not pipeline.plan([own_llama.override, BACKEND]).obstacles


def test_a_task_that_generates_with_other_beams_is_refused(refused, llama, tmp_path):
    searching = KINDS["written"].replace("do_sample: false", "num_beams: 2")
    folder = write_tasks(tmp_path / "tasks", KINDS | {"searching": searching})
    (folder / "heir.yaml").write_text("include: choice.yaml\ntask: heir")
    (folder / "unsaid.yaml").write_text("task: unsaid")
    words = [llama.override, BACKEND, "generation.num_beams=2", f"evaluate.tasks={folder}"]
    problem = problem_naming(refused(*words), "(num_beams=1)")
    assert re.findall(r"(\w+) \(num_beams=1\)", problem.cause) == ["unsaid", "written"]
    assert problem.fixes[0]["generation.num_beams"] == 1


@pytest.mark.slow
def test_tasks_are_judged_through_their_groups_and_tags(refused, toolchain, llama, tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    (folder / "tagged.yaml").write_text("include: written.yaml\ntask: tagged\ntag: some")
    members = "[choice, mmlu, {task: written, generation_kwargs: {num_beams: 2}}, some, gsm8k]"
    (folder / "group.yaml").write_text(f"group: mine\ntask: {members}")
    words = [llama.override, BACKEND, "generation.num_beams=2"]
    problem = problem_naming(refused(*words, f"evaluate.tasks={folder}/group.yaml"), "(num_beams=1)")
    assert re.findall(r"(\w+) \(num_beams=1\)", problem.cause) == ["tagged", "gsm8k"]
    assert not pipeline.plan([*words, f"evaluate.tasks={folder}/choice.yaml"]).obstacles


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        (
            "llama",
            ["limits.max_beam_width=4", "generation.num_beams=2"],
            {"key": "generation.num_beams", "value": 2, "limit": 4},
        ),
        ("llama", ["dtype=int4"], {"key": "dtype.weights", "value": "int4"}),
        ("llama", ["backend.options={kv_cache_config:0.8}"], {"fixes": [{"backend.options.kv_cache_config": None}]}),
        ("gpt2", [], {"value": "gpt2", "fixes": [{"backend": "trtllm"}]}),
        ("baichuan2_13b", [], {"value": "baichuan"}),
        ("qwen2", [], {"limit": 9}),
    ],
)
def test_its_own_rules(refused, family, name, overrides, expected):
    find_problem(refused("plan", family(name).override, BACKEND, *overrides), **expected)


def test_a_models_own_config_code_runs_only_when_trusted(cli, refused, toolchain, own_llama):
    (own_llama.path / "own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()")
    tiny.edit_json(own_llama.path / "config.json", auto_map={"AutoConfig": "own.Config"})
    words = [own_llama.override, BACKEND, "generation.max_new_tokens=1"]
    for command in ("plan", "run", "export"):
        problem = find_problem(refused(command, *words), key="model.trust_remote_code")
        assert {"model.trust_remote_code": True} in problem.fixes
    assert not Path("ran").exists()
    cli("run", *words, "model.trust_remote_code=true")
    assert Path("ran").exists()


@pytest.mark.parametrize("published", ["float16", "bfloat16", "float32"])
def test_the_dtype_is_the_published_one(refused, own_llama, published):
    tiny.edit_json(own_llama.path / "config.json", dtype=published)
    words = [own_llama.override, BACKEND, "hardware=l4"]
    assert pipeline.plan(words).settings["dtype.compute"] == published
    other = "bfloat16" if published == "float16" else "float16"
    find_problem(refused("plan", *words, f"dtype={other}"), key="dtype.compute", fixes=[{"dtype.compute": published}])


@pytest.mark.parametrize(("release", "named"), [("1.2.0", True), ("1.3.0rc20", True), ("1.3.0rc26", False)])
def test_the_sampler_is_named_only_where_the_default_ignores_seeds(toolchain, llama, release, named):
    toolchain.install(release)
    assert ("TRTLLMSampler" in pipeline.plan([llama.override, BACKEND]).commands["llm.yaml"]) == named
