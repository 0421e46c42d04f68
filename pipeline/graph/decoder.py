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
from pipeline.models.parts import norm_names
from pipeline.models.sharding import mlp_share
from pipeline.models.tensors import StoredTensor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Shard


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
            x = self.layer(x, layer)
        if shard.last_stage:
            x = graph.op("Gather", x, graph.input("logit_positions", np.int64, ["picked"]), axis=1)
            x = self.dialect.widen(self.linear(self.norm(x, "transformer.ln_f"), "lm_head"))
            self.dialect.capped(self.dialect.scaled(x, self.model.logit_scale, np.float32), self.model.logit_cap)
            self.dialect.summarise(graph.expose("logits", np.float32, ("rows", "picked", len(shard.vocab))))
        else:
            graph.op("Identity", x, out=graph.output("hidden_out", self.dialect.dtype, hidden))
        if self.unused:
            raise ValueError(f"the graph has no place for {', '.join(self.unused)}")

    def embed(self) -> str:
        x = self.dialect.scaled(
            self.dialect.embed(self.take("transformer.vocab_embedding.weight")), self.model.embedding_scale
        )
        if self.model.positions == "learned":
            table = self.take("transformer.position_embedding.weight").astype(self.dialect.dtype)
            x = self.graph.op("Add", x, self.dialect.look_up(table, "position_ids"))
        return x

    def layer(self, x: str, layer: int) -> str:
        prefix, depth = f"transformer.layers.{layer}", self.shard.layers.start + layer
        norms = {module: f"{prefix}.{name}" for module, name in norm_names(self.model).items()}

        def normed(x: str, module: str) -> str:
            return self.norm(x, norms[module]) if module in norms else x

        attended = self.attention(normed(x, "attention_norm"), f"{prefix}.attention", depth)
        if self.model.parallel_residual:
            widened = self.mlp(normed(x, "mlp_norm"), f"{prefix}.mlp", depth)
            return self.join(x, self.graph.op("Add", attended, widened), None)
        x = self.join(x, attended, norms.get("attention_output_norm"))
        return self.join(x, self.mlp(normed(x, "mlp_norm"), f"{prefix}.mlp", depth), norms.get("mlp_output_norm"))

    def join(self, residual: str, partial: str, norm: str | None) -> str:
        """The residual, plus a block's output summed over the ranks."""
        graph, split = self.graph, self.dialect.engine.parallel.tp > 1
        if norm:
            if split:  # a runtime that cuts the graph at the all-reduce hands on only what a node has given
                residual, partial = graph.op("Identity", residual), self.dialect.all_reduce(partial)
            return graph.op("Add", self.dialect.scaled(self.norm(partial, norm), self.model.residual_scale), residual)
        x = self.dialect.scaled(partial, self.model.residual_scale)
        if self.shard.tp_rank == 0:
            x = graph.op("Add", x, residual)
        return self.dialect.all_reduce(x) if split else x

    def attention(self, x: str, prefix: str, depth: int) -> str:
        qkv = self.linear(x, f"{prefix}.qkv")
        if self.model.qk_norm:
            qkv = self.qk_norm(qkv, prefix)
        sinks = self.take(f"{prefix}.sinks.weight").astype(np.float32) if self.model.sinks else None
        x = self.dialect.attention(qkv, depth - self.shard.layers.start, Attention.at(self.model, depth), sinks)
        return self.linear(x, self.closing(f"{prefix}.dense"))

    def qk_norm(self, qkv: str, prefix: str) -> str:
        graph, model, shard = self.graph, self.model, self.shard
        own, across = (shard.heads, shard.kv_heads), model.qk_norm_across_heads
        held = (model.num_heads, model.num_kv_heads) if across else tuple(map(len, own))
        *both, v = graph.split(graph.reshape(qkv, 0, 0, -1, model.head_size), [*held, len(shard.kv_heads)], axis=2)
        for index, name in enumerate((f"{prefix}.q_layernorm", f"{prefix}.k_layernorm")):
            if across:
                whole = graph.reshape(self.norm(graph.reshape(both[index], 0, 0, -1), name), 0, 0, -1, model.head_size)
                both[index] = graph.slice(whole, own[index].start, own[index].stop, axis=2)
            else:
                both[index] = self.norm(both[index], name)
        return graph.reshape(graph.op("Concat", *both, v, axis=2), 0, 0, -1)

    def mlp(self, x: str, prefix: str, depth: int) -> str:
        if experts := self.model.experts_at(depth):
            return self.experts(x, prefix, experts)
        # Gate and fc are one product. As two, TensorRT would merge them itself and store both forms.
        wide = self.linear(x, *[f"{prefix}.gate"] * (self.model.mlp == "gated"), f"{prefix}.fc")
        if self.model.mlp == "plain":
            wide = self.activate(wide)
        else:
            gate, wide = self.dialect.halves(wide, len(mlp_share(self.model, self.shard, depth)))
            wide = self.graph.op("Mul", self.activate(wide), gate)
        return self.linear(wide, self.closing(f"{prefix}.proj"))

    def experts(self, x: str, prefix: str, how: Experts) -> str:
        """The router is in float32 and never quantized: a small error in it would choose another expert."""
        graph, dialect = self.graph, self.dialect
        router = graph.weight(f"{prefix}.router.weight", self.take(f"{prefix}.router.weight").astype(np.float32).T)
        scores = dialect.route(dialect.widen(x), router)
        if self.model.mlp_bias:
            scores = graph.op("Add", scores, self.vector(f"{prefix}.router.bias"))
        names = (f"{prefix}.fc", self.closing(f"{prefix}.proj"))
        weights = [piece for name in names for piece in pieces_of(f"{name}.weight", self.unused, self.take)]
        biases = [self.take(f"{name}.bias") if f"{name}.bias" in self.unused else None for name in names]
        x, fc, proj = dialect.arrange_experts(x, names, weights, biases, how.count)
        x = dialect.experts(x, scores, how, fc, proj)
        if how.normalised:
            return x
        best, _ = graph.node("TopK", [graph.op("Softmax", scores), graph.constant([how.chosen])], [None, None], axis=2)
        return graph.op("Mul", x, dialect.narrow(graph.op("ReduceSum", best, graph.constant([2]))))

    def closing(self, name: str) -> str:
        """A block's last projection, whose outputs the ranks sum. So only one of them keeps its bias."""
        if self.shard.tp_rank and f"{name}.bias" in self.unused:
            self.take(f"{name}.bias")
        return name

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
