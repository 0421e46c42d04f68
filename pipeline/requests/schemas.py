"""What a JSON schema must be, and what must hold beside it, for every whole answer to follow it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from llguidance import LLMatcher

from pipeline.config.json_schema import KEY
from pipeline.errors import Problem
from pipeline.runtime.constraints import schema_grammar
from pipeline.runtime.schema_rewrites import MAX_EXACT_INTEGER
from pipeline.spec.work import Generation
from pipeline.text import shorten

ANY_OBJECT: dict[str, Any] = {"type": "object"}
SUBJECT = "The JSON schema"
_DEEPEST = 100  # llguidance's JSON reader gives up a little further on
_MOST_OPTIONAL = 400  # in one object. Each is a next step that llguidance tracks, and it gives up at about 500
_WRAPPERS = ("schema", "json_schema", "parameters")
_SHAPING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_OTHER_KEYWORDS = frozenset(
    "$schema $dynamicRef $recursiveRef additionalItems additionalProperties contains dependencies dependentRequired "  # noqa: SIM905
    "dependentSchemas exclusiveMaximum exclusiveMinimum format if maximum maxItems maxLength maxProperties minimum "
    "minItems minLength minProperties multipleOf not pattern patternProperties prefixItems propertyNames required "
    "unevaluatedItems unevaluatedProperties uniqueItems".split()
)
# Where llguidance's words name no keyword, or advise an option that would stop enforcing it.
_CAUSES = {
    "coerce_one_of": 'the cases of "oneOf" may overlap, which only "anyOf" allows',
    "look-around": '"pattern" looks ahead or behind',
    "regex parse error": '"pattern" is not a regular expression without back references',
    "does not fetch resources": '"$ref" or "$schema" names another document, and none is fetched',
}


@lru_cache(maxsize=64)  # an application sends the same few with every request
def why_unenforceable(text: str) -> str | None:
    """Why no grammar can hold an answer to this schema, as the rest of a sentence that names it."""
    schema = json.loads(text)
    if _depth(schema) > _DEEPEST:
        return f"is nested over {_DEEPEST} levels deep. Flatten it with $defs"
    if not _SHAPING & schema.keys() and (inner := [key for key in _WRAPPERS if isinstance(schema.get(key), dict)]):
        return f'would allow any JSON, since "{inner[0]}" is no keyword. Give only what is under "{inner[0]}"'
    if schema.keys() - {"title", "description"} and not (_SHAPING | _OTHER_KEYWORDS) & schema.keys():
        return 'has no keyword, such as "type" or "properties", and would allow any JSON. Give a schema, not an example'
    if gap := next(filter(None, (_gap(part) for part in _within(schema) if isinstance(part, dict))), None):
        return f"cannot be enforced: {gap}. Remove or simplify that part"
    if not (error := LLMatcher.validate_grammar(schema_grammar(schema))):
        return None
    cause = compiler_cause(error)
    cause = next((ours for theirs, ours in _CAUSES.items() if theirs in cause), cause)
    cause = re.sub(r"Unimplemented keys: \[(.*?)\]", r"it uses \1", cause)
    return f"cannot be enforced: {shorten(cause, 240).rstrip('.')}. Remove or simplify that part"


def compiler_cause(error: str) -> str:
    """Returns what llguidance says is wrong with a grammar, without the place and the quoted grammar."""
    cause = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )*", "", error)
    return re.split(r"\n *\d+ \||\n *while processing", cause)[0]


def _depth(schema: dict[str, Any]) -> int:
    level: list[Any] = [schema]
    depth = 0
    while level:
        level, depth = [inner for part in level for inner in _inner(part)], depth + 1
    return depth


def _within(value: Any) -> Iterator[Any]:
    """A JSON value, and all that it holds."""
    yield value
    for inner in _inner(value):
        yield from _within(inner)


def _inner(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _gap(part: dict[str, Any]) -> str | None:
    """What llguidance accepts in one object of a schema, and then does not hold an answer to."""
    least, required, properties = (part.get(name) for name in ("minProperties", "required", "properties"))
    needed = len(required) if isinstance(required, list) else 0
    if isinstance(properties, dict) and len(properties) - needed > _MOST_OPTIONAL:
        return f'"properties" has over {_MOST_OPTIONAL} that are not "required"'
    if isinstance(least, int | float) and least > max(1, needed):
        return '"minProperties" is above the number that are required, and a repeated key would count twice'
    for name in ("const", "enum"):
        if any(isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER for value in _within(part.get(name))):
            return f'"{name}" has a whole number above 2^53, which would be rounded'
    if isinstance(properties, dict) and re.search(r"[\x00-\x1f\x7f]", "".join(properties)):
        return 'a name in "properties" has a control character, which JSON can spell in several ways'
    for name in ("minItems", "maxItems", "maxProperties"):
        if isinstance(most := part.get(name), int | float) and most > 10_000 and version("llguidance").startswith("0."):
            return f'"{name}" is above 10,000, for which this old llguidance would run out of memory'
    return None


def schema_problems(generation: Generation) -> Iterator[Problem]:
    if generation.json_schema and (cause := why_unenforceable(generation.json_schema)):
        yield Problem(f"{cause}.", key=KEY, subject=SUBJECT)


def conflicts(generation: Generation, subject: str, special_tokens: Collection[str]) -> Iterator[Problem]:
    """The settings that cannot stand beside a grammar. `subject` is what asks for the grammar."""
    reasons = {
        "ignore_eos": "nothing may follow a whole answer",
        "num_beams": "beam search follows no grammar",
    }
    # A special token is an end token, which the grammar allows only after a whole answer.
    if any(stop not in special_tokens for stop in generation.stop):
        reasons["stop"] = "a stop string could end the answer inside the JSON"
    for name, reason in reasons.items():
        if (value := getattr(generation, name)) != (default := getattr(Generation(), name)):
            key = f"generation.{name}"
            yield Problem(f"cannot be combined with {subject}: {reason}", [{key: default}], "", key, value)
