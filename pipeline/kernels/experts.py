"""The steps of a mixture of experts around its two products. None needs a number from the host but the shapes."""

import triton
import triton.language as tl

from pipeline.kernels.dequantize import Tensor
from pipeline.kernels.launching import pdl_options, wait_for_inputs
from pipeline.kernels.matmul import Routing
from pipeline.spec.model import Experts

_BLOCK = 1024


@triton.jit
def _choose(
    scores: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    every = tl.arange(0, triton.next_power_of_2(COUNT))
    wait_for_inputs(PDL)
    score = tl.load(scores + token * COUNT + every, every < COUNT, float("-inf"))
    odds = tl.exp(score - tl.max(score))
    # A token whose scores are NaN, such as a graph's padding, must still choose distinct experts that exist.
    # So the odds are compared by their bits. A test for NaN would not do: ptxas takes exp to be at least 0.
    left = tl.where(every < COUNT, odds.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    place = tl.full(every.shape, -1, tl.int32)
    for choice in tl.static_range(CHOSEN):
        best = every == tl.argmax(left, 0)
        place = tl.where(best, choice, place)
        left = tl.where(best, -1, left)
    chosen = place >= 0
    total = tl.sum(tl.where(chosen, odds, 0)) if NORMALISED else tl.sum(odds)
    tl.store(experts + token * CHOSEN + place, every, chosen)
    tl.store(shares + token * CHOSEN + place, odds / total, chosen)


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    experts: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    wait_for_inputs(PDL)
    count = 0
    for start in range(0, tokens * CHOSEN, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + choice, choice < tokens * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(choices + expert * tokens + count + tl.cumsum(mine) - 1, choice, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


def route(scores: Tensor, how: Experts, experts: Tensor, shares: Tensor, routing: Routing) -> None:
    """Fills `experts` and `shares`, both [tokens, chosen], and the routing, from the router's float32 scores."""
    constants = {"COUNT": how.count, "CHOSEN": how.chosen, "NORMALISED": how.normalised}
    _choose[(len(scores),)](scores, experts, shares, **constants, num_warps=1, **pdl_options())
    _sort[(how.count,)](experts, *routing, len(scores), CHOSEN=how.chosen, BLOCK=_BLOCK, **pdl_options())


@triton.jit
def _swiglu(
    both: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    gate = tl.load(both + 2 * row * width + columns, columns < width).to(tl.float32)
    activated = tl.load(both + (2 * row + 1) * width + columns, columns < width).to(tl.float32)
    if LIMIT is not None:
        activated = tl.minimum(activated, LIMIT)
        gate = tl.clamp(gate, -LIMIT, LIMIT)
    result = activated * tl.sigmoid(ALPHA * activated) * (gate + BETA)
    tl.store(out + row * width + columns, result, columns < width)


def swiglu(both: Tensor, how: Experts, out: Tensor) -> None:
    """Fills `out` with the second half of each row of `both`, activated and gated by the first."""
    rows, width = out.shape
    constants = {"ALPHA": how.alpha, "BETA": how.beta, "LIMIT": how.limit, "BLOCK": _BLOCK}
    _swiglu[(rows, triton.cdiv(width, _BLOCK))](both, out, width, **constants, **pdl_options())


@triton.jit
def _mix(
    outputs: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(CHOSEN):
        choice = token * CHOSEN + index
        total += tl.load(shares + choice) * tl.load(outputs + choice * width + columns, columns < width).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


def combine_expert_outputs(outputs: Tensor, shares: Tensor, out: Tensor) -> None:
    """Fills `out` with the sum of each token's experts' outputs, weighted by their shares."""
    tokens, width = out.shape
    grid = (tokens, triton.cdiv(width, _BLOCK))
    _mix[grid](outputs, shares, out, width, CHOSEN=shares.shape[1], BLOCK=_BLOCK, **pdl_options())
