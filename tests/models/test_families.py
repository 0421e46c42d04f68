"""Every family against transformers: logits and tokens, sharded and not."""

import numpy as np
import pytest

import pipeline
from tests import tiny
from tests.tiny import FAMILIES, PROMPTS, VOCAB

LONG = np.random.default_rng(0).integers(4, VOCAB - 9, 300).tolist()  # more than one chunk of prefill
CPU_BACKENDS = ["numba", "onnxruntime"]


def assert_matches(model, *overrides, beams=2):
    with pipeline.load(
        [model.override, f"limits.max_beam_width={beams}", "limits.max_batch_size=3", *overrides]
    ) as engine:
        (scored,) = engine.score([LONG], logits=True)
        greedy = engine.generate([*PROMPTS, LONG], max_new_tokens=12)
        searched = engine.generate(PROMPTS, max_new_tokens=12, num_beams=beams)
    np.testing.assert_allclose(scored.logits, model.logits(LONG)[:-1], atol=2e-3)
    for row in greedy:
        assert row.token_ids == model.generate(row.prompt_token_ids, 12)
    for row in searched:
        assert row.token_ids == model.generate(row.prompt_token_ids, 12, num_beams=beams)
    # A model that repeats itself, or whose beams add nothing, would prove little.
    assert len({token for row in greedy for token in row.token_ids}) > 15
    assert any(beam.token_ids != plain.token_ids for beam, plain in zip(searched, greedy, strict=False))
    return engine


@pytest.mark.parametrize("layout", ["tp1", "tp2pp2"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba.*(-tp1|llama-)|onnxruntime-llama-tp1")
def test_family_matches_its_reference(family, name, layout, backend):
    engine = assert_matches(family(name), f"backend={backend}", f"parallel={layout}")
    assert engine.world_size == {"tp1": 1, "tp2pp2": 4}[layout]


@pytest.mark.parametrize("layout", ["tp2", "pp2"])
@pytest.mark.parametrize("name", ["llama", "llama_tied", "gpt2"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba-llama-")
def test_two_ranks(family, name, layout, backend):
    assert_matches(family(name), f"backend={backend}", f"parallel={layout}")


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("llama", "parallel.tp=3"),
        ("llama", "parallel.tp=4"),
        ("llama", "parallel.pp=3"),
        ("chatglm2", "parallel.tp=3"),
        ("baichuan1_13b", "parallel.tp=4"),
    ],
)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba-llama.*tp=3")
def test_layouts_that_do_not_divide_evenly(family, name, override, backend):
    assert_matches(family(name), f"backend={backend}", override)


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (9, 3)])
@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_kv_heads_that_two_ranks_cannot_share_out(tmp_path, heads, kv_heads, backend):
    shape = {"hidden_size": 16 * heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    assert_matches(tiny.native(tmp_path, "llama", **shape), f"backend={backend}", "parallel=tp2")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: tiny.native(path, "llama", head_dim=10),
        lambda path: tiny.native(path, "gpt2", seed=1, n_embd=90, tie_word_embeddings=False),
        lambda path: tiny.baichuan(path, 1, 13, hidden_size=60),
        lambda path: tiny.chatglm(path, 2, head_size=12),
        lambda path: tiny.chatglm(path, 2, head_size=32),
    ],
)
@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_head_sizes_that_fill_no_vector_or_that_a_fused_operator_refuses(tmp_path, make, backend):
    assert_matches(make(tmp_path), f"backend={backend}")


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "n_inner": 70},
        {"scale_attn_weights": False, "activation_function": "gelu", "tie_word_embeddings": False, "n_head": 24},
    ],
)
@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_gpt2_fields_that_change_the_arithmetic(tmp_path, changes, backend):
    assert_matches(tiny.native(tmp_path, "gpt2", **changes), f"backend={backend}", "parallel=pp2")


SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 8,
        "beta_slow": 2,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
    },
]


def test_yarns_attn_factor_is_not_read_and_the_plan_says_so(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419, "rope_theta": 1e4}
    model = tiny.native(tmp_path, "qwen3", rope_parameters=rope | {"original_max_position_embeddings": 256})
    plan = pipeline.plan([model.override])
    assert plan.engine.model.rope.scaling.attention_factor == model.model.model.rotary_emb.attention_scaling
    assert all(part in plan.notes[0] for part in ("by 1.1386.", "scale by 1.", "is attention_factor"))


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba")
def test_rope_scaling_in_both_generations_of_config(tmp_path, scaling, backend):
    model = tiny.native(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 5000.0})
    newer = assert_matches(model, f"backend={backend}").plan.engine.model

    older = {("type" if key == "rope_type" else key): value for key, value in scaling.items()}
    tiny.edit_json(model.path / "config.json", rope_parameters=None, rope_scaling=older, rope_theta=5000)
    assert pipeline.plan([model.override]).engine.model == newer


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_two_threads_a_rank_share_one_pool(llama, backend):
    assert_matches(llama, f"backend={backend}", "parallel=tp2", "launch.threads=2")
