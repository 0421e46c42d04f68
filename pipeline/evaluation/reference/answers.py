"""In the reference's own process: answers each question, into its file."""

from typing import Any

import numpy as np
import torch

from pipeline.evaluation.reference import Question, ReferenceRequest, Window
from pipeline.evaluation.reference.models import load_reference
from pipeline.evaluation.reference.rounding import round_weights

_ROWS = 256  # of logits widened at once; in float32, torch's sum over the vocabulary is biased by 1e-5


def answer(request: ReferenceRequest, _: object) -> None:
    model = load_reference(request)
    _save(model, {file: question for file, question in request.questions.items() if not question.rounded})
    rounded = {file: question for file, question in request.questions.items() if question.rounded}
    if rounded and request.engine and request.engine.quantization:
        round_weights(model, request.engine, request.engine.quantization)
        _save(model, rounded)


def _save(model: Any, questions: dict[str, Question]) -> None:
    with torch.inference_mode():
        for file, question in questions.items():
            ids = torch.tensor(np.frombuffer(question.token_ids, np.int32), dtype=torch.int64)
            if question.keep_logits:
                np.save(file, np.concatenate([_logits(model, ids, w).float().numpy() for w in question.windows]))
            else:
                np.save(file, np.array([_logprob(model, ids, window) for window in question.windows]))


def _logits(model: Any, ids: Any, window: Window) -> Any:
    kept = window.end - window.first
    output = model(input_ids=ids[None, window.begin : window.end - 1], logits_to_keep=kept, use_cache=False)
    return output.logits[0, -kept:]


def _logprob(model: Any, ids: Any, window: Window) -> float:
    parts = zip(_logits(model, ids, window).split(_ROWS), ids[window.first : window.end].split(_ROWS), strict=True)
    return -sum(float(torch.nn.functional.cross_entropy(rows.double(), due, reduction="sum")) for rows, due in parts)
