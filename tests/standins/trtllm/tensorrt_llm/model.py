"""One rank's arithmetic, over a whole sequence at once: there is no KV cache to share a mistake with."""

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def _gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def _swiglu(x):
    plain, activated = np.split(x, 2, axis=-1)
    return plain * _silu(activated)


def _capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


_ACTIVATIONS = {"silu": _silu, "gelu": _gelu, "gelu_new": _gelu, "swiglu": _swiglu, "relu": lambda x: x * (x > 0)}


def _frequencies(config):
    """Radians a position for each pair of channels, and the gain on their sines and cosines."""
    width, base = config["rotary_embedding_dim"], config.get("rotary_base", 10000.0)
    speed = base ** (-np.arange(0, width, 2) / width)
    scaling = config.get("rotary_scaling")
    if not scaling:
        return speed, 1
    factor, trained = scaling["factor"], scaling.get("original_max_position_embeddings")
    kept, gain = 0, 1
    if scaling["type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((trained * speed / (2 * np.pi) - low) / (high - low), 0, 1)
    elif scaling["type"] == "yarn":
        turns = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
        first, last = width * np.log(trained / (turns * 2 * np.pi)) / (2 * np.log(base))
        first, last = max(np.floor(first), 0), min(np.ceil(last), width - 1)
        kept = 1 - np.clip((np.arange(width // 2) - first) / (last - first), 0, 1)
        gain = 0.1 * scaling.get("mscale", 1) * np.log(factor) + 1
    else:
        assert scaling["type"] == "linear"
    return speed * (kept + (1 - kept) / factor), gain


def _slope(head, heads):
    power = 2 ** int(np.log2(heads))
    return 2 ** (-8 * (head + 1) / power) if head < power else 2 ** (-4 * (2 * (head - power) + 1) / power)


class Model:
    """Every rank of `world` calls it with the same tokens. Rank 0 gets [tokens, padded vocabulary]."""

    def __init__(self, config, tensors, windows=None, world=None):
        self.config, self.tensors, self.windows, self.world = config, tensors, windows, world
        self.tp, self.pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
        self.rank = world.rank if world else 0
        self.stage = world.Split(self.rank // self.tp, self.rank) if world else None

    def __call__(self, ids):
        config, stage = self.config, self.rank // self.tp
        if stage:
            x = self.world.recv(source=self.rank - self.tp, tag=1)
        else:
            table = self.tensors["transformer.vocab_embedding.weight"]
            if "query_pre_attn_scalar" in config:  # Gemma's is split, and scaled
                table = np.concatenate(self.stage.allgather(table) if self.stage else [table]) * table.shape[1] ** 0.5
            x = table[ids] * config.get("embedding_multiplier", 1)
            if config["position_embedding_type"] == "learned_absolute":
                x = x + self.tensors["transformer.position_embedding.weight"][: len(ids)]
        count = config["num_hidden_layers"] // self.pp
        for i in range(count):
            layer = f"transformer.layers.{i}"
            window = self.windows[(stage * count + i) % len(self.windows)] if self.windows else len(ids)
            normed = self._norm(x, f"{layer}.input_layernorm")
            mixed = self._attend(normed, f"{layer}.attention", window, stage * count + i)
            x = self._finish(x, self._linear(mixed, f"{layer}.attention.dense", summed=True), layer)
        logits = None
        if stage < self.pp - 1:
            self.world.send(x, dest=self.rank + self.tp, tag=1)
        else:
            logits = self._linear(self._norm(x, "transformer.ln_f"), "lm_head")
            logits = _capped(logits * config.get("output_multiplier_scale", 1), config.get("final_logit_softcapping"))
        slices = self.world.gather(logits) if self.world else [logits]
        return np.concatenate(slices[-self.tp :], axis=1).astype(np.float32) if self.rank == 0 else None

    def _finish(self, x, attended, layer):
        if "rotary_emb_base" in self.config:
            return x + attended + self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        if "query_pre_attn_scalar" in self.config:
            x = x + self._norm(attended, f"{layer}.post_layernorm")
            mixed = self._mlp(self._norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
            return x + self._norm(mixed, f"{layer}.post_feedforward_layernorm")
        multiplier = self.config.get("residual_multiplier", 1)
        x = x + attended * multiplier
        return x + self._mlp(self._norm(x, f"{layer}.post_layernorm"), f"{layer}.mlp") * multiplier

    def _mlp(self, x, name):
        if moe := self.config.get("moe"):
            shares = softmax(self._linear(x, f"{name}.router"))
            shares *= shares >= np.sort(shares)[:, -moe["top_k"], None]
            shares /= shares.sum(-1, keepdims=True) if moe["normalization_mode"] else 1
            wide = _swiglu(np.einsum("th,eih->eti", x, self.tensors[f"{name}.fc.weight"]))
            y = np.einsum("eti,ehi->th", wide * shares.T[..., None], self.tensors[f"{name}.proj.weight"])
            return self.stage.allreduce(y) if self.stage else y
        wide = _ACTIVATIONS[self.config["hidden_act"]](self._linear(x, f"{name}.fc"))
        if f"{name}.gate.weight" in self.tensors:
            wide = wide * self._linear(x, f"{name}.gate")
        return self._linear(wide, f"{name}.proj", summed=True)

    def _linear(self, x, name, summed=False):
        y = x @ self.tensors[f"{name}.weight"].T
        if summed and self.stage:
            y = self.stage.allreduce(y)
        return y + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, x, name):
        if "bias" in self.config:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["norm_epsilon"])
        return x * self.tensors[f"{name}.weight"] + self.tensors.get(f"{name}.bias", 0)

    def _attend(self, x, name, window, layer):
        config, length = self.config, len(x)
        heads, kind = config["num_attention_heads"] // self.tp, config["position_embedding_type"]
        packed = self._linear(x, f"{name}.qkv").reshape(length, -1, config["head_size"]).swapaxes(0, 1)
        q, (k, v) = packed[:heads], np.split(packed[heads:], 2)
        if f"{name}.q_layernorm.weight" in self.tensors:
            q, k = self._norm(q, f"{name}.q_layernorm"), self._norm(k, f"{name}.k_layernorm")
        if kind.startswith("rope"):
            local = (layer + 1) % config.get("_sliding_window_pattern", 1)
            rotary = config | {"rotary_base": config["rope_local_base_freq"]} if local else config
            q, k = self._rotate(q, rotary), self._rotate(k, rotary)
        k, v = (np.repeat(shared, heads // len(shared), axis=0) for shared in (k, v))
        scores = q @ k.swapaxes(1, 2) / config.get("query_pre_attn_scalar", config["head_size"]) ** 0.5
        scores = _capped(scores * config.get("attention_multiplier", 1), config.get("attn_logit_softcapping"))
        age = np.arange(length)[:, None] - np.arange(length)
        if kind == "alibi":
            own = self.rank % self.tp * heads + np.arange(heads)
            scores = scores - np.array([_slope(head, heads * self.tp) for head in own])[:, None, None] * age
        weights = softmax(np.where((age >= 0) & (age < window), scores, -np.inf))
        return (weights @ v).swapaxes(0, 1).reshape(length, -1)

    def _rotate(self, x, config):
        speed, gain = _frequencies(config)
        pairs = np.arange(len(speed))
        neighbours = self.config["position_embedding_type"] == "rope_gptj"
        real, imaginary = (2 * pairs, 2 * pairs + 1) if neighbours else (pairs, pairs + len(pairs))
        turned = (x[..., real] + 1j * x[..., imaginary]) * gain * np.exp(1j * np.arange(x.shape[1])[:, None] * speed)
        x = x.copy()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x
