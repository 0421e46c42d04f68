"""Writes what each of a task's documents was asked, what the engine answered, and how that was scored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pipeline.spec.work import FinishReason
from pipeline.store.files import open_atomically


class AnswerDetails(NamedTuple):
    """What is known of a generated answer besides the text that lm-eval scores."""

    finish_reason: FinishReason
    reasoning: str


DetailsByDocument = Mapping[tuple[str, int], Sequence[AnswerDetails]]  # by the task's name and the document's id


def write_samples(path: Path, samples: Mapping[str, Sequence[Mapping[str, Any]]], details: DetailsByDocument) -> None:
    """Writes lm-eval's samples, which are given by task, as one JSON line for each document and filter."""
    encoder = msgspec.json.Encoder(enc_hook=_as_builtin)
    with open_atomically(path) as file:
        for task, task_samples in samples.items():
            for sample in task_samples:
                row = _as_row(task, sample, details.get((task, sample["doc_id"]), ()))
                file.write(encoder.encode(row) + b"\n")


def _as_row(task: str, sample: Mapping[str, Any], details: Sequence[AnswerDetails]) -> dict[str, Any]:
    """Returns a sample's line. The document is left out, since the task's own data has it."""
    arguments = sample["arguments"]  # for each request: its prompt, then any continuation or generation settings
    prompts = [request[0] for request in arguments]
    if len(set(prompts)) == 1:  # the choices of a question share their prompt
        prompts = prompts[:1]
    row = {"task": task, "doc_id": sample["doc_id"], "filter": sample["filter"], "prompt": _one_or_all(prompts)}

    continuations = [text for request in arguments for text in request[1:] if isinstance(text, str)]
    if continuations:
        row["continuation"] = _one_or_all(continuations)
    row["target"] = sample["target"]
    row["response"] = _one_or_all([response for repeats in sample["resps"] for response in repeats])
    row["filtered_response"] = _one_or_all(sample["filtered_resps"])
    if details:
        row["finish_reason"] = _one_or_all([answer.finish_reason for answer in details])
    if any(answer.reasoning for answer in details):
        row["reasoning"] = _one_or_all([answer.reasoning for answer in details])
    row["scores"] = {name: sample[name] for name in sample["metrics"]}
    return row


def _one_or_all(values: Sequence[Any]) -> Any:
    """Returns the only value, or the list if there are several."""
    return values[0] if len(values) == 1 else values


def _as_builtin(value: object) -> object:
    """Returns a value that JSON lacks as one that it has. A task's scorer may return anything."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value)
