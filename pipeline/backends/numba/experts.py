"""Records a mixture of experts. An assignment is one token's choice of one expert."""

import math

import numpy as np

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import Activations, RowSet
from pipeline.backends.numba.arguments import RowBatch
from pipeline.backends.numba.projections import Projections
from pipeline.backends.numba.recorder import Recorder
from pipeline.spec.model import Experts


def record_experts(
    recorder: Recorder, projections: Projections, x: Activations, name: str, how: Experts
) -> Activations:
    """Returns the weighted sum of each token's experts. Each expert multiplies only the tokens that chose it."""
    capacity = x.row_set.capacity * how.chosen
    experts = np.zeros(capacity, np.int64)
    weights = np.zeros(capacity, np.float32)
    router_logits = projections.record(x, f"{name}.router")
    choose = arguments.ChooseExpertsArgs(router_logits.rows, how.chosen, how.normalised, experts, weights)
    recorder.for_each_row(router_logits, choose)

    batches = np.zeros((how.count, len(RowBatch._fields)), np.int64)
    rows = RowSet(capacity, num_rows=np.zeros(1, np.int64), batches=batches, num_batches=np.zeros(1, np.int64))
    sort = arguments.SortByExpertArgs(
        num_tokens=x.row_set.num_rows,
        num_chosen=how.chosen,
        num_experts=how.count,
        experts=experts,
        next_rows=np.zeros(how.count, np.int64),
        row_of_assignment=np.zeros(capacity, np.int64),
        token_of_row=np.zeros(capacity, np.int64),
        num_rows=rows.num_rows,
        batches=rows.batches,
        num_batches=rows.num_batches,
    )
    recorder.program.add_kernel(sort)

    fc_out = projections.record(recorder.gather_rows(x, sort.token_of_row, rows), f"{name}.fc")
    activated = recorder.like(fc_out, fc_out.width // 2)
    swiglu = arguments.SwigluArgs(fc_out.rows, activated.rows, how.alpha, how.beta, how.limit or math.inf)
    recorder.for_each_row(activated, swiglu)
    outputs = projections.record(activated, f"{name}.proj")
    out = recorder.like(x)
    combine = arguments.CombineExpertsArgs(outputs.rows, out.rows, how.chosen, sort.row_of_assignment, weights)
    return recorder.for_each_row(out, combine)
