"""row_scores.json: an export's scores for each row, with no prompt, label, id or answer.

The rows are in the order of their keys, so only someone who has the same prompt file can tell which is which.
"""

from collections.abc import Iterable
from pathlib import Path

from pipeline.spec.base import Frozen
from pipeline.store.digests import digest_of
from pipeline.store.files import read_versioned, to_json, write_atomically

_FILE = "row_scores.json"
_VERSION = 1


class _RowScoresFile(Frozen, frozen=True):
    format_version: int
    keys: str  # one digest of all the rows' keys
    scores: list[dict[str, float]]


def write_row_scores(folder: Path, scores_by_key: dict[str, dict[str, float]]) -> None:
    """Writes the file, unless there are no rows."""
    if not scores_by_key:
        return
    keys = sorted(scores_by_key)
    content = _RowScoresFile(_VERSION, digest_of(keys), [scores_by_key[key] for key in keys])
    write_atomically(folder / _FILE, to_json(content), shared=True)


def read_row_scores(folder: Path, keys: Iterable[str]) -> dict[str, dict[str, float]]:
    """Returns each row's scores by its key, or {} if the file is of other rows. Raises Refused if it is unreadable."""
    content = read_versioned(folder / _FILE, _RowScoresFile, _VERSION)
    ordered = sorted(keys)
    if digest_of(ordered) != content.keys or len(ordered) != len(content.scores):
        return {}
    return dict(zip(ordered, content.scores, strict=True))
