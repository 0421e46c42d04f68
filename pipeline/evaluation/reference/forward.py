"""In the reference's own process: answers each question, into its file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.errors import Failed
from pipeline.evaluation.reference import ReferenceQuery, ReferenceRequest, ScoringWindow
from pipeline.evaluation.reference.layers import layer_models
from pipeline.evaluation.reference.models import load_reference
from pipeline.evaluation.reference.rounding import round_weights
from pipeline.spec.base import Array
from pipeline.text import first_line

_ROWS = 256  # widened or rounded at once; in float32, torch's sum over the vocabulary is biased by 1e-5


class _Reading(NamedTuple):
    """One window of a question, which takes one forward pass."""

    file: str
    question: ReferenceQuery
    window: ScoringWindow
    device: str

    def token_ids(self, begin: int, end: int) -> Any:
        ids = np.frombuffer(self.question.token_ids, np.int32)[begin:end]
        return torch.tensor(ids, dtype=torch.int64, device=self.device)

    @property
    def input_ids(self) -> Any:
        return self.token_ids(self.window.begin, self.window.end - 1)[None]


def run_reference(request: ReferenceRequest, _: object) -> None:
    if request.device == "cpu":
        _answer(request)
        return
    try:
        # CUDA's fused attention multiplies float32 on tensor cores, in TF32 parts.
        with torch.cuda.device(request.device), sdpa_kernel(SDPBackend.MATH):
            _answer(request)
    except RuntimeError as error:  # too little memory, or a torch with no kernels for this GPU
        cause = first_line(error).partition(" GPU ")[0].rstrip(".")  # torch goes on about its allocator
        raise Failed(f"on {request.device}: {cause}. Try evaluate.reference_device=cpu.") from error


def _answer(request: ReferenceRequest) -> None:
    # Rounding changes the weights in place, so the questions that need it come last.
    questions = sorted(request.queries.items(), key=lambda item: item[1].rounded)
    readings = [
        _Reading(file, question, window, request.device) for file, question in questions for window in question.windows
    ]
    outputs = _by_layer(request, readings) if request.layers else _at_once(request, readings)
    for file, question in questions:
        np.save(file, np.concatenate([next(outputs) for _ in question.windows]))


def _at_once(request: ReferenceRequest, readings: Sequence[_Reading]) -> Iterator[Array]:
    model = load_reference(request).to(request.device)
    for reading in _with_rounding(model, request, readings, round_head=True):
        yield _output(model, reading)


def _by_layer(request: ReferenceRequest, readings: Sequence[_Reading]) -> Iterator[Array]:
    """Yields what `_at_once` does. Every layer is loaded once for each batch of readings."""
    for batch in _batches(readings, request.max_batch_tokens):
        hidden_states: list[Any] = [None] * len(batch)
        for layer in layer_models(request):
            for place, reading in enumerate(_with_rounding(layer.model, request, batch, round_head=layer.is_last)):
                if layer.is_last:
                    with layer.reading(hidden_states[place]):
                        output = _output(layer.model, reading)
                    yield output
                else:
                    with torch.inference_mode():
                        hidden_states[place] = layer.hidden_states(reading.input_ids, hidden_states[place])


def _batches(readings: Sequence[_Reading], most_tokens: int) -> Iterator[list[_Reading]]:
    batch: list[_Reading] = []
    tokens = 0
    for reading in readings:
        length = reading.window.end - reading.window.begin
        if batch and tokens + length > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(reading)
        tokens += length
    yield batch


def _with_rounding(
    model: Any, request: ReferenceRequest, readings: Sequence[_Reading], *, round_head: bool
) -> Iterator[_Reading]:
    """Yields the readings, and rounds the model's weights before the first that asks for that."""
    is_rounded = False
    for reading in readings:
        if reading.question.rounded and not is_rounded:
            assert request.engine, "a rounded question comes with its engine"
            assert request.engine.quantization, "and that is quantized"
            round_weights(model, request.engine, request.engine.quantization, round_head=round_head)
            is_rounded = True
        yield reading


def _output(model: Any, reading: _Reading) -> Array:
    """Returns the logits of the window's scored tokens, or else their total log probability."""
    window = reading.window
    kept = window.end - window.first
    with torch.inference_mode():
        logits = model(input_ids=reading.input_ids, logits_to_keep=kept, use_cache=False).logits[0, -kept:]
    if reading.question.keep_logits:
        return np.asarray(logits.float().cpu())
    parts = zip(logits.split(_ROWS), reading.token_ids(window.first, window.end).split(_ROWS), strict=True)
    losses = (torch.nn.functional.cross_entropy(rows.double(), due, reduction="sum") for rows, due in parts)
    return np.array([-sum(map(float, losses))])
