"""Identifies labelled rows, so that the scores of two runs can be compared row by row."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pipeline.spec.evaluation import ScoredRow
from pipeline.spec.record import Completion
from pipeline.spec.work import NO_LABEL, Label
from pipeline.store.digests import digest_of


def scored_rows(rows: Iterable[Completion]) -> Iterator[ScoredRow]:
    """Yields the scored rows among a run's answers, which must come in the order of its prompts."""
    num_seen: Counter[str] = Counter()
    for row in rows:
        if row.scores is None:
            continue
        digest = digest_of([row.prompt_input, row.expected])
        num_seen[digest] += 1
        yield ScoredRow(
            key=f"{digest}-{num_seen[digest]}",
            index=row.index,
            expected=label_text(row.expected),
            answer=row.text if row.answer is None else row.answer,
            scores=row.scores,
            id=row.id,
            is_cut=row.finish_reason == "length",
        )


def label_text(expected: Any) -> str:
    """Returns a label as text. Any label but a string is written as JSON."""
    if isinstance(expected, str):
        return expected
    return json.dumps(expected, ensure_ascii=False)


def labels_digest(labels: Sequence[Label]) -> str | None:
    """Returns a digest of the rows' ids, labels and other columns, or None if no row has any."""
    if all(label == NO_LABEL for label in labels):
        return None
    return digest_of(labels)
