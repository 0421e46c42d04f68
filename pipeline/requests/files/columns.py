"""What each column of a table, or key of a JSON row, is for."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.requests.messages import UnreadableInput, is_chat
from pipeline.text import join_first

# In two ranks: a column of the first wins over any of the second.
_PROMPTS = (
    ("prompt", "prompts", "messages"),
    ("text", "question", "instruction", "input", "query", "content", "conversations"),
)
TASKS = ("instruction", "question", "query", "input")
_CONTEXTS = ("context", "contexts", "passage", "passages")
_HISTORIES = ("history", "chat history", "conversation history")
_SYSTEM = ("system", "system prompt", "systemprompt", "system message", "system instruction")
TEMPLATE_ARGUMENTS = {"chat template kwargs": dict, "tools": list, "documents": list}
_LABEL = re.compile(
    r"(.* )?(ids?|idx|index|category|label|answers?|response|output|completion|target)"
    r"|expected( .*)?|reference|gold|split|version|model|method|finish reason"
)
# What a question cannot be answered without, under the names that data sets have for it.
_MATERIAL = re.compile(
    r"((answer|mc) )?(choices?|options?|candidates|endings|alternatives|distractors?)( ?[a-j0-9])?|op[a-e]|sol[12]"
    r"|mc[12] targets|answer ?[a-e]|instructions?"
    r"|((retrieved|sql) )?(contexts?|ctxs|passages?|paragraphs?|articles?|document|docs|story)( ?\d)?"
    r"|background|evidence|premise|hypothesis|table|schema|transcript"
    r"|(chat |conversation )?history|conversation|dialog(ue)?|turns"
    r"|(previous|prior) (messages|turns)|(images?|audio|video)( (urls?|paths?))?|functions"
)
# The fields of an API request that change its answer, and the setting that gives each to a whole run.
REQUEST_FIELDS = {
    **dict.fromkeys(("max tokens", "max completion tokens", "max output tokens", "max new tokens"), "max_new_tokens"),
    **dict.fromkeys(("response format", "json schema", "guided json"), "json_schema"),
    **{name: name.replace(" ", "_") for name in ("temperature", "top p", "top k", "min p", "stop", "logit bias")},
    **{f"{kind} penalty": f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")},
}
_OTHER_REQUEST_FIELDS = ("tool choice", "reasoning effort")
_REFERENCE = re.compile(
    r"\b(?:this|these|the (?:following|above|given|provided)"
    r"|(?:grade|rate|evaluate|judge|score|review|critique|summari[sz]e|translate|classify) the) (\w+)"
    r"|\bthe (\w+) (?:above|below)"
)
_PLACEHOLDER = re.compile(r"(?<![\w/])\{\s*(\w+)\s*\}")  # but not \boxed{answer} or /users/{name}
_GRADED = ("response", "answer", "output", "completion")  # the labels that a prompt may be about
_QUOTES_MATERIAL = re.compile(r'[:\n"\u201c]\s*\S|[.?!]\s+\S')
_LONGEST_BARE_TASK = 200  # characters
_END_OF_SENTENCE = re.compile(r"[.!?](?!\w)")
_IMPERATIVE = re.compile(
    r"/|(you|be|act|answer|reply|respond|speak|talk|write|use|keep|stay|think|say|translate|summari[sz]e|explain"
    r"|only|always|never|do|don't|no|please)\b.",
    re.IGNORECASE,
)


class Columns(NamedTuple):
    """Places in a row."""

    prompt: int
    context: list[int]
    history: list[int]
    settings: list[int]
    others: list[int]


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def matching_columns(names: Sequence[str], column: str | None) -> list[int]:
    """Returns the places of the names that could be the prompt's."""
    if column and (exact := [i for i, name in enumerate(names) if name == column]):
        return exact
    for wanted in [(plain(column),)] if column else _PROMPTS:
        if found := [i for i, name in enumerate(names) if plain(name) in wanted]:
            return found
    return []


def columns_of(names: Sequence[str], column: str | None, where: str) -> Columns:
    try:
        return _columns(tuple(names), column)
    except UnreadableInput as error:
        raise UnreadableInput(where.join(error.args)) from None


@lru_cache(maxsize=64)
def _columns(given: tuple[str, ...], column: str | None) -> Columns:
    """Its errors are in two parts, for the place to go between."""
    names, found = list(map(plain, given)), matching_columns(given, column)
    tasks = [i for i in found if names[i] not in ("text", "input")]  # Alpaca's `text` holds the answer too
    if len(tasks) == 1 and names[tasks[0]] in TASKS and "input" in names:
        found = tasks
    if not found:
        listed = join_first([f'"{name[:40]}"' for name in given if name.strip()], 8) or "nothing"
        raise UnreadableInput(f'has no "{column or "prompt"}" ', f", only {listed}. Pick one with prompts.column")
    if len(found) > 1:
        candidates = " and ".join(f'"{given[i]}"' for i in found)
        raise UnreadableInput(f"has {candidates} ", ", and either could be the prompt. Pick one with prompts.column")
    (prompt,) = found
    if not column and "role" in names and names[prompt] in ("content", "text"):
        raise UnreadableInput(
            "has a single message ",
            ', so the file could be one conversation or many. Give each conversation as {"messages": [...]} in JSON, '
            f"or try prompts.column={given[prompt]} to send each as a prompt",
        )
    contexts = (*_CONTEXTS, "input") if names[prompt] in (*TASKS, "prompt") else _CONTEXTS
    columns = Columns(prompt, [], [], [], [])
    for index, name in enumerate(names):
        if index == prompt:
            continue
        if name in contexts:
            columns.context.append(index)
        elif name in _HISTORIES:
            columns.history.append(index)
        elif is_setting(name):
            columns.settings.append(index)
        else:
            columns.others.append(index)
    return columns


def is_setting(name: str) -> bool:
    return plain(name) in _SYSTEM or plain(name) in TEMPLATE_ARGUMENTS


def is_prompt_name(name: str) -> bool:
    return any(plain(name) in names for names in _PROMPTS)


@lru_cache(maxsize=1024)
def is_label(name: str) -> bool:
    """Whether the name is that of an id, a label or an expected answer, which nobody means to send."""
    return bool(_LABEL.fullmatch(plain(name)))


def is_known_name(name: str) -> bool:
    return is_prompt_name(name) or is_setting(name) or is_label(name) or _is_needed_name(name)


def is_needed(name: str, value: Any, names: Sequence[str]) -> bool:
    """Whether a column's name or value shows that its row is not whole without it. `names` are all of the row's."""
    if plain(name) == "answers":
        return _could_be_options(value)
    if plain(name) in ("a", "b", "c", "d", "e"):
        return {"a", "b", "c"} <= set(map(plain, names))
    return _is_needed_name(name) or (not is_label(name) and _holds_rows(value))


@lru_cache(maxsize=1024)
def _is_needed_name(name: str) -> bool:
    name = plain(name)
    return bool(_MATERIAL.fullmatch(name)) or name in REQUEST_FIELDS or name in _OTHER_REQUEST_FIELDS


def _could_be_options(value: Any) -> bool:
    """Several answers may be all right ones, or those to choose from."""
    if isinstance(value, str):  # a table holds a list as JSON, or as Python prints it
        return bool(re.match(r"\s*\[.*,.*\]\s*$", value, re.DOTALL))
    return isinstance(value, list) and len({json.dumps(each, default=str) for each in value}) > 1


def _holds_rows(value: Any) -> bool:
    if not isinstance(value, list) or is_chat(value):
        return False
    return any(isinstance(item, dict) and matching_columns(list(map(str, item)), None) for item in value[:1])


def names_referred_to(prompt: str) -> set[str]:
    """Returns the columns that a prompt may point at, as "Grade this response." and "Translate {sentence}" do."""
    names = set(map(plain, _PLACEHOLDER.findall(prompt)))
    if len(prompt) <= _LONGEST_BARE_TASK and not _QUOTES_MATERIAL.search(prompt):
        names.update(before or after for before, after in _REFERENCE.findall(prompt.casefold()))
    return {name for name in names if name in _GRADED or not is_label(name)}


def reads_as_instruction(text: str) -> bool:
    """Tells a system message from the name of a system, such as "Windows 11" or "payment gateway"."""
    text = text.strip()
    words = text.split()
    if _END_OF_SENTENCE.search(text) or _IMPERATIVE.match(text):
        return True
    if len(words) > 3 and sum(word.islower() for word in words) > 1:
        return True
    # Chinese and Japanese have neither spaces nor capitals to go by.
    return sum(char.isalpha() and char.lower() == char.upper() for char in text) > 5
