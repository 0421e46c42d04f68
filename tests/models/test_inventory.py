"""The sizes of architectures that our decoder lacks, against transformers' own tiny models and their caches."""

import json
import re
import sys

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.backends.published import preset_config
from pipeline.config.schema import ModelSettings
from pipeline.errors import Failed
from pipeline.models.inventory import meta_device
from pipeline.models.loaded_weights import loaded_weight_bytes
from pipeline.models.resolve import resolve_model
from pipeline.models.sharding import shards
from pipeline.models.sizes import RankSizes, model_sizes
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from tests import tiny_others
from tests.conftest import command
from tests.problems import problems_of
from tests.tiny import edit_json

pytestmark = pytest.mark.long

ON_VLLM = ["backend=vllm", "hardware=h200"]
BASE = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "pad_token_id": 0}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
LATENT = BASE | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 32, "first_k_dense_replace": 1}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "n_group": 1, "topk_group": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA4 = BASE | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "num_kv_shared_layers": 2}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 256}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
LLAMA4 = BASE | {"head_dim": 16, "intermediate_size_mlp": 128, "attention_chunk_size": 8}
LLAMA4 |= {"num_local_experts": 4, "interleave_moe_layer_step": 2}
CONFIGS = {
    "deepseek_v3": LATENT,
    "gemma4_text": GEMMA4,
    "llama4_text": LLAMA4,
    "gpt_bigcode": {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "mamba": {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
}


def saved(path, model_type):
    """Saves a tiny model, and returns it."""
    if model_type == "nemotron_h":
        return tiny_others.nemotron_h(path, hybrid_override_pattern="M*E-", moe_latent_size=32).model
    if model_type in tiny_others.OTHERS:
        return tiny_others.OTHERS[model_type](path).model
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(path)
    return model


def bare(path, config):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    return path


def sizes_of(path):
    return model_sizes(resolve_model(ModelSettings(source=str(path)), Findings(), converted=False).spec)


def cache_after(model, num_tokens):
    """Returns the tensors that each layer of transformers' cache holds after so many tokens, by attribute."""
    with torch.no_grad():
        output = model(input_ids=torch.arange(3, 3 + num_tokens)[None], use_cache=True)
    cache = getattr(output, "past_key_values", None) or output.cache_params
    layers = []
    for layer in cache.layers:
        held = {name: getattr(layer, name, None) for name in ("keys", "values", "conv_states", "recurrent_states")}
        held = {name: value.get(0) if isinstance(value, dict) else value for name, value in held.items()}
        layers.append({name: value for name, value in held.items() if torch.is_tensor(value) and value.numel()})
    return layers


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "nemotron_h", *CONFIGS])
def test_headers_and_a_bare_config_both_give_transformers_weights_and_cache(tmp_path, monkeypatch, model_type):
    if int(transformers.__version__.partition(".")[0]) < 5:
        pytest.skip("each model has a cache class of its own in transformers 4")
    model = saved(tmp_path / "whole", model_type)
    from_config = sizes_of(bare(tmp_path / "bare", json.loads((tmp_path / "whole/config.json").read_text())))
    monkeypatch.setattr(meta_device, "meta_model", lambda _: pytest.fail("the headers should suffice"))
    from_headers = sizes_of(tmp_path / "whole")

    routed = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    chosen = {"llama4_text": 1}.get(model_type, 2)
    cache = cache_after(model, 20)
    assert pipeline.plan([f"model={tmp_path / 'whole'}", *ON_VLLM]).forecast
    for sizes in (from_config, from_headers):
        assert not sizes.is_guess
        # The files also hold the routers' biases, which transformers keeps as buffers.
        assert sizes.total_weights == pytest.approx(model.num_parameters(), abs=16)
        assert sizes.total_weights - sizes.active_weights == routed * (4 - chosen) // 4
        for layer, held in zip(sizes.layers, cache + [{}] * sizes.num_layers, strict=False):
            kept_tokens = layer.window - 1 if layer.window else 20
            assert layer.kv_values * kept_tokens == sum(
                held[name].numel() for name in ("keys", "values") if name in held
            )
            assert layer.state_bytes == state_bytes(model, held)


def state_bytes(model, held):
    """Returns the bytes that vLLM takes for a layer's state. It keeps one input fewer than transformers does."""
    if "conv_states" not in held:
        return 0
    is_float32 = getattr(model.config, "mamba_ssm_cache_dtype", None) == "float32"
    return 2 * held["conv_states"][..., 1:].numel() + (4 if is_float32 else 2) * held["recurrent_states"].numel()


def test_a_compressed_cache_grows_by_a_share_of_an_entry_beyond_its_window(tmp_path):
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no deepseek_v4")
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
    config |= {"head_dim": 512, "index_head_dim": 128, "sliding_window": 128}
    sizes = sizes_of(bare(tmp_path, config))
    last_rank = RankSizes(sizes, shards(sizes, Layout(tp=8))[-1])
    assert last_rank.kv_values_by_window == {128: 3 * 512, None: (512 + 128) // 4 + 512 // 128}


def test_a_vision_tower_is_counted_and_layers_that_predict_ahead_are_not(tmp_path):
    model = saved(tmp_path, "qwen3_5")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["mtp.layers.0.mlp.up_proj.weight"] = torch.zeros(512, 128)
    tensors["model.language_model.layers.2.mlp.up_proj.weight"] = torch.zeros(512, 128)
    save_file(tensors, tmp_path / "model.safetensors")
    sizes = sizes_of(tmp_path)
    assert sizes.total_weights == model.num_parameters()
    assert [tensor.weights for tensor in sizes.first_stage if tensor.kind == "encoder"] == [
        model.model.visual.num_parameters()
    ]


def zeros(dtype, *shape):
    return torch.zeros(shape, dtype=torch.uint8).to(dtype)


FP8 = torch.float8_e4m3fn
INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32}}
NVFP4_LAYERS = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for layer in range(4)}
# Each has the config, the modules that it quantizes, and a module's tensors in the files, given its rows and columns.
SCHEMES = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [8, 8], "modules_to_not_convert": ["model.layers.*.self_attn"]},
        r".*mlp.*_proj",
        lambda n, k: {"weight": zeros(FP8, n, k), "weight_scale_inv": zeros(torch.float32, n // 8, k // 8)},
    ),
    "int4": (
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": INT4}}
        | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"]},
        r".*\.experts\..*",
        lambda n, k: {
            "weight_packed": zeros(torch.int32, n, k // 8),
            "weight_scale": zeros(torch.bfloat16, n, k // 32),
        },
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": NVFP4_LAYERS | {"lm_head": {"quant_algo": "NVFP4"}}},
        r".*\.experts\..*|lm_head",
        lambda n, k: {"weight": zeros(torch.uint8, n, k // 2), "weight_scale": zeros(FP8, n, k // 16)},
    ),
}


@pytest.mark.parametrize("precision", SCHEMES)
def test_quantized_weights_take_the_bytes_that_their_files_do(tmp_path, precision):
    scheme, quantized, pack = SCHEMES[precision]
    whole = tmp_path / "whole"
    model = saved(whole, "deepseek_v3")
    tensors = {}
    for name, tensor in load_file(whole / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if re.fullmatch(quantized, module):
            tensors |= {f"{module}.{suffix}": part for suffix, part in pack(*tensor.shape).items()}
        else:
            tensors[name] = tensor.bfloat16()
    save_file(tensors, whole / "model.safetensors")
    edit_json(whole / "config.json", quantization_config=scheme, dtype="bfloat16")
    config = json.loads((whole / "config.json").read_text())

    for path in (whole, bare(tmp_path / "bare", config)):
        plan = pipeline.plan([f"model={path}", *ON_VLLM])
        assert plan.engine.precision == precision
        assert plan.sizes.parameters == pytest.approx(model.num_parameters(), abs=16)
        assert plan.sizes.weight_bytes == pytest.approx(sum(tensor.nbytes for tensor in tensors.values()), abs=32)


def test_expert_parallelism_gives_a_rank_whole_experts(tmp_path):
    config = LATENT | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 5}
    engine = pipeline.plan([f"model={bare(tmp_path, config)}", *ON_VLLM]).engine

    def rank_bytes(layout):
        split = msgspec.structs.replace(engine, checkpoint=msgspec.structs.replace(engine.checkpoint, parallel=layout))
        return loaded_weight_bytes(split, shards(engine.model, layout)[0])

    expert_bytes = 3 * 2 * 3 * 64 * 32  # in three layers, at two bytes a weight
    assert rank_bytes(Layout(tp=2, ep=2)) - rank_bytes(Layout(tp=2)) == (3 - 2.5) * expert_bytes
    assert rank_bytes(Layout(tp=2, ep=8)) - rank_bytes(Layout(tp=2)) == (1 - 2.5) * expert_bytes


# The counts are those that the publishers give, in billions.
@pytest.mark.parametrize(
    ("preset", "parameters", "precision"),
    [
        ("deepseek_v3", 671, "fp8"),
        ("deepseek_v4_flash", 284, "mxfp4"),
        ("llama4_maverick", 400, "bfloat16"),
        ("nemotron3_super_fp8", 120, "fp8"),
        ("qwen3_5_35b_a3b", 35, "bfloat16"),
        ("gpt_oss_120b", 117, "mxfp4"),
    ],
)
def test_a_preset_has_its_publishers_size(cli, preset, parameters, precision):
    if not hasattr(transformers, "DeepseekV4ForCausalLM"):
        pytest.skip(f"transformers {transformers.__version__} lacks the current models")
    words = [f"model={preset}", "model.weights=random", *ON_VLLM, "parallel=tp8"]
    printed = cli("plan", *words, "--json").out
    assert json.loads(printed)["sizes"]["parameters"] == pytest.approx(parameters * 1e9, rel=0.02)
    assert len(printed) < 50_000
    assert pipeline.plan(words).engine.precision == precision


@pytest.mark.parametrize(
    ("preset", "architecture"),
    [
        ("qwen2_7b", "Qwen2ForCausalLM"),
        ("qwen3_8b", "Qwen3ForCausalLM"),
        ("gemma3_27b", "Gemma3ForConditionalGeneration"),
        ("minimax_m2_7", "MiniMaxM2ForCausalLM"),
    ],
)
def test_a_presets_shape_names_its_own_architecture_to_the_engine(preset, architecture):
    plan = pipeline.plan([f"model={preset}", "model.weights=random", *ON_VLLM, "parallel=tp4"])
    assert preset_config(plan)["architectures"] == [architecture]


KIMI_K2 = {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "torch_dtype": "bfloat16"}
KIMI_K2 |= {"vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384, "first_k_dense_replace": 1}
KIMI_K2 |= {"num_key_value_heads": 64, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def test_a_bare_config_plans_by_an_equivalent_architecture_and_never_runs_its_code(cli, refused, tmp_path):
    path = bare(tmp_path / "kimi", KIMI_K2 | {"auto_map": {"AutoConfig": "own.Config"}})
    (path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    words = [f"model={path}/config.json", *ON_VLLM, "model.trust_remote_code=true"]
    shown = " ".join(cli("plan", *words, "parallel=tp8").out.split())
    assert "1.03T parameters" in shown
    assert "vllm · fp8" in shown
    assert not (tmp_path / "ran").exists()
    assert any(problem.limit for problem in refused("plan", *words, "parallel=tp4"))
    assert any("model.safetensors" in problem.sentence() for problem in refused("run", *words, "parallel=tp8"))


UNKNOWN = {"model_type": "new", "architectures": ["DeepseekV3ForCausalLM"], "max_position_embeddings": 4096}
UNKNOWN |= {"vocab_size": 100_000, "hidden_size": 8192, "num_hidden_layers": 100, "num_attention_heads": 64}
UNKNOWN |= {"intermediate_size": 30_001, "num_experts": 8, "num_experts_per_tok": 2, "hyper_size": 4}


def test_a_guess_is_marked_has_a_wide_range_and_refuses_nothing(cli, tmp_path):
    words = [f"model={bare(tmp_path / 'new', UNKNOWN)}", *ON_VLLM, "parallel=tp2", "limits.kv_cache_tokens=100000"]
    plan = pipeline.plan(words)
    assert plan.sizes.is_guess
    assert plan.ranks[0].memory.weights > plan.device.memory
    assert plan.forecast.tpot_ms.high > 2.5 * plan.forecast.tpot_ms.expected
    assert "GUESSED SIZES" in cli("plan", *words).out


def test_without_torch_the_sizes_are_a_guess(tmp_path, monkeypatch):
    monkeypatch.setattr(meta_device, "installed_version", lambda name: None)
    config = UNKNOWN | {"model_type": "deepseek_v3", "hyper_size": None}
    assert sizes_of(bare(tmp_path, config)).is_guess
    del config["hidden_size"]
    assert any("hidden_size" in each.sentence() for each in problems_of(sizes_of, bare(tmp_path, config)))


def test_a_failure_is_not_remembered(tmp_path, monkeypatch):
    def crash(config_json):
        raise Failed("transformers was killed by signal 9")

    path = bare(tmp_path, LATENT | {"model_type": "deepseek_v3", "vocab_size": 257})
    with monkeypatch.context() as crashing:
        crashing.setattr(meta_device, "build_in_child", crash)
        assert sizes_of(path).is_guess
    assert not sizes_of(path).is_guess


def test_a_child_builds_the_model_once_and_planning_imports_no_torch(tmp_path):
    path = bare(tmp_path / "model", LATENT | {"model_type": "deepseek_v3", "vocab_size": 258})
    plan = f"assert not pipeline.plan({[f'model={path}', *ON_VLLM]}).sizes.is_guess; assert 'torch' not in sys.modules"
    command(f"import sys, pipeline; {plan}", executable=(sys.executable, "-c"))
    without_child = "import pipeline.models.inventory.meta_device as meta; del meta.build_in_child"
    command(f"import sys, pipeline; {without_child}; {plan}", executable=(sys.executable, "-c"))
