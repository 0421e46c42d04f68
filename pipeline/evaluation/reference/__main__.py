from typing import Any

import numpy as np
import torch

from pipeline.evaluation.checks.perplexity.text import Window
from pipeline.evaluation.child import work_for_driver
from pipeline.evaluation.reference import Job, Question
from pipeline.evaluation.reference.models import load_reference
from pipeline.evaluation.reference.rounding import round_weights

_ROWS = 256  # of logits widened at once; in float32, torch's sum over the vocabulary is biased by 1e-5


def answer(job: Job, _: object) -> None:
    model = load_reference(job)
    _save(model, {file: question for file, question in job.questions.items() if not question.rounded})
    rounded = {file: question for file, question in job.questions.items() if question.rounded}
    if rounded and job.engine and job.engine.quantization:
        round_weights(model, job.engine, job.engine.quantization)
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


if __name__ == "__main__":
    work_for_driver(answer)
