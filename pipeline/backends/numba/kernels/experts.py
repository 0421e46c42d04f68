"""A mixture of experts: choosing each token's experts, sorting the tokens by expert, and summing the outputs."""

from pipeline.backends.numba.arguments import (
    ChooseExpertsArgs,
    CombineExpertsArgs,
    RowBatch,
    SortByExpertArgs,
    SwigluArgs,
)
from pipeline.backends.numba.kernels.functions import exp, times_sigmoid
from pipeline.backends.numba.kernels.language import kernel, row_of
from pipeline.backends.numba.kernels.vectors import first_lane, fma, load, maximum, minimum, splat, store
from pipeline.backends.numba.sizes import LANES

_TAKEN = float("-inf")  # replaces the logit of an expert that has been chosen


@kernel
def choose_experts(args: ChooseExpertsArgs, token: int, thread: int) -> None:
    """Writes a token's most likely experts, and their probabilities."""
    logits = row_of(args.router_logits, token)
    num_experts = args.router_logits.width
    experts = args.experts + token * args.num_chosen
    weights = args.weights + token * args.num_chosen

    for choice in range(args.num_chosen):
        best = 0
        for expert in range(1, num_experts):
            if logits[expert] > logits[best]:
                best = expert
        experts[choice] = best
        weights[choice] = logits[best]
        logits[best] = _TAKEN

    largest = weights[0]
    total = splat(0.0)
    for choice in range(args.num_chosen):
        total += exp(splat(weights[choice] - largest))
    if not args.is_normalised:
        for expert in range(num_experts):
            total += exp(splat(logits[expert] - largest))
    for choice in range(args.num_chosen):
        weights[choice] = first_lane(exp(splat(weights[choice] - largest)) / total)


@kernel
def sort_by_expert(args: SortByExpertArgs, task: int, thread: int) -> None:
    """Gives each assignment a row, with each expert's rows together, and writes a batch for each expert in use."""
    num_assignments = args.num_tokens[0] * args.num_chosen
    next_rows = args.next_rows
    for expert in range(args.num_experts):
        next_rows[expert] = 0
    for assignment in range(num_assignments):
        next_rows[args.experts[assignment]] += 1

    num_rows = 0
    num_batches = 0
    for expert in range(args.num_experts):
        count = next_rows[expert]
        next_rows[expert] = num_rows
        if count:
            args.batches[num_batches] = RowBatch(expert, num_rows, num_rows + count)
            num_batches += 1
            num_rows += count
    args.num_rows[0] = num_rows
    args.num_batches[0] = num_batches

    for assignment in range(num_assignments):
        row = next_rows[args.experts[assignment]]
        next_rows[args.experts[assignment]] = row + 1
        args.row_of_assignment[assignment] = row
        args.token_of_row[row] = assignment // args.num_chosen


@kernel
def swiglu(args: SwigluArgs, row: int, thread: int) -> None:
    """Multiplies the first half of a row by the activation of the second, both clamped as the model asks."""
    width = args.out.width
    x = row_of(args.x, row)
    out = row_of(args.out, row)
    for i in range(0, width, LANES):
        count = width - i
        gate = minimum(args.limit, maximum(-args.limit, load(x + i, count)))
        clamped = minimum(args.limit, load(x + width + i, count))
        store(out + i, times_sigmoid(clamped, clamped * args.alpha) * (gate + args.beta), count)


@kernel
def combine_experts(args: CombineExpertsArgs, token: int, thread: int) -> None:
    """Writes the weighted sum of a token's experts' outputs, in the order of its choices."""
    out = row_of(args.out, token)
    for i in range(0, args.out.width, LANES):
        count = args.out.width - i
        total = splat(0.0)
        for assignment in range(token * args.num_chosen, (token + 1) * args.num_chosen):
            output = row_of(args.x, args.row_of_assignment[assignment])
            total = fma(load(output + i, count), args.weights[assignment], total)
        store(out + i, total, count)
