"""Adapters whose names or layout differ from those in their base's files, held to PEFT's own forward pass."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.models.merged import write_merged
from pipeline.store.digests import key_fields
from tests import tiny
from tests.evaluation import test_layers
from tests.models.test_adapters import IDS, adapt, engine_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied and saved embeddings

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": [GATE_UP, DOWN]}
CASES = {
    "qwen3_moe-all": ("qwen3_moe", {"target_modules": "all-linear"}),
    "qwen3_moe-seven": ("qwen3_moe", {"target_modules": SEVEN}),
    "qwen3_moe-gate_up": ("qwen3_moe", {"target_modules": [], "target_parameters": [GATE_UP], "use_rslora": True}),
    "mixtral-all": ("mixtral", {"target_modules": "all-linear"}),
    "mixtral-by_layer": (
        "mixtral",
        {
            "target_modules": [],
            "target_parameters": [DOWN, f"1.{GATE_UP}", "gate.weight"],
            "rank_pattern": {"down_proj": 2},
            "alpha_pattern": {"gate.weight": 3, "gate_up_proj": 11},
        },
    ),
    "gpt_oss-both": ("gpt_oss", ON_EXPERTS),
    "gpt_oss-down": ("gpt_oss", {"target_modules": [], "target_parameters": [DOWN, "router.weight"]}),
    "gpt2-square": ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight", "c_attn.weight"]}),
    "gemma3-tower": ("gemma3", {"target_modules": ["q_proj", "v_proj"]}),
    "gemma3-grown": ("gemma3", {"target_modules": ["k_proj"], "modules_to_save": ["multi_modal_projector"], "grow": 3}),
    "gpt_neox-head": ("gpt_neox", {"target_modules": ["lm_head", "query_key_value"], "use_dora": True}),
}


def merged_model(base, adapter, path):
    """Returns transformers' reading of the folder that an export writes."""
    plan = pipeline.plan([base.override, f"model.adapter={adapter}"])
    write_merged(plan.source, plan.engine.checkpoint, path)
    return tiny.Tiny(path, transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager"))


def rename(file, change):
    save_file({change(name): tensor.clone() for name, tensor in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("case", CASES)
def test_the_merged_weights_are_pefts(family, tmp_path, case):
    name, settings = CASES[case]
    base = family(name)
    adapted = adapt(base, tmp_path / "adapter", **settings)
    expected = adapted.logits(IDS)
    assert np.abs(expected[:, : tiny.VOCAB] - base.logits(IDS)).max() > 0.1
    ours = merged_model(base, adapted.path, tmp_path / "merged")
    np.testing.assert_allclose(ours.logits(IDS), expected, atol=1e-3)
    if name == "gemma3":
        theirs = adapted.model.merge_and_unload().model
        for module in ("vision_tower", "multi_modal_projector"):
            states = (getattr(model, module).state_dict() for model in (ours.model.model, theirs))
            torch.testing.assert_close(*states)


@pytest.mark.parametrize(("case", "is_keyed"), [("gpt2-square", True), ("gpt_neox-head", False)])
def test_only_an_adapter_of_parameters_marks_the_checkpoints_key(family, tmp_path, case, is_keyed):
    name, settings = CASES[case]
    adapted = adapt(family(name), tmp_path / "adapter", **settings)
    plan = pipeline.plan([family(name).override, f"model.adapter={adapted.path}"])
    assert ("adapts_parameters" in key_fields(plan.engine.checkpoint)) == is_keyed


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen3_moe-seven", "mixtral-all", "gpt_oss-both", "gemma3-tower"])
def test_the_default_command_gives_pefts_tokens_on_two_ranks(cli, family, tmp_path, case):
    name, settings = CASES[case]
    adapted = adapt(family(name), tmp_path / "adapter", **settings)
    outcome = cli(adapted.override, "parallel=tp2", "generation.max_new_tokens=6", "evaluate.speed=false")
    assert outcome.result["metrics"]["top1_agreement"] == 1
    assert outcome.result["metrics"]["kl"] < 1e-6
    assert tuple(outcome.rows[0]["token_ids"]) == adapted.generate(outcome.rows[0]["prompt_token_ids"], 6)


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen3_moe-gate_up", "mixtral-by_layer", "gpt_oss-both", "gemma3-tower"])
def test_the_reference_applies_them_a_layer_at_a_time(family, tmp_path, case):
    name, settings = CASES[case]
    adapted = adapt(family(name), tmp_path / "adapter", **settings)
    logits = test_layers.layered_logits(family(name), f"model.adapter={adapted.path}")
    np.testing.assert_allclose(logits, adapted.logits(test_layers.IDS), atol=1e-4)


def test_gemmas_adapter_under_the_published_names_fits_a_base_saved_under_the_others(family, tmp_path):
    base = family("gemma3")
    adapted = adapt(base, tmp_path / "adapter", target_modules=["q_proj"])
    rename(
        adapted.path / "adapter_model.safetensors",
        lambda name: name.replace(".model.language_model.", ".language_model.model."),
    )
    resaved = tiny.Tiny(shutil.copytree(base.path, tmp_path / "base"), base.model)
    rename(
        resaved.path / "model.safetensors", lambda name: name.replace("language_model.model", "model.language_model")
    )
    ours = merged_model(resaved, adapted.path, tmp_path / "merged")
    np.testing.assert_allclose(ours.logits(IDS), adapted.logits(IDS), atol=1e-3)


@pytest.mark.long
def test_an_adapter_for_each_expert_fits_a_base_with_stacked_experts(cli, family, tmp_path):
    """Under transformers 4 each expert's matrices were modules. PEFT converts such an adapter as it loads it."""
    base = family("mixtral")
    base.model.save_pretrained(shutil.copytree(base.path, tmp_path / "base"), save_original_format=False)
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    torch.manual_seed(0)
    factors = {}
    for name, weight in load_file(base.path / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(2, weight.shape[1]) / 5
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 2) / 5
    save_file(factors, tmp_path / "adapter" / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base.path), tmp_path / "adapter"
    )
    expected = tiny.Tiny(None, theirs).logits(IDS)
    assert np.abs(expected - base.logits(IDS)).max() > 0.1
    words = [f"model={tmp_path / 'base'}", f"model.adapter={tmp_path / 'adapter'}"]
    np.testing.assert_allclose(engine_logits(*words), expected, atol=1e-3)
    assert cli(*words, "generation.max_new_tokens=4", "evaluate.speed=false").result["metrics"]["kl"] < 1e-6


@pytest.mark.parametrize(
    ("name", "version", "is_refused"),
    [
        ("mixtral", "0.18.1", True),
        ("gpt_oss", "0.18.1", False),
        ("gpt_oss", "0.19.0", True),
        ("mixtral", "0.19.1", False),
    ],
)
def test_square_experts_from_a_release_that_transposed_them_are_refused(cli, tmp_path, name, version, is_refused):
    """Their shapes fit either way, so only the release tells."""
    base = tiny.VARIED[name](tmp_path / "base", intermediate_size=96, num_hidden_layers=1)
    adapted = adapt(base, tmp_path / "adapter", target_modules=[], target_parameters=[DOWN])
    tiny.edit_json(adapted.path / "adapter_config.json", peft_version=version)
    outcome = cli("plan", adapted.override, code=2 if is_refused else 0)
    assert ("transposed" in outcome.err) == is_refused


def test_what_cannot_be_merged_into_experts_is_refused_by_name(refusal, family, tmp_path):
    base = family("gpt_oss")
    on_a_bias = adapt(base, tmp_path / "bias", target_modules=[], target_parameters=[DOWN, f"{GATE_UP}_bias"])
    assert "gate_up_proj_bias" in refusal("plan", on_a_bias.override)
    whole = adapt(base, tmp_path / "whole", target_modules=["q_proj"], modules_to_save=["experts"])
    assert "experts.down_proj" in refusal("plan", whole.override)


def test_a_misfit_is_not_sent_to_the_base_that_was_given(refusal, llama, family, tmp_path):
    adapted = adapt(llama, tmp_path / "adapter", target_modules=["q_proj"])
    assert f"trained on {llama.path}" in refusal("plan", family("qwen3").override, f"model.adapter={adapted.path}")
    rename(adapted.path / "adapter_model.safetensors", lambda name: name.replace("q_proj", "qkv_proj"))
    said = refusal("plan", llama.override, f"model.adapter={adapted.path}")
    assert "qkv_proj" in said
    assert "trained on" not in said
