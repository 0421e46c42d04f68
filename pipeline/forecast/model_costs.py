"""What a forward step reads and computes of a model, summed over its layers."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from pipeline.models.sharding import shards
from pipeline.models.sizes import RankSizes
from pipeline.spec.model import Layout
from pipeline.spec.sizes import ModelSizes

ByWindow = Mapping[int | None, int]  # a sum over the layers that have each sliding window. None is full attention


class ExpertWork(NamedTuple):
    """What one rank does for its experts in a step."""

    touched_weights: float  # the weights that it reads
    multiplied_weights: float  # the weights that it multiplies by, counted once for each token


class ExpertGroup(NamedTuple):
    """The experts of all the layers that have the same number of experts, and route a token to the same number."""

    num_experts: int
    experts_per_token: int
    weights_per_expert: int  # one expert's weights, summed over those layers

    def expected_touched(self, tokens: float) -> float:
        """Returns how many distinct experts so many tokens are expected to choose in a layer."""
        chance_unchosen = (1 - self.experts_per_token / self.num_experts) ** tokens
        return float(self.num_experts * (1 - chance_unchosen))


class ModelCosts(NamedTuple):
    """The totals that the time of a step depends on. Weights are counts for the whole model, not bytes."""

    dense_weights: int  # the weights that every token is computed with, apart from the head
    experts: tuple[ExpertGroup, ...]
    num_moe_layers: int
    head_weights: int
    idle_weights: int  # the embedding and any encoder, which take memory but no time
    attention_width: ByWindow  # query heads × head size
    state_bytes: int  # the recurrent state of one sequence
    # These two are for the tensor parallel rank that holds the most, summed over all pipeline stages.
    rank_kv_values: ByWindow  # the values that one token has in the KV cache
    rank_state_bytes: int  # the recurrent state of one sequence

    @property
    def layer_weights(self) -> int:
        """Returns the number of weights in the layers, with every expert."""
        return self.dense_weights + sum(group.num_experts * group.weights_per_expert for group in self.experts)

    @property
    def active_layer_weights(self) -> int:
        """Returns the number of weights in the layers that one token is computed with."""
        return self.dense_weights + sum(group.experts_per_token * group.weights_per_expert for group in self.experts)

    def touched_layer_weights(self, tokens: float) -> float:
        """Returns the number of weights in the layers that a step of so many tokens is expected to read."""
        in_experts = sum(group.expected_touched(tokens) * group.weights_per_expert for group in self.experts)
        return self.dense_weights + in_experts

    def busiest_rank_work(self, tokens: float, ep: int) -> ExpertWork:
        """Returns the expected work of the busiest of `ep` ranks that hold whole experts, if routing is uniform."""
        touched_weights = 0.0
        multiplied_weights = 0.0
        for group in self.experts:
            touched = group.expected_touched(tokens)
            chance_untouched = 1 - touched / group.num_experts
            busiest = _expected_maximum(touched / ep, chance_untouched * touched / ep, ep)
            touched_weights += min(busiest, math.ceil(group.num_experts / ep)) * group.weights_per_expert

            routed = tokens * group.experts_per_token / ep
            multiplied_weights += _expected_maximum(routed, routed, ep) * group.weights_per_expert
        return ExpertWork(touched_weights, multiplied_weights)


def _expected_maximum(mean: float, variance: float, count: int) -> float:
    """Returns about the largest of `count` numbers of this mean and variance."""
    return mean + math.sqrt(2 * variance * math.log(count))


@lru_cache(maxsize=64)
def model_costs(sizes: ModelSizes, tp: int) -> ModelCosts:
    """Returns the totals of a model's sizes under this degree of tensor parallelism."""
    dense_weights = 0
    expert_weights = Counter[tuple[int, int]]()
    attention_width = Counter[int | None]()
    for layer in sizes.layers:
        dense_weights += layer.dense_weights
        attention_width[layer.window] += layer.attention_width
        if layer.num_experts:
            expert_weights[layer.num_experts, layer.experts_per_token] += layer.weights_per_expert

    head_weights = 0
    idle_weights = 0
    for tensor in sizes.first_stage + sizes.last_stage:
        if tensor.is_head:
            head_weights += tensor.weights
        elif tensor.kind in ("embedding", "encoder"):
            idle_weights += tensor.weights
        else:
            dense_weights += tensor.weights

    ranks = [RankSizes(sizes, shard) for shard in shards(sizes, Layout(tp=tp))]
    fullest = max(ranks, key=lambda rank: (len(rank.shard.kv_heads), len(rank.shard.heads)))
    return ModelCosts(
        dense_weights=dense_weights,
        experts=tuple(ExpertGroup(count, chosen, weights) for (count, chosen), weights in expert_weights.items()),
        num_moe_layers=sum(bool(layer.num_experts) for layer in sizes.layers),
        head_weights=head_weights,
        idle_weights=idle_weights,
        attention_width=attention_width,
        state_bytes=sum(layer.state_bytes for layer in sizes.layers),
        rank_kv_values=fullest.kv_values_by_window,
        rank_state_bytes=fullest.state_bytes_per_sequence,
    )
