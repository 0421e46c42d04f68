"""One rank's share of a decoder. It knows no family and no backend.

Inputs: `hidden_in` after the first pipeline stage, and whatever the dialect's embedding and attention ask for.
Outputs: `logits` for the tokens that `logit_positions` picks on the last stage, else `hidden_out`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from pipeline.graph.builder import Graph
from pipeline.graph.dialect import Dialect
from pipeline.models.packed.stored import pieces_of
from pipeline.models.tensors import StoredTensor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard


def write_decoder(
    dialect: type[Dialect],
    engine: EngineSpec,
    shard: Shard,
    tensors: Mapping[str, StoredTensor],
    weights_path: Path,
    on_tensor: Callable[[], None],
) -> onnx.ModelProto:
    with weights_path.open("wb") as file:
        graph = Graph(file)
        _Decoder(dialect(graph, engine, shard), tensors, on_tensor).write()
    return graph.model(dialect.opsets)


class _Decoder:
    def __init__(self, dialect: Dialect, tensors: Mapping[str, StoredTensor], on_tensor: Callable[[], None]) -> None:
        self.dialect = dialect
        self.graph, self.model, self.shard = dialect.graph, dialect.model, dialect.shard
        self.unused = dict(tensors)
        self.on_tensor = on_tensor

    def write(self) -> None:
        graph, shard = self.graph, self.shard
        hidden = ("rows", "tokens", self.model.hidden_size)
        x = self.embed() if shard.first_stage else graph.input("hidden_in", self.dialect.dtype, hidden)
        for layer in range(len(shard.layers)):
            prefix = f"transformer.layers.{layer}"
            attended = self.attention(self.norm(x, f"{prefix}.input_layernorm"), f"{prefix}.attention", layer)
            x = self.close(x, attended, f"{prefix}.attention.dense")
            widened = self.mlp(self.norm(x, f"{prefix}.post_layernorm"), f"{prefix}.mlp")
            x = self.close(x, widened, f"{prefix}.mlp.proj")
        if shard.last_stage:
            x = graph.op("Gather", x, graph.input("logit_positions", np.int64, ["picked"]), axis=1)
            self.dialect.widen(self.linear(self.norm(x, "transformer.ln_f"), "lm_head"))
            self.dialect.summarise(graph.expose("logits", np.float32, ("rows", "picked", len(shard.vocab))))
        else:
            graph.op("Identity", x, out=graph.output("hidden_out", self.dialect.dtype, hidden))
        if self.unused:
            raise ValueError(f"the graph has no place for {', '.join(self.unused)}")

    def embed(self) -> str:
        x = self.dialect.embed(self.take("transformer.vocab_embedding.weight"))
        if self.model.positions == "learned":
            table = self.take("transformer.position_embedding.weight").astype(self.dialect.dtype)
            x = self.graph.op("Add", x, self.dialect.look_up(table, "position_ids"))
        return x

    def attention(self, x: str, prefix: str, layer: int) -> str:
        graph, model = self.graph, self.model
        qkv = self.linear(x, f"{prefix}.qkv")
        if model.qk_norm:
            heads = len(self.shard.heads), len(self.shard.kv_heads), len(self.shard.kv_heads)
            q, k, v = graph.split(graph.reshape(qkv, 0, 0, -1, model.head_size), heads, axis=2)
            q, k = self.norm(q, f"{prefix}.q_layernorm"), self.norm(k, f"{prefix}.k_layernorm")
            qkv = graph.reshape(graph.op("Concat", q, k, v, axis=2), 0, 0, -1)
        depth = self.shard.layers.start + layer
        window = model.windows[depth] if model.windows else None
        scale = model.attention_scales[depth] if model.attention_scales else model.head_size**-0.5
        return self.dialect.attention(qkv, layer, window, scale)

    def mlp(self, x: str, prefix: str) -> str:
        # Gate and fc are one product. As two, TensorRT would merge them itself and store both forms.
        wide = self.linear(x, *[f"{prefix}.gate"] * (self.model.mlp == "gated"), f"{prefix}.fc")
        if self.model.mlp == "plain":
            return self.activate(wide)
        gate, wide = self.dialect.halves(wide, len(self.shard.mlp))
        return self.graph.op("Mul", self.activate(wide), gate)

    def close(self, residual: str, x: str, name: str) -> str:
        """A block's last projection, summed over the ranks. Only one of them adds the bias and residual."""
        leads = self.shard.tp_rank == 0
        if not leads and f"{name}.bias" in self.unused:
            self.take(f"{name}.bias")
        x = self.linear(x, name)
        if leads:
            x = self.graph.op("Add", x, residual)
        return self.dialect.all_reduce(x) if self.dialect.engine.parallel.tp > 1 else x

    def activate(self, x: str) -> str:
        match self.model.activation:
            case "silu":
                return self.graph.op("Mul", x, self.graph.op("Sigmoid", x))
            case "relu":
                return self.graph.op("Relu", x)
        return self.graph.op("Gelu", x, approximate="tanh" if self.model.activation == "gelu_new" else "none")

    def norm(self, x: str, name: str) -> str:
        """In float32, since the squares of large activations overflow float16."""
        x, scale = self.dialect.widen(x), self.vector(f"{name}.weight")
        if self.model.norm == "rms":
            return self.dialect.narrow(self.dialect.rms_norm(x, scale))
        shift = self.vector(f"{name}.bias")
        return self.dialect.narrow(self.graph.op("LayerNormalization", x, scale, shift, epsilon=self.model.norm_eps))

    def linear(self, x: str, *names: str) -> str:
        """The outputs of the named projections, side by side."""
        name = names[-1]
        pieces = [piece for each in names for piece in pieces_of(f"{each}.weight", self.unused, self.take)]
        x = self.dialect.project(x, name, pieces)
        if f"{name}.bias" not in self.unused:
            return x
        bias = self.graph.weight(f"{name}.bias", self.stacked(names, "bias").astype(self.dialect.dtype))
        return self.graph.op("Add", x, bias)

    def stacked(self, names: Sequence[str], kind: str) -> Array:
        parts = [self.take(f"{name}.{kind}") for name in names]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def vector(self, name: str) -> str:
        return self.graph.weight(name, self.take(name).astype(np.float32))

    def take(self, name: str) -> Array:
        self.on_tensor()
        return self.unused.pop(name).read()
