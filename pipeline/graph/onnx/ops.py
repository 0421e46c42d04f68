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
    """Returns one rank's graph, after writing its weights to `weights_path`. Calls `on_tensor` for each tensor read.

    Raises ValueError if the graph leaves any of `tensors` unused.
    """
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
            logits = graph.mark_last_as_output("logits", np.float32, ("rows", "picked", len(shard.vocab)))
            dialect.add_logit_summaries(logits)
        else:
            graph.op("Identity", x, out=graph.output("hidden_out", dialect.dtype, hidden_shape))
    if ops.unused:
        raise ValueError(f"the graph did not use these tensors of the checkpoint: {', '.join(ops.unused)}")
    return graph.model(dialect.opsets)


class OnnxOps(Ops[str]):
    """Records each operation as nodes of a graph, reading every tensor of the checkpoint once. `Ops` documents them."""

    def __init__(self, dialect: Dialect, tensors: Mapping[str, StoredTensor], on_tensor: Callable[[], None]) -> None:
        self._dialect = dialect
        self._graph = dialect.graph
        self._model = dialect.model
        self._shard = dialect.shard
        self._on_tensor = on_tensor
        self.unused = dict(tensors)  # the checkpoint's tensors that the graph does not hold yet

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
        """Returns the model's RMS norm or layer norm of x, computed in float32."""
        x = self._dialect.to_float32(x)
        weight = self._float32_weight(f"{name}.weight")
        if self._model.norm == "rms":
            x = self._dialect.rms_norm(x, weight)
        else:
            bias = self._float32_weight(f"{name}.bias")
            x = self._graph.op("LayerNormalization", x, weight, bias, epsilon=self._model.norm_eps)
        return self._dialect.from_float32(x)

    def linear(self, x: str, name: str) -> str:
        """Returns a projection of x, with its bias. A gated MLP's `gate` and `fc` are made one projection."""
        modules = [name]
        if self._model.mlp == "gated" and name.endswith(".fc"):
            # One product. Given two, TensorRT would merge them itself and store both forms.
            modules = [name.removesuffix("fc") + "gate", name]
        x = self._dialect.project(x, name, self._take_matrices(modules))
        if f"{name}.bias" not in self.unused:
            return x
        bias = np.concatenate([self._take(f"{module}.bias") for module in modules])
        return self.add(x, self._graph.weight(f"{name}.bias", bias.astype(self._dialect.dtype)))

    def partial_linear(self, x: str, name: str) -> str:
        self._drop_repeated_bias(name)
        return self.linear(x, name)

    def qk_norm(self, qkv: str, name: str) -> str:
        """Returns the queries, keys and values with the first two normalized, by head or across all heads."""
        graph = self._graph
        model = self._model
        shard = self._shard
        if model.qk_norm_across_heads:  # each rank then computes every query and key head, since the norm needs them
            qk_heads = [model.num_heads, model.num_kv_heads]
        else:
            qk_heads = [len(shard.heads), len(shard.kv_heads)]
        by_head = graph.reshape(qkv, 0, 0, -1, model.head_size)
        q, k, v = graph.split(by_head, [*qk_heads, len(shard.kv_heads)], axis=2)

        normed = []
        for x, module, own_heads in ((q, "q_layernorm", shard.heads), (k, "k_layernorm", shard.kv_heads)):
            if model.qk_norm_across_heads:
                all_heads = self.norm(graph.reshape(x, 0, 0, -1), f"{name}.{module}")
                all_heads = graph.reshape(all_heads, 0, 0, -1, model.head_size)
                normed.append(graph.slice(all_heads, own_heads.start, own_heads.stop, axis=2))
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
        """Returns this rank's term of the chosen experts' outputs, weighted by the router."""
        graph = self._graph
        dialect = self._dialect
        scores = self._router_scores(x, name)

        modules = [f"{name}.fc", f"{name}.proj"]
        self._drop_repeated_bias(f"{name}.proj")
        weights = self._take_matrices(modules)
        biases = [self._take_if_present(f"{module}.bias") for module in modules]
        x, fc, proj = dialect.arrange_experts(x, modules, weights, biases, how.count)
        x = dialect.experts(x, scores, how, fc, proj)
        if how.normalised:
            return x

        # The dialect's weights sum to 1. This model's sum to the chosen experts' share of the softmax over all.
        probabilities = graph.op("Softmax", scores)
        top_probabilities, _ = graph.node("TopK", [probabilities, graph.constant([how.chosen])], [None, None], axis=2)
        chosen_share = graph.op("ReduceSum", top_probabilities, graph.constant([2]))
        return graph.op("Mul", x, dialect.from_float32(chosen_share))

    def _router_scores(self, x: str, name: str) -> str:
        """Returns each expert's score for each token.

        The router is in float32 and never quantized, because a small error in it would choose another expert.
        """
        router = self._take(f"{name}.router.weight").astype(np.float32).T
        stored_router = self._graph.weight(f"{name}.router.weight", router)
        scores = self._dialect.route(self._dialect.to_float32(x), stored_router)
        if self._model.mlp_bias:
            scores = self.add(scores, self._float32_weight(f"{name}.router.bias"))
        return scores

    def all_reduce(self, x: str) -> str:
        return self._dialect.all_reduce(x)

    def keep_across_all_reduce(self, x: str) -> str:
        # A runtime that cuts the graph at the all-reduce passes only nodes' outputs across the cut.
        return self._graph.op("Identity", x)

    def select_logit_tokens(self, x: str) -> str:
        return self._graph.op("Gather", x, self._graph.input("logit_positions", np.int64, ["picked"]), axis=1)

    def to_logits(self, x: str, scale: float, cap: float | None) -> str:
        dialect = self._dialect
        return dialect.soft_cap(dialect.scaled(dialect.to_float32(x), scale, np.float32), cap)

    def _drop_repeated_bias(self, name: str) -> None:
        """Discards a module's bias on every rank but the first, since the all-reduce would add it once for each."""
        if self._shard.tp_rank > 0:
            self._take_if_present(f"{name}.bias")

    def _take_matrices(self, modules: list[str]) -> list[Matrix]:
        """Reads the modules' weight matrices in order, and marks them as used. A module may give several pieces."""
        matrices: list[Matrix] = []
        for module in modules:
            matrices += read_pieces(f"{module}.weight", self.unused, self._take)
        return matrices

    def _float32_weight(self, name: str) -> str:
        """Adds a tensor of the checkpoint to the graph in float32, and returns its name."""
        return self._graph.weight(name, self._take(name).astype(np.float32))

    def _take_if_present(self, name: str) -> Array | None:
        """Returns what `_take` does, or None if the checkpoint has no such tensor left."""
        return self._take(name) if name in self.unused else None

    def _take(self, name: str) -> Array:
        """Returns a tensor of the checkpoint, after removing it from `unused` and calling `on_tensor`."""
        self._on_tensor()
        return self.unused.pop(name).read()
