"""Forecasts of the GPU memory that a rank takes, and of the host memory that building a rank takes."""

from collections.abc import Iterator
from itertools import zip_longest

from pipeline.backends.tensorrt.formats import (
    corrects_zero_points,
    dequantizes_experts,
    has_sparse_experts,
    max_sparse_batch,
    num_gathered_tokens,
    packed_layout,
)
from pipeline.backends.tensorrt.profiles import (
    MAX_FUSED_HEAD_SIZE,
    cache_length,
    head_padding,
    is_unfused,
    materializes_scores,
    prefill_chunk,
    slices_kv_cache,
)
from pipeline.models.kv_cache import kv_bytes_per_token
from pipeline.models.quantized_sizes import packed_tensor_bytes, row_counts_by_bits
from pipeline.models.sharding import shards
from pipeline.models.sizes import RankSizes, rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB, format_bytes, pluralize

_FLOAT32_BYTES = FLOAT_BYTES["float32"]
_CUDA_CONTEXT_BYTES = 768 * MIB  # the context and TensorRT's kernels, which no build log counts
_NCCL_BYTES = 384 * MIB
_SCRATCH_SLACK_BYTES = 12 * MIB
_KERNEL_SCRATCH_BYTES = 8 * MIB  # the fixed scratch of matmuls with int4, a publisher's levels or experts

_BUILDER_BYTES = 512 * MIB
_BUILDER_BYTES_PER_LAYER = 8 * MIB  # the layer's graph
_BUILDER_WEIGHT_COPIES = 3.1
# The measured host bytes for each weight of one layer's experts, while they are repacked or quantized.
_REPACKING_BYTES = 7
_QUANTIZING_BYTES = 1.25  # this excludes the float weight itself


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the peak GPU memory of a rank."""
    rank = rank_sizes(engine, shard)
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    limits = engine.limits
    layers = _LayerScratch(engine, rank)

    per_slot = cache_length(engine) * kv_bytes_per_token(engine, shard) + rank.state_bytes_per_sequence
    logits = max(limits.num_logits, limits.slots) * len(shard.vocab) if shard.last_stage else 0

    overhead = _CUDA_CONTEXT_BYTES + _FLOAT32_BYTES * logits
    if engine.parallel.pp > 1:
        overhead += 2 * layers.hidden_bytes  # a stage's input and output
    if engine.parallel.tp > 1:
        overhead += _NCCL_BYTES
        overhead += 2 * _FLOAT32_BYTES * logits * engine.parallel.tp  # sampling gathers the slices, then joins them

    scratch = max(layers.peak_bytes(), (float_bytes + _FLOAT32_BYTES) * logits) + _SCRATCH_SLACK_BYTES
    if engine.precision == "int4" or packed_layout(engine) or rank.model.largest_mixture:
        scratch += _KERNEL_SCRATCH_BYTES
    return Memory(_weight_bytes(engine, rank), limits.slots * per_slot, scratch + overhead, overhead)


def _weight_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of a rank's weights, with its tables of rotary cosines and sines."""
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    quantization = engine.quantization
    layout = packed_layout(engine)

    total = 0.0
    for tensor, count in rank.tensor_counts.items():
        if quantization and tensor.kind == "matrix":
            for bits, rows in row_counts_by_bits(quantization, tensor).items():
                per_weight = 1 if bits == 8 else 0.5 + float_bytes / quantization.group_size
                total += count * rows * tensor.num_columns * per_weight
        elif tensor.kind == "router":
            total += count * tensor.weights * _FLOAT32_BYTES
        else:
            total += count * packed_tensor_bytes(rank, tensor, layout, float_bytes)

    rotary_rows = engine.limits.max_seq_len + (engine.rope_switch or 0)
    return int(total) + rotary_rows * sum(rank.model.rotary_widths) * float_bytes


class _LayerScratch:
    """The scratch memory that all layers share. The terms follow TensorRT-RTX's build logs."""

    def __init__(self, engine: EngineSpec, rank: RankSizes) -> None:
        self._engine = engine
        self._rank = rank
        self._float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
        self._slots = engine.limits.slots
        self._heads = len(rank.shard.heads)
        self._kv_heads = len(rank.shard.kv_heads)
        self._cache_len = cache_length(engine)
        self._chunk = prefill_chunk(engine)
        self._head_size = rank.model.head_size + head_padding(engine.model)
        self._is_sliced = slices_kv_cache(engine.limits)
        self._copies_cache = self._is_sliced or self._head_size != rank.model.head_size

        tokens = max(self._chunk, self._slots)
        self.hidden_bytes = tokens * rank.model.hidden_size * self._float_bytes
        self._query_bytes = tokens * self._heads * self._head_size * self._float_bytes
        self._channel_bytes = tokens * len(rank.shard.mlp) * self._float_bytes
        self._mask_bytes = self._chunk * self._cache_len * self._float_bytes
        self._head_kv_bytes = 2 * self._cache_len * self._head_size * self._float_bytes  # one layer and sequence

    def peak_bytes(self) -> int:
        """Returns the largest of: prefill's MLP, prefill's attention, those two in turn, and decoding's attention."""
        mlp_buffers, mlp_bytes = self._prefill_mlp()
        attention_buffers = self._attention_buffers()
        return max(
            mlp_bytes,
            self._prefill_attention_bytes(),
            _shared_places_bytes(mlp_buffers, attention_buffers),
            self._decode_attention_bytes(),
        )

    def _prefill_mlp(self) -> tuple[list[int], int]:
        """Returns the sizes of the buffers whose places attention can reuse, and the MLP's whole scratch."""
        model = self._rank.model
        mixture = model.largest_mixture
        if mixture and dequantizes_experts(self._engine):
            return self._dequantizing_mlp(mixture.num_experts, mixture.experts_per_token)

        channels = self._channel_bytes
        buffers = self._dense_mlp_buffers()
        unshared = self._slots * self._sink_bias_bytes()  # a large batch's biases have a place of their own
        if corrects_zero_points(self._engine):  # the product for the zero points is one more output
            unshared += channels

        if mixture:
            experts = mixture.num_experts
            buffers += [experts * channels, experts * max(2 * channels, self.hidden_bytes)]
            if packed_layout(self._engine):  # seen in the logs of packed experts
                unshared += experts * channels
            if corrects_zero_points(self._engine):
                unshared += experts * 2 * (channels + self.hidden_bytes)
        return buffers, sum(buffers) + unshared

    def _dense_mlp_buffers(self) -> list[int]:
        """Returns the sizes of the buffers that are alive while a prompt passes through a dense MLP."""
        model = self._rank.model
        input_projections = 2 if model.gated_mlp else 1
        buffers = [input_projections * self._channel_bytes, self._channel_bytes, self.hidden_bytes, self.hidden_bytes]
        if model.qk_norm_across_heads:
            buffers += [self.hidden_bytes, self.hidden_bytes]

        live_mask = self._mask_bytes if len(self._rank.shard.layers) > 1 else 0
        return [*buffers, self._query_bytes, max(self._query_bytes, live_mask)]

    def _dequantizing_mlp(self, num_experts: int, experts_per_token: int) -> tuple[list[int], int]:
        """Returns the same pair as `_prefill_mlp`, for experts that are dequantized into scratch a layer at a time."""
        one_matrix = _dequantized_experts_bytes(self._engine, self._rank) // 3
        one_output = num_experts * self._channel_bytes
        # The experts' outputs take the place of a dequantized matrix.
        buffers = [self.hidden_bytes, self.hidden_bytes, one_matrix, one_output, 2 * one_matrix, 2 * one_output]

        total = sum(buffers)
        if self._engine.checkpoint.dtype == "float32":  # TensorRT fuses less, and copies each gathered expert
            gathered_experts = num_gathered_tokens(self._engine) * experts_per_token
            total += 5 * gathered_experts * one_matrix // num_experts
        return buffers, total

    def _attention_buffers(self) -> list[int]:
        """Returns the sizes of the buffers of a prompt's fused attention."""
        heads = self._kv_heads if self._is_sliced else self._heads
        keys = heads * self._head_kv_bytes // 2
        buffers = [keys, keys, self._mask_bytes, self._query_bytes, self._query_bytes, self.hidden_bytes]
        if self._rank.model.has_sinks:
            buffers.append(self._heads * self._mask_bytes)
        return buffers

    def _prefill_attention_bytes(self) -> int:
        """Returns the scratch of a prompt's attention, with its scores wherever the kernel writes them out."""
        num_scores = self._heads * self._chunk * self._cache_len
        if is_unfused(self._engine.model):
            total = 2 * num_scores * self._float_bytes + self._mask_bytes + 2 * self._query_bytes + self.hidden_bytes
            kv_bytes = self._kv_heads * self._head_kv_bytes
            return total + (kv_bytes if self._copies_cache else kv_bytes // 2)

        total = sum(self._attention_buffers())
        if materializes_scores(self._engine):
            total += 2 * _FLOAT32_BYTES * num_scores + self._heads * self._head_kv_bytes
        return total

    def _decode_attention_bytes(self) -> int:
        """Returns the scratch of attention in a decode step of a full batch."""
        num_scores = self._heads * self._cache_len
        per_sequence = self._sink_bias_bytes()
        if self._copies_cache:
            per_sequence += self._kv_heads * self._head_kv_bytes

        if is_unfused(self._engine.model):
            per_sequence += 3 * _FLOAT32_BYTES * num_scores
            if self._copies_cache:
                per_sequence += self._head_kv_bytes // 2
        elif materializes_scores(self._engine):
            per_sequence = 2 * per_sequence + 8 * _FLOAT32_BYTES * num_scores
            if self._copies_cache or self._head_size > MAX_FUSED_HEAD_SIZE:  # the KV heads are repeated for each head
                per_sequence += self._heads * self._head_kv_bytes
        return self._slots * per_sequence

    def _sink_bias_bytes(self) -> int:
        """Returns the bytes of the attention bias that sinks need for one decoding sequence."""
        if not self._rank.model.has_sinks:
            return 0
        tokens = 2 if self._is_sliced else 1  # the tokens that the decode profile has room for
        return tokens * self._heads * self._cache_len * self._float_bytes


def _shared_places_bytes(first: list[int], second: list[int]) -> int:
    """Returns the scratch for two sets of buffers that are alive in turn.

    A buffer's place passes whole to another buffer, so each place is as large as the largest that it ever holds.
    """
    places = zip_longest(sorted(first, reverse=True), sorted(second, reverse=True), fillvalue=0)
    return sum(max(buffers) for buffers in places)


def _expert_weights_per_layer(rank: RankSizes) -> int:
    """Returns the number of weights in the rank's share of the three matrices of all experts of one layer."""
    mixture = rank.model.largest_mixture
    if not mixture:
        return 0
    return mixture.num_experts * 3 * len(rank.shard.mlp) * rank.model.hidden_size


def _dequantized_experts_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of one layer's experts as floats, or 0 if the engine never dequantizes them."""
    if not dequantizes_experts(engine):
        return 0
    return _expert_weights_per_layer(rank) * FLOAT_BYTES[engine.checkpoint.dtype]


def _all_ranks(engine: EngineSpec) -> list[RankSizes]:
    """Returns the sizes of each rank's share of the model."""
    return [rank_sizes(engine, shard) for shard in shards(engine.model, engine.parallel)]


def step_notes(engine: EngineSpec) -> Iterator[str]:
    """Yields a note for each way in which a step moves more bytes than the weights that it uses and the KV cache."""
    ranks = _all_ranks(engine)
    limits = engine.limits

    experts = engine.model.experts
    if experts and experts.chosen < experts.count and not has_sparse_experts(engine):
        gathered = num_gathered_tokens(engine)
        which_steps = f"a step of more than {pluralize(gathered, 'sequence')}" if gathered else "every step"
        yield (
            f"With room for over {pluralize(max_sparse_batch(experts), 'sequence')}, which choose most experts "
            f"between them, {which_steps} reads all {experts.count}, not only the chosen ones."
        )

    dequantized = max(_dequantized_experts_bytes(engine, rank) for rank in ranks)
    if dequantized:
        yield (
            "To read a prompt, the experts are expanded a layer at a time. The workspace counts "
            f"{format_bytes(dequantized)}, but the forecast of the first token does not count the time."
        )

    if head_padding(engine.model) and not slices_kv_cache(limits):
        values = limits.slots * cache_length(engine) * max(rank.widest_kv_values for rank in ranks)
        copied = values * FLOAT_BYTES[engine.checkpoint.dtype]
        yield (
            f"TensorRT's attention does not take heads of size {ranks[0].model.head_size}, so a decode step copies "
            f"the KV cache, a layer at a time: {format_bytes(copied)} for a full batch. The workspace counts that."
        )


def build_memory(engine: EngineSpec) -> int:
    """Returns the host memory that building the largest rank takes."""
    return _BUILDER_BYTES + max(_rank_build_bytes(engine, rank) for rank in _all_ranks(engine))


def _rank_build_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the host memory of a rank's graph, plus TensorRT's weight copies or our work on experts, if larger."""
    weight_copies = int(_BUILDER_WEIGHT_COPIES * _weight_bytes(engine, rank))

    # A layer's experts are quantized or repacked all at once.
    per_expert_weight = 0.0
    if engine.checkpoint.packing:
        per_expert_weight = _REPACKING_BYTES
    elif engine.quantization:
        per_expert_weight = FLOAT_BYTES[engine.checkpoint.dtype] + _QUANTIZING_BYTES
    experts = int(per_expert_weight * _expert_weights_per_layer(rank))

    return max(weight_copies, experts) + _BUILDER_BYTES_PER_LAYER * len(rank.shard.layers)
