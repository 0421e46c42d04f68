"""The converted checkpoint, read with the safetensors library and held to TensorRT-LLM's layout."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline


def convert(model, *overrides):
    folder = Path(pipeline.run([model.override, *overrides], until="convert").stages["convert"].path)
    ranks = [load_file(path) for path in sorted(folder.glob("rank*.safetensors"))]
    return json.loads((folder / "config.json").read_text()), ranks


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_llama_at_tp2_pp2(llama, dtype):
    config, ranks = convert(llama, "parallel=tp2pp2", f"dtype={dtype}")
    state = {name: tensor.to(getattr(torch, dtype)) for name, tensor in llama.model.state_dict().items()}
    assert config["mapping"] == {"world_size": 4, "tp_size": 2, "pp_size": 2, "gpus_per_node": 8}
    assert (config["architecture"], config["dtype"], config["num_key_value_heads"]) == ("LlamaForCausalLM", dtype, 2)

    def last(name):
        return state[f"model.layers.2.{name}.weight"]

    expected = {
        "transformer.layers.0.input_layernorm": last("input_layernorm"),
        "transformer.layers.0.attention.qkv": torch.cat([last(f"self_attn.{x}_proj").chunk(2)[1] for x in "qkv"]),
        "transformer.layers.0.attention.dense": last("self_attn.o_proj")[:, 48:],
        "transformer.layers.0.post_layernorm": last("post_attention_layernorm"),
        "transformer.layers.0.mlp.fc": last("mlp.gate_proj")[50:],
        "transformer.layers.0.mlp.gate": last("mlp.up_proj")[50:],
        "transformer.layers.0.mlp.proj": last("mlp.down_proj")[:, 50:],
        "transformer.ln_f": state["model.norm.weight"],
        "lm_head": torch.nn.functional.pad(state["lm_head.weight"][166:], (0, 0, 0, 1)),
    }
    torch.testing.assert_close(ranks[3], {f"{name}.weight": t for name, t in expected.items()}, rtol=0, atol=0)
    assert torch.equal(ranks[1]["transformer.vocab_embedding.weight"], state["model.embed_tokens.weight"])
    assert "lm_head.weight" not in ranks[1]


def test_more_ranks_than_kv_heads_repeat_each_head(llama):
    config, ranks = convert(llama, "parallel.tp=6")
    keys = llama.model.state_dict()["model.layers.0.self_attn.k_proj.weight"].chunk(2)
    for rank, tensors in enumerate(ranks):
        assert torch.equal(tensors["transformer.layers.0.attention.qkv.weight"][16:32], keys[rank // 3])
    assert [shard["mlp"] for shard in config["shards"]][3:5] == [[51, 68], [68, 84]]


def test_gpt2_is_transposed_with_whole_closing_biases_and_a_head(family):
    model = family("gpt2")
    config, ranks = convert(model, "parallel=tp2")
    state = model.model.transformer.state_dict()
    assert torch.equal(ranks[1]["transformer.layers.1.mlp.fc.weight"], state["h.1.mlp.c_fc.weight"].T[192:])
    assert torch.equal(ranks[1]["transformer.layers.1.mlp.proj.bias"], state["h.1.mlp.c_proj.bias"])
    assert torch.equal(ranks[0]["lm_head.weight"], state["wte.weight"][:166])
    assert "shards" not in config


def test_chatglm_has_its_mlp_halves_swapped(family):
    model = family("chatglm2")
    config, ranks = convert(model, "parallel=tp2")
    activated, other = model.model.state_dict()["model.layers.0.mlp.gate_up_proj.weight"].chunk(2)
    assert torch.equal(ranks[0]["transformer.layers.0.mlp.fc.weight"], torch.cat([other[:50], activated[:50]]))
    assert (config["hidden_act"], config["position_embedding_type"]) == ("swiglu", "rope_gptj")


def test_a_weight_too_large_for_float16_fails_by_name(cli, own_llama):
    state = load_file(own_llama.path / "model.safetensors")
    state["model.norm.weight"] = state["model.norm.weight"] * 1e6
    save_file({name: tensor.clone() for name, tensor in state.items()}, own_llama.path / "model.safetensors")
    assert "ln_f.weight has values beyond float16" in cli("convert", own_llama.override, "dtype=fp16", code=1).err
