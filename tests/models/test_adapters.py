"""LoRA adapters, merged while converting and held to PEFT's own forward pass."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import load_reference
from pipeline.models.families import FAMILIES
from pipeline.models.parts import tensor_sources
from pipeline.models.published import open_weights
from tests import tiny

IDS = list(range(5, 45))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied and saved embeddings


def adapt(base, path, grow=0, **settings):
    model = copy.deepcopy(base.model)
    if grow:
        model.resize_token_embeddings(tiny.VOCAB + grow, mean_resizing=False)
    torch.manual_seed(0)  # PEFT draws one factor, which would otherwise depend on the tests that ran before
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    torch.manual_seed(1)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(path, save_embedding_layers=bool(grow) or "auto")
    tiny.edit_json(path / "adapter_config.json", base_model_name_or_path=str(base.path))
    return tiny.Tiny(path, adapted)


def engine_logits(*overrides):
    with pipeline.load([*overrides, "parallel=tp2"]) as engine:
        return engine.score([[*IDS, 0]], logits=True)[0].logits


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "alpha_pattern": {"v_proj": 11}}),
        ("llama", {"target_modules": ["o_proj", "up_proj"], "use_dora": True, "rank_pattern": {"o_proj": 2}}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"], "grow": 5}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "grow": 3}),
        ("llama_tied", {"target_modules": ["embed_tokens", "k_proj"], "bias": "all"}),
        ("llama_tied", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}),
        ("llama_tied", {"target_modules": ["k_proj"], "grow": 4}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
    ids=str,
)
@pytest.mark.long
def test_a_merged_adapter_matches_peft(family, tmp_path, name, settings):
    base = family(name)
    adapted = adapt(base, tmp_path / "adapter", **settings)
    expected = adapted.logits(IDS)
    assert np.abs(expected[:, : tiny.VOCAB] - base.logits(IDS)).max() > 0.1
    np.testing.assert_allclose(engine_logits(base.override, f"model.adapter={adapted.path}"), expected, atol=1e-3)


def unusual(name, **settings):
    return getattr(peft.tuners.lora.config, name)(**settings)


def merged_weights(base, adapter):
    plan = pipeline.plan([base.override, f"model.adapter={adapter}"])
    weights = open_weights(plan.source, plan.engine.checkpoint)
    return weights, tensor_sources(plan.engine.model, FAMILIES[plan.engine.model.family].naming(plan.engine.model))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", lambda: {"lora_bias": True, "use_rslora": True}),
        ("llama_tied", lambda: {"lora_bias": True, "bias": "all"}),
        ("llama", lambda: {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [7]}}),
        ("llama", lambda: {"trainable_token_indices": [tiny.VOCAB + 1, 5], "grow": 2}),
        ("llama_tied", lambda: {"trainable_token_indices": {"embed_tokens": [9, 5]}}),
        ("llama", lambda: {"velora_config": unusual("VeloraConfig")}),
        ("llama", lambda: {"monteclora_config": unusual("MontecloraConfig")}),
        (
            "llama",
            lambda: {
                "use_bdlora": unusual("BdLoraConfig", target_modules_bd_a=["q_"], target_modules_bd_b=["v_"], nblocks=2)
            },
        ),
    ],
)
def test_options_that_save_tensors_of_their_own_give_pefts_model(family, tmp_path, name, settings):
    base = family(name)
    adapted = adapt(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj"], **settings())
    expected = adapted.logits(IDS)
    request = ReferenceRequest(str(base.path), ["model.safetensors"], str(adapted.path), "", "float32", {})
    np.testing.assert_allclose(tiny.Tiny(None, load_reference(request)).logits(IDS), expected, atol=1e-4)

    weights, sources = merged_weights(base, adapted.path)
    ours = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(adapted.model.config)).eval()
    state = {source.name: torch.tensor(weights.read(part)) for part, source in sources.items()}
    ours.load_state_dict(state, assign=True)
    np.testing.assert_allclose(tiny.Tiny(None, ours).logits(IDS), expected, atol=1e-3)


def test_an_adapter_saved_from_inside_a_wrapper(llama, tmp_path):
    adapted = adapt(llama, tmp_path / "adapter", target_modules=["q_proj"])
    plain, sources = merged_weights(llama, adapted.path)
    expected = {part: plain.read(part) for part in sources}
    file = adapted.path / "adapter_model.safetensors"
    saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name.replace(".model.model.", ".model._orig_mod.model."): t for name, t in saved.items()}, file)
    weights, _ = merged_weights(llama, adapted.path)
    assert all(np.array_equal(weights.read(part), array) for part, array in expected.items())
    request = ReferenceRequest(str(llama.path), ["model.safetensors"], str(adapted.path), "", "float32", {})
    np.testing.assert_allclose(tiny.Tiny(None, load_reference(request)).logits(IDS), adapted.logits(IDS), atol=1e-4)


def test_an_adapter_given_as_the_model_is_recognised_and_evaluated(cli, llama, tmp_path):
    adapted = adapt(llama, tmp_path / "adapter", target_modules=["q_proj", "embed_tokens", "lm_head"], grow=2)
    outcome = cli(adapted.override, "generation.max_new_tokens=6")
    assert "is a LoRA adapter" in outcome.out
    assert outcome.result["metrics"]["top1_agreement"] == 1
    assert tuple(outcome.rows[0]["token_ids"]) == adapted.generate(outcome.rows[0]["prompt_token_ids"], 6)
    assert pipeline.plan([llama.override]).stages["convert"].action == "build"


def test_an_adapter_on_chatglms_packed_projection_is_evaluated(cli, family, tmp_path):
    peft.LoraConfig(r=2, target_modules=["query_key_value"], task_type="CAUSAL_LM").save_pretrained(tmp_path)
    tensors = {}
    for layer in range(3):
        module = f"base_model.model.transformer.encoder.layers.{layer}.self_attention.query_key_value"
        tensors |= {
            f"{module}.lora_A.weight": torch.randn(2, 96) / 9,
            f"{module}.lora_B.weight": torch.randn(160, 2) / 9,
        }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = family("chatglm2")
    outcome = cli(model.override, f"model.adapter={tmp_path}", "generation.max_new_tokens=6")
    assert outcome.result["metrics"]["top1_agreement"] == 1
    assert tuple(outcome.rows[0]["token_ids"]) != model.generate(outcome.rows[0]["prompt_token_ids"], 6)


def test_an_adapter_that_cannot_be_merged_is_refused(refusal, llama, family, tmp_path):
    adapted = adapt(llama, tmp_path / "adapter", target_modules=["q_proj"])
    config = adapted.path / "adapter_config.json"
    for other in ("gpt2", "qwen3"):
        assert "does not fit this model" in refusal(family(other).override, f"model.adapter={adapted.path}")
    assert "lacks adapter_config.json" in refusal(llama.override, f"model.adapter={llama.path}")
    tiny.edit_json(config, base_model_name_or_path="/gone/base")
    assert "Give the base as model.source" in refusal(adapted.override)
    for option, value in (("kasa_config", {"beta": 1}), ("arrow_config", {"top_k": 1}), ("init_lora_weights", "astra")):
        tiny.edit_json(config, **{option: value})
        assert option in refusal(llama.override, f"model.adapter={adapted.path}")
        tiny.edit_json(config, **{option: None})
    biased = adapt(llama, tmp_path / "biased", target_modules=["q_proj"], lora_bias=True)
    assert "lora_bias=true" in refusal(llama.override, f"model.adapter={biased.path}")
    tiny.edit_json(config, init_lora_weights="pissa")
    assert "pissa" in refusal(llama.override, f"model.adapter={adapted.path}")
    tiny.edit_json(config, peft_type="IA3")
    assert "IA3" in refusal(llama.override, f"model.adapter={adapted.path}")
