"""Decides from its name and value what each column of a table, or each key of a JSON row, is for."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.requests.messages import UnreadableInput, is_chat
from pipeline.text import join_first

# Names are as `normalize_name` returns them. A prompt column with a primary name wins over one with a secondary name.
_PRIMARY_PROMPT_NAMES = ("prompt", "prompts", "messages")
_SECONDARY_PROMPT_NAMES = ("text", "question", "instruction", "input", "query", "content", "conversations")
# A prompt column with one of these names holds only a task, so a context column is always joined to it.
TASK_NAMES = ("instruction", "question", "query", "input")
_CONTEXT_NAMES = ("context", "contexts", "passage", "passages")
_HISTORY_NAMES = ("history", "chat history", "conversation history")
_SYSTEM_NAMES = ("system", "system prompt", "systemprompt", "system message", "system instruction")
TEMPLATE_ARGUMENT_TYPES = {"chat template kwargs": dict, "tools": list, "documents": list}

_LABEL_NAME = re.compile(
    r"(.* )?(ids?|idx|index|category|label|answers?|response|output|completion|target)"
    r"|expected( .*)?|reference|gold|split|version|model|method|finish reason"
)
_GRADABLE_LABELS = ("response", "answer", "output", "completion")  # the labels that a prompt may ask about
# The names that data sets give to material without which a question cannot be answered.
_MATERIAL_NAME = re.compile(
    r"((answer|mc) )?(choices?|options?|candidates|endings|alternatives|distractors?)( ?[a-j0-9])?|op[a-e]|sol[12]"
    r"|mc[12] targets|answer ?[a-e]|instructions?"
    r"|((retrieved|sql) )?(contexts?|ctxs|passages?|paragraphs?|articles?|document|docs|story)( ?\d)?"
    r"|background|evidence|premise|hypothesis|table|schema|transcript"
    r"|(chat |conversation )?history|conversation|dialog(ue)?|turns"
    r"|(previous|prior) (messages|turns)|(images?|audio|video)( (urls?|paths?))?|functions"
)

# The fields of an API request that change its answer, each with the `generation` setting that sets it for a whole run.
SETTING_BY_REQUEST_FIELD = {
    **dict.fromkeys(("max tokens", "max completion tokens", "max output tokens", "max new tokens"), "max_new_tokens"),
    **dict.fromkeys(("response format", "json schema", "guided json"), "json_schema"),
    **{name: name.replace(" ", "_") for name in ("temperature", "top p", "top k", "min p", "stop", "logit bias")},
    **{f"{kind} penalty": f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")},
}
_REQUEST_FIELDS_WITHOUT_SETTING = ("tool choice", "reasoning effort")

_COLUMN_REFERENCE = re.compile(
    r"\b(?:this|these|the (?:following|above|given|provided)"
    r"|(?:grade|rate|evaluate|judge|score|review|critique|summari[sz]e|translate|classify) the) (\w+)"
    r"|\bthe (\w+) (?:above|below)"
)
_PLACEHOLDER = re.compile(r"(?<![\w/])\{\s*(\w+)\s*\}")  # but not \boxed{answer} or /users/{name}
# A prompt that is longer than this, or goes on after a colon, a quote or a sentence, holds its own material.
_MAX_BARE_TASK_CHARS = 200
_INLINE_MATERIAL = re.compile(r'[:\n"\u201c]\s*\S|[.?!]\s+\S')

_SENTENCE_END = re.compile(r"[.!?](?!\w)")
_IMPERATIVE_START = re.compile(
    r"/|(you|be|act|answer|reply|respond|speak|talk|write|use|keep|stay|think|say|translate|summari[sz]e|explain"
    r"|only|always|never|do|don't|no|please)\b.",
    re.IGNORECASE,
)


class ColumnRoles(NamedTuple):
    """The indexes of a row's columns, by what each column is for."""

    prompt: int
    context: list[int]
    history: list[int]
    settings: list[int]  # the columns that hold a system message or template arguments
    others: list[int]


class _PromptColumnError(Exception):
    """No single column is the prompt. The row's location goes between `finding` and `explanation` in the message."""

    def __init__(self, finding: str, explanation: str) -> None:
        self.finding = finding
        self.explanation = explanation


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, with single spaces in place of underscores and whitespace."""
    return " ".join(name.replace("_", " ").split()).casefold()


def prompt_column_candidates(names: Sequence[str], column: str | None) -> list[int]:
    """Returns the indexes of the names that match `column` or, if that is None, a usual name for a prompt column.

    Only the best matches count: an exact name before a normalized one, and a primary name before a secondary one.
    """
    ranked_names: list[tuple[str, ...]] = [_PRIMARY_PROMPT_NAMES, _SECONDARY_PROMPT_NAMES]
    if column:
        if column in names:
            return [index for index, name in enumerate(names) if name == column]
        ranked_names = [(normalize_name(column),)]

    for wanted in ranked_names:
        indexes = [index for index, name in enumerate(names) if normalize_name(name) in wanted]
        if indexes:
            return indexes
    return []


def classify_columns(names: Sequence[str], column: str | None, where: str) -> ColumnRoles:
    """Returns the role of each column. Raises UnreadableInput, citing `where`, unless just one is the prompt."""
    try:
        return _classify_columns(tuple(names), column)
    except _PromptColumnError as error:
        raise UnreadableInput(f"{error.finding} {where}, {error.explanation}") from None


@lru_cache(maxsize=64)  # the rows of a file share their names, which is why the location is no argument
def _classify_columns(names: tuple[str, ...], column: str | None) -> ColumnRoles:
    """Returns the role of each column. Raises _PromptColumnError unless just one is the prompt."""
    prompt_index = _prompt_index(names, column)
    context_names: tuple[str, ...] = _CONTEXT_NAMES
    if normalize_name(names[prompt_index]) in (*TASK_NAMES, "prompt"):
        context_names += ("input",)

    roles = ColumnRoles(prompt_index, context=[], history=[], settings=[], others=[])
    for index, name in enumerate(map(normalize_name, names)):
        if index == prompt_index:
            continue
        if name in context_names:
            roles.context.append(index)
        elif name in _HISTORY_NAMES:
            roles.history.append(index)
        elif is_setting_column(name):
            roles.settings.append(index)
        else:
            roles.others.append(index)
    return roles


def _prompt_index(names: Sequence[str], column: str | None) -> int:
    """Returns the index of the prompt column. Raises _PromptColumnError if it is missing or ambiguous."""
    normalized = [normalize_name(name) for name in names]
    candidates = prompt_column_candidates(names, column)

    # In Alpaca's layout, `input` is the instruction's context, and `text` holds the answer too.
    tasks = [index for index in candidates if normalized[index] not in ("text", "input")]
    if len(tasks) == 1 and normalized[tasks[0]] in TASK_NAMES and "input" in normalized:
        candidates = tasks

    if not candidates:
        listed = join_first([f'"{name[:40]}"' for name in names if name.strip()], 8) or "nothing"
        raise _PromptColumnError(f'has no "{column or "prompt"}"', f"only {listed}. Pick one with prompts.column")
    if len(candidates) > 1:
        listed = " and ".join(f'"{names[index]}"' for index in candidates)
        raise _PromptColumnError(f"has {listed}", "and either could be the prompt. Pick one with prompts.column")

    (index,) = candidates
    if not column and "role" in normalized and normalized[index] in ("content", "text"):
        raise _PromptColumnError(
            "has a single message",
            'so the file could be one conversation or many. Give each conversation as {"messages": [...]} in JSON, '
            f"or try prompts.column={names[index]} to send each as a prompt",
        )
    return index


def is_setting_column(name: str) -> bool:
    """Returns whether the column holds a system message or template arguments."""
    name = normalize_name(name)
    return name in _SYSTEM_NAMES or name in TEMPLATE_ARGUMENT_TYPES


def is_prompt_column(name: str) -> bool:
    """Returns whether the name is one of the usual names for a prompt column."""
    name = normalize_name(name)
    return name in _PRIMARY_PROMPT_NAMES or name in _SECONDARY_PROMPT_NAMES


@lru_cache(maxsize=1024)
def is_label_column(name: str) -> bool:
    """Returns whether the column holds an id, a label or an expected answer, which nobody means to send."""
    return bool(_LABEL_NAME.fullmatch(normalize_name(name)))


def is_known_column(name: str) -> bool:
    """Returns whether the name is a usual one for a prompt, a setting, a label, material or a request field."""
    return is_prompt_column(name) or is_setting_column(name) or is_label_column(name) or _is_required_name(name)


def is_required_cell(name: str, value: Any, row_names: Sequence[str]) -> bool:
    """Returns whether a cell's name or value shows that the row's prompt is incomplete without the cell."""
    if normalize_name(name) == "answers":
        return _could_be_options(value)
    if normalize_name(name) in ("a", "b", "c", "d", "e"):  # the options of a multiple-choice question
        return {"a", "b", "c"} <= set(map(normalize_name, row_names))
    if _is_required_name(name):
        return True
    return not is_label_column(name) and _is_list_of_rows(value)


@lru_cache(maxsize=1024)
def _is_required_name(name: str) -> bool:
    """Returns whether the column holds material for the question, or a request field that changes the answer."""
    name = normalize_name(name)
    if _MATERIAL_NAME.fullmatch(name):
        return True
    return name in SETTING_BY_REQUEST_FIELD or name in _REQUEST_FIELDS_WITHOUT_SETTING


def _could_be_options(answers: Any) -> bool:
    """Returns whether the value lists several different answers, which may be options to choose from."""
    if isinstance(answers, str):  # a table holds a list as JSON, or as Python prints it
        return bool(re.match(r"\s*\[.*,.*\]\s*$", answers, re.DOTALL))
    if not isinstance(answers, list):
        return False
    return len({json.dumps(answer, default=str) for answer in answers}) > 1


def _is_list_of_rows(value: Any) -> bool:
    """Returns whether the value is a list whose first item is an object with a prompt key."""
    if not isinstance(value, list) or not value or is_chat(value):
        return False
    first = value[0]
    return isinstance(first, dict) and bool(prompt_column_candidates([str(key) for key in first], None))


def columns_referred_to(prompt: str) -> set[str]:
    """Returns the column names that a prompt may refer to, as "Grade this response." and "Translate {sentence}" do."""
    names = set(map(normalize_name, _PLACEHOLDER.findall(prompt)))
    if len(prompt) <= _MAX_BARE_TASK_CHARS and not _INLINE_MATERIAL.search(prompt):
        for match in _COLUMN_REFERENCE.finditer(prompt.casefold()):
            names.add(match[1] or match[2])
    return {name for name in names if name in _GRADABLE_LABELS or not is_label_column(name)}


def looks_like_instruction(text: str) -> bool:
    """Returns whether the text reads as a system message, and not as the name of a system such as "Windows 11"."""
    text = text.strip()
    if _SENTENCE_END.search(text) or _IMPERATIVE_START.match(text):
        return True

    words = text.split()
    num_lowercase_words = sum(word.islower() for word in words)
    if len(words) > 3 and num_lowercase_words > 1:
        return True

    # Chinese and Japanese have neither spaces nor capitals to go by.
    num_caseless_letters = sum(char.isalpha() and char.lower() == char.upper() for char in text)
    return num_caseless_letters > 5
