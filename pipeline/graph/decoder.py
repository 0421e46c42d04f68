"""One rank's share of a decoder. It knows no family and no backend."""

from typing import Generic, NamedTuple

from pipeline.graph.ops import Ops, T
from pipeline.models.parts import norm_names
from pipeline.models.sharding import mlp_share
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Attention, Shard


class _HiddenState(NamedTuple, Generic[T]):
    """The hidden state as residual + update. The sum is put off, so that it can be fused with the next norm."""

    residual: T
    update: T | None = None


class Decoder(Generic[T]):
    """One rank's forward pass. The first pipeline stage calls `embed`, all call `layers`, and the last `logits`."""

    def __init__(self, ops: Ops[T], engine: EngineSpec, shard: Shard) -> None:
        self._ops = ops
        self._model = engine.model
        self._shard = shard
        self._is_tensor_parallel = engine.parallel.tp > 1
        self._norm_names = norm_names(engine.model)

    def embed(self) -> T:
        """Returns the tokens' scaled embeddings, plus position embeddings if the model learned those."""
        ops = self._ops
        x = ops.scale(ops.embed("transformer.vocab_embedding"), self._model.embedding_scale)
        if self._model.positions == "learned":
            x = ops.add(x, ops.embed_positions("transformer.position_embedding"))
        return x

    def layers(self, x: T) -> T:
        """Returns the hidden state after this rank's layers."""
        hidden = _HiddenState(x)
        for layer in range(len(self._shard.layers)):
            hidden = self._layer(hidden, layer)
        residual, _ = self._block_input(hidden, None)
        return residual

    def logits(self, x: T) -> T:
        """Returns this rank's share of the vocabulary's logits, for the tokens that get logits."""
        ops = self._ops
        x = ops.norm(ops.select_logit_tokens(x), "transformer.ln_f")
        return ops.to_logits(ops.linear(x, "lm_head"), self._model.logit_scale, self._model.logit_cap)

    def _layer(self, hidden: _HiddenState[T], layer: int) -> _HiddenState[T]:
        """Returns the hidden state after one layer. `layer` counts from this rank's first."""
        prefix = f"transformer.layers.{layer}"
        norms = {module: f"{prefix}.{name}" for module, name in self._norm_names.items()}

        residual, x = self._block_input(hidden, norms.get("attention_norm"))
        attended = self._attention(x, f"{prefix}.attention", layer)
        if self._model.parallel_residual:
            _, x = self._block_input(_HiddenState(residual), norms.get("mlp_norm"))
            both = self._ops.add(attended, self._mlp(x, f"{prefix}.mlp", layer))
            return self._block_output(residual, both, None)
        hidden = self._block_output(residual, attended, norms.get("attention_output_norm"))

        residual, x = self._block_input(hidden, norms.get("mlp_norm"))
        return self._block_output(residual, self._mlp(x, f"{prefix}.mlp", layer), norms.get("mlp_output_norm"))

    def _block_input(self, hidden: _HiddenState[T], norm: str | None) -> tuple[T, T]:
        """Returns the residual with any update added, and a block's input: that sum, through `norm` if one is named."""
        residual, update = hidden
        if update is not None and norm:
            return self._ops.add_norm(update, residual, norm)
        if update is not None:
            residual = self._ops.add(update, residual)
        if norm:
            return residual, self._ops.norm(residual, norm)
        return residual, residual

    def _block_output(self, residual: T, partial: T, norm: str | None) -> _HiddenState[T]:
        """Returns the residual plus a block's output, after the all-reduce, any `norm` and the residual scale.

        `partial` is this rank's term of that output.
        """
        ops = self._ops
        scale = self._model.residual_scale
        if norm:  # a norm needs the whole sum, so the all-reduce comes first
            if self._is_tensor_parallel:
                residual = ops.keep_across_all_reduce(residual)
                partial = ops.all_reduce(partial)
            return _HiddenState(residual, ops.scale(ops.norm(partial, norm), scale))

        partial = ops.scale(partial, scale)
        if not self._is_tensor_parallel:
            return _HiddenState(residual, partial)
        if self._shard.tp_rank == 0:  # so that nothing has to be carried across the all-reduce
            partial = ops.add(partial, residual)
        return _HiddenState(ops.all_reduce(partial))

    def _attention(self, x: T, name: str, layer: int) -> T:
        """Returns this rank's term of the attention block's output: the all-reduce has yet to sum the terms."""
        ops = self._ops
        qkv = ops.linear(x, f"{name}.qkv")
        if self._model.qk_norm:
            qkv = ops.qk_norm(qkv, name)
        attention = Attention.at(self._model, self._shard.layers.start + layer)
        return ops.partial_linear(ops.attention(qkv, name, layer, attention), f"{name}.dense")

    def _mlp(self, x: T, name: str, layer: int) -> T:
        """Returns this rank's term of the output of the MLP, or of the mixture of experts."""
        ops = self._ops
        model_layer = self._shard.layers.start + layer
        experts = self._model.experts_at(model_layer)
        if experts:
            return ops.experts(x, name, experts)
        x = ops.linear(x, f"{name}.fc")
        if self._model.mlp == "plain":
            x = ops.activate(x)
        else:
            x = ops.gated_activate(x, len(mlp_share(self._model, self._shard, model_layer)))
        return ops.partial_linear(x, f"{name}.proj")
