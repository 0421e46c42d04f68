"""Tiny random models, saved as their families publish them, each with the transformers model that it equals."""

import io
import json
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

VOCAB = 331  # a prime, so no tp divides it
BOS, EOS, END_OF_TURN = 1, 2, 3
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog sleeps on.",
    "Hello, world! What is the capital of France? Write a story about the sea.",
    "An engine turns a checkpoint into tokens, one step at a time, on 2 or 4 ranks.",
    "user assistant system [Round 1] 问： 答： 你好",
] * 10
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROMPTS = ["Hello, world!", "The quick brown fox jumps over the lazy dog, and the dog sleeps on.", "W", "An engine"]

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}


@dataclass
class Tiny:
    path: Path
    model: transformers.PreTrainedModel

    @property
    def override(self):
        return f"model={self.path}"

    def logits(self, ids):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()

    def generate(self, ids, max_new_tokens, **settings):
        ids = torch.tensor([list(ids)])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **settings
        )
        return tuple(output[0, ids.shape[1] :].tolist())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def _bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 1,
        special_tokens=["<|endoftext|>", "<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer.to_str()


def save_tokenizer(path, **config):
    (path / "tokenizer.json").write_text(_bpe())
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (path / "tokenizer_config.json").write_text(json.dumps(usual | config))


@cache
def sentencepiece_model():
    """With room after its pieces for ChatGLM3's nine special tokens."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=written,
        model_type="bpe",
        vocab_size=VOCAB - 9,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return written.getvalue()


def _randomised(config, seed, spread=0.18):
    """transformers' own initialisation gives zero biases, unit norms and one token repeated for ever."""
    torch.manual_seed(seed)
    # transformers 5.17 drops Gemma 2's cap unless attention is eager, and has gpt-oss's limit built in.
    how = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **how).eval()
    if config.model_type == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(config, "swiglu_limit", 7.0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, spread)
            else:
                weight.normal_(0 if name.endswith("bias") or "gemma" in config.model_type else 1, 0.2)
    return model


def _for_this_release(settings):
    """The tests also run under transformers 4, which has no rope_parameters and scales GPT-2 only when eager."""
    if not transformers.__version__.startswith("4."):
        return settings
    settings = settings | {"attn_implementation": "eager"}
    if rope := dict(settings.pop("rope_parameters", {})):
        settings |= {"rope_theta": rope.pop("rope_theta", 1e4), "rope_scaling": rope or None}
    return settings


def native(path, model_type, seed=0, spread=0.18, **changes):
    if model_type == "gpt2":
        shape = {"vocab_size": VOCAB, "n_embd": 96, "n_layer": 3, "n_head": 6, "bos_token_id": BOS, "eos_token_id": EOS}
    else:
        shape = SHAPE
    model = _randomised(
        transformers.AutoConfig.for_model(model_type, **_for_this_release(shape | changes)), seed, spread
    )
    model.save_pretrained(path)
    save_tokenizer(path)
    return Tiny(path, model)


def respelt(tiny, *absent, **fields):
    """With config.json as transformers 4 wrote it, which is how these models are published."""
    path = tiny.path / "config.json"
    kept = {k: v for k, v in json.loads(path.read_text()).items() if k not in ("rope_parameters", *absent)}
    path.write_text(json.dumps(kept | fields))
    return tiny


def gemma3(path, **changes):
    """With a vision tower, and a text_config that leaves out whatever it can."""
    text = SHAPE | {"head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 24, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=deepcopy(text),
        vision_config=vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        eos_token_id=EOS,
    )
    model = _randomised(config, 0, **changes)
    model.get_input_embeddings().weight.data /= 6  # or the tied head would only repeat its input
    model.save_pretrained(path)
    save_tokenizer(path)
    return respelt(Tiny(path, model), text_config=text | {"model_type": "gemma3_text"})


def gpt_neox(path, **changes):
    """Pythia's files also hold each layer's masks and frequencies."""
    tiny = respelt(native(path, "gpt_neox", num_key_value_heads=6, **changes), "num_key_value_heads", rotary_pct=0.25)
    buffers = ("bias", "masked_bias", "rotary_emb.inv_freq")
    extra = {f"gpt_neox.layers.{i}.attention.{name}": torch.ones(2) for i in range(3) for name in buffers}
    state = {name.replace("lm_head", "embed_out"): tensor for name, tensor in tiny.model.state_dict().items()}
    save_file(state | extra, path / "model.safetensors")
    return tiny


def _publish(path, config, state, tokenizer_config):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (path / "tokenizer.model").write_bytes(sentencepiece_model())
    for name in ("modeling_baichuan.py", "modeling_chatglm.py", "tokenization_baichuan.py"):
        (path / name).write_text("raise SystemExit('remote code ran')")
    names = sorted(state)
    shards = {f"pytorch_model-0000{i + 1}-of-00002.bin": names[i::2] for i in range(2)}
    for file, held in shards.items():
        torch.save({name: state[name].clone() for name in held}, path / file)
    weight_map = {name: file for file, held in shards.items() for name in held}
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _pack_qkv(state, packed):
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("self_attn.q_proj", packed)] = torch.cat(parts)


def _alibi(model, args, kwargs):
    ids = kwargs["input_ids"]
    length = ids.shape[1]
    bias = build_alibi_tensor(torch.ones(1, length), model.config.num_attention_heads, torch.float32)
    mask = bias + torch.full((length, length), -torch.inf).triu(1)
    return args, kwargs | {"position_ids": torch.zeros_like(ids), "attention_mask": mask.expand(len(ids), -1, -1, -1)}


def baichuan(path, version, size, **changes):
    shape = SHAPE | {"num_key_value_heads": 6} | changes
    model = _randomised(transformers.LlamaConfig(**shape), 0)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    _pack_qkv(state, "self_attn.W_pack")
    config = {name: value for name, value in shape.items() if name != "num_key_value_heads"} | {
        "model_type": "baichuan",
        "architectures": ["BaichuanForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM"},
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    if version == 2:
        config["z_loss_weight"] = 0
        model.lm_head.weight.data /= model.lm_head.weight.data.norm(dim=1, keepdim=True)
    if size == 13:
        config["model_max_length"] = config.pop("max_position_embeddings")
        model.register_forward_pre_hook(_alibi, with_kwargs=True)
        model.generation_config.use_cache = False
    remote = {"AutoTokenizer": ["tokenization_baichuan.BaichuanTokenizer", None]}
    _publish(path, config, state, {"auto_map": remote, "add_bos_token": False, "tokenizer_class": "BaichuanTokenizer"})
    (path / "generation_config.json").write_text('{"user_token_id": 195, "assistant_token_id": 196, "eos_token_id": 2}')
    return Tiny(path, model)


def chatglm(path, version, rope_ratio=1, head_size=16):
    rope = {"rope_type": "linear", "factor": float(rope_ratio)} if version == 2 else {"rope_theta": 1e4 * rope_ratio}
    settings = transformers.GlmConfig(
        **SHAPE, head_dim=head_size, rms_norm_eps=1e-5, **_for_this_release({"rope_parameters": rope})
    )
    model = _randomised(settings, 0)
    if version == 3:
        model.generation_config.eos_token_id = [EOS, VOCAB - 3, VOCAB - 1]  # <|user|> and <|observation|>
    state = dict(model.state_dict())
    _pack_qkv(state, "self_attention.query_key_value")
    for ours, theirs in (
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("model.layers", "transformer.encoder.layers"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn.o_proj", "self_attention.dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    ):
        state = {name.replace(ours, theirs): tensor for name, tensor in state.items()}
    state["transformer.rotary_pos_emb.inv_freq"] = torch.ones(4)
    config = {
        "_name_or_path": f"THUDM/chatglm{version}-6b",
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"},
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "ffn_hidden_size": SHAPE["intermediate_size"],
        "hidden_size": SHAPE["hidden_size"],
        "kv_channels": head_size,
        "layernorm_epsilon": 1e-5,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "num_attention_heads": 6,
        "num_layers": 3,
        "original_rope": True,
        "padded_vocab_size": VOCAB,
        "post_layer_norm": True,
        "rmsnorm": True,
        "rope_ratio": rope_ratio,
        "seq_length": 1024,
        "eos_token_id": EOS,
    }
    _publish(path, config, state, {"auto_map": {"AutoTokenizer": ["tokenization_chatglm.ChatGLMTokenizer", None]}})
    return Tiny(path, model)


def _as_first_published(tiny):
    """The original GPT-2 files have no prefix and no head, and hold each layer's causal mask."""
    state = {name: tensor.clone() for name, tensor in tiny.model.transformer.state_dict().items()}
    save_file(state | {f"h.{i}.attn.bias": torch.ones(1, 1, 8, 8) for i in range(3)}, tiny.path / "model.safetensors")
    return tiny


FAMILIES = {
    "llama": lambda path: native(path, "llama"),
    "llama_tied": lambda path: native(path, "llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "mistral": lambda path: native(path, "mistral", sliding_window=7),
    "qwen2": lambda path: native(path, "qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": lambda path: native(path, "qwen3", head_dim=24),
    "gpt2": lambda path: _as_first_published(native(path, "gpt2")),
    "baichuan1_7b": lambda path: baichuan(path, 1, 7),
    "baichuan1_13b": lambda path: baichuan(path, 1, 13),
    "baichuan2_7b": lambda path: baichuan(path, 2, 7),
    "baichuan2_13b": lambda path: baichuan(path, 2, 13),
    "chatglm2": lambda path: chatglm(path, 2, rope_ratio=4),
    "chatglm3": lambda path: chatglm(path, 3, rope_ratio=4),
}

_WINDOW = {"sliding_window": 7}
_GEMMA = _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 24, "tie_word_embeddings": False}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Only a few tests go through all of these. Each takes `spread`, the size of its weights.
VARIED = {
    "gemma2": partial(native, model_type="gemma2", **_GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=4.0),
    "gemma3_text": partial(native, model_type="gemma3_text", **_GEMMA, sliding_window_pattern=3, attention_bias=True),
    "gemma3": gemma3,
    "phi3": partial(native, model_type="phi3", **_WINDOW, partial_rotary_factor=0.75),
    "gpt_neox": gpt_neox,
    "glm": partial(native, model_type="glm", head_dim=16),
    "glm4": partial(native, model_type="glm4", head_dim=16),
    "granite": partial(
        native,
        model_type="granite",
        attention_multiplier=0.1,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        logits_scaling=2.0,
    ),
    "olmo2": partial(native, model_type="olmo2"),
    "smollm3": partial(native, model_type="smollm3", **_WINDOW, use_sliding_window=True, no_rope_layer_interval=2),
    "mixtral": partial(native, model_type="mixtral", **_EXPERTS),
    "qwen3_moe": partial(
        native,
        model_type="qwen3_moe",
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=40,
        mlp_only_layers=[1],
    ),
    "gpt_oss": partial(native, model_type="gpt_oss", **_WINDOW, **_EXPERTS, head_dim=16, swiglu_limit=2.0),
}
EVERY_FAMILY = FAMILIES | VARIED
