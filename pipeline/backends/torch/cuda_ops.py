"""The operations that take a Triton kernel on a GPU, where plain operators would take many."""

from torch import Tensor

from pipeline.backends.torch.ops import TorchOps
from pipeline.kernels import attention, fusions
from pipeline.spec.model import Attention


class CudaOps(TorchOps):
    """Replaces the norms, attention and activations of `TorchOps` with Triton kernels."""

    @property
    def tile_tokens(self) -> int:
        """Returns the most prompt tokens that one program of the attention kernel takes."""
        heads_per_kv_head = len(self._shard.heads) // len(self._shard.kv_heads)
        key_cache, _ = self._caches[0]
        head_bytes = self._model.head_size * key_cache.element_size()
        return attention.prefill_tiling(heads_per_kv_head, head_bytes).rows // heads_per_kv_head

    def add_norm(self, x: Tensor, residual: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """Returns x + residual, and the norm of that sum, from one kernel. The sum may overwrite x."""
        out = x.new_empty(x.shape)
        x = x.contiguous()
        self._norm_into(out, x, name, residual)
        return x, out

    def _norm_into(self, out: Tensor, x: Tensor, name: str, residual: Tensor | None = None) -> None:
        """Writes the named norm of x to `out`. A residual is first added to x, in place."""
        tensors = self._weights.tensors
        fusions.norm(x, out, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), self._model.norm_eps, residual)

    def attention(self, qkv: Tensor, name: str, layer: int, how: Attention) -> Tensor:
        """Returns the attention's output, after rotating the queries and keys and appending to the KV cache."""
        batch = self.batch
        caches = self._caches[layer]
        tables = self._rotary[how.rope] if how.rope else None
        interleaved = bool(how.rope and how.rope.interleaved)
        fusions.rotate_and_store(qkv, *caches, batch.slots, tables, batch.rotary_rows, interleaved=interleaved)

        sinks = self._weights.tensors.get(f"{name}.sinks.weight")
        modifiers = attention.ScoreModifiers(how.scale, how.window, self._model.score_cap, self._slopes, sinks)
        out = qkv.new_empty((len(qkv), len(self._shard.heads) * self._model.head_size))
        if len(batch.decode_tiles):
            attention.attend(qkv, *caches, batch.block_tables, batch.decode_tiles, modifiers, out, decode=True)
        if len(batch.prefill_tiles):
            attention.attend(qkv, *caches, batch.block_tables, batch.prefill_tiles, modifiers, out, decode=False)
        return out

    def activate(self, x: Tensor) -> Tensor:
        return fusions.activate(x, self._model.activation, gated=False)

    def gated_activate(self, x: Tensor, width: int) -> Tensor:
        return fusions.activate(x, self._model.activation, gated=True)
