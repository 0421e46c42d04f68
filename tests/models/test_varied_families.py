"""The families that vary the decoder's blocks, and the mixtures of experts."""

import json
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import pipeline
from pipeline.models.sizes import model_sizes
from pipeline.spec.model import Rope
from tests import tiny
from tests.models.test_families import CPU_BACKENDS, LONG, assert_matches
from tests.tiny import VARIED

PAIRS = 8  # in a tiny model's head
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 3, PAIRS).tolist(),
    "long_factor": np.linspace(1, 40, PAIRS).tolist(),
}


SWITCH = 20


def longrope(path):
    model = tiny.native(path, "phi3", rope_scaling=dict(LONGROPE), original_max_position_embeddings=SWITCH)
    return tiny.respelt(model, rope_scaling=LONGROPE)


def assert_switches(model, *overrides):
    """In one batch, answers end before the switch, cross it, start at it and start beyond it."""
    prompts = [LONG[:length] for length in (4, SWITCH - 5, SWITCH, SWITCH + 1, 300)]
    with pipeline.load([model.override, "limits.max_beam_width=2", *overrides]) as engine:
        for prompt in prompts:
            (scored,) = engine.score([[*prompt, 9]], logits=True)
            np.testing.assert_allclose(scored.logits, model.logits(prompt), atol=2e-3)
        for beams in (1, 2):
            for row in engine.generate(prompts, max_new_tokens=10, num_beams=beams):
                assert row.token_ids == model.generate(row.prompt_token_ids, 10, num_beams=beams, use_cache=False)


def described(path, *overrides):
    return pipeline.plan([f"model={path}", "model.weights=random", "evaluate=none", *overrides]).engine.model


def converted(path):
    folder = pipeline.run([f"model={path}"], until="convert").stages["convert"].path
    return Path(folder, "rank0.safetensors").read_bytes()


def configured(family, tmp_path, name, **changes):
    config = json.loads((family(name).path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    return tmp_path


@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba-(gemma3$|mixtral)")
def test_family_matches_its_reference(family, name, backend):
    assert_matches(family(name), f"backend={backend}", "parallel=tp2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("gemma3", 1, 2), ("olmo2", 3, 1), ("qwen3_moe", 1, 3), ("gpt_oss", 1, 1)]
)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_other_layouts(family, name, tp, pp, backend):
    assert_matches(family(name), f"backend={backend}", f"parallel.tp={tp}", f"parallel.pp={pp}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("qwen3_moe", "int4"), ("gpt_oss", "int8"), ("gpt_neox", "int4")])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_quantized_models_pass_their_evaluation(cli, tmp_path, name, dtype, backend):
    model = VARIED[name](tmp_path, spread=0.06)
    result = cli(model.override, f"backend={backend}", f"dtype={dtype}", "parallel=tp2").result
    assert result["stages"]["evaluate"]["status"] == "done"
    assert result["metrics"]["max_logit_error"] > 1e-4


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_longrope_changes_its_factors_with_each_sequences_length(tmp_path, backend):
    assert_switches(longrope(tmp_path), f"backend={backend}", "parallel=pp2")


@pytest.mark.long
def test_answers_that_cross_longropes_switch_pass_their_evaluation(cli, tmp_path):
    lengths = (4, *range(SWITCH - 5, SWITCH + 2))
    (file := tmp_path / "prompts.txt").write_text("\n".join(("7%" * 20)[:n] for n in lengths))
    asked = [f"prompts.file={file}", "prompts.chat=false", "generation.max_new_tokens=10", "evaluate.speed=false"]
    outcome = cli(longrope(tmp_path / "model").override, *asked, "evaluate.max_prompts=8")
    spans = [(len(row["prompt_token_ids"]), len(row["token_ids"])) for row in outcome.rows]
    assert sum(prompt <= SWITCH < prompt + answer - 1 for prompt, answer in spans) >= 2
    assert outcome.result["metrics"]["max_logit_error"] < 2e-3
    assert outcome.result["metrics"]["compared_positions"] == sum(min(p - 1, 16) + a for p, a in spans)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gemma3", "gpt_neox"])
def test_tensors_under_their_names_in_memory_give_the_same_checkpoint(family, tmp_path, name):
    model = family(name)
    save_file({key: each.clone() for key, each in model.model.state_dict().items()}, tmp_path / "model.safetensors")
    tiny.save_tokenizer(configured(family, tmp_path, name))
    assert converted(tmp_path) == converted(model.path)


def test_yarn_is_read_as_transformers_reads_it(family, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    by_type = {"full_attention": yarn | {"truncate": None}, "sliding_attention": {"rope_theta": 1e4}}
    path = configured(family, tmp_path, "gemma3_text", rope_parameters=by_type, original_max_position_embeddings=8)
    assert (described(path).rope.scaling.original_positions, described(path).rope.scaling.truncate) == (64, False)


def test_gemma_3_has_two_rotary_tables_in_either_generation_of_config(family, tmp_path):
    older = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 3}
    path = configured(family, tmp_path, "gemma3_text", **older, rope_theta=1e6, rope_local_base_freq=1e4)
    assert described(path) == described(family("gemma3_text").path)
    assert [rope.theta for rope in described(path).ropes] == [1e4, 1e4, 1e6]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_plan_counts_total_and_active_parameters(cli, family, name):
    model = family(name).model
    total = model.num_parameters()
    in_experts = sum(each.numel() for key, each in model.named_parameters() if ".experts." in key)
    active = total - in_experts + in_experts * 2 // model.config.num_experts
    spec = described(family(name).path)
    assert (model_sizes(spec).total_weights, model_sizes(spec).active_weights) == (total, active)
    assert f"{total / 1e3:.3g}K parameters · {active / 1e3:.3g}K active (2 of" in cli("plan", family(name).override).out


@pytest.mark.parametrize(
    ("preset", "said"),
    [
        ("gemma3_27b", "27B parameters"),
        ("phi4", "14.7B parameters"),
        ("mixtral", "46.7B parameters · 12.9B active"),
        ("qwen3_30b_a3b", "30.5B parameters · 3.35B active"),
        ("gpt_oss_20b", "20.9B parameters · 4.19B active"),
    ],
)
def test_presets_have_the_published_sizes(cli, preset, said):
    assert said in cli("plan", f"model={preset}", "model.weights=random", "hardware=h200").out


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "layer_types", ["chunked_attention"] * 3),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma2", "hidden_activation", None),
        ("llama", "compression_config", {"format": "pack-quantized"}),
        ("llama", "quantization", {"bits": 4}),
        ("phi3", "attention_bias", True),
        ("gpt_neox", "num_key_value_heads", 2),
        ("granite", "final_logit_softcapping", 30.0),
        ("olmo2", "clip_qkv", 8.0),
        ("smollm3", "no_rope_layers", [1]),
        ("mixtral", "hidden_act", "gelu"),
        ("mixtral", "num_experts_per_tok", 5),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("llama", "rope_scaling", LONGROPE),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(family, tmp_path, name, field, value):
    with pytest.raises(pipeline.Refused, match=field):
        described(configured(family, tmp_path, name, **{field: value}))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("limits.max_batch_size=4", []),
        ("limits.max_batch_size=5", ["a step of more than 2 sequences reads all 4"]),
        ("limits.max_batch_size=4 dtype=int4", ["the experts are expanded"]),
        ("limits.max_batch_size=5 dtype=int4", ["every step reads all 4"]),
    ],
)
def test_the_plan_says_where_a_tensorrt_step_moves_more_than_the_chosen_experts(family, words, said):
    notes = pipeline.plan([family("mixtral").override, "hardware=l4", "evaluate=none", *words.split()]).notes
    about_experts = [note for note in notes if "experts" in note]
    assert all(each in note for each, note in zip(said, about_experts, strict=True))


def test_the_plan_says_what_a_tensorrt_step_copies(family, llama, tmp_path):
    def notes(model):
        return " ".join(pipeline.plan([model.override, "hardware=l4", "evaluate=none"]).notes)

    assert "copies the KV cache" in notes(tiny.native(tmp_path, "llama", head_dim=10))
    assert "copies" not in notes(llama)
    assert "copies the KV cache" not in notes(family("gpt_oss"))


def test_more_experts_than_can_be_listed_are_refused(family, tmp_path):
    with pytest.raises(pipeline.Refused, match="2,000,000,000 experts in each of 3 layers"):
        described(configured(family, tmp_path, "mixtral", num_local_experts=2 * 10**9))


def test_glm_4_is_known_by_its_vocabulary(family, tmp_path):
    model = described(configured(family, tmp_path, "chatglm2", padded_vocab_size=151_552, rope_ratio=500))
    assert (model.variant, model.rope) == ("glm4", Rope(5e6, 8, interleaved=True))


def test_glm_4_reads_its_tiktoken_vocabulary_and_its_template(cli, refusal, tmp_path):
    model = tiny.chatglm(tmp_path, 3, rope_ratio=4)
    tokens = [bytes([byte]) for byte in range(256)] + [b"ll", b"he", b"llo", b" w", b"12", b"34", "é".encode(), b"el"]
    (tmp_path / "tokenizer.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), i) for i, t in enumerate(tokens)))
    special = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]
    tiny.edit_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="ChatGLM4Tokenizer",
        added_tokens_decoder={264 + i: {"content": token, "special": True} for i, token in enumerate(special)},
        chat_template="[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}<|assistant|>",
    )
    asked = [model.override, "prompts.text=hello w1234é"]
    text = [257, 258, 259, 260, ord("3"), ord("4"), 262]  # digits go in threes
    assert list(pipeline.plan([*asked, "prompts.chat=false"]).prompts[0].token_ids) == [265, 266, *text]
    assert list(pipeline.plan(asked).prompts[0].token_ids) == [265, 266, 267, ord("\n"), *text, 268]
    (tmp_path / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    assert "lines of base64 and a rank" in refusal("plan", *asked)
