"""The decoder's operations, recorded once as a program of kernels that every step then runs."""

import numpy as np

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import Activations, RowSet
from pipeline.backends.numba.arguments import ActivationKind, Rows
from pipeline.backends.numba.attention import KvBlocks, PagedAttention
from pipeline.backends.numba.experts import record_experts
from pipeline.backends.numba.program import KernelProgram, ThreadPool
from pipeline.backends.numba.projections import Projections
from pipeline.backends.numba.recorder import Recorder
from pipeline.backends.numba.sizes import StepCapacity
from pipeline.backends.numba.weights import MappedWeights
from pipeline.graph.ops import Ops
from pipeline.runtime.step import PagedStep
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Shard


class NumbaOps(Ops[Activations]):
    """Records the decoder's operations in `program`, on one rank's weights and KV cache."""

    def __init__(
        self, engine: EngineSpec, shard: Shard, weights: MappedWeights, cache: KvBlocks, pool: ThreadPool, world: World
    ) -> None:
        sizes = StepCapacity.of(engine)
        self.program = KernelProgram(pool)
        self._model = engine.model
        self._shard = shard
        self._weights = weights
        self._world = world
        self._rounds_to_fp8 = bool(engine.quantization and engine.precision == "fp8")

        self._tokens = RowSet.dense(sizes.tokens)
        self._logit_rows = RowSet.dense(sizes.logit_rows)
        self._token_ids = np.zeros(sizes.tokens, np.int64)
        self._logit_indices = np.zeros(sizes.logit_rows, np.int64)
        self._recorder = Recorder(self.program)
        self._projections = Projections(self._recorder, weights)
        self._attention = PagedAttention(engine, shard, cache, self._tokens, self.program, pool.num_threads)

    def set_step(self, step: PagedStep) -> None:
        """Copies a step's inputs to where the program reads them."""
        self._tokens.num_rows[0] = len(step.token_ids)
        self._token_ids[: len(step.token_ids)] = step.token_ids
        self._logit_rows.num_rows[0] = len(step.logit_indices)
        self._logit_indices[: len(step.logit_indices)] = step.logit_indices
        self._attention.set_step(step)

    def new_hidden_state(self) -> Activations:
        """Returns a buffer for the hidden state of a step's tokens."""
        return self._recorder.buffers.new(self._tokens, self._model.hidden_size)

    def embed(self, name: str) -> Activations:
        return self._look_up(name, self._token_ids)

    def embed_positions(self, name: str) -> Activations:
        return self._look_up(name, self._attention.token_positions())

    def _look_up(self, name: str, indices: Array) -> Activations:
        """Returns each token's row of a table. numpy reads them, since a table may have any float type."""
        table = self._weights.tensors[f"{name}.weight"]
        out = self.new_hidden_state()
        rows = out.array  # the call must not hold `out`, or the buffer would never be reused
        count = self._tokens.num_rows

        def look_up() -> None:
            rows[: count[0]] = table[indices[: count[0]]]

        self.program.add_call(look_up)
        return out

    def add(self, x: Activations, y: Activations) -> Activations:
        out = self._recorder.like(x)
        return self._recorder.for_each_row(out, arguments.AddArgs(x.rows, y.rows, out.rows))

    def scale(self, x: Activations, factor: float) -> Activations:
        if factor == 1:
            return x
        out = self._recorder.like(x)
        return self._recorder.for_each_row(out, arguments.ScaleArgs(x.rows, out.rows, factor, cap=0.0))

    def norm(self, x: Activations, name: str) -> Activations:
        out = self._recorder.like(x)
        return self._recorder.for_each_row(out, self._norm_args(x.rows, out.rows, name))

    def _norm_args(self, x: Rows, out: Rows, name: str) -> arguments.NormArgs:
        """Returns the named norm's arguments. Its weight's length says whether a token or each head is normalized."""
        weight = self._weights.tensors[f"{name}.weight"]
        is_layer_norm = self._model.norm == "layer"
        bias = self._weights.tensors[f"{name}.bias"] if is_layer_norm else None
        return arguments.NormArgs(x, out, len(weight), weight, bias, is_layer_norm, self._model.norm_eps)

    def linear(self, x: Activations, name: str) -> Activations:
        if self._rounds_to_fp8:
            rounded = self._recorder.like(x)
            x = self._recorder.for_each_row(rounded, arguments.RoundToFp8Args(x.rows, rounded.rows))
        return self._projections.record(x, name)

    def partial_linear(self, x: Activations, name: str) -> Activations:
        return self.linear(x, name)  # the other ranks were built without the bias

    def qk_norm(self, qkv: Activations, name: str) -> Activations:
        """Returns qkv, with its queries and keys normalized in place."""
        q_width, k_width = self._qk_widths()
        q = qkv.columns(0, q_width)
        k = qkv.columns(q_width, k_width)
        self._recorder.for_each_row(qkv, self._norm_args(q, q, f"{name}.q_layernorm"))
        self._recorder.for_each_row(qkv, self._norm_args(k, k, f"{name}.k_layernorm"))
        return qkv

    def _qk_widths(self) -> tuple[int, int]:
        """Returns the channels of queries and of keys that this rank computes. A norm across heads needs them all."""
        model = self._model
        if model.qk_norm_across_heads:
            return model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        return len(self._shard.heads) * model.head_size, len(self._shard.kv_heads) * model.head_size

    def attention(self, qkv: Activations, name: str, layer: int, how: Attention) -> Activations:
        """Returns the attention's output, after rotating the queries and keys and appending to the KV cache."""
        shard = self._shard
        head_size = self._model.head_size
        q_width, k_width = self._qk_widths()
        q_start = 0
        k_start = q_width
        if self._model.qk_norm_across_heads:
            q_start += shard.heads.start * head_size
            k_start += shard.kv_heads.start * head_size
        q = qkv.columns(q_start, len(shard.heads) * head_size)
        k = qkv.columns(k_start, len(shard.kv_heads) * head_size)
        v = qkv.columns(q_width + k_width, k.width)

        out = self._recorder.like(qkv, q.width)
        self._attention.record((q, k, v), out, layer, how, self._weights.tensors.get(f"{name}.sinks.weight"))
        return out

    def activate(self, x: Activations) -> Activations:
        return self._activate(x, x.width, is_gated=False)

    def gated_activate(self, x: Activations, width: int) -> Activations:
        return self._activate(x, width, is_gated=True)

    def _activate(self, x: Activations, width: int, *, is_gated: bool) -> Activations:
        out = self._recorder.like(x, width)
        kind = ActivationKind[self._model.activation.upper()]
        return self._recorder.for_each_row(out, arguments.ActivateArgs(x.rows, out.rows, kind, is_gated))

    def experts(self, x: Activations, name: str, how: Experts) -> Activations:
        return record_experts(self._recorder, self._projections, x, name, how)

    def all_reduce(self, x: Activations) -> Activations:
        """Returns x, summed in place in the order of the ranks. MPI's own order would depend on the step's size."""
        rows = x.array  # the call must not hold `x`, or the buffer would never be reused
        count = x.row_set.num_rows

        def all_reduce() -> None:
            own = rows[: count[0]]
            first, second, *others = self._world.all_gather(own)
            np.add(first, second, out=own)
            for term in others:
                own += term

        self.program.add_call(all_reduce)
        return x

    def select_logit_tokens(self, x: Activations) -> Activations:
        return self._recorder.gather_rows(x, self._logit_indices, self._logit_rows)

    def to_logits(self, x: Activations, scale: float, cap: float | None) -> Activations:
        """Returns this rank's share of the logits, scaled and soft-capped in place."""
        if scale == 1 and not cap:
            return x
        return self._recorder.for_each_row(x, arguments.ScaleArgs(x.rows, x.rows, scale, cap or 0))
