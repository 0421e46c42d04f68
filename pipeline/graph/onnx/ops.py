"""The decoder's operations, recorded as an ONNX graph. A value is the name of a tensor, [rows, tokens, channels].

Inputs: `hidden_in` after the first pipeline stage, and whatever the dialect's embedding and attention ask for.
Outputs: `logits` for the tokens that `logit_positions` picks on the last stage, else `hidden_out`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx

from pipeline.graph.decoder import Decoder
from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.graph.onnx.dialect import Dialect
from pipeline.graph.ops import Ops
from pipeline.models.packed.stored import read_pieces
from pipeline.models.tensors import StoredTensor
from pipeline.quant.packed import Matrix
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Shard


def write_decoder(
    dialect_type: type[Dialect],
    engine: EngineSpec,
    shard: Shard,
    tensors: Mapping[str, StoredTensor],
    weights_path: Path,
    on_tensor: Callable[[], None],
) -> onnx.ModelProto:
    """Returns one rank's graph, after writing its weights to `weights_path`."""
    with weights_path.open("wb") as file:
        graph = OnnxGraph(file)
        dialect = dialect_type(graph, engine, shard)
        ops = OnnxOps(dialect, tensors, on_tensor)
        decoder = Decoder(ops, engine, shard)
        hidden_shape = ("rows", "tokens", engine.model.hidden_size)
        x = decoder.embed() if shard.first_stage else graph.input("hidden_in", dialect.dtype, hidden_shape)
        x = decoder.layers(x)
        if shard.last_stage:
            decoder.logits(x)
            dialect.add_logit_summaries(
                graph.mark_last_as_output("logits", np.float32, ("rows", "picked", len(shard.vocab)))
            )
        else:
            graph.op("Identity", x, out=graph.output("hidden_out", dialect.dtype, hidden_shape))
    if ops.unused:
        raise ValueError(f"the graph has no place for {', '.join(ops.unused)}")
    return graph.model(dialect.opsets)


class OnnxOps(Ops[str]):
    def __init__(self, dialect: Dialect, tensors: Mapping[str, StoredTensor], on_tensor: Callable[[], None]) -> None:
        self._dialect = dialect
        self._graph, self._model, self._shard = dialect.graph, dialect.model, dialect.shard
        self._on_tensor = on_tensor
        self.unused = dict(tensors)

    def embed(self, name: str) -> str:
        return self._dialect.embed(self._take(f"{name}.weight"))

    def embed_positions(self, name: str) -> str:
        table = self._take(f"{name}.weight").astype(self._dialect.dtype)
        return self._dialect.gather_rows(table, "position_ids")

    def add(self, x: str, y: str) -> str:
        return self._graph.op("Add", x, y)

    def scale(self, x: str, factor: float) -> str:
        return self._dialect.scaled(x, factor)

    def norm(self, x: str, name: str) -> str:
        x = self._dialect.to_float32(x)
        weight = self._vector(f"{name}.weight")
        if self._model.norm == "rms":
            x = self._dialect.rms_norm(x, weight)
        else:
            bias = self._vector(f"{name}.bias")
            x = self._graph.op("LayerNormalization", x, weight, bias, epsilon=self._model.norm_eps)
        return self._dialect.from_float32(x)

    def linear(self, x: str, name: str) -> str:
        modules = [name]
        if self._model.mlp == "gated" and name.endswith(".fc"):
            # One product. Given two, TensorRT would merge them itself and store both forms.
            modules = [name.removesuffix("fc") + "gate", name]
        x = self._dialect.project(x, name, self._matrices(modules))
        if f"{name}.bias" not in self.unused:
            return x
        bias = np.concatenate([self._take(f"{module}.bias") for module in modules])
        return self.add(x, self._graph.weight(f"{name}.bias", bias.astype(self._dialect.dtype)))

    def partial_linear(self, x: str, name: str) -> str:
        self._drop_repeated_bias(name)
        return self.linear(x, name)

    def qk_norm(self, qkv: str, name: str) -> str:
        graph, model, shard = self._graph, self._model, self._shard
        held_heads = [len(shard.heads), len(shard.kv_heads)]
        if model.qk_norm_across_heads:
            held_heads = [model.num_heads, model.num_kv_heads]
        by_head = graph.reshape(qkv, 0, 0, -1, model.head_size)
        q, k, v = graph.split(by_head, [*held_heads, len(shard.kv_heads)], axis=2)
        normed = []
        for x, module, own in ((q, "q_layernorm", shard.heads), (k, "k_layernorm", shard.kv_heads)):
            if model.qk_norm_across_heads:
                whole = self.norm(graph.reshape(x, 0, 0, -1), f"{name}.{module}")
                whole = graph.reshape(whole, 0, 0, -1, model.head_size)
                normed.append(graph.slice(whole, own.start, own.stop, axis=2))
            else:
                normed.append(self.norm(x, f"{name}.{module}"))
        return graph.reshape(graph.op("Concat", *normed, v, axis=2), 0, 0, -1)

    def attention(self, qkv: str, name: str, layer: int, how: Attention) -> str:
        sinks = None
        if self._model.sinks:
            sinks = self._take(f"{name}.sinks.weight").astype(np.float32)
        return self._dialect.attention(qkv, layer, how, sinks)

    def activate(self, x: str) -> str:
        match self._model.activation:
            case "silu":
                return self._graph.op("Mul", x, self._graph.op("Sigmoid", x))
            case "relu":
                return self._graph.op("Relu", x)
            case "gelu_new":
                return self._graph.op("Gelu", x, approximate="tanh")
        return self._graph.op("Gelu", x, approximate="none")

    def gated_activate(self, x: str, width: int) -> str:
        gate, x = self._dialect.split_in_half(x, width)
        return self._graph.op("Mul", self.activate(x), gate)

    def experts(self, x: str, name: str, how: Experts) -> str:
        graph, dialect = self._graph, self._dialect
        # The router is in float32 and never quantized: a small error in it would choose another expert.
        router = self._take(f"{name}.router.weight").astype(np.float32).T
        stored_router = graph.weight(f"{name}.router.weight", router)
        scores = dialect.route(dialect.to_float32(x), stored_router)
        if self._model.mlp_bias:
            scores = self.add(scores, self._vector(f"{name}.router.bias"))
        modules = [f"{name}.fc", f"{name}.proj"]
        self._drop_repeated_bias(f"{name}.proj")
        weights = self._matrices(modules)
        biases = [self._take(f"{module}.bias") if f"{module}.bias" in self.unused else None for module in modules]
        x, fc, proj = dialect.arrange_experts(x, modules, weights, biases, how.count)
        x = dialect.experts(x, scores, how, fc, proj)
        if how.normalised:
            return x
        best, _ = graph.node("TopK", [graph.op("Softmax", scores), graph.constant([how.chosen])], [None, None], axis=2)
        return graph.op("Mul", x, dialect.from_float32(graph.op("ReduceSum", best, graph.constant([2]))))

    def all_reduce(self, x: str) -> str:
        return self._dialect.all_reduce(x)

    def keep_across_all_reduce(self, x: str) -> str:
        # A runtime that cuts the graph at the all-reduce hands on only what a node has given.
        return self._graph.op("Identity", x)

    def select_logit_tokens(self, x: str) -> str:
        return self._graph.op("Gather", x, self._graph.input("logit_positions", np.int64, ["picked"]), axis=1)

    def to_logits(self, x: str, scale: float, cap: float | None) -> str:
        dialect = self._dialect
        return dialect.soft_cap(dialect.scaled(dialect.to_float32(x), scale, np.float32), cap)

    def _drop_repeated_bias(self, name: str) -> None:
        if self._shard.tp_rank and f"{name}.bias" in self.unused:
            self._take(f"{name}.bias")

    def _matrices(self, modules: list[str]) -> list[Matrix]:
        return [piece for module in modules for piece in read_pieces(f"{module}.weight", self.unused, self._take)]

    def _vector(self, name: str) -> str:
        return self._graph.weight(name, self._take(name).astype(np.float32))

    def _take(self, name: str) -> Array:
        self._on_tensor()
        return self.unused.pop(name).read()
