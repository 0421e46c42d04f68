"""Runs in the reference's own process: computes each query's output, and writes it to the query's file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.errors import Failed
from pipeline.evaluation.reference import ReferenceQuery, ReferenceRequest, ScoringWindow
from pipeline.evaluation.reference.layers import layer_models
from pipeline.evaluation.reference.models import load_reference
from pipeline.evaluation.reference.other_models import load_other_model
from pipeline.evaluation.reference.rounding import round_weights
from pipeline.spec.base import Array
from pipeline.text import first_line

# The rows of logits widened to float64 at once. In float32, torch's sum over the vocabulary is biased by 1e-5.
_ROWS_PER_CHUNK = 256


class _ForwardPass(NamedTuple):
    """One window of a query, which takes one forward pass."""

    query: ReferenceQuery
    window: ScoringWindow
    device: str

    @property
    def input_ids(self) -> Any:
        """Returns all of the window's tokens but the last, as a batch of one."""
        return self._token_ids(self.window.begin, self.window.end - 1)[None]

    @property
    def scored_ids(self) -> Any:
        """Returns the tokens that the window scores."""
        return self._token_ids(self.window.first, self.window.end)

    def _token_ids(self, begin: int, end: int) -> Any:
        token_ids = np.frombuffer(self.query.token_ids, np.int32)[begin:end]
        return torch.tensor(token_ids, dtype=torch.int64, device=self.device)


def run_reference(request: ReferenceRequest, _: object) -> None:
    """Writes the output of each query. Raises Failed, with a fix, if the GPU cannot compute it."""
    if request.device == "cpu":
        _write_outputs(request)
        return
    try:
        # CUDA's fused attention multiplies float32 on tensor cores, in TF32 parts.
        with torch.cuda.device(request.device), sdpa_kernel(SDPBackend.MATH):
            _write_outputs(request)
    except RuntimeError as error:  # too little memory, or a torch with no kernels for this GPU
        cause = first_line(error).partition(" GPU ")[0].rstrip(".")  # what follows is about torch's allocator
        raise Failed(f"on {request.device}: {cause}. Try evaluate.reference_device=cpu.") from error


def _write_outputs(request: ReferenceRequest) -> None:
    """Runs the forward passes of every query, and saves each query's outputs as one array."""
    # Rounding changes the weights in place, so the queries that need it come last.
    queries = sorted(request.queries.items(), key=lambda item: item[1].rounded)
    passes = [_ForwardPass(query, window, request.device) for _, query in queries for window in query.windows]
    outputs = _run_by_layer(request, passes) if request.num_layers else _run_whole_model(request, passes)
    for file, query in queries:
        np.save(file, np.concatenate([next(outputs) for _ in query.windows]))


def _run_whole_model(request: ReferenceRequest, passes: Sequence[_ForwardPass]) -> Iterator[Array]:
    """Yields the output of each pass, with the whole model loaded."""
    load = load_other_model if request.model_class else load_reference
    model = load(request).to(request.device)
    for forward_pass in _round_when_due(model, request, passes, round_head=True):
        yield _compute_output(model, forward_pass)


def _run_by_layer(request: ReferenceRequest, passes: Sequence[_ForwardPass]) -> Iterator[Array]:
    """Yields the output of each pass, with one layer loaded at a time. Each batch of passes loads every layer once."""
    for batch in _split_into_batches(passes, request.max_batch_tokens):
        hidden_states: list[Any] = [None] * len(batch)
        for layer in layer_models(request):
            batch_passes = _round_when_due(layer.model, request, batch, round_head=layer.is_last)
            for index, forward_pass in enumerate(batch_passes):
                if layer.is_last:
                    with layer.with_input(hidden_states[index]):
                        output = _compute_output(layer.model, forward_pass)
                    yield output
                else:
                    with torch.inference_mode():
                        hidden_states[index] = layer.forward(forward_pass.input_ids, hidden_states[index])


def _split_into_batches(passes: Sequence[_ForwardPass], max_tokens: int) -> Iterator[list[_ForwardPass]]:
    """Yields the passes in order, in batches of at most `max_tokens`. A longer pass is a batch of its own."""
    batch: list[_ForwardPass] = []
    num_tokens = 0
    for forward_pass in passes:
        length = forward_pass.window.end - forward_pass.window.begin
        if batch and num_tokens + length > max_tokens:
            yield batch
            batch = []
            num_tokens = 0
        batch.append(forward_pass)
        num_tokens += length
    yield batch


def _round_when_due(
    model: Any, request: ReferenceRequest, passes: Sequence[_ForwardPass], *, round_head: bool
) -> Iterator[_ForwardPass]:
    """Yields the passes, and rounds the model's weights just before the first one whose query asks for that."""
    is_rounded = False
    for forward_pass in passes:
        if forward_pass.query.rounded and not is_rounded:
            assert request.engine, "a rounded query comes with its engine"
            assert request.engine.quantization, "only a quantized engine has rounded queries"
            round_weights(model, request.engine, request.engine.quantization, round_head=round_head)
            is_rounded = True
        yield forward_pass


def _compute_output(model: Any, forward_pass: _ForwardPass) -> Array:
    """Returns the scored tokens' logits if the query keeps logits, or else their total log probability in an array."""
    num_scored = forward_pass.window.end - forward_pass.window.first
    with torch.inference_mode():
        output = model(input_ids=forward_pass.input_ids, logits_to_keep=num_scored, use_cache=False)
        logits = output.logits[0, -num_scored:]
    if forward_pass.query.keep_logits:
        return np.asarray(logits.float().cpu())

    chunks = zip(logits.split(_ROWS_PER_CHUNK), forward_pass.scored_ids.split(_ROWS_PER_CHUNK), strict=True)
    losses = (torch.nn.functional.cross_entropy(rows.double(), targets, reduction="sum") for rows, targets in chunks)
    return np.array([-sum(map(float, losses))])
