"""What a JSON schema must be, and what must hold beside it, for every whole answer to follow it."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from llguidance import LLMatcher

from pipeline.config.json_schema import KEY
from pipeline.errors import Problem
from pipeline.runtime.constraints import schema_grammar
from pipeline.spec.work import Generation
from pipeline.text import shortened

ANY_OBJECT: dict[str, Any] = {"type": "object"}
SUBJECT = "The JSON schema"
_WRAPPERS = ("schema", "json_schema", "parameters")
_SHAPING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_HUGE_COUNT = re.compile(r'"(m(?:in|ax)(?:Items|Properties))":(?:\d{5}|[\d.]+e\+)')
# Where llguidance's words name no keyword, or advise an option that would stop enforcing it.
_CAUSES = {
    "coerce_one_of": 'the cases of "oneOf" may overlap, which only "anyOf" allows',
    "look-around": '"pattern" looks ahead or behind',
    "regex parse error": '"pattern" is not a regular expression without back references',
    "does not fetch resources": '"$ref" or "$schema" names another document, and none is fetched',
}


@lru_cache(maxsize=64)  # an application sends the same few with every request
def unenforceable(text: str) -> str | None:
    """Why no grammar can hold an answer to this schema, as the rest of a sentence that names it."""
    schema = json.loads(text)
    if not _SHAPING & schema.keys() and (inner := [key for key in _WRAPPERS if isinstance(schema.get(key), dict)]):
        return f'would allow any JSON, since "{inner[0]}" is no keyword. Give only what is under "{inner[0]}"'
    if (huge := _HUGE_COUNT.search(text)) and version("llguidance").startswith("0."):  # it would run out of memory
        return f"cannot be enforced: {huge[1]} is over 9,999. Lower it, or install llguidance 1.9"
    if not (error := LLMatcher.validate_grammar(schema_grammar(schema))):
        return None
    cause = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", error)
    cause = re.split(r"\n *\d+ \||\n *while processing", cause)[0]  # the grammar is quoted after it
    cause = next((ours for theirs, ours in _CAUSES.items() if theirs in cause), cause)
    cause = re.sub(r"Unimplemented keys: \[(.*?)\]", r"it uses \1", cause)
    return f"cannot be enforced: {shortened(cause, 240).rstrip('.')}. Remove or simplify that part"


def schema_problems(generation: Generation) -> Iterator[Problem]:
    if generation.json_schema and (cause := unenforceable(generation.json_schema)):
        yield Problem(f"{cause}.", key=KEY, subject=SUBJECT)


def conflicts(generation: Generation, subject: str) -> Iterator[Problem]:
    """The settings that cannot stand beside a grammar. `subject` is what asks for the grammar."""
    reasons = {
        "stop": "a stop string could end the answer inside the JSON",
        "ignore_eos": "nothing may follow the JSON",
        "num_beams": "beam search follows no grammar",
    }
    for name, reason in reasons.items():
        if (value := getattr(generation, name)) != (default := getattr(Generation(), name)):
            key = f"generation.{name}"
            yield Problem(f"cannot be combined with {subject}: {reason}", [{key: default}], "", key, value)
