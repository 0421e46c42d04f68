"""Which column, or key, of a row holds the prompt."""

from collections.abc import Sequence

from pipeline.text import some

# In two ranks: a column of the first wins over any of the second.
_USUAL = (
    ("prompt", "prompts", "messages"),
    ("text", "question", "instruction", "input", "query", "content", "conversations"),
)


class Unreadable(Exception):
    """The rest of a sentence that begins with the file's name."""


def matching_columns(names: Sequence[str], column: str | None) -> list[int]:
    if column and (exact := [i for i, name in enumerate(names) if name == column]):
        return exact
    for wanted in [(_plain(column),)] if column else _USUAL:
        if found := [i for i, name in enumerate(names) if _plain(name) in wanted]:
            return found
    return []


def prompt_column(names: Sequence[str], column: str | None, where: str) -> int:
    found = matching_columns(names, column)
    if len(found) == 1:
        return found[0]
    if found:
        candidates = " and ".join(f'"{names[i]}"' for i in found)
        raise Unreadable(f"has {candidates} {where}, and either could be the prompt. Pick one with prompts.column")
    listed = some([f'"{name[:40]}"' for name in names if name.strip()], 8) or "nothing"
    raise Unreadable(f'has no "{column or "prompt"}" {where}, only {listed}. Pick one with prompts.column')


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
