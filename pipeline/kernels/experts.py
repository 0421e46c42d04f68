"""Routing, activation and summing for a mixture of experts. The host gives these kernels only shapes."""

import triton
import triton.language as tl

from pipeline.kernels.dequantize import Tensor
from pipeline.kernels.launching import pdl_options, wait_for_inputs
from pipeline.kernels.matmul import Routing
from pipeline.spec.model import Experts

_BLOCK = 1024


@triton.jit
def _choose_experts(
    scores: tl.tensor,
    experts: tl.tensor,
    expert_weights: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one token's top-k experts, and their softmax weights."""
    token = tl.program_id(0)
    expert_ids = tl.arange(0, triton.next_power_of_2(COUNT))
    wait_for_inputs(PDL)
    score = tl.load(scores + token * COUNT + expert_ids, expert_ids < COUNT, float("-inf"))
    weights = tl.exp(score - tl.max(score))
    # A token whose scores are NaN, such as a graph's padding, must still choose distinct experts that exist.
    # So the weights are compared by their bits. A test for NaN would not do: ptxas takes exp to be at least 0.
    remaining = tl.where(expert_ids < COUNT, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    slot = tl.full(expert_ids.shape, -1, tl.int32)
    for choice in tl.static_range(CHOSEN):
        best = expert_ids == tl.argmax(remaining, 0)
        slot = tl.where(best, choice, slot)
        remaining = tl.where(best, -1, remaining)
    chosen = slot >= 0
    total = tl.sum(tl.where(chosen, weights, 0)) if NORMALISED else tl.sum(weights)
    tl.store(experts + token * CHOSEN + slot, expert_ids, chosen)
    tl.store(expert_weights + token * CHOSEN + slot, weights / total, chosen)


@triton.jit(do_not_specialize=["tokens"])
def _group_by_expert(
    experts: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the choices that went to one expert, and their number."""
    expert = tl.program_id(0)
    wait_for_inputs(PDL)
    count = 0
    for start in range(0, tokens * CHOSEN, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        is_this_expert = (tl.load(experts + choice, choice < tokens * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(choices + expert * tokens + count + tl.cumsum(is_this_expert) - 1, choice, is_this_expert > 0)
        count += tl.sum(is_this_expert)
    tl.store(counts + expert, count)


def route(scores: Tensor, how: Experts, experts: Tensor, expert_weights: Tensor, routing: Routing) -> None:
    """Fills `experts` and `expert_weights`, both [tokens, chosen], and `routing` from the router's float32 scores."""
    constants = {"COUNT": how.count, "CHOSEN": how.chosen, "NORMALISED": how.normalised}
    _choose_experts[(len(scores),)](scores, experts, expert_weights, **constants, num_warps=1, **pdl_options())
    _group_by_expert[(how.count,)](experts, *routing, len(scores), CHOSEN=how.chosen, BLOCK=_BLOCK, **pdl_options())


@triton.jit
def _swiglu(
    gate_and_input: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one block of one row of the SwiGLU. A LIMIT clamps the gate, and caps the activation's input."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    gate = tl.load(gate_and_input + 2 * row * width + columns, columns < width).to(tl.float32)
    activated = tl.load(gate_and_input + (2 * row + 1) * width + columns, columns < width).to(tl.float32)
    if LIMIT is not None:
        activated = tl.minimum(activated, LIMIT)
        gate = tl.clamp(gate, -LIMIT, LIMIT)
    result = activated * tl.sigmoid(ALPHA * activated) * (gate + BETA)
    tl.store(out + row * width + columns, result, columns < width)


def swiglu(gate_and_input: Tensor, how: Experts, out: Tensor) -> None:
    """Fills `out` with the second half of each row of `gate_and_input`, activated, times the first half.

    `how` gives gpt-oss's alpha, beta and limit.
    """
    rows, width = out.shape
    constants = {"ALPHA": how.alpha, "BETA": how.beta, "LIMIT": how.limit, "BLOCK": _BLOCK}
    _swiglu[(rows, triton.cdiv(width, _BLOCK))](gate_and_input, out, width, **constants, **pdl_options())


@triton.jit
def _combine_expert_outputs(
    outputs: tl.tensor,
    expert_weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one block of the weighted sum of one token's expert outputs."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(CHOSEN):
        choice = token * CHOSEN + index
        total += tl.load(expert_weights + choice) * tl.load(outputs + choice * width + columns, columns < width).to(
            tl.float32
        )
    tl.store(out + token * width + columns, total, columns < width)


def combine_expert_outputs(outputs: Tensor, expert_weights: Tensor, out: Tensor) -> None:
    """Fills `out` with the sum of each token's experts' outputs, times their `expert_weights`."""
    tokens, width = out.shape
    grid = (tokens, triton.cdiv(width, _BLOCK))
    _combine_expert_outputs[grid](
        outputs, expert_weights, out, width, CHOSEN=expert_weights.shape[1], BLOCK=_BLOCK, **pdl_options()
    )
